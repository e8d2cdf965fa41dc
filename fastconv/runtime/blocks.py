"""NumPy code on blocks of a large array, on Python threads. NumPy releases the GIL in its loops."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fastconv.runtime.resources import get_default_thread_count

BLOCK_VALUES = 1 << 17  # a block's float64 temporaries stay in the cache
MIN_BLOCKS_PER_THREAD = 4  # fewer do not repay the start of a thread


def map_blocks[T](
    function: Callable[[slice], T], item_count: int, item_size: int, threads: int | None, min_block_size: int = 1
) -> list[T]:
    """The results of `function` for consecutive slices of `item_count` items of `item_size` values each.

    The slices do not depend on `threads`.
    """
    block_size = max(min_block_size, BLOCK_VALUES // max(1, item_size))
    blocks = [slice(start, start + block_size) for start in range(0, item_count, block_size)]
    thread_count = min(threads or get_default_thread_count(), len(blocks) // MIN_BLOCKS_PER_THREAD)
    if thread_count < 2 or not threading.main_thread().is_alive():  # an executor takes no work after that
        return list(map(function, blocks))
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, blocks))
