"""Diagonal second derivatives for SDLM, where they are not a backward pass with squared factors."""

import functools
import math

from fastconv.microkernels.definition import AccessRange, FloatPointer, Microkernel, get_access_range, microkernel
from fastconv.microkernels.losses import BINARY_CROSS_ENTROPY, CROSS_ENTROPY, SQUARED_ERROR, LossBuffers
from fastconv.microkernels.rowwise import RowLayout, compute_row_softmax
from fastconv.runtime.pointers import offset_pointer
from fastconv.simd.lanes import make_lane_indices
from fastconv.simd.memory import masked_store, splat, zeros
from fastconv.simd.offsets import get_lane_count
from fastconv.simd.tile import fma, where_less


@functools.cache
def make_loss_curvature(kind: int) -> Microkernel:
    """Fill `grads` with a loss's second derivatives. `kind` and `coefficient` are make_loss's. A work item is a slot.

    For the RBF losses, the result is the weight of each distance in the RBF layer's own second derivative.
    """

    @microkernel(
        lambda buffers, coefficient, item_count: buffers.get_access_ranges(item_count, writes_results=False), kind
    )
    def compute_loss_curvature(buffers: LossBuffers, coefficient: float, start: int, stop: int) -> None:
        width, stride = buffers.row
        for slot in range(start, stop):
            outputs = offset_pointer(buffers.outputs, slot * stride)
            targets = offset_pointer(buffers.targets, slot * stride)
            curvature = offset_pointer(buffers.grads, slot * stride)
            if kind == CROSS_ENTROPY:
                compute_row_softmax(outputs, curvature, width, coefficient, -math.inf)
                target_sum = 0.0
                for i in range(width):
                    target_sum += targets[i]
                for i in range(width):
                    curvature[i] = target_sum * curvature[i] * (1 - curvature[i])
            elif kind == BINARY_CROSS_ENTROPY:
                for i in range(width):
                    exp_neg_abs = math.exp(-abs(outputs[i]))
                    probability = (1.0 if outputs[i] >= 0 else exp_neg_abs) / (1.0 + exp_neg_abs)
                    curvature[i] = probability * (1 - probability) / width
            else:
                for i in range(width):
                    curvature[i] = 2 * coefficient if kind == SQUARED_ERROR else targets[i]

    return compute_loss_curvature


def _get_distance_ranges(
    src: FloatPointer,
    item_stride: int,
    term_stride: int,
    term_count: int,
    dst: FloatPointer,
    row: RowLayout,
    item_count: int,
) -> list[AccessRange]:
    return [
        get_access_range(src, 1, (item_count, item_stride), (term_count, term_stride)),
        get_access_range(dst, item_count * row.stride).mark_written(),
    ]


@microkernel(_get_distance_ranges)
def compute_distance_curvature(
    src: FloatPointer,
    item_stride: int,
    term_stride: int,
    term_count: int,
    dst: FloatPointer,
    row: RowLayout,
    start: int,
    stop: int,
) -> None:
    """Fill row i of dst with twice the sum over j of src[i * item_stride + j * term_stride]. A work item is a row.

    A squared distance has the second derivative 2 in every feature of both operands.
    """
    for i in range(start, stop):
        for column in range(0, row.stride, get_lane_count(dst)):
            mask = where_less(make_lane_indices(dst), row.width - column, 1.0, 0.0)
            totals = zeros(dst, 0)
            for j in range(term_count):
                totals = fma(splat(src, i * item_stride + j * term_stride), mask, totals)
            masked_store(dst, i * row.stride + column, totals + totals, row.stride - column)
