"""The training loop. Each call of the executor takes many steps, so Python runs only about every 50 ms."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.archive import NamedArrays
from fastconv.formats.atomic import DeferredWrites
from fastconv.formats.weights import copy_weights
from fastconv.training.arrays import Array
from fastconv.training.batch_iterators import ArrayBatchIterator, BatchIterator, StepBatches
from fastconv.training.checkpoint import Checkpoint, write_checkpoint
from fastconv.training.config import TrainConfig
from fastconv.training.evaluator import Evaluator
from fastconv.training.history import Logs
from fastconv.training.metrics import compute_training_metrics
from fastconv.training.optimizers import SDLM
from fastconv.training.protocol import TrainableModel
from fastconv.training.run import Run
from fastconv.training.sample_set import SampleSet
from fastconv.training.state import SUM_COUNT, Snapshot, TrainState
from fastconv.training.step_runner import get_planned_preprocessing

if TYPE_CHECKING:
    from fastconv.executor import CancelCheck

TARGET_CALL_SECONDS = 0.05  # of one call of the executor
MAX_CALL_SAMPLES = 1 << 17  # bounds the index and result arrays of one call
SNAPSHOT_SECONDS_PER_BYTE = 1e-7  # of training between two snapshots, so that copying takes about 1% of the time


class _EpochAborted(Exception):
    """Raised on every rank when the run must end before the current epoch is logged."""


class TrainingLoop:
    """Advances `state` through the epochs of `config`, with validation, callbacks and checkpoints."""

    def __init__(
        self,
        model: TrainableModel,
        config: TrainConfig,
        state: TrainState,
        batches: BatchIterator,
        validation: SampleSet | None,
    ) -> None:
        self._model = model
        self._config = config
        self._state = state
        self._batches = batches
        self._validation = validation
        self._runner = state.runner
        self._group = state.runner.group
        self._seed = config.stream_seed
        self._run = Run(model, state, batches.steps_per_epoch, validation is not None)
        self._initial_settings = self._get_model_settings()
        self._snapshot: Snapshot | None = None  # to roll back to, if a slow step is cancelled
        self._snapshot_seconds_left = 0.0
        self._is_finished = False  # as opposed to running or interrupted
        self._has_keyboard_interrupt = False
        self._saved_position: tuple[int, int, bool] | None = None

    def train(self) -> None:
        path = self._config.checkpoint_path
        with self._defer_keyboard_interrupt(), nullcontext() if path is None else closing(DeferredWrites(path)):
            with ExitStack() as exit_stack:
                for callback in reversed(self._config.callbacks):
                    exit_stack.callback(callback.on_train_end, self._run)
                self._notify_callbacks("on_train_begin")
                self._save_checkpoint()  # so that an unwritable path fails before training
                self._train_epochs()
                self._poll_exit_requests()
                self._state.check_weights()
                self._save_checkpoint()
                last_weights = copy_weights(self._state.graph) if path and self._is_finished else {}
            self._save_final_weights(last_weights)
            has_keyboard_interrupt = any(self._group.all_gather(self._has_keyboard_interrupt))
        if has_keyboard_interrupt:
            self._group.raise_on_all(KeyboardInterrupt())

    def _train_epochs(self) -> None:
        while self._state.progress.epoch < self._config.recipe.epochs and not self._poll_exit_requests():
            try:
                self._train_epoch()
                self._finish_epoch()
            except _EpochAborted:
                return
            self._save_checkpoint()

    def _train_epoch(self) -> None:
        """Take the remaining steps of the current epoch."""
        start_time = perf_counter()
        notify_time = start_time
        progress = self._state.progress
        self._batches.start_epoch(progress.epoch, progress.epoch_step)
        if isinstance(optimizer := self._config.recipe.optimizer, SDLM) and not progress.epoch_step:
            assert isinstance(self._batches, ArrayBatchIterator)
            subset = self._batches.draw_curvature_batches(progress.epoch, optimizer.samples)
            self._call_cancellably(partial(self._runner.estimate_curvature, subset, self._seed, progress.step))
        while batches := self._batches.take_batches(self._runner.steps_per_call):
            is_long_call = self._runner.is_slow or len(batches.indices) > 1
            self._run_steps(batches, start_time)
            is_last = progress.epoch_step == self._batches.steps_per_epoch
            if is_last or is_long_call or perf_counter() - notify_time > TARGET_CALL_SECONDS / 2:
                self._notify_callbacks("on_progress")
                notify_time = perf_counter()
            if self._poll_exit_requests() and not is_last:
                raise _EpochAborted
            start_time = perf_counter()
        if not progress.epoch_step:
            raise FastconvError(
                f"the batches ran out before epoch {progress.epoch + 1}; pass a list or a loader that repeats"
            )

    def _run_steps(self, batches: StepBatches, start_time: float) -> None:
        """Take the steps in one call of the executor, and add their results to the state."""
        state = self._state
        progress = state.progress
        step_count, batch_size = batches.indices.shape
        rates = state.base_lr * self._compute_schedule_factors(step_count)
        run_steps = partial(self._runner.run_steps, batches, self._seed, progress.step, rates)
        call_start = perf_counter()
        local_sums = self._call_cancellably(run_steps) if self._runner.is_slow else run_steps()

        # One all-reduce carries the sums and the time, so every rank makes the same decisions.
        buffer = np.concatenate([*local_sums, [perf_counter() - call_start]])
        self._group.all_reduce(buffer)
        sums = buffer[:-1].reshape(SUM_COUNT, step_count)
        losses, _, weights, sample_counts = sums
        if divergence := state.monitor.diagnose_losses(losses / np.where(weights > 0, weights, 1.0), progress.step):
            state.restore_and_raise(divergence)

        self._advance_progress(sums, float(rates[-1]))
        self._update_timing(step_count, batch_size, buffer[-1] / self._group.size)
        seconds = perf_counter() - start_time
        progress.epoch_seconds += seconds
        state.history.train_seconds += seconds
        state.history.samples_seen += int(sample_counts.sum())

    def _compute_schedule_factors(self, step_count: int) -> Array:
        """For the next `step_count` steps. An epoch of unknown length counts as one step of the schedule."""
        progress = self._state.progress
        recipe = self._config.recipe
        if not self._run.steps_per_epoch:
            return recipe.schedule.compute_factors(np.full(step_count, float(progress.epoch)), 1, recipe.epochs)
        steps = np.arange(progress.step, progress.step + step_count, dtype=np.float64)
        return recipe.schedule.compute_factors(steps, self._run.steps_per_epoch, self._run.total_steps or 1)

    def _advance_progress(self, sums: Array, last_lr: float) -> None:
        """`sums` is (SUM_COUNT, steps). They are added in step order, so the totals do not depend on the call size."""
        progress = self._state.progress
        terms = np.concatenate([np.array(progress.epoch_sums)[:, None], sums], 1)
        progress.epoch_sums = np.add.accumulate(terms, axis=1)[:, -1].tolist()
        progress.step += sums.shape[1]
        progress.epoch_step += sums.shape[1]
        progress.last_lr = last_lr
        loss, _, weight, _ = progress.epoch_sums
        self._state.mean_loss = loss / (weight or 1.0)
        self._record_step_count()

    def _record_step_count(self) -> None:
        step_count = (self._config.prior_steps or 0) + self._state.progress.step
        self._model.provenance = self._model.provenance.with_step_count(step_count)

    def _update_timing(self, step_count: int, batch_size: int, seconds: float) -> None:
        """From the duration of a call, set the size of the next one and whether it needs a new snapshot."""
        from fastconv.executor import SLOW_STEP_SECONDS

        runner = self._runner
        runner.is_slow = seconds > step_count * SLOW_STEP_SECONDS
        self._snapshot_seconds_left -= seconds
        if not runner.is_slow or self._snapshot_seconds_left <= 0:
            self._snapshot = None
        if step_count == runner.steps_per_call or seconds > TARGET_CALL_SECONDS:
            target_step_count = int(step_count * TARGET_CALL_SECONDS / max(seconds, 1e-6))
            runner.steps_per_call = max(1, min(target_step_count, 16 * step_count, MAX_CALL_SAMPLES // batch_size))

    def _call_cancellably[T](self, function: Callable[[CancelCheck], T]) -> T:
        """If any rank is interrupted inside `function`, roll back to the snapshot and abort the epoch."""
        from fastconv.executor import Cancelled

        state = self._state
        if self._snapshot is None:
            self._snapshot = state.take_snapshot()
            arrays = [*self._snapshot.weights.values(), *self._snapshot.optimizer_state.values()]
            self._snapshot_seconds_left = SNAPSHOT_SECONDS_PER_BYTE * sum(array.nbytes for array in arrays)
        is_cancelled = False
        try:
            result = function(lambda: state.is_interrupt_requested)
        except Cancelled:
            is_cancelled = True
        except KeyboardInterrupt:
            state.roll_back(self._snapshot)
            raise
        if any(self._group.all_gather(is_cancelled)):
            state.roll_back(self._snapshot)
            self._record_step_count()
            raise _EpochAborted
        return result

    def _finish_epoch(self) -> None:
        """Validate and log. A run that is interrupted during validation resumes here."""
        state = self._state
        progress = state.progress
        self._snapshot = None  # a rollback never crosses the end of an epoch
        state.check_weights()
        loss, correct_count, weight, sample_count = progress.epoch_sums
        metrics = compute_training_metrics(loss, correct_count, weight, self._batches.first_samples.targets)
        logs: Logs = {"epoch": progress.epoch + 1, **metrics}
        if self._validation is not None:
            evaluator = Evaluator(self._model.inference, self._runner.threads, self._group)
            validation_metrics = evaluator.evaluate(self._validation, lambda: state.is_interrupt_requested)
            if validation_metrics is None:
                raise _EpochAborted
            logs |= {f"val_{name}": value for name, value in validation_metrics.items()}
        logs["lr"] = progress.last_lr
        logs["seconds"] = progress.epoch_seconds
        logs["images_per_second"] = sample_count / (progress.epoch_seconds or 1.0)
        state.history.epochs.append(logs)
        progress.start_next_epoch()
        self._notify_callbacks("on_epoch_end", logs)

    def _poll_exit_requests(self) -> bool:
        """Collective. Whether any rank has requested a stop or an interruption."""
        state = self._state
        requests = np.array([state.is_stop_requested, state.is_interrupt_requested], np.float64)
        self._group.all_reduce(requests)
        stop_count, interrupt_count = requests.tolist()
        self._is_finished = bool(stop_count) or state.progress.epoch >= self._config.recipe.epochs
        state.history.interrupted = bool(interrupt_count) and not self._is_finished
        return bool(stop_count or interrupt_count)

    def _save_checkpoint(self, last_weights: NamedArrays | None = None) -> None:
        """`last_weights` are those to resume from, if they are not the model's."""
        path = self._config.checkpoint_path
        if path is None:
            return
        progress = self._state.progress
        is_finished = self._is_finished or progress.epoch >= self._config.recipe.epochs
        position = progress.epoch, progress.step, is_finished
        if position == self._saved_position:
            return
        with self._group.share_errors():
            if self._group.rank == 0:
                snapshot = self._state.take_snapshot(last_weights or {})
                write_checkpoint(path, Checkpoint(self._model.to_spec(), self._config, snapshot), is_finished)
        self._saved_position = position

    def _save_final_weights(self, last_weights: NamedArrays) -> None:
        """If on_train_end changed the weights, as KeepBest does, the checkpoint must load with the new ones."""
        parameters = self._state.graph.parameters
        is_changed = not all(np.array_equal(parameters[key].value, value) for key, value in last_weights.items())
        if any(self._group.all_gather(is_changed)):
            self._saved_position = None
            self._save_checkpoint(last_weights)

    def _get_model_settings(self) -> dict[str, object]:
        """The settings that are compiled into the plan or resolved into the config."""
        model = self._model
        return {
            "a layer": model.graph.get_revisions(),
            "model.preprocessing": get_planned_preprocessing(model.preprocessing),
            "model.loss": model.loss,
            "model.recipe": model.recipe,
        }

    def _notify_callbacks(self, event: str, *arguments: Logs) -> None:
        for callback in self._config.callbacks:
            try:
                getattr(callback, event)(self._run, *arguments)
            except KeyboardInterrupt:
                self._record_keyboard_interrupt()
            for name, value in self._get_model_settings().items():
                if value != self._initial_settings[name]:
                    raise FastconvError(
                        f"{type(callback).__name__}.{event} changed {name}, which cannot take effect within a run; "
                        "change it between two calls of fit"
                    )

    def _record_keyboard_interrupt(self) -> None:
        self._state.is_interrupt_requested = True
        self._has_keyboard_interrupt = True

    @contextmanager
    def _defer_keyboard_interrupt(self) -> Iterator[None]:
        """Defer the first SIGINT until the state is consistent and saved, unless the program has its own handler."""

        def handle_sigint(signal_number: int, frame: FrameType | None) -> None:
            self._record_keyboard_interrupt()
            signal.signal(signal.SIGINT, signal.default_int_handler)

        is_main_thread = threading.current_thread() is threading.main_thread()
        owns_handler = is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if owns_handler:
            signal.signal(signal.SIGINT, handle_sigint)
        try:
            yield
        finally:
            if owns_handler:
                signal.signal(signal.SIGINT, signal.default_int_handler)
