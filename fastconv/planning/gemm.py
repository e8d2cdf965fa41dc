"""The register tile (mr, nr) and the cache block kc of a GEMM, by estimated cycles.

C has m rows of n vectors, and each sum has k terms.
"""

from fastconv.runtime.cpu import CACHE_LINE_BYTES, L1_BYTES, L2_BYTES, REGISTER_COUNT, VECTOR_BYTES
from fastconv.runtime.integers import ceil_div, get_even_part_size

type TileShape = tuple[int, int]  # (mr, nr)

# Few, because each is compiled when first used. The earlier one wins a near tie.
GEMM_TILES: tuple[TileShape, ...]
DOT_PRODUCT_TILES: tuple[TileShape, ...]
if REGISTER_COUNT >= 32:
    GEMM_TILES = (6, 4), (8, 3), (12, 2), (4, 5), (8, 1), (1, 8)
    DOT_PRODUCT_TILES = (4, 5), (3, 5), (6, 3), (1, 8)
else:
    GEMM_TILES = (6, 2), (4, 3), (3, 3), (8, 1), (1, 8)
    DOT_PRODUCT_TILES = (3, 3), (2, 5), (1, 8)
DEPTHWISE_TILES = (1, 8), (1, 9)
FMA_LATENCY = 4
PANEL_BYTES = L1_BYTES * 3 // 4  # of B, which stays in L1 while A streams past


def select_tile(
    m: int, n: int, k: int, tiles: tuple[TileShape, ...], reduces_lanes: bool = False
) -> tuple[float, TileShape]:
    """The cycles of one GEMM on the fastest of `tiles`, and that tile. A core does two FMAs and two loads a cycle."""
    best_cycles = -1.0
    best_tile = tiles[0]
    for rank, (mr, nr) in enumerate(tiles):
        cycles_per_term = max(mr * nr / 2, (mr + nr + 2) * 0.55, FMA_LATENCY)
        epilogue_cycles = 25 + mr * nr * (5 if reduces_lanes else 1)
        cycles = ceil_div(m, mr) * ceil_div(n, nr) * (k * cycles_per_term + epilogue_cycles) * (1 + 0.005 * rank)
        if rank == 0 or cycles < best_cycles:
            best_cycles = cycles
            best_tile = mr, nr
    return best_cycles, best_tile


def select_kc(k: int, nr: int, has_adjacent_rows: bool = False) -> int:
    """The terms in each pass over C, so that the panel of B stays in L1.

    If the rows of A are adjacent in memory, each term takes a cache line of A, which the next tiles read too.
    """
    max_kc = PANEL_BYTES // (nr * VECTOR_BYTES)
    if has_adjacent_rows:
        max_kc = min(max_kc, L1_BYTES // 4 // CACHE_LINE_BYTES)
    return get_even_part_size(k, max_kc)


def select_dot_product_kc(m: int, k: int) -> int:
    """The same for the dot-product microkernel, whose A must stay in L2."""
    return get_even_part_size(k, max(256, L2_BYTES // 2 // (m * VECTOR_BYTES)))


def estimate_gemm_cycles(vector_count: float, k: float) -> float:
    """For `vector_count` vectors of C on an ideal tile. It compares convolution algorithms."""
    return vector_count * (k / 2 + 2)
