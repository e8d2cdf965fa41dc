"""The steps of Winograd's algorithm that all three convolution passes share."""

from typing import NamedTuple

import fastconv.planning.jittable  # noqa: F401
from fastconv.kernels.drivers.blocking import BlockDims
from fastconv.kernels.drivers.indirection import append_offsets
from fastconv.kernels.drivers.matrices import run_transpose
from fastconv.kernels.drivers.packing import PackedLayout
from fastconv.microkernels.definition import FloatPointer, IndexPointer
from fastconv.microkernels.gemm import IndirectMatrix
from fastconv.microkernels.reorder import StridedRows
from fastconv.microkernels.winograd import POINT_COUNT, SpatialTiles, WinogradTiles, make_forward_transform
from fastconv.planning.winograd import get_domain_strides, get_output_tile_side
from fastconv.runtime.integers import ceil_div, round_up
from fastconv.runtime.jit import always_inline, jit_inline
from fastconv.runtime.pointers import offset_pointer
from fastconv.simd.offsets import get_lane_count

_transform_input_tiles = make_forward_transform("input", 3)


class TileGrid(NamedTuple):
    """A block's output tiles: `rows` x `columns` in each image, of `side` x `side` pixels each."""

    images: int
    rows: int
    columns: int
    side: int
    tile_count: int


@jit_inline
def make_tile_grid(block_shape: BlockDims, kernel_size: int) -> TileGrid:
    side = get_output_tile_side(kernel_size)
    rows = ceil_div(block_shape.rows, side)
    columns = ceil_div(block_shape.columns, side)
    return TileGrid(block_shape.images, rows, columns, side, block_shape.images * rows * columns)


@jit_inline
def make_spatial_tiles(nhwc: FloatPointer, height: int, width: int, channels: int, grid: TileGrid) -> SpatialTiles:
    return SpatialTiles(nhwc, height, width, channels, 0, 0, grid.rows, grid.columns, grid.side, 0, grid.tile_count, 1)


@jit_inline
def get_domain_size(tile_count: int, channels: int, lanes: int) -> int:
    """The elements of an operand in the Winograd domain."""
    point_stride, _ = get_domain_strides(tile_count, channels, lanes)
    return POINT_COUNT * point_stride


@jit_inline
def allocate_domain(workspace: FloatPointer, tile_count: int, channels: int) -> tuple[WinogradTiles, FloatPointer]:
    """An operand in the Winograd domain at the start of `workspace`, and the workspace after it."""
    point_stride, tile_stride = get_domain_strides(tile_count, channels, get_lane_count(workspace))
    return WinogradTiles(workspace, point_stride, tile_stride), offset_pointer(workspace, POINT_COUNT * point_stride)


@jit_inline
def append_domain_matrix(
    cursor: IndexPointer, domain: WinogradTiles, tile_count: int, column_offsets: IndexPointer
) -> tuple[IndirectMatrix, IndexPointer]:
    """`domain` as one matrix of (tile, column) for each point, and the cursor after its offsets."""
    data, point_stride, tile_stride = domain
    point_offsets, cursor = append_offsets(cursor, POINT_COUNT, point_stride)
    tile_offsets, cursor = append_offsets(cursor, tile_count, tile_stride)
    return IndirectMatrix(data, point_offsets, tile_offsets, column_offsets), cursor


@always_inline
def transform_input(
    src: FloatPointer, layout: PackedLayout, channels: int, grid: TileGrid, nhwc: FloatPointer, domain: WinogradTiles
) -> None:
    """Reorder the packed block `src` into the buffer `nhwc`, and transform its tiles into `domain`."""
    padded_channels = round_up(channels, get_lane_count(src))
    src_rows = StridedRows(src, layout.channel_stride, 0)
    nhwc_rows = StridedRows(nhwc, padded_channels, 0)
    run_transpose(src_rows, nhwc_rows, 1, channels, grid.images * layout.image_stride, padded_channels)
    tiles = make_spatial_tiles(nhwc, layout.row_count, layout.row_stride, padded_channels, grid)
    _transform_input_tiles(tiles, domain, 0, grid.tile_count)
