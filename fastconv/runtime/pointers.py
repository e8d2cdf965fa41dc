"""Pointers in compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastconv.runtime.cpu import CACHE_LINE_BYTES
from fastconv.runtime.llvm import INT32, INT64, VOID, call_function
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

type WordPointer = Any  # a pointer to int64 in compiled code


@intrinsic
def offset_pointer(typingctx: TypingContext, pointer: PointerType, offset: NumbaType) -> IntrinsicImpl:
    """pointer + offset, with `offset` in elements."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        return builder.gep(args[0], args[1:])

    return pointer(pointer, types.int64), codegen


@intrinsic
def get_data_pointer(typingctx: TypingContext, array: types.Array) -> IntrinsicImpl:
    """A pointer to the first element of `array`. It does not keep the array alive."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), codegen


@intrinsic
def cast_pointer(typingctx: TypingContext, pointer: PointerType, dtype: types.NumberClass) -> IntrinsicImpl:
    """Reinterpret `pointer` as a pointer to `dtype`, such as np.int64."""
    result_type = types.CPointer(dtype.dtype)

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        return builder.bitcast(args[0], context.get_value_type(result_type))

    return result_type(pointer, dtype), codegen


@intrinsic
def make_pointer(typingctx: TypingContext, address: NumbaType, like: NumbaType) -> IntrinsicImpl:
    """Convert `address` to a pointer. `like` gives its element type: a dtype such as np.float32, or another pointer."""
    result_type = types.CPointer(like.dtype)

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        return builder.inttoptr(args[0], context.get_value_type(result_type))

    return result_type(types.int64, like), codegen


@intrinsic
def keep_alive(typingctx: TypingContext, array: NumbaType) -> IntrinsicImpl:
    """Extend the lifetime of `array`, which Numba frees after its last use. Emits no code."""
    return types.void(array), lambda context, builder, signature, args: None


@intrinsic
def get_itemsize(typingctx: TypingContext, pointer: PointerType) -> IntrinsicImpl:
    """The size of one element in bytes; a compile-time constant."""
    return types.int64(pointer), lambda context, builder, signature, args: INT64(pointer.dtype.bitwidth // 8)


@intrinsic(prefer_literal=True)
def allocate_on_stack(typingctx: TypingContext, like: PointerType, byte_count: NumbaType) -> IntrinsicImpl | None:
    """Reserve a constant `byte_count` on the stack, aligned to a cache line. The result has the type of `like`."""
    if not isinstance(byte_count, types.IntegerLiteral):
        return None

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        with builder.goto_entry_block():
            buffer = builder.alloca(ir.ArrayType(ir.IntType(8), byte_count.literal_value))
        buffer.align = CACHE_LINE_BYTES
        return builder.bitcast(buffer, args[0].type)

    return like(like, byte_count), codegen


@intrinsic
def prefetch(typingctx: TypingContext, pointer: PointerType, offset: NumbaType) -> IntrinsicImpl:
    """Prefetch pointer[offset] into the L2 cache. An invalid address does not fault."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> None:
        address = builder.bitcast(builder.gep(args[0], args[1:]), cgutils.voidptr_t)
        call_function(builder, "llvm.prefetch.p0", VOID, address, INT32(0), INT32(2), INT32(1))

    return types.void(pointer, types.int64), codegen


@intrinsic
def compiler_barrier(typingctx: TypingContext) -> IntrinsicImpl:
    """Prevent LLVM from unrolling and interleaving loop iterations, which spills the accumulators. Emits no code."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> None:
        builder.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], True).attributes.add("convergent")

    return types.void(), codegen
