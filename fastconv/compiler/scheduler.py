"""From a program to jobs, for a number of workers. No choice made here changes the order of a sum."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fastconv.compiler.program import AllReduce, Call, Instruction, Link, ParallelTasks, Program, Ref
from fastconv.runtime.integers import ceil_div

MIN_TASK_CYCLES = 8_000  # a smaller task costs more in moved cache lines than it saves
LONG_TASK_CYCLES = 250_000  # a whole-batch call is split further than the worker count while its tasks stay this long
LONG_DEFERRABLE_TASK_CYCLES = 60_000  # shorter, since it can delay a task that becomes ready meanwhile
MAX_TASKS_PER_WORKER = 16  # of one whole-batch job
JOIN_CYCLES = 3_000  # for each doubling of the workers that exchange data at the end of a job
WAKE_UP_CYCLES = 20_000
MIN_LOAD_BALANCE = 0.8
MAX_SPLIT_SHARD_COUNT = 8  # splitting more shards' calls moves more data between cores than the added workers repay


class CallRange(NamedTuple):
    """Work items start..stop-1 of a call."""

    call: Call
    start: int
    stop: int


@dataclass(eq=False)
class Job:
    """Independent tasks: one for each of `parts` in each of `shard_count` shards. A whole-batch job has one shard.

    `cycles` is the estimate for all of them. Workers run a deferrable job when they would otherwise wait.
    """

    shard_count: int
    parts: list[list[CallRange]]
    cycles: float
    is_deferrable: bool
    all_reduce: Ref | None = None  # summed over the processes after this job and all earlier ones

    @property
    def task_count(self) -> int:
        return self.shard_count * len(self.parts)

    def list_calls(self) -> list[Call]:
        return list(dict.fromkeys(call for part in self.parts for call, _, _ in part))

    def estimate_duration(self, worker_count: int) -> float:
        return self.cycles / self.task_count * ceil_div(self.task_count, worker_count)


def _check_link(chain: list[Call], call: Call) -> None:
    """A chain is split as a whole, so a wrong link would be a data race."""
    first = chain[0]
    is_alike = (call.is_per_micro_batch, call.is_splittable) == (first.is_per_micro_batch, first.is_splittable)
    has_same_items = call.item_count == first.item_count and call.label.layer == first.label.layer
    has_same_link = len(chain) == 1 or chain[-1].link is call.link
    if not (is_alike and has_same_link and (call.link is Link.INDEPENDENT or has_same_items)):
        raise AssertionError(f"{call.kernel.__name__} in {call.label} cannot be linked to {first.kernel.__name__}")


def _group_linked_calls(instructions: list[Instruction]) -> Iterator[list[Call] | ParallelTasks | AllReduce]:
    """Each call with those that are linked to it."""
    chain: list[Call] = []
    for instruction in instructions:
        if chain and not (isinstance(instruction, Call) and instruction.link):
            yield chain
            chain = []
        if isinstance(instruction, Call):
            if chain:
                _check_link(chain, instruction)
            chain.append(instruction)
        else:
            yield instruction
    if chain:
        yield chain


def _count_shard_parts(program: Program, worker_count: int) -> int:
    """Into how many parts to split each shard's calls, so that the workers' loads are balanced."""
    if program.shard_count < program.micro_batch_count:
        return 1  # splitting would reorder the additions to a shard's partial gradients
    if program.shard_count > MAX_SPLIT_SHARD_COUNT:
        return 1
    task_count = program.shard_count
    while task_count < MIN_LOAD_BALANCE * worker_count * ceil_div(task_count, worker_count):
        task_count += program.shard_count
    return task_count // program.shard_count


def _count_batch_parts(cycles: float, is_deferrable: bool, worker_count: int) -> int:
    task_cycles = LONG_DEFERRABLE_TASK_CYCLES if is_deferrable else LONG_TASK_CYCLES
    tasks_per_worker = max(1, min(int(cycles / task_cycles / worker_count), MAX_TASKS_PER_WORKER))
    return worker_count * tasks_per_worker if worker_count > 1 else 1


def _split_chain(chain: list[Call], part_count: int) -> list[list[CallRange]]:
    """At most `part_count` parts of about equal cycles. Independent calls are cut as if they were one long call."""
    parts: list[list[CallRange]] = [[] for _ in range(part_count)]
    is_concatenated = chain[-1].link is Link.INDEPENDENT
    part_cycles = sum(call.cycles for call in chain) / part_count
    start_cycles = 0.0
    for call in chain:
        if is_concatenated:
            fractions = ((part * part_cycles - start_cycles) / call.cycles for part in range(1, part_count))
            bounds = [round(call.item_count * min(max(fraction, 0), 1)) for fraction in fractions]
            start_cycles += call.cycles
        else:
            bounds = [call.item_count * part // part_count for part in range(1, part_count)]
        for part, (start, stop) in zip(parts, itertools.pairwise([0, *bounds, call.item_count]), strict=True):
            if start < stop:
                part.append(CallRange(call, start, stop))
    return [part for part in parts if part]


def _append_tasks(job: Job, tasks: list[list[Call]]) -> None:
    """Consecutive tasks form a part until it is worth a claim."""
    part_cycles = sum(call.cycles for call, _, _ in job.parts[-1]) if job.parts else math.inf
    for task in tasks:
        if part_cycles >= MIN_TASK_CYCLES:
            job.parts.append([])
            part_cycles = 0.0
        job.parts[-1] += [CallRange(call, 0, call.item_count) for call in task]
        task_cycles = sum(call.cycles for call in task)
        part_cycles += task_cycles
        job.cycles += task_cycles


def build_jobs(program: Program, instructions: list[Instruction], worker_count: int) -> list[Job]:
    """A task takes its shard through as many calls as it can, unless there are too few shards for the workers."""
    shard_part_count = _count_shard_parts(program, worker_count)
    jobs: list[Job] = []
    open_job: Job | None = None
    for instruction in _group_linked_calls(instructions):
        match instruction:
            case AllReduce(ref):
                jobs[-1].all_reduce = ref
                open_job = None
            case ParallelTasks(tasks, is_linked):
                # After a single job, all linked tasks become ready at once, and one job publishes them sooner.
                if not (is_linked and len(jobs) == 2 and not jobs[0].is_deferrable):
                    jobs.append(Job(1, [], 0.0, is_deferrable=True))
                _append_tasks(jobs[-1], tasks)
                open_job = None
            case [first, *_] as chain:
                shard_count = program.shard_count if first.is_per_micro_batch else 1
                cycles = sum(call.cycles for call in chain)
                total_cycles = cycles * program.count_repeats(first)
                batch_part_count = _count_batch_parts(cycles, first.is_deferrable, worker_count)
                part_count = shard_part_count if shard_count > 1 else batch_part_count
                has_spare_workers = part_count > 1
                part_count = min(part_count, int(cycles // MIN_TASK_CYCLES)) if first.is_splittable else 1
                if part_count > 1 and len(parts := _split_chain(chain, part_count)) > 1:
                    jobs.append(Job(shard_count, parts, total_cycles, first.is_deferrable))
                    open_job = None
                    continue
                if open_job and has_spare_workers:  # they can run deferrable calls beside the others
                    if open_job.is_deferrable:
                        is_apart = not first.is_deferrable or open_job.cycles >= MIN_TASK_CYCLES * shard_count
                    else:
                        is_apart = first.is_deferrable and cycles >= MIN_TASK_CYCLES
                    open_job = None if is_apart else open_job
                if open_job is None or open_job.shard_count != shard_count:
                    jobs.append(open_job := Job(shard_count, [[]], 0.0, is_deferrable=True))
                open_job.parts[0] += [CallRange(call, 0, call.item_count) for call in chain]
                open_job.cycles += total_cycles
                open_job.is_deferrable &= first.is_deferrable
    return jobs


def _estimate_makespan(jobs: list[Job], worker_count: int) -> float:
    """The cycles of a step. Jobs run one after another, and the deferrable ones fill half of the idle time."""
    total = 0.0
    idle_cycles = 0.0
    deferred_cycles = 0.0
    for job in jobs:
        joined_count = min(worker_count, len(job.parts) if job.shard_count > 1 else worker_count)
        join_cycles = JOIN_CYCLES * math.log2(joined_count)
        if job.is_deferrable:
            deferred_cycles += job.cycles + join_cycles * min(job.task_count, worker_count)
        else:
            duration = job.estimate_duration(worker_count)
            total += duration + join_cycles
            idle_cycles += duration * worker_count - job.cycles
    return total + max(0.0, deferred_cycles - idle_cycles / 2) / worker_count + JOIN_CYCLES * math.log2(worker_count)


def select_worker_count(program: Program, max_worker_count: int, is_inference: bool) -> int:
    """The largest count up to `max_worker_count` at which twice the workers still give 1.23 times the speed.

    Inference runs its prepack calls only when the weights change, and often wakes the workers for just one step.
    """
    instructions = program.step if is_inference else program.prepack + program.step
    best_count = 1
    best_cycles = math.inf
    for count in sorted({max_worker_count, *(1 << power for power in range(max_worker_count.bit_length()))}):
        cycles = _estimate_makespan(build_jobs(program, instructions, count), count)
        cycles += WAKE_UP_CYCLES * (is_inference and count > 1)
        if cycles < best_cycles * (best_count / count) ** 0.3:
            best_count = count
            best_cycles = cycles
    return best_count
