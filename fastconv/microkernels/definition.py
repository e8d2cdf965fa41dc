"""The microkernel interface.

A microkernel is a serial `@njit` function of pointers and scalars, generic in float32 and float64. Its work is a
number of independent work items, and its last two parameters, `start` and `stop`, select a range of them. The result
is bitwise identical for any partition of the items. A microkernel checks no bounds, so its `access_ranges`
attribute, a plain Python function, states which memory it may read or write. The dependencies between tasks are
derived from these ranges.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NamedTuple, get_origin

import numpy as np
from numba import typeof, types
from numpy.typing import NDArray

from fastconv.runtime.jit import get_function_address, jit_internal
from fastconv.runtime.type_aliases import NumbaType

type Microkernel = Any  # a Numba dispatcher with an `access_ranges` attribute
type Pointer = Any  # a pointer in compiled code; in `access_ranges`, the buffer reference or array that stands for it
type Annotation = Any  # int, float, bool, one of the pointers below, or a tuple or NamedTuple of those
type AxisOffsets = NDArray[np.integer] | tuple[int, int]  # explicit offsets, or (count, stride)

# get_numba_type reads the metadata, which is the element type that an execution plan passes.
FloatPointer = Annotated[Pointer, types.float32]
DoublePointer = Annotated[Pointer, types.float64]
IndexPointer = Annotated[Pointer, types.int64]


def get_numba_type(annotation: Annotation) -> NumbaType:
    if annotation in (int, float, bool):
        return typeof(annotation())
    if get_origin(annotation) is Annotated:
        return types.CPointer(annotation.__metadata__[0])
    if get_origin(annotation) is tuple:
        return types.BaseTuple.from_types([get_numba_type(field) for field in annotation.__args__])
    field_types = [get_numba_type(field) for field in annotation.__annotations__.values()]
    return types.BaseTuple.from_types(field_types, annotation)


@functools.cache
def get_argument_types(kernel: Microkernel) -> tuple[NumbaType, ...]:
    """The Numba types of a microkernel's parameters, without `start` and `stop`."""
    parameters = inspect.signature(kernel.py_func).parameters.values()
    return tuple(get_numba_type(parameter.annotation) for parameter in parameters)[:-2]


def compile_microkernel(kernel: Microkernel) -> int:
    """Compile or load a microkernel for the argument types that an execution plan passes, and return its address."""
    return get_function_address(kernel, (*get_argument_types(kernel), types.int64, types.int64))


class AccessRange(NamedTuple):
    """The elements pointer[low:high]. `is_write` is true for a read-modify-write too."""

    pointer: Pointer
    low: int
    high: int
    is_write: bool = False

    def mark_written(self, is_write: bool = True) -> AccessRange:
        return AccessRange(self.pointer, self.low, self.high, is_write)


def get_access_range(pointer: Pointer, width: int, *axes: AxisOffsets) -> AccessRange:
    """The range that covers `width` contiguous elements at every sum of one offset from each of `axes`."""
    low = 0
    high = width
    for axis in axes:
        if isinstance(axis, np.ndarray):
            bounds = (int(axis.min()), int(axis.max())) if len(axis) else None
        else:
            count, stride = axis
            bounds = (0, (count - 1) * stride) if count else None
        if bounds is None:
            return AccessRange(pointer, 0, 0)
        low += min(bounds)
        high += max(bounds)
    return AccessRange(pointer, low, high)


def get_contiguous_ranges(size: int, *read: Pointer, written: Iterable[Pointer] = ()) -> list[AccessRange]:
    """The first `size` elements of each pointer."""
    read_ranges = [AccessRange(pointer, 0, size) for pointer in read]
    return read_ranges + [AccessRange(pointer, 0, size, True) for pointer in written]


def microkernel(
    access_ranges: Callable[..., list[AccessRange]], *variant: object
) -> Callable[[Callable[..., None]], Microkernel]:
    """The decorator that defines a microkernel. `variant` lists the constants that the function closes over.

    `access_ranges` takes the microkernel's arguments, with `item_count` instead of `start` and `stop`.
    """

    def decorate(function: Callable[..., None]) -> Microkernel:
        kernel = jit_internal(function, *variant)
        kernel.access_ranges = access_ranges
        return kernel

    return decorate
