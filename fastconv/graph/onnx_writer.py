"""The interface through which a layer emits its ONNX nodes. formats/onnx/exporter.py implements it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastconv.graph.parameter import Shape

type OnnxAttribute = int | float | str | Sequence[int]


class OnnxOperands(NamedTuple):
    """The ONNX tensor names of one use of a layer. Inputs have the shape (batch, *sample shape)."""

    inputs: list[str]
    parameters: dict[str, str]  # the float32 ones by role, in declaration order
    input_shapes: list[Shape]  # of one sample

    @property
    def input(self) -> str:
        return self.inputs[0]

    @property
    def input_shape(self) -> Shape:
        return self.input_shapes[0]


class OnnxWriter(Protocol):
    """Appends to an ONNX graph of opset 13. Each method returns the name of the tensor that it adds."""

    @abstractmethod
    def add_node(self, operator: str, *inputs: str, **attributes: OnnxAttribute) -> str: ...

    @abstractmethod
    def add_constant(self, value: ArrayLike, dtype: type = np.float32) -> str: ...

    def add_int64_constant(self, value: ArrayLike) -> str:
        return self.add_constant(value, np.int64)

    def add_reshape(self, x: str, shape: Shape) -> str:
        """In `shape`, 0 keeps the size of an axis and -1 infers it."""
        return self.add_node("Reshape", x, self.add_int64_constant(shape))

    def add_pad(self, x: str, margins: Sequence[tuple[int, int]], value: float = 0.0, mode: str = "constant") -> str:
        """`margins` has (before, after) for each spatial axis. Adds no node if all are zero."""
        if not np.any(margins):
            return x
        pads = self.add_int64_constant(np.transpose([(0, 0), (0, 0), *margins]).ravel())
        if mode != "constant":
            return self.add_node("Pad", x, pads, mode=mode)
        return self.add_node("Pad", x, pads, self.add_constant(value))
