"""When Winograd's algorithm is faster than direct convolution, and how its operands lie in memory."""

from fastconv.microkernels.winograd import POINT_COUNT, TILE_SIDE
from fastconv.planning.gemm import estimate_gemm_cycles
from fastconv.runtime.cpu import REGISTER_COUNT
from fastconv.runtime.integers import ceil_div

MIN_TILES_PER_CHUNK = 48  # fewer would not amortise reading the transformed weights
TRANSFORM_CYCLES = 110 if REGISTER_COUNT >= 32 else 180  # for one vector of one 2-D tile


def get_output_tile_side(kernel_size: int) -> int:
    """m of F(m, kernel_size)."""
    return TILE_SIDE + 1 - kernel_size


def get_transform_cycles(point_count: int) -> int:
    """For one vector of one tile, which is 2-D (POINT_COUNT points) or 1-D (TILE_SIDE points)."""
    return TRANSFORM_CYCLES * point_count // POINT_COUNT


def estimate_tile_cycles(
    point_count: int, sub_kernel_count: int, in_channels: int, out_channels: int, lanes: int
) -> float:
    """One tile of the forward pass: the GEMMs, and the transforms of its inputs and outputs."""
    out_vectors = ceil_div(out_channels, lanes)
    transformed_vectors = sub_kernel_count * ceil_div(in_channels, lanes) + out_vectors
    gemm_cycles = estimate_gemm_cycles(point_count * out_vectors, sub_kernel_count * in_channels)
    return gemm_cycles + get_transform_cycles(point_count) * transformed_vectors


def count_weight_vectors(
    point_count: int, sub_kernel_count: int, in_channels: int, out_channels: int, lanes: int
) -> int:
    """The size of the transformed weights."""
    return point_count * sub_kernel_count * in_channels * ceil_div(out_channels, lanes)


def is_winograd_faster(winograd_cycles: float, direct_cycles: float) -> bool:
    """It must win by a margin, since its rounding error is larger."""
    return winograd_cycles < 0.9 * direct_cycles


def get_domain_strides(tile_count: int, channels: int, lanes: int) -> tuple[int, int]:
    """(point_stride, tile_stride) in elements. Both are odd numbers of vectors, to spread over the cache's sets."""
    tile_vectors = ceil_div(channels, lanes) | 1
    return (tile_count * tile_vectors | 1) * lanes, tile_vectors * lanes
