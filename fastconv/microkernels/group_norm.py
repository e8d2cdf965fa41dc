"""The per-channel arithmetic of group normalisation, in float64. A work item is a slot.

As in batch_norm.py, it turns the sums of `compute_moments` into the factors of `make_affine`, here for each sample.
"""

import math
from typing import NamedTuple

from numba import float64

from fastconv.microkernels.batch import SlotOffsets
from fastconv.microkernels.definition import AccessRange, FloatPointer, get_access_range, microkernel
from fastconv.runtime.jit import jit_inline


class GroupNormOperands(NamedTuple):
    """`moments` are those of x, at `moment_offsets`. Every array of factors is at `factor_offsets`."""

    moments: FloatPointer
    moment_offsets: SlotOffsets
    factor_offsets: SlotOffsets
    weight: FloatPointer
    bias: FloatPointer
    channels: int
    group_size: int
    pixel_count: int
    eps: float

    def get_access_ranges(
        self, slot_count: int, moments: list[FloatPointer], factors: list[FloatPointer]
    ) -> list[AccessRange]:
        """The operands and `moments` are read, and `factors` are written."""
        ranges = [get_access_range(self.weight, self.channels), get_access_range(self.bias, self.channels)]
        for pointer in self.moments, *moments:
            ranges += self.moment_offsets.get_access_ranges(pointer, slot_count, self.channels, 3)
        for pointer in factors:
            ranges += self.factor_offsets.get_access_ranges(pointer, slot_count, self.channels, 1, is_write=True)
        return ranges


@jit_inline
def _load_moments(moments: FloatPointer, offsets: SlotOffsets, slot: int, c: int) -> tuple[float, float, float]:
    offset = offsets.samples[slot] + c * offsets.channel_stride
    stride = offsets.pixel_stride
    return float64(moments[offset]), float64(moments[offset + stride]), float64(moments[offset + 2 * stride])


@jit_inline
def _compute_group_statistics(operands: GroupNormOperands, slot: int, first_channel: int) -> tuple[float, float]:
    """The mean, and the reciprocal of the standard deviation."""
    origin = _load_moments(operands.moments, operands.moment_offsets, slot, first_channel)[0]
    total = 0.0
    square_sum = 0.0
    for c in range(first_channel, first_channel + operands.group_size):
        shift, shifted_sum, shifted_square_sum = _load_moments(operands.moments, operands.moment_offsets, slot, c)
        shift -= origin
        total += shifted_sum + operands.pixel_count * shift
        square_sum += shifted_square_sum + shift * (2 * shifted_sum + operands.pixel_count * shift)
    count = operands.group_size * operands.pixel_count
    variance = square_sum / count - (total / count) ** 2
    return origin + total / count, 1 / math.sqrt((0.0 if variance < 0 else variance) + operands.eps)


@microkernel(lambda operands, scale, shift, item_count: operands.get_access_ranges(item_count, [], [scale, shift]))
def compute_group_factors(
    operands: GroupNormOperands, scale: FloatPointer, shift: FloatPointer, start: int, stop: int
) -> None:
    """Write the factors of y = x * scale + shift."""
    offsets = operands.factor_offsets
    for slot in range(start, stop):
        for first_channel in range(0, operands.channels, operands.group_size):
            mean, inverse_deviation = _compute_group_statistics(operands, slot, first_channel)
            for c in range(first_channel, first_channel + operands.group_size):
                index = offsets.samples[slot] + c * offsets.channel_stride
                scale[index] = operands.weight[c] * inverse_deviation
                shift[index] = operands.bias[c] - mean * scale[index]


class GroupNormGrads(NamedTuple):
    """Each sample's gradients of the parameters, and the factors of dx = dy * scale + x * slope + shift."""

    weight: FloatPointer
    bias: FloatPointer
    slope: FloatPointer
    shift: FloatPointer


@microkernel(lambda operands, dy, grads, item_count: operands.get_access_ranges(item_count, [dy], list(grads)))
def compute_group_grads(
    operands: GroupNormOperands, dy_moments: FloatPointer, grads: GroupNormGrads, start: int, stop: int
) -> None:
    offsets = operands.factor_offsets
    for slot in range(start, stop):
        for first_channel in range(0, operands.channels, operands.group_size):
            mean, inverse_deviation = _compute_group_statistics(operands, slot, first_channel)
            grad_sum = 0.0  # of the gradient of the normalised values, and of its product with them
            product_sum = 0.0
            for c in range(first_channel, first_channel + operands.group_size):
                x_shift, dy_sum, shifted_product_sum = _load_moments(dy_moments, operands.moment_offsets, slot, c)
                weight_grad = (shifted_product_sum + (x_shift - mean) * dy_sum) * inverse_deviation
                index = offsets.samples[slot] + c * offsets.channel_stride
                grads.weight[index] = weight_grad
                grads.bias[index] = dy_sum
                grad_sum += operands.weight[c] * dy_sum
                product_sum += operands.weight[c] * weight_grad
            scale_per_element = inverse_deviation / (operands.group_size * operands.pixel_count)
            slope = -product_sum * scale_per_element * inverse_deviation
            for c in range(first_channel, first_channel + operands.group_size):
                index = offsets.samples[slot] + c * offsets.channel_stride
                grads.slope[index] = slope
                grads.shift[index] = -grad_sum * scale_per_element - grads.slope[index] * mean
