"""Pooling: over windows that indirection buffers describe, and over the 2x2 windows of NCHW planes."""

import functools
from typing import NamedTuple

from fastconv.microkernels.activations import IDENTITY, ActivationParameters, make_tile_derivative
from fastconv.microkernels.definition import (
    AccessRange,
    FloatPointer,
    IndexPointer,
    Microkernel,
    get_access_range,
    microkernel,
)
from fastconv.microkernels.reorder import fill_range
from fastconv.runtime.cpu import LANES
from fastconv.runtime.integers import round_up
from fastconv.runtime.jit import jit_inline, jit_internal
from fastconv.runtime.pointers import offset_pointer
from fastconv.runtime.type_aliases import Dispatcher
from fastconv.simd.lanes import deinterleave, interleave
from fastconv.simd.memory import load, masked_load, masked_store, store, zeros
from fastconv.simd.offsets import get_lane_count
from fastconv.simd.tile import Tile, where_equal, where_greater_or_nan

SUM, MAX, MAX_WITH_INDICES = range(3)
UNROLLED_TAP_COUNT = 4  # 2x2 windows have a specialised variant


class PoolWindows(NamedTuple):
    """Output row i pools the input rows at window_offsets[i] + tap_offsets[:tap_count]. A row has `width` elements.

    Output rows are contiguous. Input rows are read and written in full vectors.
    """

    window_offsets: IndexPointer
    tap_offsets: IndexPointer
    tap_count: int
    width: int

    def get_access_ranges(
        self, window_count: int, inputs: list[FloatPointer], outputs: list[FloatPointer], is_backward: bool
    ) -> list[AccessRange]:
        """The forward pass writes all of `outputs`, and the backward pass the first of `inputs`."""
        padded_width = round_up(self.width, LANES)
        axes = self.window_offsets[:window_count], self.tap_offsets[: self.tap_count]
        first_input, *other_inputs = (get_access_range(pointer, padded_width, *axes) for pointer in inputs)
        return [
            get_access_range(self.window_offsets, window_count),
            get_access_range(self.tap_offsets, self.tap_count),
            first_input.mark_written(is_backward),
            *other_inputs,
            *(
                get_access_range(pointer, window_count * self.width).mark_written(not is_backward)
                for pointer in outputs
            ),
        ]


@jit_inline
def _accumulate_tap(is_max: bool, result: Tile, argmax: Tile, value: Tile, tap: int) -> tuple[Tile, Tile]:
    """Update a window's sum, or its maximum and `argmax`, with the `value` at `tap`."""
    if is_max:
        return where_greater_or_nan(value, result, value, result), where_greater_or_nan(value, result, tap, argmax)
    return result + value, argmax


@functools.cache
def make_pool(kind: int, unrolled: bool) -> Microkernel:
    """y is `scale` times each window's sum, or its maximum. A work item is a window.

    MAX_WITH_INDICES also writes the first tap that has the maximum to `indices`, as a float.
    """

    def get_ranges(
        x: FloatPointer, y: FloatPointer, indices: FloatPointer, windows: PoolWindows, scale: float, item_count: int
    ) -> list[AccessRange]:
        outputs = [y, indices] if kind == MAX_WITH_INDICES else [y]
        return windows.get_access_ranges(item_count, [x], outputs, is_backward=False)

    @microkernel(get_ranges, kind, unrolled)
    def pool_forward(
        x: FloatPointer,
        y: FloatPointer,
        indices: FloatPointer,
        windows: PoolWindows,
        scale: float,
        start: int,
        stop: int,
    ) -> None:
        tap_count = UNROLLED_TAP_COUNT if unrolled else windows.tap_count
        width = windows.width
        for i in range(start, stop):
            for column in range(0, width, get_lane_count(x)):
                window = offset_pointer(x, windows.window_offsets[i] + column)
                result = load(window, windows.tap_offsets[0])
                argmax = zeros(x, 0)
                for tap in range(1, tap_count):
                    value = load(window, windows.tap_offsets[tap])
                    result, argmax = _accumulate_tap(kind != SUM, result, argmax, value, tap)
                masked_store(y, i * width + column, result * scale if kind == SUM else result, width - column)
                if kind == MAX_WITH_INDICES:
                    masked_store(indices, i * width + column, argmax, width - column)

    return pool_forward


class FusedActivation(NamedTuple):
    """The activation that precedes the pooling. Its `output` is the pooling's input."""

    output: FloatPointer
    parameters: ActivationParameters


def _get_backward_ranges(
    dy: FloatPointer,
    dx: FloatPointer,
    indices: FloatPointer,
    windows: PoolWindows,
    scale: float,
    fused: FusedActivation,
    accumulate: int,
    item_count: int,
) -> list[AccessRange]:
    return windows.get_access_ranges(item_count, [dx, fused.output], [dy, indices], is_backward=True)


@functools.cache
def make_pool_backward(is_max: bool, unrolled: bool, activation: int = IDENTITY) -> Microkernel:
    """The backward pass, fused with that of `activation`. Overlapping windows need `accumulate`."""
    compute_tile_grad = make_tile_derivative(activation)

    @microkernel(_get_backward_ranges, is_max, unrolled, activation)
    def pool_backward(
        dy: FloatPointer,
        dx: FloatPointer,
        indices: FloatPointer,
        windows: PoolWindows,
        scale: float,
        fused: FusedActivation,
        accumulate: int,
        start: int,
        stop: int,
    ) -> None:
        tap_count = UNROLLED_TAP_COUNT if unrolled else windows.tap_count
        width = windows.width
        for i in range(start, stop):
            for column in range(0, width, get_lane_count(dx)):
                window_offset = windows.window_offsets[i] + column
                grad = masked_load(dy, i * width + column, width - column) * scale
                argmax = masked_load(indices, i * width + column, width - column) if is_max else grad
                for tap in range(tap_count):
                    offset = window_offset + windows.tap_offsets[tap]
                    tap_grad = where_equal(argmax, tap, grad, 0.0) if is_max else grad
                    if activation != IDENTITY:
                        tap_grad = compute_tile_grad(load(fused.output, offset), tap_grad, fused.parameters)
                    store(dx, offset, tap_grad + load(dx, offset) if accumulate else tap_grad)

    return pool_backward


class PlaneGeometry(NamedTuple):
    """Contiguous planes of height x width, pooled in windows of kernel_height (1 or 2) x 2."""

    height: int
    width: int
    kernel_height: int


@jit_inline
def _load_2x2_taps(x: FloatPointer, geometry: PlaneGeometry, column_count: int) -> tuple[Tile, Tile, Tile, Tile]:
    """The four taps of the windows in `column_count` columns. A window of one row repeats that row."""
    lanes = get_lane_count(x)
    last_row_offset = (geometry.kernel_height - 1) * geometry.width
    upper_taps = deinterleave(masked_load(x, 0, column_count), masked_load(x, lanes, column_count - lanes))
    lower_left = masked_load(x, last_row_offset, column_count)
    lower_right = masked_load(x, last_row_offset + lanes, column_count - lanes)
    return upper_taps + deinterleave(lower_left, lower_right)


@functools.cache
def make_pool_2x2(is_max: bool, backward: bool) -> Dispatcher:
    """Pool x into y, or if `backward`, read the output gradient from y and write dx. A work item is a row of y.

    It vectorises along the width, so x needs no reorder. It has no access ranges: only the public kernels call it.
    """

    def pool_2x2(
        x: FloatPointer, y: FloatPointer, dx: FloatPointer, geometry: PlaneGeometry, start: int, stop: int
    ) -> None:
        height, width, kernel_height = geometry
        lanes = get_lane_count(x)
        output_height = height // kernel_height
        output_width = width // 2
        scale = 0.5 / kernel_height
        output_row = start % output_height
        plane = start // output_height
        for item in range(start, stop):
            x_offset = (plane * height + output_row * kernel_height) * width
            for column in range(0, width if backward else 2 * output_width, 2 * lanes):
                remaining = width - column
                y_offset = item * output_width + column // 2
                result = argmax = zeros(x, 0)
                if is_max or not backward:
                    taps = _load_2x2_taps(offset_pointer(x, x_offset + column), geometry, remaining)
                    result = taps[0]
                    for tap in range(1, 4):
                        if tap < 2 * kernel_height:
                            result, argmax = _accumulate_tap(is_max, result, argmax, taps[tap], tap)
                if not backward:
                    masked_store(y, y_offset, result if is_max else result * scale, remaining // 2)
                    continue
                grad = masked_load(y, y_offset, remaining // 2)
                for row in range(kernel_height):
                    even = where_equal(argmax, 2 * row, grad, 0.0) if is_max else grad * scale
                    low, high = interleave(even, where_equal(argmax, 2 * row + 1, grad, 0.0) if is_max else even)
                    masked_store(dx, x_offset + row * width + column, low, remaining)
                    masked_store(dx, x_offset + row * width + column + lanes, high, remaining - lanes)
            output_row += 1
            if output_row == output_height:
                if backward:  # a last row that no window covers has no gradient
                    uncovered = offset_pointer(dx, x_offset + kernel_height * width)
                    fill_range(uncovered, (height - output_height * kernel_height) * width, 0.0)
                plane += 1
                output_row = 0

    return jit_internal(pool_2x2, is_max, backward)
