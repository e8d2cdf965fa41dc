"""Estimators for scikit-learn's pipelines and searches."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastconv.graph import Augmentation, Shape
from fastconv.models import for_data
from fastconv.training import Model, Optimizer
from fastconv.training.function_schedule import ScheduleLike
from fastconv.training.objective import Label, LossLike
from fastconv.training.sample_set import ClassWeight

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags, check_random_state, compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        'fastconv.sklearn needs scikit-learn: run pip install ".[sklearn]" in the fastconv clone'
    ) from error


class _Estimator(BaseEstimator):
    """
    Parameters
    ----------
    model : a preset's name, a Model (which is copied), or a function of (input_shape, outputs) that builds one.
        None selects the preset that suits the data.
    input_shape : the shape that each row of X is given, such as (1, 28, 28) for images or (1, 150) for series.
        None leaves X as it is: (N, features), (N, C, T) or (N, C, H, W).
    epochs, batch_size, optimizer, lr, loss, schedule, augmentation, threads : as in Model.fit. So is the
        classifier's class_weight.
    random_state : seeds a preset's weights, the order of samples, dropout and augmentation.

    Attributes
    ----------
    model_ : the trained Model.
    history_ : its History.
    """

    loss: LossLike = None  # absent from a pickle of release 0.1.0

    def __init__(
        self,
        model: str | Model | Callable[[Shape, int], Model] | None = None,
        *,
        input_shape: Shape | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        optimizer: Optimizer | str | None = None,
        lr: float | None = None,
        loss: LossLike = None,
        schedule: ScheduleLike = None,
        augmentation: Augmentation | bool | None = None,
        threads: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.model = model
        self.input_shape = input_shape
        self.epochs = epochs
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.lr = lr
        self.loss = loss
        self.schedule = schedule
        self.augmentation = augmentation
        self.threads = threads
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _fit_model(
        self, x: NDArray[Any], y: NDArray[Any], task: str, output_count: int, class_weight: ClassWeight = None
    ) -> None:
        x = self._reshape_samples(x)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        if isinstance(self.model, str | None):
            model = for_data(self.model, x, y, task, seed)[1]
        else:
            template = self.model
            model = copy.deepcopy(template) if isinstance(template, Model) else template(x.shape[1:], output_count)
            model.task = "binary" if task == "multiclass" and model.output_shape == (1,) else task
            model.classes = list(range(output_count)) if task == "multiclass" else None
        names = "epochs", "batch_size", "optimizer", "lr", "loss", "schedule", "augmentation", "threads"
        settings = {name: getattr(self, name) for name in names}
        self.history_ = model.fit(x, y, seed=seed, class_weight=class_weight, **settings)
        self.model_ = model

    def _validate_samples(self, x: ArrayLike) -> NDArray[Any]:
        check_is_fitted(self)
        return self._reshape_samples(validate_data(self, x, allow_nd=True, reset=False))

    def _reshape_samples(self, x: NDArray[Any]) -> NDArray[Any]:
        return x if self.input_shape is None else x.reshape(len(x), *self.input_shape)


class FastconvClassifier(ClassifierMixin, _Estimator):
    __doc__ = f"A neural network classifier.\n{_Estimator.__doc__}"

    def __init__(
        self,
        model: str | Model | Callable[[Shape, int], Model] | None = None,
        *,
        input_shape: Shape | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        optimizer: Optimizer | str | None = None,
        lr: float | None = None,
        loss: LossLike = None,
        schedule: ScheduleLike = None,
        augmentation: Augmentation | bool | None = None,
        class_weight: dict[Label, float] | str | None = None,
        threads: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        super().__init__(
            model,
            input_shape=input_shape,
            epochs=epochs,
            batch_size=batch_size,
            optimizer=optimizer,
            lr=lr,
            loss=loss,
            schedule=schedule,
            augmentation=augmentation,
            threads=threads,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def fit(self, X: ArrayLike, y: ArrayLike) -> FastconvClassifier:
        samples, labels = validate_data(self, X, y, allow_nd=True)
        check_classification_targets(labels)
        self.classes_, indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_[0]}; training needs two or more")
        weights = self.class_weight
        if isinstance(weights, dict):
            weights = compute_class_weight(weights, classes=self.classes_, y=labels)
        self._fit_model(samples, indices, "multiclass", len(self.classes_), weights)
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        samples = self._validate_samples(X)
        return self.classes_[self.model_.predict(samples, threads=self.threads)]

    def predict_proba(self, X: ArrayLike) -> NDArray[Any]:
        samples = self._validate_samples(X)
        return self.model_.predict_proba(samples, threads=self.threads)


class FastconvRegressor(RegressorMixin, _Estimator):
    __doc__ = f"A neural network regressor, for one target or several.\n{_Estimator.__doc__}"

    def fit(self, X: ArrayLike, y: ArrayLike) -> FastconvRegressor:
        samples, values = validate_data(self, X, y, allow_nd=True, multi_output=True, y_numeric=True)
        self._target_shape = values.shape[1:]
        self._fit_model(samples, values, "regression", values[0].size)
        return self

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        samples = self._validate_samples(X)
        values = self.model_.predict(samples, threads=self.threads)
        return values.astype(np.float64).reshape(len(samples), *self._target_shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
