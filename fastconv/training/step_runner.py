"""Runs training steps on the executor's Trainer, with this rank's shard of each global batch."""

from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastconv.formats.archive import NamedArrays
from fastconv.graph import CustomLoss, Loss, Preprocessing
from fastconv.runtime.integers import ceil_div
from fastconv.training.arrays import Array
from fastconv.training.batch_iterators import StepBatches
from fastconv.training.distributed import SINGLE_PROCESS, ProcessGroup
from fastconv.training.objective import Objective
from fastconv.training.optimizers import SDLM
from fastconv.training.recipe import Recipe
from fastconv.training.sample_set import SampleSet
from fastconv.training.seeds import make_sample_keys

if TYPE_CHECKING:
    from fastconv.executor import Batches, CancelCheck, Trainer


def get_planned_preprocessing(preprocessing: Preprocessing) -> tuple[object, ...]:
    """The fields of `preprocessing` that are compiled into a plan."""
    return preprocessing.scale, preprocessing.offset, preprocessing.raw_shape


class StepSums(NamedTuple):
    """(steps,) sums over the samples of each step. `loss` and `correct_count` are weighted."""

    loss: Array
    correct_count: Array
    weight: Array
    sample_count: Array


class StepRunner:
    """Owns the Trainer and hence the optimizer state. A batch larger than `batch_size` replaces the Trainer.

    Construction compiles nothing. Two runners with equal `plan_key` are interchangeable.
    """

    trainer: Trainer  # set by prepare()

    def __init__(
        self,
        objective: Objective,
        preprocessing: Preprocessing,
        recipe: Recipe,
        threads: int | None,
        group: ProcessGroup = SINGLE_PROCESS,
        class_weights: Array | None = None,
    ) -> None:
        from fastconv.executor import OptimizerConfig

        self.threads = threads
        self.group = group
        self.batch_size = 0  # global
        self._shard_size = 0
        self._graph = objective.score_graph
        self._preprocessing = preprocessing
        self._loss = objective.score_loss
        if isinstance(recipe.optimizer, SDLM) and isinstance(self._loss, Loss):
            self._loss.check_curvature()  # the compiler would raise only once the model has changed
        self._augmentation = recipe.augmentation
        planned_names = {field.name for field in fields(OptimizerConfig)} - {"rule"}
        settings = {name: value for name, value in vars(recipe.optimizer).items() if name in planned_names}
        self._optimizer_config = OptimizerConfig(recipe.optimizer.rule, **settings)
        # With label smoothing, PyTorch weights each class's term by that class's weight, so the loss applies them.
        self._loss_class_weights: tuple[float, ...] = ()
        if class_weights is not None and objective.has_label_smoothing:
            self._loss_class_weights = tuple(np.pad(class_weights, (0, objective.output_count - len(class_weights))))
        self.plan_key = (
            objective.graph.get_revisions(),
            get_planned_preprocessing(preprocessing),
            type(self._loss) if isinstance(self._loss, CustomLoss) else self._loss,
            self._loss_class_weights,
            self._optimizer_config,
            self._augmentation,
            threads,
            group.size,
        )
        # The loop's timing estimates, which stay valid for the next fit with this plan.
        self.steps_per_call = 1
        self.is_slow = True

    def restart(self, group: ProcessGroup) -> None:
        """Keep the plans for a new fit, on a group of the same size."""
        self.group = group
        self.trainer.all_reduce = group.all_reduce if group.size > 1 else None
        self.trainer.reset_state()

    def synchronize_timing(self) -> None:
        """Collective. Ranks must take equal numbers of steps in each call, even if only some reuse a runner."""
        step_counts, slow_flags = zip(*self.group.all_gather((self.steps_per_call, self.is_slow)), strict=True)
        self.steps_per_call = min(step_counts)
        self.is_slow = any(slow_flags)

    def prepare(self, samples: SampleSet, batch_size: int) -> None:
        """Plan and compile for batches of up to `batch_size` of `samples`."""
        if batch_size > self.batch_size:
            self.replace_trainer(self.trainer.get_state() if self.batch_size else {}, batch_size)
        self.trainer.prepare(samples.x, samples.targets)

    def replace_trainer(self, optimizer_state: NamedArrays, batch_size: int) -> None:
        from fastconv.executor import Trainer

        shard_size = ceil_div(batch_size, self.group.size)
        trainer = Trainer(
            self._graph,
            self._preprocessing,
            self._loss,
            self._optimizer_config,
            shard_size,
            self._augmentation,
            self.threads,
            self.group.all_reduce if self.group.size > 1 else None,
            self._loss_class_weights,
        )
        if optimizer_state:
            trainer.load_state(optimizer_state)
        self.trainer = trainer
        self.batch_size = batch_size
        self._shard_size = shard_size

    def run_steps(
        self, batches: StepBatches, seed: int, first_step: int, rates: Array, is_cancelled: CancelCheck | None = None
    ) -> StepSums:
        """Take one step for each of `rates`. The sums are over this rank's shard."""
        samples = batches.samples
        shard, sum_results = self._weight_batches(batches, seed, first_step)
        return sum_results(*self.trainer.run_steps(samples.x, samples.targets, shard, rates, is_cancelled))

    def run_checked_step(
        self, batches: StepBatches, seed: int, step: int, rate: float, is_acceptable: Callable[[Array], Array]
    ) -> StepSums:
        """Take one step in a single process, but change nothing unless its (1,) mean loss `is_acceptable`."""
        samples = batches.samples
        shard, sum_results = self._weight_batches(batches, seed, step)
        results: list[StepSums] = []

        def accept_results(losses: Array, is_correct: Array) -> bool:
            sums = sum_results(losses, is_correct)
            results.append(sums)
            return bool(is_acceptable(sums.loss / sums.weight))

        self.trainer.run_checked_step(samples.x, samples.targets, shard, rate, accept_results)
        return results[0]

    def estimate_curvature(self, batches: StepBatches, seed: int, first_step: int, is_cancelled: CancelCheck) -> None:
        samples, indices = batches
        is_filled = indices >= 0
        shard = self._make_shard(indices, is_filled / is_filled.sum(), seed, first_step)
        self.trainer.estimate_curvature(samples.x, samples.targets, shard, is_cancelled)

    def _weight_batches(
        self, batches: StepBatches, seed: int, first_step: int
    ) -> tuple[Batches, Callable[[Array, Array], StepSums]]:
        """This rank's shard with normalised weights, and a function that sums the Trainer's results for it."""
        samples, indices = batches
        if indices.shape[1] > self.batch_size:
            self.prepare(samples, indices.shape[1])
        weights = _gather_weights(samples.weights, indices)
        totals = weights.sum(1, keepdims=True)
        loss_factors = weights  # the part of each weight that the loss does not apply itself
        if self._loss_class_weights:
            loss_factors = _gather_weights(samples.sample_weights, indices) * (totals > 0)
        shard = self._make_shard(indices, loss_factors / np.where(totals > 0, totals, 1.0), seed, first_step)
        shard_weights = self._slice_shard(weights, 0)
        shard_factors = self._slice_shard(loss_factors, 0)

        def sum_results(losses: Array, is_correct: Array) -> StepSums:
            with np.errstate(invalid="ignore"):  # the caller reports a loss that is not finite
                loss = (losses * shard_factors).sum(1)
                correct_count = (is_correct * shard_weights).sum(1)
            return StepSums(loss, correct_count, shard_weights.sum(1), (shard.sample_indices >= 0).sum(1))

        return shard, sum_results

    def _make_shard(self, indices: Array, weights: Array, seed: int, first_step: int) -> Batches:
        from fastconv.executor import Batches

        keys = make_sample_keys(seed, first_step, *indices.shape)
        weights = weights.astype(np.float32)
        return Batches(self._slice_shard(indices, -1), self._slice_shard(keys, 0), self._slice_shard(weights, 0))

    def _slice_shard(self, values: Array, fill_value: int) -> Array:
        """This rank's columns of (steps, batch size) `values`, padded to the shard size."""
        start = self.group.rank * self._shard_size
        columns = values[:, start : start + self._shard_size]
        if columns.shape[1] == self._shard_size:
            return np.ascontiguousarray(columns)
        padded = np.full((len(values), self._shard_size), fill_value, values.dtype)
        padded[:, : columns.shape[1]] = columns
        return padded


def _gather_weights(weights: Array | None, indices: Array) -> Array:
    is_filled = (indices >= 0).astype(np.float64)
    return is_filled if weights is None else is_filled * weights[indices]
