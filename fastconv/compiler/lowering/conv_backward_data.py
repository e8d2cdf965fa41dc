"""backward_data as a gather: each input pixel sums the taps that read it, so no two tasks write one address."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastconv.compiler.lowering.conv_base import ConvDescriptor
from fastconv.compiler.primitives import emit_padding, estimate_streaming_cycles
from fastconv.compiler.program import CALL_CYCLES, Offsets, Program, Ref, make_offsets
from fastconv.compiler.tensor import TensorDescriptor
from fastconv.planning.geometry import WindowAxis, locate_output


class _TapGroup(NamedTuple):
    """Input positions that the same taps read: taps[t] reads positions[i] for output outputs[i] + shifts[t]."""

    positions: Offsets
    taps: Offsets
    outputs: Offsets
    shifts: Offsets


class _AxisPlan(NamedTuple):
    """`outputs` in the groups count from the start of the padding, which `margins` gives."""

    groups: list[_TapGroup]
    margins: tuple[int, int]


class Gather(NamedTuple):
    """src_grad[src_offsets[i]] sums dst_grad[dst_offsets[i] + tap_offsets[t]] times tap taps[t], in one image."""

    src_offsets: Offsets
    dst_offsets: Offsets
    tap_offsets: Offsets
    taps: Offsets


@functools.lru_cache(256)
def _plan_axis(axis: WindowAxis, allows_padding: bool) -> _AxisPlan:
    """With `allows_padding`, taps may refer to outputs that do not exist, which gives fewer groups."""
    positions_by_taps = defaultdict(list)
    for position in range(axis.input_size):
        outputs = (locate_output(axis, position, tap) for tap in range(axis.kernel_size))
        taps = tuple(
            tap
            for tap, (is_read, output) in enumerate(outputs)
            if is_read and (allows_padding or 0 <= output < axis.output_size)
        )
        positions_by_taps[taps].append(position)
    groups = []
    min_output = 0
    max_output = axis.output_size - 1
    for taps, positions in positions_by_taps.items():
        first_outputs = np.array([locate_output(axis, position, 0)[1] for position in positions])
        shifts = np.array([locate_output(axis, positions[0], tap)[1] - first_outputs[0] for tap in taps], np.int64)
        groups.append(_TapGroup(np.array(positions), np.array(taps, np.int64), first_outputs, shifts))
        if taps:
            min_output = min(min_output, int(first_outputs[0] + shifts[-1]))
            max_output = max(max_output, int(first_outputs[-1] + shifts[0]))
    groups = [group._replace(outputs=group.outputs - min_output) for group in groups]
    return _AxisPlan(groups, (-min_output, max_output - axis.output_size + 1))


def plan_gathers(
    program: Program,
    conv: ConvDescriptor,
    dst_grad: Ref,
    descriptor: TensorDescriptor,
    estimate_cycles: Callable[[int, int], float],
) -> tuple[Ref, TensorDescriptor, list[Gather]]:
    """The gathers, and the `dst_grad` that they read, which is padded where that is cheaper than more of them.

    `estimate_cycles(pixel_count, tap_count)` is the cost of one gather.
    """

    def estimate_total_cycles(plans: tuple[_AxisPlan, _AxisPlan]) -> float:
        rows, columns = plans
        padding_cycles = estimate_streaming_cycles(descriptor.size, 3) if any(rows.margins + columns.margins) else 0
        return padding_cycles + sum(
            estimate_cycles(len(row.positions) * len(column.positions), len(row.taps) * len(column.taps))
            + 2 * CALL_CYCLES
            for row in rows.groups
            for column in columns.groups
        )

    height_axis, width_axis = conv.axes
    candidates = [
        (_plan_axis(height_axis, pads_rows), _plan_axis(width_axis, pads_columns))
        for pads_rows, pads_columns in ((True, True), (False, True), (False, False))
    ]
    rows, columns = min(candidates, key=estimate_total_cycles)
    dst_grad, padded = emit_padding(program, dst_grad, descriptor, (rows.margins, columns.margins))
    src_descriptor = replace(descriptor, channels=conv.groups * conv.in_channels, width=width_axis.input_size)
    gathers = [
        Gather(
            src_descriptor.get_pixel_offsets(row.positions, column.positions),
            padded.get_pixel_offsets(row.outputs, column.outputs),
            padded.get_pixel_offsets(row.shifts, column.shifts),
            make_offsets(row.taps * width_axis.kernel_size, column.taps),
        )
        for row in rows.groups
        for column in columns.groups
    ]
    return dst_grad, padded, gathers
