"""A task graph on any number of simulated workers, with the work queue's policy and stated costs."""

import heapq
import itertools
from collections import Counter
from typing import NamedTuple

from fastconv.compiler.program import MemorySpace
from fastconv.runtime.cpu import L2_BYTES
from fastconv.runtime.work_queue import GROUP_SIZE, PRIORITY_COUNT


class Costs(NamedTuple):
    atomic_seconds: float = 0.1e-6  # an atomic operation on a cache line that another core holds
    spin_seconds: float = 200e-6  # a worker that waits longer is asleep
    wake_call_seconds: float = 3e-6  # for the worker that wakes another
    wake_up_seconds: float = 50e-6  # until that one runs
    bytes_per_second: float = 250e9  # shared by all workers: one server socket with eight DDR5 channels
    transfer_bytes_per_second: float = 10e9  # into one core, from the caches of others


class Traffic(NamedTuple):
    """The bytes of one task."""

    shared_bytes: float  # as if no cache kept data from job to job; a written byte is read first, so it counts twice
    transferred_bytes: float  # those that one thread finds in its own cache, and that other workers would hold


def estimate_traffic(plan, job_index):
    """Data is transferred where it passes between the shards and the whole batch, as weights and gradients do."""
    job = plan.jobs[job_index]
    shared_bytes = Counter()
    transferred_bytes = Counter()
    for buffer, low, high, is_write, is_per_shard in plan.job_accesses[job_index]:
        if plan.memory_plan.placements[buffer].is_private:
            continue
        byte_count = (high - low) * buffer.itemsize * (plan.program.count_copies(buffer) if is_per_shard else 1)
        shared_bytes[buffer] = max(shared_bytes[buffer], byte_count * (1 + is_write))
        if not is_per_shard and byte_count <= L2_BYTES and buffer.space in (MemorySpace.ARENA, MemorySpace.WEIGHTS):
            reader_count = min(job.shard_count, plan.worker_count)
            transferred_bytes[buffer] = byte_count * reader_count * (1 - 1 / plan.worker_count)
    return Traffic(shared_bytes.total() / job.task_count, transferred_bytes.total() / job.task_count)


class Simulation:
    """One step. While the running tasks ask for more than the shared bandwidth, all of them slow down alike."""

    def __init__(self, graph, task_seconds, job_traffic, costs):
        """`task_seconds` and `job_traffic` are in the order of `graph`."""
        self._graph = graph
        self._task_seconds = task_seconds
        self._job_traffic = job_traffic
        self._costs = costs
        self._ready = [[] for _ in range(graph.worker_count * PRIORITY_COUNT)]  # a heap of tasks for each list
        self._idle_since = dict.fromkeys(range(graph.worker_count), 0.0)
        self._events = []
        self._event_numbers = itertools.count()
        self._counters = Counter()
        self._counter_free_times = Counter()
        self._now = 0.0  # on the workers' clock, which runs slowly while bandwidth is short
        self._demand = 0.0  # bytes per second
        self._started_count = 0

    def run(self):
        """The seconds of a second step, which starts with the workers that fell asleep in the first."""
        self._run_step()
        return self._run_step()

    def _run_step(self):
        seconds = 0.0
        self._counters.clear()
        self._started_count = 0
        worker = max(self._idle_since, key=self._idle_since.get)  # it ended the previous step
        del self._idle_since[worker]
        self._schedule(self._finish_job(len(self._graph.jobs), worker, self._now), self._claim_task, worker)
        while self._events:
            time, _, action, arguments = heapq.heappop(self._events)
            seconds += (time - self._now) * max(1.0, self._demand / self._costs.bytes_per_second)
            self._now = time
            action(*arguments)
        if self._started_count != len(self._task_seconds):
            raise AssertionError(f"{self._started_count} of {len(self._task_seconds)} tasks started")
        return seconds

    def _schedule(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._event_numbers), action, arguments))

    def _record_arrival(self, counter, expected_count, time):
        """Whether it is the last, and when it ends. Arrivals at one counter take turns."""
        if expected_count > 1:
            time = max(time, self._counter_free_times[counter]) + self._costs.atomic_seconds
            self._counter_free_times[counter] = time
        self._counters[counter] += 1
        return self._counters[counter] == expected_count, time

    def _claim_task(self, worker):
        owners = sorted(range(self._graph.worker_count), key=lambda owner: owner ^ worker)
        group = [owner for owner in owners if owner ^ worker < GROUP_SIZE]
        for search in group, owners:
            for priority, owner in itertools.product(range(PRIORITY_COUNT), search):
                if ready := self._ready[owner * PRIORITY_COUNT + priority]:
                    self._start_task(heapq.heappop(ready), worker, (1 + (owner ^ worker)) * self._costs.atomic_seconds)
                    return
        self._idle_since[worker] = self._now

    def _start_task(self, task, worker, claim_seconds):
        shared_bytes, transferred_bytes = self._job_traffic[self._graph.task_jobs[task]]
        seconds = claim_seconds + self._task_seconds[task] + transferred_bytes / self._costs.transfer_bytes_per_second
        demand = shared_bytes / seconds
        self._demand += demand
        self._started_count += 1
        self._schedule(self._now + seconds, self._finish_task, task, worker, demand)

    def _finish_task(self, task, worker, demand):
        self._demand -= demand
        job_index = self._graph.task_jobs[task]
        job = self._graph.jobs[job_index]
        shard = (task - self._graph.first_tasks[job_index]) // len(job.parts)
        is_last, time = self._record_arrival(("parts", job_index, shard), len(job.parts), self._now)
        if is_last:
            for successor in self._graph.successors[job_index].same_shard_jobs:
                time = self._meet_shard_dependency(successor, shard, worker, time)
            is_last, time = self._record_arrival(("shards", job_index), job.shard_count, time)
            if is_last:
                time = self._finish_job(job_index, worker, time)
        self._schedule(time, self._claim_task, worker)

    def _finish_job(self, job_index, worker, time):
        for successor in self._graph.successors[job_index].whole_jobs:
            whole_jobs, same_shard_jobs = self._graph.dependencies[successor]
            is_last, time = self._record_arrival(("whole", successor), len(whole_jobs), time)
            if not is_last or successor == len(self._graph.jobs):
                continue
            job = self._graph.jobs[successor]
            if same_shard_jobs:
                for shard in range(job.shard_count):
                    time = self._meet_shard_dependency(successor, shard, worker, time)
            else:
                time = self._publish_tasks(successor, range(job.task_count), worker, time)
        return time

    def _meet_shard_dependency(self, job_index, shard, worker, time):
        whole_jobs, same_shard_jobs = self._graph.dependencies[job_index]
        is_last, time = self._record_arrival(("shard", job_index, shard), len(same_shard_jobs) + bool(whole_jobs), time)
        part_count = len(self._graph.jobs[job_index].parts)
        tasks = range(shard * part_count, (shard + 1) * part_count)
        return self._publish_tasks(job_index, tasks, worker, time) if is_last else time

    def _publish_tasks(self, job_index, indices, publisher, time):
        """The publisher serves one worker's share after another."""
        graph = self._graph
        tasks = [graph.first_tasks[job_index] + index for index in indices]
        for list_index, share in itertools.groupby(tasks, lambda task: graph.task_items[task] // graph.capacity):
            owner = list_index // PRIORITY_COUNT
            is_asleep = time - self._idle_since.get(owner, time) > self._costs.spin_seconds
            time += self._costs.atomic_seconds + is_asleep * self._costs.wake_call_seconds
            self._schedule(time, self._add_ready_tasks, list_index, list(share), owner == publisher)
        return time

    def _add_ready_tasks(self, list_index, tasks, is_own):
        for task in tasks:
            heapq.heappush(self._ready[list_index], task)
        owner = list_index // PRIORITY_COUNT
        idle_workers = sorted(self._idle_since, key=lambda worker: (worker - owner) % self._graph.worker_count)
        spinning_workers = [w for w in idle_workers if self._now - self._idle_since[w] <= self._costs.spin_seconds]
        # Any spinning worker may find a task; sleeping ones are woken from the owner on.
        for worker in dict.fromkeys(idle_workers[: len(tasks) - is_own] + spinning_workers[: len(tasks)]):
            del self._idle_since[worker]
            delay = self._costs.atomic_seconds if worker in spinning_workers else self._costs.wake_up_seconds
            self._schedule(self._now + delay, self._claim_task, worker)
