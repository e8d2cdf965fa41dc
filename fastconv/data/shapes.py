"""Reshaping an array of samples to (N, C, H, W), (N, C, T) or (N, features)."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv.data.context import ReadContext
from fastconv.data.dataset import describe_shape
from fastconv.data.limits import require_data_memory
from fastconv.data.sample_format import SampleFormat
from fastconv.errors import ShapeError
from fastconv.graph import Shape

type ShapeLike = str | int | Sequence[int] | NDArray[np.integer]

MAX_COLOUR_CHANNELS = 4
MIN_IMAGE_SIDE = 8  # of an image that is recognised in a flat row
MIN_SERIES_LENGTH = 24


def parse_shape(shape: ShapeLike) -> Shape:
    """Sizes from a sequence, or from text such as "1,28,28" or "28x28"."""
    sizes = re.split(r"[x×,\s]+", shape.strip("()[] ,").lower()) if isinstance(shape, str) else np.ravel(shape)
    if not 1 <= len(sizes) <= 3 or not all(re.fullmatch(r"[1-9]\d{0,8}", str(size)) for size in sizes):
        raise ShapeError(f"the shape must be one to three positive sizes, such as 1,28,28, not {shape!r}")
    return tuple(int(size) for size in sizes)


def is_channels_last(shape: Shape) -> bool:
    return len(shape) > 1 and shape[-1] <= MAX_COLOUR_CHANNELS < min(shape[:-1])


def reshape_samples(x: NDArray[Any], context: ReadContext, source: str, prefer_series: bool = False) -> NDArray[Any]:
    """A view of `x` in the data set's format, which is chosen here if this is its first split.

    `prefer_series` says that long flat rows are more likely series than features.
    """
    if not 2 <= x.ndim <= 4 or not x.size:
        raise ShapeError(f"{source} has shape {x.shape}; samples are (N, features), (N, H, W) or (N, C, H, W)")
    if context.format is None:
        given_shape = _interpret_shape(context.shape, x) if context.shape else _infer_shape(x, prefer_series)
        channels_last = is_channels_last(given_shape)
        shape = (given_shape[-1], *given_shape[:-1]) if channels_last else given_shape
        context.format = SampleFormat(shape, channels_last=channels_last)
        if not context.shape and x.ndim < 4 and len(given_shape) == x.ndim + (x.ndim == 2 and len(given_shape) == 3):
            description = describe_shape(shape)
            context.add_note(f"took samples of shape {x.shape[1:]} for {description}; --shape overrides that")
    shape = context.format.shape
    ignored = context.format.array_ignore_columns
    if ignored and x.ndim == 2 and max(ignored) <= x.shape[1] == math.prod(shape) + len(ignored):
        x = drop_columns(x, [number - 1 for number in ignored])
    actual_shape = x.shape[1:]
    if math.prod(actual_shape) == math.prod(shape):
        channels_last_shape = (*shape[1:], shape[0])
        is_flat_channels_first = x.ndim == 2 and not context.format.channels_last
        if _squeeze_shape(actual_shape) == _squeeze_shape(shape) or len(shape) == 1 or is_flat_channels_first:
            return x.reshape(len(x), *shape)
        if actual_shape == channels_last_shape or x.ndim == 2:
            return np.moveaxis(x.reshape(len(x), *channels_last_shape), -1, 1)
    raise ShapeError(f"{source} has samples of shape {actual_shape}, but {shape} is expected ({describe_shape(shape)})")


def drop_columns(x: NDArray[Any], columns: Collection[int]) -> NDArray[Any]:
    """(N, F) `x` without `columns`. It is a view if the others are adjacent, so a memory map stays one."""
    kept = np.delete(np.arange(x.shape[1]), list(columns))
    if len(kept) and kept[-1] - kept[0] < len(kept):
        return x[:, kept[0] : kept[-1] + 1]
    require_data_memory(x.nbytes, f"dropping columns of an array of shape {x.shape}")
    return np.asarray(x).take(kept, axis=1)


def _squeeze_shape(shape: Shape) -> Shape:
    return tuple(size for size in shape if size > 1)


def _interpret_shape(shape: Shape, x: NDArray[Any]) -> Shape:
    """Two sizes are channels and steps, except for a flat row of pixels, where they are height and width."""
    is_image_size = x.ndim == 2 and len(shape) == 2 and min(shape) >= MIN_IMAGE_SIDE
    return (1, *shape) if is_image_size and (x.dtype == np.uint8 or shape[0] == shape[1]) else shape


def _infer_shape(x: NDArray[Any], prefer_series: bool) -> Shape:
    if x.ndim == 4 or (x.ndim == 3 and min(x.shape[1:]) == 1):
        return x.shape[1:]
    if x.ndim == 3:
        return (1, *x.shape[1:])
    side = math.isqrt(x.shape[1])
    if x.dtype == np.uint8 and side >= MIN_IMAGE_SIDE and side * side == x.shape[1] and x[:1000].max() > 1:
        return (1, side, side)
    return (1, x.shape[1]) if prefer_series and x.shape[1] >= MIN_SERIES_LENGTH else x.shape[1:]
