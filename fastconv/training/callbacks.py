"""Hooks into a training run."""

import sys
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from fastconv.errors import FastconvError
from fastconv.formats.archive import NamedArrays
from fastconv.formats.atomic import PathLike, write_atomically
from fastconv.formats.weights import assign_weights
from fastconv.graph.layer import validate_float, validate_int
from fastconv.training.history import Logs
from fastconv.training.run import Run

if TYPE_CHECKING:
    from fastconv.executor import Profile, ProfileRow


class Callback:
    """Override what you need. Under MPI, every rank calls its own callbacks; see `run.rank`."""

    def on_train_begin(self, run: Run) -> None:
        """After compiling, before the first step."""

    def on_progress(self, run: Run) -> None:
        """About every 50 ms of training."""

    def on_epoch_end(self, run: Run, logs: Logs) -> None:
        """`logs` is the newest row of `run.history`. What is added to it is kept."""

    def on_train_end(self, run: Run) -> None:
        """At the end of the run, also after an error."""

    def state(self) -> NamedArrays:
        """Arrays to store in the checkpoint."""
        return {}

    def load_state(self, state: NamedArrays) -> None:
        """Restore `state()` on resuming, before `on_train_begin`."""


@dataclass
class MetricMonitor(Callback):
    """Follows the column `monitor` of the history. An epoch improves on the best so far by more than `min_delta`.

    Subclasses decide from the history alone, so that resuming does not change the result.
    """

    monitor: str = "val_loss"
    _: KW_ONLY
    mode: str = "auto"
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        if self.mode not in ("auto", "min", "max"):
            raise FastconvError(f'mode must be "auto", "min" or "max", not {self.mode!r}')
        if not isinstance(self.monitor, str):
            raise FastconvError(f'monitor must name a metric, such as "val_loss", not {self.monitor!r}')
        validate_float("min_delta", self.min_delta, 0.0)

    def on_train_begin(self, run: Run) -> None:
        if self.monitor.startswith("val_") and not run.validates:
            raise FastconvError(
                f"{type(self).__name__} monitors {self.monitor}: give validation_data or validation_split"
            )

    def _list_improved_epochs(self, run: Run) -> list[int]:
        """The epochs, from 1, that improved `monitor`."""
        if run.history.epochs and self.monitor not in run.history:
            raise FastconvError(f"monitor must be one of {', '.join(run.history.history)}, not {self.monitor!r}")
        is_score = self.monitor.endswith(("accuracy", "r2", "exact_match"))
        maximize = self.mode == "max" or (self.mode == "auto" and is_score)
        improved_epochs = []
        best_cost = float("inf")
        for epoch, value in enumerate(run.history[self.monitor], 1):
            if (cost := -value if maximize else value) < best_cost - self.min_delta:
                improved_epochs.append(epoch)
                best_cost = cost
        return improved_epochs


@dataclass
class KeepBest(MetricMonitor):
    """End the run with the weights of the epoch at which `monitor` was best.

    `mode` is "min", "max", or "auto": the maximum of an accuracy or r2, and the minimum of any other metric.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.best_epoch = 0  # counts from 1
        self._weights: NamedArrays = {}

    def on_train_begin(self, run: Run) -> None:
        super().on_train_begin(run)
        self._update_best_epoch(run)
        if not run.history.epochs:
            self._weights = {}

    def on_epoch_end(self, run: Run, logs: Logs) -> None:
        self._update_best_epoch(run)
        if self._restores_weights and self.best_epoch == len(run.history.epochs):
            self._weights = run.model.state_dict()

    def on_train_end(self, run: Run) -> None:
        if self._weights and run.history.epochs:  # else they are an earlier run's
            assign_weights(run.model.graph, self._weights)

    def state(self) -> NamedArrays:
        return self._weights

    def load_state(self, state: NamedArrays) -> None:
        self._weights = state

    @property
    def _restores_weights(self) -> bool:
        return True

    def _update_best_epoch(self, run: Run) -> None:
        self.best_epoch = max(self._list_improved_epochs(run), default=0)


@dataclass
class EarlyStopping(KeepBest):
    """Stop when `monitor` has not improved by more than `min_delta` for `patience` epochs."""

    patience: int = 5
    _: KW_ONLY
    restore_best_weights: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_int("patience", self.patience, 0)

    @property
    def _restores_weights(self) -> bool:
        return self.restore_best_weights

    def _update_best_epoch(self, run: Run) -> None:
        super()._update_best_epoch(run)
        if len(run.history.epochs) - self.best_epoch >= max(self.patience, 1):
            run.stop()


@dataclass
class ReduceLROnPlateau(MetricMonitor):
    """Multiply `run.lr` by `factor`, down to `min_lr`, when `monitor` has not improved for `patience` epochs.

    Counting starts again `cooldown` epochs after a reduction. The rule and the defaults are Keras'.
    """

    factor: float = 0.1
    patience: int = 10
    _: KW_ONLY
    min_delta: float = 1e-4
    cooldown: int = 0
    min_lr: float = 0.0
    verbose: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= validate_float("factor", self.factor) < 1:
            raise FastconvError(f"factor must be at least 0 and below 1, not {self.factor!r}")
        validate_int("patience", self.patience, 0)
        validate_int("cooldown", self.cooldown, 0)
        validate_float("min_lr", self.min_lr, 0.0)

    def on_epoch_end(self, run: Run, logs: Logs) -> None:
        if self._is_reduction_due(run) and run.lr > self.min_lr:
            run.lr = max(run.lr * float(self.factor), float(self.min_lr))
            if self.verbose and run.rank == 0:
                print(f"epoch {run.epoch}: lr reduced to {run.lr:.4g}", file=sys.stderr, flush=True)

    def _is_reduction_due(self, run: Run) -> bool:
        improved_epochs = set(self._list_improved_epochs(run))
        cooldown_end = 0
        wait_count = 0
        is_due = False
        for epoch in range(1, len(run.history.epochs) + 1):
            wait_count = 0 if epoch in improved_epochs or epoch < cooldown_end else wait_count + 1
            is_due = wait_count >= max(self.patience, 1)
            if is_due:
                cooldown_end = epoch + self.cooldown
                wait_count = 0
        return is_due


class Profiler(Callback):
    """Time every layer and pass of the run. `table()`, `rows()` and `save_trace(path)` give the results."""

    def __init__(self) -> None:
        self._exit_stack = ExitStack()
        self._profile: Profile | None = None

    def on_train_begin(self, run: Run) -> None:
        from fastconv.executor import profile

        self._profile = self._exit_stack.enter_context(profile())

    def on_train_end(self, run: Run) -> None:
        self._exit_stack.close()

    @property
    def profile(self) -> Profile:
        if self._profile is None:
            raise FastconvError("this Profiler has seen no run; pass it in fit(..., callbacks=[...])")
        return self._profile

    def table(self) -> str:
        return self.profile.table()

    def rows(self) -> list[ProfileRow]:
        return self.profile.rows()

    def save_trace(self, path: PathLike) -> None:
        write_atomically(path, self.profile.format_trace().encode())


class EpochPrinter(Callback):
    """Prints a line for each epoch, for `verbose=True`."""

    def on_epoch_end(self, run: Run, logs: Logs) -> None:
        if run.rank == 0:
            metrics = [f"{name} {value:.4f}" for name, value in logs.items() if name.endswith(("loss", "accuracy"))]
            speed = f"{logs['images_per_second']:,.0f} samples/s"
            print(f"epoch {logs['epoch']}/{run.epochs}", *metrics, speed, sep="  ", file=sys.stderr, flush=True)
