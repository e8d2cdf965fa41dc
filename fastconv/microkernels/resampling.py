"""Sparse linear maps of an image's pixels, and rearrangements of its channels."""

import functools
from typing import NamedTuple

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
from fastconv.runtime.cpu import LANES
from fastconv.runtime.integers import ceil_div
from fastconv.runtime.jit import jit_inline
from fastconv.runtime.pointers import offset_pointer
from fastconv.simd.lanes import deinterleave, interleave
from fastconv.simd.memory import load, masked_load, masked_store, store, zeros
from fastconv.simd.offsets import get_lane_count
from fastconv.simd.tile import fma


class SparseAxis(NamedTuple):
    """A CSR matrix: output i sums weights[t] times the input at offsets[t], for t in starts[i]:starts[i + 1]."""

    output_size: int
    starts: IndexPointer
    offsets: IndexPointer
    weights: FloatPointer

    def get_access_ranges(self) -> list[AccessRange]:
        tap_ranges = get_contiguous_ranges(int(self.starts[self.output_size]), self.offsets, self.weights)
        return [get_access_range(self.starts, self.output_size + 1), *tap_ranges]


@jit_inline
def _resample_vectors(
    src: FloatPointer,
    dst: FloatPointer,
    rows: SparseAxis,
    columns: SparseAxis,
    y: int,
    x: int,
    vectors: tuple[int, ...],
) -> None:
    total = zeros(dst, vectors)
    for row_tap in range(rows.starts[y], rows.starts[y + 1]):
        src_row = offset_pointer(src, rows.offsets[row_tap])
        row_weight = rows.weights[row_tap]
        for tap in range(columns.starts[x], columns.starts[x + 1]):
            values = load(offset_pointer(src_row, columns.offsets[tap]), vectors)
            total = fma(values, row_weight * columns.weights[tap], total)
    store(dst, vectors, total)


def _get_resample_ranges(
    src: FloatPointer,
    dst: FloatPointer,
    rows: SparseAxis,
    columns: SparseAxis,
    width: int,
    src_image_size: int,
    item_count: int,
) -> list[AccessRange]:
    images = ceil_div(item_count, rows.output_size * columns.output_size), src_image_size
    return [
        *rows.get_access_ranges(),
        *columns.get_access_ranges(),
        get_access_range(src, width, images, rows.offsets, columns.offsets),
        get_access_range(dst, item_count * width).mark_written(),
    ]


@microkernel(_get_resample_ranges)
def resample(
    src: FloatPointer,
    dst: FloatPointer,
    rows: SparseAxis,
    columns: SparseAxis,
    width: int,
    src_image_size: int,
    start: int,
    stop: int,
) -> None:
    """Apply a map along each axis to pixels of `width` elements, in whole vectors. A work item is a pixel of dst."""
    lanes = get_lane_count(src)
    unrolled_width = width // (4 * lanes) * (4 * lanes)  # four vectors share each tap's offset and weight
    x = start % columns.output_size
    y = start // columns.output_size % rows.output_size
    src_image = offset_pointer(src, start // columns.output_size // rows.output_size * src_image_size)
    for pixel in range(start, stop):
        dst_pixel = offset_pointer(dst, pixel * width)
        for c in range(0, unrolled_width, 4 * lanes):
            _resample_vectors(src_image, dst_pixel, rows, columns, y, x, (c, c + lanes, c + 2 * lanes, c + 3 * lanes))
        for c in range(unrolled_width, width, lanes):
            _resample_vectors(src_image, dst_pixel, rows, columns, y, x, (c,))
        x += 1
        if x == columns.output_size:
            x = 0
            y += 1
            if y == rows.output_size:
                y = 0
                src_image = offset_pointer(src_image, src_image_size)


class ChannelIndices(NamedTuple):
    """Channel c in a row of dst is a copy of the one at offsets[c] in a row of src, or zero if that is -1."""

    offsets: IndexPointer
    channels: int
    src_stride: int
    dst_stride: int


@functools.cache
def make_channel_gather(is_vector: bool) -> Microkernel:
    """A channel is one element, or if `is_vector` one vector. The rest of dst's row is zeros. A work item is a row."""
    channel_size = LANES if is_vector else 1

    def get_ranges(src: FloatPointer, dst: FloatPointer, indices: ChannelIndices, item_count: int) -> list[AccessRange]:
        offsets = indices.offsets[: indices.channels]
        dst_width = max(indices.channels * channel_size, indices.dst_stride)
        return [
            get_access_range(indices.offsets, indices.channels),
            get_access_range(src, channel_size, (item_count, indices.src_stride), offsets[offsets >= 0]),
            get_access_range(dst, dst_width, (item_count, indices.dst_stride)).mark_written(),
        ]

    @microkernel(get_ranges, is_vector)
    def gather_channels(src: FloatPointer, dst: FloatPointer, indices: ChannelIndices, start: int, stop: int) -> None:
        for row in range(start, stop):
            src_row = offset_pointer(src, row * indices.src_stride)
            dst_row = offset_pointer(dst, row * indices.dst_stride)
            for c in range(indices.channels):
                offset = indices.offsets[c]
                if is_vector:
                    store(dst_row, c * channel_size, load(src_row, offset) if offset >= 0 else zeros(src, 0))
                else:
                    dst_row[c] = src_row[offset] if offset >= 0 else 0
            width = indices.channels * channel_size
            fill_range(offset_pointer(dst_row, width), indices.dst_stride - width, 0.0)

    return gather_channels


def _get_interleave_ranges(
    src: FloatPointer, dst: FloatPointer, half_width: int, stride: int, is_inverse: int, item_count: int
) -> list[AccessRange]:
    width = max(2 * half_width, stride)
    rows = item_count, stride
    return [get_access_range(src, width, rows), get_access_range(dst, width, rows).mark_written()]


@microkernel(_get_interleave_ranges)
def interleave_halves(
    src: FloatPointer, dst: FloatPointer, half_width: int, stride: int, is_inverse: int, start: int, stop: int
) -> None:
    """The channel shuffle of two groups, in registers. The rest of dst's row is zeros. A work item is a row."""
    lanes = get_lane_count(src)
    for row in range(start * stride, stop * stride, stride):
        for i in range(0, half_width, lanes):
            count = half_width - i
            pairs = row + 2 * i
            if is_inverse:
                low = masked_load(src, pairs, 2 * count)
                first, second = deinterleave(low, masked_load(src, pairs + lanes, 2 * count - lanes))
                masked_store(dst, row + i, first, count)
                masked_store(dst, row + half_width + i, second, count)
            else:
                low, high = interleave(masked_load(src, row + i, count), masked_load(src, row + half_width + i, count))
                masked_store(dst, pairs, low, 2 * count)
                masked_store(dst, pairs + lanes, high, 2 * count - lanes)
        fill_range(offset_pointer(dst, row + 2 * half_width), stride - 2 * half_width, 0.0)
