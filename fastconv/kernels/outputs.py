"""A kernel's destination array: a new one, or the caller's `out`."""

import math

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

from fastconv.kernels.arrays import as_contiguous, copy_elements, get_address, is_none_type, validate_shape
from fastconv.kernels.errors import ArgumentError
from fastconv.kernels.type_aliases import Array, DType, Implementation, Shape
from fastconv.runtime.cpu import CACHE_LINE_BYTES
from fastconv.runtime.type_aliases import NumbaType

# In elements. NumPy does not align arrays to a cache line, so every vector store would span two.
MIN_ALIGNED_SIZE = 1 << 16
_INVALID_OUT = "out must be a writable array of {}, got {}"
_OVERLAPPING_OUT = "out overlaps an input in memory; pass a separate array, or out=None"


def prepare_dst(out: Array | None, shape: Shape, dtype: DType, inputs: tuple[Array | None, ...]) -> Array:
    """A contiguous array to compute into, which is `out` if possible. Pass it to `finalize_dst` afterwards."""
    if out is None:
        size = math.prod(shape)
        if size < MIN_ALIGNED_SIZE:
            return np.empty(shape, dtype)
        buffer = np.empty(size + CACHE_LINE_BYTES // 4, dtype)
        return np.ndarray(shape, dtype, buffer, -get_address(buffer) % CACHE_LINE_BYTES)
    if not isinstance(out, np.ndarray) or out.dtype != dtype:
        raise ArgumentError(_INVALID_OUT, np.dtype(dtype), getattr(out, "dtype", type(out).__name__))
    if not out.flags.writeable:
        raise ArgumentError(_INVALID_OUT, np.dtype(dtype), "a read-only array")
    validate_shape(out, shape, "out")
    for array in inputs:
        if array is not None and np.may_share_memory(out, array) and np.shares_memory(out, array):
            raise ArgumentError(_OVERLAPPING_OUT)
    return out if out.flags.c_contiguous and out.flags.aligned else np.empty(shape, dtype)


@overload(prepare_dst, strict=False)
def _overload_prepare_dst(out: NumbaType, shape: NumbaType, dtype: NumbaType, inputs: NumbaType) -> Implementation:
    if is_none_type(out):
        return lambda out, shape, dtype, inputs: np.empty(shape, dtype)
    is_contiguous = getattr(out, "layout", None) == "C"
    dtype_name = str(dtype.dtype)
    type_name = str(out)

    def prepare_dst_compiled(out: Array, shape: Shape, dtype: DType, inputs: tuple[Array, ...]) -> Array:
        validate_shape(out, shape, "out")
        if _has_overlap(out, inputs):
            raise ArgumentError(_OVERLAPPING_OUT)
        return as_contiguous(out, dtype) if is_contiguous else np.empty(shape, dtype)

    def raise_error(out: Array, shape: Shape, dtype: DType, inputs: tuple[Array, ...]) -> Array:
        validate_shape(out, shape, "out")
        if len(dtype_name):
            raise ArgumentError(_INVALID_OUT, dtype_name, type_name)
        return np.empty(shape, dtype)

    return prepare_dst_compiled if _is_valid_out_type(out, dtype.dtype, len(shape)) else raise_error


def finalize_dst(dst: Array, out: Array | None) -> Array:
    """The kernel's result. If `dst` is a temporary in place of `out`, it is copied there."""
    if out is None or out is dst:
        return dst
    out[...] = dst
    return out


@overload(finalize_dst, strict=False)
def _overload_finalize_dst(dst: NumbaType, out: NumbaType) -> Implementation:
    if not _is_valid_out_type(out, dst.dtype, dst.ndim) or out.layout == "C":
        return lambda dst, out: dst

    def copy_to_out(dst: Array, out: Array) -> Array:
        copy_elements(out, dst)
        return out

    return copy_to_out


def _is_valid_out_type(out: NumbaType, dtype: NumbaType, ndim: int) -> bool:
    return isinstance(out, types.Array) and out.mutable and out.dtype == dtype and out.ndim == ndim


@register_jitable
def _get_byte_bounds(array: Array) -> tuple[int, int]:
    start = stop = get_address(array)
    # The extra axis makes the tuples iterable for rank 0. Numba's zip has no `strict`.
    for size, stride in zip(array.shape + (1,), array.strides + (0,)):  # noqa: B905
        start += min(0, (size - 1) * stride)
        stop += max(0, (size - 1) * stride)
    return start, stop + array.itemsize if array.size else start


def _has_overlap(out: Array, inputs: tuple[Array | None, ...]) -> bool:
    """Whether the byte bounds of `out` intersect an input's. It exists only in compiled code."""
    raise NotImplementedError


@overload(_has_overlap, strict=False)
def _overload_has_overlap(out: NumbaType, inputs: NumbaType) -> Implementation:
    if not len(inputs):
        return lambda out, inputs: False
    if not isinstance(inputs[0], types.Array):
        return lambda out, inputs: _has_overlap(out, inputs[1:])

    def has_overlap_compiled(out: Array, inputs: tuple[Array, ...]) -> bool:
        out_start, out_stop = _get_byte_bounds(out)
        input_start, input_stop = _get_byte_bounds(inputs[0])
        return max(out_start, input_start) < min(out_stop, input_stop) or _has_overlap(out, inputs[1:])

    return has_overlap_compiled
