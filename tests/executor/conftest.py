import numpy as np
import pytest

from fastconv.compiler import batch_gemm, pipeline, program, scheduler
from fastconv.compiler.lowering import conv_direct
from fastconv.compiler.program import MemorySpace
from fastconv.compiler.tensor import Layout
from fastconv.executor import plan
from fastconv.planning import winograd
from fastconv.runtime.cpu import LANES


@pytest.fixture(params=["hwcn", "nhwc", "winograd"])
def strategy(request, monkeypatch):
    """Force a layout and a convolution algorithm, whatever they would cost."""
    choices = (Layout.HWCN, LANES) if request.param == "hwcn" else (Layout.NHWC, 3)
    run_passes = pipeline.run_passes
    monkeypatch.setattr(pipeline, "run_passes", lambda compile_request, *_: run_passes(compile_request, *choices))
    monkeypatch.setattr(winograd, "is_winograd_faster", lambda *cycles: request.param == "winograd")
    return request.param


@pytest.fixture
def batch_gemms(monkeypatch):
    """Treat all weights as large, so that GEMMs span the batch, and put several micro-batches in each shard."""
    monkeypatch.setattr(batch_gemm, "MAX_CACHED_WEIGHT_BYTES", 0)
    monkeypatch.setattr(batch_gemm, "MAX_ROW_COUNT", 60)
    monkeypatch.setattr(conv_direct, "L2_BYTES", 0)
    monkeypatch.setattr(program, "NOMINAL_CORE_COUNT", 2)


@pytest.fixture(params=["micro-batch", "batch"])
def gemm_span(request):
    if request.param == "batch":
        request.getfixturevalue("batch_gemms")


@pytest.fixture(autouse=True)
def poisoned_arena(monkeypatch):
    """Fill temporary memory with NaN, so that a read of uninitialised memory shows."""
    initialize = plan.ExecutionPlan.__init__

    def initialize_and_poison(self, *arguments, **settings):
        initialize(self, *arguments, **settings)
        self.arena.view(np.float32)[:] = np.nan
        for buffer, (space, offset, *_) in self.memory_plan.placements.items():
            if buffer.is_persistent and space is MemorySpace.ARENA:
                self.arena[offset:][: buffer.size * buffer.itemsize] = 0

    monkeypatch.setattr(plan.ExecutionPlan, "__init__", initialize_and_poison)


@pytest.fixture
def maximal_parallelism(monkeypatch):
    """Use every available thread, and split every call, however small."""
    monkeypatch.setattr(scheduler, "MIN_TASK_CYCLES", 1)
    monkeypatch.setattr(plan, "select_worker_count", lambda program, max_count, is_inference: max_count)
