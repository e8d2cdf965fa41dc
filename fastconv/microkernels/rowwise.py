"""Softmax, normalisation, broadcasts and RBF distances, on rows of `width` values that start `stride` apart.

A work item is a row. The microkernels write full rows, with zeros from `width` to `stride`.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from fastconv.microkernels.definition import (
    AccessRange,
    FloatPointer,
    get_access_range,
    get_contiguous_ranges,
    microkernel,
)
from fastconv.microkernels.reorder import fill_range
from fastconv.runtime.jit import jit_inline
from fastconv.runtime.pointers import offset_pointer
from fastconv.simd import transcendental
from fastconv.simd.lanes import make_lane_indices, reduce_max, reduce_sum
from fastconv.simd.memory import masked_load, masked_store, splat, zeros
from fastconv.simd.offsets import get_lane_count
from fastconv.simd.tile import Tile, fma, maximum, where_equal, where_less

ROWS_PER_BLOCK = 16


class RowLayout(NamedTuple):
    width: int
    stride: int

    def get_access_ranges(
        self, row_count: int, *read: FloatPointer, written: Iterable[FloatPointer] = ()
    ) -> list[AccessRange]:
        size = (row_count - 1) * self.stride + max(self.width, self.stride) if row_count else 0
        return get_contiguous_ranges(size, *read, written=written)


@jit_inline
def zero_tail(values: Tile, like: FloatPointer, lane_count: int) -> Tile:
    """`values` in the first `lane_count` lanes, and zero in the others."""
    return where_less(make_lane_indices(like), lane_count, values, 0.0)


@jit_inline
def _subtract_max(x: FloatPointer, y: FloatPointer, width: int, sign: float, extra_logit: float) -> float:
    """Write y = sign * x - max_logit, and return max_logit, the maximum of sign * x and `extra_logit`."""
    lanes = get_lane_count(x)
    maxima = zeros(x, 0) + extra_logit
    for i in range(0, width, lanes):
        logits = where_less(make_lane_indices(x), width - i, masked_load(x, i, width - i) * sign, extra_logit)
        maxima = maximum(maxima, logits)
    max_logit = reduce_max(maxima)
    for i in range(0, width, lanes):
        masked_store(y, i, fma(masked_load(x, i, width - i), sign, -max_logit), width - i)
    return max_logit


@jit_inline
def _exponentiate_in_place(y: FloatPointer, size: int) -> None:
    for i in range(0, size, get_lane_count(y)):
        masked_store(y, i, transcendental.exp(masked_load(y, i, size - i)), size - i)


@jit_inline
def _sum_row(x: FloatPointer, width: int) -> float:
    partial_sums = zeros(x, 0)
    for i in range(0, width, get_lane_count(x)):
        partial_sums = partial_sums + masked_load(x, i, width - i)
    return reduce_sum(partial_sums)


@jit_inline
def sum_row_products(x: FloatPointer, y: FloatPointer, width: int) -> float:
    partial_sums = zeros(x, 0)
    for i in range(0, width, get_lane_count(x)):
        partial_sums = fma(masked_load(x, i, width - i), masked_load(y, i, width - i), partial_sums)
    return reduce_sum(partial_sums)


@jit_inline
def _divide_by_sum(y: FloatPointer, width: int, extra_term: float) -> float:
    """Divide y in place by sum(y) + extra_term, and return that divisor."""
    total = _sum_row(y, width) + extra_term
    for i in range(0, width, get_lane_count(y)):
        masked_store(y, i, masked_load(y, i, width - i) / total, width - i)
    return total


@jit_inline
def compute_row_softmax(x: FloatPointer, y: FloatPointer, width: int, sign: float, extra_logit: float) -> float:
    """y = softmax(sign * x), with exp(extra_logit) added to the denominator. Returns the log of the denominator."""
    max_logit = _subtract_max(x, y, width, sign, extra_logit)
    _exponentiate_in_place(y, width)
    has_extra = extra_logit > -math.inf
    return max_logit + math.log(_divide_by_sum(y, width, math.exp(extra_logit - max_logit) if has_extra else 0.0))


@microkernel(lambda x, y, layout, item_count: layout.get_access_ranges(item_count, x, written=[y]))
def softmax(x: FloatPointer, y: FloatPointer, layout: RowLayout, start: int, stop: int) -> None:
    """Each stage runs on a block of rows, so that their dependency chains overlap."""
    for block_start in range(start, stop, ROWS_PER_BLOCK):
        start_offset = block_start * layout.stride
        stop_offset = min(block_start + ROWS_PER_BLOCK, stop) * layout.stride
        for i in range(start_offset, stop_offset, layout.stride):
            _subtract_max(offset_pointer(x, i), offset_pointer(y, i), layout.width, 1.0, -math.inf)
        _exponentiate_in_place(offset_pointer(y, start_offset), stop_offset - start_offset)
        for i in range(start_offset, stop_offset, layout.stride):
            _divide_by_sum(offset_pointer(y, i), layout.width, 0.0)
            fill_range(offset_pointer(y, i + layout.width), layout.stride - layout.width, 0.0)


@microkernel(lambda y, dy, dx, layout, item_count: layout.get_access_ranges(item_count, y, dy, written=[dx]))
def softmax_backward(
    y: FloatPointer, dy: FloatPointer, dx: FloatPointer, layout: RowLayout, start: int, stop: int
) -> None:
    """dx = y * (dy - sum(y * dy))."""
    width, stride = layout
    for offset in range(start * stride, stop * stride, stride):
        mean_grad = sum_row_products(offset_pointer(y, offset), offset_pointer(dy, offset), width)
        for i in range(0, stride, get_lane_count(y)):
            grad = masked_load(y, offset + i, width - i) * (masked_load(dy, offset + i, width - i) - mean_grad)
            masked_store(dx, offset + i, grad, stride - i)


@microkernel(lambda x, y, layout, item_count: layout.get_access_ranges(item_count, x, written=[y]))
def log_softmax(x: FloatPointer, y: FloatPointer, layout: RowLayout, start: int, stop: int) -> None:
    width, stride = layout
    for offset in range(start * stride, stop * stride, stride):
        row = offset_pointer(y, offset)
        _subtract_max(offset_pointer(x, offset), row, width, 1.0, -math.inf)
        partial_sums = zeros(y, 0)  # without the maxima, whose terms of 1 would round small ones away
        maximum_counts = zeros(y, 0)
        for i in range(0, width, get_lane_count(y)):
            logits = where_less(make_lane_indices(y), width - i, masked_load(row, i, width - i), -math.inf)
            partial_sums = partial_sums + where_equal(logits, 0.0, 0.0, transcendental.exp(logits))
            maximum_counts = maximum_counts + where_equal(logits, 0.0, 1.0, 0.0)
        log_sum = math.log1p(reduce_sum(partial_sums) + (reduce_sum(maximum_counts) - 1))
        for i in range(0, width, get_lane_count(y)):
            masked_store(row, i, masked_load(row, i, width - i) - log_sum, width - i)
        fill_range(offset_pointer(row, width), stride - width, 0.0)


@microkernel(lambda y, dy, dx, layout, item_count: layout.get_access_ranges(item_count, y, dy, written=[dx]))
def log_softmax_backward(
    y: FloatPointer, dy: FloatPointer, dx: FloatPointer, layout: RowLayout, start: int, stop: int
) -> None:
    """dx = dy - exp(y) * sum(dy)."""
    width, stride = layout
    for offset in range(start * stride, stop * stride, stride):
        grad_sum = _sum_row(offset_pointer(dy, offset), width)
        for i in range(offset, offset + width, get_lane_count(y)):
            count = offset + width - i
            grad = fma(transcendental.exp(masked_load(y, i, count)), -grad_sum, masked_load(dy, i, count))
            masked_store(dx, i, grad, count)
        fill_range(offset_pointer(dx, offset + width), stride - width, 0.0)


def _get_normalization_ranges(
    x: FloatPointer, y: FloatPointer, inverse_deviations: FloatPointer, layout: RowLayout, eps: float, item_count: int
) -> list[AccessRange]:
    return [
        *layout.get_access_ranges(item_count, x, written=[y]),
        get_access_range(inverse_deviations, item_count).mark_written(),
    ]


@microkernel(_get_normalization_ranges)
def normalize_rows(
    x: FloatPointer,
    y: FloatPointer,
    inverse_deviations: FloatPointer,
    layout: RowLayout,
    eps: float,
    start: int,
    stop: int,
) -> None:
    """y = (x - mean) / sqrt(variance + eps). Each stage runs on a block of rows, as in `softmax`."""
    width, stride = layout
    lanes = get_lane_count(x)
    for block_start in range(start, stop, ROWS_PER_BLOCK):
        block = range(block_start, min(block_start + ROWS_PER_BLOCK, stop))
        for row in block:
            mean = _sum_row(offset_pointer(x, row * stride), width) / width
            for i in range(0, stride, lanes):
                centred = masked_load(x, row * stride + i, width - i) - mean
                masked_store(y, row * stride + i, zero_tail(centred, x, width - i), stride - i)
        for row in block:
            centred_row = offset_pointer(y, row * stride)
            inverse_deviations[row] = 1 / math.sqrt(sum_row_products(centred_row, centred_row, stride) / width + eps)
        for row in block:
            for i in range(row * stride, (row + 1) * stride, lanes):
                count = (row + 1) * stride - i
                masked_store(y, i, masked_load(y, i, count) * inverse_deviations[row], count)


def _get_normalization_backward_ranges(
    y: FloatPointer,
    dy: FloatPointer,
    dx: FloatPointer,
    inverse_deviations: FloatPointer,
    layout: RowLayout,
    item_count: int,
) -> list[AccessRange]:
    return [
        *layout.get_access_ranges(item_count, y, dy, written=[dx]),
        get_access_range(inverse_deviations, item_count),
    ]


@microkernel(_get_normalization_backward_ranges)
def normalize_rows_backward(
    y: FloatPointer,
    dy: FloatPointer,
    dx: FloatPointer,
    inverse_deviations: FloatPointer,
    layout: RowLayout,
    start: int,
    stop: int,
) -> None:
    """dx = (dy - mean(dy) - y * mean(y * dy)) / deviation."""
    width, stride = layout
    for row in range(start, stop):
        y_row = offset_pointer(y, row * stride)
        dy_row = offset_pointer(dy, row * stride)
        mean_grad = _sum_row(dy_row, width) / width
        slope = -sum_row_products(y_row, dy_row, width) / width
        for i in range(0, stride, get_lane_count(y)):
            grad = fma(masked_load(y_row, i, width - i), slope, masked_load(dy_row, i, width - i) - mean_grad)
            grad = zero_tail(grad * inverse_deviations[row], y, width - i)
            masked_store(dx, row * stride + i, grad, stride - i)


def _get_row_sum_ranges(
    src: FloatPointer, src_layout: RowLayout, dst: FloatPointer, dst_layout: RowLayout, item_count: int
) -> list[AccessRange]:
    return src_layout.get_access_ranges(item_count, src) + dst_layout.get_access_ranges(item_count, written=[dst])


@microkernel(_get_row_sum_ranges)
def broadcast_row_sums(
    src: FloatPointer, src_layout: RowLayout, dst: FloatPointer, dst_layout: RowLayout, start: int, stop: int
) -> None:
    """Each value in a row of dst is the sum of that row of src. With the layouts swapped, it is its own adjoint."""
    width, stride = dst_layout
    for row in range(start, stop):
        src_row = offset_pointer(src, row * src_layout.stride)
        total = src_row[0] if src_layout.width == 1 else _sum_row(src_row, src_layout.width)
        for i in range(0, stride, get_lane_count(dst)):
            masked_store(dst, row * stride + i, zero_tail(total, dst, width - i), stride - i)


class RbfOperands(NamedTuple):
    """`x` and `centres` have `feature_layout`. `values` has `value_layout`, with one column for each centre."""

    x: FloatPointer
    centres: FloatPointer
    feature_layout: RowLayout
    values: FloatPointer
    value_layout: RowLayout

    def get_access_ranges(self, row_count: int, writes_values: bool = False) -> list[AccessRange]:
        (values,) = self.value_layout.get_access_ranges(row_count, self.values)
        return [
            *self.feature_layout.get_access_ranges(self.value_layout.width, self.centres),
            *self.feature_layout.get_access_ranges(row_count, self.x),
            values.mark_written(writes_values),
        ]


@microkernel(lambda operands, item_count: operands.get_access_ranges(item_count, writes_values=True))
def compute_distances(operands: RbfOperands, start: int, stop: int) -> None:
    """Write the squared distances between the rows of x and the centres to `values`."""
    width, stride = operands.feature_layout
    centre_count, value_stride = operands.value_layout
    for row in range(start, stop):
        x = offset_pointer(operands.x, row * stride)
        distances = offset_pointer(operands.values, row * value_stride)
        fill_range(distances, value_stride, 0.0)
        for j in range(centre_count):
            partial_sums = zeros(x, 0)
            for i in range(0, width, get_lane_count(x)):
                difference = masked_load(x, i, width - i) - masked_load(operands.centres, j * stride + i, width - i)
                partial_sums = fma(difference, difference, partial_sums)
            distances[j] = reduce_sum(partial_sums)


def _get_distance_grad_ranges(
    operands: RbfOperands, dst: FloatPointer, row_count: int, wrt_centres: int, item_count: int
) -> list[AccessRange]:
    return operands.get_access_ranges(row_count) + operands.feature_layout.get_access_ranges(item_count, written=[dst])


@microkernel(_get_distance_grad_ranges)
def compute_distance_grads(
    operands: RbfOperands, dst: FloatPointer, row_count: int, wrt_centres: int, start: int, stop: int
) -> None:
    """Write the gradient of x (`row_count` rows), or of the centres. `values` holds the gradient of the distances."""
    width, stride = operands.feature_layout
    centre_count, value_stride = operands.value_layout
    operand, other_operand = (operands.centres, operands.x) if wrt_centres else (operands.x, operands.centres)
    term_count = row_count if wrt_centres else centre_count
    item_stride, term_stride = (1, value_stride) if wrt_centres else (value_stride, 1)
    for row in range(start, stop):
        for i in range(0, stride, get_lane_count(dst)):
            features = masked_load(operand, row * stride + i, width - i)
            total = zeros(dst, 0)
            for j in range(term_count):
                difference = features - masked_load(other_operand, j * stride + i, width - i)
                total = fma(splat(operands.values, row * item_stride + j * term_stride), difference, total)
            masked_store(dst, row * stride + i, total + total, stride - i)
