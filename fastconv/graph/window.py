"""The window settings that convolution and pooling layers share."""

from collections.abc import Sequence

from fastconv.errors import FastconvError, ShapeError
from fastconv.graph.layer import Setting, validate_int
from fastconv.graph.parameter import Shape
from fastconv.planning.geometry import WindowAxis, get_padded_size, get_same_padding, get_span, make_axis

type Sizes = int | tuple[int, ...]
type Padding = int | str | tuple[int | Sequence[int], ...]
type Margins = tuple[tuple[int, int], ...]  # (before, after) for each axis


def validate_per_axis(name: str, value: Setting, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """One integer for each of `rank` axes, from a single integer or a sequence."""
    values = value if isinstance(value, tuple | list) else (value,) * rank
    if len(values) != rank:
        raise FastconvError(f"{name} must be one integer or {rank} of them, not {value!r}")
    return tuple(validate_int(name, item, minimum) for item in values)


def parse_margins(padding: Setting, rank: int) -> Margins:
    """Parse a number, a number for each axis, or a (before, after) pair for each axis."""
    entries = padding if isinstance(padding, tuple | list) else (padding,) * rank
    if rank == 1 and len(entries) == 2:
        entries = (entries,)
    if len(entries) != rank:
        raise FastconvError(f"padding must have one entry for each of {rank} axes, not {padding!r}")
    pairs = (validate_per_axis("padding", entry, 2, minimum=0) for entry in entries)
    return tuple((before, after) for before, after in pairs)


def parse_padding(padding: Setting, rank: int) -> str | Margins:
    if not isinstance(padding, str):
        return parse_margins(padding, rank)
    if padding.lower() not in ("same", "valid", "causal"):
        hint = (
            f"; give padding_mode={padding!r} to a convolution, or mode to Pad"
            if padding in ("reflect", "circular")
            else ""
        )
        raise FastconvError(f'padding must be "same", "valid", "causal" or numbers, not {padding!r}{hint}')
    if padding.lower() == "causal" and rank != 1:
        raise FastconvError(f"padding={padding!r} needs a 1-D layer; give (before, after) for each axis instead")
    return padding.lower()


def check_rank(shape: Shape, rank: int) -> None:
    if len(shape) != rank + 1:
        expected = "(channels, time)" if rank == 1 else "(channels, height, width)"
        raise ShapeError(f"expected samples of {expected}, not of rank {len(shape)}")


def make_window_axes(
    shape: Shape,
    kernel_size: Setting,
    stride: Setting,
    dilation: Setting,
    padding: Setting,
    slack: Sequence[int] = (0, 0),
) -> tuple[WindowAxis, ...]:
    """The axes of a window over samples of `shape`. The settings are in canonical form.

    A window may exceed the padded input by each axis's `slack`, and `output_size` is then 0.
    """
    check_rank(shape, len(kernel_size))
    axes = []
    for index, window in enumerate(zip(shape[1:], kernel_size, stride, dilation, strict=True)):
        if padding == "same":
            margins = get_same_padding(*window)
        elif padding == "causal":
            margins = (get_span(kernel_size[index], dilation[index]) - 1, 0)
        elif padding == "valid":
            margins = (0, 0)
        else:
            margins = padding[index]
        axis = make_axis(*window, *margins)
        span = get_span(axis.kernel_size, axis.dilation)
        if span > get_padded_size(axis) + slack[index]:
            raise ShapeError(
                f"its window spans {span} positions, and the padded input has only {get_padded_size(axis)}"
            )
        axes.append(axis)
    return tuple(axes)


def get_margins(axes: Sequence[WindowAxis]) -> Margins:
    return tuple((axis.pad_before, axis.pad_after) for axis in axes)


def get_onnx_window_attributes(axes: Sequence[WindowAxis]) -> dict[str, list[int]]:
    """The attributes that ONNX's Conv, MaxPool and AveragePool share."""
    return {
        "kernel_shape": [axis.kernel_size for axis in axes],
        "strides": [axis.stride for axis in axes],
        "pads": [axis.pad_before for axis in axes] + [axis.pad_after for axis in axes],
    }
