"""How a plan reads the caller's samples: in place where it can, else from a float32 copy."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv.compiler.request import InputSpec
from fastconv.errors import ShapeError
from fastconv.graph import Preprocessing, Shape

IN_PLACE_DTYPES = {np.dtype(name): name for name in ("uint8", "float32", "float64")}
MAX_FLOAT32_OFFSET = 4096  # past this, rounding a raw value to float32 moves the graph's input by over 2e-4


class SampleAdapter:
    """Large offsets are applied in float64, by subtracting `centres` in the copy. The plan does `preprocessing`."""

    def __init__(self, input_shape: Shape, preprocessing: Preprocessing) -> None:
        self.input_shape = input_shape
        self.preprocessing = preprocessing
        self._centres: NDArray[np.float64] | None = None
        scale, offset = np.broadcast_arrays(np.ravel(preprocessing.scale), np.ravel(preprocessing.offset))
        is_large = (np.abs(offset) > MAX_FLOAT32_OFFSET) & (scale != 0)
        if is_large.any():
            self._centres = np.where(is_large, -offset / np.where(is_large, scale, 1), 0)
            self.preprocessing = replace(preprocessing, offset=tuple(np.where(is_large, 0, offset)))

    def is_readable(self, x: NDArray[Any]) -> bool:
        return self._centres is None and x.dtype in IN_PLACE_DTYPES and x.flags.aligned

    def convert_samples(self, x: NDArray[Any]) -> NDArray[np.float32]:
        """The copy that a plan reads in place of samples that are not readable."""
        if self._centres is None:
            return x.astype(np.float32, order="C")
        return np.subtract(x, self._centres.reshape(-1, *[1] * (x.ndim - 2)), out=np.empty(x.shape, np.float32))

    def get_input_spec(self, x: NDArray[Any]) -> InputSpec:
        """For samples that are not readable, that of their copy."""
        shape = x.shape[1:]
        if shape not in (self.input_shape, self.preprocessing.raw_shape):
            raise ShapeError(f"the model takes samples of shape {self.input_shape}, not {shape}")
        is_readable = self.is_readable(x)
        if is_readable and not x.flags.c_contiguous:
            return InputSpec(IN_PLACE_DTYPES[x.dtype], shape, tuple(stride // x.itemsize for stride in x.strides))
        strides = tuple(math.prod(shape[axis:]) for axis in range(len(shape) + 1))
        return InputSpec(IN_PLACE_DTYPES[x.dtype] if is_readable else "float32", shape, strides)
