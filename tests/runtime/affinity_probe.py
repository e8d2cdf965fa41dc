"""Prints the default thread count, and the CPUs that the threads of a parallel region may run on."""

import ctypes
import importlib
import json
import sys

for module_name in sys.argv[1:]:
    importlib.import_module(module_name)

import numba  # noqa: E402
import numpy as np  # noqa: E402

from fastconv.runtime.resources import get_default_thread_count  # noqa: E402
from fastconv.runtime.thread_pool import parallel_for  # noqa: E402

sched_getaffinity = ctypes.CDLL(None).sched_getaffinity
sched_getaffinity.argtypes = ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t


def read_masks(thread_count):
    masks = np.zeros((thread_count, 1024), np.uint8)
    for index in numba.prange(thread_count):
        sched_getaffinity(0, masks.shape[1], masks[index].ctypes.data)
    return masks


thread_count = get_default_thread_count(sys.modules["mpi4py.MPI"].COMM_WORLD if "mpi4py.MPI" in sys.argv else None)
masks = parallel_for(lambda count: numba.njit(parallel=True)(read_masks)(count), read_masks, thread_count)
cpus = np.flatnonzero(np.unpackbits(np.bitwise_or.reduce(masks), bitorder="little"))
sys.stdout.write(json.dumps([len(masks), cpus.tolist()]) + "\n")
