"""A model's task, loss and classes, and the encoding of labels as targets."""

import itertools
import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastconv.data.labels import is_one_hot
from fastconv.errors import FastconvError, ShapeError
from fastconv.graph import CustomLoss, Graph, Layer, Loss, Sigmoid, Softmax
from fastconv.graph.layer import is_builtin_layer
from fastconv.graph.losses import SigmoidFocalLoss, find_loss_name
from fastconv.training.arrays import Array, compute_finite_range

type LossLike = Loss | CustomLoss | type[CustomLoss] | str | None
type Label = Any  # a class label as the user gave it: a str, int, float or bool

MULTICLASS_LOSSES = ("cross_entropy", "nll", "rbf_mse", "rbf_map")
REGRESSION_LOSSES = ("mse", "half_squared", "l1", "huber")
LOGIT_LOSSES = ("cross_entropy", "binary_cross_entropy", "focal", "dice")  # they apply a softmax or a sigmoid
DISTANCE_LOSSES = ("cross_entropy", "focal", "rbf_mse", "rbf_map")  # they can follow an RBF layer
DEFAULT_LOSSES = {
    "multiclass": "cross_entropy",
    "binary": "binary_cross_entropy",
    "multilabel": "binary_cross_entropy",
    "regression": "mse",
}


def parse_loss(loss: LossLike) -> Loss | CustomLoss | None:
    if isinstance(loss, str):
        return Loss(loss)
    if isinstance(loss, type) and issubclass(loss, CustomLoss):
        return loss()
    if not isinstance(loss, Loss | CustomLoss | None):
        name = find_loss_name(getattr(loss, "__name__", type(loss).__name__))
        hint = f'; use loss="{name}", or fc.Loss("{name}", ...) with options' if name else ""
        raise FastconvError(f"loss must be a name, an fc.Loss or an fc.CustomLoss, not {loss!r:.100}{hint}")
    return loss


def to_label_array(y: ArrayLike | None, sample_count: int) -> Array:
    """y as an array of numbers or strings: (N,) for one value per sample, else (N, values)."""
    if y is None:
        raise FastconvError(f"y is missing: give a label or a target for each of the {sample_count} samples")
    try:
        labels = np.asarray(y)
    except ValueError as error:
        raise ShapeError(f"y must be a rectangular array: {error}") from None
    if labels.shape[:1] != (sample_count,):
        raise ShapeError(f"x has {sample_count} samples, but y has shape {labels.shape}")
    if not sample_count:
        raise FastconvError(f"there are no samples: x is empty, and y has shape {labels.shape}")
    if labels.dtype.kind in "OT":
        items = labels.astype(object).ravel().tolist()
        has_strings = any(isinstance(item, str) for item in items)
        for index, item in enumerate(items):
            if item is None or isinstance(item, str) != has_strings:
                sample_index = index * sample_count // len(items)
                raise FastconvError(f"sample {sample_index} of y holds {item!r}, unlike the other labels")
        labels = np.array(items).reshape(labels.shape)
    if labels.dtype.kind not in "buifUS":
        raise FastconvError(f"y must hold numbers or strings, not {labels.dtype}")
    if labels.dtype.kind == "f":
        compute_finite_range(labels, "y")
    labels = np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
    return labels.reshape(sample_count) if labels.size == sample_count else labels.reshape(sample_count, -1)


def _is_normalized(rows: Array) -> Array:
    """(N,): whether each row sums to 1."""
    return abs(rows.sum(1) - 1) <= 1e-3


@dataclass(frozen=True)
class Objective:
    """`loss`, `task` and `classes` are None until they are given or inferred."""

    graph: Graph
    loss: Loss | CustomLoss | None
    task: str | None
    classes: list[Label] | None

    @cached_property
    def output_count(self) -> int:
        return math.prod(self.graph.output.shape)

    @cached_property
    def loss_name(self) -> str | None:
        return self.loss.name if isinstance(self.loss, Loss) else None

    @cached_property
    def outputs_distances(self) -> bool:
        return self._output_layer is not None and self._output_layer.outputs_distances

    @cached_property
    def outputs_probabilities(self) -> bool:
        return self._output_layer is not None and self._output_layer.outputs_probabilities

    @cached_property
    def outputs_log_probabilities(self) -> bool:
        return self._output_layer is not None and self._output_layer.outputs_log_probabilities

    @cached_property
    def score_graph(self) -> Graph:
        """The graph whose output the loss takes. A loss of logits takes the input of the layer that normalises them."""
        takes_logits = self.loss_name in LOGIT_LOSSES and self.outputs_probabilities
        return Graph(self.graph.output.inputs[0]) if takes_logits or self._fuses_log_softmax else self.graph

    @cached_property
    def score_loss(self) -> Loss | CustomLoss:
        """The loss of the outputs of `score_graph`, in the form that suits the task."""
        assert self.loss is not None
        if self.loss_name == "nll" and self._fuses_log_softmax:
            return Loss("cross_entropy")
        if isinstance(self.loss, Loss) and self.loss.name == "focal" and self.task != "multiclass":
            return SigmoidFocalLoss(**asdict(self.loss))
        return self.loss

    @cached_property
    def has_binary_logits(self) -> bool:
        """Whether the loss applies a sigmoid to each score."""
        return isinstance(self.score_loss, Loss) and self.score_loss.applies_sigmoid

    @cached_property
    def contrastive_margin(self) -> float | None:
        """None for any other loss."""
        return self.loss.margin if isinstance(self.loss, Loss) and self.loss.name == "contrastive" else None

    @cached_property
    def max_class_count(self) -> int:
        return 2 if self.contrastive_margin else max(2, self.output_count)

    @cached_property
    def has_label_smoothing(self) -> bool:
        """Whether the loss is a softmax cross-entropy with smoothed targets."""
        return isinstance(self.loss, Loss) and self.loss.name == "cross_entropy" and self.loss.label_smoothing > 0

    def infer_from_graph(self) -> Objective:
        """A copy with a task and a loss, for a model that may not have been fitted."""
        if self._given_task:
            task = self._given_task
        elif self._requires_sigmoid:
            task = "binary" if self.output_count == 1 else "multilabel"
        elif self.output_count == 1:
            task = "binary" if self.classes or isinstance(self._output_layer, Sigmoid) else "regression"
        else:
            task = "regression" if self.loss_name in REGRESSION_LOSSES and not self.classes else "multiclass"
        return replace(self, task=task, loss=self.loss or self._get_default_loss(task))

    def infer_from_labels(self, *label_sets: Array) -> Objective:
        """A copy with a task, a loss and classes. Known classes keep their outputs, and new ones take unused ones."""
        if self.contrastive_margin:
            self._check_pair_labels(label_sets)
        if any(y.shape[1:] not in ((), (self.output_count,)) for y in label_sets):
            widths = " and ".join(str(y[0].size) for y in label_sets)
            raise ShapeError(f"y has {widths} values for each sample, but the model has {self.output_count} outputs")
        task = self._given_task or self._infer_task(label_sets[0])
        inferred = self
        if self.task != task or self.loss is None:
            inferred = replace(self, task=task, loss=self.loss or self._get_default_loss(task))
        inferred._check_loss()
        class_label_sets = [y for y in label_sets if inferred._has_class_labels(y)]
        classes = inferred._extend_classes(class_label_sets) if class_label_sets else self.classes
        return inferred if classes == self.classes else replace(inferred, classes=classes)

    def infer_for_evaluation(self, y: Array) -> Objective:
        """A copy with the task and the loss that y implies. y may lack a class, so it never orders the classes."""
        inferred = self.infer_from_labels(y)
        if self.classes:
            return replace(inferred, classes=self.classes)
        if not inferred._are_labels_indices:
            raise FastconvError(
                f"the model has no classes, and the labels {inferred.classes!r:.100} are not indices of its outputs; "
                "set model.classes to the training labels, in the order of the outputs"
            )
        return inferred

    def check_inferred_task(self, y: Array) -> None:
        """Raise if y contradicts a task that was inferred from earlier targets, which may have been few."""
        if self.task in (None, "regression") or y.shape[1:] not in ((), (self.output_count,)):
            return
        if self.contrastive_margin or self._has_class_labels(y):
            return
        if (task := replace(self, classes=None)._infer_task(y)) not in (self.task, "multiclass"):
            raise FastconvError(
                f"the first targets made this a {self.task} model, but y now has {task} targets; "
                f'set model.task to "{task}" before training, or to "{self.task}" to keep it'
            )

    def encode(self, y: Array) -> Array:
        """The targets for y: int64 (N,) class indices, or float32 (N, outputs)."""
        if self._has_class_labels(y):
            return self._to_class_indices(y)
        if y.dtype.kind == "U" or y[0].size != self.output_count:
            raise ShapeError(
                f"this {self.task} model needs {self.output_count} numbers per sample, not y of {y.dtype} {y.shape}"
            )
        if self.task == "multiclass" and is_one_hot(y):
            return y.argmax(1).astype(np.int64, copy=False)
        targets = np.ascontiguousarray(y.reshape(len(y), -1), np.float32)
        if self.loss_name in (*LOGIT_LOSSES, *MULTICLASS_LOSSES):
            is_invalid = ((targets < 0) | (targets > 1)).any(1)
            if not self.has_binary_logits:
                is_invalid |= ~_is_normalized(targets)
            if is_invalid.any():
                raise FastconvError(
                    f"sample {is_invalid.argmax()} of y is not probabilities, as {self.loss_name} needs; "
                    "use binary_cross_entropy for several 0/1 labels per sample, or mse for regression"
                )
        return targets

    def compute_losses(self, scores: Array, targets: Array, threads: int | None = 1) -> Array:
        """The (N,) losses, from the outputs of `score_graph`."""
        from fastconv.executor import compute_sample_losses

        return compute_sample_losses(self.score_graph, self.score_loss, scores, targets, threads)[0]

    @cached_property
    def _output_layer(self) -> Layer | None:
        return self.graph.output.layer

    @cached_property
    def _has_custom_output(self) -> bool:
        return self._output_layer is not None and not is_builtin_layer(self._output_layer)

    @cached_property
    def _ends_in_softmax(self) -> bool:
        return isinstance(self._output_layer, Softmax) or self.outputs_log_probabilities

    @cached_property
    def _fuses_log_softmax(self) -> bool:
        """Whether the loss's own softmax stands for a final LogSoftmax."""
        is_log_softmax = self.outputs_log_probabilities and not self._has_custom_output
        return is_log_softmax and self.loss_name in ("cross_entropy", "focal", "nll")

    @cached_property
    def _requires_sigmoid(self) -> bool:
        """Whether the loss treats each output as a binary logit, whatever the targets are."""
        if not isinstance(self.loss, Loss):
            return False
        if self.loss.name == "focal" and not self._ends_in_softmax:
            ends_in_sigmoid = isinstance(self._output_layer, Sigmoid)
            return self.output_count == 1 or self._has_spatial_output or ends_in_sigmoid or self.loss.alpha is not None
        return self.loss.applies_sigmoid

    @cached_property
    def _given_task(self) -> str | None:
        """The task, if it does not depend on the targets. `contrastive` makes a classifier of two classes binary."""
        has_two_classes = self.task == "multiclass" and len(self.classes or range(self.output_count)) == 2
        return "binary" if self.contrastive_margin and (self.task is None or has_two_classes) else self.task

    @cached_property
    def _has_spatial_output(self) -> bool:
        return self.output_count != self.graph.output.shape[0]

    @cached_property
    def _class_indices(self) -> dict[Label, int]:
        return {label: index for index, label in enumerate(self.classes or ())}

    @cached_property
    def _are_labels_indices(self) -> bool:
        return all(label == index for label, index in self._class_indices.items())

    def _get_default_loss(self, task: str) -> Loss:
        return Loss("rbf_map" if task == "multiclass" and self.outputs_distances else DEFAULT_LOSSES[task])

    def _infer_task(self, y: Array) -> str:
        kind = y.dtype.kind
        is_zero_one = kind != "U" and bool(((y == 0) | (y == 1)).all())
        has_soft_targets = kind == "f" and bool(((y > 0) & (y < 1)).any())
        has_binary_loss = self._requires_sigmoid
        ends_in_sigmoid = isinstance(self._output_layer, Sigmoid)
        if self.output_count == 1:
            if kind in "Ub" or self.classes or (has_binary_loss and not has_soft_targets):
                return "binary"
            if self.loss is None:
                return "binary" if is_zero_one or (kind in "iu" and len(np.unique(y)) == 2) else "regression"
            return "binary" if is_zero_one and (kind in "iu" or ends_in_sigmoid) else "regression"
        if y.ndim == 1 or self.loss_name in MULTICLASS_LOSSES:
            return "multiclass"
        if has_binary_loss:
            return "regression" if has_soft_targets else "multilabel"
        if is_one_hot(y) and not self._has_spatial_output:
            return "multiclass"
        if self._ends_in_softmax and (self.loss is None or self.loss_name == "focal"):
            return "multiclass"
        if self.loss_name == "focal" and kind != "U":
            if not has_soft_targets:
                return "multilabel"
            return "multiclass" if _is_normalized(y).all() else "regression"
        return "multilabel" if is_zero_one and (self.loss is None or ends_in_sigmoid) else "regression"

    def _check_pair_labels(self, label_sets: tuple[Array, ...]) -> None:
        if self._given_task != "binary" or len(self.classes or ()) > 2:
            raise FastconvError(
                f"contrastive classifies pairs as similar or not, but the model has task={self.task!r} and "
                f"classes={self.classes!r:.100}; set model.task and model.classes to None"
            )
        for y in label_sets:
            if y.ndim > 1:
                raise ShapeError(f"contrastive needs one label for each pair, not y of shape {y.shape}")
            if not (is_valid := np.isin(y, self.classes or [0, 1])).all():
                expected = f"one of the classes {self.classes}" if self.classes else "1 for a similar pair, or else 0"
                index = is_valid.argmin()
                raise FastconvError(f"sample {index} of y is {y[index].item()!r}, but contrastive needs {expected}")

    def _check_loss(self) -> None:
        self._check_task()
        self._check_output_layer()

    def _check_task(self) -> None:
        if self.contrastive_margin:
            return  # it takes any number of outputs
        if self.task == "multiclass" and self._has_spatial_output:
            raise ShapeError(
                f"classes need one score each, but the model gives {self.graph.output.shape}; end it with Dense"
            )
        if self.task in ("binary", "multiclass") and (self.task == "binary") != (self.output_count == 1):
            raise ShapeError(
                "a binary model has one output and a multiclass model several, "
                f"but this {self.task} model has {self.output_count}"
            )
        if self.loss_name in MULTICLASS_LOSSES and self.task != "multiclass":
            default = DEFAULT_LOSSES[str(self.task)]
            raise FastconvError(
                f"{self.loss_name} needs an output for each class; for a {self.task} model use {default}"
            )
        if isinstance(self.loss, Loss) and self.loss.alpha is not None and self.task == "multiclass":
            raise FastconvError(
                f"focal's alpha={self.loss.alpha} weights the positives of a binary or multilabel model; "
                "for a multiclass model use class_weight"
            )

    def _check_output_layer(self) -> None:
        layer_name = type(self._output_layer).__name__
        if self.loss_name == "nll" and not (self.outputs_log_probabilities or self._has_custom_output):
            raise FastconvError(
                f"nll needs log-probabilities, but the model ends in {layer_name}; "
                'end it with fc.LogSoftmax(), or use loss="cross_entropy"'
            )
        # binary_cross_entropy replaces a final Softmax with its sigmoid.
        accepts_softmax = self.loss_name == "binary_cross_entropy" and not self.outputs_log_probabilities
        if self.has_binary_logits and self._ends_in_softmax and not accepts_softmax:
            raise FastconvError(
                f"{self.loss_name} applies a sigmoid to each output of this {self.task} model, which ends in "
                f"{layer_name}; remove that layer, or replace it with fc.Sigmoid()"
            )
        if self.loss_name in ("rbf_mse", "rbf_map") and not self.outputs_distances:
            raise FastconvError(f"{self.loss_name} needs distances: end the model with an RBF layer")
        takes_distances = self.loss_name in (None, *DISTANCE_LOSSES) and not self.has_binary_logits
        if self.outputs_distances and self.task != "regression" and not takes_distances:
            raise FastconvError(
                f"an RBF layer gives distances, which need {', '.join(DISTANCE_LOSSES)} or a custom loss, "
                f"not {self.loss_name}"
            )

    def _has_class_labels(self, y: Array) -> bool:
        """Whether y has a class label for each sample, as opposed to values or probabilities."""
        if y.ndim > 1 or self.task not in ("multiclass", "binary"):
            return False
        if y.dtype.kind != "f" or (y == np.round(y)).all() or (self.classes and set(y.tolist()) <= set(self.classes)):
            return True
        if self.task == "multiclass":
            raise FastconvError(
                f"y has fractions, which are not labels; regression needs y of (N, {self.output_count})"
            )
        return False

    def _extend_classes(self, label_sets: list[Array]) -> list[Label]:
        capacity = self.max_class_count
        classes = self.classes or []
        if not classes and all(y.dtype.kind != "U" and y.min() >= 0 and y.max() < capacity for y in label_sets):
            label_type = type(label_sets[0][0].item())  # so that predictions have the type of the labels
            return [label_type(index) for index in range(2 if label_type is bool else capacity)]
        if len(classes) == capacity:
            return classes  # encode() reports any label that is not among them
        unique_labels = [np.unique(y).tolist() for y in label_sets]  # validation labels are last, so reorder nothing
        classes = list(dict.fromkeys(itertools.chain(classes, *unique_labels)))
        if len({isinstance(label, str) for label in classes}) > 1:
            raise FastconvError(f"some labels are numbers and some are strings: {classes!r:.200}")
        if len(classes) > capacity:
            raise ShapeError(
                f"y has {len(classes)} classes, but the model's {self.output_count} outputs "
                f"can distinguish only {capacity}"
            )
        return classes

    def _to_class_indices(self, y: Array) -> Array:
        if self._are_labels_indices and y.dtype.kind in "iu" and y.min() >= 0 and y.max() < len(self._class_indices):
            return np.ascontiguousarray(y, np.int64)
        labels, inverse = np.unique(y, return_inverse=True)
        indices = np.array([self._class_indices.get(label, -1) for label in labels.tolist()], np.int64)[inverse]
        if indices.min() < 0:
            sample_index = indices.argmin()
            raise FastconvError(
                f"sample {sample_index} has the label {y[sample_index].item()!r}, which is not one of the model's "
                f"classes {self.classes!r:.200}; set model.classes before training, or use model.with_head() for "
                "new ones"
            )
        return indices
