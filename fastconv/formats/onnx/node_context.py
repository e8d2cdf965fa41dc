"""The inputs and attributes of one ONNX node, and the registry of operator converters."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.importing.builder import Constant, GraphBuilder
from fastconv.formats.importing.views import Array, View

type AttributeValue = Any  # a number, a string, a list of either, or an array
type Converter = Callable[[NodeContext], View | list[View]]

CONVERTERS: dict[str, Converter] = {}  # by operator


class BatchForm(Enum):
    """Where a tensor has its batch. A View does not show it, and exporters move it only between two operators."""

    FIRST_AXIS = auto()
    SECOND_AXIS = auto()  # after a unit axis, so that tf2onnx's Reshape can copy sizes to other axes
    FLATTENED = auto()  # with all other axes, for the Gather that PyTorch makes of as_strided


@dataclass
class NodeContext:
    """One ONNX node. Its converter pops the attributes that it supports; any that remain are rejected."""

    builder: GraphBuilder
    operator: str
    description: str
    inputs: list[View | Constant | None]
    output_count: int
    attributes: dict[str, AttributeValue]
    opset: int
    batch_size: int  # the one that the model's constants assume
    consumers: list[str]  # the operators that read the output
    has_computed_sizes: bool  # some input is computed from a tensor's shape
    is_sole_consumer: bool  # of its inputs that are not constants
    input_form: BatchForm  # of the first input
    output_form: BatchForm = BatchForm.FIRST_AXIS

    def get_view(self, index: int = 0) -> View:
        if not isinstance(value := self.inputs[index], View):
            raise FastconvError(f"a constant as input {index} is not supported")
        return value

    def get_constant(self, index: int) -> Constant:
        if index >= len(self.inputs) or not isinstance(value := self.inputs[index], Constant):
            raise FastconvError(f"input {index} must be a constant")
        return value

    def get_array(self, index: int, default: AttributeValue = None) -> Array:
        return self.get_constant(index).array if default is None or self.has_input(index) else np.asarray(default)

    def get_scalar(self, index: int, default: float | None = None) -> float:
        array = self.get_array(index, default)
        if array.size != 1:
            raise FastconvError(f"input {index} must be one number, not of shape {array.shape}")
        return float(array.item())

    def has_input(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def pop_attribute_or_input(self, name: str, index: int, default: AttributeValue = None) -> AttributeValue:
        """The attribute `name`, which became input `index` in a later opset."""
        return self.get_array(index, self.attributes.pop(name, default)).tolist()

    def require_attribute(self, name: str, expected: AttributeValue) -> None:
        """Pop the attribute `name`, which must be absent or equal to `expected`."""
        value = self.attributes.pop(name, expected)
        if np.any(np.asarray(value) != expected):
            raise FastconvError(f"{name}={value!r} is not supported")


def register_converter(*operators: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register
