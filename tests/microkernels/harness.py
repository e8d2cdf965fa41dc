"""Runs one call of a program on random memory, without an execution plan."""

import ctypes

import numpy as np
from numba import types

from fastconv.compiler.program import MemorySpace, Ref
from fastconv.microkernels.batch import EMPTY_SLOT
from fastconv.microkernels.definition import compile_microkernel, get_argument_types

GUARD_SIZE = 64  # elements on both sides of a buffer
DATA_SET_SIZE = 1 << 16
DATA_SET_SPACES = MemorySpace.SAMPLES, MemorySpace.TARGETS  # they have no size, and need no ranges
SCALAR_TYPES = {types.int64: ctypes.c_int64, types.float64: ctypes.c_double, types.boolean: ctypes.c_bool}


def flatten_arguments(call):
    """(Numba type, value) for each pointer and scalar, in the order of Numba's calling convention."""

    def iterate_leaves(argument_types, arguments):
        for numba_type, argument in zip(argument_types, arguments, strict=True):
            if isinstance(numba_type, types.BaseTuple):
                yield from iterate_leaves(numba_type.types, argument)
            else:
                yield numba_type, argument

    return list(iterate_leaves(get_argument_types(call.kernel), call.arguments))


def _make_values(buffer, size, rng):
    match buffer.space:
        case MemorySpace.SAMPLES:
            return rng.normal(size=DATA_SET_SIZE).astype(np.float32)
        case MemorySpace.TARGETS:
            return np.zeros(DATA_SET_SIZE, np.int64)  # valid as labels and as values
        case MemorySpace.SAMPLE_INDICES:
            return np.resize(np.array([0, EMPTY_SLOT, 1, 2]), size)
        case MemorySpace.RANDOM_KEYS:
            return rng.integers(0, 2**62, size)
    if buffer.itemsize == 8:
        return rng.uniform(2, 3, size)  # batch statistics need a count of 2 or more
    values = rng.normal(size=size).astype(np.float32)
    values[rng.random(size) < 0.1] = 0  # a valid argmax for max pooling
    return values


def allocate_memory(call, micro_batch_count):
    """{buffer: its random bits, between guards}. A call for the whole batch gets every micro-batch's copy."""
    rng = np.random.default_rng(0)
    memory = {}
    for _, argument in flatten_arguments(call):
        if isinstance(argument, Ref) and (buffer := argument.buffer) not in memory:
            copy_count = micro_batch_count if buffer.is_per_micro_batch and not call.is_per_micro_batch else 1
            values = _make_values(buffer, buffer.size * copy_count + 2 * GUARD_SIZE, rng)
            memory[buffer] = values.view(f"u{values.itemsize}")
    return memory


def get_range_mask(ranges, buffer, size):
    """Whether one of `ranges` covers each of the `size` elements of `buffer` and its guards."""
    mask = np.zeros(size, bool)
    for pointer, low, high, _ in ranges:
        if isinstance(pointer, Ref) and pointer.buffer is buffer:
            start = GUARD_SIZE + pointer.offset
            mask[start + low : start + high] = True
    return mask


def run_call(call, memory):
    """The memory after all the call's work items. `memory` does not change."""
    result = {buffer: array.copy() for buffer, array in memory.items()}
    constants = []  # keeps the arrays alive
    values = []
    for numba_type, argument in [*flatten_arguments(call), (types.int64, 0), (types.int64, call.item_count)]:
        if isinstance(argument, Ref):
            values.append(ctypes.c_void_p(result[argument.buffer][GUARD_SIZE + argument.offset :].ctypes.data))
        elif isinstance(argument, np.ndarray):
            constants.append(np.ascontiguousarray(argument, numba_type.dtype.name))
            values.append(ctypes.c_void_p(constants[-1].ctypes.data))
        else:
            values.append(SCALAR_TYPES[numba_type](argument))
    # A Numba function returns a status, and first takes the addresses of its result and of its exception.
    outputs = [ctypes.pointer(ctypes.c_void_p()) for _ in range(2)]
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, *map(type, outputs + values))
    assert prototype(compile_microkernel(call.kernel))(*outputs, *values) <= 0
    return result
