"""Losses on rows of outputs and targets. A work item is a slot of the batch."""

import functools
import math
from typing import NamedTuple

from fastconv.microkernels.batch import EMPTY_SLOT
from fastconv.microkernels.definition import (
    AccessRange,
    FloatPointer,
    IndexPointer,
    Microkernel,
    get_access_range,
    get_contiguous_ranges,
    microkernel,
)
from fastconv.microkernels.reorder import fill_range
from fastconv.microkernels.rowwise import RowLayout, compute_row_softmax
from fastconv.runtime.pointers import offset_pointer
from fastconv.simd.memory import masked_load, masked_store
from fastconv.simd.offsets import get_lane_count

CROSS_ENTROPY, BINARY_CROSS_ENTROPY, SQUARED_ERROR, RBF_DISTANCE, RBF_MAP, NLL = range(6)


class LossBuffers(NamedTuple):
    """`outputs`, `targets` and `grads` have one row for each slot, and `results` one pair (loss, is_correct)."""

    outputs: FloatPointer
    targets: FloatPointer
    grads: FloatPointer
    results: FloatPointer
    row: RowLayout

    def get_access_ranges(
        self, slot_count: int, writes_targets: bool = False, writes_results: bool = True
    ) -> list[AccessRange]:
        outputs, targets, grads = self.row.get_access_ranges(
            slot_count, self.outputs, self.targets, written=[self.grads]
        )
        results = get_access_range(self.results, 2 * slot_count)
        return [outputs, targets.mark_written(writes_targets), grads, results.mark_written(writes_results)]


class Targets(NamedTuple):
    """The data set's `labels`, or else its rows of `values`. The caller checks `sample_indices` against their length.

    Label smoothing maps a target t to t * smoothing_scale + smoothing_offset. If `has_class_weights`, each class's
    target is then multiplied by its entry of `class_weights`, as in PyTorch. The predicted class is the argmax of
    sign * output; a single output predicts class 1 above `threshold`. If `is_binary`, the label itself is the first
    target.
    """

    sample_indices: IndexPointer
    labels: IndexPointer
    values: FloatPointer
    has_labels: int
    is_binary: int
    smoothing_scale: float
    smoothing_offset: float
    sign: float
    threshold: float
    has_class_weights: int
    class_weights: FloatPointer


def _get_target_ranges(buffers: LossBuffers, src: Targets, item_count: int) -> list[AccessRange]:
    return [
        *buffers.get_access_ranges(item_count, writes_targets=True),
        get_access_range(src.sample_indices, item_count),
        *get_contiguous_ranges(0, src.labels, src.values),
        get_access_range(src.class_weights, buffers.row.width * src.has_class_weights),
    ]


@microkernel(_get_target_ranges)
def fetch_targets(buffers: LossBuffers, src: Targets, start: int, stop: int) -> None:
    """Write each slot's targets and is_correct, and zero its gradient."""
    width, stride = buffers.row
    for slot in range(start, stop):
        output = offset_pointer(buffers.outputs, slot * stride)
        target = offset_pointer(buffers.targets, slot * stride)
        sample = src.sample_indices[slot]
        is_correct = False
        fill_range(offset_pointer(buffers.grads, slot * stride), stride, 0.0)
        fill_range(target, stride, src.smoothing_offset)
        if sample != EMPTY_SLOT and not src.has_labels:
            for i in range(width):
                target[i] += src.smoothing_scale * src.values[sample * width + i]
        elif sample != EMPTY_SLOT and src.is_binary:
            target[0] += src.smoothing_scale * src.labels[sample]
            is_correct = (output[0] > src.threshold) == (src.labels[sample] == 1)
        elif sample != EMPTY_SLOT:
            target[src.labels[sample]] += src.smoothing_scale
            argmax = 0
            for i in range(1, width):
                argmax = i if src.sign * output[i] > src.sign * output[argmax] else argmax
            is_correct = argmax == src.labels[sample]
            for i in range(width * src.has_class_weights):
                target[i] *= src.class_weights[i]
        buffers.results[2 * slot + 1] = is_correct


@functools.cache
def make_loss(kind: int) -> Microkernel:
    """Write each slot's loss and its gradient.

    `coefficient` is the sign of the logits for CROSS_ENTROPY, the scale for SQUARED_ERROR, and j for RBF_MAP.
    """

    @microkernel(lambda buffers, coefficient, item_count: buffers.get_access_ranges(item_count), kind)
    def compute_loss(buffers: LossBuffers, coefficient: float, start: int, stop: int) -> None:
        width, stride = buffers.row
        for slot in range(start, stop):
            y = offset_pointer(buffers.outputs, slot * stride)
            target = offset_pointer(buffers.targets, slot * stride)
            grad = offset_pointer(buffers.grads, slot * stride)
            loss = 0.0
            if kind == CROSS_ENTROPY:
                log_sum_exp = compute_row_softmax(y, grad, width, coefficient, -math.inf)
                target_sum = 0.0
                for i in range(width):
                    loss += target[i] * (log_sum_exp - coefficient * y[i])
                    target_sum += target[i]
                for i in range(width):
                    grad[i] = coefficient * (target_sum * grad[i] - target[i])
            elif kind == BINARY_CROSS_ENTROPY:
                for i in range(width):
                    exp_neg_abs = math.exp(-abs(y[i]))
                    probability = (1.0 if y[i] >= 0 else exp_neg_abs) / (1.0 + exp_neg_abs)
                    loss += (max(y[i], 0.0) - y[i] * target[i] + math.log1p(exp_neg_abs)) / width
                    grad[i] = (probability - target[i]) / width
            elif kind == SQUARED_ERROR:
                for i in range(width):
                    loss += coefficient * (y[i] - target[i]) * (y[i] - target[i])
                    grad[i] = 2 * coefficient * (y[i] - target[i])
            elif kind == NLL:
                for i in range(width):
                    loss -= target[i] * y[i] if target[i] else 0.0  # another class's y may be -inf
                    grad[i] = -target[i]
            else:
                if kind == RBF_MAP:
                    loss = compute_row_softmax(y, grad, width, -1.0, -coefficient)
                for i in range(width):
                    loss += target[i] * y[i]
                    grad[i] = target[i] - grad[i]
            buffers.results[2 * slot] = loss

    return compute_loss


def _get_sample_weight_ranges(
    buffers: LossBuffers, sample_indices: IndexPointer, weights: FloatPointer, item_count: int
) -> list[AccessRange]:
    return buffers.get_access_ranges(item_count) + get_contiguous_ranges(item_count, sample_indices, weights)


@microkernel(_get_sample_weight_ranges)
def apply_sample_weights(
    buffers: LossBuffers, sample_indices: IndexPointer, weights: FloatPointer, start: int, stop: int
) -> None:
    """Scale each slot's gradient by its weight, and zero the loss and gradient of empty slots."""
    width, stride = buffers.row
    for slot in range(start, stop):
        grad = offset_pointer(buffers.grads, slot * stride)
        if sample_indices[slot] == EMPTY_SLOT:
            buffers.results[2 * slot] = 0
            fill_range(grad, width, 0.0)
        for i in range(0, width, get_lane_count(grad)):
            masked_store(grad, i, masked_load(grad, i, width - i) * weights[slot], width - i)
