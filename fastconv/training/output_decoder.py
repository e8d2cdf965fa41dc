"""Conversion of scores to labels, values, probabilities and rejections."""

from functools import cached_property

import numpy as np

from fastconv.errors import FastconvError
from fastconv.training.arrays import Array
from fastconv.training.objective import Objective


class OutputDecoder:
    """Scores are the (N, outputs) results of `objective.score_graph`. The objective has a task."""

    def __init__(self, objective: Objective, target_offset: list[float] | None) -> None:
        self._objective = objective
        self._task = objective.task
        self._target_offset = target_offset
        self._has_distances = objective.outputs_distances
        self._has_binary_logits = objective.has_binary_logits
        self._threshold = 0.0 if self._has_binary_logits else 0.5

    @cached_property
    def labels(self) -> Array:
        """The label of each class index."""
        classes = self._objective.classes
        class_count = 2 if self._task == "binary" else max(2, self._objective.graph.output.shape[0])
        return np.array(classes) if classes else np.arange(class_count)

    def classify(self, scores: Array) -> Array:
        """The class index of each sample; for multilabel, 0 or 1 for each output."""
        if self._task == "multiclass":
            class_scores = scores[:, : len(self.labels)]
            return class_scores.argmin(1) if self._has_distances else class_scores.argmax(1)
        is_positive = (self._reduce_pairs(scores) > self._threshold).astype(np.int64)
        return np.minimum(is_positive[:, 0], len(self.labels) - 1) if self._task == "binary" else is_positive

    def decode_predictions(self, scores: Array) -> Array:
        """What `Model.predict` returns."""
        if self._task == "regression":
            values = self._decode_values(scores)
            if self._target_offset is not None:
                values = values + np.reshape(self._target_offset, (-1,) + (1,) * (values.ndim - 2))
            return values[:, 0] if values.shape[1:] == (1,) else values
        return self.classify(scores) if self._task == "multilabel" else self.labels[self.classify(scores)]

    def compute_probabilities(self, scores: Array) -> Array:
        objective = self._objective
        if self._task == "regression" and not self._has_binary_logits:
            raise FastconvError(
                f"a regression model with the {objective.loss_name or 'custom'} loss has no probabilities; "
                "use predict()"
            )
        if self._task == "multiclass":
            scores = scores[:, : len(self.labels)]
            has_custom_logits = objective.loss_name is None and not objective.outputs_probabilities
            has_logits = objective.loss_name in ("cross_entropy", "focal", "nll") or objective.outputs_log_probabilities
            if self._has_distances or has_logits or has_custom_logits:
                logits = -scores if self._has_distances else scores
                exponentials = np.exp(logits - logits.max(1, keepdims=True))
                return exponentials / exponentials.sum(1, keepdims=True)
        probabilities = _apply_sigmoid(scores) if self._has_binary_logits else self._reduce_pairs(scores).clip(0, 1)
        if self._task == "multiclass":
            probabilities = probabilities + np.float32(1e-30)
            return probabilities / probabilities.sum(1, keepdims=True)
        if (objective.output_count == 1 or objective.contrastive_margin) and self._task != "multilabel":
            return np.concatenate([1 - probabilities, probabilities], axis=1)
        return probabilities

    def compute_gaps(self, scores: Array) -> Array:
        """The margin between each sample's two best scores."""
        if self._task == "binary":
            return np.abs(self._reduce_pairs(scores)[:, 0] - self._threshold)
        if self._task != "multiclass":
            raise FastconvError(f"rejection needs one class for each sample, but this is a {self._task} model")
        sorted_costs = np.sort(scores if self._has_distances else -scores, axis=1)
        return sorted_costs[:, 1] - sorted_costs[:, 0]

    def compute_min_distances(self, scores: Array) -> Array:
        """The distance from each sample to its nearest centre."""
        if not self._has_distances:
            raise FastconvError(
                "rejection by distance needs a model that ends in an RBF layer, "
                f"not in {self._objective.graph.output}; reject by gap"
            )
        return scores.min(1)

    def compute_rejection_mask(self, scores: Array, min_gap: float | None, max_distance: float | None) -> Array:
        is_ambiguous = False if min_gap is None else self.compute_gaps(scores) < min_gap
        is_outlier = False if max_distance is None else self.compute_min_distances(scores) > max_distance
        return np.logical_or(is_ambiguous, is_outlier)

    def pair_with_targets(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """The predictions and the targets in the form that the metrics take."""
        if self._task == "regression":
            return self._decode_values(scores).reshape(targets.shape), targets
        if targets.ndim == 2:
            targets = targets.argmax(1) if self._task == "multiclass" else targets > 0.5
        return self.classify(scores).reshape(targets.shape), targets

    def _reduce_pairs(self, scores: Array) -> Array:
        """Under the contrastive loss, the (N, 1) similarities 1 - distance / margin; otherwise `scores`.

        If a pair is similar with probability p, its expected loss is least at the distance (1 - p) * margin.
        """
        if not (margin := self._objective.contrastive_margin):
            return scores
        distances = np.sqrt(np.square(scores).sum(tuple(range(1, scores.ndim))))
        return 1 - distances[:, None] / margin

    def _decode_values(self, scores: Array) -> Array:
        return _apply_sigmoid(scores) if self._has_binary_logits else scores


def _apply_sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))
