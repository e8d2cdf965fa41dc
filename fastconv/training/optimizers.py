"""The hyperparameters of each optimizer. The formulas and the defaults are PyTorch's."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import ClassVar, Self

from fastconv.errors import FastconvError
from fastconv.graph.layer import validate_float, validate_int

# {Keras' keyword: (the field that replaces it, how to write it)}
_KERAS_KEYWORDS = {
    "learning_rate": ("lr", "lr="),
    "beta_1": ("betas", "betas=(beta_1, beta_2)"),
    "beta_2": ("betas", "betas=(beta_1, beta_2)"),
    "epsilon": ("eps", "eps="),
    "rho": ("alpha", "alpha="),
    "global_clipnorm": ("clip_norm", "clip_norm="),
    "clipnorm": ("clip_norm", "clip_norm=, which bounds the norm of the whole gradient, not of each parameter's"),
    "clipvalue": ("clip_value", "clip_value="),
}


@dataclass(frozen=True)
class Optimizer:
    """`clip_norm` bounds the global L2 norm of the gradient, and `clip_value` each of its elements.

    An optimizer holds no state, so one can serve many models.
    """

    lr: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    clip_norm: float | None = None
    clip_value: float | None = None

    rule: ClassVar[str]

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        """Reject an unknown keyword with a hint. A subclass with its own `__init__` may take any."""
        names = [field.name for field in fields(cls)]
        for keyword, value in keywords.items():
            if keyword not in names and cls in OPTIMIZERS.values():
                name, usage = _KERAS_KEYWORDS.get(keyword, ("", ""))
                hint = f"use {usage}" if name in names else f"it takes {', '.join(names)}"
                raise FastconvError(f"fc.{cls.__name__} has no argument {keyword}={value!r:.60}; {hint}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        validate_float("lr", self.lr, 0.0)
        validate_float("weight_decay", self.weight_decay, 0.0)
        for name in "clip_norm", "clip_value":
            if getattr(self, name) is not None:
                validate_float(name, getattr(self, name), 1e-30)


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent."""

    momentum: float = 0.0
    _: KW_ONLY
    nesterov: bool = False

    rule = "sgd"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not validate_float("momentum", self.momentum, 0.0, 1.0) and self.nesterov:
            raise FastconvError(f"nesterov=True needs a momentum above 0, not momentum={self.momentum}")


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam. Weight decay is added to the gradient."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    rule = "adam"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise FastconvError(f"betas must be two numbers, not {self.betas!r}")
        betas = tuple(validate_float("each of betas", beta, 0.0, 0.9999999) for beta in self.betas)
        object.__setattr__(self, "betas", betas)
        validate_float("eps", self.eps, 0.0)


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    weight_decay: float = 0.01

    rule = "adamw"


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """Divides the gradient by its running root mean square, which decays by `alpha`.

    `centered` uses the running standard deviation instead, and cannot be combined with `momentum`.
    """

    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    _: KW_ONLY
    momentum: float = 0.0
    centered: bool = False

    rule = "rmsprop"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_float("alpha", self.alpha, 0.0, 1.0)
        validate_float("eps", self.eps, 0.0)
        if validate_float("momentum", self.momentum, 0.0, 1.0) and self.centered:
            raise FastconvError(f"RMSprop supports centered=True or momentum={self.momentum}, not both")


@dataclass(frozen=True)
class Adadelta(Optimizer):
    """Scales the gradient by the ratio of the running root mean squares of the updates and of the gradients."""

    lr: float = 1.0
    rho: float = 0.9
    eps: float = 1e-6

    rule = "adadelta"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_float("rho", self.rho, 0.0, 1.0)
        validate_float("eps", self.eps, 0.0)


@dataclass(frozen=True)
class SDLM(Optimizer):
    """Stochastic diagonal Levenberg-Marquardt: each weight's rate is lr / (damping + its curvature).

    The curvature is averaged over `samples` samples before each epoch. The other defaults of `fit` come from the
    LeNet-5 paper: batch size 1, 20 epochs, its schedule and its loss. An untrained preset is reinitialised for it.
    """

    lr: float = 5e-4
    damping: float = 0.02
    samples: int = 500

    rule = "sdlm"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_float("damping", self.damping, 1e-30)
        validate_int("samples", self.samples)


OPTIMIZERS: dict[str, type[Optimizer]] = {cls.rule: cls for cls in (SGD, Adam, AdamW, RMSprop, Adadelta, SDLM)}
