"""The compiled interpreter of a command buffer. Each worker runs the tasks of a task graph that it claims."""

import numpy as np
from numba import int64, prange
from numpy.typing import NDArray

from fastconv.executor import dispatch
from fastconv.executor.dispatch import GraphWords, get_section
from fastconv.runtime.calls import call_adapter, call_with_words
from fastconv.runtime.intrinsics import (
    FLUSH_DENORMALS,
    atomic_load,
    get_float_mode,
    read_cycle_counter,
    set_float_mode,
    set_thread_count,
)
from fastconv.runtime.jit import get_function_address, jit_entry, jit_inline, jit_internal
from fastconv.runtime.pointers import WordPointer, get_data_pointer, make_pointer, offset_pointer
from fastconv.runtime.work_queue import NO_ITEM, claim_item, destroy_queue, wait_for_item

type CommandBuffer = NDArray[np.int64]

# The header of a command buffer. The fields from COMMANDS on are the offsets of its sections.
(
    FIRST_STEP,
    STOP_STEP,
    WORKER_COUNT,
    IS_CANCELLED,
    FAILED_LABEL,  # the label + 1 of a microkernel that raised
    MICRO_BATCH_COUNT,
    BINDING_COUNT,
    BASE_STRIDE,
    PROFILE_STRIDE,
    LABEL_COUNT,
    RUN_WORKER,  # the addresses of two functions; Numba would optimise a direct callee again in each caller
    START_GRAPH,
    COMMANDS,
    PART_BOUNDS,  # the first command of each part of each job
    ARGUMENTS,
    BINDINGS,
    BASES,  # each worker's address of each binding in the current step
    PROFILE,
    HEADER_SIZE,
) = range(19)
ADAPTER, KERNEL, FIRST_ARGUMENT, START, STOP, LABEL, COMMAND_SIZE = range(7)
ADDRESS, WORKER_STRIDE, STEP_STRIDE, BINDING_SIZE = range(4)
EVENT_SIZE = 4  # label, start, end, task
NO_TASK = -1
ALONE = -1  # as a worker: run the tasks in their order, without the queue


@jit_inline
def _record_event(header: WordPointer, worker: int, label: int, start_ticks: int, task: int) -> int:
    """A worker's profile has the ticks of each label, those of each label's waits, an event count, and the events."""
    ticks = read_cycle_counter()
    count_index = 2 * header[LABEL_COUNT]
    profile = offset_pointer(header, header[PROFILE] + worker * header[PROFILE_STRIDE])
    profile[label] += ticks - start_ticks
    event = count_index + 1 + EVENT_SIZE * profile[count_index]
    if event + EVENT_SIZE <= header[PROFILE_STRIDE]:
        profile[event], profile[event + 1], profile[event + 2], profile[event + 3] = label, start_ticks, ticks, task
        profile[count_index] += 1
    return ticks


@jit_inline
def _resolve_bindings(header: WordPointer, bases: WordPointer, worker: int, step: int) -> None:
    for index in range(header[BINDING_COUNT]):
        binding = offset_pointer(get_section(header, BINDINGS), index * BINDING_SIZE)
        bases[index] = binding[ADDRESS] + worker * binding[WORKER_STRIDE] + step * binding[STEP_STRIDE]


@jit_internal
def _run_worker(header_address: int, graph_address: int, worker: int) -> None:
    is_alone = worker == ALONE
    worker = max(worker, 0)
    header = make_pointer(header_address, np.int64)
    graph = make_pointer(graph_address, np.int64)
    queue = get_section(graph, dispatch.QUEUE)
    float_mode = get_float_mode()
    set_float_mode(float_mode | FLUSH_DENORMALS)
    is_profiling = header[PROFILE_STRIDE] > 0
    bases = offset_pointer(get_section(header, BASES), worker * header[BASE_STRIDE])
    task_count = dispatch.get_job(graph, graph[dispatch.JOB_COUNT])[dispatch.FIRST_TASK]
    resolved_step = -1
    step = header[FIRST_STEP]
    task = NO_TASK
    label = 0  # a wait counts for the call before it
    ticks = read_cycle_counter()
    while task_count:
        if is_alone:
            task += 1
            if task == task_count:
                task = 0
                step += 1
            if step >= header[STOP_STEP]:
                break
        else:
            item = claim_item(queue, worker)
            if item == NO_ITEM:
                item = wait_for_item(queue, worker)
                if is_profiling:
                    ticks = _record_event(header, worker, header[LABEL_COUNT] + label, ticks, NO_TASK)
                if item == NO_ITEM:
                    break
            task = get_section(graph, dispatch.ITEM_TASKS)[item]
            step = get_section(graph, dispatch.STEP)[0]
        if step != resolved_step:
            _resolve_bindings(header, bases, worker, step)
            resolved_step = step

        job = dispatch.get_job(graph, get_section(graph, dispatch.TASK_JOBS)[task])
        shard, part = divmod(task - job[dispatch.FIRST_TASK], job[dispatch.PART_COUNT])
        bounds = offset_pointer(get_section(header, PART_BOUNDS), job[dispatch.FIRST_PART] + part)
        shard_count = job[dispatch.SHARD_COUNT]
        micro_batch_count = header[MICRO_BATCH_COUNT] if shard_count > 1 else 1
        first_micro_batch = micro_batch_count * shard // shard_count
        for micro_batch in range(first_micro_batch, micro_batch_count * (shard + 1) // shard_count):
            for index in range(bounds[0], bounds[1]):
                if atomic_load(offset_pointer(header, IS_CANCELLED)):
                    break
                command = offset_pointer(get_section(header, COMMANDS), index * COMMAND_SIZE)
                arguments = offset_pointer(get_section(header, ARGUMENTS), command[FIRST_ARGUMENT])
                label = command[LABEL]
                if call_adapter(
                    command[ADAPTER],
                    command[KERNEL],
                    arguments,
                    bases,
                    micro_batch,
                    shard,
                    command[START],
                    command[STOP],
                ):
                    header[FAILED_LABEL] = label + 1
                if is_profiling and (index + 1 == bounds[1] or label != command[COMMAND_SIZE + LABEL]):
                    ticks = _record_event(header, worker, label, ticks, task)
        if not is_alone:
            dispatch.finish_task(graph, job, shard, worker)
    set_float_mode(float_mode)


def link_runner(words: CommandBuffer) -> None:
    """Compile or load the functions that `run_serial` and `run_parallel` call by address."""
    words[RUN_WORKER] = get_function_address(_run_worker, (int64,) * 3)
    words[START_GRAPH] = get_function_address(dispatch.start_graph, (int64,) * 3)


@jit_entry
def run_serial(thread_count: int, words: CommandBuffer, graph_words: GraphWords) -> None:
    call_with_words(words[RUN_WORKER], words.ctypes.data, graph_words.ctypes.data, ALONE)


def _run_parallel(thread_count: int, words: CommandBuffer, graph_words: GraphWords) -> None:
    call_with_words(words[START_GRAPH], graph_words.ctypes.data, words[FIRST_STEP], words[STOP_STEP])
    header_address = words.ctypes.data
    graph_address = graph_words.ctypes.data
    previous_count = set_thread_count(thread_count)
    for worker in prange(words[WORKER_COUNT]):
        call_with_words(words[RUN_WORKER], header_address, graph_address, int64(worker))
    set_thread_count(previous_count)
    destroy_queue(get_section(get_data_pointer(graph_words), dispatch.QUEUE))


run_parallel = jit_entry(_run_parallel, parallel=True)


@jit_entry
def read_ticks() -> int:
    return read_cycle_counter()
