"""Safe entry to Numba's thread pool.

The workqueue layer aborts when two threads enter it, and GNU OpenMP kills a forked child that does. So one thread
at a time holds the pool's lock, a forked child never does, and a caller without the lock does the same work serially.
"""

import ctypes
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable

import numba

from fastconv.runtime import affinity
from fastconv.runtime.resources import grow_numba_pool

MIN_TBB_INTERFACE_VERSION = 12110  # oneTBB 2021.11

_pool_lock = threading.Lock()


def _disable_pool() -> None:
    _pool_lock.acquire(blocking=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_pool)


def _has_tbb_memory_leak() -> bool:
    """Old TBB releases leak several kilobytes for every parallel region that Numba starts."""
    try:
        layer = importlib.import_module("numba.np.ufunc.tbbpool")
        return ctypes.CDLL(layer.__file__).TBB_runtime_interface_version() < MIN_TBB_INTERFACE_VERSION
    except ImportError, AttributeError:
        return False


def _get_unsuitable_layers() -> list[str]:
    layers = ["tbb"] if _has_tbb_memory_leak() else []
    places = affinity.get_openmp_places()
    if places and frozenset().union(*places) != affinity.acquire_cpus():
        layers.append("omp")  # it fixed its places before the process was bound to other CPUs
    return layers


@functools.cache
def start_pool() -> None:
    """Start the pool. That resets the thread count of an OpenMP runtime shared with PyTorch, so restore it."""
    torch = sys.modules.get("torch")
    torch_thread_count = torch.get_num_threads() if torch else 0
    grow_numba_pool()
    if "NUMBA_THREADING_LAYER_PRIORITY" not in os.environ and (unsuitable := _get_unsuitable_layers()):
        numba.config.THREADING_LAYER_PRIORITY = sorted(["tbb", "omp", "workqueue"], key=unsuitable.__contains__)
    with affinity.unpin_thread():
        numba.get_num_threads()
    if torch:
        torch.set_num_threads(torch_thread_count)


def parallel_for[Result](
    run_parallel: Callable[..., Result], run_serial: Callable[..., Result], thread_count: int, *args: object
) -> Result:
    """Call `run_parallel(thread_count, *args)` if the pool is available, else `run_serial(1, *args)`.

    `thread_count` is limited to the size of the pool.
    """
    if thread_count < 2 or not _pool_lock.acquire(blocking=False):
        return run_serial(1, *args)
    try:
        start_pool()
        return run_parallel(min(thread_count, numba.config.NUMBA_NUM_THREADS), *args)
    finally:
        _pool_lock.release()
