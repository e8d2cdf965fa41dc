"""The tile: rows x columns of SIMD vectors that LLVM keeps in registers, and its arithmetic.

Tiles support + - * / with each other and with scalars, and their shapes broadcast as in NumPy. No operation is
reassociated or contracted implicitly.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import DataModelManager
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

from fastconv.runtime.cpu import VECTOR_BYTES
from fastconv.runtime.llvm import INT32, call_function
from fastconv.runtime.type_aliases import (
    Codegen,
    Intrinsic,
    IntrinsicImpl,
    IRBuilder,
    IRType,
    IRValue,
    IRValues,
    NumbaType,
    PythonFunction,
    Signature,
    TargetContext,
    TypingContext,
)

type Tile = Any  # a value of a TileType in compiled code
type OperandType = TileType | types.Number
type VectorEmitter = Callable[..., IRValue]  # (builder, *vectors) -> vector


class TileType(types.Type):
    def __init__(self, dtype: NumbaType, rows: int = 1, columns: int = 1) -> None:
        self.scalar_type = dtype
        self.rows = rows
        self.columns = columns
        self.lanes = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Tile({dtype}, {rows}, {columns})")

    @property
    def vector_type(self) -> IRType:
        return ir.VectorType(ir.FloatType() if self.scalar_type.bitwidth == 32 else ir.DoubleType(), self.lanes)

    @property
    def vector_count(self) -> int:
        return self.rows * self.columns


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    """An LLVM array of vectors in row-major order."""

    def __init__(self, manager: DataModelManager, tile_type: TileType) -> None:
        super().__init__(manager, tile_type, ir.ArrayType(tile_type.vector_type, tile_type.vector_count))


def unpack_vectors(builder: IRBuilder, tile: IRValue) -> list[IRValue]:
    return [builder.extract_value(tile, index) for index in range(tile.type.count)]


def emit_shuffle(builder: IRBuilder, a: IRValue, b: IRValue, lane_indices: Sequence[int]) -> IRValue:
    """Select `lane_indices` from the concatenation of the vectors `a` and `b`."""
    return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(lane_indices))(list(lane_indices)))


def emit_splat(builder: IRBuilder, scalar: IRValue, lanes: int) -> IRValue:
    vector = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, INT32(0))
    return emit_shuffle(builder, vector, vector, [0] * lanes)


def get_type_suffix(vector_type: IRType) -> str:
    """The mangled `vector_type` in the name of an overloaded LLVM intrinsic, such as v8f32."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def _make_call_emitter(name: str) -> VectorEmitter:
    def emit_call(builder: IRBuilder, *vectors: IRValue) -> IRValue:
        vector_type = vectors[0].type
        return call_function(builder, f"llvm.{name}.{get_type_suffix(vector_type)}", vector_type, *vectors)

    return emit_call


def _make_select_emitter(comparison: str) -> VectorEmitter:
    def emit_select(builder: IRBuilder, x: IRValue, y: IRValue, if_true: IRValue, if_false: IRValue) -> IRValue:
        return builder.select(builder.fcmp_ordered(comparison, x, y), if_true, if_false)

    return emit_select


_emit_fma = _make_call_emitter("fmuladd")
_emit_where_less = _make_select_emitter("<")


def _get_broadcast_type(*operands: OperandType) -> TileType:
    tiles = [operand for operand in operands if isinstance(operand, TileType)]
    return TileType(tiles[0].scalar_type, max(tile.rows for tile in tiles), max(tile.columns for tile in tiles))


def _make_elementwise_codegen(emit_vector: VectorEmitter) -> Codegen:
    """Broadcast the operands to the result's shape, and call `emit_vector` for each vector of the result."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        result_type = signature.return_type

        def broadcast_operand(operand_type: OperandType, operand: IRValue) -> list[IRValue]:
            if not isinstance(operand_type, TileType):
                scalar = context.cast(builder, operand, operand_type, result_type.scalar_type)
                return [emit_splat(builder, scalar, result_type.lanes)] * result_type.vector_count
            vectors = unpack_vectors(builder, operand)
            return [
                vectors[i % operand_type.rows * operand_type.columns + j % operand_type.columns]
                for i in range(result_type.rows)
                for j in range(result_type.columns)
            ]

        operands = map(broadcast_operand, signature.args, args, strict=True)
        return cgutils.pack_array(builder, [emit_vector(builder, *vectors) for vectors in zip(*operands, strict=True)])

    return codegen


def _define_elementwise(emit_vector: VectorEmitter, *operands: OperandType) -> IntrinsicImpl:
    return _get_broadcast_type(*operands)(*operands), _make_elementwise_codegen(emit_vector)


def _register_operator(function: PythonFunction, instruction: str) -> None:
    def infer_result_type(x: NumbaType, y: NumbaType) -> TileType | None:
        return _get_broadcast_type(x, y) if isinstance(x, TileType) or isinstance(y, TileType) else None

    type_callable(function)(lambda context: infer_result_type)
    codegen = _make_elementwise_codegen(lambda builder, x, y: getattr(builder, instruction)(x, y))
    for operand_types in (TileType, TileType), (TileType, types.Number), (types.Number, TileType):
        lower_builtin(function, *operand_types)(codegen)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


@intrinsic
def fma(typingctx: TypingContext, x: OperandType, y: OperandType, z: OperandType) -> IntrinsicImpl:
    """x * y + z, rounded once if the CPU has FMA instructions."""
    return _define_elementwise(_emit_fma, x, y, z)


@intrinsic
def sqrt(typingctx: TypingContext, x: TileType) -> IntrinsicImpl:
    return _define_elementwise(_make_call_emitter("sqrt"), x)


@intrinsic
def floor(typingctx: TypingContext, x: TileType) -> IntrinsicImpl:
    return _define_elementwise(_make_call_emitter("floor"), x)


@intrinsic
def fabs(typingctx: TypingContext, x: TileType) -> IntrinsicImpl:
    return _define_elementwise(_make_call_emitter("fabs"), x)


@intrinsic
def copysign(typingctx: TypingContext, x: OperandType, sign: OperandType) -> IntrinsicImpl:
    return _define_elementwise(_make_call_emitter("copysign"), x, sign)


@intrinsic
def where_less(
    typingctx: TypingContext, x: OperandType, y: OperandType, if_true: OperandType, if_false: OperandType
) -> IntrinsicImpl:
    """`if_true` where x < y, else `if_false`. Like the next two comparisons, it is false for NaN."""
    return _define_elementwise(_emit_where_less, x, y, if_true, if_false)


@intrinsic
def where_less_equal(
    typingctx: TypingContext, x: OperandType, y: OperandType, if_true: OperandType, if_false: OperandType
) -> IntrinsicImpl:
    return _define_elementwise(_make_select_emitter("<="), x, y, if_true, if_false)


@intrinsic
def where_equal(
    typingctx: TypingContext, x: OperandType, y: OperandType, if_true: OperandType, if_false: OperandType
) -> IntrinsicImpl:
    return _define_elementwise(_make_select_emitter("=="), x, y, if_true, if_false)


@intrinsic
def where_greater_or_nan(
    typingctx: TypingContext, x: OperandType, y: OperandType, if_true: OperandType, if_false: OperandType
) -> IntrinsicImpl:
    """`if_true` where x > y or x is NaN, else `if_false`."""

    def emit_select(builder: IRBuilder, x: IRValue, y: IRValue, if_true: IRValue, if_false: IRValue) -> IRValue:
        condition = builder.or_(builder.fcmp_ordered(">", x, y), builder.fcmp_unordered("uno", x, x))
        return builder.select(condition, if_true, if_false)

    return _define_elementwise(emit_select, x, y, if_true, if_false)


@intrinsic
def maximum(typingctx: TypingContext, x: OperandType, low: OperandType) -> IntrinsicImpl:
    """max(x, low). A NaN in x propagates."""
    return _define_elementwise(lambda builder, x, low: _emit_where_less(builder, x, low, low, x), x, low)


@intrinsic
def minimum(typingctx: TypingContext, x: OperandType, high: OperandType) -> IntrinsicImpl:
    """min(x, high). A NaN in x propagates."""
    return _define_elementwise(lambda builder, x, high: _emit_where_less(builder, high, x, high, x), x, high)


@intrinsic
def shift_into_exponent(typingctx: TypingContext, x: TileType) -> IntrinsicImpl:
    """The float whose exponent field holds the lowest bits of x."""
    integer_type = ir.VectorType(ir.IntType(x.scalar_type.bitwidth), x.lanes)
    mantissa_bits = integer_type([23 if x.scalar_type.bitwidth == 32 else 52] * x.lanes)

    def emit_shift(builder: IRBuilder, vector: IRValue) -> IRValue:
        return builder.bitcast(builder.shl(builder.bitcast(vector, integer_type), mantissa_bits), vector.type)

    return _define_elementwise(emit_shift, x)


@intrinsic
def select_by_precision(
    typingctx: TypingContext, x: TileType, if_float32: NumbaType, if_float64: NumbaType
) -> IntrinsicImpl:
    """Select an argument at compile time by the element type of x."""
    arg_types = x, if_float32, if_float64
    index = 1 if x.scalar_type.bitwidth == 32 else 2
    return arg_types[index](*arg_types), lambda context, builder, signature, args: args[index]


@intrinsic
def evaluate_polynomial(typingctx: TypingContext, x: TileType, coefficients: types.UniTuple) -> IntrinsicImpl:
    """Horner's rule over a tuple of `coefficients`, the highest power first."""

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        values = cgutils.unpack_tuple(builder, args[1])
        scalars = (context.cast(builder, value, coefficients[0], x.scalar_type) for value in values)
        leading, *remaining = (emit_splat(builder, scalar, x.lanes) for scalar in scalars)
        results = [leading] * x.vector_count
        for coefficient in remaining:
            pairs = zip(results, unpack_vectors(builder, args[0]), strict=True)
            results = [_emit_fma(builder, result, vector, coefficient) for result, vector in pairs]
        return cgutils.pack_array(builder, results)

    return x(x, coefficients), codegen


def _emit_linear_combination(builder: IRBuilder, weights: NDArray[Any], vectors: IRValues) -> IRValue:
    terms = [(float(weight), vector) for weight, vector in zip(weights, vectors, strict=True) if weight]
    terms.sort(key=lambda term: term[0] != 1)  # starting from a weight of one saves a multiplication
    weight, total = terms[0]
    if weight != 1:
        total = builder.fmul(total, total.type([weight] * total.type.count))
    for weight, vector in terms[1:]:
        if abs(weight) == 1:
            total = builder.fadd(total, vector) if weight > 0 else builder.fsub(total, vector)
        else:
            total = _emit_fma(builder, vector, vector.type([weight] * vector.type.count), total)
    return total


def make_tile_transform(factors: Sequence[NDArray[Any]]) -> Intrinsic:
    """Return the intrinsic X -> M X M' on square tiles, or X M' on one row. M is the product of sparse `factors`."""
    output_size = len(factors[0])

    def emit_matvec(builder: IRBuilder, vectors: IRValues) -> IRValues:
        for factor in reversed(factors):
            vectors = [_emit_linear_combination(builder, weights, vectors) for weights in factor]
        return vectors

    def transform_tile(typingctx: TypingContext, x: TileType) -> IntrinsicImpl:
        def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
            vectors = unpack_vectors(builder, args[0])
            if x.rows == 1:
                return cgutils.pack_array(builder, emit_matvec(builder, vectors))
            columns = [emit_matvec(builder, vectors[j :: x.columns]) for j in range(x.columns)]
            rows = [emit_matvec(builder, row) for row in zip(*columns, strict=True)]
            return cgutils.pack_array(builder, [vector for row in rows for vector in row])

        return TileType(x.scalar_type, 1 if x.rows == 1 else output_size, output_size)(x), codegen

    return intrinsic(transform_tile)
