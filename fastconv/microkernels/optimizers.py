"""Optimizer updates, with PyTorch's formulas."""

import functools
import math
from typing import NamedTuple

from fastconv.microkernels.definition import (
    AccessRange,
    DoublePointer,
    FloatPointer,
    Microkernel,
    get_access_range,
    get_contiguous_ranges,
    microkernel,
)
from fastconv.runtime.cpu import LANES
from fastconv.simd.memory import load, store
from fastconv.simd.offsets import get_lane_count
from fastconv.simd.tile import fma, maximum, minimum, sqrt

SGD, MOMENTUM, NESTEROV, ADAM, SDLM, RMSPROP, RMSPROP_MOMENTUM, RMSPROP_CENTERED, ADADELTA = range(9)
LEARNING_RATE, BIAS_CORRECTION_1, BIAS_CORRECTION_2, SCHEDULE_WIDTH = range(4)  # the columns of a step's schedule


class UpdateBuffers(NamedTuple):
    """`first_moment` is also the momentum buffer, centered RMSprop's mean gradient and Adadelta's mean squared update.

    `second_moment` is also SDLM's curvature.
    """

    weights: FloatPointer
    grads: FloatPointer
    first_moment: FloatPointer
    second_moment: FloatPointer


class Hyperparameters(NamedTuple):
    """`beta1` is also the momentum, `beta2` RMSprop's alpha and Adadelta's rho, and `eps` SDLM's damping.

    `weight_decay` is added to the gradient.
    """

    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled_weight_decay: float
    clip_value: float


@functools.cache
def make_update(rule: int) -> Microkernel:
    """The gradient is first multiplied by grad_scale[0]. A work item is a vector of weights."""
    is_rmsprop = rule in (RMSPROP, RMSPROP_MOMENTUM, RMSPROP_CENTERED)
    averages_squares = is_rmsprop or rule in (ADAM, ADADELTA)
    updates_first_moment = rule not in (SGD, SDLM, RMSPROP)

    def get_ranges(
        buffers: UpdateBuffers,
        hyperparameters: Hyperparameters,
        schedule: DoublePointer,
        grad_scale: FloatPointer,
        item_count: int,
    ) -> list[AccessRange]:
        size = item_count * LANES
        return [
            *get_contiguous_ranges(size, buffers.grads, written=[buffers.weights]),
            get_access_range(buffers.first_moment, size).mark_written(updates_first_moment),
            get_access_range(buffers.second_moment, size).mark_written(averages_squares),
            get_access_range(schedule, SCHEDULE_WIDTH),
            get_access_range(grad_scale, 1),
        ]

    @microkernel(get_ranges, rule)
    def update_weights(
        buffers: UpdateBuffers,
        hyperparameters: Hyperparameters,
        schedule: DoublePointer,
        grad_scale: FloatPointer,
        start: int,
        stop: int,
    ) -> None:
        beta1, beta2, eps, weight_decay, decoupled_weight_decay, clip_value = hyperparameters
        learning_rate = schedule[LEARNING_RATE]
        lanes = get_lane_count(grad_scale)
        scale = grad_scale[0]
        adam_step_size = learning_rate / schedule[BIAS_CORRECTION_1]
        rsqrt_correction = 1 / math.sqrt(schedule[BIAS_CORRECTION_2])
        for i in range(start * lanes, stop * lanes, lanes):
            weight = load(buffers.weights, i)
            clipped_grad = minimum(maximum(load(buffers.grads, i) * scale, -clip_value), clip_value)
            grad = fma(weight, weight_decay, clipped_grad)
            if averages_squares:
                second_moment = fma(load(buffers.second_moment, i), beta2, grad * (1 - beta2) * grad)
                store(buffers.second_moment, i, second_moment)
            if rule == ADAM:
                first_moment = fma(load(buffers.first_moment, i), beta1, grad * (1 - beta1))
                store(buffers.first_moment, i, first_moment)
                direction = first_moment / fma(sqrt(second_moment), rsqrt_correction, eps)
                weight = fma(direction, -adam_step_size, weight * (1 - learning_rate * decoupled_weight_decay))
            elif is_rmsprop:
                if rule == RMSPROP_CENTERED:
                    mean = fma(load(buffers.first_moment, i), beta2, grad * (1 - beta2))
                    store(buffers.first_moment, i, mean)
                    second_moment = maximum(second_moment - mean * mean, 0.0)  # rounding can make it negative
                direction = grad / (sqrt(second_moment) + eps)
                if rule == RMSPROP_MOMENTUM:
                    direction = fma(load(buffers.first_moment, i), beta1, direction)
                    store(buffers.first_moment, i, direction)
                weight = fma(direction, -learning_rate, weight)
            elif rule == ADADELTA:
                update_variance = load(buffers.first_moment, i)
                direction = sqrt((update_variance + eps) / (second_moment + eps)) * grad
                store(buffers.first_moment, i, fma(update_variance, beta2, direction * (1 - beta2) * direction))
                weight = fma(direction, -learning_rate, weight)
            elif rule == SDLM:
                weight = fma(grad / (load(buffers.second_moment, i) + eps), -learning_rate, weight)
            elif rule == SGD:
                weight = fma(grad, -learning_rate, weight)
            else:
                velocity = fma(load(buffers.first_moment, i), beta1, grad)
                store(buffers.first_moment, i, velocity)
                weight = fma(fma(velocity, beta1, grad) if rule == NESTEROV else velocity, -learning_rate, weight)
            store(buffers.weights, i, weight)

    return update_weights


def _get_clip_scale_ranges(
    square_sums: DoublePointer, sum_count: int, max_norm: float, grad_scale: FloatPointer, item_count: int
) -> list[AccessRange]:
    return [get_access_range(square_sums, sum_count), get_access_range(grad_scale, 1).mark_written()]


@microkernel(_get_clip_scale_ranges)
def compute_clip_scale(
    square_sums: DoublePointer, sum_count: int, max_norm: float, grad_scale: FloatPointer, start: int, stop: int
) -> None:
    """Write the factor that clips the gradient's norm to `max_norm`, from partial sums. There is one work item."""
    total = 0.0
    for i in range(sum_count):
        total += square_sums[i]
    grad_scale[0] = min(1.0, max_norm / (math.sqrt(total) + 1e-6))
