"""Parsing stride, padding and dilation into window axes, with the checks that keep the drivers within their arrays."""

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

import fastconv.planning.jittable  # noqa: F401
from fastconv.kernels.arrays import RANK_4, is_none_type, squeeze_to_rank
from fastconv.kernels.errors import ArgumentError, ArgumentShapeError
from fastconv.kernels.type_aliases import Implementation, IntPerAxis, Padding, Rank, Shape
from fastconv.planning.geometry import WindowAxis, get_same_padding, make_axis
from fastconv.runtime.type_aliases import NumbaType

MAX_WINDOW_PARAMETER = 1 << 24  # so that no offset overflows
EXPLICIT_PADDING, SAME_PADDING = range(2)

_INVALID_PADDING = (
    'padding must be "same", "valid", an integer, or an integer or (before, after) for each axis, got {!r}'
)


def parse_pair(value: IntPerAxis, rank: Rank, name: str) -> tuple[int, int]:
    """A window parameter as (height, width). For rank 3 its height is 1."""
    if type(value) is int:
        return value if len(rank) == 4 else 1, value
    values = np.asarray(value)
    if values.dtype.kind not in "iu" or values.shape not in ((), (len(rank) - 2,)):
        raise ArgumentError("{} must be an integer, or one for each of {} axes, got {!r}", name, len(rank) - 2, value)
    return int(values.flat[0]) if len(rank) == 4 else 1, int(values.flat[-1])


def _is_tuple_type(numba_type: NumbaType, length: int) -> bool:
    return isinstance(numba_type, types.BaseTuple) and len(numba_type) == length


@overload(parse_pair, strict=False)
def _overload_parse_pair(value: NumbaType, rank: NumbaType, name: NumbaType) -> Implementation:
    is_2d = len(rank) == 4
    if isinstance(value, types.Integer):
        return lambda value, rank, name: (np.int64(value if is_2d else 1), np.int64(value))
    if _is_tuple_type(value, len(rank) - 2) and all(isinstance(element, types.Integer) for element in value):
        return lambda value, rank, name: (np.int64(value[0] if is_2d else 1), np.int64(value[-1]))
    type_name = str(value)

    def raise_error(value: IntPerAxis, rank: Rank, name: str) -> tuple[int, int]:
        if len(name):
            message = "{} must be an integer, or a tuple of one for each of {} axes, got type {}"
            raise ArgumentError(message, name, len(rank) - 2, type_name)
        return 1, 1

    return raise_error


def get_pool_stride(stride: IntPerAxis | None, kernel_size: IntPerAxis) -> IntPerAxis:
    return kernel_size if stride is None else stride


@overload(get_pool_stride, strict=False)
def _overload_get_pool_stride(stride: NumbaType, kernel_size: NumbaType) -> Implementation:
    return (lambda stride, kernel_size: kernel_size) if is_none_type(stride) else lambda stride, kernel_size: stride


@register_jitable
def _parse_padding_name(padding: str) -> tuple[int, ...]:
    if padding != "same" and padding != "valid":
        raise ArgumentError(_INVALID_PADDING, padding)
    return SAME_PADDING if padding == "same" else EXPLICIT_PADDING, 0, 0, 0, 0


def _parse_padding(padding: Padding, rank: Rank) -> tuple[int, ...]:
    """(mode, top, bottom, left, right). For rank 3, a pair is (before, after)."""
    if type(padding) is int:
        vertical = padding if len(rank) == 4 else 0
        return EXPLICIT_PADDING, vertical, vertical, padding, padding
    if isinstance(padding, str):
        return _parse_padding_name(padding)
    axes = list(padding) if np.iterable(padding) else [padding] * (len(rank) - 2)
    if len(rank) == 3:
        axes = [0, *axes] if len(axes) == 1 else [0, axes]
    if len(axes) != 2:
        raise ArgumentError(_INVALID_PADDING, padding)
    return EXPLICIT_PADDING, *parse_pair(axes[0], RANK_4, "padding"), *parse_pair(axes[1], RANK_4, "padding")


@overload(_parse_padding, strict=False)
def _overload_parse_padding(padding: NumbaType, rank: NumbaType) -> Implementation:
    if isinstance(padding, types.UnicodeType | types.StringLiteral):
        return lambda padding, rank: _parse_padding_name(padding)
    if len(rank) == 3 and _is_tuple_type(padding, 1):
        return lambda padding, rank: (EXPLICIT_PADDING, 0, 0) + parse_pair(padding[0], RANK_4, "padding")
    if len(rank) == 3:
        return lambda padding, rank: (EXPLICIT_PADDING, 0, 0) + parse_pair(padding, RANK_4, "padding")
    if _is_tuple_type(padding, 2):
        return lambda padding, rank: (
            (EXPLICIT_PADDING,) + parse_pair(padding[0], rank, "padding") + parse_pair(padding[1], rank, "padding")
        )
    return lambda padding, rank: (
        (EXPLICIT_PADDING,) + parse_pair(padding, rank, "padding") + parse_pair(padding, rank, "padding")
    )


@register_jitable
def _make_checked_axis(
    input_size: int, kernel_size: int, stride: int, dilation: int, padding_mode: int, before: int, after: int
) -> WindowAxis:
    if not (0 < stride <= MAX_WINDOW_PARAMETER and 0 < dilation <= MAX_WINDOW_PARAMETER):
        message = "stride and dilation must be in 1..{}, got stride={} and dilation={}"
        raise ArgumentError(message, MAX_WINDOW_PARAMETER, stride, dilation)
    if not (0 <= before <= MAX_WINDOW_PARAMETER and 0 <= after <= MAX_WINDOW_PARAMETER):
        raise ArgumentError("padding must be in 0..{}, got {}", MAX_WINDOW_PARAMETER, (before, after))
    if padding_mode == SAME_PADDING:
        before, after = get_same_padding(input_size, kernel_size, stride, dilation)
    axis = make_axis(input_size, kernel_size, stride, dilation, before, after)
    if input_size == 0 and axis.output_size < 0:  # an empty input gives an empty output, not an error
        return WindowAxis(input_size, kernel_size, stride, dilation, before, after, 0)
    return axis


@register_jitable
def make_window_axes(
    shape: Shape, kernel_size: Shape, stride: IntPerAxis, padding: Padding, dilation: IntPerAxis, rank: Rank, name: str
) -> tuple[WindowAxis, WindowAxis]:
    """The height and width axes for an input `shape` of (N, C, H, W). The argument `name` gave `kernel_size`."""
    strides = parse_pair(stride, rank, "stride")
    dilations = parse_pair(dilation, rank, "dilation")
    padding_mode, top, bottom, left, right = _parse_padding(padding, rank)
    height = _make_checked_axis(shape[2], kernel_size[0], strides[0], dilations[0], padding_mode, top, bottom)
    width = _make_checked_axis(shape[3], kernel_size[1], strides[1], dilations[1], padding_mode, left, right)
    is_too_large = height.output_size < 1 <= shape[2] or width.output_size < 1 <= shape[3]
    if is_too_large or kernel_size[0] < 1 or kernel_size[1] < 1:
        message = "{} gives a window of {}, which does not fit in the padded input of shape {}"
        window_shape = squeeze_to_rank((0, 0) + kernel_size, rank)[2:]
        raise ArgumentShapeError(message, name, window_shape, squeeze_to_rank(shape, rank))
    return height, width
