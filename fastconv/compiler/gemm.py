"""Calls of the indirect GEMM microkernels. The lengths of the operands' indirection buffers give m, n and k."""

import functools

import numpy as np

from fastconv.compiler.program import CALL_CYCLES, Offsets, Program
from fastconv.microkernels import gemm
from fastconv.microkernels.gemm import Epilogue, GemmShape, IndirectMatrix
from fastconv.planning import gemm as policy
from fastconv.planning.gemm import DEPTHWISE_TILES, DOT_PRODUCT_TILES, GEMM_TILES, TileShape
from fastconv.runtime.cpu import LANES

MIN_ROWS_TO_SPLIT = 24  # with fewer, the time goes to fetching B, which is quicker in one pass

select_tile = functools.lru_cache(4096)(policy.select_tile)


def estimate_cycles(m: int, n: int, k: int, is_dot_product: bool = False) -> float:
    return select_tile(m, n, k, DOT_PRODUCT_TILES if is_dot_product else GEMM_TILES, is_dot_product)[0]


@functools.lru_cache(4096)
def _split_columns(m: int, n: int, k: int, tiles: tuple[TileShape, ...]) -> list[slice]:
    """All the columns, or two ranges of them if two tile shapes waste less than one."""
    best_ranges = [slice(0, n)]
    min_cycles = 0.97 * select_tile(m, n, k, tiles)[0]
    for boundary in range(max(1, n - 9), n if m >= MIN_ROWS_TO_SPLIT else 0):
        cycles = CALL_CYCLES + sum(select_tile(m, count, k, tiles)[0] for count in (boundary, n - boundary))
        if cycles < min_cycles:
            best_ranges = [slice(0, boundary), slice(boundary, n)]
            min_cycles = cycles
    return best_ranges


def transpose_matrix(matrix: IndirectMatrix) -> IndirectMatrix:
    return matrix._replace(rows=matrix.columns, columns=matrix.rows)


def emit_gemm(
    program: Program,
    a: IndirectMatrix,
    b: IndirectMatrix,
    c: IndirectMatrix,
    *,
    initial: IndirectMatrix | None = None,
    is_initial_scalar: bool = False,
    lane_counts: Offsets | None = None,
    relu: bool = False,
    is_depthwise: bool = False,
    flops: float = 0,
) -> None:
    """C = initial + A @ B for each group. B and C hold vectors; A holds scalars, or vectors if `is_depthwise`."""
    group_count = len(c.groups)
    m, n, k = len(c.rows), len(c.columns), len(a.columns)
    init_kind = gemm.INIT_ZERO if initial is None else gemm.INIT_SCALARS if is_initial_scalar else gemm.INIT_VECTORS
    lane_counts = np.full(n, LANES) if lane_counts is None else lane_counts
    tiles = DEPTHWISE_TILES if is_depthwise else GEMM_TILES
    has_adjacent_rows = m > 1 and a.rows[1] - a.rows[0] == 1
    with program.independent_calls():
        for columns in _split_columns(m, n, k, tiles):
            column_count = columns.stop - columns.start
            cycles, (mr, nr) = select_tile(m, column_count, k, tiles)
            shape = GemmShape(m, column_count, k, policy.select_kc(k, nr, has_adjacent_rows))
            b_part, c_part, initial_part = (x._replace(columns=x.columns[columns]) for x in (b, c, initial or c))
            program.emit(
                gemm.make_gemm(mr, nr, is_depthwise),
                *(a, b_part, c_part, shape, Epilogue(init_kind, initial_part, lane_counts[columns], relu)),
                item_count=group_count * gemm.count_tiles(shape, mr, nr),
                cycles=group_count * cycles,
                flops=flops * column_count / n,
            )


def emit_dot_product(
    program: Program, a: IndirectMatrix, b: IndirectMatrix, c: IndirectMatrix, add: bool, flops: float = 0
) -> None:
    """C = A @ B, or C += A @ B, summed over the lanes too. A and B hold vectors, and C scalars."""
    group_count = len(c.groups)
    m, n, k = len(c.rows), len(c.columns), len(a.columns)
    cycles, (mr, nr) = select_tile(m, n, k, DOT_PRODUCT_TILES, True)
    shape = GemmShape(m, n, k, policy.select_dot_product_kc(m, k))
    program.emit(
        gemm.make_dot_product(mr, nr),
        *(a, b, c, shape, add),
        item_count=group_count * gemm.count_tiles(shape, mr, nr),
        cycles=group_count * cycles,
        flops=flops,
    )
