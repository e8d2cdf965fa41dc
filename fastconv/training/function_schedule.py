"""A schedule that is given as a function of the epoch. Files and pickles store its results, never the function."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from fastconv.errors import FastconvError, LimitError
from fastconv.formats.checkpoint_schema import FUNCTION_SCHEDULE
from fastconv.graph.layer import validate_float
from fastconv.training.schedules import Float64Array, Schedule

type ScheduleFunction = Callable[[int], float] | Callable[[int, float], float]
type ScheduleLike = Schedule | ScheduleFunction | str | None

MAX_EPOCHS = 100_000  # every checkpoint's header has a value for each


@dataclass(frozen=True)
class FunctionSchedule(Schedule):
    """`values` has the result of `function` for each epoch, from 0.

    They are factors, as in PyTorch's LambdaLR, if `initial_lr` is None. Otherwise they are the rates that Keras'
    `function(epoch, previous rate)` gives when it starts from `initial_lr`.
    """

    values: tuple[float, ...] = ()
    initial_lr: float | None = None
    function: Callable[..., float] | None = field(default=None, compare=False, repr=False)

    name = FUNCTION_SCHEDULE

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "values", tuple(validate_float("each of values", value, 0.0) for value in self.values))
        if self.initial_lr is not None:
            validate_float("the lr of a schedule function of (epoch, lr)", self.initial_lr, 1e-30)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "function": None}

    def __deepcopy__(self, memo: dict[int, object]) -> FunctionSchedule:
        return self  # it is immutable, and a copy keeps the function

    def curve(self, step: Float64Array, steps_per_epoch: int, total_steps: int) -> Float64Array:
        epochs = (step // steps_per_epoch).astype(np.int64).tolist()
        return np.array([self.values[epoch] for epoch in epochs]) / (self.initial_lr or 1.0)

    def has_values(self, epoch_count: int, lr: float) -> bool:
        """Whether `values` covers a run of `epoch_count` epochs at the optimizer's rate `lr`."""
        return len(self.values) >= epoch_count and self.initial_lr in (None, lr)

    def compute_values(self, epoch_count: int, lr: float) -> FunctionSchedule:
        """A schedule that `has_values` for these arguments, unless the function is absent."""
        if self.function is None:
            return self
        if epoch_count > MAX_EPOCHS:
            raise LimitError(f"a schedule function supports at most {MAX_EPOCHS:,} epochs, not epochs={epoch_count}")
        initial_lr = lr if _takes_lr(self.function) else None
        values = list(self.values) if initial_lr == self.initial_lr else []
        for epoch in range(len(values), epoch_count):
            arguments = (epoch,) if initial_lr is None else (epoch, values[-1] if values else lr)
            result = self.function(*arguments)
            if getattr(result, "shape", None) == ():  # a NumPy or PyTorch scalar
                result = np.asarray(result).item()
            values.append(validate_float(f"the schedule function's result for epoch {epoch}", result, 0.0))
        return replace(self, values=tuple(values), initial_lr=initial_lr)

    def check_same_values(self, stored: FunctionSchedule) -> None:
        """Raise if this schedule differs from that of a checkpoint in an epoch that both have."""
        if (self.initial_lr is None) != (stored.initial_lr is None):
            parameters = "(epoch)" if stored.initial_lr is None else "(epoch, lr)"
            raise FastconvError(f"cannot resume with this schedule: the run began with a function of {parameters}")
        for epoch, (value, expected) in enumerate(zip(self.values, stored.values, strict=False)):
            if value != expected:
                raise FastconvError(
                    f"cannot resume with a schedule function that gives {value} for epoch {epoch}: "
                    f"the run began with {expected}"
                )


def _takes_lr(function: Callable[..., float]) -> bool:
    """Whether `function` has Keras' parameters (epoch, lr), as opposed to (epoch)."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in function
        return False

    def accepts_arguments(count: int) -> bool:
        try:
            signature.bind(*range(count))
        except TypeError:
            return False
        return True

    if accepts_arguments(1):
        return accepts_arguments(2) and list(signature.parameters)[1:2] in (["lr"], ["learning_rate"])
    if not accepts_arguments(2):
        raise FastconvError(f"a schedule function must take (epoch) or (epoch, lr), not {signature}")
    return True
