"""Tuples of offsets and lane counts, which give a tile its shape.

The `length` of a tuple is a compile-time constant, or a pointer, which stands for its lane count.
"""

from collections.abc import Callable

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastconv.runtime.llvm import INT64, call_function
from fastconv.runtime.type_aliases import (
    IntrinsicImpl,
    IRBuilder,
    IRValue,
    IRValues,
    NumbaType,
    PointerType,
    Signature,
    TargetContext,
    TypingContext,
)
from fastconv.simd.memory import OUT_OF_BOUNDS
from fastconv.simd.tile import TileType


@intrinsic
def get_lane_count(typingctx: TypingContext, pointer: PointerType) -> IntrinsicImpl:
    """The number of elements of `pointer` in one vector; a compile-time constant."""
    return types.int64(pointer), lambda context, builder, signature, args: INT64(TileType(pointer.dtype).lanes)


def _define_tuple(
    length: NumbaType, emit_element: Callable[..., IRValue], *arg_types: NumbaType
) -> IntrinsicImpl | None:
    """An intrinsic of (*args, length) that returns the tuple of emit_element(builder, index, *args)."""
    if not isinstance(length, types.IntegerLiteral | types.CPointer):
        return None
    element_count = TileType(length.dtype).lanes if isinstance(length, types.CPointer) else length.literal_value

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        elements = [emit_element(builder, INT64(index), *args[:-1]) for index in range(element_count)]
        return cgutils.pack_array(builder, elements)

    return types.UniTuple(types.int64, element_count)(*arg_types, length), codegen


def _emit_clamped_index(builder: IRBuilder, index: IRValue, start: IRValue, stop: IRValue) -> IRValue:
    """min(start + index, stop - 1)."""
    return call_function(builder, "llvm.smin.i64", INT64, builder.add(start, index), builder.sub(stop, INT64(1)))


@intrinsic(prefer_literal=True)
def load_offsets(
    typingctx: TypingContext, buffer: PointerType, start: NumbaType, stop: NumbaType, length: NumbaType
) -> IntrinsicImpl | None:
    """buffer[start : start + length] of an indirection buffer, with the indices clamped to stop - 1."""

    def emit_element(builder: IRBuilder, index: IRValue, buffer: IRValue, start: IRValue, stop: IRValue) -> IRValue:
        return builder.load(builder.gep(buffer, [_emit_clamped_index(builder, index, start, stop)]))

    return _define_tuple(length, emit_element, buffer, types.int64, types.int64)


@intrinsic(prefer_literal=True)
def make_strided_offsets(
    typingctx: TypingContext, start: NumbaType, stop: NumbaType, stride: NumbaType, length: NumbaType
) -> IntrinsicImpl | None:
    """stride * (start, start + 1, ...), with the indices clamped to stop - 1."""

    def emit_element(builder: IRBuilder, index: IRValue, start: IRValue, stop: IRValue, stride: IRValue) -> IRValue:
        return builder.mul(_emit_clamped_index(builder, index, start, stop), stride)

    return _define_tuple(length, emit_element, *[types.int64] * 3)


@intrinsic(prefer_literal=True)
def make_bounded_offsets(
    typingctx: TypingContext, start: NumbaType, step: NumbaType, stop: NumbaType, stride: NumbaType, length: NumbaType
) -> IntrinsicImpl | None:
    """stride * (start, start + step, ...), with OUT_OF_BOUNDS for positions that are not in range(stop)."""

    def emit_element(
        builder: IRBuilder, index: IRValue, start: IRValue, step: IRValue, stop: IRValue, stride: IRValue
    ) -> IRValue:
        position = builder.add(start, builder.mul(index, step))
        is_in_bounds = builder.icmp_unsigned("<", position, stop)
        return builder.select(is_in_bounds, builder.mul(position, stride), INT64(OUT_OF_BOUNDS))

    return _define_tuple(length, emit_element, *[types.int64] * 4)


@intrinsic(prefer_literal=True)
def make_lane_counts(
    typingctx: TypingContext, vector_count: NumbaType, lane_count: NumbaType, length: NumbaType
) -> IntrinsicImpl | None:
    """`lane_count` for the first `vector_count` vectors, then zeros."""

    def emit_element(builder: IRBuilder, index: IRValue, vector_count: IRValue, lane_count: IRValue) -> IRValue:
        return builder.select(builder.icmp_signed("<", index, vector_count), lane_count, INT64(0))

    return _define_tuple(length, emit_element, types.int64, types.int64)
