"""The error-reject curve of a classifier."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastconv.errors import FastconvError
from fastconv.training.arrays import Array
from fastconv.training.evaluator import prepare_evaluation
from fastconv.training.model import Model


@dataclass(frozen=True)
class RejectionCurve:
    """At each threshold, the fraction of samples `rejected` (rising from 0) and the `error` rate of the others."""

    thresholds: Array
    rejected: Array
    error: Array

    def at_error(self, error: float) -> tuple[float, float]:
        """The first threshold with an error rate of at most `error`, and the fraction it rejects; (nan, 1) if none."""
        indices = np.flatnonzero(self.error <= error)
        if not len(indices):
            return np.nan, 1.0
        return float(self.thresholds[indices[0]]), float(self.rejected[indices[0]])


def rejection_curve(model: Model, x: ArrayLike, y: ArrayLike, by: str = "gap") -> RejectionCurve:
    """The error-reject curve. Its thresholds are for `reject_gap` or, with by="distance", for `reject_distance`."""
    if by not in ("gap", "distance"):
        raise FastconvError(f'by must be "gap" or "distance", not {by!r}')
    x = model.inference.validator.validate_samples(x)
    pipeline, targets = prepare_evaluation(model, y, len(x))
    decoder = pipeline.decoder
    scores = pipeline.compute_scores(x)
    confidence = (decoder.compute_gaps(scores) if by == "gap" else -decoder.compute_min_distances(scores)).reshape(-1)
    order = np.argsort(confidence, kind="stable")
    levels, rejected_counts = np.unique(confidence[order], return_index=True)  # ties are rejected together
    is_error = np.not_equal(*decoder.pair_with_targets(scores, targets)).reshape(-1)[order]
    accepted_error_counts = np.cumsum(is_error[::-1])[::-1][rejected_counts]
    thresholds = levels if by == "gap" else -levels
    return RejectionCurve(thresholds, rejected_counts / len(x), accepted_error_counts / (len(x) - rejected_counts))
