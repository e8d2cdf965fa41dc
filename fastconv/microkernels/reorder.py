"""Data movement: fill, copy, pad, transpose, and conversion between scalars and vectors."""

from typing import NamedTuple

from fastconv.microkernels.definition import AccessRange, FloatPointer, get_access_range, microkernel
from fastconv.runtime.cpu import LANES
from fastconv.runtime.integers import ceil_div
from fastconv.runtime.jit import jit_inline
from fastconv.runtime.pointers import offset_pointer
from fastconv.simd.lanes import reduce_sum, transpose_tile
from fastconv.simd.memory import load, masked_load, masked_store, splat, store, zeros
from fastconv.simd.offsets import get_lane_count, make_lane_counts, make_strided_offsets


class StridedRows(NamedTuple):
    """Row r of group g starts at data[g * group_stride + r * stride]."""

    data: FloatPointer
    stride: int
    group_stride: int = 0

    def get_access_range(self, group_count: int, row_count: int, width: int) -> AccessRange:
        return get_access_range(self.data, width, (row_count, self.stride), (group_count, self.group_stride))


@jit_inline
def fill_range(dst: FloatPointer, size: int, value: float) -> None:
    vector = zeros(dst, 0) + value
    for i in range(0, size, get_lane_count(dst)):
        masked_store(dst, i, vector, size - i)


@microkernel(lambda dst, size, value, item_count: [get_access_range(dst, size).mark_written()])
def fill(dst: FloatPointer, size: int, value: float, start: int, stop: int) -> None:
    """A work item is a vector."""
    lanes = get_lane_count(dst)
    fill_range(offset_pointer(dst, start * lanes), min(stop * lanes, size) - start * lanes, value)


def _get_copy_ranges(
    src: StridedRows,
    dst: StridedRows,
    rows_per_group: int,
    width: int,
    padded_width: int,
    accumulate: int,
    item_count: int,
) -> list[AccessRange]:
    group_count = ceil_div(item_count, rows_per_group)
    return [
        src.get_access_range(group_count, rows_per_group, width),
        dst.get_access_range(group_count, rows_per_group, padded_width).mark_written(),
    ]


@microkernel(_get_copy_ranges)
def copy(
    src: StridedRows,
    dst: StridedRows,
    rows_per_group: int,
    width: int,
    padded_width: int,
    accumulate: int,
    start: int,
    stop: int,
) -> None:
    """Copy or accumulate `width` elements of each row, zero-padded to `padded_width`. A work item is a row."""
    group = start // rows_per_group
    row = start % rows_per_group
    for _ in range(start, stop):
        src_row = offset_pointer(src.data, group * src.group_stride + row * src.stride)
        dst_row = offset_pointer(dst.data, group * dst.group_stride + row * dst.stride)
        for i in range(0, padded_width, get_lane_count(src_row)):
            values = masked_load(src_row, i, width - i)
            if accumulate:
                values = values + masked_load(dst_row, i, padded_width - i)
            masked_store(dst_row, i, values, padded_width - i)
        group, row = (group, row + 1) if row + 1 < rows_per_group else (group + 1, 0)


class PadGeometry(NamedTuple):
    """Planes of height x width elements start at (pad_top, pad_left) in planes of padded_height x padded_width."""

    height: int
    width: int
    pad_top: int
    pad_left: int
    padded_height: int
    padded_width: int


def _get_pad_ranges(
    src: FloatPointer, dst: FloatPointer, geometry: PadGeometry, value: float, item_count: int
) -> list[AccessRange]:
    plane_count = ceil_div(item_count, geometry.padded_height)
    row_overrun = max(0, geometry.pad_left + geometry.width - geometry.padded_width)
    return [
        get_access_range(src, plane_count * geometry.height * geometry.width),
        get_access_range(dst, item_count * geometry.padded_width + row_overrun).mark_written(),
    ]


@microkernel(_get_pad_ranges)
def pad(src: FloatPointer, dst: FloatPointer, geometry: PadGeometry, value: float, start: int, stop: int) -> None:
    """Pad planes with `value`. A work item is a row of dst."""
    height, width, pad_top, pad_left, padded_height, padded_width = geometry
    plane = start // padded_height
    y = start % padded_height
    for row in range(start, stop):
        dst_row = offset_pointer(dst, row * padded_width)
        if pad_top <= y < pad_top + height:
            src_row = offset_pointer(src, (plane * height + y - pad_top) * width)
            fill_range(dst_row, pad_left, value)
            for i in range(0, width, get_lane_count(src_row)):
                masked_store(dst_row, pad_left + i, masked_load(src_row, i, width - i), width - i)
            fill_range(offset_pointer(dst_row, pad_left + width), padded_width - pad_left - width, value)
        else:
            fill_range(dst_row, padded_width, value)
        plane, y = (plane, y + 1) if y + 1 < padded_height else (plane + 1, 0)


def count_transpose_blocks(column_count: int, padded_row_count: int) -> int:
    """The number of work items in one group of a float32 transpose."""
    return ceil_div(column_count, LANES) * ceil_div(padded_row_count, LANES)


def _get_transpose_ranges(
    src: StridedRows, dst: StridedRows, row_count: int, column_count: int, padded_row_count: int, item_count: int
) -> list[AccessRange]:
    group_count = ceil_div(item_count, count_transpose_blocks(column_count, padded_row_count))
    return [
        src.get_access_range(group_count, row_count, column_count),
        dst.get_access_range(group_count, column_count, padded_row_count).mark_written(),
    ]


@microkernel(_get_transpose_ranges)
def transpose(
    src: StridedRows, dst: StridedRows, row_count: int, column_count: int, padded_row_count: int, start: int, stop: int
) -> None:
    """Transpose each group from (row_count, column_count) to (column_count, padded_row_count), padded with zeros.

    A work item is a block of lanes x lanes elements.
    """
    data = src.data
    lanes = get_lane_count(data)
    column_blocks = (column_count + lanes - 1) // lanes
    row_blocks = (padded_row_count + lanes - 1) // lanes
    group = start // (row_blocks * column_blocks)
    j = start // row_blocks % column_blocks * lanes
    i = start % row_blocks * lanes
    for _ in range(start, stop):
        src_block = offset_pointer(data, group * src.group_stride + i * src.stride + j)
        dst_block = offset_pointer(dst.data, group * dst.group_stride + j * dst.stride + i)
        src_offsets = make_strided_offsets(0, lanes, src.stride, data)
        block = masked_load(src_block, src_offsets, make_lane_counts(row_count - i, column_count - j, data))
        dst_offsets = make_strided_offsets(0, lanes, dst.stride, data)
        transposed = transpose_tile(block)
        masked_store(dst_block, dst_offsets, transposed, make_lane_counts(column_count - j, padded_row_count - i, data))
        i += lanes
        if i >= padded_row_count:
            i = 0
            j += lanes
            if j >= column_count:
                j = 0
                group += 1


def _get_broadcast_ranges(src: FloatPointer, dst: FloatPointer, item_count: int) -> list[AccessRange]:
    return [get_access_range(src, item_count), get_access_range(dst, item_count * LANES).mark_written()]


@microkernel(_get_broadcast_ranges)
def broadcast(src: FloatPointer, dst: FloatPointer, start: int, stop: int) -> None:
    """Broadcast each scalar of src to a vector of dst. A work item is a scalar."""
    for i in range(start, stop):
        store(dst, i * get_lane_count(dst), splat(src, i))


def _get_lane_sum_ranges(src: FloatPointer, dst: FloatPointer, accumulate: int, item_count: int) -> list[AccessRange]:
    return [get_access_range(src, item_count * LANES), get_access_range(dst, item_count).mark_written()]


@microkernel(_get_lane_sum_ranges)
def reduce_lanes(src: FloatPointer, dst: FloatPointer, accumulate: int, start: int, stop: int) -> None:
    """The adjoint of `broadcast`: store or accumulate the sum of each vector. A work item is a vector."""
    for i in range(start, stop):
        total = reduce_sum(load(src, i * get_lane_count(src)))
        dst[i] = dst[i] + total if accumulate else total
