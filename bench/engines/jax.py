"""JAX: one jitted step in NHWC, with donated buffers. Batch norm does not update running statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench import nets
from bench.engines import evaluate_graph, get_padding, make_random_samples
from fastconv import graph as g

DIMENSION_NUMBERS = {1: ("NWC", "WIO", "NWC"), 2: ("NHWC", "HWIO", "NHWC")}  # by spatial rank


def _apply_pooling(node, x):
    """Pool non-overlapping windows with a reshape, which XLA runs faster than reduce_window."""
    layer = node.layer
    assert layer.kernel_size == layer.stride and not np.any(get_padding(node))
    split_axes = list(zip(node.shape[1:], layer.kernel_size, strict=True))  # (window count, window size)
    x = x[(slice(None), *(slice(count * size) for count, size in split_axes))]
    x = x.reshape(len(x), *np.ravel(split_axes), node.shape[0])
    return (jnp.max if layer.is_max else jnp.mean)(x, (2, 4)[: layer.rank])


def _apply_layer(node, inputs, parameters, rng_key):
    layer = node.layer
    x = inputs[0]
    match layer:
        case g.Conv1D() | g.Conv2D():
            y = jax.lax.conv_general_dilated(
                x,
                parameters["weight"],
                window_strides=layer.stride,
                padding=get_padding(node),
                rhs_dilation=layer.dilation,
                dimension_numbers=DIMENSION_NUMBERS[layer.rank],
                feature_group_count=layer.groups,
            )
            return y + parameters.get("bias", 0)
        case g.Dense():
            return x @ parameters["weight"] + parameters.get("bias", 0)
        case g.pooling.WindowPooling():
            return _apply_pooling(node, x)
        case g.pooling.GlobalPooling():
            return (jnp.max if layer.is_max else jnp.mean)(x, (1, 2)[: layer.rank])
        case g.BatchNorm():
            normalized = jax.nn.standardize(x, tuple(range(x.ndim - 1)), epsilon=layer.eps)
            return normalized * parameters["weight"] + parameters["bias"]
        case g.Dropout():
            return x * jax.random.bernoulli(rng_key, 1 - layer.rate, x.shape) / (1 - layer.rate)
        case g.Flatten():
            return x.reshape(len(x), -1)
    return {g.Tanh: jnp.tanh, g.ReLU: jax.nn.relu, g.Add: jnp.add}[type(layer)](*inputs)


def _convert_parameters(layer):
    """The layer's learned parameters, transposed from OIHW to HWIO, or from OI to IO."""
    parameters = {}
    for role, parameter in layer.parameters.items():
        if parameter.learned:
            ndim = len(parameter.shape)
            axes = (*range(2, ndim), 1, 0) if ndim > 1 else (0,)
            parameters[role] = jnp.asarray(parameter.value.transpose(axes))
    return parameters


def make_runner(case, mode, thread_count):
    graph = nets.build_graph(case.net)
    node_indices = {node: index for index, node in enumerate(graph.nodes[1:])}
    initial_parameters = [_convert_parameters(node.layer) for node in node_indices]
    x, y = make_random_samples(graph, case.batch_size)
    x = jnp.asarray(np.moveaxis(x, 1, -1))
    y = jnp.asarray(y, jnp.int32)
    optimizer = optax.adam(1e-3) if case.optimizer == "adam" else optax.sgd(1e-3, momentum=0.9)

    def compute_loss(parameters, x, y, step):
        rng_key = jax.random.key(step)

        def apply_node(node, inputs):
            return _apply_layer(node, inputs, parameters[node_indices[node]], rng_key)

        logits = evaluate_graph(graph, x, apply_node)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @jax.jit(donate_argnums=0)
    def run_step(state, x, y):
        parameters, optimizer_state, step = state
        grads = jax.grad(compute_loss)(parameters, x, y, step)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return optax.apply_updates(parameters, updates), optimizer_state, step + 1

    state = initial_parameters, optimizer.init(initial_parameters), jnp.int32(0)

    def run_steps(step_count):
        nonlocal state
        for _ in range(step_count):
            state = run_step(state, x, y)
        jax.block_until_ready(state)
        return step_count * case.batch_size

    return run_steps
