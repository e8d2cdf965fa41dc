"""What the compiler is asked to build."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from fastconv.compiler.parameter_layout import ParameterLayout
from fastconv.compiler.program import MemorySpace
from fastconv.graph import Augmentation, CustomLoss, Graph, Layer, Loss, Preprocessing, Shape


class ExecutionMode(Enum):
    PREDICT = auto()  # the outputs, or with losses their values
    TRAIN = auto()  # one step of the optimizer
    GRADIENT = auto()  # the gradient, with no change to the model
    CURVATURE = auto()  # diagonal second derivatives; see curvature.py


class InputSpec(NamedTuple):
    """All that a plan knows of an array of samples. Strides are in elements, the sample's first."""

    dtype: str
    shape: Shape
    strides: tuple[int, ...]


class InputConfig(NamedTuple):
    spec: InputSpec
    preprocessing: Preprocessing = Preprocessing()
    augmentation: Augmentation | None = None


class LossConfig(NamedTuple):
    """The loss of the outputs of `output_layer`. Targets are class indices if `has_labels`, else rows of floats."""

    loss: Loss | CustomLoss
    output_layer: Layer | None
    has_labels: bool
    class_weights: tuple[float, ...] = ()


@dataclass(frozen=True)
class OptimizerConfig:
    """`rule` is "sgd", "adam", "adamw", "rmsprop", "adadelta" or "sdlm"."""

    rule: str = "sgd"
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    damping: float = 0.02
    clip_norm: float | None = None
    clip_value: float | None = None
    alpha: float = 0.99
    centered: bool = False
    rho: float = 0.9

    @property
    def moments(self) -> dict[str, MemorySpace]:
        """The state that the rule keeps for each weight, under its key in a checkpoint."""
        momentum = {"momentum": MemorySpace.FIRST_MOMENT}
        variance = {"variance": MemorySpace.SECOND_MOMENT}
        match self.rule:
            case "sgd":
                return momentum if self.momentum else {}
            case "sdlm":
                return {"curvature": MemorySpace.SECOND_MOMENT}
            case "rmsprop" if self.centered:
                return {"mean": MemorySpace.FIRST_MOMENT} | variance
            case "rmsprop" if not self.momentum:
                return variance
            case "adadelta":
                return {"update_variance": MemorySpace.FIRST_MOMENT} | variance
        return momentum | variance


@dataclass(frozen=True)
class CompileRequest:
    """`inputs` has an entry for each of the graph's inputs, and `losses` one for each output or none."""

    graph: Graph
    parameter_layout: ParameterLayout
    inputs: tuple[InputConfig, ...]
    batch_size: int
    mode: ExecutionMode = ExecutionMode.PREDICT
    losses: tuple[LossConfig, ...] = ()
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    is_distributed: bool = False

    @property
    def is_inference(self) -> bool:
        return self.mode is ExecutionMode.PREDICT
