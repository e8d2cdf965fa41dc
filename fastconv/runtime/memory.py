"""Aligned allocation."""

import mmap
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastconv.runtime.cpu import CACHE_LINE_BYTES

MIN_PREFAULT_BYTES = 2**26


def allocate_aligned_zeros(size: int, dtype: DTypeLike) -> NDArray[Any]:
    """An array of `size` zeros, aligned to a cache line."""
    byte_count = size * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype)


@contextmanager
def prefault_pages(zeros: NDArray[np.uint8]) -> Iterator[None]:
    """Touch the pages of a large new array on another thread while the block runs."""
    with ThreadPoolExecutor(1) as pool:
        if zeros.nbytes >= MIN_PREFAULT_BYTES and threading.main_thread().is_alive():  # or `submit` would raise
            pool.submit(zeros[:: mmap.PAGESIZE].fill, 0)
        yield
