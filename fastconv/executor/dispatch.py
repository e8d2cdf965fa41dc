"""The compiled side of a task graph: the worker that finishes a task's last dependency publishes that task."""

import numpy as np
from numpy.typing import NDArray

from fastconv.runtime.jit import jit_inline, jit_internal
from fastconv.runtime.pointers import WordPointer, make_pointer, offset_pointer
from fastconv.runtime.work_queue import (
    CACHE_LINE_STRIDE,
    close_queue,
    get_share_start,
    initialize_queue,
    publish_items,
    record_arrival,
)

type GraphWords = NDArray[np.int64]

# The header of a task graph. The fields from JOBS on are the offsets of its sections.
(
    JOB_COUNT,
    WORKER_COUNT,
    CAPACITY,
    STOP_STEP,
    JOBS,
    SUCCESSORS,
    TASK_JOBS,
    TASK_ITEMS,  # each task's item in the work queue
    ITEM_TASKS,
    STEP,  # the current one
    COUNTERS,
    QUEUE,
    HEADER_SIZE,
) = range(13)
(
    FIRST_TASK,
    FIRST_PART,
    PART_COUNT,
    SHARD_COUNT,
    WHOLE_DEPENDENCY_COUNT,
    SHARD_DEPENDENCY_COUNT,
    FIRST_WHOLE_SUCCESSOR,
    FIRST_SHARD_SUCCESSOR,
    STOP_SUCCESSOR,
    FIRST_COUNTER,  # a cache line for the job, and then one for each shard if it needs them
    JOB_SIZE,
) = range(11)
MET_DEPENDENCIES, FINISHED = range(2)  # the counters in a cache line
WHOLE_JOB = -1  # as a shard


@jit_inline
def get_section(words: WordPointer, field: int) -> WordPointer:
    return offset_pointer(words, words[field])


@jit_inline
def get_job(graph: WordPointer, index: int) -> WordPointer:
    return offset_pointer(get_section(graph, JOBS), index * JOB_SIZE)


@jit_inline
def _get_counter(graph: WordPointer, job: WordPointer, shard: int, field: int) -> WordPointer:
    return offset_pointer(get_section(graph, COUNTERS), job[FIRST_COUNTER] + (1 + shard) * CACHE_LINE_STRIDE + field)


@jit_internal
def _publish_tasks(graph: WordPointer, job: WordPointer, start: int, stop: int, worker: int) -> None:
    worker_count = graph[WORKER_COUNT]
    task_count = job[SHARD_COUNT] * job[PART_COUNT]
    items = offset_pointer(get_section(graph, TASK_ITEMS), job[FIRST_TASK])
    while start < stop:
        share_stop = min(stop, get_share_start(task_count, start * worker_count // task_count + 1, worker_count))
        publish_items(get_section(graph, QUEUE), items[start], share_stop - start, worker)
        start = share_stop


@jit_inline
def _meet_shard_dependency(graph: WordPointer, job: WordPointer, shard: int, worker: int) -> None:
    """A job's whole dependencies count as one more dependency of each shard."""
    dependency_count = job[SHARD_DEPENDENCY_COUNT] + (job[WHOLE_DEPENDENCY_COUNT] > 0)
    if record_arrival(_get_counter(graph, job, shard, MET_DEPENDENCIES), dependency_count):
        _publish_tasks(graph, job, shard * job[PART_COUNT], (shard + 1) * job[PART_COUNT], worker)


@jit_internal
def _finish_job(graph: WordPointer, job: WordPointer, worker: int) -> bool:
    """Returns whether that ends the step."""
    ends_step = False
    for index in range(job[FIRST_WHOLE_SUCCESSOR], job[FIRST_SHARD_SUCCESSOR]):
        successor_index = get_section(graph, SUCCESSORS)[index]
        successor = get_job(graph, successor_index)
        counter = _get_counter(graph, successor, WHOLE_JOB, MET_DEPENDENCIES)
        if not record_arrival(counter, successor[WHOLE_DEPENDENCY_COUNT]):
            continue
        if successor_index == graph[JOB_COUNT]:
            ends_step = True
        elif successor[SHARD_DEPENDENCY_COUNT]:
            for shard in range(successor[SHARD_COUNT]):
                _meet_shard_dependency(graph, successor, shard, worker)
        else:
            _publish_tasks(graph, successor, 0, successor[SHARD_COUNT] * successor[PART_COUNT], worker)
    return ends_step


@jit_inline
def _start_step(graph: WordPointer, step: int, worker: int) -> None:
    if step < graph[STOP_STEP] and graph[JOB_COUNT]:
        get_section(graph, STEP)[0] = step
        _finish_job(graph, get_job(graph, graph[JOB_COUNT]), worker)
    else:
        close_queue(get_section(graph, QUEUE))


@jit_internal
def start_graph(graph_address: int, first_step: int, stop_step: int) -> None:
    """Initialise the queue, and publish the first tasks."""
    graph = make_pointer(graph_address, np.int64)
    initialize_queue(get_section(graph, QUEUE), graph[WORKER_COUNT], graph[CAPACITY])
    graph[STOP_STEP] = stop_step
    _start_step(graph, first_step, 0)


@jit_internal
def finish_task(graph: WordPointer, job: WordPointer, shard: int, worker: int) -> None:
    if not record_arrival(_get_counter(graph, job, shard, FINISHED), job[PART_COUNT]):
        return
    for index in range(job[FIRST_SHARD_SUCCESSOR], job[STOP_SUCCESSOR]):
        _meet_shard_dependency(graph, get_job(graph, get_section(graph, SUCCESSORS)[index]), shard, worker)
    # Without a whole successor, the step could end while this worker still counted its arrival.
    has_whole_successor = job[FIRST_WHOLE_SUCCESSOR] < job[FIRST_SHARD_SUCCESSOR]
    is_last = has_whole_successor and record_arrival(_get_counter(graph, job, WHOLE_JOB, FINISHED), job[SHARD_COUNT])
    if is_last and _finish_job(graph, job, worker):
        _start_step(graph, get_section(graph, STEP)[0] + 1, worker)
