"""The driver of convolution's backward_weights pass: a split-K reduction over the pixels.

In stage 0 a work item sums one split of the cache blocks, for several groups or for one chunk of a group's input and
output channels. In stage 1 an item adds up the splits for one slice of the weights. The numbers of splits and chunks
depend only on the shapes.
"""

from typing import NamedTuple

import numpy as np

import fastconv.planning.jittable  # noqa: F401
from fastconv.kernels.drivers.blocking import (
    BLOCK_BYTES,
    BlockDims,
    CacheBlock,
    count_blocks,
    get_block,
    get_target_pixels,
    select_block_shape,
)
from fastconv.kernels.drivers.conv_descriptor import (
    DIRECT_NCHW,
    DIRECT_NHWC,
    DIRECT_REORDER_CYCLES,
    WINOGRAD_NHWC,
    WINOGRAD_REORDER_CYCLES,
    ConvDescriptor,
    count_macs,
    select_implementation,
)
from fastconv.kernels.drivers.granularity import get_copy_item_size, get_part, get_target_item_count
from fastconv.kernels.drivers.indirection import OFFSET_BYTES, append_lane_counts, append_offsets, append_offsets_3d
from fastconv.kernels.drivers.launch import WorkspaceRequirements, make_launcher
from fastconv.kernels.drivers.matrices import MAIN_TILE, is_all_finite, run_gemm, run_transpose
from fastconv.kernels.drivers.packing import (
    PackedLayout,
    TensorView,
    get_column_offset,
    make_packed_layout,
    pack_block,
)
from fastconv.kernels.drivers.weight_partition import PartitionCosts, PartitionLimits, WeightPartition, select_partition
from fastconv.kernels.drivers.winograd import (
    allocate_domain,
    append_domain_matrix,
    get_domain_size,
    make_spatial_tiles,
    make_tile_grid,
    transform_input,
)
from fastconv.microkernels.definition import FloatPointer, IndexPointer
from fastconv.microkernels.gemm import INIT_VECTORS, INIT_ZERO, Epilogue, GemmShape, IndirectMatrix, make_dot_product
from fastconv.microkernels.reductions import sum_columns
from fastconv.microkernels.reorder import StridedRows, copy, fill_range
from fastconv.microkernels.winograd import POINT_COUNT, SpatialTiles, make_forward_transform, make_inverse_transform
from fastconv.planning.geometry import get_span
from fastconv.planning.winograd import MIN_TILES_PER_CHUNK, TRANSFORM_CYCLES, get_output_tile_side
from fastconv.runtime.cpu import L2_BYTES, REGISTER_COUNT
from fastconv.runtime.integers import ceil_div, round_up
from fastconv.runtime.jit import always_inline, jit_inline, jit_internal
from fastconv.runtime.pointers import cast_pointer, get_itemsize, make_pointer, offset_pointer
from fastconv.simd.offsets import get_lane_count

MAX_PARTIAL_SUM_BYTES = 32 << 20  # of all splits, unless one is larger
PARTIAL_SUM_CYCLES = 8  # to write and add one vector of a partial sum, which leaves the core's cache
PACK_CYCLES = 4  # for one vector
MIN_CHUNK_ROWS = 64  # of a GEMM, to amortise packing its panel of B
MAX_NCHW_TERMS = 64  # a filter with no more terms does not amortise transposing the output gradient
DOT_PRODUCT_KC = 512  # lanes are reduced after each kc terms, so this value determines the rounding

# The dot-product microkernel's tiles, for one output channel and for more.
_ROW_TILE = 1, 9
_MAIN_DOT_TILE = (3, 5) if REGISTER_COUNT >= 32 else (3, 3)
_row_dot_product = make_dot_product(*_ROW_TILE)
_main_dot_product = make_dot_product(*_MAIN_DOT_TILE)
_transform_grad_3x3 = make_forward_transform("output", 3)
_transform_grad_5x5 = make_forward_transform("output", 5)
_transform_sums_3x3 = make_inverse_transform("filter", 3)
_transform_sums_5x5 = make_inverse_transform("filter", 5)


class ConvBackwardWeightsJob(NamedTuple):
    """`grad` is the output gradient, and `dst` is the address of the contiguous weight gradient."""

    src: TensorView
    grad: TensorView
    conv: ConvDescriptor
    dst: int


class ConvBackwardWeightsPlan(NamedTuple):
    """The shared workspace holds the partial sums, as (split, group) of `group_size` elements each.

    A group is (output channel, term) for DIRECT_NCHW, and otherwise (chunk, term, padded output channels).
    The private workspace starts with the packed src block, and the last five fields are offsets into it.
    """

    item_counts: tuple[int, int]
    workspace: WorkspaceRequirements
    implementation: int
    term_count: int  # of one filter
    grad_shape: BlockDims
    block_shape: BlockDims
    blocks_per_group: int
    src_layout: PackedLayout
    grad_layout: PackedLayout
    split_count: int
    chunk_channels: int
    chunk_in_channels: int
    slice_channels: int  # the output channels of a stage 1 item
    slice_in_channels: int
    group_size: int
    grad_offset: int
    grad_nhwc_offset: int
    src_nhwc_offset: int
    domain_offset: int
    indirection_offset: int


class PartialSums(NamedTuple):
    """A work item's sums, for `in_channels` and `channel_count` output channels. Its first block overwrites them."""

    data: FloatPointer
    in_channels: int
    channel_count: int
    is_first_block: bool
    is_last_block: bool


@jit_inline
def _estimate_costs(conv: ConvDescriptor, shape: BlockDims, implementation: int, lanes: int) -> PartitionCosts:
    pixel_count = shape.images * shape.rows * shape.columns
    in_vectors = conv.in_channels / lanes
    out_vectors = conv.out_channels / lanes if implementation == DIRECT_NCHW else ceil_div(conv.out_channels, lanes)
    filter_vectors = conv.in_channels * out_vectors
    tap_count = conv.height.kernel_size * conv.width.kernel_size
    sum_cycles = filter_vectors * tap_count * PARTIAL_SUM_CYCLES
    if implementation != WINOGRAD_NHWC:
        src_cycles = pixel_count * conv.height.stride * conv.width.stride * in_vectors * PACK_CYCLES
        grad_cycles = pixel_count * out_vectors * (PACK_CYCLES + DIRECT_REORDER_CYCLES)
        return PartitionCosts(pixel_count * filter_vectors * tap_count / 2, src_cycles, grad_cycles, sum_cycles)
    grid = make_tile_grid(shape, conv.height.kernel_size)
    vector_cycles = grid.tile_count * (TRANSFORM_CYCLES + WINOGRAD_REORDER_CYCLES * grid.side * grid.side)
    gemm_cycles = grid.tile_count * POINT_COUNT * filter_vectors / 2
    sum_cycles += filter_vectors * TRANSFORM_CYCLES / 2  # the inverse transform has fewer outputs
    return PartitionCosts(gemm_cycles, vector_cycles * in_vectors, vector_cycles * out_vectors, sum_cycles)


@jit_internal
def _make_plan(
    job: ConvBackwardWeightsJob, like: FloatPointer, nan_safe: int, worker_count: int
) -> ConvBackwardWeightsPlan:
    conv = job.conv
    height, width, groups, in_channels, out_channels, _, _ = conv
    lanes = get_lane_count(like)
    itemsize = get_itemsize(like)
    padded_in_channels = round_up(in_channels, lanes)
    padded_out_channels = round_up(out_channels, lanes)
    term_count = in_channels * height.kernel_size * width.kernel_size
    shape = BlockDims(groups, job.src.shape[0], height.output_size, width.output_size)
    implementation = select_implementation(conv, in_channels, out_channels, shape, float(term_count), like, nan_safe)
    # In NCHW, reducing the lanes is slow, and lanes past the end of a row can pick up an unrelated NaN.
    prefers_nhwc = 4 * out_channels > 3 * padded_out_channels and term_count > MAX_NCHW_TERMS
    if implementation == DIRECT_NCHW and (nan_safe or prefers_nhwc):
        implementation = DIRECT_NHWC
    is_nchw = implementation == DIRECT_NCHW

    padded_chunk = padded_out_channels
    if not is_nchw:  # a chunk's sums must fit in L2
        filter_bytes = (in_channels * POINT_COUNT if implementation == WINOGRAD_NHWC else term_count) * itemsize
        padded_chunk = min(padded_chunk, round_up(max(1, L2_BYTES // max(1, filter_bytes)), MAIN_TILE[1] * lanes))

    max_elements = BLOCK_BYTES // itemsize
    src_per_pixel = in_channels * height.stride * width.stride
    target_count = get_target_item_count(count_macs(conv, shape.images))
    target_pixels = get_target_pixels(shape, target_count, height)
    if is_nchw:
        max_pixels = max_elements // (src_per_pixel + out_channels + 4)
        block = select_block_shape(shape, target_pixels, max_pixels, 1024, 1, True)
    elif implementation == DIRECT_NHWC:
        max_pixels = max_elements // (src_per_pixel + 2 * padded_chunk + 1)
        block = select_block_shape(shape, target_pixels, max_pixels, 128, 1, False)
    else:
        side = get_output_tile_side(height.kernel_size)
        max_pixels = max_elements // (2 * (padded_in_channels + padded_chunk))
        block = select_block_shape(shape, target_pixels, max_pixels, MIN_TILES_PER_CHUNK * side * side, side, False)

    tap_count = height.kernel_size * width.kernel_size
    group_size = term_count * (out_channels if is_nchw else padded_out_channels)
    split_bytes = groups * group_size * itemsize
    group_block_count = ceil_div(groups, block.groups)
    blocks_per_group = count_blocks(BlockDims(1, shape.images, shape.rows, shape.columns), block)
    whole = WeightPartition(max(1, in_channels), max(1, out_channels), 1)
    is_winograd = implementation == WINOGRAD_NHWC
    min_in_channels = MIN_CHUNK_ROWS if is_winograd else ceil_div(MIN_CHUNK_ROWS, tap_count)
    limits = PartitionLimits(
        whole.in_channels if is_nchw else min_in_channels,  # in NCHW a chunk's sums would not be contiguous
        lanes if is_winograd else 1,
        MAIN_TILE[1] * lanes if block.groups == 1 else whole.out_channels,
        min(blocks_per_group, MAX_PARTIAL_SUM_BYTES // max(1, split_bytes)),
        ceil_div(target_count, max(1, group_block_count)) if blocks_per_group else 1,
    )
    initial = WeightPartition(whole.in_channels, max(1, min(out_channels, padded_chunk)), 1)
    costs = _estimate_costs(conv, shape, implementation, lanes)
    chunk_in_channels, chunk_channels, split_count = select_partition(whole, initial, costs, limits)

    grad_columns = round_up(block.columns, lanes if is_nchw else 1)
    src_rows = (block.rows - 1) * height.stride + get_span(height.kernel_size, height.dilation)
    src_columns = (grad_columns - 1) * width.stride + get_span(width.kernel_size, width.dilation)
    src_layout = make_packed_layout(block.images, src_rows, src_columns, width.stride if is_nchw else 1, lanes)
    grad_layout = make_packed_layout(block.images, block.rows, grad_columns, 1, lanes)

    pixel_count = block.images * grad_layout.image_stride
    grad_offset = block.groups * in_channels * src_layout.channel_stride
    grad_nhwc_offset = grad_offset + block.groups * chunk_channels * grad_layout.channel_stride
    src_nhwc_offset = grad_nhwc_offset + (0 if is_nchw else pixel_count * (padded_chunk + lanes))
    domain_offset = src_nhwc_offset
    domain_size = 0
    if is_winograd:
        domain_offset += block.images * src_layout.image_stride * padded_in_channels
        tile_count = make_tile_grid(block, height.kernel_size).tile_count
        domain_size = get_domain_size(in_channels, chunk_channels, lanes)
        domain_size += get_domain_size(tile_count, in_channels, lanes)
        domain_size += get_domain_size(tile_count, chunk_channels, lanes)
    indirection_offset = domain_offset + domain_size
    max_offset_count = 4 * (block.groups + pixel_count + term_count + out_channels + POINT_COUNT)
    private_bytes = indirection_offset * itemsize + max_offset_count * OFFSET_BYTES

    # A slice is contiguous in each split for NCHW, and otherwise one vector wide.
    slice_channels = get_copy_item_size(out_channels, split_count * term_count, 1) if is_nchw else lanes
    slice_in_channels = whole.in_channels
    if not is_nchw:
        slice_in_channels = get_copy_item_size(in_channels, split_count * tap_count * lanes, 1)
    chunk_count = ceil_div(out_channels, chunk_channels) * ceil_div(in_channels, chunk_in_channels)
    slice_count = ceil_div(out_channels, slice_channels) * ceil_div(in_channels, slice_in_channels)
    item_counts = group_block_count * chunk_count * split_count, group_block_count * slice_count
    return ConvBackwardWeightsPlan(
        item_counts if group_size else (0, 0),
        WorkspaceRequirements(split_count * split_bytes, private_bytes),
        implementation,
        term_count,
        shape,
        block,
        blocks_per_group,
        src_layout,
        grad_layout,
        split_count,
        chunk_channels,
        chunk_in_channels,
        slice_channels,
        slice_in_channels,
        group_size,
        grad_offset,
        grad_nhwc_offset,
        src_nhwc_offset,
        domain_offset,
        indirection_offset,
    )


@jit_internal
def _pack_operands(
    job: ConvBackwardWeightsJob,
    plan: ConvBackwardWeightsPlan,
    block: CacheBlock,
    first_in_channel: int,
    first_channel: int,
    sums: PartialSums,
    private: FloatPointer,
) -> None:
    """Pack one chunk of src and grad. A clipped block packs the planned shape too: grad is zero outside the image."""
    conv = job.conv
    group, image, row, column = block.start
    groups, images, _, _ = block.shape
    top = row * conv.height.stride - conv.height.pad_before
    left = column * conv.width.stride - conv.width.pad_before
    src_shape = groups * sums.in_channels, images, plan.src_layout.row_count, plan.src_layout.row_stride
    src_start = group * conv.in_channels + first_in_channel, image, top, left
    pack_block(job.src, src_start, src_shape, plan.src_layout, 0.0, private)
    grad_start = group * conv.out_channels + first_channel, image, row, column
    grad_shape = groups * sums.channel_count, images, plan.grad_layout.row_count, plan.grad_layout.row_stride
    pack_block(job.grad, grad_start, grad_shape, plan.grad_layout, 0.0, offset_pointer(private, plan.grad_offset))


@jit_internal
def _append_patch_offsets(
    cursor: IndexPointer, conv: ConvDescriptor, in_channels: int, layout: PackedLayout
) -> tuple[IndexPointer, IndexPointer]:
    """The offset in the packed src of each term, (input channel, tap), of a window."""
    index = 0
    for channel in range(in_channels):
        for tap_y in range(conv.height.kernel_size):
            row_offset = channel * layout.channel_stride + tap_y * conv.height.dilation * layout.row_stride
            for tap_x in range(conv.width.kernel_size):
                cursor[index] = row_offset + get_column_offset(layout, tap_x * conv.width.dilation)
                index += 1
    return cursor, offset_pointer(cursor, index)


@always_inline
def _run_direct_nchw(
    conv: ConvDescriptor, plan: ConvBackwardWeightsPlan, block: CacheBlock, sums: PartialSums, private: FloatPointer
) -> None:
    """C (output channel, term) = A (grad) x B (src), as dot products over vectors of pixels, for each group."""
    src_layout = plan.src_layout
    grad_layout = plan.grad_layout
    lanes = get_lane_count(private)
    groups, images, rows, columns = block.shape
    vectors_per_row = ceil_div(columns, lanes)
    vector_grid = images, rows, vectors_per_row
    m = sums.channel_count
    n = plan.term_count
    src_strides = src_layout.image_stride, conv.height.stride * src_layout.row_stride, lanes
    grad_strides = grad_layout.image_stride, grad_layout.row_stride, lanes

    cursor = cast_pointer(offset_pointer(private, plan.indirection_offset), np.int64)
    patch_offsets, cursor = _append_patch_offsets(cursor, conv, sums.in_channels, src_layout)
    src_pixels, cursor = append_offsets_3d(cursor, vector_grid, src_strides)
    grad_pixels, cursor = append_offsets_3d(cursor, vector_grid, grad_strides)
    src_groups, cursor = append_offsets(cursor, groups, conv.in_channels * src_layout.channel_stride)
    grad_groups, cursor = append_offsets(cursor, groups, m * grad_layout.channel_stride)
    sum_groups, cursor = append_offsets(cursor, groups, plan.group_size)
    grad_rows, cursor = append_offsets(cursor, m, grad_layout.channel_stride)
    sum_rows, cursor = append_offsets(cursor, m, n)
    sum_terms, cursor = append_offsets(cursor, n, 1)

    a = IndirectMatrix(offset_pointer(private, plan.grad_offset), grad_groups, grad_rows, grad_pixels)
    b = IndirectMatrix(private, src_groups, src_pixels, patch_offsets)
    c = IndirectMatrix(sums.data, sum_groups, sum_rows, sum_terms)
    shape = GemmShape(m, n, images * rows * vectors_per_row, DOT_PRODUCT_KC)
    accumulate = 0 if sums.is_first_block else 1
    if m == 1:
        _row_dot_product(a, b, c, shape, accumulate, 0, groups * ceil_div(n, _ROW_TILE[1]))
    else:
        mr, nr = _MAIN_DOT_TILE
        _main_dot_product(a, b, c, shape, accumulate, 0, groups * ceil_div(m, mr) * ceil_div(n, nr))


@always_inline
def _transpose_grad(
    plan: ConvBackwardWeightsPlan, images: int, channel_count: int, private: FloatPointer
) -> tuple[FloatPointer, int]:
    """Reorder the packed grad to NHWC. Returns it and its pixel stride."""
    lanes = get_lane_count(private)
    vector_count = ceil_div(channel_count, lanes)
    # An odd number of vectors spreads the rows of a GEMM's B over the cache's sets.
    pixel_stride = (vector_count | 1 if plan.implementation == DIRECT_NHWC else vector_count) * lanes
    nhwc = offset_pointer(private, plan.grad_nhwc_offset)
    planes = StridedRows(offset_pointer(private, plan.grad_offset), plan.grad_layout.channel_stride, 0)
    pixel_count = images * plan.grad_layout.image_stride
    run_transpose(planes, StridedRows(nhwc, pixel_stride, 0), 1, channel_count, pixel_count, vector_count * lanes)
    return nhwc, pixel_stride


@always_inline
def _run_direct_nhwc(
    conv: ConvDescriptor,
    plan: ConvBackwardWeightsPlan,
    block: CacheBlock,
    grad: FloatPointer,
    pixel_stride: int,
    sums: PartialSums,
    private: FloatPointer,
) -> None:
    """C (term, vector of output channels) = A (src) x B (grad), summed over the pixels."""
    src_layout = plan.src_layout
    lanes = get_lane_count(private)
    _, images, rows, columns = block.shape
    m = sums.in_channels * conv.height.kernel_size * conv.width.kernel_size
    n = ceil_div(sums.channel_count, lanes)
    src_strides = src_layout.image_stride, conv.height.stride * src_layout.row_stride, conv.width.stride
    grad_image_stride = plan.grad_layout.image_stride * pixel_stride
    grad_strides = grad_image_stride, plan.grad_layout.row_stride * pixel_stride, pixel_stride

    cursor = cast_pointer(offset_pointer(private, plan.indirection_offset), np.int64)
    zero_offset, cursor = append_offsets(cursor, 1, 0)
    channel_vectors, cursor = append_offsets(cursor, n, lanes)
    lane_counts, cursor = append_lane_counts(cursor, 1, n, n * lanes, lanes)
    patch_offsets, cursor = _append_patch_offsets(cursor, conv, sums.in_channels, src_layout)
    src_pixels, cursor = append_offsets_3d(cursor, (images, rows, columns), src_strides)
    grad_pixels, cursor = append_offsets_3d(cursor, (images, rows, columns), grad_strides)
    sum_rows, cursor = append_offsets(cursor, m, n * lanes)

    a = IndirectMatrix(private, zero_offset, patch_offsets, src_pixels)
    b = IndirectMatrix(grad, zero_offset, grad_pixels, channel_vectors)
    c = IndirectMatrix(sums.data, zero_offset, sum_rows, channel_vectors)
    epilogue = Epilogue(INIT_ZERO if sums.is_first_block else INIT_VECTORS, c, lane_counts, 0)
    run_gemm(a, b, c, (1, m, n, images * rows * columns), epilogue)


@always_inline
def _run_winograd(
    conv: ConvDescriptor,
    plan: ConvBackwardWeightsPlan,
    block: CacheBlock,
    grad: FloatPointer,
    sums: PartialSums,
    private: FloatPointer,
) -> None:
    """C (input channel, vector of output channels) = A (src) x B (grad), summed over the tiles, at each point.

    C stays in the Winograd domain, in the private workspace, until the item's last block.
    """
    lanes = get_lane_count(private)
    kernel_size = conv.height.kernel_size
    grid = make_tile_grid(block.shape, kernel_size)
    m = sums.in_channels
    n = ceil_div(sums.channel_count, lanes)
    k = grid.tile_count
    sum_domain, workspace = allocate_domain(offset_pointer(private, plan.domain_offset), m, sums.channel_count)
    src_domain, workspace = allocate_domain(workspace, k, m)
    grad_domain, workspace = allocate_domain(workspace, k, sums.channel_count)
    transform_input(private, plan.src_layout, m, grid, offset_pointer(private, plan.src_nhwc_offset), src_domain)
    grad_tiles = make_spatial_tiles(grad, plan.grad_layout.row_count, plan.grad_layout.row_stride, n * lanes, grid)
    if kernel_size == 3:
        _transform_grad_3x3(grad_tiles, grad_domain, 0, k)
    else:
        _transform_grad_5x5(grad_tiles, grad_domain, 0, k)

    cursor = cast_pointer(offset_pointer(private, plan.indirection_offset), np.int64)
    channel_vectors, cursor = append_offsets(cursor, n, lanes)
    lane_counts, cursor = append_lane_counts(cursor, 1, n, n * lanes, lanes)
    src_channels, cursor = append_offsets(cursor, m, 1)
    (src, src_points, src_tiles, _), cursor = append_domain_matrix(cursor, src_domain, k, src_channels)
    a = IndirectMatrix(src, src_points, src_channels, src_tiles)  # transposed
    b, cursor = append_domain_matrix(cursor, grad_domain, k, channel_vectors)
    c, cursor = append_domain_matrix(cursor, sum_domain, m, channel_vectors)
    epilogue = Epilogue(INIT_ZERO if sums.is_first_block else INIT_VECTORS, c, lane_counts, 0)
    run_gemm(a, b, c, (POINT_COUNT, m, n, k), epilogue)

    if sums.is_last_block:
        sum_tiles = SpatialTiles(sums.data, kernel_size, kernel_size, n * lanes, 0, 0, 1, 1, 0, 0, m, 1)
        if kernel_size == 3:
            _transform_sums_3x3(sum_domain, sum_tiles, sums.data, 0, 0, 0, 0, m)
        else:
            _transform_sums_5x5(sum_domain, sum_tiles, sums.data, 0, 0, 0, 0, m)


@jit_internal
def _reduce_splits(job: ConvBackwardWeightsJob, plan: ConvBackwardWeightsPlan, item: int, shared: FloatPointer) -> bool:
    """Add up the splits into dst. Returns whether the result must be computed again with nan_safe=1."""
    conv = job.conv
    lanes = get_lane_count(shared)
    term_count = plan.term_count
    tap_count = conv.height.kernel_size * conv.width.kernel_size
    split_stride = conv.groups * plan.group_size
    outer_index, in_slice = divmod(item, ceil_div(conv.in_channels, plan.slice_in_channels))
    group_block, out_slice = divmod(outer_index, ceil_div(conv.out_channels, plan.slice_channels))
    first_group = group_block * plan.block_shape.groups
    first_channel, channel_count = get_part(conv.out_channels, plan.slice_channels, out_slice)
    first_in_channel, in_channels = get_part(conv.in_channels, plan.slice_in_channels, in_slice)
    first_term = first_in_channel * tap_count
    slice_terms = in_channels * tap_count
    is_valid = True
    for group in range(first_group, min(conv.groups, first_group + plan.block_shape.groups)):
        first_filter = group * conv.out_channels + first_channel
        dst = offset_pointer(make_pointer(job.dst, shared), first_filter * term_count + first_term)
        group_sums = offset_pointer(shared, group * plan.group_size)
        if plan.implementation == DIRECT_NCHW:
            splits = StridedRows(offset_pointer(group_sums, first_channel * term_count), split_stride, 0)
            size = channel_count * term_count
            sum_columns(splits, dst, plan.split_count, size, 0, 0, ceil_div(size, lanes))
        else:
            chunk_start = first_channel - first_channel % plan.chunk_channels
            term_stride = round_up(min(plan.chunk_channels, conv.out_channels - chunk_start), lanes)
            slice_offset = chunk_start * term_count + first_term * term_stride + first_channel - chunk_start
            first_split = offset_pointer(group_sums, slice_offset)
            totals = StridedRows(first_split, term_stride, 0)
            for split in range(1, plan.split_count):
                addends = StridedRows(offset_pointer(first_split, split * split_stride), term_stride, 0)
                copy(addends, totals, slice_terms, lanes, lanes, 1, 0, slice_terms)
            run_transpose(totals, StridedRows(dst, term_count, 0), 1, slice_terms, channel_count, slice_terms)
        for channel in range(channel_count):
            dst_row = offset_pointer(dst, channel * term_count)
            first_connection = (first_filter + channel) * conv.in_channels + first_in_channel
            is_connected = make_pointer(conv.connections + first_connection, np.uint8)
            for in_channel in range(in_channels if conv.connections else 0):
                if not is_connected[in_channel]:
                    fill_range(offset_pointer(dst_row, in_channel * tap_count), tap_count, 0.0)
            is_valid &= plan.implementation == DIRECT_NHWC or is_all_finite(dst_row, slice_terms)
    return not is_valid


@always_inline
def _run_item(
    job: ConvBackwardWeightsJob,
    plan: ConvBackwardWeightsPlan,
    stage: int,
    item: int,
    shared: FloatPointer,
    private: FloatPointer,
) -> bool:
    if stage == 1:
        return _reduce_splits(job, plan, item, shared)
    conv = job.conv
    chunk_index, split = divmod(item, plan.split_count)
    chunk_index, in_chunk = divmod(chunk_index, ceil_div(conv.in_channels, plan.chunk_in_channels))
    group_block, out_chunk = divmod(chunk_index, ceil_div(conv.out_channels, plan.chunk_channels))
    first_group = group_block * plan.block_shape.groups
    first_channel, channel_count = get_part(conv.out_channels, plan.chunk_channels, out_chunk)
    first_in_channel, in_channels = get_part(conv.in_channels, plan.chunk_in_channels, in_chunk)
    first_term = first_in_channel * conv.height.kernel_size * conv.width.kernel_size
    chunk_offset = first_channel * plan.term_count + first_term * round_up(channel_count, get_lane_count(shared))
    sum_data = offset_pointer(shared, (split * conv.groups + first_group) * plan.group_size + chunk_offset)
    start = plan.blocks_per_group * split // plan.split_count
    stop = plan.blocks_per_group * (split + 1) // plan.split_count
    if start == stop:  # there are no pixels
        group_count = min(plan.block_shape.groups, conv.groups - first_group)
        fill_range(sum_data, group_count * plan.group_size - chunk_offset, 0.0)
    for index in range(start, stop):
        block = get_block(plan.grad_shape, plan.block_shape, group_block * plan.blocks_per_group + index)
        sums = PartialSums(sum_data, in_channels, channel_count, index == start, index == stop - 1)
        _pack_operands(job, plan, block, first_in_channel, first_channel, sums, private)
        if plan.implementation == DIRECT_NCHW:
            _run_direct_nchw(conv, plan, block, sums, private)
            continue
        grad, pixel_stride = _transpose_grad(plan, block.shape.images, channel_count, private)
        if plan.implementation == DIRECT_NHWC:
            _run_direct_nhwc(conv, plan, block, grad, pixel_stride, sums, private)
        else:
            _run_winograd(conv, plan, block, grad, sums, private)
    return False


launch_conv_backward_weights = make_launcher(ConvBackwardWeightsJob, _make_plan, _run_item)
