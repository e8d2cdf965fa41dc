"""Which jobs each job waits for: the earlier ones that access the same addresses, unless both only read them."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fastconv.compiler.accesses import Access
from fastconv.compiler.memory_planner import Placement
from fastconv.compiler.program import Buffer, MemorySpace, Program
from fastconv.compiler.scheduler import Job


class Dependencies(NamedTuple):
    """Indices of earlier jobs. A task waits for all tasks of `whole_jobs`, and for its shard's of `same_shard_jobs`."""

    whole_jobs: list[int]
    same_shard_jobs: list[int]


class _Accessor(NamedTuple):
    job_index: int
    sharded_buffer: Buffer | None  # set if each task stays in its own shard's copies


class _AddressMap:
    """For each interval of an address space: its last writer, if any, and then the readers since."""

    def __init__(self) -> None:
        self._starts = [0]
        self._writers: list[tuple[_Accessor, ...]] = [()]
        self._readers: list[tuple[_Accessor, ...]] = [()]

    def _split_at(self, address: int) -> int:
        index = bisect.bisect_left(self._starts, address)
        if self._starts[index : index + 1] != [address]:
            self._starts.insert(index, address)
            self._writers.insert(index, self._writers[index - 1])
            self._readers.insert(index, self._readers[index - 1])
        return index

    def record_access(self, low: int, high: int, is_write: bool, accessor: _Accessor) -> set[_Accessor]:
        """Returns the earlier accesses that conflict with this one."""
        span = slice(self._split_at(low), self._split_at(high))
        conflicts: set[_Accessor] = set().union(*self._writers[span])
        if is_write:
            conflicts.update(*self._readers[span])
            self._starts[span] = [low]
            self._writers[span] = [(accessor,)]
            self._readers[span] = [()]
        else:
            self._readers[span] = [(*readers, accessor) for readers in self._readers[span]]
        return conflicts


def _find_conflicts(
    program: Program, job_accesses: list[list[Access]], placements: dict[Buffer, Placement]
) -> Iterator[tuple[set[int], set[int]]]:
    """For each job, the earlier jobs that conflict with it across shards, and those that do within a shard."""
    address_maps: dict[tuple[MemorySpace, int], _AddressMap] = defaultdict(_AddressMap)
    for index, accesses in enumerate(job_accesses):
        whole_jobs: set[int] = set()
        same_shard_jobs: set[int] = set()
        for buffer, low, high, is_write, is_per_shard in accesses:
            if placements[buffer].is_private:
                continue
            space, offset, _, _ = placements[buffer]
            high += (program.count_copies(buffer) - 1) * buffer.size * is_per_shard
            addresses = offset + low * buffer.itemsize, offset + high * buffer.itemsize
            accessor = _Accessor(index, buffer if is_per_shard else None)
            for other in address_maps[space, buffer.port].record_access(*addresses, is_write, accessor):
                is_same_shard = is_per_shard and other.sharded_buffer is buffer
                (same_shard_jobs if is_same_shard else whole_jobs).add(other.job_index)
        yield whole_jobs - {index}, same_shard_jobs - {index}


def find_dependencies(
    program: Program, job_accesses: list[list[Access]], placements: dict[Buffer, Placement]
) -> list[Dependencies]:
    """Without those that others imply. They are found by address, so they cover buffers that share memory."""
    # Bit sets of the jobs that are complete when a task of a job starts: wholly, or at least in the task's shard.
    whole_ancestors: list[int] = []
    shard_ancestors: list[int] = []
    result = []
    for whole_jobs, same_shard_jobs in _find_conflicts(program, job_accesses, placements):
        dependencies = Dependencies([], [])
        whole_bits = 0
        shard_bits = 0
        for other in sorted(whole_jobs | same_shard_jobs, reverse=True):
            if other in whole_jobs and not whole_bits >> other & 1:
                dependencies.whole_jobs.append(other)
                whole_bits |= 1 << other | shard_ancestors[other]
                shard_bits |= whole_bits
            elif not shard_bits >> other & 1:
                dependencies.same_shard_jobs.append(other)
                whole_bits |= whole_ancestors[other]
                shard_bits |= 1 << other | shard_ancestors[other]
        whole_ancestors.append(whole_bits)
        shard_ancestors.append(shard_bits)
        result.append(dependencies)
    return result


def sort_by_urgency(jobs: list[Job], dependencies: list[Dependencies], worker_count: int) -> list[int]:
    """The jobs' indices, by the longest path from each to the end of the step. It is a topological order."""
    path_cycles = [0.0] * len(jobs)
    for index in reversed(range(len(jobs))):
        path_cycles[index] += jobs[index].estimate_duration(worker_count)
        for other in dependencies[index].whole_jobs + dependencies[index].same_shard_jobs:
            path_cycles[other] = max(path_cycles[other], path_cycles[index])
    return sorted(range(len(jobs)), key=lambda index: -path_cycles[index])
