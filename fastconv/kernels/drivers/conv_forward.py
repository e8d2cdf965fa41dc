"""The driver of convolution's forward pass, and of backward_data, which is a convolution of the output gradient.

A strided backward_data splits dst into phases: the pixels with one remainder of the stride, which share their taps.
Stage 0 prepacks the weights for the NHWC implementations, a slice of a panel's src channels per work item. In stage 1
an item is a cache block or, where blocks are few, one chunk of a block's dst channels.
"""

from typing import NamedTuple

import numpy as np

import fastconv.planning.jittable  # noqa: F401
from fastconv.kernels.drivers.block_reuse import clear_table, record_item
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
    WINOGRAD_NHWC,
    ConvDescriptor,
    count_macs,
    select_implementation,
)
from fastconv.kernels.drivers.granularity import (
    MIN_TARGET_ITEM_COUNT,
    get_copy_item_size,
    get_part,
    get_part_size,
    get_target_item_count,
)
from fastconv.kernels.drivers.indirection import OFFSET_BYTES, append_lane_counts, append_offsets, append_offsets_3d
from fastconv.kernels.drivers.launch import WorkspaceRequirements, make_launcher
from fastconv.kernels.drivers.matrices import (
    MAIN_TILE,
    get_panel_vectors,
    is_all_finite,
    run_gemm,
    run_transpose,
    slice_matrix,
)
from fastconv.kernels.drivers.packing import (
    Dims,
    PackedLayout,
    TensorView,
    get_column_offset,
    make_packed_layout,
    pack_block,
)
from fastconv.kernels.drivers.winograd import (
    allocate_domain,
    append_domain_matrix,
    get_domain_size,
    make_spatial_tiles,
    make_tile_grid,
    transform_input,
)
from fastconv.microkernels.definition import FloatPointer, IndexPointer
from fastconv.microkernels.gemm import INIT_SCALARS, INIT_VECTORS, INIT_ZERO, Epilogue, IndirectMatrix
from fastconv.microkernels.reorder import StridedRows, copy
from fastconv.microkernels.winograd import (
    POINT_COUNT,
    SpatialTiles,
    WinogradTiles,
    make_forward_transform,
    make_inverse_transform,
)
from fastconv.planning.geometry import WindowAxis, get_span, locate_output
from fastconv.planning.winograd import MIN_TILES_PER_CHUNK, get_output_tile_side
from fastconv.runtime.cpu import L2_BYTES, NOMINAL_CORE_COUNT
from fastconv.runtime.integers import ceil_div, round_up
from fastconv.runtime.jit import always_inline, jit_inline, jit_internal
from fastconv.runtime.pointers import cast_pointer, get_itemsize, make_pointer, offset_pointer
from fastconv.simd.offsets import get_lane_count

type Phase = tuple[int, int]  # the remainders of a dst pixel's row and column
type Chunk = tuple[int, int]  # the first of an item's dst channels in its group, and their number

ITEMS_PER_WORKER = 4
MIN_CHUNK_CHANNELS = 64  # to amortise reading the packed src block
EFFICIENT_NHWC_PIXELS = 192  # to amortise reading the weights. Only the cache or a small job makes a block smaller

_transform_weights_3x3 = make_forward_transform("filter", 3)
_transform_weights_5x5 = make_forward_transform("filter", 5)
_transform_output_3x3 = make_inverse_transform("output", 3)
_transform_output_5x5 = make_inverse_transform("output", 5)


class ConvForwardJob(NamedTuple):
    """For backward_data, `src` is the output gradient. The last three fields are addresses of contiguous arrays."""

    src: TensorView
    conv: ConvDescriptor
    is_backward_data: bool
    weights: int
    bias: int  # or 0
    dst: int


class AxisMap(NamedTuple):
    """dst index i * phase_count + phase reads `src_span` positions of src, from src_start + i * src_step on."""

    dst_size: int
    phase_count: int
    src_start: int
    src_step: int
    src_span: int


class ConvForwardPlan(NamedTuple):
    """The shared workspace holds the prepacked weights, as (group, panel) of `panel_size` elements each.

    A panel is (src channel, tap, panel_width), or (point, src channel, panel_width) in the Winograd domain.
    The table for block reuse follows the panels. The private workspace starts with the packed src block, and the last
    five fields are offsets into it.
    """

    item_counts: tuple[int, int]
    workspace: WorkspaceRequirements
    implementation: int
    height: AxisMap
    width: AxisMap
    src_channels: int  # per group
    dst_channels: int
    tap_count: int
    phase_shape: BlockDims  # of one phase of dst
    block_shape: BlockDims
    src_layout: PackedLayout
    panel_width: int
    panel_size: int
    slice_channels: int  # the src channels of a stage 0 item
    chunk_channels: int  # the dst channels of a stage 1 item
    table_offset: int
    result_offset: int
    nhwc_offset: int
    domain_offset: int
    tag_offset: int
    indirection_offset: int


class NhwcOperands(NamedTuple):
    """One chunk's operands for the NHWC implementations. A GEMM column is a vector of dst channels."""

    chunk: Chunk
    weights: FloatPointer
    bias: FloatPointer
    result: FloatPointer
    weight_columns: IndexPointer
    result_columns: IndexPointer
    lane_counts: IndexPointer


@jit_inline
def _make_axis_map(axis: WindowAxis, is_backward_data: bool) -> AxisMap:
    if not is_backward_data:
        return AxisMap(axis.output_size, 1, -axis.pad_before, axis.stride, get_span(axis.kernel_size, axis.dilation))
    last_phase = axis.stride - 1
    _, first_output = locate_output(axis, last_phase, axis.kernel_size - 1)
    _, last_output = locate_output(axis, last_phase, 0)
    return AxisMap(axis.input_size, axis.stride, first_output, 1, max(1, last_output - first_output + 1))


@jit_inline
def _locate_tap(axis: WindowAxis, axis_map: AxisMap, is_backward_data: bool, phase: int, tap: int) -> int:
    """The position that `tap` reads, relative to `src_start`, or -1 if it does not contribute to `phase`."""
    if not is_backward_data:
        return tap * axis.dilation
    is_read, output_index = locate_output(axis, phase, tap)
    return output_index - axis_map.src_start if is_read else -1


@jit_inline
def _get_min_tile_count(shape: BlockDims, side: int, src_channels: int, dst_channels: int, itemsize: int) -> int:
    """The Winograd tiles of a block that amortise reading the transformed weights."""
    weights_fit_l2 = POINT_COUNT * src_channels * dst_channels * itemsize <= L2_BYTES // 2
    tile_count = MIN_TILES_PER_CHUNK // 2 if weights_fit_l2 else MIN_TILES_PER_CHUNK
    if dst_channels < 2 * MIN_CHUNK_CHANNELS:  # a single block would be a single item
        tile_count = min(tile_count, shape.images * shape.rows * shape.columns // (2 * side * side))
    return max(MAIN_TILE[0], tile_count)


@jit_internal
def _make_plan(job: ConvForwardJob, like: FloatPointer, nan_safe: int, worker_count: int) -> ConvForwardPlan:
    conv = job.conv
    lanes = get_lane_count(like)
    itemsize = get_itemsize(like)
    height = _make_axis_map(conv.height, job.is_backward_data)
    width = _make_axis_map(conv.width, job.is_backward_data)
    src_channels = conv.out_channels if job.is_backward_data else conv.in_channels
    dst_channels = conv.in_channels if job.is_backward_data else conv.out_channels
    padded_src_channels = round_up(src_channels, lanes)
    padded_dst_channels = round_up(dst_channels, lanes)
    tap_count = conv.height.kernel_size * conv.width.kernel_size
    rows = ceil_div(height.dst_size, height.phase_count)
    columns = ceil_div(width.dst_size, width.phase_count)
    shape = BlockDims(conv.groups * (dst_channels > 0), job.src.shape[0], rows, columns)
    mean_term_count = src_channels * tap_count / (height.phase_count * width.phase_count)
    implementation = DIRECT_NCHW
    if not conv.connections:
        implementation = select_implementation(conv, src_channels, dst_channels, shape, mean_term_count, like, nan_safe)
    is_nchw = implementation == DIRECT_NCHW

    max_elements = BLOCK_BYTES // itemsize
    src_per_pixel = src_channels * height.src_step * width.src_step
    panel_width = get_panel_vectors(padded_dst_channels // lanes) * lanes
    # Each output has one sum in a fixed order, so a few workers can have larger blocks.
    max_count = max(MIN_TARGET_ITEM_COUNT, ITEMS_PER_WORKER * worker_count)
    target_count = min(get_target_item_count(count_macs(conv, shape.images)), max_count)
    target_pixels = get_target_pixels(shape, target_count, conv.height)
    if is_nchw:
        max_pixels = max_elements // (src_per_pixel + dst_channels + 8)
        block = select_block_shape(shape, target_pixels, max_pixels, 256, 1, True)
        panel_size = 0
    elif implementation == DIRECT_NHWC:
        max_pixels = max_elements // (src_per_pixel + padded_dst_channels)
        small_job_pixels = get_target_pixels(shape, MIN_TARGET_ITEM_COUNT, conv.height)
        target_pixels = max(target_pixels, min(EFFICIENT_NHWC_PIXELS, small_job_pixels))
        block = select_block_shape(shape, target_pixels, max_pixels, 48, 1, False)
        panel_size = src_channels * tap_count * panel_width
    else:
        side = get_output_tile_side(conv.height.kernel_size)
        max_pixels = max_elements // (2 * (padded_src_channels + padded_dst_channels))
        min_pixels = _get_min_tile_count(shape, side, src_channels, padded_dst_channels, itemsize) * side * side
        block = select_block_shape(shape, target_pixels, max_pixels, min_pixels, side, False)
        panel_size = POINT_COUNT * (src_channels * panel_width + lanes)
    block_count = count_blocks(shape, block)
    max_chunk_count = ceil_div(min(target_count, NOMINAL_CORE_COUNT), max(1, block_count)) if block.groups == 1 else 1
    chunk_multiple = MAIN_TILE[0] if is_nchw else panel_width
    chunk_channels = get_part_size(dst_channels, max_chunk_count, MIN_CHUNK_CHANNELS, chunk_multiple)
    chunk_count = ceil_div(dst_channels, chunk_channels)
    panel_count = 0 if is_nchw else shape.groups * ceil_div(padded_dst_channels, panel_width)
    slice_channels = get_copy_item_size(src_channels, tap_count * panel_width, lanes)
    prepack_item_count = panel_count * max(1, ceil_div(src_channels, slice_channels))
    table_size = block_count * chunk_count if chunk_count > 1 else 0
    src_rows = (block.rows - 1) * height.src_step + height.src_span
    src_columns = (block.columns - 1) * width.src_step + width.src_span
    src_layout = make_packed_layout(block.images, src_rows, src_columns, width.src_step if is_nchw else 1, lanes)

    pixel_count = block.images * block.rows * round_up(block.columns, lanes if is_nchw else 1)
    result_channels = block.groups * dst_channels if is_nchw else padded_dst_channels
    result_offset = block.groups * src_channels * src_layout.channel_stride + lanes
    nhwc_offset = result_offset + pixel_count * result_channels + padded_dst_channels  # the last term is the bias
    domain_offset = nhwc_offset
    domain_size = 0
    if implementation == WINOGRAD_NHWC:
        # In stage 0 the NHWC buffer holds a slice of weights before their transform.
        nhwc_size = block.images * src_layout.image_stride * padded_src_channels
        domain_offset += max(nhwc_size, slice_channels * tap_count * panel_width)
        tile_count = make_tile_grid(block, conv.height.kernel_size).tile_count
        domain_size = get_domain_size(tile_count, src_channels, lanes)
        domain_size += get_domain_size(tile_count, chunk_channels, lanes)
    tag_offset = round_up(domain_offset + domain_size, lanes)
    indirection_offset = tag_offset + lanes
    max_offset_count = 4 * (block.groups + pixel_count + src_channels * tap_count + dst_channels + POINT_COUNT)
    private_bytes = indirection_offset * itemsize + max_offset_count * OFFSET_BYTES
    return ConvForwardPlan(
        (max(prepack_item_count, min(1, table_size)), block_count * chunk_count),
        WorkspaceRequirements(panel_count * panel_size * itemsize + table_size * OFFSET_BYTES, private_bytes),
        implementation,
        height,
        width,
        src_channels,
        dst_channels,
        tap_count,
        shape,
        block,
        src_layout,
        panel_width,
        panel_size,
        slice_channels,
        chunk_channels,
        panel_count * panel_size,
        result_offset,
        nhwc_offset,
        domain_offset,
        tag_offset,
        indirection_offset,
    )


@jit_internal
def _prepack_weights(
    job: ConvForwardJob, plan: ConvForwardPlan, item: int, shared: FloatPointer, private: FloatPointer
) -> None:
    """Write one slice of a panel. For backward_data its taps are reversed."""
    tap_count = plan.tap_count
    panel_width = plan.panel_width
    term_count = plan.src_channels * tap_count
    panel_index, slice_index = divmod(item, max(1, ceil_div(plan.src_channels, plan.slice_channels)))
    group, group_panel_index = divmod(panel_index, ceil_div(plan.dst_channels, panel_width))
    first_src_channel, src_channels = get_part(plan.src_channels, plan.slice_channels, slice_index)
    first_channel, channel_count = get_part(plan.dst_channels, panel_width, group_panel_index)
    src_channel_stride = tap_count * (plan.dst_channels if job.is_backward_data else 1)
    weights_offset = group * plan.dst_channels * term_count + first_src_channel * src_channel_stride
    weights = offset_pointer(make_pointer(job.weights, shared), weights_offset)
    is_winograd = plan.implementation == WINOGRAD_NHWC
    slice_offset = first_src_channel * panel_width * (1 if is_winograd else tap_count)
    panel = offset_pointer(shared, panel_index * plan.panel_size + slice_offset)
    reordered = offset_pointer(private, plan.nhwc_offset) if is_winograd else panel
    if not job.is_backward_data:
        src = StridedRows(offset_pointer(weights, first_channel * term_count), term_count, 0)
        dst = StridedRows(reordered, panel_width, 0)
        run_transpose(src, dst, 1, channel_count, src_channels * tap_count, panel_width)
    elif tap_count == 1 and src_channels:
        src = StridedRows(offset_pointer(weights, first_channel), plan.dst_channels, 0)
        copy(src, StridedRows(reordered, panel_width, 0), src_channels, channel_count, panel_width, 0, 0, src_channels)
    else:
        src = StridedRows(offset_pointer(weights, first_channel * tap_count), tap_count, src_channel_stride)
        last_tap = offset_pointer(reordered, (tap_count - 1) * panel_width)
        dst = StridedRows(last_tap, -panel_width, tap_count * panel_width)
        run_transpose(src, dst, src_channels, channel_count, tap_count, panel_width)
    if is_winograd:
        kernel_size = job.conv.height.kernel_size
        tiles = SpatialTiles(reordered, kernel_size, kernel_size, panel_width, 0, 0, 1, 1, 0, 0, src_channels, 1)
        domain = WinogradTiles(panel, plan.panel_size // POINT_COUNT, panel_width)
        if kernel_size == 3:
            _transform_weights_3x3(tiles, domain, 0, src_channels)
        else:
            _transform_weights_5x5(tiles, domain, 0, src_channels)


@jit_internal
def _write_term_offsets(
    job: ConvForwardJob,
    plan: ConvForwardPlan,
    phase: Phase,
    dst_channel: int,
    src_terms: IndexPointer,
    weight_terms: IndexPointer,
) -> int:
    """Write the offsets of one phase's terms, in the packed src and in the weights, and return their number, k.

    `dst_channel`, counted over all groups, matters only with a connection table.
    """
    conv = job.conv
    if plan.implementation == DIRECT_NCHW:
        first_tap_offset = 0
        tap_stride = 1
        channel_stride = plan.tap_count * (plan.dst_channels if job.is_backward_data else 1)
    else:
        first_tap_offset = (plan.tap_count - 1) * plan.panel_width if job.is_backward_data else 0
        tap_stride = -plan.panel_width if job.is_backward_data else plan.panel_width
        channel_stride = plan.tap_count * plan.panel_width

    phase_tap_count = 0
    for tap_y in range(conv.height.kernel_size if plan.src_channels else 0):
        y = _locate_tap(conv.height, plan.height, job.is_backward_data, phase[0], tap_y)
        for tap_x in range(conv.width.kernel_size if y >= 0 else 0):
            x = _locate_tap(conv.width, plan.width, job.is_backward_data, phase[1], tap_x)
            if x >= 0:
                src_terms[phase_tap_count] = y * plan.src_layout.row_stride + get_column_offset(plan.src_layout, x)
                weight_terms[phase_tap_count] = first_tap_offset + (tap_y * conv.width.kernel_size + tap_x) * tap_stride
                phase_tap_count += 1

    # Each connected channel takes the previous one's offsets, shifted. The first shifts those above in place.
    group, dst_channel = divmod(dst_channel, plan.dst_channels)
    is_connected = make_pointer(conv.connections + group * plan.src_channels * plan.dst_channels, np.uint8)
    term_count = 0
    previous_channel = 0
    for src_channel in range(plan.src_channels):
        if job.is_backward_data:
            connection = src_channel * plan.dst_channels + dst_channel
        else:
            connection = dst_channel * plan.src_channels + src_channel
        if not conv.connections or is_connected[connection]:
            shift = src_channel - previous_channel
            for term in range(max(0, term_count - phase_tap_count), max(term_count, phase_tap_count)):
                src_terms[term_count] = src_terms[term] + shift * plan.src_layout.channel_stride
                weight_terms[term_count] = weight_terms[term] + shift * channel_stride
                term_count += 1
            previous_channel = src_channel
    return term_count


@jit_inline
def _get_dst_pointer(
    job: ConvForwardJob, plan: ConvForwardPlan, start: BlockDims, channel: int, phase: Phase, like: FloatPointer
) -> FloatPointer:
    """The first element of one phase of the block at `start`, in `channel` of its first group."""
    group, image, row, column = start
    plane = (image * job.conv.groups + group) * plan.dst_channels + channel
    y = row * plan.height.phase_count + phase[0]
    x = column * plan.width.phase_count + phase[1]
    return offset_pointer(make_pointer(job.dst, like), (plane * plan.height.dst_size + y) * plan.width.dst_size + x)


@jit_internal
def _scatter_phase(
    job: ConvForwardJob,
    plan: ConvForwardPlan,
    block: CacheBlock,
    chunk: Chunk,
    phase: Phase,
    result: FloatPointer,
    strides: Dims,
) -> None:
    """Copy one phase's result to dst. `strides` are the result's, for (channel, image, row, column)."""
    height = plan.height
    width = plan.width
    first_channel, channel_count = chunk
    channel_stride, image_stride, row_stride, column_stride = strides
    rows = min(block.shape.rows, ceil_div(height.dst_size - phase[0], height.phase_count) - block.start.rows)
    columns = min(block.shape.columns, ceil_div(width.dst_size - phase[1], width.phase_count) - block.start.columns)
    dst = _get_dst_pointer(job, plan, block.start, first_channel, phase, result)
    for image in range(block.shape.images):
        for channel in range(block.shape.groups * channel_count):  # a block of several groups has one chunk
            plane = image * job.conv.groups * plan.dst_channels + channel
            for y in range(rows):
                result_row = offset_pointer(result, channel * channel_stride + image * image_stride + y * row_stride)
                dst_row = offset_pointer(dst, (plane * height.dst_size + y * height.phase_count) * width.dst_size)
                for x in range(columns):
                    dst_row[x * width.phase_count] = result_row[x * column_stride]


@jit_internal
def _store_nhwc_result(
    job: ConvForwardJob, plan: ConvForwardPlan, block: CacheBlock, chunk: Chunk, phase: Phase, result: FloatPointer
) -> None:
    """Reorder one phase's result of (image, row, column, padded channels) into dst."""
    _, images, rows, columns = block.shape
    first_channel, channels = chunk
    padded_channels = round_up(channels, get_lane_count(result))
    image_stride = rows * columns * padded_channels
    if plan.height.phase_count * plan.width.phase_count > 1:
        strides = 1, image_stride, columns * padded_channels, padded_channels
        _scatter_phase(job, plan, block, chunk, phase, result, strides)
        return
    dst = _get_dst_pointer(job, plan, block.start, first_channel, phase, result)
    plane_size = plan.height.dst_size * plan.width.dst_size
    dst_image_stride = job.conv.groups * plan.dst_channels * plane_size
    if plane_size == 1:
        result_rows = StridedRows(result, padded_channels, 0)
        copy(result_rows, StridedRows(dst, dst_image_stride, 0), images, channels, channels, 0, 0, images)
        return
    if columns == plan.width.dst_size:  # the rows are contiguous in dst, so they are transposed as one
        columns *= rows
        rows = 1
    for image in range(images):
        pixels = StridedRows(offset_pointer(result, image * image_stride), padded_channels, columns * padded_channels)
        planes = StridedRows(offset_pointer(dst, image * dst_image_stride), plane_size, plan.width.dst_size)
        run_transpose(pixels, planes, rows, columns, channels, columns)


@always_inline
def _run_direct_nchw(
    job: ConvForwardJob, plan: ConvForwardPlan, block: CacheBlock, chunk: Chunk, private: FloatPointer
) -> None:
    """C (dst channel, vector of pixels) = A (weights) x B (packed src), for each group and phase."""
    conv = job.conv
    layout = plan.src_layout
    chunk_start, channels = chunk
    lanes = get_lane_count(private)
    groups, images, rows, columns = block.shape
    vectors_per_row = ceil_div(columns, lanes)
    vector_grid = images, rows, vectors_per_row
    n = images * rows * vectors_per_row
    max_k = plan.src_channels * plan.tap_count
    phase_count = plan.height.phase_count * plan.width.phase_count
    if phase_count == 1:  # C is dst itself
        row_stride = plan.width.dst_size
        channel_stride = plan.height.dst_size * row_stride
        image_stride = conv.groups * plan.dst_channels * channel_stride
        result = _get_dst_pointer(job, plan, block.start, chunk_start, (0, 0), private)
    else:
        row_stride = vectors_per_row * lanes
        image_stride = rows * row_stride
        channel_stride = images * image_stride
        result = offset_pointer(private, plan.result_offset)

    cursor = cast_pointer(offset_pointer(private, plan.indirection_offset), np.int64)
    src_strides = layout.image_stride, plan.height.src_step * layout.row_stride, lanes
    src_columns, cursor = append_offsets_3d(cursor, vector_grid, src_strides)
    result_columns, cursor = append_offsets_3d(cursor, vector_grid, (image_stride, row_stride, lanes))
    lane_counts, cursor = append_lane_counts(cursor, images * rows, vectors_per_row, columns, lanes)
    bias_columns, cursor = append_offsets(cursor, n, 0)
    src_groups, cursor = append_offsets(cursor, groups, plan.src_channels * layout.channel_stride)
    weight_groups, cursor = append_offsets(cursor, groups, channels * max_k)
    result_groups, cursor = append_offsets(cursor, groups, channels * channel_stride)
    bias_groups, cursor = append_offsets(cursor, groups, channels)
    weight_row_stride = plan.tap_count if job.is_backward_data else max_k
    weight_rows, cursor = append_offsets(cursor, channels, weight_row_stride)
    result_rows, cursor = append_offsets(cursor, channels, channel_stride)
    bias_rows, src_terms = append_offsets(cursor, channels, 1)
    weight_terms = offset_pointer(src_terms, max_k)

    group_start = block.start.groups * plan.dst_channels
    first_channel = group_start + chunk_start
    weights = offset_pointer(make_pointer(job.weights, private), group_start * max_k + chunk_start * weight_row_stride)
    bias = offset_pointer(make_pointer(job.bias, private), first_channel)
    weight_matrix = IndirectMatrix(weights, weight_groups, weight_rows, weight_terms)
    src_matrix = IndirectMatrix(private, src_groups, src_terms, src_columns)
    result_matrix = IndirectMatrix(result, result_groups, result_rows, result_columns)
    bias_matrix = IndirectMatrix(bias, bias_groups, bias_rows, bias_columns)
    init_mode = INIT_SCALARS if job.bias else INIT_ZERO
    for phase_index in range(phase_count):
        phase = divmod(phase_index, plan.width.phase_count)
        # With a connection table each dst channel has its own terms, and so its own GEMM.
        for channel in range(groups * channels if conv.connections else 1):
            group, row = divmod(channel, channels)
            k = _write_term_offsets(job, plan, phase, first_channel + channel, src_terms, weight_terms)
            a = slice_matrix(weight_matrix, group, row)
            b = slice_matrix(src_matrix, group, 0)
            c = slice_matrix(result_matrix, group, row)
            epilogue = Epilogue(init_mode, slice_matrix(bias_matrix, group, row), lane_counts, 0)
            run_gemm(a, b, c, (1, 1, n, k) if conv.connections else (groups, channels, n, k), epilogue)
        if phase_count > 1:
            _scatter_phase(job, plan, block, chunk, phase, result, (channel_stride, image_stride, row_stride, 1))


@always_inline
def _prepare_nhwc_operands(
    job: ConvForwardJob, plan: ConvForwardPlan, group: int, chunk: Chunk, shared: FloatPointer, private: FloatPointer
) -> tuple[NhwcOperands, IndexPointer]:
    """Also returns the cursor after the operands' offsets."""
    lanes = get_lane_count(private)
    first_channel, channel_count = chunk
    n = ceil_div(channel_count, lanes)
    panel_count = ceil_div(channel_count, plan.panel_width)
    first_panel = group * ceil_div(plan.dst_channels, plan.panel_width) + first_channel // plan.panel_width
    weights = offset_pointer(shared, first_panel * plan.panel_size)
    padded_bias = offset_pointer(private, plan.result_offset)
    result = offset_pointer(padded_bias, n * lanes)
    bias = offset_pointer(make_pointer(job.bias, private), group * plan.dst_channels + first_channel)
    bias_count = channel_count if job.bias else 0
    copy(StridedRows(bias, 0, 0), StridedRows(padded_bias, 0, 0), 1, bias_count, n * lanes, 0, 0, 1)

    cursor = cast_pointer(offset_pointer(private, plan.indirection_offset), np.int64)
    panel_grid = 1, panel_count, plan.panel_width // lanes
    weight_columns, cursor = append_offsets_3d(cursor, panel_grid, (0, plan.panel_size, lanes))
    result_columns, cursor = append_offsets(cursor, n, lanes)
    lane_counts, cursor = append_lane_counts(cursor, 1, n, n * lanes, lanes)
    return NhwcOperands(chunk, weights, padded_bias, result, weight_columns, result_columns, lane_counts), cursor


@always_inline
def _run_direct_nhwc(
    job: ConvForwardJob,
    plan: ConvForwardPlan,
    block: CacheBlock,
    operands: NhwcOperands,
    cursor: IndexPointer,
    private: FloatPointer,
) -> None:
    """C (pixel, vector of dst channels) = A (packed src) x B (prepacked weights), for each phase."""
    layout = plan.src_layout
    lanes = get_lane_count(private)
    _, images, rows, columns = block.shape
    _, channel_count = operands.chunk
    m = images * rows * columns
    n = ceil_div(channel_count, lanes)
    src_strides = layout.image_stride, plan.height.src_step * layout.row_stride, plan.width.src_step
    zero_offsets, cursor = append_offsets(cursor, m, 0)
    src_rows, cursor = append_offsets_3d(cursor, (images, rows, columns), src_strides)
    result_rows, src_terms = append_offsets(cursor, m, n * lanes)
    weight_terms = offset_pointer(src_terms, plan.src_channels * plan.tap_count)

    a = IndirectMatrix(private, zero_offsets, src_rows, src_terms)
    b = IndirectMatrix(operands.weights, zero_offsets, weight_terms, operands.weight_columns)
    c = IndirectMatrix(operands.result, zero_offsets, result_rows, operands.result_columns)
    bias = IndirectMatrix(operands.bias, zero_offsets, zero_offsets, operands.result_columns)
    epilogue = Epilogue(INIT_VECTORS if job.bias else INIT_ZERO, bias, operands.lane_counts, 0)
    for phase_index in range(plan.height.phase_count * plan.width.phase_count):
        phase = divmod(phase_index, plan.width.phase_count)
        k = _write_term_offsets(job, plan, phase, 0, src_terms, weight_terms)
        run_gemm(a, b, c, (1, m, n, k), epilogue)
        _store_nhwc_result(job, plan, block, operands.chunk, phase, operands.result)


@always_inline
def _run_winograd(
    job: ConvForwardJob,
    plan: ConvForwardPlan,
    block: CacheBlock,
    operands: NhwcOperands,
    cursor: IndexPointer,
    is_transformed: bool,
    private: FloatPointer,
) -> bool:
    """C (tile, vector of dst channels) = A (src) x B (weights), at each point. Returns whether the result is finite."""
    lanes = get_lane_count(private)
    _, images, rows, columns = block.shape
    kernel_size = job.conv.height.kernel_size
    grid = make_tile_grid(block.shape, kernel_size)
    _, channel_count = operands.chunk
    m = grid.tile_count
    n = ceil_div(channel_count, lanes)
    k = plan.src_channels
    src_domain, workspace = allocate_domain(offset_pointer(private, plan.domain_offset), m, k)
    dst_domain, workspace = allocate_domain(workspace, m, channel_count)
    if not is_transformed:
        transform_input(private, plan.src_layout, k, grid, offset_pointer(private, plan.nhwc_offset), src_domain)

    weight_domain = WinogradTiles(operands.weights, plan.panel_size // POINT_COUNT, plan.panel_width)
    src_terms, cursor = append_offsets(cursor, k, 1)
    a, cursor = append_domain_matrix(cursor, src_domain, m, src_terms)
    b, cursor = append_domain_matrix(cursor, weight_domain, k, operands.weight_columns)
    c, cursor = append_domain_matrix(cursor, dst_domain, m, operands.result_columns)
    run_gemm(a, b, c, (POINT_COUNT, m, n, k), Epilogue(INIT_ZERO, c, operands.lane_counts, 0))

    result_tiles = make_spatial_tiles(operands.result, rows, columns, n * lanes, grid)
    if kernel_size == 3:
        _transform_output_3x3(dst_domain, result_tiles, operands.bias, 1, 0, 0, 0, m)
    else:
        _transform_output_5x5(dst_domain, result_tiles, operands.bias, 1, 0, 0, 0, m)
    _store_nhwc_result(job, plan, block, operands.chunk, (0, 0), operands.result)
    return is_all_finite(operands.result, images * rows * columns * n * lanes)


@always_inline
def _pack_src(job: ConvForwardJob, plan: ConvForwardPlan, block: CacheBlock, private: FloatPointer) -> None:
    group, image, row, column = block.start
    top = plan.height.src_start + row * plan.height.src_step
    left = plan.width.src_start + column * plan.width.src_step
    # A clipped block packs the planned rows and columns too, so that no tile reads uninitialised memory.
    src_columns = (plan.block_shape.columns - 1) * plan.width.src_step + plan.width.src_span
    src_shape = block.shape.groups * plan.src_channels, block.shape.images, plan.src_layout.row_count, src_columns
    pack_block(job.src, (group * plan.src_channels, image, top, left), src_shape, plan.src_layout, 0.0, private)


@always_inline
def _run_item(
    job: ConvForwardJob, plan: ConvForwardPlan, stage: int, item: int, shared: FloatPointer, private: FloatPointer
) -> bool:
    chunk_count = ceil_div(plan.dst_channels, plan.chunk_channels)
    table = cast_pointer(offset_pointer(shared, plan.table_offset), np.int64)
    if stage == 0:
        if item == 0 and chunk_count > 1:
            clear_table(table, plan.item_counts[1])
        if plan.implementation != DIRECT_NCHW:
            _prepack_weights(job, plan, item, shared, private)
        return False
    block_index, chunk_index = divmod(item, chunk_count)
    block = get_block(plan.phase_shape, plan.block_shape, block_index)
    chunk = get_part(plan.dst_channels, plan.chunk_channels, chunk_index)
    tag = cast_pointer(offset_pointer(private, plan.tag_offset), np.int64)
    is_packed = chunk_count > 1 and record_item(table, tag, item, plan.item_counts[1], chunk_count)
    if not is_packed:
        _pack_src(job, plan, block, private)
    if plan.implementation == DIRECT_NCHW:
        _run_direct_nchw(job, plan, block, chunk, private)
        return False
    operands, cursor = _prepare_nhwc_operands(job, plan, block.start.groups, chunk, shared, private)
    if plan.implementation == DIRECT_NHWC:
        _run_direct_nhwc(job, plan, block, operands, cursor, private)
        return False
    return not _run_winograd(job, plan, block, operands, cursor, is_packed, private)


launch_conv_forward = make_launcher(ConvForwardJob, _make_plan, _run_item)
