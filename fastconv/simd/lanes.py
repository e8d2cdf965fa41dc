"""Cross-lane operations: reductions, shuffles, gathers and random numbers."""

from collections.abc import Callable, Iterable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastconv.runtime.llvm import INT32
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
from fastconv.simd.tile import TileType, emit_shuffle, emit_splat, unpack_vectors


def _emit_reduction(builder: IRBuilder, vector: IRValue, combine: Callable[[IRValue, IRValue], IRValue]) -> IRValue:
    """Combine the two halves of `vector` until one lane is left. The order does not depend on the LLVM version."""
    while (half := vector.type.count // 2) >= 1:
        low = emit_shuffle(builder, vector, vector, range(half))
        high = emit_shuffle(builder, vector, vector, range(half, 2 * half))
        vector = combine(low, high)
    return builder.extract_element(vector, INT32(0))


def emit_lane_sum(builder: IRBuilder, vector: IRValue) -> IRValue:
    return _emit_reduction(builder, vector, builder.fadd)


@intrinsic
def reduce_max(typingctx: TypingContext, x: TileType) -> IntrinsicImpl:
    """The maximum of the lanes of one vector. A NaN may or may not propagate."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        vector = unpack_vectors(builder, args[0])[0]
        return _emit_reduction(builder, vector, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))

    return x.scalar_type(x), codegen


@intrinsic
def reduce_sum(typingctx: TypingContext, x: TileType) -> IntrinsicImpl:
    """The sum of the lanes of one vector."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        return emit_lane_sum(builder, *unpack_vectors(builder, args[0]))

    return x.scalar_type(x), codegen


@intrinsic
def make_lane_indices(typingctx: TypingContext, pointer: PointerType) -> IntrinsicImpl:
    """The vector 0, 1, 2, ... with the element type of `pointer`."""
    tile_type = TileType(pointer.dtype)
    indices = tile_type.vector_type([float(lane) for lane in range(tile_type.lanes)])
    return tile_type(pointer), lambda context, builder, signature, args: cgutils.pack_array(builder, [indices])


@intrinsic
def transpose_tile(typingctx: TypingContext, tile: TileType) -> IntrinsicImpl:
    """Transpose a square matrix of `lanes` vectors."""
    lanes = tile.lanes

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        rows = unpack_vectors(builder, args[0])
        for power in range(lanes.bit_length() - 1):
            bit = 1 << power  # each stage swaps this bit of the row index and the lane index
            upper = [lanes + (lane ^ bit) if lane & bit else lane for lane in range(lanes)]
            lower = [lanes + lane if lane & bit else lane ^ bit for lane in range(lanes)]
            rows = [
                emit_shuffle(builder, rows[i & ~bit], rows[i | bit], lower if i & bit else upper) for i in range(lanes)
            ]
        return cgutils.pack_array(builder, rows)

    return tile(tile), codegen


def _pack_tile_tuple(builder: IRBuilder, vectors: Iterable[IRValue]) -> IRValue:
    """A tuple of tiles of one vector each."""
    return cgutils.pack_array(builder, [cgutils.pack_array(builder, [vector]) for vector in vectors])


def _make_pair_shuffle(get_lane_indices: Callable[[int, int], Sequence[int]]) -> Intrinsic:
    """Return an intrinsic from two vectors to two. Output `half` (0 or 1) has get_lane_indices(lanes, half)."""

    def shuffle_pair(typingctx: TypingContext, a: TileType, b: TileType) -> IntrinsicImpl:
        def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
            first, second = (unpack_vectors(builder, arg)[0] for arg in args)
            halves = (emit_shuffle(builder, first, second, get_lane_indices(a.lanes, half)) for half in (0, 1))
            return _pack_tile_tuple(builder, halves)

        return types.UniTuple(a, 2)(a, b), codegen

    return intrinsic(shuffle_pair)


# Two consecutive vectors -> their even and their odd elements, and the inverse.
deinterleave = _make_pair_shuffle(lambda lanes, half: range(half, 2 * lanes, 2))
interleave = _make_pair_shuffle(lambda lanes, half: [(half * lanes + i) // 2 + i % 2 * lanes for i in range(lanes)])


@intrinsic
def gather_pairs(typingctx: TypingContext, pointer: PointerType, offsets: TileType) -> IntrinsicImpl:
    """The vectors pointer[offsets] and pointer[offsets + 1]. `offsets` is a vector of integer-valued floats.

    One scalar load reads both elements, which is faster than the gather instruction.
    """
    lanes = offsets.lanes

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        indices = builder.fptosi(unpack_vectors(builder, args[1])[0], ir.VectorType(INT32, lanes))
        pair_type = ir.IntType(2 * offsets.scalar_type.bitwidth)
        pairs = ir.VectorType(pair_type, lanes)(ir.Undefined)
        for lane in map(INT32, range(lanes)):
            address = builder.gep(args[0], [builder.extract_element(indices, lane)])
            pair = builder.load(builder.bitcast(address, pair_type.as_pointer()), align=4)
            pairs = builder.insert_element(pairs, pair, lane)
        elements = builder.bitcast(pairs, ir.VectorType(offsets.vector_type.element, 2 * lanes))
        halves = (emit_shuffle(builder, elements, elements, range(half, 2 * lanes, 2)) for half in (0, 1))
        return _pack_tile_tuple(builder, halves)

    return types.UniTuple(offsets, 2)(pointer, offsets), codegen


@intrinsic
def hash_to_uniform(typingctx: TypingContext, keys: TileType, counter: NumbaType) -> IntrinsicImpl:
    """A uniform float32 in [0, 1) for each lane: a hash of that lane's bits in `keys` and of `counter`."""
    integer_type = ir.VectorType(INT32, keys.lanes)

    def make_constant(value: int) -> IRValue:
        return integer_type([value] * keys.lanes)

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        increment = builder.mul(builder.trunc(args[1], INT32), INT32(0x61C88647))
        key_bits = builder.bitcast(unpack_vectors(builder, args[0])[0], integer_type)
        bits = builder.add(key_bits, emit_splat(builder, increment, keys.lanes))
        for shift, multiplier in (16, 0x21F0AAAD), (15, 0x735A2D97):
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, make_constant(shift))), make_constant(multiplier))
        mantissa = builder.sitofp(builder.lshr(bits, make_constant(8)), keys.vector_type)
        return cgutils.pack_array(builder, [builder.fmul(mantissa, keys.vector_type([2.0**-24] * keys.lanes))])

    return keys(keys, types.int64), codegen
