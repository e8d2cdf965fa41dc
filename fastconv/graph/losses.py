"""Loss functions. Each gives a value for one sample; a training step minimises their weighted mean."""

import difflib
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from fastconv.errors import FastconvError
from fastconv.graph.layer import validate_float

LOSSES = (
    "cross_entropy",
    "binary_cross_entropy",
    "mse",
    "half_squared",
    "rbf_mse",
    "rbf_map",
    "l1",
    "huber",
    "nll",
    "focal",
    "dice",
    "contrastive",
)

# {option: the loss that takes it}
_OPTION_LOSSES = {"delta": "huber", "gamma": "focal", "alpha": "focal", "smooth": "dice", "margin": "contrastive"}

# Keras' and PyTorch's names for the same formulas.
_ALIASES = {
    "categorical_crossentropy": "cross_entropy",
    "sparse_categorical_crossentropy": "cross_entropy",
    "binary_cross_entropy_with_logits": "binary_cross_entropy",
    "bce": "binary_cross_entropy",
    "bce_with_logits": "binary_cross_entropy",
    "mean_squared_error": "mse",
    "mae": "l1",
    "mean_absolute_error": "l1",
    "smooth_l1": "huber",
}


def _normalize_name(name: str) -> str:
    """The same key for "CrossEntropyLoss", "cross-entropy" and "cross_entropy"."""
    return re.sub("[-_ ]", "", name.lower()).removesuffix("loss")


_NAMES_BY_KEY = {_normalize_name(name): _ALIASES.get(name, name) for name in (*LOSSES, *_ALIASES)}


def find_loss_name(name: str) -> str | None:
    """The entry of LOSSES that `name` stands for, in fastconv, Keras or PyTorch."""
    return _NAMES_BY_KEY.get(_normalize_name(name))


def _suggest_loss_name(name: str) -> str:
    """The end of the error message for an unknown `name`; empty if no name is close."""
    key = _normalize_name(name)
    matches = [loss for loss in LOSSES if loss in key] or difflib.get_close_matches(key, _NAMES_BY_KEY, 1)
    return f"; the nearest is {_NAMES_BY_KEY[matches[0]]!r}" if matches else ""


@dataclass(frozen=True)
class Loss:
    """A built-in loss of the outputs y and the targets t, which are one-hot for class labels.

    cross_entropy         -sum(t log softmax(y))
    binary_cross_entropy  the mean over outputs, with y as logits
    mse                   mean((y - t)^2)
    half_squared          sum((y - t)^2) / 2
    rbf_mse               the distance of the target class
    rbf_map               that distance, plus log(exp(-j) + sum(exp(-y)))
    l1                    mean(|y - t|)
    huber                 the mean of e^2 / 2 where e = |y - t| is below delta, else of delta (e - delta / 2)
    nll                   -sum(t y), with y as log-probabilities
    focal                 multiclass: -sum(t (1 - p)^gamma log p), with p = softmax(y). Otherwise each term of
                          binary_cross_entropy times (1 - p_t)^gamma; `alpha` weights positives, 1 - alpha negatives
    dice                  1 - (2 sum(p t) + smooth) / (sum(p) + sum(t) + smooth), with p = sigmoid(y)
    contrastive           with d = |y|: d^2 / 2 for the label 1 (similar), and max(0, margin - d)^2 / 2 for 0

    `label_smoothing` applies to the two cross-entropies. `name` may be Keras' or PyTorch's for the same formula.
    """

    name: str
    _: KW_ONLY
    label_smoothing: float = 0.0
    j: float = 1.0
    delta: float = 1.0
    gamma: float = 2.0
    alpha: float | None = None
    smooth: float = 1.0
    margin: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not (name := find_loss_name(self.name)):
            suggestion = _suggest_loss_name(str(self.name)[:100])
            raise FastconvError(f"the loss must be one of {', '.join(LOSSES)}, not {self.name!r:.100}{suggestion}")
        object.__setattr__(self, "name", name)
        validate_float("j", self.j, 0.0)
        smoothing = validate_float("label_smoothing", self.label_smoothing, 0.0, 1.0)
        if smoothing and not self.name.endswith("cross_entropy"):
            raise FastconvError(f"label_smoothing={smoothing} needs a cross-entropy loss, not {self.name}")
        for option, minimum in ("delta", 1e-30), ("gamma", 0.0), ("smooth", 0.0), ("margin", 1e-30):
            object.__setattr__(self, option, validate_float(option, getattr(self, option), minimum))
        if self.alpha is not None:
            is_unweighted = isinstance(self.alpha, int | float) and self.alpha == -1  # torchvision's convention
            object.__setattr__(self, "alpha", None if is_unweighted else validate_float("alpha", self.alpha, 0.0, 1.0))
        for option, loss_name in _OPTION_LOSSES.items():
            if name != loss_name and (value := getattr(self, option)) != getattr(Loss, option):
                raise FastconvError(f"{option}={value} is an option of the {loss_name} loss, not of {name}")

    @property
    def applies_sigmoid(self) -> bool:
        """Whether each output is the logit of a probability of its own."""
        return self.name in ("binary_cross_entropy", "dice")

    def check_curvature(self) -> None:
        """Raise unless SDLM has the second derivative of this loss, which must be positive."""
        if self.name in ("l1", "huber", "nll", "focal", "dice", "contrastive"):
            raise FastconvError(f"SDLM has no curvature for the {self.name} loss; use another optimizer")


class SigmoidFocalLoss(Loss):
    """The form that `focal` takes for a task other than multiclass. It goes to the compiler, and is never stored."""

    @property
    def applies_sigmoid(self) -> bool:
        return True


class CustomLoss:
    """Subclass this and give it an `@njit` static method `function(output, target, gradient) -> float`.

    It receives one sample: the output in the model's output shape and the target as a flat row (one-hot for class
    labels), both float32. It writes `gradient`, which starts at zero, and returns the loss.
    """

    function: ClassVar[Callable[..., float]]
