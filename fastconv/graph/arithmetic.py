"""Elementwise arithmetic on several inputs, with broadcasting."""

import itertools
from typing import ClassVar

from fastconv.errors import ShapeError
from fastconv.graph.layer import Layer, SpatialLocality, register_layer
from fastconv.graph.onnx_writer import OnnxOperands, OnnxWriter
from fastconv.graph.parameter import Shape


class Arithmetic(Layer):
    """An axis of size 1 broadcasts. So does a flat input, which has a value for each channel: (C,) is (C, 1, 1)."""

    onnx_operator: ClassVar[str]

    has_multiple_inputs = True
    spatial_locality = SpatialLocality.ELEMENTWISE

    def output_shape(self, *shapes: Shape) -> Shape:
        sizes_by_axis = [set(sizes) for sizes in itertools.zip_longest(*shapes, fillvalue=1)]
        if len({len(shape) for shape in shapes} - {1}) > 1 or any(len(sizes - {1}) > 1 for sizes in sizes_by_axis):
            raise ShapeError("the shapes must be equal, or broadcast: along each axis their sizes must be equal or 1")
        return tuple(map(max, sizes_by_axis))

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        rank = max(map(len, operands.input_shapes))
        result, *others = (
            name
            if len(shape) == rank
            else writer.add_node("Unsqueeze", name, writer.add_int64_constant(range(2, rank + 1)))
            for name, shape in zip(operands.inputs, operands.input_shapes, strict=True)
        )
        for other in others:
            result = writer.add_node(self.onnx_operator, result, other)
        return result


@register_layer("Add")
class Add(Arithmetic):
    """The sum of the inputs."""

    onnx_operator = "Add"


@register_layer("Subtract")
class Subtract(Arithmetic):
    """The first input minus the others."""

    onnx_operator = "Sub"


@register_layer("Multiply")
class Multiply(Arithmetic):
    """The product of the inputs."""

    onnx_operator = "Mul"
