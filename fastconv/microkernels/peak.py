"""A loop that measures the CPU's peak FMA throughput."""

from fastconv.microkernels.definition import FloatPointer, get_contiguous_ranges, microkernel
from fastconv.runtime.cpu import LANES
from fastconv.runtime.pointers import compiler_barrier
from fastconv.simd.memory import load, store
from fastconv.simd.offsets import make_strided_offsets
from fastconv.simd.tile import fma

ACCUMULATOR_COUNT = 12  # enough to saturate two FMA pipelines, and few enough for 16 registers
FLOPS_PER_ITEM = 2 * ACCUMULATOR_COUNT * LANES


@microkernel(lambda src, dst, item_count: get_contiguous_ranges(ACCUMULATOR_COUNT * LANES, src, written=[dst]))
def run_fma_loop(src: FloatPointer, dst: FloatPointer, start: int, stop: int) -> None:
    """A work item is one FMA on each accumulator."""
    offsets = make_strided_offsets(0, ACCUMULATOR_COUNT, LANES, ACCUMULATOR_COUNT)
    accumulators = load(src, offsets)
    factor = load(src, 0)
    for _ in range(start, stop):
        accumulators = fma(factor, factor, accumulators)
        compiler_barrier()
    store(dst, offsets, accumulators)
