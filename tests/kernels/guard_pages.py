"""Arrays between two inaccessible pages, so that an out-of-bounds access is a segmentation fault."""

import ctypes
import mmap
import sys

import numpy as np

from fastconv.runtime.integers import round_up

PROT_NONE = 0


def copy_with_guard_pages(values, aligns_end=True):
    """The copy ends at the upper guard page if `aligns_end`, and otherwise starts at the lower one."""
    if sys.platform == "win32":
        return np.array(values, order="C")
    page_size = mmap.PAGESIZE
    byte_count = round_up(max(1, values.nbytes), page_size)
    memory = np.frombuffer(mmap.mmap(-1, byte_count + 2 * page_size), np.uint8)
    for offset in 0, page_size + byte_count:
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page_size), PROT_NONE) == 0
    start = page_size + (byte_count - values.nbytes if aligns_end else 0)
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array
