"""Cache blocking: the partition of a driver's output into blocks whose operands fit in the cache."""

from typing import NamedTuple

from fastconv.kernels.drivers.bands import get_overlap
from fastconv.kernels.drivers.granularity import MIN_TARGET_ITEM_COUNT
from fastconv.planning.geometry import WindowAxis
from fastconv.runtime.cpu import L2_BYTES
from fastconv.runtime.integers import ceil_div, get_even_part_size, round_up
from fastconv.runtime.jit import jit_inline, jit_internal

BLOCK_BYTES = L2_BYTES // 3
ROWS_PER_HALO_ROW = 8  # to amortise packing the rows that adjacent blocks share


class BlockDims(NamedTuple):
    """A shape or an index on the four axes that are blocked."""

    groups: int
    images: int
    rows: int
    columns: int


class CacheBlock(NamedTuple):
    start: BlockDims
    shape: BlockDims


@jit_inline
def _get_block_size(total: int, max_size: int, multiple: int) -> int:
    """The size of equal parts of at most `max_size`, rounded up to `multiple`."""
    return max(1, min(total, round_up(get_even_part_size(total, max(1, max_size)), multiple)))


@jit_inline
def get_target_pixels(shape: BlockDims, target_count: int, height: WindowAxis) -> int:
    """The pixels in each of `target_count` blocks, or more where the halo would be too large a part of a block."""
    total_pixels = shape.groups * shape.images * shape.rows * shape.columns
    min_rows = min(shape.rows, ROWS_PER_HALO_ROW * get_overlap(height) // height.stride)
    return max(total_pixels // target_count, min(min_rows * shape.columns, total_pixels // MIN_TARGET_ITEM_COUNT))


@jit_internal
def select_block_shape(
    shape: BlockDims, target_pixels: int, max_pixels: int, min_pixels: int, row_multiple: int, merges_groups: bool
) -> BlockDims:
    """A block near `target_pixels`, within min_pixels..max_pixels, with complete rows and images where possible."""
    pixel_count = max(min_pixels, min(max_pixels, target_pixels))
    min_rows = max(1, min(shape.rows, row_multiple))
    columns = _get_block_size(shape.columns, max(64, pixel_count // min_rows), 16)
    rows = _get_block_size(shape.rows, max(min_rows, pixel_count // columns), row_multiple)
    covers_image = rows >= shape.rows and columns >= shape.columns
    max_images = pixel_count // (rows * columns) if covers_image else 1
    groups = _get_block_size(shape.groups, max_images, 1) if merges_groups else 1
    return BlockDims(groups, _get_block_size(shape.images, max_images // groups, 1), rows, columns)


@jit_inline
def count_blocks(shape: BlockDims, block_shape: BlockDims) -> int:
    blocks_per_image = ceil_div(shape.rows, block_shape.rows) * ceil_div(shape.columns, block_shape.columns)
    return ceil_div(shape.groups, block_shape.groups) * ceil_div(shape.images, block_shape.images) * blocks_per_image


@jit_inline
def get_block(shape: BlockDims, block_shape: BlockDims, index: int) -> CacheBlock:
    """The block at `index` in row-major order, clipped to `shape`."""
    index, column = divmod(index, ceil_div(shape.columns, block_shape.columns))
    index, row = divmod(index, ceil_div(shape.rows, block_shape.rows))
    group, image = divmod(index, ceil_div(shape.images, block_shape.images))
    start = BlockDims(
        group * block_shape.groups, image * block_shape.images, row * block_shape.rows, column * block_shape.columns
    )
    clipped_shape = BlockDims(
        min(block_shape.groups, shape.groups - start.groups),
        min(block_shape.images, shape.images - start.images),
        min(block_shape.rows, shape.rows - start.rows),
        min(block_shape.columns, shape.columns - start.columns),
    )
    return CacheBlock(start, clipped_shape)
