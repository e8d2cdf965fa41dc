"""Activation functions and their derivatives. A work item is a vector."""

import functools
import math
from typing import NamedTuple

from fastconv.microkernels.definition import FloatPointer, Microkernel, get_contiguous_ranges, microkernel
from fastconv.runtime.jit import jit_inline
from fastconv.runtime.pointers import offset_pointer
from fastconv.runtime.type_aliases import Dispatcher
from fastconv.simd import transcendental
from fastconv.simd.memory import load, masked_load, masked_store, store
from fastconv.simd.offsets import get_lane_count
from fastconv.simd.tile import Tile, fma, maximum, minimum, where_less, where_less_equal

IDENTITY, RELU, LEAKY_RELU, SIGMOID, TANH, CLIP, HARDSIGMOID, ELU, HARDSWISH, SILU, GELU, GELU_TANH = range(12)
NON_MONOTONIC_KINDS = HARDSWISH, SILU, GELU, GELU_TANH  # their derivatives need the input; the others', the output

# GELU_TANH is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class ActivationParameters(NamedTuple):
    """TANH is alpha * tanh(beta * x), and CLIP limits x to alpha..beta.

    For negative x, LEAKY_RELU is beta * x, and ELU is alpha * (exp(x) - 1).
    """

    alpha: float = 1.0
    beta: float = 1.0


@jit_inline
def _compute_hardsigmoid(x: Tile) -> Tile:
    return minimum(maximum(fma(x, 1 / 6, 0.5), 0.0), 1.0)


@functools.cache
def make_tile_activation(kind: int) -> Dispatcher:
    """y = f(x) on tiles."""

    def activate_tile(x: Tile, parameters: ActivationParameters) -> Tile:
        if kind == RELU:
            return maximum(x, 0.0)
        if kind == LEAKY_RELU:
            return where_less(x, 0.0, x * parameters.beta, x)
        if kind == SIGMOID:
            return transcendental.sigmoid(x)
        if kind == TANH:
            return transcendental.tanh(x * parameters.beta) * parameters.alpha
        if kind == CLIP:
            return minimum(maximum(x, parameters.alpha), parameters.beta)
        if kind == HARDSIGMOID:
            return _compute_hardsigmoid(x)
        if kind == ELU:
            return where_less(x, 0.0, (transcendental.exp(x) - 1.0) * parameters.alpha, x)
        if kind == HARDSWISH:
            return x * _compute_hardsigmoid(x)
        if kind == SILU:
            return x * transcendental.sigmoid(x)
        if kind == GELU:
            return x * transcendental.compute_normal_distribution(x)[0]
        if kind == GELU_TANH:
            return x * transcendental.sigmoid(x * fma(x * x, GELU_CUBIC, GELU_LINEAR))
        return x

    return jit_inline(activate_tile, kind)


@functools.cache
def make_tile_derivative(kind: int) -> Dispatcher:
    """dx = dy * f'(x) on tiles. `saved` is the input x for NON_MONOTONIC_KINDS, and otherwise the output y."""

    def compute_tile_grad(saved: Tile, dy: Tile, parameters: ActivationParameters) -> Tile:
        if kind == RELU:
            return where_less_equal(saved, 0.0, 0.0, dy)
        if kind == LEAKY_RELU:
            return where_less_equal(saved, 0.0, dy * parameters.beta, dy)
        if kind == SIGMOID:
            return dy * (saved * (1.0 - saved))
        if kind == TANH:
            return dy * fma(saved * (-parameters.beta / parameters.alpha), saved, parameters.beta * parameters.alpha)
        if kind == CLIP:
            return where_less_equal(saved, parameters.alpha, 0.0, where_less(saved, parameters.beta, dy, 0.0))
        if kind == HARDSIGMOID:
            return where_less_equal(saved, 0.0, 0.0, where_less(saved, 1.0, dy * (1 / 6), 0.0))
        if kind == ELU:
            return where_less_equal(saved, 0.0, dy * (saved + parameters.alpha), dy)
        if kind == HARDSWISH:
            return where_less_equal(saved, -3.0, 0.0, where_less(saved, 3.0, dy * fma(saved, 1 / 3, 0.5), dy))
        if kind == SILU:
            gate = transcendental.sigmoid(saved)
            return dy * (gate * fma(saved, 1.0 - gate, 1.0))
        if kind == GELU:
            probability, density = transcendental.compute_normal_distribution(saved)
            return dy * fma(saved, density, probability)
        if kind == GELU_TANH:
            square = saved * saved
            gate = transcendental.sigmoid(saved * fma(square, GELU_CUBIC, GELU_LINEAR))
            return dy * fma(saved * (gate * (1.0 - gate)), fma(square, 3 * GELU_CUBIC, GELU_LINEAR), gate)
        return dy

    return jit_inline(compute_tile_grad, kind)


@functools.cache
def make_activation(kind: int) -> Microkernel:
    activate_tile = make_tile_activation(kind)

    @microkernel(lambda x, y, size, parameters, item_count: get_contiguous_ranges(size, x, written=[y]), kind)
    def activation_forward(
        x: FloatPointer, y: FloatPointer, size: int, parameters: ActivationParameters, start: int, stop: int
    ) -> None:
        lanes = get_lane_count(x)
        unmasked_stop = min(stop, size // lanes)
        unrolled_stop = start + max(0, unmasked_stop - start) // 4 * 4
        offsets = (0, lanes, 2 * lanes, 3 * lanes)  # four independent dependency chains hide the latency
        for i in range(start * lanes, unrolled_stop * lanes, 4 * lanes):
            store(offset_pointer(y, i), offsets, activate_tile(load(offset_pointer(x, i), offsets), parameters))
        for i in range(unrolled_stop * lanes, stop * lanes, lanes):
            masked_store(y, i, activate_tile(masked_load(x, i, size - i), parameters), size - i)

    return activation_forward


@functools.cache
def make_activation_backward(kind: int) -> Microkernel:
    compute_tile_grad = make_tile_derivative(kind)

    @microkernel(
        lambda saved, dy, dx, size, parameters, item_count: get_contiguous_ranges(size, saved, dy, written=[dx]), kind
    )
    def activation_backward(
        saved: FloatPointer,
        dy: FloatPointer,
        dx: FloatPointer,
        size: int,
        parameters: ActivationParameters,
        start: int,
        stop: int,
    ) -> None:
        lanes = get_lane_count(saved)
        for i in range(start * lanes, stop * lanes, lanes):
            grad = compute_tile_grad(masked_load(saved, i, size - i), masked_load(dy, i, size - i), parameters)
            masked_store(dx, i, grad, size - i)

    return activation_backward
