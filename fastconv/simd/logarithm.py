"""The natural logarithm of tiles, in float32 and float64. NaN propagates."""

import math

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from fastconv.runtime.jit import jit_inline
from fastconv.runtime.type_aliases import (
    IntrinsicImpl,
    IRBuilder,
    IRValue,
    IRValues,
    Signature,
    TargetContext,
    TypingContext,
)
from fastconv.simd.tile import (
    Tile,
    TileType,
    evaluate_polynomial,
    fma,
    select_by_precision,
    shift_into_exponent,
    unpack_vectors,
)
from fastconv.simd.transcendental import LN2_HIGH, LN2_LOW, MAGIC_BIAS_32, MAGIC_BIAS_64

SQRT_2 = math.sqrt(2)

# The Taylor series of 2 atanh(z) / z in z^2, with enough terms for |z| <= 0.172.
COEFFICIENTS_32 = tuple(2 / k for k in range(9, 0, -2))
COEFFICIENTS_64 = tuple(2 / k for k in range(21, 0, -2))


@intrinsic
def _extract_exponent(typingctx: TypingContext, x: TileType) -> IntrinsicImpl:
    """floor(log2(x)) of a positive normal x."""
    integer_type = ir.VectorType(ir.IntType(x.scalar_type.bitwidth), x.lanes)
    mantissa_bits, bias = (23, 127) if x.scalar_type.bitwidth == 32 else (52, 1023)

    def emit_exponent(builder: IRBuilder, vector: IRValue) -> IRValue:
        field = builder.lshr(builder.bitcast(vector, integer_type), integer_type([mantissa_bits] * x.lanes))
        return builder.sitofp(builder.sub(field, integer_type([bias] * x.lanes)), vector.type)

    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        vectors = unpack_vectors(builder, args[0])
        return cgutils.pack_array(builder, [emit_exponent(builder, vector) for vector in vectors])

    return x(x), codegen


@jit_inline
def log(x: Tile) -> Tile:
    """For x in 1e-37..1e37. It splits x = 2^n m with m in sqrt(1/2)..sqrt(2)."""
    n = _extract_exponent(x * SQRT_2)
    mantissa = x * shift_into_exponent(select_by_precision(x, MAGIC_BIAS_32, MAGIC_BIAS_64) - n)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    log_mantissa = z * evaluate_polynomial(z * z, select_by_precision(x, COEFFICIENTS_32, COEFFICIENTS_64))
    return fma(n, LN2_HIGH, fma(n, LN2_LOW, log_mantissa))


@jit_inline
def log1p(x: Tile) -> Tile:
    """log(1 + x) for x >= 0. The second term restores what the rounding of 1 + x loses."""
    total = x + 1.0
    return log(total) + (x - (total - 1.0)) / total
