"""Where each parameter is in the flat array of weights. Gradients and the optimizer's moments have the same layout."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastconv.compiler.program import round_up_to_lanes
from fastconv.graph import Graph, Parameter, WeightLayout
from fastconv.runtime.cpu import LANES


class StoredMatrix(NamedTuple):
    """A parameter as a matrix whose rows are padded with zeros to whole vectors."""

    offset: int
    row_count: int
    column_count: int
    is_transposed: bool

    @property
    def stride(self) -> int:
        return round_up_to_lanes(self.column_count)

    @property
    def size(self) -> int:
        return self.row_count * self.stride

    def get_view(self, elements: NDArray[np.float32], parameter: Parameter) -> NDArray[np.float32]:
        """The matrix at the start of `elements` in the parameter's own shape, without a copy."""
        matrix = elements[: self.size].reshape(self.row_count, -1)[:, : self.column_count]
        return (matrix.T if self.is_transposed else matrix).reshape(parameter.shape)


class ParameterLayout:
    """A layer's float32 parameters are consecutive, in the order of their declaration."""

    def __init__(self, graph: Graph) -> None:
        self.matrices: dict[Parameter, StoredMatrix] = {}
        self.size = 0
        for layer in graph.layers.values():
            for parameter in layer.parameters.values():
                if parameter.dtype is np.float32:
                    self._append(parameter, layer.weight_layout)
        self.size += LANES  # a vector may reach past the last matrix

    def _append(self, parameter: Parameter, layout: WeightLayout) -> None:
        size = math.prod(parameter.shape)
        match layout:
            case WeightLayout.FLAT:
                matrix = StoredMatrix(self.size, 1, size, False)
            case WeightLayout.ROW_MAJOR:
                matrix = StoredMatrix(self.size, parameter.shape[0], size // parameter.shape[0], False)
            case WeightLayout.OUTPUT_INNERMOST:
                matrix = StoredMatrix(self.size, size // parameter.shape[0], parameter.shape[0], True)
        self.matrices[parameter] = matrix
        self.size += matrix.size
