"""Binds a data set and its batches to a plan that computes losses."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastconv.compiler.program import MemorySpace
from fastconv.errors import FastconvError, ShapeError
from fastconv.executor.plan import ExecutionPlan
from fastconv.executor.samples import SampleAdapter
from fastconv.microkernels.batch import EMPTY_SLOT

type Array = NDArray[Any]
type SlotResults = tuple[Array, Array]  # (steps, batch size) each: the losses, and 1 where the class was correct


class Batches(NamedTuple):
    """(steps, batch size) each: a slot's sample or -1, the seed of its randomness, and its weight in the loss."""

    sample_indices: NDArray[np.int64]
    random_keys: NDArray[np.int64]
    sample_weights: NDArray[np.float32]


def has_labels(targets: Array) -> bool:
    return targets.ndim == 1 and targets.dtype.kind in "iu"


def _check_targets(targets: Array, indices: Array, output_count: int) -> None:
    if not has_labels(targets):
        if math.prod(targets.shape[1:]) != output_count:
            raise ShapeError(f"the model has {output_count} outputs, but the targets have shape {targets.shape}")
    elif indices.size:
        labels = targets[np.maximum(indices, 0)]
        max_label = max(2, output_count) - 1
        if labels.min() < 0 or labels.max() > max_label:
            raise FastconvError(f"class indices must be in 0..{max_label}, not {labels.min()}..{labels.max()}")


@contextmanager
def bind_batches(
    plan: ExecutionPlan, adapter: SampleAdapter, x: Array, targets: Array, output_count: int, batches: Batches
) -> Iterator[SlotResults]:
    """Check what the microkernels do not, and keep the bound arrays alive. Executing the plan fills the result."""
    step_count, batch_size = batches.sample_indices.shape
    if batch_size > plan.slot_count or batches.sample_indices.max(initial=EMPTY_SLOT) >= min(len(x), len(targets)):
        raise ShapeError(f"the batches do not fit {len(x)} samples, {len(targets)} targets and {plan.slot_count} slots")
    shape = step_count, plan.slot_count
    indices = np.full(shape, EMPTY_SLOT)
    keys = np.zeros(shape, np.int64)
    weights = np.zeros(shape, np.float32)
    results = np.empty((*shape, 2), np.float32)
    indices[:, :batch_size] = np.maximum(batches.sample_indices, EMPTY_SLOT)
    keys[:, :batch_size] = batches.random_keys
    weights[:, :batch_size] = batches.sample_weights
    _check_targets(targets, indices, output_count)
    if not adapter.is_readable(x):
        is_used = indices != EMPTY_SLOT
        rows = indices[is_used]
        x = adapter.convert_samples(x[rows])
        targets = targets[rows]
        indices[is_used] = np.arange(len(rows))
    targets = np.require(targets, np.int64 if has_labels(targets) else np.float32, ["C", "A"])
    plan.bind(MemorySpace.SAMPLES, x)
    plan.bind(MemorySpace.TARGETS, targets)
    plan.bind(MemorySpace.SAMPLE_INDICES, indices, indices.strides[0])
    plan.bind(MemorySpace.RANDOM_KEYS, keys, keys.strides[0])
    plan.bind(MemorySpace.SAMPLE_WEIGHTS, weights, weights.strides[0])
    plan.bind(MemorySpace.RESULTS, results, results.strides[0])
    yield results[:, :batch_size, 0], results[:, :batch_size, 1]
