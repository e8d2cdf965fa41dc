"""Small seeded graphs with shapes that do not fill whole vectors, for tests that must cover every built-in layer.

`LAYER_CASES` maps "Class" or "Class-variant" to a function that builds a fresh graph; `make_random_graph` draws one.
Every graph ends in flat outputs, so that any loss applies, and has something to train.
"""

import math
import random
from functools import partial

import numpy as np

from fastconv import graph as g
from fastconv.errors import ShapeError
from tests.layer_table import LAYER_TABLE

CHANNEL_COUNTS = (1, 2, 3, 5, 6, 15, 16, 17, 20, 33)


def _make_pointwise_layer(x, channels, **settings):
    """A weighted layer that keeps the spatial shape of `x`."""
    if len(x.shape) == 1:
        return g.Dense(channels, **settings)
    return (g.Conv1D, g.Conv2D)[len(x.shape) - 2](channels, 1, **settings)


def build_graph(output, seed=0):
    graph = g.Graph(output if len(output.shape) == 1 else g.Flatten()(output))
    graph.seed_parameters(seed)
    rng = np.random.default_rng(seed)
    for key, parameter in graph.parameters.items():
        if parameter.shape and np.ptp(parameter.value) == 0:  # constant initial values would hide mistakes
            parameter.value = rng.uniform(0.5, 1.5, parameter.shape) - key.endswith(("bias", "running_mean"))
    return graph


def _make_layers(make_layer):
    layers = make_layer()
    return layers if isinstance(layers, list) else [layers]


def _build_layer_case(shape, make_layer):
    """The layer comes after a weighted one, so that its input gradient is needed."""
    start = g.Input(shape)
    x = _make_pointwise_layer(start, shape[0])(start)
    *leading_layers, layer = _make_layers(make_layer)
    for leading_layer in leading_layers:
        x = leading_layer(x)
    return build_graph(layer(x, start, g.Tanh()(x)) if layer.has_multiple_inputs else layer(x))


LAYER_CASES = {
    name + suffix: partial(_build_layer_case, *case)
    for name, layer_type in g.LAYERS.items()
    for suffix, case in LAYER_TABLE[layer_type].cases.items()
}


def _draw_window(rng, rank):
    kernel = tuple(rng.choice((1, 2, 3, 3, 4, 5)) for _ in range(rank))
    stride = tuple(rng.choice((1, 1, 1, 2, 3)) for _ in range(rank))
    if rng.random() < 0.3:  # the square kernels that have faster algorithms
        kernel = (rng.choice((3, 3, 5)),) * rank
        stride = (1,) * rank
    asymmetric = tuple((rng.randrange(size), rng.randrange(size)) for size in kernel)
    return {"kernel_size": kernel, "stride": stride, "padding": rng.choice(("same", "valid", asymmetric))}


def _draw_layer(rng, cls, shape):
    channels = shape[0]
    width = rng.choice(CHANNEL_COUNTS)
    groups = rng.choice([count for count in range(1, channels + 1) if channels % count == 0])
    weighted = {"bias": rng.random() < 0.8, "trainable": rng.random() < 0.85, "init": rng.choice(("pytorch", "lecun"))}
    if cls is g.Dense:
        return cls(width, **weighted)
    if issubclass(cls, g.weighted.Filters):
        settings = weighted | _draw_window(rng, cls.rank) | {"dilation": rng.choice((1, 1, 1, 2))}
        if cls is g.LocallyConnected2D:
            return cls(min(width, 5), **settings)
        connections = [rng.sample(range(channels), rng.randint(1, channels)) for _ in range(width)]
        dense = {"filters": width}
        sparse = {"filters": width, "connections": connections}
        grouped = {"filters": groups * rng.randint(1, 2), "groups": groups}
        if issubclass(cls, g.transposed.ConvTranspose):
            return cls(**rng.choice((dense, grouped)), **settings)
        padding_mode = rng.choice(("zeros", "zeros", "zeros", "reflect", "replicate", "circular"))
        return cls(**rng.choice((dense, dense, grouped, sparse)), **settings, padding_mode=padding_mode)
    if issubclass(cls, g.pooling.WindowPooling):
        return cls(2) if rng.random() < 0.4 else cls(**_draw_window(rng, cls.rank))
    if cls is g.RBF:  # small centres keep the distances near 1
        centres = [[rng.gauss(0, channels**-0.5) for _ in range(channels)] for _ in range(width)]
        return cls(width, centres, trainable=rng.random() < 0.5)
    if cls is g.Pad:
        return cls(tuple((rng.randrange(3), rng.randrange(3)) for _ in shape[1:]), rng.choice((0.0, -0.5)))
    if cls is g.BatchNorm:
        return cls(eps=1e-2, trainable=weighted["trainable"])
    if cls is g.GroupNorm:
        return cls(groups, eps=0.1, trainable=weighted["trainable"])
    if cls is g.LayerNorm:
        return cls(eps=0.1, trainable=weighted["trainable"])
    if cls is g.ChannelShuffle:
        return cls(groups)
    if cls is g.Reshape:
        return cls((groups, -1, shape[-1])[: len(shape)] if len(shape) > 1 else (groups, -1))
    if cls is g.Permute:
        return cls(rng.sample(range(len(shape)), len(shape)))
    if cls is g.Slice:
        return cls(
            rng.choice((None, 1, 2)), rng.choice((None, -1)), rng.choice((1, 1, 2)), axis=rng.randrange(len(shape))
        )
    _, make_layer = LAYER_TABLE[cls].cases[""]
    return _make_layers(make_layer)[-1]


def draw_broadcast_operand(rng, x):
    """A function of `x` that has size 1 along any of its axes, or is flat."""
    operand = g.Tanh()(_make_pointwise_layer(x, rng.choice((1, x.shape[0], x.shape[0])))(x))
    if len(x.shape) == 1:
        return operand
    sizes = [rng.choice((1, 1, size)) for size in x.shape[1:]]
    operand = (g.AdaptiveAvgPool1D, g.AdaptiveAvgPool2D)[len(sizes) - 1](sizes)(operand)
    return g.Flatten()(operand) if max(sizes) == 1 and rng.random() < 0.5 else operand


def _draw_node(rng, cls, nodes):
    x = nodes[-1]
    if cls is g.Add:
        shared = _make_pointwise_layer(x, x.shape[0])
        return cls()(shared(g.Tanh()(shared(x))), rng.choice([node for node in nodes if node.shape == x.shape]))
    if cls in (g.Multiply, g.Subtract):
        return cls()(rng.sample([x, draw_broadcast_operand(rng, x)], 2))
    if cls is g.Concat:
        earlier = rng.choice([node for node in nodes if node.shape[1:] == x.shape[1:]])
        return cls()(earlier, _make_pointwise_layer(x, rng.choice(CHANNEL_COUNTS))(x))
    if cls is g.RBF and any(isinstance(node.layer, g.RBF) for node in nodes):
        x = g.Sigmoid()(x)
    return _draw_layer(rng, cls, x.shape)(x)


def make_random_graph(seed):
    """Three to eight draws from all built-in layers, then a dense head of 2 to 17 outputs.

    The seed selects the second layer's class, so the seeds below len(g.LAYERS) cover every one.
    """
    rng = random.Random(seed)
    selected_class = list(g.LAYERS.values())[seed % len(g.LAYERS)]
    spatial_rank = (
        0 if selected_class is g.Dense else getattr(selected_class, "rank", rng.choice((0, 1, 1, 2, 2, 2, 2)))
    )
    spatial_shape = [rng.randint(4, 13) for _ in range(max(spatial_rank, selected_class is g.Pad))]
    nodes = [g.Input((rng.choice(CHANNEL_COUNTS), *spatial_shape))]
    classes = [*g.LAYERS.values(), *[g.Conv2D] * 14, *[g.Conv1D] * 7, *[g.Dense] * 3]
    node_count = rng.randint(4, 9)
    nodes.append(_make_pointwise_layer(nodes[0], rng.choice(CHANNEL_COUNTS[1:-1]))(nodes[0]))
    while len(nodes) < node_count:
        try:
            x = _draw_node(rng, selected_class if len(nodes) == 2 else rng.choice(classes), nodes)
        except ShapeError:
            continue
        is_flattened_early = len(x.shape) < len(nodes[-1].shape) and len(nodes) < node_count - 2
        if len(nodes) == 2 or (math.prod(x.shape) <= 6000 and not is_flattened_early):
            nodes.append(x)
    x = nodes[-1] if len(nodes[-1].shape) == 1 else g.Flatten()(nodes[-1])
    return build_graph(g.Dense(rng.choice((2, 3, 10, 17)))(x), seed)
