"""Steps of training, many for each call of the runner."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from numpy.typing import ArrayLike

from fastconv.compiler.pipeline import compile_graph
from fastconv.compiler.program import MemorySpace, Ref
from fastconv.compiler.request import CompileRequest, ExecutionMode, InputConfig, InputSpec, LossConfig, OptimizerConfig
from fastconv.errors import FastconvError
from fastconv.executor.batches import Array, Batches, SlotResults, bind_batches, has_labels
from fastconv.executor.cancellation import CancelCheck
from fastconv.executor.plan import ExecutionPlan
from fastconv.executor.samples import SampleAdapter
from fastconv.executor.weight_store import WeightStore
from fastconv.graph import Augmentation, CustomLoss, Graph, Loss, Preprocessing
from fastconv.runtime.resources import get_default_thread_count, require_memory

MAX_CACHED_PLANS = 4


class Trainer:
    """Owns an optimizer's state. `all_reduce` sums an array in place over the processes of a distributed run.

    Samples are read in place if they are uint8, float32 or float64. Targets are class indices, or rows of floats.
    `threads` is the number that the last prepared plan uses.
    """

    def __init__(
        self,
        graph: Graph,
        preprocessing: Preprocessing,
        loss: Loss | CustomLoss,
        optimizer: OptimizerConfig,
        batch_size: int,
        augmentation: Augmentation | None = None,
        threads: int | None = None,
        all_reduce: Callable[[Array], None] | None = None,
        class_weights: tuple[float, ...] = (),
    ) -> None:
        self.graph = graph
        self.batch_size = batch_size
        self.threads = self._max_thread_count = threads or get_default_thread_count()
        self.step_count = 0
        self._loss = loss
        self._optimizer = optimizer
        self._augmentation = augmentation
        self.all_reduce = all_reduce
        self._class_weights = class_weights
        self._adapter = SampleAdapter(graph.input.shape, preprocessing)
        self._output_count = math.prod(graph.output.shape)
        self._store = WeightStore(graph)
        self._trainable = graph.get_trainable_parameters()
        state_bytes = 4 * self._store.layout.size * (2 + len(optimizer.moments))
        require_memory(state_bytes, "the weights and the optimizer's state")
        # Pages of these that are never written take no memory.
        spaces = MemorySpace.FIRST_MOMENT, MemorySpace.SECOND_MOMENT, MemorySpace.GRADIENT
        self._arrays = {space: self._store.allocate_zeros() for space in spaces}
        use_counts = Counter(node.layer for node in graph.nodes if node.layer and node.layer.updates_statistics)
        self._statistics = [layer.parameters[role] for layer in use_counts for role in layer.running_statistics]
        self._step_counters = {
            layer.parameters[layer.step_counter_role]: count
            for layer, count in use_counts.items()
            if layer.step_counter_role
        }
        self._plans: dict[tuple[InputSpec, bool, ExecutionMode], ExecutionPlan] = {}

    def prepare(self, x: Array, targets: Array, mode: ExecutionMode = ExecutionMode.TRAIN) -> ExecutionPlan:
        """Compile the plan for data of this type and shape, unless it is cached."""
        key = self._adapter.get_input_spec(x), has_labels(targets), mode
        plan = self._plans.get(key)
        if plan is None or plan.is_aborted:
            request = CompileRequest(
                self.graph,
                self._store.layout,
                (InputConfig(key[0], self._adapter.preprocessing, self._augmentation),),
                self.batch_size,
                mode,
                (LossConfig(self._loss, self.graph.output.layer, key[1], self._class_weights),),
                self._optimizer,
                is_distributed=self.all_reduce is not None,
            )
            if len(self._plans) >= MAX_CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[key] = ExecutionPlan(compile_graph(request), self._max_thread_count)
            for space, array in {MemorySpace.WEIGHTS: self._store.values, **self._arrays}.items():
                plan.bind(space, array)
        self.threads = plan.worker_count
        return plan

    def _bind_batches(
        self, plan: ExecutionPlan, x: Array, targets: Array, batches: Batches
    ) -> AbstractContextManager[SlotResults]:
        self._store.copy_changed_parameters()
        return bind_batches(plan, self._adapter, x, targets, self._output_count, batches)

    def _execute_batches(
        self, plan: ExecutionPlan, x: Array, targets: Array, batches: Batches, is_cancelled: CancelCheck | None = None
    ) -> SlotResults:
        def reduce_buffer(ref: Ref) -> None:
            assert self.all_reduce is not None
            space = ref.buffer.space
            self.all_reduce(self._arrays[space] if space is MemorySpace.GRADIENT else plan.get_view(ref))

        with self._bind_batches(plan, x, targets, batches) as results:
            plan.execute(len(batches.sample_indices), slice(None), self.all_reduce and reduce_buffer, is_cancelled)
        return results

    def run_steps(
        self, x: Array, targets: Array, batches: Batches, rates: ArrayLike, is_cancelled: CancelCheck | None = None
    ) -> SlotResults:
        """Take a step at each learning rate.

        With `is_cancelled` it may raise Cancelled; the caller must then restore the weights and use a new Trainer.
        """
        plan = self.prepare(x, targets)
        with self._track_updates(plan, np.asarray(rates, np.float64)):
            return self._execute_batches(plan, x, targets, batches, is_cancelled)

    def run_checked_step(
        self, x: Array, targets: Array, batches: Batches, rate: float, is_acceptable: Callable[[Array, Array], bool]
    ) -> None:
        """Take one step in one process. Unless `is_acceptable` holds for its results, nothing changes."""
        plan = self.prepare(x, targets)
        is_accepted = False
        with self._bind_batches(plan, x, targets, batches) as results:
            statistics = [self._store.get_view(self._store.values, parameter) for parameter in self._statistics]
            saved_statistics = [view.copy() for view in statistics]
            try:
                plan.execute(1, slice(plan.first_update_job), None, bool if plan.is_slow else None)
                is_accepted = is_acceptable(*results)
            finally:
                if not is_accepted:
                    for view, saved in zip(statistics, saved_statistics, strict=True):
                        view[...] = saved
            if is_accepted:
                with self._track_updates(plan, np.array([rate], np.float64)):
                    plan.execute(1, slice(plan.first_update_job, None))

    @contextmanager
    def _track_updates(self, plan: ExecutionPlan, rates: Array) -> Iterator[None]:
        """Bind the schedule of a step for each of `rates`, and publish what those steps change."""
        step_numbers = np.arange(self.step_count + 1, self.step_count + len(rates) + 1)
        schedule = np.array([rates, *(1 - beta**step_numbers for beta in self._optimizer.betas)]).T.copy()
        plan.bind(MemorySpace.SCHEDULE, schedule, schedule.strides[0])
        self._store.copy_changed_parameters()
        try:
            yield
        finally:
            self._store.publish_parameters([*self._trainable.values(), *self._statistics])
        self.step_count += len(rates)
        for counter, use_count in self._step_counters.items():
            counter.value = counter.value + len(rates) * use_count

    def compute_gradients(self, x: Array, targets: Array, batches: Batches) -> dict[str, Array]:
        """The gradient of one step's weighted loss, by state_dict key."""
        self._execute_batches(self.prepare(x, targets, ExecutionMode.GRADIENT), x, targets, batches)
        gradient = self._arrays[MemorySpace.GRADIENT]
        return {key: self._store.get_view(gradient, parameter).copy() for key, parameter in self._trainable.items()}

    def estimate_curvature(
        self, x: Array, targets: Array, batches: Batches, is_cancelled: CancelCheck | None = None
    ) -> None:
        """Set SDLM's curvature to the weighted sum of the samples' diagonal Gauss-Newton terms."""
        training_thread_count = self.threads
        plan = self.prepare(x, targets, ExecutionMode.CURVATURE)
        self.threads = training_thread_count
        self._arrays[MemorySpace.SECOND_MOMENT][:] = 0
        self._execute_batches(plan, x, targets, batches, is_cancelled)

    def _get_moment_views(self) -> dict[str, Array]:
        return {
            f"{key}.{name}": self._store.get_view(self._arrays[space], parameter)
            for key, parameter in self._trainable.items()
            for name, space in self._optimizer.moments.items()
        }

    def get_state(self) -> dict[str, Array]:
        """A copy of the optimizer's state, in the parameters' own shapes, under the keys of a checkpoint."""
        is_initial = not self.step_count and self._optimizer.rule != "sdlm"  # zeros take no memory until written
        views = self._get_moment_views()
        moments = {
            key: np.zeros(view.shape, view.dtype) if is_initial else view.copy("K") for key, view in views.items()
        }
        return {"steps": np.array(self.step_count, np.int64), **moments}

    def load_state(self, state: Mapping[str, Array]) -> None:
        views = self._get_moment_views()
        for key, shape in {"steps": (), **{key: view.shape for key, view in views.items()}}.items():
            if key not in state or np.shape(state[key]) != shape:
                raise FastconvError(f"the optimizer's state needs {key!r} with shape {shape}")
        self.step_count = int(state["steps"])
        for key, view in views.items():
            view[...] = state[key]

    def reset_state(self) -> None:
        """Return the optimizer to its initial state, and keep the plans."""
        self.step_count = 0
        for space in self._optimizer.moments.values():
            self._arrays[space][:] = 0
