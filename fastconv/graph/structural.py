"""Layers that flatten, pad or concatenate their inputs."""

import math
from dataclasses import KW_ONLY, dataclass

from fastconv.errors import FastconvError, ShapeError
from fastconv.graph.arithmetic import Add  # noqa: F401 (released pickles name it in this module)
from fastconv.graph.layer import Layer, SpatialLocality, register_layer, validate_choice, validate_float
from fastconv.graph.onnx_writer import OnnxOperands, OnnxWriter
from fastconv.graph.padding import COPYING_MODES, check_margins, emit_onnx_padding
from fastconv.graph.parameter import Shape
from fastconv.graph.window import Margins, Padding, parse_margins


@register_layer("Flatten")
class Flatten(Layer):
    """(C, H, W) -> (C * H * W,), in row-major order."""

    def output_shape(self, *shapes: Shape) -> Shape:
        return (math.prod(shapes[0]),)

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Flatten", operands.input)


@register_layer("Pad", {"padding": "padding", "value": "value", "mode": "mode"})
@dataclass(eq=False)
class Pad(Layer):
    """Pad the spatial axes. `padding` is a number, or a number or a pair for each axis.

    `mode` is "constant", which pads with `value`, or "reflect", "replicate" or "circular".
    """

    padding: Padding
    value: float = 0.0
    _: KW_ONLY
    mode: str = "constant"

    @property
    def spatial_locality(self) -> SpatialLocality:  # type: ignore[override]
        return SpatialLocality.GLOBAL if self.mode == "circular" else SpatialLocality.LOCAL

    def check(self) -> None:
        self.value = validate_float("value", self.value)
        validate_choice("mode", self.mode, ("constant", *COPYING_MODES))
        if self.value and self.mode != "constant":
            raise FastconvError(f'value={self.value} needs mode="constant", not {self.mode!r}')

    def get_margins(self, shape: Shape) -> Margins:
        if len(shape) == 1:
            raise ShapeError(f"padding={self.padding!r} needs samples of (channels, time) or (channels, height, width)")
        try:
            return parse_margins(self.padding, len(shape) - 1)
        except FastconvError as error:
            raise ShapeError(str(error)) from None

    def output_shape(self, *shapes: Shape) -> Shape:
        channels, *sizes = shapes[0]
        margins = self.get_margins(shapes[0])
        check_margins(self.mode, sizes, margins)
        return (channels, *(before + size + after for size, (before, after) in zip(sizes, margins, strict=True)))

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        margins = self.get_margins(operands.input_shape)
        if self.mode == "constant":
            return writer.add_pad(operands.input, margins, self.value)
        return emit_onnx_padding(writer, operands, self.mode, margins)


@register_layer("Concat")
class Concat(Layer):
    """The inputs concatenated along their first axis: their features or channels."""

    has_multiple_inputs = True
    spatial_locality = SpatialLocality.LOCAL

    def output_shape(self, *shapes: Shape) -> Shape:
        spatial_shapes = {shape[1:] for shape in shapes}
        if len(spatial_shapes) > 1:
            raise ShapeError(f"the shapes may differ only in their first axis, but end in {sorted(spatial_shapes)}")
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Concat", *operands.inputs, axis=1)
