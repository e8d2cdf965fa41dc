"""The driver of pooling and its gradient.

A cache block's group is a sample and its images are channels, so the planes of a block are adjacent in memory.
A forward work item is one block. Windows may overlap, so a backward item is all the blocks of some planes or, where
planes are few, one band of them.
"""

import math
from typing import NamedTuple

import numpy as np

from fastconv.kernels.drivers.bands import count_stage_bands, get_initialised_range, get_min_band_size, locate_band
from fastconv.kernels.drivers.blocking import (
    BlockDims,
    CacheBlock,
    count_blocks,
    get_block,
    get_target_pixels,
    select_block_shape,
)
from fastconv.kernels.drivers.granularity import get_part, get_part_size, get_target_item_count
from fastconv.kernels.drivers.indirection import OFFSET_BYTES, append_offsets_3d
from fastconv.kernels.drivers.launch import WorkspaceRequirements, make_launcher
from fastconv.kernels.drivers.packing import (
    Dims,
    PackedLayout,
    TensorView,
    get_column_offset,
    has_compute_dtype,
    make_packed_layout,
    pack_block,
)
from fastconv.kernels.drivers.ranges import make_range_plan
from fastconv.microkernels.activations import ActivationParameters
from fastconv.microkernels.definition import FloatPointer
from fastconv.microkernels.pooling import (
    MAX,
    MAX_WITH_INDICES,
    SUM,
    FusedActivation,
    PlaneGeometry,
    PoolWindows,
    make_pool,
    make_pool_2x2,
    make_pool_backward,
)
from fastconv.microkernels.reorder import StridedRows, copy, fill_range
from fastconv.planning.geometry import WindowAxis
from fastconv.runtime.cpu import L1_BYTES
from fastconv.runtime.integers import ceil_div
from fastconv.runtime.jit import always_inline, jit_inline, jit_internal
from fastconv.runtime.pointers import cast_pointer, get_itemsize, make_pointer, offset_pointer
from fastconv.simd.lanes import interleave
from fastconv.simd.memory import load, masked_load, masked_store
from fastconv.simd.offsets import get_lane_count

MACS_PER_ELEMENT = 6  # the cost of pooling one input element, in multiply-adds

_avg_pool = make_pool(SUM, False)
_max_pool = make_pool(MAX, False)
_max_pool_with_indices = make_pool(MAX_WITH_INDICES, False)
_avg_pool_backward = make_pool_backward(False, False)
_max_pool_backward = make_pool_backward(True, False)
_avg_pool_2x2 = make_pool_2x2(False, False)
_max_pool_2x2 = make_pool_2x2(True, False)
_avg_pool_2x2_backward = make_pool_2x2(False, True)
_max_pool_2x2_backward = make_pool_2x2(True, True)


class PoolingJob(NamedTuple):
    """`dst` is the address of the contiguous output or, if `is_backward`, of the input gradient."""

    src: TensorView  # the backward pass reads its elements only if `is_max`
    grad: TensorView  # the output gradient, or src again in the forward pass
    height: WindowAxis
    width: WindowAxis
    is_max: bool
    is_backward: bool
    scale: float  # of a sum, to give the mean
    dst: int


class Bands(NamedTuple):
    """The backward pass's bands, each of `size` output rows, or columns if a plane is one row of blocks."""

    are_columns: bool
    size: int
    band_count: int
    blocks_per_band: int


class PoolingPlan(NamedTuple):
    """The private workspace holds the packed src block, three buffers of `result_size`, and the offsets."""

    item_counts: tuple[int, int]
    workspace: WorkspaceRequirements
    output_shape: BlockDims
    block_shape: BlockDims
    src_layout: PackedLayout
    result_size: int
    rows_per_item: int  # nonzero for disjoint 2x2 or 1x2 windows on contiguous arrays, which need no packing
    bands: Bands


@jit_internal
def _is_contiguous(view: TensorView, like: FloatPointer) -> bool:
    """Whether `view` is in C order and has the compute dtype."""
    is_contiguous = has_compute_dtype(view, like)
    stride = get_itemsize(like)
    for axis in range(3, -1, -1):
        is_contiguous &= view.strides[axis] == stride or view.shape[axis] == 1
        stride *= view.shape[axis]
    return is_contiguous


@jit_inline
def _fits_2x2_microkernel(axis: WindowAxis) -> bool:
    is_unpadded = not axis.pad_before and 0 < axis.output_size == axis.input_size // axis.kernel_size
    return axis.kernel_size == axis.stride <= 2 and is_unpadded


@jit_inline
def _make_bands(job: PoolingJob, block: BlockDims, max_band_count: int) -> Bands:
    are_columns = block.rows >= job.height.output_size
    axis = job.width if are_columns else job.height
    block_size = block.columns if are_columns else block.rows
    size = get_part_size(axis.output_size, max_band_count, get_min_band_size(axis), block_size)
    blocks_per_band = ceil_div(size, block_size) * (
        1 if are_columns else ceil_div(job.width.output_size, block.columns)
    )
    return Bands(are_columns, size, max(1, ceil_div(axis.output_size, size)), blocks_per_band)


@jit_internal
def _make_plan(job: PoolingJob, like: FloatPointer, nan_safe: int, worker_count: int) -> PoolingPlan:
    height = job.height
    width = job.width
    samples, channels, _, _ = job.src.shape
    shape = BlockDims(samples, channels, height.output_size, width.output_size)
    is_2x2 = width.kernel_size == 2 and _fits_2x2_microkernel(height) and _fits_2x2_microkernel(width)
    if is_2x2 and _is_contiguous(job.src, like) and _is_contiguous(job.grad, like):
        rows = make_range_plan(samples * channels * shape.rows, height.kernel_size * width.input_size)
        unused_layout = PackedLayout(0, 0, 0, 0, 0, 0)
        unused_bands = Bands(False, 0, 0, 0)
        return PoolingPlan(
            rows.item_counts, rows.workspace, shape, shape, unused_layout, 0, rows.item_size, unused_bands
        )

    lanes = get_lane_count(like)
    itemsize = get_itemsize(like)
    max_pixels = L1_BYTES // 2 // itemsize // (height.stride * width.stride + 1)
    row_multiple = max(1, 2 * (height.kernel_size - height.stride))  # so that few rows are packed twice
    element_count = samples * channels * height.input_size * width.input_size
    target_count = get_target_item_count(MACS_PER_ELEMENT * element_count * (2 if job.is_backward else 1))
    target_pixels = get_target_pixels(shape, target_count, height)
    block = select_block_shape(shape, target_pixels, max_pixels, min(max_pixels, 256), row_multiple, False)
    src_rows = (block.rows - 1) * height.stride + height.kernel_size
    src_columns = (block.columns - 1) * width.stride + width.kernel_size
    segment_count = width.stride if width.output_size > 1 else 1
    src_layout = make_packed_layout(block.images, src_rows, src_columns, segment_count, lanes)
    result_size = make_packed_layout(block.images, block.rows, block.columns, 1, lanes).channel_stride
    plane_block_count = samples * ceil_div(channels, block.images)
    max_band_count = 2 * ceil_div(target_count, max(1, plane_block_count)) if plane_block_count < target_count else 1
    bands = _make_bands(job, block, max_band_count)
    item_counts = count_blocks(shape, block), 0
    if job.is_backward:
        even_count = plane_block_count * count_stage_bands(bands.band_count, 0)
        item_counts = even_count, plane_block_count * count_stage_bands(bands.band_count, 1)
    offset_count = block.images * block.rows + height.kernel_size * width.kernel_size
    private_bytes = (src_layout.channel_stride + 3 * result_size) * itemsize + offset_count * OFFSET_BYTES
    workspace = WorkspaceRequirements(0, private_bytes)
    return PoolingPlan(item_counts, workspace, shape, block, src_layout, result_size, 0, bands)


@jit_internal
def _swap_batch_and_channels(view: TensorView) -> TensorView:
    """`pack_block` keeps the planes of a view's first axis adjacent."""
    samples, channels, height, width = view.shape
    sample_stride, channel_stride, row_stride, column_stride = view.strides
    strides = channel_stride, sample_stride, row_stride, column_stride
    return TensorView(view.address, view.dtype_code, (channels, samples, height, width), strides)


@jit_internal
def _accumulate_block(job: PoolingJob, start: Dims, shape: Dims, layout: PackedLayout, packed: FloatPointer) -> None:
    """Add a packed block of the input gradient to dst: the adjoint of `pack_block`."""
    _, channels, height, width = job.src.shape
    sample, first_channel, top, left = start
    _, plane_count, rows, columns = shape
    lanes = get_lane_count(packed)
    segment_count = layout.segment_count
    x_start = max(0, -left)
    x_stop = min(columns, width - left)
    dst = offset_pointer(make_pointer(job.dst, packed), (sample * channels + first_channel) * height * width)
    for plane in range(plane_count):
        for y in range(max(0, -top), min(rows, height - top)):
            packed_row = offset_pointer(packed, plane * layout.image_stride + y * layout.row_stride)
            dst_row = offset_pointer(dst, (plane * height + top + y) * width + left)
            if segment_count == 2:
                even = offset_pointer(packed_row, x_start % 2 * layout.segment_stride)
                odd = offset_pointer(packed_row, (x_start + 1) % 2 * layout.segment_stride)
                for x in range(x_start, x_stop, 2 * lanes):
                    low, high = interleave(load(even, x // 2), load(odd, (x + 1) // 2))
                    count = x_stop - x
                    masked_store(dst_row, x, masked_load(dst_row, x, count) + low, count)
                    count -= lanes
                    masked_store(dst_row, x + lanes, masked_load(dst_row, x + lanes, count) + high, count)
            else:
                for x in range(x_start, min(x_stop, x_start + segment_count)):
                    segment = offset_pointer(packed_row, get_column_offset(layout, x))
                    for i in range(ceil_div(x_stop - x, segment_count)):
                        dst_row[x + i * segment_count] += segment[i]


@always_inline
def _pool_block(job: PoolingJob, plan: PoolingPlan, block: CacheBlock, private: FloatPointer) -> None:
    height = job.height
    width = job.width
    layout = plan.src_layout
    sample, channel, row, column = block.start
    _, plane_count, rows, columns = block.shape
    src_start = sample, channel, row * height.stride - height.pad_before, column * width.stride - width.pad_before
    src_rows = (rows - 1) * height.stride + height.kernel_size
    src_shape = 1, plane_count, src_rows, (columns - 1) * width.stride + width.kernel_size
    if job.is_max or not job.is_backward:
        pad_value = -math.inf if job.is_max else 0.0
        pack_block(_swap_batch_and_channels(job.src), src_start, src_shape, layout, pad_value, private)

    result = offset_pointer(private, layout.channel_stride)
    indices = offset_pointer(result, plan.result_size)
    grad = offset_pointer(indices, plan.result_size)
    cursor = cast_pointer(offset_pointer(grad, plan.result_size), np.int64)
    window_strides = 0, layout.image_stride, height.stride * layout.row_stride
    window_offsets, tap_offsets = append_offsets_3d(cursor, (1, plane_count, rows), window_strides)
    for tap_y in range(height.kernel_size):
        for tap_x in range(width.kernel_size):
            tap = tap_y * width.kernel_size + tap_x
            tap_offsets[tap] = tap_y * layout.row_stride + get_column_offset(layout, tap_x)
    windows = PoolWindows(window_offsets, tap_offsets, height.kernel_size * width.kernel_size, columns)
    row_count = plane_count * rows

    if job.is_backward:
        if job.is_max:
            _max_pool_with_indices(private, result, indices, windows, 1.0, 0, row_count)
        grad_view = _swap_batch_and_channels(job.grad)
        grad_layout = PackedLayout(rows, plan.result_size, rows * columns, columns, 1, columns)
        pack_block(grad_view, (sample, channel, row, column), (1, plane_count, rows, columns), grad_layout, 0.0, grad)
        fill_range(private, layout.channel_stride, 0.0)  # the input gradient replaces the packed src
        identity = FusedActivation(private, ActivationParameters(1.0, 1.0))
        if job.is_max:
            _max_pool_backward(grad, private, indices, windows, 1.0, identity, 1, 0, row_count)
        else:
            _avg_pool_backward(grad, private, indices, windows, job.scale, identity, 1, 0, row_count)
        _accumulate_block(job, src_start, src_shape, layout, private)
        return

    dst_row = (sample * plan.output_shape.images + channel) * height.output_size + row
    dst = offset_pointer(make_pointer(job.dst, private), dst_row * width.output_size + column)
    is_dst_contiguous = columns == width.output_size or row_count == 1
    if job.is_max:
        _max_pool(private, dst if is_dst_contiguous else result, indices, windows, 1.0, 0, row_count)
    else:
        _avg_pool(private, dst if is_dst_contiguous else result, indices, windows, job.scale, 0, row_count)
    if not is_dst_contiguous:
        dst_rows = StridedRows(dst, width.output_size, 0)
        copy(StridedRows(result, columns, 0), dst_rows, row_count, columns, columns, 0, 0, row_count)


@always_inline
def _pool_rows_2x2(job: PoolingJob, start: int, stop: int, like: FloatPointer) -> None:
    src = make_pointer(job.src.address, like)
    grad = make_pointer(job.grad.address, like)
    dst = make_pointer(job.dst, like)
    geometry = PlaneGeometry(job.height.input_size, job.width.input_size, job.height.kernel_size)
    if job.is_backward and job.is_max:
        _max_pool_2x2_backward(src, grad, dst, geometry, start, stop)
    elif job.is_backward:
        _avg_pool_2x2_backward(src, grad, dst, geometry, start, stop)
    elif job.is_max:
        _max_pool_2x2(src, dst, dst, geometry, start, stop)
    else:
        _avg_pool_2x2(src, dst, dst, geometry, start, stop)


@jit_internal
def _zero_band(job: PoolingJob, plan: PoolingPlan, plane_block: int, band: int, like: FloatPointer) -> None:
    """Initialise one band's part of the input gradient, in each plane of a block."""
    _, channels, height, width = job.src.shape
    sample, channel_block = divmod(plane_block, ceil_div(channels, plan.block_shape.images))
    channel, plane_count = get_part(channels, plan.block_shape.images, channel_block)
    dst = offset_pointer(make_pointer(job.dst, like), (sample * channels + channel) * height * width)
    bands = plan.bands
    if bands.band_count == 1:
        fill_range(dst, plane_count * height * width, 0.0)
    elif bands.are_columns:
        start, stop = get_initialised_range(job.width, bands.size, band)
        for row in range(plane_count * height):
            fill_range(offset_pointer(dst, row * width + start), stop - start, 0.0)
    else:
        start, stop = get_initialised_range(job.height, bands.size, band)
        for plane in range(plane_count):
            fill_range(offset_pointer(dst, (plane * height + start) * width), (stop - start) * width, 0.0)


@always_inline
def _run_item(
    job: PoolingJob, plan: PoolingPlan, stage: int, item: int, shared: FloatPointer, private: FloatPointer
) -> bool:
    samples, channels, rows, columns = plan.output_shape
    if plan.rows_per_item:
        start = item * plan.rows_per_item
        _pool_rows_2x2(job, start, min(start + plan.rows_per_item, samples * channels * rows), shared)
        return False
    start = item
    block_count = 1
    if job.is_backward:
        plane_block, band = locate_band(plan.bands.band_count, stage, item)
        _zero_band(job, plan, plane_block, band, private)
        blocks_per_plane = count_blocks(BlockDims(1, 1, rows, columns), plan.block_shape)
        start, block_count = get_part(blocks_per_plane, plan.bands.blocks_per_band, band)
        start += plane_block * blocks_per_plane
    for index in range(start, start + block_count):
        _pool_block(job, plan, get_block(plan.output_shape, plan.block_shape, index), private)
    return False


launch_pooling = make_launcher(PoolingJob, _make_plan, _run_item)
