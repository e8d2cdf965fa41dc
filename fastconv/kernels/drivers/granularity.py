"""How many work items a job is divided into. Where it orders a sum, the count depends on the job's size alone."""

from fastconv.runtime.cpu import NOMINAL_CORE_COUNT
from fastconv.runtime.integers import ceil_div, round_up
from fastconv.runtime.jit import jit_inline

MACS_PER_ITEM = 1 << 20  # the multiply-adds that amortise an item's indirection buffers
MIN_ELEMENTS_PER_ITEM = 1 << 13  # the same for an item that only moves data
MIN_TARGET_ITEM_COUNT = 8  # so that several cores can share a small job
MAX_TARGET_ITEM_COUNT = 2 * NOMINAL_CORE_COUNT  # a cache limit can still give more items


@jit_inline
def get_target_item_count(mac_count: int) -> int:
    """The items to aim for in a job of `mac_count` multiply-adds. A driver's minimum item size takes precedence."""
    return max(MIN_TARGET_ITEM_COUNT, min(MAX_TARGET_ITEM_COUNT, mac_count // MACS_PER_ITEM))


@jit_inline
def get_part_size(total: int, max_part_count: int, min_size: int, multiple: int) -> int:
    """The size, rounded up to `multiple`, of at most `max_part_count` equal parts of `min_size` or more."""
    part_count = max(1, min(max_part_count, total // min_size))
    return max(1, min(total, round_up(ceil_div(total, part_count), multiple)))


@jit_inline
def get_copy_item_size(total: int, elements_per_index: int, multiple: int) -> int:
    """The indices of range(total) for each item of a stage that only moves data."""
    return get_part_size(total, total, ceil_div(MIN_ELEMENTS_PER_ITEM, max(1, elements_per_index)), multiple)


@jit_inline
def get_part(total: int, part_size: int, index: int) -> tuple[int, int]:
    """The start and the size of part `index`, clipped to `total`."""
    start = index * part_size
    return start, min(part_size, total - start)
