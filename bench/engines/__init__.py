"""One module per library.

Each defines `make_runner(case, mode, thread_count)`, which returns `run_steps(step_count) -> samples processed`.
"""

import numpy as np


def make_random_samples(graph, sample_count):
    """Float32 inputs in NCHW, and class labels."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((sample_count, *graph.input.shape), np.float32)
    y = rng.integers(0, graph.output.shape[0], sample_count)
    return x, y


def make_step_loop(run_step, batch_size):
    """A `run_steps` function that calls `run_step` once per step."""

    def run_steps(step_count):
        for _ in range(step_count):
            run_step()
        return step_count * batch_size

    return run_steps


def evaluate_graph(graph, x, apply_node):
    """Call `apply_node(node, inputs)` in topological order, and return the value of the output node."""
    values = {graph.input: x}
    for node in graph.nodes[1:]:
        values[node] = apply_node(node, [values[source] for source in node.inputs])
    return values[graph.output]


def get_padding(node):
    """(before, after) for each spatial axis of a convolution or pooling node."""
    return [(axis.pad_before, axis.pad_after) for axis in node.layer.get_axes(node.inputs[0].shape)]
