"""The plan of a driver whose work items are equal parts of one range, and that needs no workspace."""

from typing import NamedTuple

from fastconv.kernels.drivers.granularity import MAX_TARGET_ITEM_COUNT, MIN_ELEMENTS_PER_ITEM
from fastconv.kernels.drivers.launch import WorkspaceRequirements
from fastconv.runtime.integers import ceil_div
from fastconv.runtime.jit import jit_inline

MAX_ELEMENTS_PER_ITEM = 1 << 19  # a huge page of float32. Items grow up to it, so that cores fault on different pages


class RangePlan(NamedTuple):
    """Work item i covers `item_size` indices of range(size), from i * item_size on."""

    item_counts: tuple[int, int]
    workspace: WorkspaceRequirements
    size: int
    item_size: int


@jit_inline
def make_range_plan(size: int, elements_per_index: int) -> RangePlan:
    min_size = MIN_ELEMENTS_PER_ITEM // max(1, elements_per_index)
    max_size = MAX_ELEMENTS_PER_ITEM // max(1, elements_per_index)
    item_size = max(1, min_size, min(max_size, size // MAX_TARGET_ITEM_COUNT))
    return RangePlan((ceil_div(size, item_size), 0), WorkspaceRequirements(0, 0), size, item_size)
