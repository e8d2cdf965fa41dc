"""The driver of the locally connected layer. Each output pixel has its own weights, so loading them is the main cost.

Vectors run along a filter's terms, against an im2col copy of the patch under it. A work item is a range of output
pixels, for a chunk of the images and of the input channels. No pass divides an axis that it sums over, except that
backward_data, whose patches overlap, takes its pixels in bands of rows.
"""

from typing import NamedTuple

import numpy as np

from fastconv.kernels.drivers.bands import count_stage_bands, get_initialised_range, get_min_band_size, locate_band
from fastconv.kernels.drivers.blocking import BLOCK_BYTES
from fastconv.kernels.drivers.granularity import get_part, get_part_size, get_target_item_count
from fastconv.kernels.drivers.indirection import OFFSET_BYTES, append_lane_counts, append_offsets
from fastconv.kernels.drivers.launch import WorkspaceRequirements, make_launcher
from fastconv.kernels.drivers.matrices import run_gemm
from fastconv.kernels.drivers.packing import TensorView, convert_elements
from fastconv.microkernels.definition import FloatPointer
from fastconv.microkernels.gemm import INIT_VECTORS, INIT_ZERO, Epilogue, GemmShape, IndirectMatrix, make_dot_product
from fastconv.microkernels.reorder import StridedRows, copy, fill_range
from fastconv.planning.geometry import WindowAxis
from fastconv.runtime.integers import ceil_div, round_up
from fastconv.runtime.jit import always_inline, jit_inline, jit_internal
from fastconv.runtime.pointers import cast_pointer, get_itemsize, make_pointer, offset_pointer
from fastconv.simd.offsets import get_lane_count

type Range = tuple[int, int]  # the start and the size

FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS = range(3)
MACS_PER_WEIGHT_LOAD = 16  # the cost of loading one weight, in multiply-adds
MACS_PER_PATCH_ELEMENT = 32  # the same for im2col, which is scalar
MIN_CHUNK_TERMS = 64  # to amortise a GEMM's call and its last, partial vector
MIN_CHUNK_IMAGES = 32  # to amortise loading the weights
_DOT_PRODUCT_NR = 9
_dot_product = make_dot_product(1, _DOT_PRODUCT_NR)


class LocallyConnectedJob(NamedTuple):
    """The last three fields are addresses of contiguous arrays."""

    direction: int
    src: TensorView
    height: WindowAxis
    width: WindowAxis
    out_channels: int
    weights: int  # (F, H', W', C, kh, kw)
    output: int  # (N, F, H', W'): for FORWARD the output, initialised to the bias, and otherwise its gradient
    dst: int  # the gradient to compute


class LocallyConnectedPlan(NamedTuple):
    """The private workspace holds the patches of `block_images` and one pixel's filters, in rows of `row_stride`.

    An item has `chunk_pixels` output pixels, `chunk_images` images and `chunk_channels` input channels.
    """

    item_counts: tuple[int, int]
    workspace: WorkspaceRequirements
    chunk_pixels: int
    chunk_images: int
    chunk_channels: int
    block_images: int
    row_stride: int


@jit_inline
def _count_chunks(total: int, chunk_size: int) -> int:
    """An empty axis has one chunk, since a gradient that sums over it must be zeroed."""
    return max(1, ceil_div(total, chunk_size))


@jit_internal
def _make_plan(job: LocallyConnectedJob, like: FloatPointer, nan_safe: int, worker_count: int) -> LocallyConnectedPlan:
    images, channels, _, _ = job.src.shape
    height = job.height
    width = job.width
    itemsize = get_itemsize(like)
    tap_count = height.kernel_size * width.kernel_size
    pixel_count = height.output_size * width.output_size
    term_macs = (images + MACS_PER_WEIGHT_LOAD) * job.out_channels + images * MACS_PER_PATCH_ELEMENT
    target_count = get_target_item_count(pixel_count * channels * tap_count * term_macs)

    # Pixels are divided first, then channels, and last images, since each chunk of those loads the weights again.
    if job.direction == BACKWARD_DATA:
        band_rows = get_part_size(height.output_size, 2 * target_count, get_min_band_size(height), 1)
        chunk_pixels = band_rows * max(1, width.output_size)
        even_count = count_stage_bands(_count_chunks(pixel_count, chunk_pixels), 0)
        odd_count = count_stage_bands(_count_chunks(pixel_count, chunk_pixels), 1)
    else:
        chunk_pixels = get_part_size(pixel_count, target_count, 1, 1)
        even_count = _count_chunks(pixel_count, chunk_pixels)
        odd_count = 0
    max_chunk_count = 1 if job.direction == FORWARD else ceil_div(target_count, even_count)
    chunk_channels = get_part_size(channels, max_chunk_count, ceil_div(MIN_CHUNK_TERMS, tap_count), 1)
    chunk_count = _count_chunks(channels, chunk_channels)
    max_chunk_count = 1 if job.direction == BACKWARD_WEIGHTS else ceil_div(target_count, even_count * chunk_count)
    chunk_images = get_part_size(images, max_chunk_count, MIN_CHUNK_IMAGES, 1)
    if job.direction == BACKWARD_DATA and chunk_count * (odd_count or even_count) == 1:  # so that two cores can work
        chunk_images = min(chunk_images, get_part_size(images, 2, 1, 1))
    chunk_count *= _count_chunks(images, chunk_images)

    row_stride = round_up(chunk_channels * tap_count, get_lane_count(like))
    block_images = max(1, min(chunk_images, BLOCK_BYTES // itemsize // row_stride))
    row_count = block_images + job.out_channels
    private_bytes = row_count * row_stride * itemsize + 3 * (row_count + row_stride) * OFFSET_BYTES
    return LocallyConnectedPlan(
        (chunk_count * even_count, chunk_count * odd_count),
        WorkspaceRequirements(0, private_bytes),
        chunk_pixels,
        chunk_images,
        chunk_channels,
        block_images,
        row_stride,
    )


@jit_inline
def _locate_window(axis: WindowAxis, output_index: int) -> tuple[int, int, int]:
    """The input index at which a window starts, and the start and stop of its taps that are not padding."""
    start = output_index * axis.stride - axis.pad_before
    tap_start = max(0, ceil_div(-start, axis.dilation))
    tap_stop = min(axis.kernel_size, ceil_div(axis.input_size - start, axis.dilation))
    return start, tap_start, tap_stop


@jit_internal
def _transfer_patches(
    job: LocallyConnectedJob,
    plan: LocallyConnectedPlan,
    pixel: int,
    image_range: Range,
    channel_range: Range,
    patches: FloatPointer,
) -> None:
    """Gather one output pixel's patches from src (im2col), or for BACKWARD_DATA add them to dst (col2im)."""
    top, tap_y_start, tap_y_stop = _locate_window(job.height, pixel // job.width.output_size)
    left, tap_x_start, tap_x_stop = _locate_window(job.width, pixel % job.width.output_size)
    _, channels, height, width = job.src.shape
    image_stride, channel_stride, row_stride, column_stride = job.src.strides
    first_image, image_count = image_range
    first_channel, channel_count = channel_range
    dilation = job.width.dilation
    dst = make_pointer(job.dst, patches)
    for image in range(first_image, first_image + image_count):
        patch = offset_pointer(patches, (image - first_image) * plan.row_stride)
        for channel in range(first_channel, first_channel + channel_count):
            first_row = (channel - first_channel) * job.height.kernel_size
            for tap_y in range(tap_y_start, tap_y_stop):
                y = top + tap_y * job.height.dilation
                patch_row = offset_pointer(patch, (first_row + tap_y) * job.width.kernel_size)
                if job.direction == BACKWARD_DATA:
                    dst_row = offset_pointer(dst, ((image * channels + channel) * height + y) * width + left)
                    for tap_x in range(tap_x_start, tap_x_stop):
                        dst_row[tap_x * dilation] += patch_row[tap_x]
                else:
                    address = job.src.address + image * image_stride + channel * channel_stride + y * row_stride
                    address += (left + tap_x_start * dilation) * column_stride
                    taps = offset_pointer(patch_row, tap_x_start)
                    tap_count = tap_x_stop - tap_x_start
                    convert_elements(address, job.src.dtype_code, dilation * column_stride, tap_count, taps)


@jit_internal
def _zero_band(
    job: LocallyConnectedJob,
    plan: LocallyConnectedPlan,
    band: int,
    image_range: Range,
    channel_range: Range,
    dst: FloatPointer,
) -> None:
    """Initialise one band's part of the input gradient."""
    _, channels, height, width = job.src.shape
    first_image, image_count = image_range
    first_channel, channel_count = channel_range
    start, stop = get_initialised_range(job.height, plan.chunk_pixels // max(1, job.width.output_size), band)
    for image in range(first_image, first_image + image_count):
        for channel in range(first_channel, first_channel + channel_count):
            first_row = (image * channels + channel) * height + start
            fill_range(offset_pointer(dst, first_row * width), (stop - start) * width, 0.0)


@always_inline
def _run_item(
    job: LocallyConnectedJob,
    plan: LocallyConnectedPlan,
    stage: int,
    item: int,
    shared: FloatPointer,
    private: FloatPointer,
) -> bool:
    _, _, chunk_pixels, chunk_images, chunk_channels, block_images, row_stride = plan
    images, in_channels, _, _ = job.src.shape
    out_channels = job.out_channels
    tap_count = job.height.kernel_size * job.width.kernel_size
    filter_size = in_channels * tap_count
    pixel_count = job.height.output_size * job.width.output_size
    if job.direction == BACKWARD_DATA:
        chunk, pixel_chunk = locate_band(_count_chunks(pixel_count, chunk_pixels), stage, item)
    else:
        chunk, pixel_chunk = divmod(item, _count_chunks(pixel_count, chunk_pixels))
    image_chunk, channel_chunk = divmod(chunk, _count_chunks(in_channels, chunk_channels))
    pixel_start, item_pixels = get_part(pixel_count, chunk_pixels, pixel_chunk)
    image_start, item_images = get_part(images, chunk_images, image_chunk)
    first_channel, channel_count = get_part(in_channels, chunk_channels, channel_chunk)
    channel_range = first_channel, channel_count
    image_stop = image_start + item_images
    first_term = first_channel * tap_count
    term_count = channel_count * tap_count

    lanes = get_lane_count(private)
    vector_count = max(1, ceil_div(term_count, lanes))
    weights = make_pointer(job.weights, private)
    dst = make_pointer(job.dst, private)
    patches = private
    filters = offset_pointer(patches, block_images * row_stride)

    cursor = cast_pointer(offset_pointer(filters, out_channels * row_stride), np.int64)
    zero_offset, cursor = append_offsets(cursor, 1, 0)
    packed_rows, cursor = append_offsets(cursor, max(block_images, out_channels), row_stride)
    term_vectors, cursor = append_offsets(cursor, vector_count, lanes)
    output_images, cursor = append_offsets(cursor, block_images, out_channels * pixel_count)
    output_channels, cursor = append_offsets(cursor, out_channels, pixel_count)
    weight_rows, cursor = append_offsets(cursor, out_channels, pixel_count * filter_size)
    lane_counts, cursor = append_lane_counts(cursor, 1, vector_count, term_count, lanes)
    patch_matrix = IndirectMatrix(patches, zero_offset, packed_rows, term_vectors)

    if job.direction == BACKWARD_DATA:
        _zero_band(job, plan, pixel_chunk, (image_start, item_images), channel_range, dst)
    for pixel in range(pixel_start, pixel_start + item_pixels if out_channels else 0):
        weight_offset = pixel * filter_size + first_term
        if job.direction != BACKWARD_WEIGHTS:
            pixel_weights = StridedRows(offset_pointer(weights, weight_offset), pixel_count * filter_size, 0)
            filter_rows = StridedRows(filters, row_stride, 0)
            copy(pixel_weights, filter_rows, out_channels, term_count, vector_count * lanes, 0, 0, out_channels)
        # With no images, one empty block zeroes the weight gradient.
        for first_image in range(image_start, max(1, image_stop), block_images):
            image_count = min(block_images, image_stop - first_image)
            output = offset_pointer(make_pointer(job.output, private), first_image * out_channels * pixel_count + pixel)
            output_matrix = IndirectMatrix(output, zero_offset, output_images, output_channels)
            if job.direction == BACKWARD_DATA:
                filter_matrix = IndirectMatrix(filters, zero_offset, packed_rows, term_vectors)
                epilogue = Epilogue(INIT_ZERO, patch_matrix, lane_counts, 0)
                sizes = 1, image_count, vector_count, out_channels
                run_gemm(output_matrix, filter_matrix, patch_matrix, sizes, epilogue)
            else:
                fill_range(patches, image_count * row_stride, 0.0)
            _transfer_patches(job, plan, pixel, (first_image, image_count), channel_range, patches)
            if job.direction == FORWARD:
                transposed_filters = IndirectMatrix(filters, zero_offset, term_vectors, packed_rows)
                shape = GemmShape(image_count, out_channels, vector_count, vector_count)
                tile_count = image_count * ceil_div(out_channels, _DOT_PRODUCT_NR)
                _dot_product(patch_matrix, transposed_filters, output_matrix, shape, 1, 0, tile_count)
            elif job.direction == BACKWARD_WEIGHTS:
                transposed_output = IndirectMatrix(output, zero_offset, output_channels, output_images)
                sums = IndirectMatrix(offset_pointer(dst, weight_offset), zero_offset, weight_rows, term_vectors)
                epilogue = Epilogue(INIT_VECTORS if first_image else INIT_ZERO, sums, lane_counts, 0)
                run_gemm(transposed_output, patch_matrix, sums, (1, out_channels, vector_count, image_count), epilogue)
    return False


launch_locally_connected = make_launcher(LocallyConnectedJob, _make_plan, _run_item)
