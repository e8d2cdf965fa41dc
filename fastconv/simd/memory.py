"""Loads and stores of tiles, through unchecked pointers.

`offsets` are in elements from the pointer, and their type fixes the tile's shape at compile time:

    offset              one vector
    (j0, j1, ...)       one row of vectors
    (rows, columns)     two tuples; vector (i, j) is at rows[i] + columns[j]

`lane_counts` is the number of leading lanes to access: one integer, or a tuple with one for each column. A count may
be negative or exceed the vector length. Masked-off lanes load as zero, and their memory need not be mapped.
"""

import functools
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastconv.runtime.llvm import INT32, INT64, VOID, call_function
from fastconv.runtime.type_aliases import (
    Intrinsic,
    IntrinsicImpl,
    IRBuilder,
    IRType,
    IRValue,
    IRValues,
    NumbaType,
    PointerType,
    Signature,
    TargetContext,
    TypingContext,
)
from fastconv.simd.lanes import emit_lane_sum
from fastconv.simd.tile import TileType, emit_splat, get_type_suffix, unpack_vectors

OUT_OF_BOUNDS = -(1 << 60)  # an offset that load_in_bounds and store_in_bounds skip


def _infer_tile_type(dtype: NumbaType, offsets: NumbaType) -> TileType:
    if isinstance(offsets, types.Integer):
        return TileType(dtype)
    if isinstance(offsets[0], types.Integer):
        return TileType(dtype, 1, len(offsets))
    return TileType(dtype, *map(len, offsets))


def _unpack_fields(builder: IRBuilder, value: IRValue) -> list[IRValue]:
    """The fields of a tuple. An integer counts as a tuple of one field."""
    if isinstance(value.type, ir.IntType):
        return [value]
    return [builder.extract_value(value, index) for index in range(len(value.type.elements))]


def _unpack_offsets(builder: IRBuilder, offsets: IRValue) -> list[tuple[IRValue, IRValue]]:
    """The (row, column) offsets of each vector."""
    fields = _unpack_fields(builder, offsets)
    if isinstance(fields[0].type, ir.IntType):
        return [(INT64(0), column) for column in fields]
    rows, columns = (_unpack_fields(builder, field) for field in fields)
    return [(row, column) for row in rows for column in columns]


def _emit_addresses(builder: IRBuilder, pointer: IRValue, offsets: IRValue) -> list[IRValue]:
    # The offset that changes in a loop is on the axis with a single entry. Added last, it becomes the index register
    # of every load, and the other additions are loop-invariant.
    pairs = _unpack_offsets(builder, offsets)
    is_row_first = len({id(row) for row, _ in pairs}) > len({id(column) for _, column in pairs})
    if not is_row_first:
        pairs = [(column, row) for row, column in pairs]
    return [builder.gep(builder.gep(pointer, [first]), [second]) for first, second in pairs]


def _emit_load(builder: IRBuilder, address: IRValue, vector_type: IRType) -> IRValue:
    return builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)


def _emit_store(builder: IRBuilder, address: IRValue, vector: IRValue) -> None:
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=1)


def _emit_mask_branch(
    builder: IRBuilder,
    lane_counts: IRValue,
    tile_type: TileType,
    emit_unmasked: Callable[[], IRValue | None],
    emit_masked: Callable[[IRValues], IRValue | None],
) -> IRValue | None:
    """Branch on whether `lane_counts` cover all lanes, since masked access is slow without AVX-512.

    `emit_masked` receives one mask for each vector. Returns the result of the branch taken, if there is one.
    """
    lanes = tile_type.lanes
    counts = _unpack_fields(builder, lane_counts)
    is_full = functools.reduce(builder.and_, [builder.icmp_signed(">=", count, INT64(lanes)) for count in counts])
    lane_indices = ir.VectorType(INT32, lanes)(list(range(lanes)))
    with builder.if_else(is_full, likely=True) as (if_full, if_partial):
        with if_full:
            unmasked_result = emit_unmasked()
            unmasked_block = builder.block
        with if_partial:
            clamped = (call_function(builder, "llvm.smin.i64", INT64, count, INT64(lanes)) for count in counts)
            limits = [builder.trunc(count, INT32) for count in clamped]
            masks = [builder.icmp_signed("<", lane_indices, emit_splat(builder, limit, lanes)) for limit in limits]
            masked_result = emit_masked(masks * (tile_type.vector_count // len(masks)))
            masked_block = builder.block
    if unmasked_result is None:
        return None
    result = builder.phi(unmasked_result.type)
    result.add_incoming(unmasked_result, unmasked_block)
    result.add_incoming(masked_result, masked_block)
    return result


def _emit_masked_load(
    builder: IRBuilder, pointer: IRValue, offsets: IRValue, lane_counts: IRValue, tile_type: TileType
) -> list[IRValue]:
    """The vectors have the lane count of `tile_type` and the element type of `pointer`."""
    addresses = _emit_addresses(builder, pointer, offsets)
    vector_type = ir.VectorType(pointer.type.pointee, tile_type.lanes)

    def emit_unmasked() -> IRValue:
        return cgutils.pack_array(builder, [_emit_load(builder, address, vector_type) for address in addresses])

    def emit_masked(masks: IRValues) -> IRValue:
        name = f"llvm.masked.load.{get_type_suffix(vector_type)}.p0"
        vectors = [
            call_function(builder, name, vector_type, address, INT32(1), mask, vector_type(None))
            for address, mask in zip(addresses, masks, strict=True)
        ]
        return cgutils.pack_array(builder, vectors)

    return unpack_vectors(builder, _emit_mask_branch(builder, lane_counts, tile_type, emit_unmasked, emit_masked))


def _make_load(emit_vector: Callable[[IRBuilder, IRValue, TileType], IRValue]) -> Intrinsic:
    """Return the intrinsic (pointer, offsets) -> tile that calls emit_vector(builder, address, tile_type)."""

    def load_tile(typingctx: TypingContext, pointer: PointerType, offsets: NumbaType) -> IntrinsicImpl:
        tile_type = _infer_tile_type(pointer.dtype, offsets)

        def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
            addresses = _emit_addresses(builder, args[0], args[1])
            return cgutils.pack_array(builder, [emit_vector(builder, address, tile_type) for address in addresses])

        return tile_type(pointer, offsets), codegen

    return intrinsic(load_tile)


def _make_store(emit_vector: Callable[[IRBuilder, IRValue, IRValue], None]) -> Intrinsic:
    """Return the intrinsic (pointer, offsets, tile) that calls emit_vector(builder, address, vector)."""

    def store_tile(typingctx: TypingContext, pointer: PointerType, offsets: NumbaType, tile: TileType) -> IntrinsicImpl:
        def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> None:
            addresses = _emit_addresses(builder, args[0], args[1])
            for address, vector in zip(addresses, unpack_vectors(builder, args[2]), strict=True):
                emit_vector(builder, address, vector)

        return types.void(pointer, offsets, tile), codegen

    return intrinsic(store_tile)


load = _make_load(lambda builder, address, tile_type: _emit_load(builder, address, tile_type.vector_type))
# Broadcasts one element to each vector.
splat = _make_load(lambda builder, address, tile_type: emit_splat(builder, builder.load(address), tile_type.lanes))
# Has the type that `load` would return, and reads no memory.
zeros = _make_load(lambda builder, address, tile_type: tile_type.vector_type(None))
store = _make_store(_emit_store)
store_lane_sums = _make_store(lambda builder, address, vector: builder.store(emit_lane_sum(builder, vector), address))


@intrinsic
def masked_load(
    typingctx: TypingContext, pointer: PointerType, offsets: NumbaType, lane_counts: NumbaType
) -> IntrinsicImpl:
    tile_type = _infer_tile_type(pointer.dtype, offsets)

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        return cgutils.pack_array(builder, _emit_masked_load(builder, args[0], args[1], args[2], tile_type))

    return tile_type(pointer, offsets, lane_counts), codegen


@intrinsic
def masked_load_converted(
    typingctx: TypingContext, pointer: PointerType, offsets: NumbaType, lane_counts: NumbaType, like: PointerType
) -> IntrinsicImpl:
    """`masked_load` of uint8 or floats, converted to the element type of `like`."""
    tile_type = _infer_tile_type(like.dtype, offsets)

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        vectors = _emit_masked_load(builder, args[0], args[1], args[2], tile_type)
        if pointer.dtype != like.dtype:
            convert_float = builder.fpext if pointer.dtype.bitwidth < like.dtype.bitwidth else builder.fptrunc
            convert = builder.uitofp if pointer.dtype == types.uint8 else convert_float
            vectors = [convert(vector, tile_type.vector_type) for vector in vectors]
        return cgutils.pack_array(builder, vectors)

    return tile_type(pointer, offsets, lane_counts, like), codegen


@intrinsic
def masked_store(
    typingctx: TypingContext, pointer: PointerType, offsets: NumbaType, tile: TileType, lane_counts: NumbaType
) -> IntrinsicImpl:
    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> None:
        addresses = _emit_addresses(builder, args[0], args[1])
        vectors = unpack_vectors(builder, args[2])

        def emit_unmasked() -> None:
            for address, vector in zip(addresses, vectors, strict=True):
                _emit_store(builder, address, vector)

        def emit_masked(masks: IRValues) -> None:
            name = f"llvm.masked.store.{get_type_suffix(tile.vector_type)}.p0"
            for address, vector, mask in zip(addresses, vectors, masks, strict=True):
                call_function(builder, name, VOID, vector, address, INT32(1), mask)

        _emit_mask_branch(builder, args[3], tile, emit_unmasked, emit_masked)

    return types.void(pointer, offsets, tile, lane_counts), codegen


def _emit_bounded_addresses(builder: IRBuilder, pointer: IRValue, offsets: IRValue, fallback: IRValue) -> list[IRValue]:
    """The address of each vector, or `fallback` where its offset is negative."""
    fallback = builder.bitcast(fallback, pointer.type)
    total_offsets = [builder.add(row, column) for row, column in _unpack_offsets(builder, offsets)]
    return [
        builder.select(builder.icmp_signed("<", offset, INT64(0)), fallback, builder.gep(pointer, [offset]))
        for offset in total_offsets
    ]


@intrinsic
def load_in_bounds(typingctx: TypingContext, pointer: PointerType, offsets: NumbaType) -> IntrinsicImpl:
    """`load`, with zeros for the rows and columns at OUT_OF_BOUNDS."""
    tile_type = _infer_tile_type(pointer.dtype, offsets)
    vector_type = tile_type.vector_type

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        zero_vector = cgutils.global_constant(builder, builder.module.get_unique_name("zeros"), vector_type(None))
        addresses = _emit_bounded_addresses(builder, args[0], args[1], zero_vector)
        return cgutils.pack_array(builder, [_emit_load(builder, address, vector_type) for address in addresses])

    return tile_type(pointer, offsets), codegen


@intrinsic
def store_in_bounds(
    typingctx: TypingContext, pointer: PointerType, offsets: NumbaType, tile: TileType
) -> IntrinsicImpl:
    """`store`, which skips the rows and columns at OUT_OF_BOUNDS."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> None:
        scratch = cgutils.alloca_once(builder, tile.vector_type)
        addresses = _emit_bounded_addresses(builder, args[0], args[1], scratch)
        for address, vector in zip(addresses, unpack_vectors(builder, args[2]), strict=True):
            _emit_store(builder, address, vector)

    return types.void(pointer, offsets, tile), codegen
