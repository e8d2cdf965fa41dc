"""Type aliases for functions that run both in the interpreter and in compiled code."""

from collections.abc import Callable
from typing import Any

type Array = Any  # a NumPy array. From Python, a public argument may be any array-like
type DType = Any  # a NumPy scalar type, such as np.float32
type Shape = tuple[int, ...]
type Rank = tuple[int, ...]  # its length is the rank: Numba knows a tuple's length at compile time
type IntPerAxis = Any  # an integer, or one for each spatial axis
type Padding = Any  # "same", "valid", an integer, or an integer or (before, after) for each spatial axis
type Connections = Any  # None, booleans of (out_channels, in_channels), or each output channel's input channels

type Implementation = Callable[..., Any]  # the function that an overload returns for Numba to compile
