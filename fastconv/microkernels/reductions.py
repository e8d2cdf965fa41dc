"""Reductions: column sums, per-channel moments and the sum of squares."""

from fastconv.microkernels.definition import (
    AccessRange,
    DoublePointer,
    FloatPointer,
    get_access_range,
    get_contiguous_ranges,
    microkernel,
)
from fastconv.microkernels.reorder import StridedRows
from fastconv.runtime.pointers import offset_pointer
from fastconv.simd.lanes import reduce_sum
from fastconv.simd.memory import load, masked_load, masked_load_converted, masked_store, store, zeros
from fastconv.simd.offsets import get_lane_count
from fastconv.simd.tile import fma

ROWS_PER_BLOCK = 64  # blocked summation limits the rounding error, and keeps a block in the cache


def _get_column_sum_ranges(
    src: StridedRows, dst: FloatPointer, row_count: int, width: int, accumulate: int, item_count: int
) -> list[AccessRange]:
    return [src.get_access_range(1, row_count, width), get_access_range(dst, width).mark_written()]


@microkernel(_get_column_sum_ranges)
def sum_columns(
    src: StridedRows, dst: FloatPointer, row_count: int, width: int, accumulate: int, start: int, stop: int
) -> None:
    """Store or accumulate the column sums of src (row_count, width). A work item is a vector of columns."""
    lanes = get_lane_count(dst)
    for block_start in range(0, row_count, ROWS_PER_BLOCK):
        for column in range(start * lanes, stop * lanes, lanes):
            total = zeros(dst, 0)
            for row in range(block_start, min(block_start + ROWS_PER_BLOCK, row_count)):
                total = total + masked_load(src.data, row * src.stride + column, width - column)
            if accumulate or block_start:
                total = total + masked_load(dst, column, width - column)
            masked_store(dst, column, total, width - column)


def _get_moment_ranges(
    a: FloatPointer,
    b: FloatPointer,
    dst: FloatPointer,
    pixel_count: int,
    padded_channels: int,
    shift_a: int,
    item_count: int,
) -> list[AccessRange]:
    src_ranges = get_contiguous_ranges(item_count * pixel_count * padded_channels, a, b)
    return [*src_ranges, get_access_range(dst, item_count * 3 * padded_channels).mark_written()]


@microkernel(_get_moment_ranges)
def compute_moments(
    a: FloatPointer,
    b: FloatPointer,
    dst: FloatPointer,
    pixel_count: int,
    padded_channels: int,
    shift_a: int,
    start: int,
    stop: int,
) -> None:
    """Write s, sum(a') and sum(a' * (b - s)) to dst (n, 3, padded_channels). A work item is an image.

    a and b are (n, pixel_count, padded_channels). The shift s is b's first pixel, which is close enough to the mean to
    prevent cancellation. a' is a - s if `shift_a`, else a.
    """
    for image in range(start, stop):
        a_image = offset_pointer(a, image * pixel_count * padded_channels)
        b_image = offset_pointer(b, image * pixel_count * padded_channels)
        moments = offset_pointer(dst, image * 3 * padded_channels)
        for block_start in range(0, pixel_count, ROWS_PER_BLOCK):
            for c in range(0, padded_channels, get_lane_count(a)):
                b_shift = load(b_image, c)
                product_sum = zeros(a, 0)
                total = zeros(a, 0)
                a_shift = b_shift if shift_a else total
                first_offset = block_start * padded_channels + c
                block_stop = min(block_start + ROWS_PER_BLOCK, pixel_count)
                for i in range(first_offset, block_stop * padded_channels, padded_channels):
                    value = load(a_image, i) - a_shift
                    total = total + value
                    product_sum = fma(value, load(b_image, i) - b_shift, product_sum)
                if block_start:
                    total = total + load(moments, padded_channels + c)
                    product_sum = product_sum + load(moments, 2 * padded_channels + c)
                store(moments, c, b_shift)
                store(moments, padded_channels + c, total)
                store(moments, 2 * padded_channels + c, product_sum)


@microkernel(lambda src, size, dst, item_count: [get_access_range(src, size), get_access_range(dst, 1).mark_written()])
def sum_squares(src: FloatPointer, size: int, dst: DoublePointer, start: int, stop: int) -> None:
    """Accumulates in float64, where the square of a large gradient cannot overflow. There is one work item."""
    total = zeros(dst, 0)
    for i in range(0, size, get_lane_count(dst)):
        value = masked_load_converted(src, i, size - i, dst)
        total = fma(value, value, total)
    dst[0] = reduce_sum(total)
