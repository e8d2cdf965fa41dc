"""Losses of outputs that are already computed."""

import functools
import math
from collections.abc import Hashable

import numpy as np

from fastconv.compiler.parameter_layout import ParameterLayout
from fastconv.compiler.pipeline import run_passes
from fastconv.compiler.request import CompileRequest, InputConfig, InputSpec, LossConfig
from fastconv.compiler.tensor import Layout
from fastconv.executor.batches import Array, Batches, bind_batches, has_labels
from fastconv.executor.plan import ExecutionPlan
from fastconv.executor.samples import SampleAdapter
from fastconv.graph import CustomLoss, Graph, Input, Loss, Preprocessing
from fastconv.microkernels.batch import EMPTY_SLOT
from fastconv.runtime.integers import round_up
from fastconv.runtime.resources import get_default_thread_count

MICRO_BATCH_COUNTS = 64, 8, 1
MAX_MICRO_BATCH_SIZE = 64
MAX_MICRO_BATCH_VALUES = 1 << 14


@functools.lru_cache(maxsize=16)
def _get_idle_plans(key: Hashable) -> list[ExecutionPlan]:
    """A plan is taken from this list while it runs, so that threads never share one."""
    return []


def _select_batch_shape(sample_count: int, output_count: int) -> tuple[int, int]:
    """The batch size and the micro-batch size. A sample's loss depends on neither."""
    micro_batch_size = min(max(1, MAX_MICRO_BATCH_VALUES // output_count), MAX_MICRO_BATCH_SIZE)
    micro_batch_count = next((count for count in MICRO_BATCH_COUNTS if count * micro_batch_size <= sample_count), 1)
    return micro_batch_count * micro_batch_size, micro_batch_size


def _build_plan(
    spec: InputSpec, config: LossConfig, batch_size: int, micro_batch_size: int, thread_count: int
) -> ExecutionPlan:
    graph = Graph(Input(spec.shape))
    request = CompileRequest(graph, ParameterLayout(graph), (InputConfig(spec),), batch_size, losses=(config,))
    return ExecutionPlan(run_passes(request, Layout.NHWC, micro_batch_size).program, thread_count)


def compute_sample_losses(
    graph: Graph, loss: Loss | CustomLoss, outputs: Array, targets: Array, threads: int | None = 1
) -> tuple[Array, Array]:
    """Each sample's loss, and 1 where its class is correct, from the outputs of `graph`."""
    sample_count = len(outputs)
    shape = graph.output.shape
    outputs = np.ascontiguousarray(outputs, np.float32)
    adapter = SampleAdapter(shape, Preprocessing())
    spec = adapter.get_input_spec(outputs)
    config = LossConfig(loss, graph.output.layer, has_labels(targets))
    loss_key = loss if isinstance(loss, Loss) else type(loss).function
    layer = config.output_layer
    layer_key = layer and (layer.outputs_distances, layer.outputs_probabilities)
    batch_size, micro_batch_size = _select_batch_shape(sample_count, math.prod(shape))
    thread_count = threads or get_default_thread_count()
    idle_plans = _get_idle_plans((spec, loss_key, layer_key, config.has_labels, batch_size, thread_count))
    try:
        plan = idle_plans.pop()
    except IndexError:
        plan = _build_plan(spec, config, batch_size, micro_batch_size, thread_count)
    slots = np.arange(round_up(sample_count, batch_size)).reshape(-1, batch_size)
    batches = Batches(np.where(slots < sample_count, slots, EMPTY_SLOT), slots, np.ones(slots.shape, np.float32))
    with bind_batches(plan, adapter, outputs, targets, math.prod(shape), batches) as (losses, is_correct):
        plan.execute(len(slots))
    idle_plans.append(plan)
    return losses.ravel()[:sample_count], is_correct.ravel()[:sample_count]
