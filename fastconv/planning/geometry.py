"""The geometry of a sliding window along one axis, for convolution and pooling."""

from typing import NamedTuple


class WindowAxis(NamedTuple):
    """Build it with `make_axis`. `output_size` is below 1 if the window does not fit the padded input."""

    input_size: int
    kernel_size: int
    stride: int
    dilation: int
    pad_before: int
    pad_after: int
    output_size: int


def get_span(kernel_size: int, dilation: int) -> int:
    """The number of input positions from a window's first tap to its last."""
    return (kernel_size - 1) * dilation + 1


def get_padded_size(axis: WindowAxis) -> int:
    return axis.pad_before + axis.input_size + axis.pad_after


def make_axis(
    input_size: int, kernel_size: int = 1, stride: int = 1, dilation: int = 1, pad_before: int = 0, pad_after: int = 0
) -> WindowAxis:
    output_size = (pad_before + input_size + pad_after - get_span(kernel_size, dilation)) // stride + 1
    return WindowAxis(input_size, kernel_size, stride, dilation, pad_before, pad_after, output_size)


def get_same_padding(input_size: int, kernel_size: int, stride: int, dilation: int) -> tuple[int, int]:
    """The (before, after) padding that gives ceil(input_size / stride) outputs. An odd position goes after."""
    total = max(0, (input_size - 1) // stride * stride + get_span(kernel_size, dilation) - input_size)
    return total // 2, total - total // 2


def locate_output(axis: WindowAxis, input_index: int, tap: int) -> tuple[bool, int]:
    """Whether some window reads `input_index` through `tap`, and that window's index, which may be out of range.

    backward_data gathers over these pairs. Input positions one stride apart have the same taps and consecutive windows.
    """
    output_index, remainder = divmod(input_index + axis.pad_before - tap * axis.dilation, axis.stride)
    return remainder == 0, output_index
