"""Winograd transforms with six interpolation points: F(4x4, 3x3), F(3x3, 4x4) and F(2x2, 5x5), and their 1-D forms.

An output tile is A' [(G w G') * (B' x B)] A, and the elementwise product becomes 36 GEMMs over the channels. Both
gradients use the transposed matrices in reverse order, so two microkernels cover all passes: the forward transform
to the Winograd domain, and the inverse transform to the spatial domain.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastconv.microkernels.definition import AccessRange, FloatPointer, Microkernel, get_access_range, microkernel
from fastconv.runtime.integers import ceil_div
from fastconv.runtime.jit import jit_inline
from fastconv.runtime.pointers import offset_pointer, prefetch
from fastconv.simd.memory import load, load_in_bounds, store, store_in_bounds
from fastconv.simd.offsets import get_lane_count, make_bounded_offsets, make_strided_offsets
from fastconv.simd.tile import make_tile_transform, maximum

TILE_SIDE = 6
POINT_COUNT = TILE_SIDE * TILE_SIDE
SUM_POINT_INDEX = TILE_SIDE + 1  # at (1, 1), where A holds only ones
KERNEL_SIZES = 3, 4, 5

# The points are 0, +-1, +-2 and infinity. Each matrix forms even and odd parts, then their sums and differences.
_BUTTERFLY = np.array(
    [
        [1, 0, 0, 0, 0, 0],
        [0, 1, 1, 0, 0, 0],
        [0, 1, -1, 0, 0, 0],
        [0, 0, 0, 1, 2, 0],
        [0, 0, 0, 1, -2, 0],
        [0, 0, 0, 0, 0, 1],
    ]
)
_INPUT_PARTS = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, 0, -4, 0, 1, 0],
        [0, -4, 0, 1, 0, 0],
        [0, 0, -1, 0, 1, 0],
        [0, -1, 0, 1, 0, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_FILTER_SCALES = np.array([1 / 4, -1 / 6, -1 / 6, 1 / 24, 1 / 24, 1])


def _make_polynomial_parts(term_count: int) -> NDArray[Any]:
    """The matrix from a polynomial's coefficients to the even and odd parts of its values at the six points."""
    power = np.arange(term_count)
    even = power % 2 == 0
    odd = power % 2 == 1
    return np.array([power == 0, even, odd, even * 2.0**power, odd * 2.0 ** (power - 1), power == term_count - 1])


def _get_transform_factors(operand: str, kernel_size: int) -> list[NDArray[Any]]:
    """The sparse factors of B', G or A: the matrix that transforms one row of `operand` to the Winograd domain."""
    if operand == "input":
        return [_BUTTERFLY, _INPUT_PARTS]
    if operand == "filter":
        return [_BUTTERFLY, _make_polynomial_parts(kernel_size) * _FILTER_SCALES[:, None]]
    return [_BUTTERFLY, _make_polynomial_parts(TILE_SIDE + 1 - kernel_size)]


class SpatialTiles(NamedTuple):
    """NHWC images (n, height, width, padded_channels), each divided into tile_rows x tile_columns tiles.

    Tiles start `tile_step` apart from (-pad_top, -pad_left), and their pixels are `pixel_step` apart. They are numbered
    consecutively through all images, and a transform processes `tile_count` of them from `first_tile` on.
    """

    data: FloatPointer
    height: int
    width: int
    padded_channels: int
    pad_top: int
    pad_left: int
    tile_rows: int
    tile_columns: int
    tile_step: int
    first_tile: int
    tile_count: int
    pixel_step: int


class WinogradTiles(NamedTuple):
    """Tiles in the Winograd domain.

    Channel c of point p of tile first_tile + t is at data[p * point_stride + t * tile_stride + c].
    """

    data: FloatPointer
    point_stride: int
    tile_stride: int


def _get_transform_ranges(
    spatial: SpatialTiles, transformed: WinogradTiles, is_1d: bool, is_inverse: bool
) -> list[AccessRange]:
    tiles_per_image = spatial.tile_rows * spatial.tile_columns
    first_image = spatial.first_tile // tiles_per_image
    stop_image = ceil_div(spatial.first_tile + spatial.tile_count, tiles_per_image)
    image_size = spatial.height * spatial.width * spatial.padded_channels
    point_axis = TILE_SIDE if is_1d else POINT_COUNT, transformed.point_stride
    tile_axis = spatial.tile_count, transformed.tile_stride
    return [
        AccessRange(spatial.data, first_image * image_size, stop_image * image_size, is_write=is_inverse),
        get_access_range(transformed.data, spatial.padded_channels, point_axis, tile_axis).mark_written(not is_inverse),
    ]


def make_forward_transform(operand: str, kernel_size: int, is_1d: bool = False) -> Microkernel:
    """Transform tiles of an "input", a "filter" or an "output" gradient to the Winograd domain. A work item is a tile.

    If `is_1d`, a tile is one row, and has six points.
    """
    return _make_forward_transform(operand, 0 if operand == "input" else kernel_size, is_1d)


def make_inverse_transform(operand: str, kernel_size: int, is_1d: bool = False) -> Microkernel:
    """The adjoint transform. It writes outputs, with an optional bias and ReLU, or gradients, which it can accumulate.

    A work item is a tile. For the "input", whose tiles overlap and always accumulate, it is a vector of channels.
    """
    return _make_inverse_transform(operand, 0 if operand == "input" else kernel_size, is_1d)


@functools.cache
def _make_forward_transform(operand: str, kernel_size: int, is_1d: bool) -> Microkernel:
    factors = _get_transform_factors(operand, kernel_size)
    transform_tile = make_tile_transform(factors)
    tile_width = factors[-1].shape[1]
    tile_height = 1 if is_1d else tile_width
    point_rows = 1 if is_1d else TILE_SIDE
    should_prefetch = operand != "filter" and not is_1d

    def get_ranges(src: SpatialTiles, dst: WinogradTiles, item_count: int) -> list[AccessRange]:
        return _get_transform_ranges(src._replace(tile_count=item_count), dst, is_1d, is_inverse=False)

    @microkernel(get_ranges, operand, kernel_size, is_1d)
    def transform_forward(src: SpatialTiles, dst: WinogradTiles, start: int, stop: int) -> None:
        point_offsets = (
            make_strided_offsets(0, TILE_SIDE, TILE_SIDE * dst.point_stride, point_rows),
            make_strided_offsets(0, TILE_SIDE, dst.point_stride, TILE_SIDE),
        )
        for tile in range(start, stop):
            image, top, left = _locate_tile(src, tile)
            rows = make_bounded_offsets(top, src.pixel_step, src.height, src.width * src.padded_channels, tile_height)
            columns = make_bounded_offsets(left, src.pixel_step, src.width, src.padded_channels, tile_width)
            for c in range(0, src.padded_channels, get_lane_count(image)):
                if should_prefetch:
                    _prefetch_next_tile_row(src, offset_pointer(image, c), top + tile_width, left)
                values = transform_tile(load_in_bounds(offset_pointer(image, c), (rows, columns)))
                store(offset_pointer(dst.data, tile * dst.tile_stride + c), point_offsets, values)

    return transform_forward


@functools.cache
def _make_inverse_transform(operand: str, kernel_size: int, is_1d: bool) -> Microkernel:
    factors = [factor.T for factor in reversed(_get_transform_factors(operand, kernel_size))]
    transform_tile = make_tile_transform(factors)
    tile_width = len(factors[0])
    tile_height = 1 if is_1d else tile_width
    point_rows = 1 if is_1d else TILE_SIDE
    is_input = operand == "input"
    is_output = operand == "output"

    def get_ranges(
        src: WinogradTiles,
        dst: SpatialTiles,
        bias: FloatPointer,
        has_bias: int,
        relu: int,
        accumulate: int,
        item_count: int,
    ) -> list[AccessRange]:
        bias_range = get_access_range(bias, dst.padded_channels * has_bias)
        return [*_get_transform_ranges(dst, src, is_1d, is_inverse=True), bias_range]

    @microkernel(get_ranges, operand, kernel_size, is_1d)
    def transform_inverse(
        src: WinogradTiles,
        dst: SpatialTiles,
        bias: FloatPointer,
        has_bias: int,
        relu: int,
        accumulate: int,
        start: int,
        stop: int,
    ) -> None:
        lanes = get_lane_count(dst.data)
        point_offsets = (
            make_strided_offsets(0, TILE_SIDE, TILE_SIDE * src.point_stride, point_rows),
            make_strided_offsets(0, TILE_SIDE, src.point_stride, TILE_SIDE),
        )
        for tile in range(0 if is_input else start, dst.tile_count if is_input else stop):
            image, top, left = _locate_tile(dst, tile)
            rows = make_bounded_offsets(top, dst.pixel_step, dst.height, dst.width * dst.padded_channels, tile_height)
            columns = make_bounded_offsets(left, dst.pixel_step, dst.width, dst.padded_channels, tile_width)
            for c in range(start * lanes if is_input else 0, stop * lanes if is_input else dst.padded_channels, lanes):
                values = transform_tile(load(offset_pointer(src.data, tile * src.tile_stride + c), point_offsets))
                if is_output:
                    if not is_1d:
                        _prefetch_next_tile_row(dst, offset_pointer(image, c), top + tile_width, left)
                    if has_bias:
                        values = values + load(bias, c)
                    if relu:
                        values = maximum(values, 0.0)
                elif is_input or accumulate:
                    values = values + load_in_bounds(offset_pointer(image, c), (rows, columns))
                store_in_bounds(offset_pointer(image, c), (rows, columns), values)

    return transform_inverse


@jit_inline
def _prefetch_next_tile_row(tiles: SpatialTiles, image: FloatPointer, top: int, left: int) -> None:
    """Prefetch the pixels that are new in the tile below. The hardware prefetcher does not track six short rows."""
    for y in range(top, top + (tiles.tile_step if tiles.pixel_step == 1 else 0)):
        for x in range(4):
            prefetch(image, (y * tiles.width + left + x) * tiles.padded_channels)


@jit_inline
def _locate_tile(tiles: SpatialTiles, tile: int) -> tuple[FloatPointer, int, int]:
    """The image that contains tile first_tile + `tile`, and the tile's top and left coordinates in it."""
    index = tiles.first_tile + tile
    image_index = index // (tiles.tile_rows * tiles.tile_columns)
    image = offset_pointer(tiles.data, image_index * tiles.height * tiles.width * tiles.padded_channels)
    top = index // tiles.tile_columns % tiles.tile_rows * tiles.tile_step - tiles.pad_top
    left = index % tiles.tile_columns * tiles.tile_step - tiles.pad_left
    return image, top, left
