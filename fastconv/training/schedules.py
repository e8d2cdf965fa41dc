"""Learning rate schedules, as a factor on the optimizer's `lr`."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fastconv.errors import FastconvError
from fastconv.graph.layer import validate_float, validate_int

type Float64Array = NDArray[np.float64]


@dataclass(frozen=True)
class Schedule:
    """Over the first `warmup` epochs, which may be a fraction, the factor is also scaled up linearly from zero."""

    _: KW_ONLY
    warmup: float = 0.0

    name: ClassVar[str] = "custom"

    def __post_init__(self) -> None:
        validate_float("warmup", self.warmup, 0.0)

    def curve(self, step: Float64Array, steps_per_epoch: int, total_steps: int) -> Float64Array:
        """The factor for each of the steps, which count from 0. Override this for a custom schedule."""
        raise NotImplementedError

    def compute_factors(self, step: Float64Array, steps_per_epoch: int, total_steps: int) -> Float64Array:
        factors = self.curve(step, steps_per_epoch, total_steps)
        return factors * np.minimum(1.0, (step + 1) / (self.warmup * steps_per_epoch)) if self.warmup else factors


@dataclass(frozen=True)
class Constant(Schedule):
    """The optimizer's rate throughout."""

    name = "constant"

    def curve(self, step: Float64Array, steps_per_epoch: int, total_steps: int) -> Float64Array:
        return np.ones(len(step))


@dataclass(frozen=True)
class StepDecay(Schedule):
    """Multiply the rate by `gamma` after each `every` epochs."""

    every: int = 10
    gamma: float = 0.1

    name = "step"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_int("every", self.every)
        validate_float("gamma", self.gamma, 0.0)

    def curve(self, step: Float64Array, steps_per_epoch: int, total_steps: int) -> Float64Array:
        return self.gamma ** (step // (self.every * steps_per_epoch))


@dataclass(frozen=True)
class Cosine(Schedule):
    """Fall along half a cosine to `final` times the rate."""

    final: float = 0.0

    name = "cosine"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_float("final", self.final, 0.0)

    def curve(self, step: Float64Array, steps_per_epoch: int, total_steps: int) -> Float64Array:
        return _interpolate_cosine(1.0, self.final, step / total_steps)


@dataclass(frozen=True)
class OneCycle(Schedule):
    """Rise from `start` times the rate to the rate itself over the fraction `rise` of the run, then fall to `final`.

    The defaults give the rates of PyTorch's OneCycleLR. Momentum stays constant.
    """

    rise: float = 0.3
    start: float = 0.04
    final: float = 4e-6

    name = "one_cycle"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "rise", "start", "final":
            validate_float(name, getattr(self, name), 0.0, 1.0)

    def curve(self, step: Float64Array, steps_per_epoch: int, total_steps: int) -> Float64Array:
        peak_step = max(self.rise * total_steps - 1, 0.0)
        rising = _interpolate_cosine(self.start, 1.0, step / (peak_step or 1.0))
        falling = _interpolate_cosine(1.0, self.final, (step - peak_step) / ((total_steps - 1 - peak_step) or 1.0))
        return np.where(step < peak_step, rising, falling)


@dataclass(frozen=True)
class Piecewise(Schedule):
    """`values[0]` until `after[0]` epochs are done, then `values[1]`, and so on. The defaults are LeNet-5's."""

    after: tuple[int, ...] = (2, 5, 8, 12)
    values: tuple[float, ...] = (1.0, 0.4, 0.2, 0.1, 0.02)

    name = "piecewise"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "after", tuple(validate_int("each of after", epoch) for epoch in self.after))
        object.__setattr__(self, "values", tuple(validate_float("each of values", value, 0.0) for value in self.values))
        if len(self.values) != len(self.after) + 1 or list(self.after) != sorted(set(self.after)):
            raise FastconvError(f"after={self.after} must increase, and values={self.values} must have one more entry")

    def curve(self, step: Float64Array, steps_per_epoch: int, total_steps: int) -> Float64Array:
        return np.array(self.values)[np.searchsorted(self.after, step // steps_per_epoch, side="right")]


def _interpolate_cosine(start: float, end: float, progress: Float64Array) -> Float64Array:
    return end + (start - end) * (1 + np.cos(np.pi * progress)) / 2


SCHEDULES: dict[str, type[Schedule]] = {cls.name: cls for cls in (Constant, StepDecay, Cosine, OneCycle, Piecewise)}
