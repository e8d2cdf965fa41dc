"""Converting and validating a kernel's array arguments.

The public kernels are written once, in Python that Numba can compile. Each step that depends on a type has a function
for the interpreter and, below it, an overload for compiled code.
"""

import ctypes
import operator

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

from fastconv.kernels.drivers.packing import DTYPES, UINT8_CODE, Dims, TensorView
from fastconv.kernels.errors import ArgumentError, ArgumentShapeError
from fastconv.kernels.type_aliases import Array, DType, Implementation, Rank, Shape
from fastconv.runtime.type_aliases import NumbaType

RANK_2, RANK_3, RANK_4, RANK_6 = ((0,) * rank for rank in (2, 3, 4, 6))

_DTYPE_CODES = {np.dtype(dtype): code for code, dtype in enumerate(DTYPES)} | {np.dtype(bool): UINT8_CODE}
_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
_OBJECT_HEADER_BYTES = object.__basicsize__
_word_from_address = ctypes.c_ssize_t.from_address
_WRONG_RANK = "{} must have {} dimensions, got shape {}"
_NOT_REAL = "{} must hold real numbers, got dtype {}"


def is_none_type(numba_type: NumbaType) -> bool:
    return numba_type is None or isinstance(numba_type, types.NoneType | types.Omitted)


def get_address(array: Array | None) -> int:
    """array.ctypes.data at a fifth of its cost, or 0 for None. NumPy's C API stores it after the object's header."""
    return 0 if array is None else _word_from_address(id(array) + _OBJECT_HEADER_BYTES).value


@overload(get_address, strict=False)
def _overload_get_address(array: NumbaType) -> Implementation:
    return (lambda array: 0) if is_none_type(array) else lambda array: np.int64(array.ctypes.data)


def as_real_array(value: Array | None, name: str) -> Array:
    """An aligned array of a dtype that the drivers can read, or None for None."""
    if value is None:
        return None
    array = np.asarray(value)
    if array.dtype in _DTYPE_CODES and array.flags.aligned:
        return array
    if array.dtype.kind not in "biuf":
        raise ArgumentError(_NOT_REAL, name, array.dtype)
    if array.dtype.kind == "f":
        return array.astype(np.float32 if array.itemsize <= 4 else np.float64)
    return array.astype(array.dtype.newbyteorder("="))


@overload(as_real_array, strict=False)
def _overload_as_real_array(value: NumbaType, name: NumbaType) -> Implementation:
    if is_none_type(value):
        return lambda value, name: None
    element_type = getattr(value, "dtype", value)
    if not isinstance(element_type, types.Complex):
        return lambda value, name: np.asarray(value)
    dtype_name = str(element_type)

    def raise_error(value: Array, name: str) -> Array:
        if len(name):
            raise ArgumentError(_NOT_REAL, name, dtype_name)
        return np.zeros(np.shape(value))

    return raise_error


def get_compute_dtype(arrays: tuple[Array | None, ...]) -> DType:
    """float32 if there is a floating-point array and all of those are float32; otherwise float64."""
    dtype: DType = np.float64
    for array in arrays:
        if array is not None:
            if array.dtype == _FLOAT32:
                dtype = np.float32
            elif array.dtype == _FLOAT64:
                return np.float64
    return dtype


@overload(get_compute_dtype, strict=False)
def _overload_get_compute_dtype(arrays: NumbaType) -> Implementation:
    dtype = get_compute_dtype(tuple(np.empty(0, str(array.dtype)) for array in arrays if not is_none_type(array)))
    return lambda arrays: dtype


def validate_rank(shape: Shape, rank: Rank, name: str) -> Shape:
    """Returns `shape` as a tuple of integers."""
    if len(shape) != len(rank):
        raise ArgumentShapeError(_WRONG_RANK, name, len(rank), tuple(shape))
    return tuple(map(operator.index, shape))


@overload(validate_rank, strict=False)
def _overload_validate_rank(shape: NumbaType, rank: NumbaType, name: NumbaType) -> Implementation:
    if len(shape) == len(rank):
        return lambda shape, rank, name: shape

    def raise_error(shape: Shape, rank: Rank, name: str) -> Shape:
        if len(name):
            raise ArgumentShapeError(_WRONG_RANK, name, len(rank), shape)
        return rank

    return raise_error


def validate_shape(array: Array | None, shape: Shape, name: str) -> None:
    """None is valid."""
    if array is not None and array.shape != shape:
        raise ArgumentShapeError("{} must have shape {}, got {}", name, shape, array.shape)


@overload(validate_shape, strict=False)
def _overload_validate_shape(array: NumbaType, shape: NumbaType, name: NumbaType) -> Implementation:
    return (lambda array, shape, name: None) if is_none_type(array) else validate_shape


def expand_to_nchw(values: Shape, fill_value: int) -> Dims:
    """A shape or strides on the axes (N, C, H, W): (N, C, T) is one row, and a matrix is one plane."""
    if len(values) == 3:
        return values[0], values[1], fill_value, values[2]
    if len(values) == 2:
        return fill_value, fill_value, values[0], values[1]
    return values[0], values[1], values[2], values[3]


@overload(expand_to_nchw, strict=False)
def _overload_expand_to_nchw(values: NumbaType, fill_value: NumbaType) -> Implementation:
    if len(values) == 3:
        return lambda values, fill_value: (values[0], values[1], fill_value, values[2])
    if len(values) == 2:
        return lambda values, fill_value: (fill_value, fill_value, values[0], values[1])
    return lambda values, fill_value: (values[0], values[1], values[2], values[3])


def squeeze_to_rank(shape: Shape, rank: Rank) -> Shape:
    """The inverse of `expand_to_nchw`, for ranks 3 and 4."""
    return shape if len(rank) == 4 else (shape[0], shape[1], shape[3])


@overload(squeeze_to_rank, strict=False)
def _overload_squeeze_to_rank(shape: NumbaType, rank: NumbaType) -> Implementation:
    return (lambda shape, rank: shape) if len(rank) == 4 else lambda shape, rank: (shape[0], shape[1], shape[3])


def make_view(array: Array, rank: Rank, name: str) -> TensorView:
    """The view does not keep the array alive."""
    shape = array.shape
    strides = array.strides
    if len(shape) != len(rank):
        raise ArgumentShapeError(_WRONG_RANK, name, len(rank), shape)
    if len(shape) != 4:
        shape = expand_to_nchw(shape, 1)
        strides = expand_to_nchw(strides, 0)
    # TensorView(...) would cost a Python call, which matters for small arrays.
    return tuple.__new__(TensorView, (get_address(array), _DTYPE_CODES[array.dtype], shape, strides))


@overload(make_view, strict=False)
def _overload_make_view(array: NumbaType, rank: NumbaType, name: NumbaType) -> Implementation:
    dtype_code = _DTYPE_CODES[np.dtype(str(array.dtype))]

    def make_view_compiled(array: Array, rank: Rank, name: str) -> TensorView:
        shape = expand_to_nchw(validate_rank(array.shape, rank, name), 1)
        strides = expand_to_nchw(validate_rank(array.strides, rank, name), 0)
        return TensorView(get_address(array), dtype_code, shape, strides)

    return make_view_compiled


def as_contiguous(array: Array | None, dtype: DType) -> Array:
    """`array` in C order and `dtype`, copied only if necessary, or None for None."""
    return None if array is None else np.asarray(array, dtype, "C")


@overload(as_contiguous, strict=False)
def _overload_as_contiguous(array: NumbaType, dtype: NumbaType) -> Implementation:
    if is_none_type(array) or (array.layout == "C" and array.dtype == dtype.dtype):
        return lambda array, dtype: array

    def copy_array(array: Array, dtype: DType) -> Array:
        contiguous = np.empty(array.shape, dtype)
        copy_elements(contiguous, array)
        return contiguous

    return copy_array


@register_jitable
def copy_elements(dst: Array, src: Array) -> None:
    """dst[...] = src for compiled code, where that statement takes seconds to compile."""
    flat_dst = dst.flat
    for index, value in enumerate(src.flat):
        flat_dst[index] = value
