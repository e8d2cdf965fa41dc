"""Transcendental functions of tiles. exp, tanh and sigmoid are within 4 ulp in float32 and float64. NaN propagates."""

import math

from fastconv.runtime.jit import jit_inline
from fastconv.simd.tile import (
    Tile,
    copysign,
    evaluate_polynomial,
    fabs,
    fma,
    maximum,
    minimum,
    select_by_precision,
    shift_into_exponent,
    where_less,
)

# Adding a magic bias rounds to an integer n and leaves the exponent field of 2^n in the lowest bits.
MAGIC_BIAS_32 = 1.5 * 2**23 + 127
MAGIC_BIAS_64 = 1.5 * 2**52 + 1023
LOG2_E = 1 / math.log(2)
LN2_HIGH = 0.693359375  # n * LN2_HIGH is exact
LN2_LOW = -2.1219444005469058e-4
SIGMOID_SCALE_EXPONENT = 100.0

# The Taylor series of (exp(r) - 1 - r) / r^2, with enough terms for |r| <= ln(2) / 2.
COEFFICIENTS_32 = tuple(1 / math.factorial(k) for k in range(7, 1, -1))
COEFFICIENTS_64 = tuple(1 / math.factorial(k) for k in range(13, 1, -1))

# Abramowitz and Stegun 26.2.17: the normal distribution's tail is its density times a polynomial in 1 / (1 + p |x|).
NORMAL_TAIL_P = 0.2316419
NORMAL_TAIL_COEFFICIENTS = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
NORMAL_DENSITY_SCALE = (2 * math.pi) ** -0.5


@jit_inline
def _reduce_range(x: Tile) -> tuple[Tile, Tile, Tile]:
    """Split x = n ln(2) + r. Returns n, n plus the magic bias, and exp(r) - 1."""
    magic_bias = select_by_precision(x, MAGIC_BIAS_32, MAGIC_BIAS_64)
    biased_n = fma(x, LOG2_E, magic_bias)
    n = biased_n - magic_bias
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    expm1_r = fma(r * r, evaluate_polynomial(r, select_by_precision(x, COEFFICIENTS_32, COEFFICIENTS_64)), r)
    return n, biased_n, expm1_r


@jit_inline
def exp(x: Tile) -> Tile:
    limit = select_by_precision(x, 110.0, 760.0)
    magic_bias = select_by_precision(x, MAGIC_BIAS_32, MAGIC_BIAS_64)
    n, _, expm1_r = _reduce_range(minimum(maximum(x, -limit), limit))
    biased_half = fma(n, 0.5, magic_bias)  # 2^n is applied as two factors, so the result can overflow and underflow
    partial = (expm1_r + 1.0) * shift_into_exponent(biased_half)
    return partial * shift_into_exponent(n - (biased_half - magic_bias) + magic_bias)


@jit_inline
def tanh(x: Tile) -> Tile:
    """e / (e + 2) with e = exp(2|x|) - 1, which keeps its precision near zero."""
    abs_x = minimum(fabs(x), 20.0)
    _, biased_n, expm1_r = _reduce_range(abs_x + abs_x)
    power = shift_into_exponent(biased_n)
    e = fma(power, expm1_r, power - 1.0)
    return copysign(e / (e + 2.0), x)


@jit_inline
def sigmoid(x: Tile) -> Tile:
    """From e = exp(-|x|). The numerator and the denominator are scaled up, so only the division can underflow."""
    _, biased_n, expm1_r = _reduce_range(maximum(copysign(x, -1.0), select_by_precision(x, -110.0, -760.0)))
    power = shift_into_exponent(biased_n + SIGMOID_SCALE_EXPONENT)
    e = fma(power, expm1_r, power)
    return where_less(x, 0.0, e, 2.0**SIGMOID_SCALE_EXPONENT) / (e + 2.0**SIGMOID_SCALE_EXPONENT)


@jit_inline
def compute_normal_distribution(x: Tile) -> tuple[Tile, Tile]:
    """The standard normal distribution function, with an absolute error of 7.5e-8 before rounding, and its density."""
    density = exp(x * x * -0.5) * NORMAL_DENSITY_SCALE
    t = 1.0 / fma(fabs(x), NORMAL_TAIL_P, 1.0)
    tail = density * t * evaluate_polynomial(t, NORMAL_TAIL_COEFFICIENTS)
    return where_less(x, 0.0, tail, 1.0 - tail), density
