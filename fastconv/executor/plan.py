"""A program made ready to run: scheduled, given memory, bounds-checked, compiled and encoded as a command buffer."""

import itertools
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv.compiler.accesses import list_job_accesses
from fastconv.compiler.dependencies import find_dependencies
from fastconv.compiler.memory_planner import plan_memory
from fastconv.compiler.program import SPACE_COUNT, Call, MemorySpace, Program, Ref, iterate_calls
from fastconv.compiler.scheduler import build_jobs, select_worker_count
from fastconv.errors import FastconvError
from fastconv.executor import recording, runner
from fastconv.executor.cancellation import SLOW_STEP_SECONDS, CancelCheck, Cancelled, call_cancellably
from fastconv.executor.encoding import ArgumentEncoder, get_entry_points, pack_sections
from fastconv.executor.task_graph import TaskGraph
from fastconv.runtime.integers import round_up
from fastconv.runtime.memory import allocate_aligned_zeros, prefault_pages
from fastconv.runtime.resources import require_memory
from fastconv.runtime.thread_pool import parallel_for
from fastconv.runtime.work_queue import CACHE_LINE_STRIDE


class ExecutionPlan:
    """One thread at a time may bind and execute a plan."""

    def __init__(self, program: Program, max_worker_count: int, is_inference: bool = False) -> None:
        self.program = program
        self.slot_count = program.slot_count
        self.worker_count = select_worker_count(program, max_worker_count, is_inference)
        self.thread_count = self.worker_count  # fewer threads can run the same tasks
        self.jobs = build_jobs(program, program.prepack, self.worker_count)
        self.first_step_job = len(self.jobs)
        self.jobs += build_jobs(program, program.step, self.worker_count)
        self.first_update_job = self._find_stage("update")

        self.memory_plan = plan_memory(program, self.jobs, self.worker_count)
        _, shared_bytes, worker_bytes = self.memory_plan
        arena_bytes = shared_bytes + self.worker_count * worker_bytes
        require_memory(arena_bytes, "this plan")

        self.arena = allocate_aligned_zeros(arena_bytes, np.uint8)
        with prefault_pages(self.arena):
            self.job_accesses = [list_job_accesses(program, job) for job in self.jobs]
            self.dependencies = find_dependencies(program, self.job_accesses, self.memory_plan.placements)
            constants = self._encode_calls(program)
        self._constants = allocate_aligned_zeros(len(constants), np.uint8)
        self._constants[:] = np.frombuffer(constants, np.uint8)
        self._bound_arrays: dict[int, weakref.ref[NDArray[Any]]] = {}
        self.bind(MemorySpace.ARENA, self.arena)
        self.bind(MemorySpace.WORKER, self.arena[shared_bytes:])
        self._bindings[MemorySpace.WORKER, runner.WORKER_STRIDE] = worker_bytes
        self.bind(MemorySpace.CONSTANTS, self._constants)
        self._task_graphs: dict[range, TaskGraph] = {}
        self.execute(0, slice(self.first_step_job if is_inference else 0, None))  # loads the runner
        self.is_slow = True  # until a step has been timed

    def _encode_calls(self, program: Program) -> bytearray:
        """Write the command buffer. Returns the constant arrays that they point to."""
        placements = self.memory_plan.placements
        calls = list(iterate_calls(program.prepack + program.step))
        self.labels = list(dict.fromkeys(call.label for call in calls))
        label_indices = {label: index for index, label in enumerate(self.labels)}
        self.flops = np.zeros(len(self.labels))  # of one step
        encoder = ArgumentEncoder(placements)
        encoded_calls = {}
        for call in calls:
            encoded_calls[call] = encoder.encode_call(call), label_indices[call.label]
            self.flops[label_indices[call.label]] += call.flops * program.count_repeats(call)
        port_count = 1 + max((buffer.port for buffer in placements), default=0)
        self._write_command_buffer(encoded_calls, encoder.words, port_count * SPACE_COUNT)
        self.command_buffer[runner.MICRO_BATCH_COUNT] = program.micro_batch_count
        return encoder.constants

    def _find_stage(self, stage: str) -> int:
        """The index of the first job with a call of `stage`, or else the job count."""
        for index, job in enumerate(self.jobs):
            if any(call.label.stage == stage for call in job.list_calls()):
                return index
        return len(self.jobs)

    def _write_command_buffer(
        self, encoded_calls: dict[Call, tuple[int, int]], arguments: list[int], binding_count: int
    ) -> None:
        """`encoded_calls` has the index of each call's first argument and that of its label."""
        commands: list[int] = []
        part_bounds = [0]
        for part in (part for job in self.jobs for part in job.parts):
            for call, start, stop in part:
                first_argument, label = encoded_calls[call]
                commands += *get_entry_points(call.kernel), first_argument, start, stop, label
            part_bounds.append(part_bounds[-1] + len(part))

        base_stride = round_up(binding_count, CACHE_LINE_STRIDE)
        words = self.command_buffer = pack_sections(
            runner.HEADER_SIZE,
            {
                runner.COMMANDS: commands,
                runner.PART_BOUNDS: part_bounds,
                runner.ARGUMENTS: arguments,
                runner.BINDINGS: np.zeros(binding_count * runner.BINDING_SIZE, np.int64),
                runner.BASES: np.zeros(self.worker_count * base_stride, np.int64),
            },
        )
        runner.link_runner(words)
        words[runner.WORKER_COUNT] = self.worker_count
        words[runner.BINDING_COUNT] = binding_count
        words[runner.BASE_STRIDE] = base_stride
        words[runner.LABEL_COUNT] = len(self.labels)
        self._bindings = words[words[runner.BINDINGS] :][: binding_count * runner.BINDING_SIZE].reshape(
            binding_count, -1
        )

    def get_task_graph(self, job_range: range) -> TaskGraph:
        if job_range not in self._task_graphs:
            first_parts = [0, *itertools.accumulate(len(job.parts) for job in self.jobs)]
            graph = TaskGraph(self.jobs, self.dependencies, first_parts, job_range, self.worker_count)
            self._task_graphs[job_range] = graph
        return self._task_graphs[job_range]

    def bind(self, space: MemorySpace, array: NDArray[Any], step_stride: int = 0, port: int = 0) -> None:
        """Each step starts `step_stride` bytes further into `array`, which the caller keeps alive."""
        index = space + port * SPACE_COUNT
        self._bindings[index, runner.ADDRESS] = array.ctypes.data
        self._bindings[index, runner.STEP_STRIDE] = step_stride
        self._bound_arrays[index] = weakref.ref(array)

    def get_view(self, ref: Ref) -> NDArray[Any]:
        """The memory of a persistent buffer."""
        buffer = ref.buffer
        start = self.memory_plan.placements[buffer].offset
        return self.arena[start:][: buffer.size * buffer.itemsize].view(f"f{buffer.itemsize}")

    @property
    def is_aborted(self) -> bool:
        return bool(self.command_buffer[runner.IS_CANCELLED])

    def execute(
        self,
        step_count: int,
        jobs: slice = slice(None),
        all_reduce: Callable[[Ref], None] | None = None,
        is_cancelled: CancelCheck | None = None,
    ) -> None:
        """Run `jobs` of each step. With `is_cancelled`, signal handlers can run, and it may raise Cancelled."""
        job_range = range(len(self.jobs))[jobs]
        start_time = perf_counter()
        if all_reduce is None:
            self.execute_range(0, step_count, job_range, is_cancelled)
        else:
            stops = [index + 1 for index in job_range if self.jobs[index].all_reduce or index == job_range[-1]]
            for step in range(step_count):
                for start, stop in itertools.pairwise([job_range.start, *stops]):
                    self.execute_range(step, step + 1, range(start, stop), is_cancelled)
                    if ref := self.jobs[stop - 1].all_reduce:  # even if aborted, since the other processes wait for it
                        all_reduce(ref)
        if is_cancelled is not None and self.is_aborted:
            raise Cancelled
        if self.first_step_job in job_range:
            self.is_slow = perf_counter() - start_time > step_count * SLOW_STEP_SECONDS

    def execute_range(
        self, first_step: int, stop_step: int, job_range: range, is_cancelled: CancelCheck | None = None
    ) -> None:
        """One call of the runner."""
        words = self.command_buffer
        if is_cancelled is not None and self.is_aborted:
            return
        words[runner.FIRST_STEP] = first_step
        words[runner.STOP_STEP] = stop_step
        graph = self.get_task_graph(job_range)
        recorder = recording.get_recorder() if recording.active_recorders and first_step < stop_step else None
        completed_steps = (stop_step - first_step) * (job_range.stop == len(self.jobs))
        if is_cancelled is None:
            self._launch(graph, recorder, completed_steps)
        else:
            arrays = [reference() for reference in self._bound_arrays.values()]
            with suppress(Cancelled):
                launch = partial(self._launch, graph, recorder, completed_steps, arrays)
                call_cancellably(launch, is_cancelled, partial(words.__setitem__, runner.IS_CANCELLED, 1))
        if words[runner.FAILED_LABEL]:
            label = self.labels[words[runner.FAILED_LABEL] - 1]
            words[runner.FAILED_LABEL] = 0
            raise FastconvError(f"the {label.stage} function of {label.layer} raised an exception")

    def _launch(
        self, graph: TaskGraph, recorder: recording.Recorder | None, completed_steps: int, arrays: object = None
    ) -> None:
        """`arrays` keeps the bound memory alive under a microkernel that outlasts its cancellation."""
        arguments = runner.run_parallel, runner.run_serial, self.thread_count, self.command_buffer, graph.words
        if recorder is None:
            parallel_for(*arguments)
        else:
            with recorder.record(self.command_buffer, self.labels, self.flops * completed_steps):
                parallel_for(*arguments)
