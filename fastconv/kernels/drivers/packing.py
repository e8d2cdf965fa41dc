"""Packing: copying a cache block of a strided array into the workspace, in the compute dtype and with its padding."""

from typing import Any, NamedTuple

import numpy as np

from fastconv.microkernels.definition import FloatPointer
from fastconv.microkernels.reorder import fill_range
from fastconv.runtime.integers import ceil_div
from fastconv.runtime.jit import jit_inline, jit_internal
from fastconv.runtime.pointers import get_itemsize, make_pointer, offset_pointer, prefetch
from fastconv.simd.lanes import deinterleave
from fastconv.simd.memory import masked_load, masked_load_converted, masked_store
from fastconv.simd.offsets import get_lane_count

type ElementPointer = Any  # to any of DTYPES
Dims = tuple[int, int, int, int]

DTYPES = np.float32, np.float64, np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64
FLOAT32_CODE, FLOAT64_CODE, UINT8_CODE = range(3)  # indices into DTYPES


class TensorView(NamedTuple):
    """An array of (N, C, H, W). `dtype_code` indexes DTYPES, and `strides` are in bytes."""

    address: int
    dtype_code: int
    shape: Dims
    strides: Dims


class PackedLayout(NamedTuple):
    """A packed block of (channel, image, row, column), with strides in elements.

    For a strided window, each row is deinterleaved into one segment for each remainder of the stride, so that
    adjacent windows start in adjacent lanes.
    """

    row_count: int
    channel_stride: int
    image_stride: int
    row_stride: int
    segment_count: int
    segment_stride: int


@jit_inline
def make_packed_layout(images: int, rows: int, columns: int, segment_count: int, lanes: int) -> PackedLayout:
    segment_stride = ceil_div(columns, segment_count)
    row_stride = segment_count * segment_stride
    image_stride = rows * row_stride
    # One spare vector, since a load may pass the end of a row; an odd count spreads channels over the cache's sets.
    channel_vectors = ceil_div(images * image_stride, lanes) + 1 | 1
    return PackedLayout(rows, channel_vectors * lanes, image_stride, row_stride, segment_count, segment_stride)


@jit_inline
def get_column_offset(layout: PackedLayout, column: int) -> int:
    if layout.segment_count == 1:
        return column
    return column % layout.segment_count * layout.segment_stride + column // layout.segment_count


@jit_inline
def has_compute_dtype(view: TensorView, like: FloatPointer) -> bool:
    return view.dtype_code == (FLOAT32_CODE if get_itemsize(like) == 4 else FLOAT64_CODE)


@jit_inline
def _convert_typed_elements(src: ElementPointer, stride: int, count: int, dst: FloatPointer) -> None:
    if stride == 1:
        for i in range(0, count, get_lane_count(dst)):
            masked_store(dst, i, masked_load_converted(src, i, count - i, dst), count - i)
    else:
        for i in range(count):
            dst[i] = src[i * stride]


@jit_internal
def convert_elements(address: int, dtype_code: int, stride: int, count: int, dst: FloatPointer) -> None:
    """Copy `count` elements that are `stride` bytes apart to `dst`, in its dtype."""
    if dtype_code == FLOAT32_CODE:
        _convert_typed_elements(make_pointer(address, np.float32), stride // 4, count, dst)
    elif dtype_code == FLOAT64_CODE:
        _convert_typed_elements(make_pointer(address, np.float64), stride // 8, count, dst)
    elif dtype_code == UINT8_CODE:
        _convert_typed_elements(make_pointer(address, np.uint8), stride, count, dst)
    else:
        itemsize = 1 << (dtype_code - UINT8_CODE) // 2
        is_signed = dtype_code % 2
        for i in range(count):
            element = address + i * stride
            if itemsize == 1:
                dst[i] = make_pointer(element, np.int8)[0]
            elif itemsize == 2:
                dst[i] = make_pointer(element, np.int16)[0] if is_signed else make_pointer(element, np.uint16)[0]
            elif itemsize == 4:
                dst[i] = make_pointer(element, np.int32)[0] if is_signed else make_pointer(element, np.uint32)[0]
            elif is_signed:
                dst[i] = make_pointer(element, np.int64)[0]
            else:
                dst[i] = make_pointer(element, np.uint64)[0]


@jit_internal
def pack_block(
    src: TensorView, start: Dims, shape: Dims, layout: PackedLayout, pad_value: float, dst: FloatPointer
) -> None:
    """Copy `shape` (channels, images, rows, columns) from `start` on, with `pad_value` outside the images."""
    first_channel, first_image, top, left = start
    channels, images, rows, columns = shape
    _, _, height, width = src.shape
    image_stride, channel_stride, row_stride, column_stride = src.strides
    y_start = max(0, -top)
    y_stop = min(rows, height - top)
    x_start = max(0, -left)
    x_stop = min(columns, width - left)
    has_padding = y_start > 0 or x_start > 0 or y_stop < rows or x_stop < columns

    itemsize = get_itemsize(dst)
    lanes = get_lane_count(dst)
    segment_count = layout.segment_count
    # The hardware prefetcher does not predict the jump to the next plane.
    prefetch_distance = (channel_stride if channels > 1 else image_stride) // itemsize
    is_unit_stride = has_compute_dtype(src, dst) and column_stride == itemsize
    length = x_stop - x_start
    row_count = y_stop - y_start
    if is_unit_stride and segment_count == 1 and length == layout.row_stride and row_stride == length * itemsize:
        length *= row_count  # the rows are contiguous in src and dst, so they are copied as one
        row_count = min(1, row_count)

    for channel in range(channels):
        dst_channel = offset_pointer(dst, channel * layout.channel_stride)
        if has_padding:
            fill_range(dst_channel, images * layout.image_stride, pad_value)
        for image in range(images):
            address = src.address + (first_image + image) * image_stride + (first_channel + channel) * channel_stride
            address += (top + y_start) * row_stride + (left + x_start) * column_stride
            dst_row = offset_pointer(dst_channel, image * layout.image_stride + y_start * layout.row_stride)
            for _ in range(row_count):
                src_row = make_pointer(address, dst)
                if is_unit_stride and segment_count == 1:
                    for i in range(0, length, lanes):
                        prefetch(src_row, prefetch_distance + i)
                        masked_store(dst_row, x_start + i, masked_load(src_row, i, length - i), length - i)
                elif is_unit_stride and segment_count == 2:
                    even_segment = x_start % 2 * layout.segment_stride
                    odd_segment = (x_start + 1) % 2 * layout.segment_stride
                    for i in range(0, length, 2 * lanes):
                        prefetch(src_row, prefetch_distance + i)
                        prefetch(src_row, prefetch_distance + i + lanes)
                        low = masked_load(src_row, i, length - i)
                        high = masked_load(src_row, i + lanes, length - i - lanes)
                        even, odd = deinterleave(low, high)
                        masked_store(dst_row, even_segment + (x_start + i) // 2, even, (length - i + 1) // 2)
                        masked_store(dst_row, odd_segment + (x_start + i + 1) // 2, odd, (length - i) // 2)
                else:
                    for x in range(x_start, min(x_stop, x_start + segment_count)):
                        first_address = address + (x - x_start) * column_stride
                        count = ceil_div(x_stop - x, segment_count)
                        segment = offset_pointer(dst_row, get_column_offset(layout, x))
                        convert_elements(first_address, src.dtype_code, column_stride * segment_count, count, segment)
                address += row_stride
                dst_row = offset_pointer(dst_row, layout.row_stride)
