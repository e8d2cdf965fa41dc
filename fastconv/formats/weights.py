"""A graph's parameters as named arrays."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fastconv.errors import FastconvError, ShapeError
from fastconv.formats.archive import NamedArrays
from fastconv.graph import Graph
from fastconv.graph.parameter import FLOAT32_MAX


def copy_weights(graph: Graph, order: Literal["C", "K"] = "C") -> NamedArrays:
    """Order "K" is faster for trained weights, which the executor stores transposed."""
    return {key: parameter.value.copy(order) for key, parameter in graph.parameters.items()}


def assign_weights(graph: Graph, weights: Mapping[str, ArrayLike], strict: bool = True) -> None:
    """Assigns nothing unless every array is valid. Without `strict`, missing and unexpected keys are ignored."""
    missing = [key for key in graph.parameters if key not in weights]
    unexpected = [key for key in weights if key not in graph.parameters]
    if strict and (missing or unexpected):
        raise FastconvError(f"the weights do not match the model: missing {missing[:5]}, unexpected {unexpected[:5]}")
    arrays = {key: np.asarray(weights[key]) for key in graph.parameters if key in weights}
    for key, array in arrays.items():
        if array.shape != graph.parameters[key].shape:
            raise ShapeError(f"{key!r} has shape {array.shape}, but the model needs {graph.parameters[key].shape}")
    check_finite(arrays)
    for key, array in arrays.items():
        graph.parameters[key].value = array


def check_finite(arrays: NamedArrays) -> None:
    """Raise unless every value is finite as a float32."""
    for key, array in arrays.items():
        if array.dtype.kind not in "iuf" or not -FLOAT32_MAX <= float(array.min()) <= float(array.max()) <= FLOAT32_MAX:
            raise FastconvError(f"{key!r} holds values that are not finite real numbers")
