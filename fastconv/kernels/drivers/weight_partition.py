"""The division of backward_weights into work items, along input channels, output channels and pixels.

Each axis repeats some work: a chunk of output channels packs src again, a chunk of input channels packs the output
gradient again, and a split of the pixels adds a partial sum of every weight. Channels win a tie.
"""

import math
from typing import NamedTuple

from fastconv.runtime.integers import ceil_div, round_up
from fastconv.runtime.jit import jit_inline, jit_internal

MAX_OVERHEAD = 0.08  # the repeated work, as a fraction of the undivided job's cycles
MIN_TWO_CORE_CYCLES = 25_000  # from here on a second core repays any overhead


class WeightPartition(NamedTuple):
    """The input and output channels of a chunk, and the number of splits."""

    in_channels: int
    out_channels: int
    split_count: int


class PartitionCosts(NamedTuple):
    """The estimated cycles for one group: of its GEMMs, of packing each operand once, and of one partial sum."""

    gemm: float
    src: float
    grad: float
    partial_sum: float


class PartitionLimits(NamedTuple):
    """Chunks of input channels are multiples of `in_multiple`, and likewise for output channels."""

    min_in_channels: int
    in_multiple: int
    out_multiple: int
    max_split_count: int
    target_item_count: int


@jit_inline
def _count_chunks(whole: WeightPartition, part: WeightPartition) -> tuple[int, int]:
    return ceil_div(whole.in_channels, part.in_channels), ceil_div(whole.out_channels, part.out_channels)


@jit_inline
def _count_items(whole: WeightPartition, part: WeightPartition) -> int:
    in_count, out_count = _count_chunks(whole, part)
    return in_count * out_count * part.split_count


@jit_inline
def _estimate_cycles(whole: WeightPartition, part: WeightPartition, costs: PartitionCosts) -> float:
    in_count, out_count = _count_chunks(whole, part)
    return costs.gemm + costs.src * out_count + costs.grad * in_count + costs.partial_sum * part.split_count


@jit_inline
def _halve_axis(part: WeightPartition, axis: int, limits: PartitionLimits) -> WeightPartition:
    """`part` with items of half the size along `axis`, as far as `limits` allow."""
    in_channels, out_channels, split_count = part
    if axis == 0 and in_channels >= 2 * limits.min_in_channels:
        in_channels = min(in_channels, round_up(ceil_div(in_channels, 2), limits.in_multiple))
    elif axis == 1 and 2 * out_channels > 3 * limits.out_multiple:
        out_channels = round_up(ceil_div(out_channels, 2), limits.out_multiple)
    elif axis == 2:
        split_count = max(1, min(2 * split_count, limits.max_split_count))
    return WeightPartition(in_channels, out_channels, split_count)


@jit_internal
def select_partition(
    whole: WeightPartition, initial: WeightPartition, costs: PartitionCosts, limits: PartitionLimits
) -> WeightPartition:
    """Divide `initial` along its cheapest axis, until the target count or MAX_OVERHEAD is reached."""
    max_cycles = (1 + MAX_OVERHEAD) * _estimate_cycles(whole, initial, costs)
    part = initial
    while _count_items(whole, part) < limits.target_item_count:
        item_count = _count_items(whole, part)
        cycles = _estimate_cycles(whole, part, costs)
        best_part = part
        min_cycles_per_item = math.inf
        for axis in range(3):
            candidate = _halve_axis(part, axis, limits)
            added_item_count = _count_items(whole, candidate) - item_count
            candidate_cycles = _estimate_cycles(whole, candidate, costs)
            is_affordable = candidate_cycles <= max_cycles or (item_count == 1 and cycles >= MIN_TWO_CORE_CYCLES)
            if added_item_count and is_affordable:
                cycles_per_item = (candidate_cycles - cycles) / added_item_count
                if cycles_per_item < min_cycles_per_item:
                    best_part = candidate
                    min_cycles_per_item = cycles_per_item
        if best_part == part:
            break
        part = best_part
    return part
