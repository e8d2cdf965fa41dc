"""Linear maps along one spatial axis: interpolation, adaptive pooling, slicing and padding from the image itself."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastconv.graph.onnx_writer import OnnxWriter


class AxisMap(NamedTuple):
    """output[i] = sum(weights[i] * input[indices[i]]). Both arrays are (output_size, taps); a weight may be zero."""

    input_size: int
    indices: NDArray[np.int64]
    weights: NDArray[np.float64]

    @property
    def output_size(self) -> int:
        return len(self.indices)

    @property
    def is_selection(self) -> bool:
        """Whether each output is a copy of one input."""
        return self.indices.shape[1] == 1 and bool((self.weights == 1).all())

    @property
    def is_identity(self) -> bool:
        return self.is_selection and np.array_equal(self.indices[:, 0], np.arange(self.input_size))


def make_selection(input_size: int, indices: ArrayLike | None = None) -> AxisMap:
    """output[i] = input[indices[i]]. By default it is the identity."""
    column = np.asarray(np.arange(input_size) if indices is None else indices, np.int64)[:, None]
    return AxisMap(input_size, column, np.ones(column.shape))


def make_window_means(
    input_size: int, starts: NDArray[np.int64], stops: NDArray[np.int64], divisors: ArrayLike | None = None
) -> AxisMap:
    """output[i] = sum(input[starts[i]:stops[i]]) / divisors[i]. By default each divisor is its window's length."""
    indices = starts[:, None] + np.arange((stops - starts).max())
    weights = (indices < stops[:, None]) / np.reshape(stops - starts if divisors is None else divisors, (-1, 1))
    return AxisMap(input_size, np.minimum(indices, stops[:, None] - 1), weights)


def emit_onnx_axis_maps(writer: OnnxWriter, x: str, axis_maps: tuple[AxisMap, ...]) -> str:
    """One map for each spatial axis, as Gather nodes and weighted sums."""
    for index, axis_map in enumerate(axis_maps):
        axis = 2 + index
        if axis_map.is_identity:
            continue
        if axis_map.is_selection:
            x = writer.add_node("Gather", x, writer.add_int64_constant(axis_map.indices[:, 0]), axis=axis)
            continue
        taps = writer.add_node("Gather", x, writer.add_int64_constant(axis_map.indices), axis=axis)
        weights = axis_map.weights.reshape(axis_map.weights.shape + (1,) * (len(axis_maps) - 1 - index))
        terms = writer.add_node("Mul", taps, writer.add_constant(weights))
        x = writer.add_node("ReduceSum", terms, writer.add_int64_constant([axis + 1]), keepdims=0)
    return x
