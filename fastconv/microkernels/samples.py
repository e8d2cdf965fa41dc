"""Gathering samples into a micro-batch of float NCHW images, and augmentation. A work item is a slot of the batch."""

import functools
import math
from typing import Annotated, NamedTuple

from numba import types

from fastconv.microkernels.batch import EMPTY_SLOT, hash_to_bits, hash_to_signed_uniform
from fastconv.microkernels.definition import (
    AccessRange,
    Annotation,
    FloatPointer,
    IndexPointer,
    Microkernel,
    Pointer,
    get_access_range,
    microkernel,
)
from fastconv.microkernels.reorder import fill_range
from fastconv.runtime.cpu import CACHE_LINE_BYTES, LANES
from fastconv.runtime.integers import round_up
from fastconv.runtime.jit import jit_inline
from fastconv.runtime.pointers import offset_pointer, prefetch
from fastconv.simd.lanes import gather_pairs, make_lane_indices
from fastconv.simd.memory import load, masked_load, masked_load_converted, masked_store, splat, store
from fastconv.simd.offsets import get_lane_count
from fastconv.simd.tile import Tile, floor, fma, minimum, where_less

WARP_MARGIN = 2  # the zero padding of the images that warp_images reads
MAX_PREFETCH_LINES = 64  # cache lines of the next sample
# Layers use the salts from 0 up.
GATHER_SALT = -2
WARP_SALT = -3


class ImageDims(NamedTuple):
    """Three sizes, or three strides."""

    channels: int
    height: int
    width: int


class SampleSource(NamedTuple):
    """The slots' samples, and the data set's layout in elements. The caller checks the bounds of `sample_indices`."""

    sample_indices: IndexPointer
    slot_keys: IndexPointer
    sample_stride: int
    shape: ImageDims
    strides: ImageDims


class Jitter(NamedTuple):
    """Random shifts by an integer number of pixels, and random horizontal flips."""

    max_shift_y: int = 0
    max_shift_x: int = 0
    flip: int = 0


def _get_gather_ranges(
    data: Pointer, source: SampleSource, dst: FloatPointer, dst_shape: ImageDims, jitter: Jitter, item_count: int
) -> list[AccessRange]:
    return [
        get_access_range(data, 0),
        get_access_range(source.sample_indices, item_count),
        get_access_range(source.slot_keys, item_count if any(jitter) else 0),
        get_access_range(dst, item_count * math.prod(dst_shape)).mark_written(),
    ]


@functools.cache
def make_gather(dtype: str) -> Microkernel:
    """Centre each sample in a zero-padded image of `dst_shape`. The image of an empty slot is all zeros."""
    DataPointer: Annotation = Annotated[Pointer, getattr(types, dtype)]
    line_size = 8 * CACHE_LINE_BYTES // getattr(types, dtype).bitwidth  # in elements

    @microkernel(_get_gather_ranges, dtype)
    def gather_samples(
        data: DataPointer,
        source: SampleSource,
        dst: FloatPointer,
        dst_shape: ImageDims,
        jitter: Jitter,
        start: int,
        stop: int,
    ) -> None:
        channels, height, width = source.shape
        image_size = dst_shape.channels * dst_shape.height * dst_shape.width
        for slot in range(start, stop):
            image = offset_pointer(dst, slot * image_size)
            sample = offset_pointer(data, source.sample_indices[slot] * source.sample_stride)
            if slot + 1 < stop:
                for i in range(0, min(channels * height * width, MAX_PREFETCH_LINES * line_size), line_size):
                    prefetch(data, source.sample_indices[slot + 1] * source.sample_stride + i)
            top = (dst_shape.height - height) // 2
            left = (dst_shape.width - width) // 2
            x_stride = source.strides.width
            if jitter.max_shift_y or jitter.max_shift_x or jitter.flip:
                key = hash_to_bits(source.slot_keys[slot], GATHER_SALT)
                top += hash_to_bits(key, 0) % (2 * jitter.max_shift_y + 1) - jitter.max_shift_y
                left += hash_to_bits(key, 1) % (2 * jitter.max_shift_x + 1) - jitter.max_shift_x
                if jitter.flip and hash_to_bits(key, 2) < 0:
                    sample = offset_pointer(sample, (width - 1) * x_stride)
                    x_stride = -x_stride
            if (
                source.sample_indices[slot] == EMPTY_SLOT
                or top
                or left
                or height != dst_shape.height
                or width != dst_shape.width
            ):
                fill_range(image, image_size, 0.0)
            if source.sample_indices[slot] == EMPTY_SLOT:
                continue
            x_start = max(0, -left)
            x_stop = min(width, dst_shape.width - left)
            for c in range(channels):
                for y in range(max(0, -top), min(height, dst_shape.height - top)):
                    src_row = offset_pointer(sample, c * source.strides.channels + y * source.strides.height)
                    dst_row = offset_pointer(image, (c * dst_shape.height + top + y) * dst_shape.width + left)
                    if x_stride == 1:
                        for x in range(x_start, x_stop, get_lane_count(dst)):
                            masked_store(dst_row, x, masked_load_converted(src_row, x, x_stop - x, dst), x_stop - x)
                    else:
                        for x in range(x_start, x_stop):
                            dst_row[x] = src_row[x * x_stride]

    return gather_samples


class Distortion(NamedTuple):
    """The maximum shift (pixels), rotation (radians), relative scale and squeeze, and shear."""

    shift: float
    rotate: float
    scale: float
    squeeze: float
    shear: float


class ElasticField(NamedTuple):
    """A displacement field is row_basis (height, noise_rows) @ noise @ column_basis (noise_columns, width).

    `scratch` is (2 * noise_rows, width rounded up to full vectors).
    """

    row_basis: FloatPointer
    column_basis: FloatPointer
    noise_rows: int
    noise_columns: int
    scratch: FloatPointer


def _get_warp_ranges(
    src: FloatPointer,
    dst: FloatPointer,
    slot_keys: IndexPointer,
    shape: ImageDims,
    distortion: Distortion,
    field: ElasticField,
    item_count: int,
) -> list[AccessRange]:
    channels, height, width = shape
    return [
        get_access_range(src, item_count * channels * (height + 2 * WARP_MARGIN) * (width + 2 * WARP_MARGIN)),
        get_access_range(dst, item_count * channels * height * width).mark_written(),
        get_access_range(slot_keys, item_count),
        get_access_range(field.row_basis, height * field.noise_rows),
        get_access_range(field.column_basis, field.noise_columns * width),
        get_access_range(field.scratch, 2 * field.noise_rows * round_up(width, LANES)).mark_written(),
    ]


@jit_inline
def _clamp_coordinate(coordinate: Tile, max_value: int) -> Tile:
    """Clamp to [0, max_value]. NaN becomes 0, so the result is always in bounds."""
    return minimum(where_less(0.0, coordinate, coordinate, 0.0), max_value)


@microkernel(_get_warp_ranges)
def warp_images(
    src: FloatPointer,
    dst: FloatPointer,
    slot_keys: IndexPointer,
    shape: ImageDims,
    distortion: Distortion,
    field: ElasticField,
    start: int,
    stop: int,
) -> None:
    """Resample images bilinearly through a random affine map and elastic field.

    src is padded by WARP_MARGIN. An image of height 1 is a time series, and is displaced only along its width.
    """
    channels, height, width = shape
    lanes = get_lane_count(dst)
    src_stride = width + 2 * WARP_MARGIN
    scratch_stride = (width + lanes - 1) // lanes * lanes
    plane_size = src_stride * (height + 2 * WARP_MARGIN)
    vertical_scale = 1.0 * (height > 1)
    centre_x = (width - 1) / 2
    centre_y = (height - 1) / 2
    for slot in range(start, stop):
        key = hash_to_bits(slot_keys[slot], WARP_SALT)
        angle = hash_to_signed_uniform(key, 0) * distortion.rotate * vertical_scale
        shear = hash_to_signed_uniform(key, 1) * distortion.shear
        scale = 1 + hash_to_signed_uniform(key, 2) * distortion.scale
        squeeze = 1 + hash_to_signed_uniform(key, 3) * distortion.squeeze
        cos = math.cos(angle)
        sin = math.sin(angle)
        # The affine map from dst to src is (x, y) -> (xx * x + xy * y + x0, yx * x + yy * y + y0).
        xx = cos / (scale * squeeze)
        xy = (sin + shear) / (scale * squeeze)
        yx = -sin * squeeze / scale
        yy = cos * squeeze / scale
        src_centre_x = WARP_MARGIN + centre_x + hash_to_signed_uniform(key, 4) * distortion.shift
        x0 = src_centre_x - xx * centre_x - xy * centre_y
        src_centre_y = WARP_MARGIN + centre_y + hash_to_signed_uniform(key, 5) * distortion.shift * vertical_scale
        y0 = src_centre_y - yx * centre_x - yy * centre_y

        # scratch = noise @ column_basis. Even rows displace x, and odd rows displace y.
        fill_range(field.scratch, 2 * field.noise_rows * scratch_stride, 0.0)
        for i in range(2 * field.noise_rows):
            for j in range(field.noise_columns):
                noise = hash_to_signed_uniform(key, 6 + i * field.noise_columns + j)
                for x in range(0, width, lanes):
                    basis = masked_load(field.column_basis, j * width + x, width - x)
                    offset = i * scratch_stride + x
                    store(field.scratch, offset, fma(basis, noise, load(field.scratch, offset)))

        for y in range(height):
            for x in range(0, width, lanes):
                dst_x = make_lane_indices(dst) + x
                src_x = fma(dst_x, xx, x0 + xy * y)
                src_y = fma(dst_x, yx, y0 + yy * y)
                for i in range(field.noise_rows):
                    weight = splat(field.row_basis, y * field.noise_rows + i)
                    src_x = fma(weight, load(field.scratch, 2 * i * scratch_stride + x), src_x)
                    src_y = fma(weight * vertical_scale, load(field.scratch, (2 * i + 1) * scratch_stride + x), src_y)
                src_x = _clamp_coordinate(src_x, width + WARP_MARGIN)
                src_y = _clamp_coordinate(src_y, height + WARP_MARGIN)
                left = floor(src_x)
                top = floor(src_y)
                offsets = fma(top, src_stride, left)
                x_fraction = src_x - left
                y_fraction = src_y - top
                for plane in range(slot * channels, (slot + 1) * channels):
                    top_left, top_right = gather_pairs(offset_pointer(src, plane * plane_size), offsets)
                    bottom_left, bottom_right = gather_pairs(
                        offset_pointer(src, plane * plane_size + src_stride), offsets
                    )
                    upper = fma(top_right - top_left, x_fraction, top_left)
                    lower = fma(bottom_right - bottom_left, x_fraction, bottom_left)
                    masked_store(
                        dst, (plane * height + y) * width + x, fma(lower - upper, y_fraction, upper), width - x
                    )
