"""Transposed convolution: the adjoint of a convolution, which upsamples by its stride."""

import math
from dataclasses import dataclass

from fastconv.errors import FastconvError, ShapeError
from fastconv.graph.layer import SpatialLocality, check_groups, register_layer, validate_int
from fastconv.graph.onnx_writer import OnnxOperands, OnnxWriter
from fastconv.graph.parameter import Parameter, Shape
from fastconv.graph.weighted import FILTER_SETTINGS, Filters
from fastconv.graph.window import Sizes, check_rank, get_onnx_window_attributes, validate_per_axis
from fastconv.planning.geometry import WindowAxis, get_span

TRANSPOSED_SETTINGS = {**FILTER_SETTINGS, "groups": "groups", "output_padding": "output_padding"}


@dataclass(eq=False, kw_only=True)
class ConvTranspose(Filters):
    """`padding` crops the output, and `output_padding` extends its end, as in PyTorch.

    As in Keras, "same" gives `stride` times the input's size, and "valid" at least that.
    """

    output_padding: Sizes = 0
    groups: int = 1

    spatial_locality = SpatialLocality.GLOBAL  # its rule repeats only every `stride` outputs

    def check(self) -> None:
        super().check()
        self.output_padding = validate_per_axis("output_padding", self.output_padding, self.rank, minimum=0)
        self.groups = validate_int("groups", self.groups)
        if self.filters % self.groups:
            raise FastconvError(f"groups={self.groups} must divide filters={self.filters}")
        if self.padding == "causal" or (isinstance(self.padding, str) and any(self.output_padding)):
            raise FastconvError(f"padding={self.padding!r} with output_padding={self.output_padding} is not supported")

    def get_axes(self, shape: Shape) -> tuple[WindowAxis, ...]:
        """The axes of the convolution from this layer's output to its input. `pad_after` may be negative."""
        check_rank(shape, self.rank)
        settings = self.kernel_size, self.stride, self.dilation, self.output_padding
        axes = []
        for index, size in enumerate(shape[1:]):
            kernel_size, stride, dilation, extension = (setting[index] for setting in settings)  # type: ignore[index]
            overlap = get_span(kernel_size, dilation) - stride
            if isinstance(self.padding, str):
                total = overlap if self.padding == "same" else min(overlap, 0)
                before = max(total, 0) // 2
                after = total - before
            else:
                before, after = self.padding[index]  # type: ignore[index, misc]
            output_size = size * stride + overlap - before - after + extension
            if extension >= max(stride, dilation):
                raise ShapeError(
                    f"output_padding={self.output_padding} must be smaller than the stride or the dilation"
                )
            if output_size < 1:
                raise ShapeError(f"padding={self.padding} leaves no output")
            axes.append(WindowAxis(output_size, kernel_size, stride, dilation, before, after - extension, size))
        return tuple(axes)

    def output_shape(self, *shapes: Shape) -> Shape:
        return (self.filters, *(axis.input_size for axis in self.get_axes(shapes[0])))

    def declare(self, shape: Shape) -> dict[str, Parameter]:
        check_groups(self.groups, shape[0])
        weight_shape = (shape[0], self.filters // self.groups, *(axis.kernel_size for axis in self.get_axes(shape)))
        return self._declare_weight_and_bias(weight_shape, (self.filters,), float(math.prod(weight_shape[1:])))

    def connection_count(self, shape: Shape) -> int:
        bias_count = math.prod(self.output_shape(shape)) if self.bias else 0
        return self.parameters["weight"].weight_count * math.prod(shape[1:]) + bias_count

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        axes = self.get_axes(operands.input_shape)
        window = get_onnx_window_attributes([axis._replace(pad_after=max(0, axis.pad_after)) for axis in axes])
        window["output_padding"] = [max(0, -axis.pad_after) for axis in axes]
        inputs = [operands.input, *operands.parameters.values()]
        return writer.add_node("ConvTranspose", *inputs, group=self.groups, dilations=self.dilation, **window)


@register_layer("ConvTranspose2D", TRANSPOSED_SETTINGS)
class ConvTranspose2D(ConvTranspose):
    """(C, H, W) -> (filters, H', W'). The weight is (C, filters / groups, kh, kw)."""


@register_layer("ConvTranspose1D", TRANSPOSED_SETTINGS)
class ConvTranspose1D(ConvTranspose):
    """(C, T) -> (filters, T'). The weight is (C, filters / groups, k)."""

    rank = 1
