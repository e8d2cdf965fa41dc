"""The memory that each job reads and writes, from the access ranges that its microkernels declare."""

from typing import NamedTuple

from fastconv.compiler.program import Buffer, Call, Program, Ref
from fastconv.compiler.scheduler import Job


class Access(NamedTuple):
    """Elements low..high-1 of a buffer. If `is_per_shard`, each task accesses them in its own shard's copies."""

    buffer: Buffer
    low: int
    high: int
    is_write: bool
    is_per_shard: bool


def list_call_accesses(program: Program, call: Call) -> list[Access]:
    """Offsets are unchecked at run time, so a call that could leave its buffers is an error."""
    accesses = []
    for pointer, low, high, is_write in call.kernel.access_ranges(*call.arguments, call.item_count):
        if low >= high:
            continue
        if isinstance(pointer, Ref):
            buffer, start = pointer
            copy_count = program.count_copies(buffer)
            size = buffer.size if call.is_per_micro_batch else buffer.size * copy_count
            low += start
            high += start
            accesses.append(Access(buffer, low, high, is_write, call.is_per_micro_batch and copy_count > 1))
        else:
            size = pointer.size
        if low < 0 or high > size:
            raise AssertionError(f"{call.kernel.__name__} in {call.label} accesses elements {low}..{high} of {size}")
    return accesses


def list_job_accesses(program: Program, job: Job) -> list[Access]:
    """For each buffer, one range that covers the job's reads and one that covers its writes."""
    bounds: dict[tuple[Buffer, bool, bool], tuple[int, int]] = {}
    for call in job.list_calls():
        for buffer, low, high, is_write, is_per_shard in list_call_accesses(program, call):
            key = buffer, is_write, is_per_shard
            other_low, other_high = bounds.get(key, (low, high))
            bounds[key] = min(low, other_low), max(high, other_high)
    return [Access(buffer, low, high, *flags) for (buffer, *flags), (low, high) in bounds.items()]
