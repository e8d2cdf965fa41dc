"""Intrinsics for threads: atomics, bit scans, locks, spin hints, the cycle counter and the floating-point mode."""

import sys
from collections.abc import Callable

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastconv.runtime import cpu
from fastconv.runtime.llvm import INT32, INT64, VOID, call_function
from fastconv.runtime.type_aliases import (
    Intrinsic,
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

WAIT_LOCK = 1
FLUSH_DENORMALS = 0x8040 if cpu.IS_X86 else 1 << 24  # MXCSR's FTZ and DAZ; FPCR's FZ


@intrinsic
def atomic_load(typingctx: TypingContext, pointer: PointerType) -> IntrinsicImpl:
    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        return builder.load_atomic(args[0], "seq_cst", 8)

    return types.int64(pointer), codegen


def _make_atomic_update(operation: str) -> Intrinsic:
    def update_atomically(typingctx: TypingContext, pointer: PointerType, operand: NumbaType) -> IntrinsicImpl:
        """Apply the operation to pointer[0], and return the previous value."""

        def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
            return builder.atomic_rmw(operation, args[0], args[1], "seq_cst")

        return types.int64(pointer, types.int64), codegen

    return intrinsic(update_atomically)


def _make_word_function(emit: Callable[[IRBuilder, IRValue], IRValue], result_type: NumbaType) -> Intrinsic:
    def apply_to_word(typingctx: TypingContext, word: NumbaType) -> IntrinsicImpl:
        return result_type(types.int64), lambda context, builder, signature, args: emit(builder, args[0])

    return intrinsic(apply_to_word)


atomic_exchange = _make_atomic_update("xchg")
atomic_fetch_add = _make_atomic_update("add")
atomic_fetch_and = _make_atomic_update("and")
atomic_fetch_or = _make_atomic_update("or")
count_leading_zeros = _make_word_function(lambda builder, word: builder.ctlz(word, cgutils.false_bit), types.int64)
count_trailing_zeros = _make_word_function(lambda builder, word: builder.cttz(word, cgutils.false_bit), types.int64)

# CPython's locks are portable, need no GIL, and may be released by another thread. A lock is its address, or 0.
allocate_lock = types.ExternalFunction("PyThread_allocate_lock", types.intp())
free_lock = types.ExternalFunction("PyThread_free_lock", types.void(types.intp))
release_lock = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))
acquire_lock = _make_word_function(
    lambda builder, lock: call_function(builder, "PyThread_acquire_lock", INT32, lock, INT32(WAIT_LOCK)), types.int32
)


@intrinsic
def pause(typingctx: TypingContext) -> IntrinsicImpl:
    """The CPU's spin-loop hint."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> None:
        if cpu.IS_X86:
            call_function(builder, "llvm.x86.sse2.pause", VOID)
        else:
            call_function(builder, "llvm.aarch64.hint", VOID, INT32(1))  # yield

    return types.void(), codegen


@intrinsic
def yield_thread(typingctx: TypingContext) -> IntrinsicImpl:
    """Let the operating system schedule another thread on this core."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        return call_function(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", INT32)

    return types.int32(), codegen


@intrinsic
def set_thread_count(typingctx: TypingContext, thread_count: NumbaType) -> IntrinsicImpl:
    """A cacheable numba.set_num_threads. Returns the previous count."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        previous_count = call_function(builder, "get_num_threads", INT64)
        call_function(builder, "set_num_threads", VOID, builder.trunc(args[0], INT32))
        return builder.sext(builder.trunc(previous_count, INT32), INT64)

    return types.int64(types.int64), codegen


@intrinsic
def read_cycle_counter(typingctx: TypingContext) -> IntrinsicImpl:
    """A monotonic counter, whose frequency depends on the CPU."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        return call_function(builder, "llvm.readcyclecounter", INT64)

    return types.int64(), codegen


@intrinsic
def get_float_mode(typingctx: TypingContext) -> IntrinsicImpl:
    """Read this thread's floating-point control register."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        if not cpu.IS_X86:
            return call_function(builder, "llvm.aarch64.get.fpcr", INT64)
        stack_slot = cgutils.alloca_once(builder, INT32)
        call_function(builder, "llvm.x86.sse.stmxcsr", VOID, stack_slot)
        return builder.zext(builder.load(stack_slot), INT64)

    return types.int64(), codegen


@intrinsic
def set_float_mode(typingctx: TypingContext, mode: NumbaType) -> IntrinsicImpl:
    """Write this thread's floating-point control register."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> None:
        if cpu.IS_X86:
            stack_slot = cgutils.alloca_once_value(builder, builder.trunc(args[0], INT32))
            call_function(builder, "llvm.x86.sse.ldmxcsr", VOID, stack_slot)
        else:
            call_function(builder, "llvm.aarch64.set.fpcr", VOID, args[0])

    return types.void(types.int64), codegen
