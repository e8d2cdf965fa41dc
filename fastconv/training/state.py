"""The mutable state of training, shared by `fit` and `train_on_batch`, and copies of it to go back to."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn

from fastconv.formats.archive import NamedArrays
from fastconv.formats.weights import assign_weights, copy_weights
from fastconv.graph import Graph
from fastconv.training.divergence import Divergence, DivergenceError, DivergenceMonitor
from fastconv.training.history import History
from fastconv.training.step_runner import StepRunner, StepSums

SUM_COUNT = len(StepSums._fields)


@dataclass
class Progress:
    epoch: int = 0  # completed epochs
    step: int = 0  # completed steps, in all epochs
    epoch_step: int = 0  # completed steps in the current epoch
    epoch_sums: list[float] = field(default_factory=lambda: [0.0] * SUM_COUNT)  # totals of the epoch's StepSums
    epoch_seconds: float = 0.0
    last_lr: float = 0.0
    base_lr: float | None = None  # overrides the recipe's lr

    def start_next_epoch(self) -> None:
        self.epoch += 1
        self.epoch_step = 0
        self.epoch_sums = [0.0] * SUM_COUNT
        self.epoch_seconds = 0.0


class Snapshot(NamedTuple):
    """A copy of a TrainState. The loop keeps one in memory during slow steps, and a checkpoint stores one."""

    weights: NamedArrays
    optimizer_state: NamedArrays
    planned_batch_size: int
    progress: Progress
    history: History


class TrainState:
    """The weights (in `graph`), the optimizer state (in `runner`), the progress and the history.

    It also keeps a restore point: the last weights that showed no sign of divergence.
    """

    monitor: DivergenceMonitor  # set by reset_restore_point()

    def __init__(self, graph: Graph, runner: StepRunner, progress: Progress, history: History) -> None:
        self.graph = graph
        self.runner = runner
        self.progress = progress
        self.history = history
        self.mean_loss = math.nan  # of the current epoch so far
        self.is_stop_requested = False
        self.is_interrupt_requested = False

    @property
    def base_lr(self) -> float:
        """The learning rate that the schedule multiplies."""
        return self.history.recipe.optimizer.lr if self.progress.base_lr is None else self.progress.base_lr

    def take_snapshot(self, weights: NamedArrays | None = None) -> Snapshot:
        """`weights`, if given, take the place of a copy of the graph's."""
        if weights is None:
            weights = copy_weights(self.graph, "K")
        optimizer_state = self.runner.trainer.get_state()
        return Snapshot(weights, optimizer_state, self.runner.batch_size, replace(self.progress), replace(self.history))

    def resume_from(self, snapshot: Snapshot) -> None:
        """Continue from a checkpoint's snapshot. An invalid optimizer state raises before the weights change."""
        self.runner.trainer.load_state(snapshot.optimizer_state)
        self.history = replace(snapshot.history, recipe=self.history.recipe)
        self._load_weights_and_progress(snapshot)

    def roll_back(self, snapshot: Snapshot) -> None:
        """Undo the steps since `snapshot`. A cancelled step may still write to its Trainer, so that is replaced."""
        self._load_weights_and_progress(snapshot)
        self.runner.replace_trainer(snapshot.optimizer_state, self.runner.batch_size)
        self.history.samples_seen = snapshot.history.samples_seen

    def _load_weights_and_progress(self, snapshot: Snapshot) -> None:
        for key, value in snapshot.weights.items():
            self.graph.parameters[key].bind_value(value)
        self.progress = replace(snapshot.progress)

    def reset_restore_point(self, task: str | None, include_optimizer: bool) -> None:
        """Start to monitor for divergence, with the current state as the restore point."""
        weights = copy_weights(self.graph, "K")
        self.monitor = DivergenceMonitor(self.graph, weights, is_bounded=task != "regression")
        self._restores_optimizer = include_optimizer
        self._checked_step = 0
        self._set_restore_point(weights, 0)

    def check_weights(self) -> None:
        """Raise DivergenceError if the weights have diverged. If they are stable, they become the restore point."""
        step = self.progress.step
        if step == self._checked_step:
            return
        weights = copy_weights(self.graph, "K")
        if divergence := self.monitor.diagnose_weights(weights, step):
            self.restore_and_raise(divergence)
        self._checked_step = step
        if self.monitor.accept_restore_point(weights):
            self._set_restore_point(weights, step)

    def restore_and_raise(self, divergence: Divergence) -> NoReturn:
        assign_weights(self.graph, self._restore_weights)
        if self._restores_optimizer:
            self.runner.trainer.load_state(self._restore_optimizer_state)
        lr = self.base_lr
        error = DivergenceError(
            f"training diverged at step {divergence.step}: {divergence.symptom}. Lower the learning rate "
            f"(from {lr:g} to {min(lr / 10, 0.01):g}, say), scale the data to about -1..1, or clip the gradient"
        )
        error.restored_step = self._restore_step
        self.runner.group.raise_on_all(error)  # every rank has the same losses and weights

    def _set_restore_point(self, weights: NamedArrays, step: int) -> None:
        self._restore_weights = weights
        self._restore_optimizer_state = self.runner.trainer.get_state() if self._restores_optimizer else {}
        self._restore_step = step
