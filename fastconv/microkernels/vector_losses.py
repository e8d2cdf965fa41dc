"""Losses with options: l1, Huber, focal, Dice and contrastive. A work item is a slot of the batch.

Each writes a slot's loss and its gradient, as `losses.make_loss` does, a vector of outputs at a time.
"""

import math

from fastconv.microkernels.definition import AccessRange, FloatPointer, microkernel
from fastconv.microkernels.losses import LossBuffers
from fastconv.microkernels.rowwise import compute_row_softmax, sum_row_products, zero_tail
from fastconv.runtime.jit import jit_inline
from fastconv.runtime.pointers import offset_pointer
from fastconv.simd.lanes import reduce_sum
from fastconv.simd.logarithm import log, log1p
from fastconv.simd.memory import masked_load, masked_store, zeros
from fastconv.simd.offsets import get_lane_count
from fastconv.simd.tile import copysign, fabs, fma, maximum, minimum, where_equal, where_less
from fastconv.simd.transcendental import exp, sigmoid

MIN_POSITIVE = 1e-30  # the lower bound of a divisor, and of the argument of a logarithm


def _get_ranges(buffers: LossBuffers, *arguments: float) -> list[AccessRange]:
    """`arguments` are the loss's options, and then item_count."""
    return buffers.get_access_ranges(int(arguments[-1]))


@jit_inline
def _get_rows(buffers: LossBuffers, slot: int) -> tuple[FloatPointer, FloatPointer, FloatPointer]:
    """The outputs, the targets and the gradient of `slot`."""
    offset = slot * buffers.row.stride
    return (
        offset_pointer(buffers.outputs, offset),
        offset_pointer(buffers.targets, offset),
        offset_pointer(buffers.grads, offset),
    )


@microkernel(_get_ranges)
def compute_huber_loss(buffers: LossBuffers, delta: float, start: int, stop: int) -> None:
    """A `delta` of 0 selects the l1 loss, whose gradient is 0 where the error is."""
    width = buffers.row.width
    for slot in range(start, stop):
        y, target, grad = _get_rows(buffers, slot)
        sums = zeros(y, 0)
        for i in range(0, width, get_lane_count(y)):
            error = masked_load(y, i, width - i) - masked_load(target, i, width - i)
            if delta > 0:
                slope = minimum(maximum(error, -delta), delta)
                sums = fma(slope, fma(slope, -0.5, error), sums)
            else:
                slope = where_equal(error, 0.0, 0.0, copysign(1.0, error))
                sums = sums + fabs(error)
            masked_store(grad, i, slope / width, width - i)
        buffers.results[2 * slot] = reduce_sum(sums) / width


@microkernel(lambda buffers, sign, gamma, item_count: buffers.get_access_ranges(item_count, writes_targets=True))
def compute_softmax_focal_loss(buffers: LossBuffers, sign: float, gamma: float, start: int, stop: int) -> None:
    """The logits are sign * outputs. It overwrites the targets with the derivatives by the log-probabilities."""
    width = buffers.row.width
    for slot in range(start, stop):
        y, target, grad = _get_rows(buffers, slot)
        log_sum_exp = compute_row_softmax(y, grad, width, sign, -math.inf)
        sums = zeros(y, 0)
        slope_sums = zeros(y, 0)
        for i in range(0, width, get_lane_count(y)):
            p = masked_load(grad, i, width - i)
            # The difference cancels for a large logit with p near 1, and log(p) fails where p underflows.
            difference = fma(masked_load(y, i, width - i), sign, -log_sum_exp)
            log_p = where_less(p, MIN_POSITIVE, difference, log(maximum(p, MIN_POSITIVE)))
            complement = maximum(1.0 - p, MIN_POSITIVE)
            weight = masked_load(target, i, width - i) * exp(log(complement) * gamma)
            slope = weight * fma(p * log_p / complement, gamma, -1.0)
            sums = sums - weight * log_p
            slope_sums = slope_sums + slope
            masked_store(target, i, slope, width - i)
        slope_sum = reduce_sum(slope_sums)
        for i in range(0, width, get_lane_count(y)):
            logit_grad = fma(masked_load(grad, i, width - i), -slope_sum, masked_load(target, i, width - i))
            masked_store(grad, i, logit_grad * sign, width - i)
        buffers.results[2 * slot] = reduce_sum(sums)


@microkernel(_get_ranges)
def compute_sigmoid_focal_loss(
    buffers: LossBuffers, gamma: float, positive_weight: float, negative_weight: float, start: int, stop: int
) -> None:
    width = buffers.row.width
    for slot in range(start, stop):
        y, target, grad = _get_rows(buffers, slot)
        sums = zeros(y, 0)
        for i in range(0, width, get_lane_count(y)):
            logit = masked_load(y, i, width - i)
            t = masked_load(target, i, width - i)
            exp_neg_abs = exp(copysign(logit, -1.0))
            larger = 1.0 / (exp_neg_abs + 1.0)
            smaller = exp_neg_abs * larger
            p = where_less(logit, 0.0, smaller, larger)
            complement = where_less(logit, 0.0, larger, smaller)  # 1 - p, without cancellation
            cross_entropy = maximum(logit, 0.0) - logit * t + log1p(exp_neg_abs)
            error = maximum(fma(t, complement, (1.0 - t) * p), MIN_POSITIVE)  # 1 - p_t
            weight = fma(t, positive_weight, (1.0 - t) * negative_weight) * exp(log(error) * gamma)
            log_error_slope = fma(t, -2.0, 1.0) * p * complement / error
            slope = fma(cross_entropy * log_error_slope, gamma, (1.0 - t) * p - t * complement)
            sums = sums + zero_tail(weight * cross_entropy, y, width - i)
            masked_store(grad, i, weight * slope / width, width - i)
        buffers.results[2 * slot] = reduce_sum(sums) / width


@microkernel(_get_ranges)
def compute_dice_loss(buffers: LossBuffers, smooth: float, start: int, stop: int) -> None:
    width = buffers.row.width
    for slot in range(start, stop):
        y, target, grad = _get_rows(buffers, slot)
        intersections = zeros(y, 0)
        areas = zeros(y, 0)
        for i in range(0, width, get_lane_count(y)):
            p = zero_tail(sigmoid(masked_load(y, i, width - i)), y, width - i)
            t = masked_load(target, i, width - i)
            intersections = fma(p, t, intersections)
            areas = areas + (p + t)
            masked_store(grad, i, p, width - i)
        denominator = max(reduce_sum(areas) + smooth, MIN_POSITIVE)
        dice = (2 * reduce_sum(intersections) + smooth) / denominator
        for i in range(0, width, get_lane_count(y)):
            p = masked_load(grad, i, width - i)
            slope = fma(masked_load(target, i, width - i), -2 / denominator, dice / denominator)
            masked_store(grad, i, slope * p * (1.0 - p), width - i)
        buffers.results[2 * slot] = 1 - dice


@microkernel(_get_ranges)
def compute_contrastive_loss(buffers: LossBuffers, margin: float, start: int, stop: int) -> None:
    """The label is the first target. It also writes is_correct: a distance below margin / 2 predicts the label 1."""
    width = buffers.row.width
    for slot in range(start, stop):
        y, target, grad = _get_rows(buffers, slot)
        distance = math.sqrt(sum_row_products(y, y, width))
        is_similar = target[0] == 1
        excess = distance if is_similar else (0.0 if distance >= margin else distance - margin)  # NaN propagates
        scale = excess / distance if distance > 0 else 0.0  # the norm has the subgradient 0 at 0
        for i in range(0, width, get_lane_count(y)):
            masked_store(grad, i, masked_load(y, i, width - i) * scale, width - i)
        buffers.results[2 * slot] = excess * excess / 2
        buffers.results[2 * slot + 1] = (distance < margin / 2) == is_similar
