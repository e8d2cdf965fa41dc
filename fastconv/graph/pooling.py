"""Pooling layers, which downsample each channel independently."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from fastconv.errors import FastconvError, ShapeError
from fastconv.graph.axis_map import AxisMap, emit_onnx_axis_maps, make_window_means
from fastconv.graph.layer import Layer, SpatialLocality, register_layer, validate_bool
from fastconv.graph.onnx_writer import OnnxOperands, OnnxWriter
from fastconv.graph.parameter import Parameter, Shape, make_constant_initializer, make_uniform_initializer
from fastconv.graph.window import (
    Padding,
    Sizes,
    check_rank,
    get_onnx_window_attributes,
    make_window_axes,
    parse_padding,
    validate_per_axis,
)
from fastconv.planning.geometry import WindowAxis, get_padded_size, make_axis

POOLING_SETTINGS = {"kernel_size": "kernel_size", "stride": "stride", "padding": "padding", "ceil_mode": "ceil_mode"}
AVERAGE_SETTINGS = {**POOLING_SETTINGS, "count_include_pad": "count_include_pad"}


class Pooling(Layer):
    rank: ClassVar[int] = 2
    is_max: ClassVar[bool] = False

    def get_axes(self, shape: Shape) -> tuple[WindowAxis, ...]:
        raise NotImplementedError

    def output_shape(self, *shapes: Shape) -> Shape:
        return (shapes[0][0], *(axis.output_size for axis in self.get_axes(shapes[0])))


@dataclass(eq=False)
class WindowPooling(Pooling):
    """`stride` defaults to `kernel_size`. `ceil_mode` keeps a last window that is not full, as in PyTorch."""

    kernel_size: Sizes = 2
    stride: Sizes | None = None
    _: KW_ONLY
    padding: Padding = 0
    ceil_mode: bool = False

    spatial_locality = SpatialLocality.LOCAL

    def check(self) -> None:
        self.kernel_size = validate_per_axis("kernel_size", self.kernel_size, self.rank)
        self.stride = self.kernel_size if self.stride is None else validate_per_axis("stride", self.stride, self.rank)
        self.padding = parse_padding(self.padding, self.rank)
        self.ceil_mode = validate_bool("ceil_mode", self.ceil_mode)

    def get_axes(self, shape: Shape) -> tuple[WindowAxis, ...]:
        """With `ceil_mode`, `pad_after` reaches to the end of the last window."""
        axes = self._get_floor_axes(shape)
        return tuple(map(_add_partial_window, axes)) if self.ceil_mode else axes

    def _get_floor_axes(self, shape: Shape) -> tuple[WindowAxis, ...]:
        slack = [stride - 1 if self.ceil_mode else 0 for stride in self.stride]  # type: ignore[union-attr]
        axes = make_window_axes(shape, self.kernel_size, self.stride, (1,) * self.rank, self.padding, slack)
        if any(max(axis.pad_before, axis.pad_after) >= axis.kernel_size for axis in axes):
            raise ShapeError(f"padding={self.padding} must be smaller than kernel_size={self.kernel_size}")
        return axes


def _add_partial_window(axis: WindowAxis) -> WindowAxis:
    """Pad for one more window if input positions remain, unless that window would start in the padding."""
    start = axis.output_size * axis.stride
    if (get_padded_size(axis) - axis.kernel_size) % axis.stride == 0 or start >= axis.pad_before + axis.input_size:
        return axis
    pad_after = start + axis.kernel_size - axis.pad_before - axis.input_size
    return axis._replace(pad_after=pad_after, output_size=axis.output_size + 1)


@dataclass(eq=False, kw_only=True)
class AveragePooling(WindowPooling):
    """Padding counts as zeros in a mean, or with `count_include_pad=False` does not count, as in Keras."""

    count_include_pad: bool = True

    def check(self) -> None:
        super().check()
        self.count_include_pad = validate_bool("count_include_pad", self.count_include_pad)

    def get_axis_maps(self, shape: Shape) -> tuple[AxisMap, ...] | None:
        """The means along each axis, or None if every window is divided by its full size."""
        axis_maps = []
        is_uniform = True
        for axis, floor_axis in zip(self.get_axes(shape), self._get_floor_axes(shape), strict=True):
            starts = np.arange(axis.output_size) * axis.stride - axis.pad_before
            bounds = np.stack([starts, starts + axis.kernel_size])
            inside = bounds.clip(0, axis.input_size)
            counted = bounds.clip(None, axis.input_size + floor_axis.pad_after) if self.count_include_pad else inside
            divisors = counted[1] - counted[0]
            is_uniform &= bool((divisors == axis.kernel_size).all())
            axis_maps.append(make_window_means(axis.input_size, inside[0], inside[1], divisors))
        return None if is_uniform else tuple(axis_maps)

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        axis_maps = self.get_axis_maps(operands.input_shape)
        if axis_maps and self.count_include_pad:  # runtimes differ in the divisor of a partial window
            return emit_onnx_axis_maps(writer, operands.input, axis_maps)
        window = get_onnx_window_attributes(self.get_axes(operands.input_shape))
        return writer.add_node("AveragePool", operands.input, count_include_pad=int(self.count_include_pad), **window)


class MaxPooling(WindowPooling):
    """Padding counts as -inf. The first maximum receives the gradient."""

    is_max = True

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        window = get_onnx_window_attributes(self.get_axes(operands.input_shape))
        return writer.add_node("MaxPool", operands.input, **window)


@register_layer("AvgPool2D", AVERAGE_SETTINGS)
class AvgPool2D(AveragePooling):
    """The mean of each window of (C, H, W)."""


@register_layer("MaxPool2D", POOLING_SETTINGS)
class MaxPool2D(MaxPooling):
    """The maximum of each window of (C, H, W)."""


@register_layer("AvgPool1D", AVERAGE_SETTINGS)
class AvgPool1D(AveragePooling):
    """The mean of each window of (C, T)."""

    rank = 1


@register_layer("MaxPool1D", POOLING_SETTINGS)
class MaxPool1D(MaxPooling):
    """The maximum of each window of (C, T)."""

    rank = 1


class GlobalPooling(Pooling):
    def get_axes(self, shape: Shape) -> tuple[WindowAxis, ...]:
        check_rank(shape, self.rank)
        return tuple(make_axis(size, size) for size in shape[1:])

    def output_shape(self, *shapes: Shape) -> Shape:
        return super().output_shape(*shapes)[:1]

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        pooled = writer.add_node("GlobalMaxPool" if self.is_max else "GlobalAveragePool", operands.input)
        return writer.add_node("Flatten", pooled)


@register_layer("GlobalAvgPool2D")
class GlobalAvgPool2D(GlobalPooling):
    """(C, H, W) -> (C,), the mean of each channel."""


@register_layer("GlobalMaxPool2D")
class GlobalMaxPool2D(GlobalPooling):
    """(C, H, W) -> (C,), the maximum of each channel."""

    is_max = True


@register_layer("GlobalAvgPool1D")
class GlobalAvgPool1D(GlobalPooling):
    """(C, T) -> (C,), the mean over time."""

    rank = 1


@register_layer("GlobalMaxPool1D")
class GlobalMaxPool1D(GlobalPooling):
    """(C, T) -> (C,), the maximum over time."""

    rank = 1
    is_max = True


@register_layer("Subsample2D", {"init": "init"})
@dataclass(eq=False, kw_only=True)
class Subsample2D(Pooling):
    """LeNet's subsampling: weight * (sum of each 2x2 block) + bias, with one weight and one bias for each channel.

    It is initialized to the mean; `init="paper"` samples both uniformly within +-2.4 / 4 instead.
    """

    init: str = "mean"

    spatial_locality = SpatialLocality.LOCAL
    has_init_scheme = True

    def check(self) -> None:
        if self.init not in ("mean", "paper"):
            raise FastconvError(f'init must be "mean" or "paper", not {self.init!r}')

    def get_axes(self, shape: Shape) -> tuple[WindowAxis, ...]:
        return make_window_axes(shape, (2, 2), (2, 2), (1, 1), "valid")

    def declare(self, shape: Shape) -> dict[str, Parameter]:
        if self.init == "mean":
            weight_initializer = make_constant_initializer(0.25)
            bias_initializer = make_constant_initializer(0.0)
        else:
            weight_initializer = make_uniform_initializer(self.init, fan_in=4)
            bias_initializer = weight_initializer
        return {"weight": Parameter(shape[:1], weight_initializer), "bias": Parameter(shape[:1], bias_initializer)}

    def connection_count(self, shape: Shape) -> int:
        return 5 * math.prod(self.output_shape(shape))

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        weight = writer.add_reshape(operands.parameters["weight"], (-1, 1, 1))
        bias = writer.add_reshape(operands.parameters["bias"], (-1, 1, 1))
        window = get_onnx_window_attributes(self.get_axes(operands.input_shape))
        mean = writer.add_node("AveragePool", operands.input, **window)
        scale = writer.add_node("Mul", weight, writer.add_constant(4))
        return writer.add_node("Add", writer.add_node("Mul", mean, scale), bias)
