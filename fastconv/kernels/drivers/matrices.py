"""Operations on complete matrices: each runs all the work items of a microkernel on the calling thread."""

import fastconv.planning.jittable  # noqa: F401
from fastconv.microkernels.definition import FloatPointer
from fastconv.microkernels.gemm import Epilogue, GemmShape, IndirectMatrix, make_gemm
from fastconv.microkernels.reorder import StridedRows, transpose
from fastconv.planning.gemm import GEMM_TILES, select_kc, select_tile
from fastconv.runtime.integers import ceil_div
from fastconv.runtime.jit import jit_inline, jit_internal
from fastconv.runtime.pointers import offset_pointer
from fastconv.simd.lanes import reduce_sum
from fastconv.simd.memory import masked_load, zeros
from fastconv.simd.offsets import get_lane_count

# A subset of GEMM_TILES, because the first convolution compiles them all. On 16 registers the first two are equal.
_TILES_BY_NR = {nr: (mr, nr) for mr, nr in GEMM_TILES}
MAIN_TILE = GEMM_TILES[0]
_TALL_TILE = _TILES_BY_NR[2]
_COLUMN_TILE = _TILES_BY_NR[1]
_ROW_TILE = _TILES_BY_NR[8]
_TILES = MAIN_TILE, _TALL_TILE, _COLUMN_TILE, _ROW_TILE
_main_gemm, _tall_gemm, _column_gemm, _row_gemm = (make_gemm(*tile) for tile in _TILES)

# The row tile loads B again for each row of C. In NCHW those loads are unaligned, which select_tile does not model.
MAX_ROW_TILE_M = 2
_MULTI_ROW_TILES = MAIN_TILE, _TALL_TILE, _COLUMN_TILE, MAIN_TILE  # the same Numba type as _TILES

# nr by n, for a long k and an m that every mr divides. The last entry, MAIN_TILE's, serves every larger n too.
_MAX_TABULATED_N = 12
_PANEL_VECTORS = tuple(select_tile(24, n, 256, _TILES)[1][1] for n in range(_MAX_TABULATED_N + 1))


@jit_inline
def get_panel_vectors(n: int) -> int:
    """The width, in vectors, of the panels in which to prepack a B of `n` vectors a row."""
    return _PANEL_VECTORS[min(n, _MAX_TABULATED_N)]


@jit_inline
def slice_matrix(matrix: IndirectMatrix, first_group: int, first_row: int) -> IndirectMatrix:
    """matrix[first_group:, first_row:]."""
    data, groups, rows, columns = matrix
    return IndirectMatrix(data, offset_pointer(groups, first_group), offset_pointer(rows, first_row), columns)


@jit_internal
def run_gemm(
    a: IndirectMatrix, b: IndirectMatrix, c: IndirectMatrix, sizes: tuple[int, int, int, int], epilogue: Epilogue
) -> None:
    """A batch of indirect GEMMs, with `sizes` of (group_count, m, n, k). The tile does not affect the result."""
    group_count, m, n, k = sizes
    _, tile = select_tile(m, n, k, _TILES if m <= MAX_ROW_TILE_M else _MULTI_ROW_TILES, False)
    mr, nr = tile
    shape = GemmShape(m, n, k, select_kc(k, nr, False))
    tile_count = group_count * ceil_div(m, mr) * ceil_div(n, nr)
    if not tile_count:
        return
    if tile == _ROW_TILE:
        _row_gemm(a, b, c, shape, epilogue, 0, tile_count)
    elif tile == _COLUMN_TILE:
        _column_gemm(a, b, c, shape, epilogue, 0, tile_count)
    elif tile == MAIN_TILE:
        _main_gemm(a, b, c, shape, epilogue, 0, tile_count)
    else:
        _tall_gemm(a, b, c, shape, epilogue, 0, tile_count)


@jit_internal
def run_transpose(
    src: StridedRows, dst: StridedRows, group_count: int, rows: int, columns: int, padded_rows: int
) -> None:
    """Transpose each group from (rows, columns) to (columns, padded_rows), padding with zeros."""
    lanes = get_lane_count(src.data)
    tile_count = group_count * ceil_div(columns, lanes) * ceil_div(padded_rows, lanes)
    if tile_count:
        transpose(src, dst, rows, columns, padded_rows, 0, tile_count)


@jit_internal
def is_all_finite(values: FloatPointer, size: int) -> bool:
    total = zeros(values, 0)
    for i in range(0, size, get_lane_count(values)):
        total = total + masked_load(values, i, size - i) * 0.0  # NaN if an element is infinite or NaN
    return reduce_sum(total) == 0
