"""The outputs of a graph for any number of samples."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv.compiler.pipeline import compile_graph
from fastconv.compiler.program import MemorySpace
from fastconv.compiler.request import CompileRequest, InputConfig, InputSpec
from fastconv.errors import ShapeError
from fastconv.executor.cancellation import CancelCheck, Cancelled
from fastconv.executor.plan import ExecutionPlan
from fastconv.executor.samples import SampleAdapter
from fastconv.executor.weight_store import WeightStore
from fastconv.graph import Graph, Preprocessing
from fastconv.microkernels.batch import EMPTY_SLOT
from fastconv.runtime.blocks import map_blocks
from fastconv.runtime.integers import ceil_div, round_up
from fastconv.runtime.resources import get_default_thread_count, require_memory

BATCH_SIZES = 1024, 256, 64, 16, 4, 1
MAX_CACHE_ENTRIES = 16
MAX_CYCLES_PER_CALL = 2e8  # about 50 ms, after which Python can handle a signal
MAX_SAMPLES_PER_CALL = 1 << 16
MAX_VALUES_PER_CALL = 1 << 24  # bounds a converted copy of the samples, and the reads from a memory map


class _InferenceSession:
    """A plan with its bindings, for one thread at a time."""

    def __init__(self, request: CompileRequest, store: WeightStore, thread_count: int) -> None:
        program = compile_graph(request)
        self.plan = ExecutionPlan(program, thread_count, is_inference=True)
        self.slot_count = program.slot_count
        step_count = int(MAX_CYCLES_PER_CALL * self.plan.worker_count / program.estimate_cycles(with_prepack=False))
        max_sample_count = min(MAX_SAMPLES_PER_CALL, MAX_VALUES_PER_CALL // math.prod(request.inputs[0].spec.shape))
        self.max_sample_count = max(1, min(step_count, max_sample_count // self.slot_count)) * self.slot_count
        self._store = store
        self._prepacked_version = -1
        self._sample_indices = np.empty(self.max_sample_count, np.int64)
        self._indexed_count = -1  # n while `_sample_indices` holds range(n)
        self.plan.bind(MemorySpace.WEIGHTS, store.values)
        self.plan.bind(MemorySpace.SAMPLE_INDICES, self._sample_indices, 8 * self.slot_count)

    def run(
        self, x: NDArray[Any], indices: NDArray[np.integer] | None, out: NDArray[np.float32], is_cancelled: CancelCheck
    ) -> None:
        """Predict x[indices], or all of x: at most `max_sample_count` samples. `out` has rows for whole steps."""
        plan = self.plan
        sample_count = len(x if indices is None else indices)
        step_count = ceil_div(sample_count, self.slot_count)
        if self._prepacked_version != self._store.version:
            version = self._store.version
            plan.execute(1, slice(plan.first_step_job))
            self._prepacked_version = version
        if indices is not None or self._indexed_count != sample_count:
            self._indexed_count = -1
            self._sample_indices[:sample_count] = np.arange(sample_count) if indices is None else indices
            self._sample_indices[sample_count : step_count * self.slot_count] = EMPTY_SLOT
            self._indexed_count = sample_count if indices is None else -1
        plan.bind(MemorySpace.SAMPLES, x)
        plan.bind(MemorySpace.RESULTS, out, self.slot_count * out.strides[0])
        plan.execute(step_count, slice(plan.first_step_job, None), None, is_cancelled if plan.is_slow else None)


@functools.lru_cache(maxsize=64)
def _select_batch_size(sample_count: int, max_batch_size: int) -> int:
    """The largest with few empty slots. A size above 64 gains little for each sample, so it may waste less."""
    return next(
        size
        for size in BATCH_SIZES
        if size <= max_batch_size and round_up(sample_count, size) <= (1.0625 if size > 64 else 1.25) * sample_count
    )


class Predictor:
    """Follows later changes of the weights. Any number of threads may call it at once; each gets a plan of its own."""

    def __init__(self, graph: Graph, preprocessing: Preprocessing) -> None:
        self.graph = graph
        self.preprocessing = preprocessing
        self._output_shape = graph.output.shape
        self._adapter = SampleAdapter(graph.input.shape, preprocessing)
        self._store: WeightStore | None = None
        self._idle_sessions: dict[tuple[InputSpec, int, int], list[_InferenceSession]] = {}
        self._input_specs: dict[Hashable, InputSpec] = {}

    def __call__(
        self,
        x: NDArray[Any],
        threads: int | None = None,
        is_cancelled: CancelCheck = bool,
        indices: NDArray[np.integer] | None = None,
    ) -> NDArray[np.float32]:
        """The outputs for x, or for x[indices] without a copy of it. Raises Cancelled once `is_cancelled` holds."""
        sample_count = len(x if indices is None else indices)
        shape = self._output_shape
        if not sample_count:
            return np.empty((0, *shape), np.float32)
        if indices is not None and not 0 <= indices.min() <= indices.max() < len(x):
            raise ShapeError(f"indices must be in 0..{len(x) - 1}, not {indices.min()}..{indices.max()}")
        store = self._store = self._store or WeightStore(self.graph)
        store.copy_changed_parameters()
        spec = self._get_input_spec(x)
        is_readable = self._adapter.is_readable(x)
        max_batch_size = BATCH_SIZES[0] if is_readable else max(1, MAX_VALUES_PER_CALL // math.prod(spec.shape))
        batch_size = _select_batch_size(sample_count, max_batch_size)
        thread_count = threads or get_default_thread_count()
        key = spec, batch_size, thread_count
        try:
            session = self._idle_sessions[key].pop()
        except KeyError, IndexError:
            inputs = (InputConfig(spec, self._adapter.preprocessing),)
            session = _InferenceSession(
                CompileRequest(self.graph, store.layout, inputs, batch_size), store, thread_count
            )
        require_memory(4 * sample_count * math.prod(shape), "the outputs")
        out = np.empty((round_up(sample_count, session.slot_count), *shape), np.float32)
        for start in range(0, sample_count, session.max_sample_count):
            if is_cancelled():
                raise Cancelled
            chunk = slice(start, start + session.max_sample_count)
            samples, chunk_indices = (x[chunk], None) if indices is None else (x, indices[chunk])
            if not is_readable:
                samples = self._convert_samples(samples, chunk_indices, thread_count)
                chunk_indices = None
            session.run(samples, chunk_indices, out[start:], is_cancelled)
        if len(self._idle_sessions) >= MAX_CACHE_ENTRIES and key not in self._idle_sessions:
            self._idle_sessions = {}
        self._idle_sessions.setdefault(key, []).append(session)
        return out[:sample_count]

    def _convert_samples(
        self, x: NDArray[Any], indices: NDArray[np.integer] | None, thread_count: int
    ) -> NDArray[np.float32]:
        converted = np.empty((len(x if indices is None else indices), *x.shape[1:]), np.float32)

        def convert_block(block: slice) -> None:
            converted[block] = self._adapter.convert_samples(x[block if indices is None else indices[block]])

        map_blocks(convert_block, len(converted), converted[0].size, thread_count)
        return converted

    def _get_input_spec(self, x: NDArray[Any]) -> InputSpec:
        flags = x.flags
        key = x.dtype, x.shape[1:], x.strides, flags.aligned, flags.c_contiguous
        spec = self._input_specs.get(key)
        if spec is None:
            spec = self._adapter.get_input_spec(x)
            self._input_specs = {key: spec, **(self._input_specs if len(self._input_specs) < MAX_CACHE_ENTRIES else {})}
        return spec
