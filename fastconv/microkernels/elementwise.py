"""Binary operations, affine maps and dropout. In those that take a flat `size`, a work item is a vector."""

import functools
from typing import NamedTuple

from fastconv.microkernels.definition import (
    AccessRange,
    FloatPointer,
    Microkernel,
    get_access_range,
    get_contiguous_ranges,
    microkernel,
)
from fastconv.runtime.integers import ceil_div
from fastconv.simd.lanes import hash_to_uniform
from fastconv.simd.memory import load, masked_load, masked_store, store, zeros
from fastconv.simd.offsets import get_lane_count
from fastconv.simd.tile import fma, maximum, where_less

ADD, ADD_RELU, MULTIPLY = range(3)
SCALE_ROWS_PER_BLOCK = 8  # few enough streams for the prefetcher


@microkernel(lambda a, b, dst, size, kind, item_count: get_contiguous_ranges(size, a, b, written=[dst]))
def apply_binary(
    a: FloatPointer, b: FloatPointer, dst: FloatPointer, size: int, kind: int, start: int, stop: int
) -> None:
    """`kind` is ADD, ADD_RELU or MULTIPLY."""
    lanes = get_lane_count(a)
    for i in range(start * lanes, stop * lanes, lanes):
        x = masked_load(a, i, size - i)
        y = masked_load(b, i, size - i)
        result = x * y if kind == MULTIPLY else x + y
        masked_store(dst, i, maximum(result, 0.0) if kind == ADD_RELU else result, size - i)


class AffineTerm(NamedTuple):
    """The product of values (rows, width) and factors (width,)."""

    values: FloatPointer
    factors: FloatPointer


class AffineGeometry(NamedTuple):
    """Images of `pixel_count` rows of `width`. Each image's factors start `factor_stride` after the last one's."""

    width: int
    pixel_count: int
    factor_stride: int

    def get_factor_size(self, image_count: int) -> int:
        return (image_count - 1) * self.factor_stride + self.width


@functools.cache
def make_affine(term_count: int, has_shift: bool = True) -> Microkernel:
    """dst (rows, width) = first + second + shift (width,). A work item is a row.

    `second` is read only if term_count is 2, and `shift` only if `has_shift`.
    """

    def get_ranges(
        first: AffineTerm,
        second: AffineTerm,
        shift: FloatPointer,
        dst: FloatPointer,
        geometry: AffineGeometry,
        relu: int,
        item_count: int,
    ) -> list[AccessRange]:
        factor_size = geometry.get_factor_size(ceil_div(item_count, geometry.pixel_count))
        factor_ranges = get_contiguous_ranges(factor_size, first.factors, second.factors, shift)
        size = item_count * geometry.width
        return factor_ranges + get_contiguous_ranges(size, first.values, second.values, written=[dst])

    @microkernel(get_ranges, term_count, has_shift)
    def apply_affine(
        first: AffineTerm,
        second: AffineTerm,
        shift: FloatPointer,
        dst: FloatPointer,
        geometry: AffineGeometry,
        relu: int,
        start: int,
        stop: int,
    ) -> None:
        width, pixel_count, factor_stride = geometry
        for image in range(start // pixel_count, ceil_div(stop, pixel_count)):
            first_row = max(start, image * pixel_count)
            stop_row = min(stop, (image + 1) * pixel_count)
            for row_offset in range(first_row * width, stop_row * width, width):
                for column in range(0, width, get_lane_count(dst)):
                    factor_index = image * factor_stride + column
                    remaining = width - column
                    values = masked_load(first.values, row_offset + column, remaining)
                    factors = masked_load(first.factors, factor_index, remaining)
                    shifts = masked_load(shift, factor_index, remaining) if has_shift else factors
                    result = fma(values, factors, shifts) if has_shift else values * factors
                    if term_count == 2:
                        second_values = masked_load(second.values, row_offset + column, remaining)
                        result = fma(second_values, masked_load(second.factors, factor_index, remaining), result)
                    masked_store(dst, row_offset + column, maximum(result, 0.0) if relu else result, remaining)

    return apply_affine


def _get_scale_backward_ranges(
    term: AffineTerm,
    dy: FloatPointer,
    dx: FloatPointer,
    factor_grads: FloatPointer,
    geometry: AffineGeometry,
    item_count: int,
) -> list[AccessRange]:
    return [
        *get_contiguous_ranges(item_count * geometry.pixel_count * geometry.width, term.values, dy, written=[dx]),
        get_access_range(term.factors, geometry.get_factor_size(item_count)),
        get_access_range(factor_grads, item_count * geometry.width).mark_written(),
    ]


@microkernel(_get_scale_backward_ranges)
def scale_backward(
    term: AffineTerm,
    dy: FloatPointer,
    dx: FloatPointer,
    factor_grads: FloatPointer,
    geometry: AffineGeometry,
    start: int,
    stop: int,
) -> None:
    """Both gradients of `term` in one pass, on whole vectors. `factor_grads` is (images, width).

    A work item is an image.
    """
    width, pixel_count, factor_stride = geometry
    for image in range(start, stop):
        for block_start in range(0, pixel_count, SCALE_ROWS_PER_BLOCK):
            first_offset = (image * pixel_count + block_start) * width
            stop_offset = first_offset + min(SCALE_ROWS_PER_BLOCK, pixel_count - block_start) * width
            for column in range(0, width, get_lane_count(dx)):
                factors = load(term.factors, image * factor_stride + column)
                total = zeros(dx, 0)
                for i in range(first_offset + column, stop_offset, width):
                    grad = load(dy, i)
                    total = fma(grad, load(term.values, i), total)
                    store(dx, i, grad * factors)
                if block_start:
                    total = total + load(factor_grads, image * width + column)
                store(factor_grads, image * width + column, total)


def _get_dropout_ranges(
    x: FloatPointer,
    y: FloatPointer,
    keys: FloatPointer,
    pixel_count: int,
    padded_channels: int,
    rate: float,
    item_count: int,
) -> list[AccessRange]:
    key_range = get_access_range(keys, ceil_div(item_count, pixel_count) * padded_channels)
    return [*get_contiguous_ranges(item_count * padded_channels, x, written=[y]), key_range]


@microkernel(_get_dropout_ranges)
def dropout(
    x: FloatPointer,
    y: FloatPointer,
    keys: FloatPointer,
    pixel_count: int,
    padded_channels: int,
    rate: float,
    start: int,
    stop: int,
) -> None:
    """Both the forward and the backward pass. A work item is a pixel.

    x and y are (n, pixel_count, padded_channels), and `keys` (n, padded_channels) holds random bits.
    """
    scale = 1 / (1 - rate) if rate < 1 else 0.0
    image = start // pixel_count
    pixel = start % pixel_count
    for offset in range(start * padded_channels, stop * padded_channels, padded_channels):
        for c in range(0, padded_channels, get_lane_count(x)):
            uniform = hash_to_uniform(load(keys, image * padded_channels + c), pixel)
            store(y, offset + c, where_less(uniform, rate, 0.0, load(x, offset + c) * scale))
        image, pixel = (image, pixel + 1) if pixel + 1 < pixel_count else (image + 1, 0)
