"""This CPU's measured peak throughput."""

import functools
import time

from fastconv.compiler.program import Program
from fastconv.executor.plan import ExecutionPlan
from fastconv.microkernels.peak import ACCUMULATOR_COUNT, FLOPS_PER_ITEM, run_fma_loop
from fastconv.runtime.cpu import LANES

ITERATION_COUNT = 4_000_000  # about 6 ms


@functools.cache
def measure_fma_peak(thread_count: int = 1) -> float:
    """The float32 GFLOP/s of `thread_count` cores that do nothing but fused multiply-adds."""
    program = Program(thread_count, 1)
    src = program.allocate_persistent(ACCUMULATOR_COUNT * LANES)
    dst = program.allocate_scratch(ACCUMULATOR_COUNT * LANES)
    program.emit(run_fma_loop, src, dst, item_count=ITERATION_COUNT, cycles=ITERATION_COUNT * ACCUMULATOR_COUNT / 2)
    plan = ExecutionPlan(program, thread_count)
    durations = []
    for _ in range(10):
        start_time = time.perf_counter()
        plan.execute(1)
        durations.append(time.perf_counter() - start_time)
    return thread_count * ITERATION_COUNT * FLOPS_PER_ITEM / min(durations) / 1e9
