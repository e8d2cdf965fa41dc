"""Programs with several inputs and outputs."""

import math

import numpy as np

from fastconv import graph as g
from fastconv.compiler.pipeline import compile_graph
from fastconv.compiler.program import MemorySpace
from fastconv.compiler.request import CompileRequest, ExecutionMode, InputConfig, LossConfig
from fastconv.executor.plan import ExecutionPlan
from fastconv.executor.samples import SampleAdapter
from fastconv.executor.weight_store import WeightStore
from tests import reference
from tests.executor.batches import assert_close

SAMPLE_COUNT = 5


def build_graph():
    """The first output also feeds the second, so its ReLU must not be fused into it or run in place."""
    left, right = g.Input((2, 6, 6)), g.Input((2, 6, 6))
    encoder = g.Conv2D(4, 3)
    features = encoder(left)
    score = g.Dense(3)(g.Flatten()(g.Add()(g.ReLU()(features), encoder(right))))
    graph = g.Graph(features, score, inputs=[right, left])
    graph.seed_parameters(0)
    return graph


def execute_graph(graph, inputs, mode, losses=(), targets=()):
    """Returns the results of each output, and the gradients."""
    store = WeightStore(graph)
    store.copy_changed_parameters()
    configs = tuple(InputConfig(SampleAdapter(x.shape[1:], g.Preprocessing()).get_input_spec(x)) for x in inputs)
    plan = ExecutionPlan(compile_graph(CompileRequest(graph, store.layout, configs, SAMPLE_COUNT, mode, losses)), 2)
    slots = np.arange(plan.slot_count)
    gradient = store.allocate_zeros()
    results = [
        np.empty((plan.slot_count, 2 if losses else math.prod(node.shape)), np.float32) for node in graph.outputs
    ]
    arrays = {
        MemorySpace.WEIGHTS: [store.values],
        MemorySpace.GRADIENT: [gradient],
        MemorySpace.SAMPLE_INDICES: [np.where(slots < SAMPLE_COUNT, slots, -1)],
        MemorySpace.SAMPLE_WEIGHTS: [np.ones(plan.slot_count, np.float32)],
        MemorySpace.SAMPLES: inputs,
        MemorySpace.TARGETS: targets,
        MemorySpace.RESULTS: results,
    }
    for space, ports in arrays.items():
        for port, array in enumerate(ports):
            plan.bind(space, array, port=port)
    plan.execute(1)
    gradients = {key: store.get_view(gradient, parameter) for key, parameter in graph.parameters.items()}
    return [result[:SAMPLE_COUNT] for result in results], gradients


def test_outputs_and_gradients(strategy):
    graph = build_graph()
    rng = np.random.default_rng(0)
    inputs = list(rng.normal(size=(2, SAMPLE_COUNT, 2, 6, 6)))
    parameters = reference.get_parameters(graph)
    outputs, _ = execute_graph(graph, inputs, ExecutionMode.PREDICT)
    for output, expected in zip(outputs, reference.evaluate_graph(graph, inputs, parameters), strict=True):
        assert_close(output.reshape(expected.shape), expected)

    losses = LossConfig(g.Loss("mse"), None, False), LossConfig(g.Loss("cross_entropy"), None, True)
    targets = [rng.random((SAMPLE_COUNT, 64), np.float32), rng.integers(0, 3, SAMPLE_COUNT)]

    def compute_losses(parameters):
        triples = zip(losses, reference.evaluate_graph(graph, inputs, parameters), targets, strict=True)
        return np.array([reference.compute_losses(config.loss, None, y, t) for config, y, t in triples])

    results, gradients = execute_graph(graph, inputs, ExecutionMode.GRADIENT, losses, targets)
    assert_close(np.array(results)[..., 0], compute_losses(parameters))
    reference.assert_matches_finite_differences(gradients, parameters, lambda values: compute_losses(values).sum())
