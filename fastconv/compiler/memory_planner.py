"""Addresses for a program's buffers. Those whose live ranges do not overlap share memory."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fastconv.compiler.program import Buffer, MemorySpace, Program, Ref
from fastconv.compiler.scheduler import Job
from fastconv.runtime.cpu import CACHE_LINE_BYTES
from fastconv.runtime.integers import round_up

REUSE_DISTANCE = 6  # in jobs; memory that is reused sooner would make a task wait for unrelated ones


class Placement(NamedTuple):
    """In bytes."""

    space: MemorySpace
    offset: int
    micro_batch_stride: int = 0
    shard_stride: int = 0

    @property
    def is_private(self) -> bool:
        return self.space is MemorySpace.WORKER


class MemoryPlan(NamedTuple):
    """The arena has `shared_bytes`, and then `worker_bytes` for each worker."""

    placements: dict[Buffer, Placement]
    shared_bytes: int
    worker_bytes: int


@dataclass
class _LiveRange:
    first_job: int
    last_job: int
    first_call: int
    last_call: int
    is_task_local: bool = True


class _Allocation(NamedTuple):
    first_use: int
    last_use: int
    byte_count: int
    buffer: Buffer


def _iterate_refs(arguments: Iterable[object]) -> Iterator[Ref]:
    for argument in arguments:
        if isinstance(argument, Ref):
            yield argument
        elif isinstance(argument, tuple):
            yield from _iterate_refs(argument)


def _compute_live_ranges(jobs: list[Job], worker_count: int) -> dict[Buffer, _LiveRange]:
    ranges: dict[Buffer, _LiveRange] = {}
    call_index = 0
    for index, job in enumerate(jobs):
        # A deferrable job, or one shard of a job, can still be running when later jobs start.
        has_shard_successor = job.shard_count > 1 and index + 1 < len(jobs) and jobs[index + 1].shard_count > 1
        can_lag = worker_count > 1 and (job.is_deferrable or has_shard_successor)
        for call in job.list_calls():
            call_index += 1
            for buffer, _ in _iterate_refs(call.arguments):
                live = ranges.setdefault(buffer, _LiveRange(index, index, call_index, call_index))
                live.last_job = max(live.last_job, index + REUSE_DISTANCE * can_lag)
                live.last_call = call_index
                live.is_task_local &= len(job.parts) == 1 and index == live.first_job
                live.is_task_local &= buffer.is_per_micro_batch == call.is_per_micro_batch
    return ranges


def _allocate_first_fit(allocations: list[_Allocation]) -> tuple[dict[Buffer, int], int]:
    """Give each buffer the lowest gap that is free. Returns the offsets and the total size."""
    offsets = {}
    total_bytes = 0
    live: list[tuple[int, int, int]] = []  # (start, end, last use)
    for first_use, last_use, byte_count, buffer in sorted(allocations, key=lambda a: (a.first_use, -a.byte_count)):
        live = [interval for interval in live if interval[2] >= first_use]
        start = 0
        for other_start, other_end, _ in live:
            if start + byte_count <= other_start:
                break
            start = other_end
        bisect.insort(live, (start, start + byte_count, last_use))
        offsets[buffer] = start
        total_bytes = max(total_bytes, start + byte_count)
    return offsets, total_bytes


def plan_memory(program: Program, jobs: list[Job], worker_count: int) -> MemoryPlan:
    """A buffer that never leaves one task belongs to the worker, so that each micro-batch finds it in the cache."""
    placements: dict[Buffer, Placement] = {}
    shared: list[_Allocation] = []
    private: list[_Allocation] = []
    for buffer, live in _compute_live_ranges(jobs, worker_count).items():
        byte_count = buffer.size * buffer.itemsize
        total_bytes = round_up(byte_count * program.count_copies(buffer), CACHE_LINE_BYTES)
        strides = byte_count * buffer.is_per_micro_batch, byte_count * buffer.is_per_shard
        placements[buffer] = Placement(buffer.space, 0, *strides)
        if buffer.space > MemorySpace.WORKER:
            continue
        if buffer.is_persistent:
            shared.append(_Allocation(-1, len(jobs), total_bytes, buffer))
        elif buffer.space is MemorySpace.WORKER or live.is_task_local:
            private.append(_Allocation(live.first_call, live.last_call, round_up(byte_count, CACHE_LINE_BYTES), buffer))
        else:
            shared.append(_Allocation(live.first_job, live.last_job, total_bytes, buffer))
    shared_offsets, shared_bytes = _allocate_first_fit(shared)
    private_offsets, worker_bytes = _allocate_first_fit(private)
    placements |= {buffer: placements[buffer]._replace(offset=offset) for buffer, offset in shared_offsets.items()}
    placements |= {buffer: Placement(MemorySpace.WORKER, offset) for buffer, offset in private_offsets.items()}
    return MemoryPlan(placements, shared_bytes, worker_bytes)
