"""The indirect GEMM, C[i, j] = sum over k of A[i, k] * B[k, j], whose operands are addressed by indirection buffers.

Convolution and its two gradients, dense layers and Winograd's batched GEMM differ only in those buffers. A register
tile is mr x nr elements of C. A partial tile repeats its last row or column, and so stores the same value twice. Each
sum is accumulated in the order of k.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastconv.microkernels.definition import (
    AccessRange,
    FloatPointer,
    IndexPointer,
    Microkernel,
    get_access_range,
    microkernel,
)
from fastconv.runtime.cpu import CACHE_LINE_BYTES, LANES, VECTOR_BYTES
from fastconv.runtime.integers import ceil_div
from fastconv.runtime.jit import jit_inline
from fastconv.runtime.pointers import allocate_on_stack, compiler_barrier, get_itemsize, offset_pointer, prefetch
from fastconv.simd.lanes import make_lane_indices
from fastconv.simd.memory import load, masked_load, masked_store, splat, store, store_lane_sums, zeros
from fastconv.simd.offsets import get_lane_count, load_offsets, make_strided_offsets
from fastconv.simd.tile import fma, maximum, where_less

INIT_ZERO, INIT_VECTORS, INIT_SCALARS = range(3)
MAX_PANEL_BYTES = 48 << 10


class IndirectMatrix(NamedTuple):
    """Element (i, j) of group g is at data[groups[g] + rows[i] + columns[j]]. It is a scalar or a vector."""

    data: FloatPointer
    groups: IndexPointer
    rows: IndexPointer
    columns: IndexPointer


class GemmShape(NamedTuple):
    """A is m x k, B is k x n and C is m x n, in elements of IndirectMatrix. `kc` is the cache block size along k."""

    m: int
    n: int
    k: int
    kc: int


class Epilogue(NamedTuple):
    """The operations that are fused with a GEMM.

    By `init_mode`, the accumulators start at zero, or at the vectors or scalars of `initial` (a bias, or C itself).
    Column j of C stores lane_counts[j] lanes, after a ReLU if `relu`.
    """

    init_mode: int
    initial: IndirectMatrix
    lane_counts: IndexPointer
    relu: int


def count_tiles(shape: GemmShape, mr: int, nr: int) -> int:
    """The number of work items in one group."""
    return ceil_div(shape.m, mr) * ceil_div(shape.n, nr)


def _get_matrix_ranges(
    matrix: IndirectMatrix,
    group_count: int,
    row_count: int,
    column_count: int,
    lane_counts: int | NDArray[np.integer],
    is_write: bool = False,
) -> list[AccessRange]:
    groups = matrix.groups[:group_count]
    rows = matrix.rows[:row_count]
    columns = matrix.columns[:column_count]
    first_and_last_lanes = np.concatenate((columns, columns + (lane_counts - 1)))
    return [
        get_access_range(matrix.groups, group_count),
        get_access_range(matrix.rows, row_count),
        get_access_range(matrix.columns, column_count),
        get_access_range(matrix.data, 1, groups, rows, first_and_last_lanes).mark_written(is_write),
    ]


def _get_operand_ranges(
    a: IndirectMatrix, b: IndirectMatrix, shape: GemmShape, group_count: int, a_lane_count: int
) -> list[AccessRange]:
    m, n, k, _ = shape
    return _get_matrix_ranges(a, group_count, m, k, a_lane_count) + _get_matrix_ranges(b, group_count, k, n, LANES)


@jit_inline
def _locate_tile(item: int, m_tiles: int, n_tiles: int, mr: int, nr: int) -> tuple[int, int, int]:
    """The group, the first column and the first row of the tile `item`."""
    return item // (m_tiles * n_tiles), item // m_tiles % n_tiles * nr, item % m_tiles * mr


@jit_inline
def _locate_next_tile(g: int, j: int, i: int, shape: GemmShape, mr: int, nr: int) -> tuple[int, int, int]:
    """The row advances fastest, so that a panel of B stays in the cache."""
    if i + mr < shape.m:
        return g, j, i + mr
    return (g, j + nr, 0) if j + nr < shape.n else (g + 1, 0, 0)


@functools.cache
def make_gemm(mr: int, nr: int, depthwise: bool = False) -> Microkernel:
    """The GEMM microkernel. B and C hold vectors. A holds scalars, or vectors if `depthwise`. A work item is a tile.

    The first tile of a column packs its panel of B while it computes, and the other tiles read the packed panel: rows
    with a power-of-two stride would cause cache conflict misses. The first tile also prefetches the next panel.
    """
    can_pack = mr > 1 and nr > 1
    panel_row_bytes = nr * VECTOR_BYTES

    def get_ranges(
        a: IndirectMatrix, b: IndirectMatrix, c: IndirectMatrix, shape: GemmShape, epilogue: Epilogue, item_count: int
    ) -> list[AccessRange]:
        group_count = ceil_div(item_count, count_tiles(shape, mr, nr))
        lane_counts = epilogue.lane_counts[: shape.n]
        initial_lane_counts = 1 if epilogue.init_mode == INIT_SCALARS else lane_counts
        return [
            get_access_range(epilogue.lane_counts, shape.n),
            *_get_operand_ranges(a, b, shape, group_count, LANES if depthwise else 1),
            *_get_matrix_ranges(c, group_count, shape.m, shape.n, lane_counts, is_write=True),
            *_get_matrix_ranges(epilogue.initial, group_count, shape.m, shape.n, initial_lane_counts),
        ]

    @microkernel(get_ranges, mr, nr, depthwise)
    def indirect_gemm(
        a: IndirectMatrix,
        b: IndirectMatrix,
        c: IndirectMatrix,
        shape: GemmShape,
        epilogue: Epilogue,
        start: int,
        stop: int,
    ) -> None:
        m, n, k_size, kc = shape
        m_tiles = (m + mr - 1) // mr
        n_tiles = (n + nr - 1) // nr
        k_start = 0
        init_mode = epilogue.init_mode
        initial = epilogue.initial
        last_group = (stop - 1) // (m_tiles * n_tiles)
        panel = allocate_on_stack(b.data, MAX_PANEL_BYTES)
        lanes = get_lane_count(b.data)
        should_pack = can_pack and m_tiles > 1
        panel_offsets = (0,), make_strided_offsets(0, nr, lanes, nr)
        kc = min(kc, MAX_PANEL_BYTES // panel_row_bytes)
        while True:
            k_stop = min(k_start + kc, k_size)
            g, j, i = _locate_tile(start, m_tiles, n_tiles, mr, nr)
            for item in range(start, stop):
                offsets = load_offsets(initial.rows, i, m, mr), load_offsets(initial.columns, j, n, nr)
                if init_mode == INIT_VECTORS:
                    lane_counts = load_offsets(epilogue.lane_counts, j, n, nr)
                    accumulators = masked_load(offset_pointer(initial.data, initial.groups[g]), offsets, lane_counts)
                elif init_mode == INIT_SCALARS:
                    accumulators = splat(offset_pointer(initial.data, initial.groups[g]), offsets)
                else:
                    accumulators = zeros(c.data, offsets)

                a_data = offset_pointer(a.data, a.groups[g])
                a_rows = load_offsets(a.rows, i, m, mr)
                b_data = offset_pointer(b.data, b.groups[g])
                b_columns = load_offsets(b.columns, j, n, nr)
                panel_row = panel
                k = k_start  # a range would keep a second counter
                if should_pack and i > 0 and item > start:  # the panel is packed
                    while k < k_stop:
                        a_tile = splat(a_data, (a_rows, (a.columns[k],)))
                        accumulators = fma(a_tile, load(panel_row, panel_offsets), accumulators)
                        compiler_barrier()
                        k += 1
                        panel_row = offset_pointer(panel_row, nr * lanes)
                elif should_pack:
                    next_g, next_j, _ = _locate_next_tile(g, j, m, shape, mr, nr)
                    next_panel = offset_pointer(b.data, b.groups[min(next_g, last_group)] + b.columns[next_j])
                    while k < k_stop:
                        for byte_offset in range(0, panel_row_bytes, CACHE_LINE_BYTES):
                            prefetch(next_panel, b.rows[k] + byte_offset // get_itemsize(next_panel))
                        b_tile = load(b_data, ((b.rows[k],), b_columns))
                        store(panel_row, panel_offsets, b_tile)
                        accumulators = fma(splat(a_data, (a_rows, (a.columns[k],))), b_tile, accumulators)
                        compiler_barrier()
                        k += 1
                        panel_row = offset_pointer(panel_row, nr * lanes)
                else:
                    while k < k_stop:
                        a_offsets = a_rows, (a.columns[k],)
                        a_tile = load(a_data, a_offsets) if depthwise else splat(a_data, a_offsets)
                        accumulators = fma(a_tile, load(b_data, ((b.rows[k],), b_columns)), accumulators)
                        compiler_barrier()
                        k += 1

                if epilogue.relu and k_stop == k_size:
                    accumulators = maximum(accumulators, 0.0)
                c_offsets = load_offsets(c.rows, i, m, mr), load_offsets(c.columns, j, n, nr)
                c_data = offset_pointer(c.data, c.groups[g])
                masked_store(c_data, c_offsets, accumulators, load_offsets(epilogue.lane_counts, j, n, nr))
                g, j, i = _locate_next_tile(g, j, i, shape, mr, nr)
            if k_stop == k_size:
                return
            initial = c  # the next cache block continues from the partial sums
            init_mode = INIT_VECTORS
            k_start = k_stop

    return indirect_gemm


@functools.cache
def make_dot_product(mr: int, nr: int) -> Microkernel:
    """The dot-product microkernel, a GEMM that also sums across lanes. A work item is a tile.

    A and B hold vectors, and C holds scalars, to which it adds if `accumulate`.
    """

    def get_ranges(
        a: IndirectMatrix, b: IndirectMatrix, c: IndirectMatrix, shape: GemmShape, accumulate: int, item_count: int
    ) -> list[AccessRange]:
        group_count = ceil_div(item_count, count_tiles(shape, mr, nr))
        c_ranges = _get_matrix_ranges(c, group_count, shape.m, shape.n, 1, is_write=True)
        return _get_operand_ranges(a, b, shape, group_count, LANES) + c_ranges

    @microkernel(get_ranges, mr, nr)
    def dot_product(
        a: IndirectMatrix,
        b: IndirectMatrix,
        c: IndirectMatrix,
        shape: GemmShape,
        accumulate: int,
        start: int,
        stop: int,
    ) -> None:
        m, n, k_size, kc = shape
        m_tiles = (m + mr - 1) // mr
        n_tiles = (n + nr - 1) // nr
        k_start = 0
        while k_start == 0 or k_start < k_size:
            k_stop = min(k_start + kc, k_size)
            g, j, i = _locate_tile(start, m_tiles, n_tiles, mr, nr)
            for _ in range(start, stop):
                a_data = offset_pointer(a.data, a.groups[g])
                a_rows = load_offsets(a.rows, i, m, mr)
                b_data = offset_pointer(b.data, b.groups[g])
                b_columns = load_offsets(b.columns, j, n, nr)
                accumulators = zeros(c.data, (a_rows, b_columns))
                k = k_start
                while k < k_stop:
                    a_tile = load(a_data, (a_rows, (a.columns[k],)))
                    accumulators = fma(a_tile, load(b_data, ((b.rows[k],), b_columns)), accumulators)
                    compiler_barrier()
                    k += 1
                c_data = offset_pointer(c.data, c.groups[g])
                c_offsets = load_offsets(c.rows, i, m, mr), load_offsets(c.columns, j, n, nr)
                if accumulate or k_start > 0:
                    c_in_lane_0 = where_less(make_lane_indices(c_data), 1.0, splat(c_data, c_offsets), 0.0)
                    accumulators = accumulators + c_in_lane_0
                store_lane_sums(c_data, c_offsets, accumulators)
                g, j, i = _locate_next_tile(g, j, i, shape, mr, nr)
            k_start += kc

    return dot_product


def _get_outer_product_ranges(
    a: IndirectMatrix, b: FloatPointer, c: FloatPointer, width: int, accumulate: int, item_count: int
) -> list[AccessRange]:
    a_ranges = _get_matrix_ranges(a, 1, item_count, 1, 1)
    return [*a_ranges, get_access_range(b, width), get_access_range(c, item_count * width).mark_written()]


@microkernel(_get_outer_product_ranges)
def outer_product(
    a: IndirectMatrix, b: FloatPointer, c: FloatPointer, width: int, accumulate: int, start: int, stop: int
) -> None:
    """A GEMM with k = 1, without the overhead of tiles. B and C have rows of `width`. A work item is a row of C."""
    for i in range(start, stop):
        factor = splat(a.data, a.groups[0] + a.rows[i] + a.columns[0])
        c_row = offset_pointer(c, i * width)
        for j in range(0, width, get_lane_count(b)):
            store(c_row, j, fma(factor, load(b, j), load(c_row, j)) if accumulate else factor * load(b, j))
