"""The descriptor of a convolution, and the choice of its implementation."""

from typing import NamedTuple

from numba.extending import register_jitable

import fastconv.planning.jittable  # noqa: F401
from fastconv.kernels.drivers.blocking import BlockDims
from fastconv.kernels.drivers.matrices import MAIN_TILE, MAX_ROW_TILE_M, get_panel_vectors
from fastconv.microkernels.definition import FloatPointer
from fastconv.microkernels.winograd import POINT_COUNT
from fastconv.planning.gemm import estimate_gemm_cycles
from fastconv.planning.geometry import WindowAxis
from fastconv.planning.winograd import (
    count_weight_vectors,
    estimate_tile_cycles,
    get_output_tile_side,
    is_winograd_faster,
)
from fastconv.runtime.integers import ceil_div, round_up
from fastconv.runtime.jit import jit_internal
from fastconv.runtime.pointers import get_itemsize
from fastconv.simd.offsets import get_lane_count

AUTO, DIRECT, WINOGRAD = range(3)  # the values of the `algorithm` argument
DIRECT_NCHW, DIRECT_NHWC, WINOGRAD_NHWC = range(3)  # implementations. Lanes hold pixels in NCHW, channels in NHWC
WINOGRAD_KERNEL_SIZES = 3, 5  # the drivers compile the transforms for each
MIN_WINOGRAD_CHANNELS = 16  # for AUTO
MACS_PER_OUTPUT_STORE = 16  # the cost of moving one output element, in multiply-adds

# The cycles for each vector that the NHWC implementations reorder, since the arguments are NCHW on every call.
DIRECT_REORDER_CYCLES = 5
DIRECT_PREPACK_CYCLES = 8
WINOGRAD_REORDER_CYCLES = 7
WINOGRAD_PREPACK_CYCLES = 10


class ConvDescriptor(NamedTuple):
    """Channels are counted per group. `connections` is the address of the connection table's booleans, or 0."""

    height: WindowAxis
    width: WindowAxis
    groups: int
    in_channels: int
    out_channels: int
    connections: int
    algorithm: int


@register_jitable
def count_macs(conv: ConvDescriptor, batch_size: int) -> int:
    """The multiply-adds of one pass, with an allowance for moving the data."""
    height, width, groups, in_channels, out_channels, _, _ = conv
    output_count = batch_size * groups * out_channels * height.output_size * width.output_size
    return output_count * (in_channels * height.kernel_size * width.kernel_size + MACS_PER_OUTPUT_STORE)


@register_jitable
def is_winograd_supported(height: WindowAxis, width: WindowAxis) -> bool:
    is_dense = height.stride == width.stride == height.dilation == width.dilation == 1
    return is_dense and height.kernel_size == width.kernel_size and height.kernel_size in WINOGRAD_KERNEL_SIZES


@jit_internal
def select_implementation(
    conv: ConvDescriptor,
    src_channels: int,
    dst_channels: int,
    dst_shape: BlockDims,
    term_count: float,
    like: FloatPointer,
    nan_safe: int,
) -> int:
    """The implementation with the fewest estimated cycles for one group. Each output sums `term_count` terms."""
    _, images, rows, columns = dst_shape
    lanes = get_lane_count(like)
    dst_vectors = ceil_div(dst_channels, lanes)

    # A tile of one row cannot keep both FMA units busy.
    gemm_rows = dst_channels * 2.5 if dst_channels <= MAX_ROW_TILE_M else round_up(dst_channels, MAIN_TILE[0])
    nchw_cycles = estimate_gemm_cycles(images * rows * ceil_div(columns, lanes) * gemm_rows, term_count)

    pixel_cycles = estimate_gemm_cycles(1.0, term_count) + DIRECT_REORDER_CYCLES
    prepack_cycles = DIRECT_PREPACK_CYCLES * src_channels * conv.height.kernel_size * conv.width.kernel_size
    padded_vectors = round_up(dst_vectors, get_panel_vectors(dst_vectors))
    nhwc_cycles = padded_vectors * (images * rows * columns * pixel_cycles + prepack_cycles)

    if conv.algorithm != DIRECT and not nan_safe and is_winograd_supported(conv.height, conv.width):
        tile_side = get_output_tile_side(conv.height.kernel_size)
        tile_count = images * ceil_div(rows, tile_side) * ceil_div(columns, tile_side)
        reordered_vectors = tile_side * tile_side * (ceil_div(src_channels, lanes) + dst_vectors)
        tile_cycles = estimate_tile_cycles(POINT_COUNT, 1, src_channels, dst_channels, lanes)
        weight_vectors = count_weight_vectors(POINT_COUNT, 1, src_channels, dst_channels, lanes)
        winograd_cycles = tile_count * (tile_cycles + WINOGRAD_REORDER_CYCLES * reordered_vectors)
        winograd_cycles += WINOGRAD_PREPACK_CYCLES * weight_vectors
        is_candidate = get_itemsize(like) == 4 and min(src_channels, dst_channels) >= MIN_WINOGRAD_CHANNELS
        if is_candidate and is_winograd_faster(winograd_cycles, min(nchw_cycles, nhwc_cycles)):
            return WINOGRAD_NHWC
        if conv.algorithm == WINOGRAD and src_channels:
            return WINOGRAD_NHWC
    return DIRECT_NCHW if nchw_cycles <= nhwc_cycles else DIRECT_NHWC
