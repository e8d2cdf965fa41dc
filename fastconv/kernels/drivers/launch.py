"""Launching a driver, from Python or from compiled code, on one thread or on several.

A driver is two compiled functions of a job, which is a record of numbers and addresses:

    make_plan(job, like, nan_safe, worker_count) -> a record with `item_counts`, one for each stage, and `workspace`
    run_item(job, plan, stage, item, shared, private) -> whether the job must run again with nan_safe=1

`like` is a pointer to the compute dtype. `shared` and `private` point to the workspace of all workers and of this one.
With nan_safe=1 a driver avoids implementations that spread a NaN or an infinity to outputs that do not depend on it.
A barrier separates the two stages. No result depends on `worker_count`: it may size only items whose sums do not meet.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import int64, prange
from numba.core.types import Boolean
from numba.extending import overload

from fastconv.kernels.type_aliases import Array, DType, Implementation
from fastconv.microkernels.definition import get_numba_type
from fastconv.runtime.calls import call_with_words, make_record_reader, store_on_stack
from fastconv.runtime.cpu import CACHE_LINE_BYTES
from fastconv.runtime.integers import round_up
from fastconv.runtime.intrinsics import set_thread_count
from fastconv.runtime.jit import get_function_address, jit_entry, jit_inline, jit_internal
from fastconv.runtime.pointers import WordPointer, get_data_pointer, keep_alive, make_pointer, offset_pointer
from fastconv.runtime.resources import get_default_thread_count
from fastconv.runtime.thread_pool import parallel_for, start_pool
from fastconv.runtime.type_aliases import NumbaType
from fastconv.runtime.work_queue import (
    CACHE_LINE_STRIDE,
    CAPACITY,
    NO_ITEM,
    PRIORITY_COUNT,
    claim_item,
    close_queue,
    destroy_queue,
    get_queue_layout,
    get_share_start,
    initialize_queue,
    publish_items,
    record_arrival,
    wait_for_item,
)
from fastconv.simd.symbols import make_address_resolver

type Job = tuple[object, ...]
type JitFunction = Any  # a Numba dispatcher
type Runner = Callable[[int, int, Job], None]  # of (worker_count, worker_address, job)
type Launcher = Callable[[Job, DType, int, bool | None, tuple[Array, ...]], None]

MACS_PER_THREAD = 400_000  # the multiply-adds that amortise waking one more thread
STAGE_COUNT = 2

# Indices into the int64 state that a launch's workers share. The counter has its own cache line.
WORKER_COUNT, NAN_SAFE, NEEDS_RERUN, SHARED_BYTES, PRIVATE_BYTES, WORKSPACE_ADDRESS, QUEUE_ADDRESS = range(7)
STAGE, ITEM_COUNTS = 7, 8  # the current stage, and then the item count of each
FINISHED_COUNT = 2 * CACHE_LINE_STRIDE
STATE_SIZE = 3 * CACHE_LINE_STRIDE

QUERY_WORKSPACE = -1  # as a worker index: only write the workspace's size and the item counts to the state
WORD_SIGNATURE = (int64,) * 3


class WorkspaceRequirements(NamedTuple):
    shared_bytes: int
    private_bytes: int  # for each worker


class Driver(NamedTuple):
    job_type: type
    make_plan: JitFunction
    run_item: JitFunction


@jit_internal
def _start_stage(state: WordPointer, stage: int, publisher: int) -> None:
    """Publish a contiguous share of the stage's items to each worker."""
    queue = make_pointer(state[QUEUE_ADDRESS], np.int64)
    worker_count = state[WORKER_COUNT]
    item_count = state[ITEM_COUNTS + stage]
    state[STAGE] = stage
    for worker in range(worker_count):
        start = get_share_start(item_count, worker, worker_count)
        stop = get_share_start(item_count, worker + 1, worker_count)
        if start < stop:
            publish_items(queue, worker * PRIORITY_COUNT * queue[CAPACITY], stop - start, publisher)
    if stage or not state[ITEM_COUNTS + 1]:
        close_queue(queue)


@jit_internal
def _claim_next_item(state_address: int, worker: int, has_finished_item: int) -> int:
    """An item of state[STAGE], or NO_ITEM once none is left. The worker that ends a stage starts the next."""
    state = make_pointer(state_address, np.int64)
    queue = make_pointer(state[QUEUE_ADDRESS], np.int64)
    ends_in_barrier = has_finished_item and not state[STAGE] and state[ITEM_COUNTS + 1]
    if ends_in_barrier and record_arrival(offset_pointer(state, FINISHED_COUNT), state[ITEM_COUNTS]):
        _start_stage(state, 1, worker)
    item = claim_item(queue, worker)
    if item == NO_ITEM:
        item = wait_for_item(queue, worker)
    if item == NO_ITEM:
        return NO_ITEM
    owner, position = divmod(item, PRIORITY_COUNT * queue[CAPACITY])
    return get_share_start(state[ITEM_COUNTS + state[STAGE]], owner, state[WORKER_COUNT]) + position


@functools.cache
def _make_worker(driver: Driver, dtype: DType) -> JitFunction:
    job_type, make_plan, run_item = driver
    read_job = make_record_reader(get_numba_type(job_type))

    def run_worker(job_address: int, state_address: int, worker: int) -> None:
        state = make_pointer(state_address, np.int64)
        job = read_job(job_address)
        shared = make_pointer(state[WORKSPACE_ADDRESS], dtype)
        plan = make_plan(job, shared, state[NAN_SAFE], state[WORKER_COUNT])
        if worker == QUERY_WORKSPACE:
            state[SHARED_BYTES] = round_up(plan.workspace.shared_bytes, CACHE_LINE_BYTES)
            state[PRIVATE_BYTES] = round_up(plan.workspace.private_bytes, CACHE_LINE_BYTES)
            for stage in range(STAGE_COUNT):
                state[ITEM_COUNTS + stage] = plan.item_counts[stage]
            return
        private = make_pointer(state[WORKSPACE_ADDRESS] + state[SHARED_BYTES] + worker * state[PRIVATE_BYTES], dtype)
        has_finished_item = 0
        while True:
            item = _claim_next_item(state_address, worker, has_finished_item)
            if item == NO_ITEM:
                return
            if run_item(job, plan, state[STAGE], item, shared, private):
                state[NEEDS_RERUN] = 1
            has_finished_item = 1

    return jit_internal(run_worker, job_type.__name__, dtype.__name__)


@jit_inline
def _start_launch(worker_count: int, worker_address: int, job_address: int, nan_safe: int) -> tuple[Array, Array]:
    """The workers' shared state, and the memory of the queue and the workspace that it points to."""
    state = np.zeros(STATE_SIZE, np.int64)
    state[WORKER_COUNT] = worker_count
    state[NAN_SAFE] = nan_safe
    call_with_words(worker_address, job_address, state.ctypes.data, QUERY_WORKSPACE)
    capacity = 1 + max(state[ITEM_COUNTS], state[ITEM_COUNTS + 1]) // worker_count
    queue_bytes = 8 * get_queue_layout(worker_count, capacity)[-1]
    workspace_bytes = state[SHARED_BYTES] + worker_count * state[PRIVATE_BYTES]
    memory = np.empty(queue_bytes + workspace_bytes + CACHE_LINE_BYTES, np.uint8)
    state[QUEUE_ADDRESS] = round_up(np.int64(memory.ctypes.data).item(), CACHE_LINE_BYTES)
    state[WORKSPACE_ADDRESS] = state[QUEUE_ADDRESS] + queue_bytes
    initialize_queue(make_pointer(state[QUEUE_ADDRESS], np.int64), worker_count, capacity)
    _start_stage(get_data_pointer(state), 0 if state[ITEM_COUNTS] else 1, 0)
    return state, memory


@jit_inline
def _finish_launch(state: Array, memory: Array) -> bool:
    """Returns whether the job must run again."""
    destroy_queue(make_pointer(state[QUEUE_ADDRESS], np.int64))
    keep_alive(memory)
    return state[NEEDS_RERUN] != 0


def _run_serial(worker_count: int, worker_address: int, job_address: int) -> None:
    for nan_safe in range(2):
        state, memory = _start_launch(1, worker_address, job_address, nan_safe)
        call_with_words(worker_address, job_address, state.ctypes.data, 0)
        if not _finish_launch(state, memory):
            return


def _run_parallel(worker_count: int, worker_address: int, job_address: int) -> None:
    for nan_safe in range(2):
        state, memory = _start_launch(worker_count, worker_address, job_address, nan_safe)
        previous_thread_count = set_thread_count(worker_count)
        for worker in prange(worker_count):
            call_with_words(worker_address, job_address, state.ctypes.data, np.int64(worker))
        set_thread_count(previous_thread_count)
        if not _finish_launch(state, memory):
            return


_RUNNERS = {"serial": jit_internal(_run_serial), "parallel": jit_entry(_run_parallel, parallel=True)}
_DRIVERS: dict[str, Driver] = {}


@functools.cache
def get_runner_address(mode: str) -> int:
    if mode == "parallel":
        start_pool()
    return get_function_address(_RUNNERS[mode], WORD_SIGNATURE)


@functools.cache
def get_worker_address(job_name: str, dtype_name: str) -> int:
    return get_function_address(_make_worker(_DRIVERS[job_name], getattr(np, dtype_name)), WORD_SIGNATURE)


@jit_entry
def _call_runner(runner_address: int, worker_count: int, worker_address: int, job: Job) -> None:
    if call_with_words(runner_address, worker_count, worker_address, store_on_stack(job)):
        raise MemoryError("cannot allocate the kernel's workspace")


def make_launcher(job_type: type, make_plan: JitFunction, run_item: JitFunction) -> Launcher:
    """The function launch(job, dtype, mac_count, parallel, arrays), which keeps `arrays` alive while it runs.

    `mac_count`, the job's cost in multiply-adds, limits the thread count. `parallel=None` means all cores from Python,
    and the calling thread from compiled code.
    """
    job_name = job_type.__name__
    _DRIVERS[job_name] = Driver(job_type, make_plan, run_item)

    @functools.cache
    def compile_driver(dtype: DType) -> tuple[Runner, Runner, int]:
        """Compile everything that any shape could need. The entry point is called without Numba's dispatch."""
        call_runner = _call_runner.compile((*WORD_SIGNATURE, get_numba_type(job_type)))
        run_parallel = functools.partial(call_runner, get_runner_address("parallel"))
        run_serial = functools.partial(call_runner, get_runner_address("serial"))
        return run_parallel, run_serial, get_worker_address(job_name, dtype.__name__)

    def launch(job: Job, dtype: DType, mac_count: int, parallel: bool | None, arrays: tuple[Array, ...]) -> None:
        run_parallel, run_serial, worker_address = compile_driver(dtype)
        if mac_count < 2 * MACS_PER_THREAD or not (parallel is None or parallel):
            run_serial(1, worker_address, job)
        else:
            thread_count = min(get_default_thread_count(), mac_count // MACS_PER_THREAD)
            parallel_for(run_parallel, run_serial, thread_count, worker_address, job)

    @overload(launch, strict=False)
    def overload_launch(
        job: NumbaType, dtype: NumbaType, mac_count: NumbaType, parallel: NumbaType, arrays: NumbaType
    ) -> Implementation:
        allows_threads = isinstance(parallel, Boolean)
        max_threads = get_default_thread_count()
        resolve_worker = make_address_resolver(get_worker_address, job_name, str(dtype.dtype))
        resolve_serial = make_address_resolver(get_runner_address, "serial")
        resolve_parallel = make_address_resolver(get_runner_address, "parallel") if allows_threads else resolve_serial

        def launch_compiled(job: Job, dtype: DType, mac_count: int, parallel: bool | None, arrays: Array) -> None:
            worker_count = min(max_threads, mac_count // MACS_PER_THREAD) if allows_threads and parallel else 1
            runner_address = resolve_parallel() if worker_count > 1 else resolve_serial()
            _call_runner(runner_address, worker_count, resolve_worker(), job)

        return launch_compiled

    return launch
