"""Detection of diverging losses and weights."""

import math
from typing import NamedTuple

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.archive import NamedArrays
from fastconv.graph import Graph
from fastconv.training.arrays import Array

# Saturating units can keep a diverged classifier finite, so growth past these factors also counts as divergence.
# Regression has no such bound, since its targets may have any magnitude.
MAX_LOSS_GROWTH = 1e6
MAX_WEIGHT_GROWTH = 1e4
MAX_STABLE_LOSS_GROWTH = 100  # past this, the weights may already be diverging, and are no restore point


class DivergenceError(FastconvError):
    """The loss or the weights diverged. The model's weights have been restored to an earlier step."""

    restored_step = 0  # of the call, at which the restored weights were copied


class Divergence(NamedTuple):
    step: int
    symptom: str


class DivergenceMonitor:
    """Compares losses with the first one, and weights with `initial_weights`. `is_bounded` limits their growth."""

    def __init__(self, graph: Graph, initial_weights: NamedArrays, is_bounded: bool) -> None:
        self._graph = graph
        self._is_bounded = is_bounded
        self._restore_point_magnitude = self._compute_trainable_magnitude(initial_weights)
        self._weight_limit = MAX_WEIGHT_GROWTH * self._restore_point_magnitude if is_bounded else math.inf
        self._first_loss = math.nan  # its absolute value, and at least 1
        self._last_loss = 0.0

    @property
    def is_loss_growing(self) -> bool:
        """Whether the last accepted loss is far above the first."""
        return self._last_loss > MAX_STABLE_LOSS_GROWTH * self._first_loss

    def is_acceptable(self, losses: Array) -> Array:
        has_limit = self._is_bounded and math.isfinite(self._first_loss)
        return np.abs(losses) < (MAX_LOSS_GROWTH * self._first_loss if has_limit else math.inf)

    def diagnose_losses(self, losses: Array, prior_steps: int) -> Divergence | None:
        """`losses` are the means of the steps that follow the first `prior_steps`."""
        if not math.isfinite(self._first_loss):
            self._first_loss = max(abs(float(losses[0])), 1.0)
        if (is_acceptable := self.is_acceptable(losses)).all():
            self._last_loss = abs(float(losses[-1]))
            return None
        index = int(is_acceptable.argmin())
        return Divergence(prior_steps + index + 1, f"the loss is {losses[index]:.3g}")

    def diagnose_weights(self, weights: NamedArrays, step: int) -> Divergence | None:
        trainable = self._graph.get_trainable_parameters()
        for key, value in weights.items():
            magnitude = _compute_max_abs(value)
            if not magnitude < (self._weight_limit if key in trainable else math.inf):  # true for NaN
                return Divergence(step, f"{key!r} has reached {magnitude:.3g}")
        return None

    def accept_restore_point(self, weights: NamedArrays) -> bool:
        """Whether `weights` are stable enough to restore. If so, later ones are compared with them."""
        magnitude = self._compute_trainable_magnitude(weights)
        if self.is_loss_growing or magnitude > MAX_WEIGHT_GROWTH * self._restore_point_magnitude:
            return False
        self._restore_point_magnitude = magnitude
        return True

    def _compute_trainable_magnitude(self, weights: NamedArrays) -> float:
        return max([1.0, *[_compute_max_abs(weights[key]) for key in self._graph.get_trainable_parameters()]])


def _compute_max_abs(values: Array) -> float:
    return float(np.abs(values).max())
