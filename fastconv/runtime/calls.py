"""Indirect calls, with arguments that are encoded as 64-bit words."""

import itertools
from collections.abc import Callable, Iterator

from numba import types
from numba.core import cgutils
from numba.core.callconv import Status
from numba.extending import intrinsic

from fastconv.runtime.llvm import INT64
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

type AddressDecoder = Callable[[Iterator[IRValue]], IRValue]  # consumes the words of a pointer, returns its address

WORD_POINTER = types.CPointer(types.int64)
ADAPTER_ARGUMENT_TYPES = types.int64, WORD_POINTER, WORD_POINTER, *[types.int64] * 4


def _emit_indirect_call(
    context: TargetContext, builder: IRBuilder, address: IRValue, arg_types: tuple[NumbaType, ...], args: IRValues
) -> Status:
    """Call the Numba function at `address`, which returns void."""
    function_type = context.call_conv.get_function_type(types.void, arg_types)
    function = builder.inttoptr(address, function_type.as_pointer())
    status, _ = context.call_conv.call_function(builder, function, types.void, arg_types, args)
    return status


def _define_indirect_call(arg_types: tuple[NumbaType, ...]) -> IntrinsicImpl:
    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        return _emit_indirect_call(context, builder, args[0], arg_types, args[1:]).is_error

    return types.boolean(types.int64, *arg_types), codegen


@intrinsic
def call_adapter(
    typingctx: TypingContext,
    adapter: NumbaType,
    kernel: NumbaType,
    words: PointerType,
    base_addresses: PointerType,
    micro_batch: NumbaType,
    shard: NumbaType,
    start: NumbaType,
    stop: NumbaType,
) -> IntrinsicImpl:
    """Call the function at the address `adapter` with the other arguments. Returns whether it raised."""
    return _define_indirect_call(ADAPTER_ARGUMENT_TYPES)


@intrinsic
def call_with_words(
    typingctx: TypingContext, address: NumbaType, arg0: NumbaType, arg1: NumbaType, arg2: NumbaType
) -> IntrinsicImpl:
    """Call the function at `address` with three integers. Returns whether it raised."""
    return _define_indirect_call((types.int64,) * 3)


def _decode_words(
    context: TargetContext,
    builder: IRBuilder,
    words: IRValue,
    result_type: NumbaType,
    decode_address: AddressDecoder | None = None,
) -> IRValue:
    """Read a `result_type` from consecutive `words`. A number is one word; a pointer needs `decode_address`."""
    stream = (builder.load(builder.gep(words, [INT64(index)])) for index in itertools.count())

    def decode_value(value_type: NumbaType) -> IRValue:
        if isinstance(value_type, types.BaseTuple):
            return context.make_tuple(builder, value_type, [decode_value(field_type) for field_type in value_type])
        if isinstance(value_type, types.CPointer):
            assert decode_address is not None
            return builder.inttoptr(decode_address(stream), context.get_value_type(value_type))
        if isinstance(value_type, types.Boolean):
            return builder.icmp_signed("!=", next(stream), INT64(0))
        return builder.bitcast(next(stream), context.get_value_type(value_type))

    return decode_value(result_type)


def make_record_reader(record_type: NumbaType) -> Intrinsic:
    """Return the intrinsic that reads a `record_type` from an address that `store_on_stack` returned."""

    def read_record(typingctx: TypingContext, address: NumbaType) -> IntrinsicImpl:
        def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
            return _decode_words(context, builder, builder.inttoptr(args[0], INT64.as_pointer()), record_type)

        return record_type(types.int64), codegen

    return intrinsic(read_record)


@intrinsic
def store_on_stack(typingctx: TypingContext, record: NumbaType) -> IntrinsicImpl:
    """Write nested tuples of numbers to the caller's stack frame, one word each, and return the address."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        def encode_value(value_type: NumbaType, value: IRValue) -> list[IRValue]:
            if isinstance(value_type, types.BaseTuple):
                words = []
                for index, field_type in enumerate(value_type):
                    words += encode_value(field_type, builder.extract_value(value, index))
                return words
            word_type = types.float64 if isinstance(value_type, types.Float) else types.int64
            return [builder.bitcast(context.cast(builder, value, value_type, word_type), INT64)]

        array = cgutils.pack_array(builder, encode_value(record, args[0]))
        return builder.ptrtoint(cgutils.alloca_once_value(builder, array), INT64)

    return types.int64(record), codegen


def make_decoder(arg_types: tuple[NumbaType, ...]) -> Intrinsic:
    """Return the intrinsic that decodes `arg_types` from `words` and calls `kernel(*arguments, start, stop)`.

    A pointer is four words, which encode the address
    base_addresses[space] + offset + micro_batch * micro_batch_stride + shard * shard_stride.
    """
    kernel_arg_types = (*arg_types, types.int64, types.int64)

    def decode_and_call(
        typingctx: TypingContext,
        kernel: NumbaType,
        words: PointerType,
        base_addresses: PointerType,
        micro_batch: NumbaType,
        shard: NumbaType,
        start: NumbaType,
        stop: NumbaType,
    ) -> IntrinsicImpl:
        def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> None:
            kernel, words, base_addresses, micro_batch, shard, start, stop = args

            def decode_address(stream: Iterator[IRValue]) -> IRValue:
                base_address = builder.load(builder.gep(base_addresses, [next(stream)]))
                address = builder.add(base_address, next(stream))
                address = builder.add(address, builder.mul(micro_batch, next(stream)))
                return builder.add(address, builder.mul(shard, next(stream)))

            decoded = _decode_words(context, builder, words, types.Tuple(arg_types), decode_address)
            kernel_args = [*cgutils.unpack_tuple(builder, decoded), start, stop]
            status = _emit_indirect_call(context, builder, kernel, kernel_arg_types, kernel_args)
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)

        return types.void(kernel, words, base_addresses, micro_batch, shard, start, stop), codegen

    return intrinsic(decode_and_call)
