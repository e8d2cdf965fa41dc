"""Layers that resample each channel to another size: interpolation and adaptive pooling."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from fastconv.errors import FastconvError, ShapeError
from fastconv.graph.axis_map import AxisMap, emit_onnx_axis_maps, make_selection, make_window_means
from fastconv.graph.layer import Layer, register_layer, validate_bool, validate_choice, validate_float
from fastconv.graph.onnx_writer import OnnxOperands, OnnxWriter
from fastconv.graph.parameter import Shape
from fastconv.graph.window import Sizes, check_rank, validate_per_axis
from fastconv.runtime.integers import ceil_div

UPSAMPLE_SETTINGS = {
    "scale_factor": "scale_factor",
    "mode": "mode",
    "align_corners": "align_corners",
    "output_size": "output_size",
}


class Resampling(Layer):
    """A linear map along each spatial axis."""

    rank: ClassVar[int] = 2

    def get_output_sizes(self, shape: Shape) -> Shape:
        raise NotImplementedError

    def get_axis_maps(self, shape: Shape) -> tuple[AxisMap, ...]:
        raise NotImplementedError

    def output_shape(self, *shapes: Shape) -> Shape:
        check_rank(shapes[0], self.rank)
        return (shapes[0][0], *self.get_output_sizes(shapes[0]))


@dataclass(eq=False)
class Upsample(Resampling):
    """PyTorch's `interpolate`: by `scale_factor`, 2 by default, or to `output_size`. It can also shrink.

    `mode` is "nearest", "nearest-exact" or "linear", which "bilinear" also selects.
    """

    scale_factor: float | tuple[float, ...] | None = None
    mode: str = "nearest"
    _: KW_ONLY
    align_corners: bool = False
    output_size: Sizes | None = None

    def check(self) -> None:
        self.mode = "linear" if self.mode == "bilinear" else self.mode
        validate_choice("mode", self.mode, ("nearest", "nearest-exact", "linear", "bilinear"))
        self.align_corners = validate_bool("align_corners", self.align_corners)
        if self.align_corners and self.mode != "linear":
            raise FastconvError(f"align_corners=True needs linear interpolation, not mode={self.mode!r}")
        if self.output_size is not None:
            if self.scale_factor is not None:
                raise FastconvError(
                    f"give scale_factor={self.scale_factor} or output_size={self.output_size}, not both"
                )
            self.output_size = validate_per_axis("output_size", self.output_size, self.rank)
            return
        factors = 2 if self.scale_factor is None else self.scale_factor
        factors = factors if isinstance(factors, tuple | list) else (factors,) * self.rank
        if len(factors) != self.rank:
            raise FastconvError(f"scale_factor must be one number or {self.rank} of them, not {self.scale_factor!r}")
        self.scale_factor = tuple(validate_float("scale_factor", factor, 1e-6, 1e6) for factor in factors)

    def get_output_sizes(self, shape: Shape) -> Shape:
        if isinstance(self.output_size, tuple):
            return self.output_size
        sizes = tuple(math.floor(size) for size in np.multiply(shape[1:], np.asarray(self.scale_factor)))
        if min(sizes) < 1:
            raise ShapeError(f"scale_factor={self.scale_factor} leaves no output")
        return sizes

    def get_axis_maps(self, shape: Shape) -> tuple[AxisMap, ...]:
        output_sizes = self.get_output_sizes(shape)
        steps = np.divide(shape[1:], output_sizes) if self.scale_factor is None else 1 / np.asarray(self.scale_factor)
        return tuple(map(self._make_axis_map, shape[1:], output_sizes, steps, strict=True))

    def _make_axis_map(self, input_size: int, output_size: int, step: float) -> AxisMap:
        """`step` is the distance in the input between two outputs."""
        outputs = np.arange(output_size)
        if self.mode != "linear":  # in float32, as PyTorch rounds
            centres = outputs.astype(np.float32) + np.float32(0.5 if self.mode == "nearest-exact" else 0)
            return make_selection(input_size, np.minimum((centres * np.float32(step)).astype(int), input_size - 1))
        if output_size == input_size:
            return make_selection(input_size)
        if self.align_corners:
            positions = outputs * (input_size - 1) / max(1, output_size - 1)
        else:
            positions = np.clip((outputs + 0.5) * step - 0.5, 0, input_size - 1)
        lower = positions.astype(np.int64)
        indices = np.stack([lower, np.minimum(lower + 1, input_size - 1)], 1)
        return AxisMap(input_size, indices, np.stack([1 - (positions - lower), positions - lower], 1))

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        """Resize where the factors are integers. With others, runtimes differ in how they round a position."""
        shape = operands.input_shape
        factors = np.divide(self.get_output_sizes(shape), shape[1:])
        if (factors % 1).any() or (self.scale_factor is not None and (factors != self.scale_factor).any()):
            return emit_onnx_axis_maps(writer, operands.input, self.get_axis_maps(shape))
        inputs = operands.input, "", writer.add_constant([1, 1, *factors])
        if self.mode == "linear":
            transform = "align_corners" if self.align_corners else "half_pixel"
            return writer.add_node("Resize", *inputs, mode="linear", coordinate_transformation_mode=transform)
        return writer.add_node("Resize", *inputs, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@register_layer("Upsample2D", UPSAMPLE_SETTINGS)
class Upsample2D(Upsample):
    """(C, H, W) -> (C, H * scale_factor, W * scale_factor)."""


@register_layer("Upsample1D", UPSAMPLE_SETTINGS)
class Upsample1D(Upsample):
    """(C, T) -> (C, T * scale_factor)."""

    rank = 1


@dataclass(eq=False)
class AdaptiveAvgPool(Resampling):
    """The means of PyTorch's windows, which cover an input of any size with `output_size` outputs.

    None in `output_size` keeps that axis as it is.
    """

    output_size: int | tuple[int | None, ...] = 1

    def check(self) -> None:
        given = self.output_size if isinstance(self.output_size, tuple | list) else (self.output_size,) * self.rank
        sizes = validate_per_axis("output_size", [1 if size is None else size for size in given], self.rank)
        self.output_size = tuple(entry and size for entry, size in zip(given, sizes, strict=True))

    def get_output_sizes(self, shape: Shape) -> Shape:
        assert isinstance(self.output_size, tuple)
        return tuple(size or input_size for size, input_size in zip(self.output_size, shape[1:], strict=True))

    def get_axis_maps(self, shape: Shape) -> tuple[AxisMap, ...]:
        axis_maps = []
        for input_size, output_size in zip(shape[1:], self.get_output_sizes(shape), strict=True):
            starts = np.arange(output_size) * input_size // output_size
            stops = np.array([ceil_div((index + 1) * input_size, output_size) for index in range(output_size)])
            axis_maps.append(make_window_means(input_size, starts, stops))
        return tuple(axis_maps)

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        output_sizes = self.get_output_sizes(operands.input_shape)
        if max(output_sizes) == 1:
            return writer.add_node("GlobalAveragePool", operands.input)
        windows, remainders = np.divmod(operands.input_shape[1:], output_sizes)
        if remainders.any():
            return emit_onnx_axis_maps(writer, operands.input, self.get_axis_maps(operands.input_shape))
        return writer.add_node("AveragePool", operands.input, kernel_shape=windows.tolist(), strides=windows.tolist())


@register_layer("AdaptiveAvgPool2D", {"output_size": "output_size"})
class AdaptiveAvgPool2D(AdaptiveAvgPool):
    """(C, H, W) -> (C, *output_size)."""


@register_layer("AdaptiveAvgPool1D", {"output_size": "output_size"})
class AdaptiveAvgPool1D(AdaptiveAvgPool):
    """(C, T) -> (C, output_size)."""

    rank = 1
