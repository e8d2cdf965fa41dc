"""Metrics of a model on labelled samples, computed in chunks and over all ranks."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fastconv.runtime.blocks import map_blocks
from fastconv.training.arrays import Array
from fastconv.training.dataframes import select_columns
from fastconv.training.distributed import ProcessGroup
from fastconv.training.inference import InferencePipeline
from fastconv.training.metrics import Metrics, MetricSums, compute_sample_terms
from fastconv.training.objective import LossLike, Objective, parse_loss, to_label_array
from fastconv.training.protocol import TrainableModel
from fastconv.training.sample_set import SampleSet

if TYPE_CHECKING:
    from fastconv.executor import CancelCheck


def prepare_evaluation(
    model: TrainableModel, y: ArrayLike, sample_count: int, loss: LossLike = None
) -> tuple[InferencePipeline, Array]:
    """A pipeline for the task that y implies, and y as targets. The model keeps nothing that is inferred from y."""
    provenance = model.provenance
    labels = to_label_array(select_columns(y, provenance.target_names, "y"), sample_count)
    labels = provenance.centre_targets(labels)
    objective = Objective(model.graph, parse_loss(loss) or model.loss, model.task, model.classes)
    objective = objective.infer_for_evaluation(labels)
    pipeline = InferencePipeline(objective, model.preprocessing, provenance, model.inference.predictors)
    return pipeline, objective.encode(labels)


class Evaluator:
    def __init__(
        self,
        pipeline: InferencePipeline,
        threads: int | None,
        group: ProcessGroup,
        reject_gap: float | None = None,
        reject_distance: float | None = None,
    ) -> None:
        self._pipeline = pipeline
        self._threads = threads
        self._group = group
        self._reject_gap = reject_gap
        self._reject_distance = reject_distance

    def evaluate(self, samples: SampleSet, is_cancelled: CancelCheck = bool) -> Metrics | None:
        """Collective: each rank evaluates a shard. Returns None if any rank was cancelled."""
        total = MetricSums()
        for shard_sums in self._group.all_gather(self._sum_shard(samples, is_cancelled)):
            if shard_sums is None:
                return None
            total.merge(shard_sums)
        selection = slice(None) if samples.indices is None else samples.indices
        weights = None if samples.weights is None else samples.weights[selection]
        return total.compute_metrics(samples.targets[selection], weights, self._threads)

    def _sum_shard(self, samples: SampleSet, is_cancelled: CancelCheck) -> MetricSums | None:
        from fastconv.executor import Cancelled

        shard = self._group.get_shard(samples.size)
        chunk_size = self._pipeline.chunk_size
        sums = MetricSums()
        for start in shard[::chunk_size]:
            chunk = slice(start, min(start + chunk_size, shard.stop))
            indices = None if samples.indices is None else samples.indices[chunk]
            selection = chunk if indices is None else indices
            x = samples.x[chunk] if indices is None else samples.x
            try:
                scores = self._pipeline.compute_scores(x, self._threads, is_cancelled, indices)
            except Cancelled:
                return None
            weights = None if samples.weights is None else samples.weights[selection]
            sums.add_terms(self._compute_terms(scores, samples.targets[selection]), weights)
        return sums

    def _compute_terms(self, scores: Array, targets: Array) -> dict[str, Array]:
        def compute_block_terms(block: slice) -> dict[str, Array]:
            return self._compute_prediction_terms(scores[block], targets[block])

        block_terms = map_blocks(compute_block_terms, len(scores), scores[0].size, self._threads)
        terms = {name: np.concatenate([block[name] for block in block_terms]) for name in block_terms[0]}
        return {"loss": self._pipeline.objective.compute_losses(scores, targets, self._threads), **terms}

    def _compute_prediction_terms(self, scores: Array, targets: Array) -> dict[str, Array]:
        decoder = self._pipeline.decoder
        objective = self._pipeline.objective
        is_rejected = None
        if self._reject_gap is not None or self._reject_distance is not None:
            is_rejected = decoder.compute_rejection_mask(scores, self._reject_gap, self._reject_distance).reshape(-1)
        return compute_sample_terms(str(objective.task), *decoder.pair_with_targets(scores, targets), is_rejected)
