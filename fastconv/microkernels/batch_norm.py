"""The per-channel arithmetic of batch normalisation, in float64. A work item is a channel.

`compute_moments` and `make_affine` make the passes over the data. These microkernels turn the sums of the former into
the factors of the latter.
"""

import math
from typing import NamedTuple

from numba import float64

from fastconv.microkernels.batch import EMPTY_SLOT, SlotOffsets
from fastconv.microkernels.definition import (
    AccessRange,
    DoublePointer,
    FloatPointer,
    IndexPointer,
    get_access_range,
    get_contiguous_ranges,
    microkernel,
)
from fastconv.runtime.jit import jit_inline

MOMENT_COUNT = 3  # for each channel: the element count, sum(a) and sum(a * x), where a is x or dy


class BatchNormParameters(NamedTuple):
    """Each pointer has one value for each channel."""

    weight: FloatPointer
    bias: FloatPointer
    running_mean: FloatPointer
    running_var: FloatPointer
    eps: float
    momentum: float

    def get_access_ranges(self, channels: int, *written: FloatPointer) -> list[AccessRange]:
        return get_contiguous_ranges(channels, *self[:4], written=written)


def _get_batch_moment_ranges(
    sample_moments: FloatPointer,
    offsets: SlotOffsets,
    sample_indices: IndexPointer,
    slot_count: int,
    pixel_count: int,
    shift_a: int,
    batch_moments: DoublePointer,
    item_count: int,
) -> list[AccessRange]:
    return [
        *offsets.get_access_ranges(sample_moments, slot_count, item_count, 3),
        get_access_range(sample_indices, slot_count),
        get_access_range(batch_moments, MOMENT_COUNT * item_count).mark_written(),
    ]


@microkernel(_get_batch_moment_ranges)
def reduce_batch_moments(
    sample_moments: FloatPointer,
    offsets: SlotOffsets,
    sample_indices: IndexPointer,
    slot_count: int,
    pixel_count: int,
    shift_a: int,
    batch_moments: DoublePointer,
    start: int,
    stop: int,
) -> None:
    """Sum the results of `compute_moments` over the non-empty slots of a batch, and undo its shift."""
    for c in range(start, stop):
        count = 0.0
        total = 0.0
        product_sum = 0.0
        for slot in range(slot_count):
            if sample_indices[slot] != EMPTY_SLOT:
                offset = offsets.samples[slot] + c * offsets.channel_stride
                shift = float64(sample_moments[offset])
                shifted_sum = float64(sample_moments[offset + offsets.pixel_stride])
                sample_sum = shifted_sum + pixel_count * shift * shift_a
                count += pixel_count
                total += sample_sum
                shifted_product_sum = sample_moments[offset + 2 * offsets.pixel_stride]
                product_sum += shifted_product_sum + shift * (sample_sum + shifted_sum * shift_a)
        batch_moments[MOMENT_COUNT * c] = count
        batch_moments[MOMENT_COUNT * c + 1] = total
        batch_moments[MOMENT_COUNT * c + 2] = product_sum


@jit_inline
def _compute_statistics(
    parameters: BatchNormParameters, moments: DoublePointer, use_batch_statistics: int, c: int
) -> tuple[float, float, float]:
    """The element count, mean and variance of channel c. The count is zero if they are the running statistics."""
    if not use_batch_statistics or moments[MOMENT_COUNT * c] < 2:
        return 0.0, float64(parameters.running_mean[c]), float64(parameters.running_var[c])
    count = moments[MOMENT_COUNT * c]
    mean = moments[MOMENT_COUNT * c + 1] / count
    variance = moments[MOMENT_COUNT * c + 2] / count - mean * mean
    return count, mean, 0.0 if variance < 0 else variance


def _get_forward_ranges(
    parameters: BatchNormParameters,
    moments: DoublePointer,
    use_batch_statistics: int,
    update_running_statistics: int,
    scale: FloatPointer,
    shift: FloatPointer,
    item_count: int,
) -> list[AccessRange]:
    moment_range = get_access_range(moments, MOMENT_COUNT * item_count * use_batch_statistics)
    is_updated = use_batch_statistics and update_running_statistics
    updated_statistics = (parameters.running_mean, parameters.running_var) if is_updated else ()
    return [*parameters.get_access_ranges(item_count, scale, shift, *updated_statistics), moment_range]


@microkernel(_get_forward_ranges)
def compute_forward_factors(
    parameters: BatchNormParameters,
    moments: DoublePointer,
    use_batch_statistics: int,
    update_running_statistics: int,
    scale: FloatPointer,
    shift: FloatPointer,
    start: int,
    stop: int,
) -> None:
    """Write the factors of y = x * scale + shift, from the batch's statistics or the running statistics."""
    for c in range(start, stop):
        count, mean, variance = _compute_statistics(parameters, moments, use_batch_statistics, c)
        if count and update_running_statistics:
            parameters.running_mean[c] += parameters.momentum * (mean - parameters.running_mean[c])
            unbiased_variance = variance * count / (count - 1)
            parameters.running_var[c] += parameters.momentum * (unbiased_variance - parameters.running_var[c])
        scale[c] = parameters.weight[c] / math.sqrt(variance + parameters.eps)
        shift[c] = parameters.bias[c] - mean * scale[c]


def _get_backward_ranges(
    parameters: BatchNormParameters,
    x_moments: DoublePointer,
    dy_moments: DoublePointer,
    first_dst: FloatPointer,
    second_dst: FloatPointer,
    item_count: int,
) -> list[AccessRange]:
    moment_ranges = get_contiguous_ranges(MOMENT_COUNT * item_count, x_moments, dy_moments)
    return parameters.get_access_ranges(item_count, first_dst, second_dst) + moment_ranges


@microkernel(_get_backward_ranges)
def compute_parameter_grads(
    parameters: BatchNormParameters,
    x_moments: DoublePointer,
    dy_moments: DoublePointer,
    weight_grad: FloatPointer,
    bias_grad: FloatPointer,
    start: int,
    stop: int,
) -> None:
    for c in range(start, stop):
        _, mean, variance = _compute_statistics(parameters, x_moments, 1, c)
        bias_grad[c] = dy_moments[MOMENT_COUNT * c + 1]
        centred_product_sum = dy_moments[MOMENT_COUNT * c + 2] - mean * dy_moments[MOMENT_COUNT * c + 1]
        weight_grad[c] = centred_product_sum / math.sqrt(variance + parameters.eps)


@microkernel(_get_backward_ranges)
def compute_backward_factors(
    parameters: BatchNormParameters,
    x_moments: DoublePointer,
    dy_moments: DoublePointer,
    slope: FloatPointer,
    shift: FloatPointer,
    start: int,
    stop: int,
) -> None:
    """Write the factors of dx = dy * scale + x * slope + shift, where `scale` is the forward pass's."""
    for c in range(start, stop):
        count, mean, variance = _compute_statistics(parameters, x_moments, 1, c)
        scale_per_element = parameters.weight[c] / math.sqrt(variance + parameters.eps) / count if count else 0.0
        dy_sum = dy_moments[MOMENT_COUNT * c + 1]
        slope[c] = -scale_per_element * (dy_moments[MOMENT_COUNT * c + 2] - mean * dy_sum) / (variance + parameters.eps)
        shift[c] = -scale_per_element * dy_sum - slope[c] * mean
