"""Graph transforms for fine-tuning, resizing and sliding-window inference. Each returns the output node of a copy."""

import copy
import math
from dataclasses import replace

from fastconv.errors import FastconvError, ShapeError
from fastconv.graph import (
    RBF,
    AvgPool1D,
    AvgPool2D,
    BatchNorm,
    Conv1D,
    Conv2D,
    Dense,
    Flatten,
    Graph,
    Input,
    Layer,
    MaxPool1D,
    MaxPool2D,
    Node,
    Shape,
    SpatialLocality,
)
from fastconv.graph.arithmetic import Arithmetic
from fastconv.graph.pooling import GlobalPooling
from fastconv.graph.resampling import AdaptiveAvgPool
from fastconv.graph.transposed import ConvTranspose
from fastconv.graph.weighted import Conv

TARGET_SCALING_NAME = "units"


def _copy_layers(graph: Graph) -> dict[Layer, Layer]:
    """In one deepcopy, which keeps tied parameters tied."""
    originals = list(graph.layers.values())
    return dict(zip(originals, copy.deepcopy(originals), strict=True))


def resize_graph(graph: Graph, input_shape: Shape) -> Node:
    """The same layers on another input. Raises ShapeError, naming the layer, where a parameter would not fit."""
    if len(input_shape) != len(graph.input.shape) or input_shape[0] != graph.input.shape[0]:
        raise ShapeError(
            f"resize keeps the channels and the rank of the input {graph.input.shape}, so it cannot give {input_shape}"
        )
    layers = _copy_layers(graph)
    names = {layer: name for name, layer in graph.layers.items()}
    nodes = {graph.input: Input(input_shape)}
    for node in graph.nodes[1:]:
        assert node.layer is not None
        try:
            nodes[node] = layers[node.layer].connect([nodes[source] for source in node.inputs])
        except ShapeError as error:
            raise ShapeError(f"the model cannot take {input_shape}: layer {names[node.layer]}: {error}") from None
    return nodes[graph.output]


def copy_graph(graph: Graph) -> Graph:
    """A copy with its own weights. It is built node by node, since deepcopy would recurse as deep as the graph."""
    layers = _copy_layers(graph)
    nodes: dict[Node, Node] = {}
    for node in graph.nodes:
        inputs = tuple(nodes[source] for source in node.inputs)
        nodes[node] = Node(node.layer and layers[node.layer], inputs, node.shape)
    return Graph(nodes[graph.output])


def replace_head(graph: Graph, output_count: int, freeze: bool) -> Node:
    """Give the last Dense, convolution or RBF `output_count` units, and reinitialise it and the layers after it."""
    output = copy_graph(graph).output
    if _is_target_scaling(output):
        output = output.inputs[0]
    head = output
    trailing_layers: list[Layer] = []
    while not isinstance(head.layer, Dense | RBF | Conv | ConvTranspose):
        if head.layer is None or len(head.inputs) != 1:
            raise FastconvError(
                "the model does not end in a Dense, convolution or RBF layer that could be replaced: "
                f"there is none after {head}"
            )
        trailing_layers.insert(0, head.layer)
        head = head.inputs[0]
    features = head.inputs[0]
    if freeze:
        for layer in Graph(features).layers.values():
            layer.trainable = False
            if isinstance(layer, BatchNorm):
                layer.statistics = "auto"
    used_names = set(Graph(features).layers)  # a shared layer keeps its name there
    node = features
    for layer in _resize_head(head.layer, output_count, freeze), *trailing_layers:
        node = replace(layer, name=f"{layer.name}_head" if layer.name in used_names else layer.name)(node)
    has_fixed_output = output_count != head.shape[0] and node.shape == output.shape
    if has_fixed_output and (weighted := [type(layer).__name__ for layer in trailing_layers if layer.parameters]):
        raise FastconvError(
            f"with_head cannot give the model outputs={output_count}: its output shape {output.shape} is set after "
            f"the last Dense, convolution or RBF layer, by {' or '.join(weighted)}; build the new head with fc.Model"
        )
    return node


def _resize_head(layer: Dense | RBF | Conv | ConvTranspose, output_count: int, freeze: bool) -> Layer:
    if isinstance(layer, RBF):
        return replace(layer, units=output_count, centres=None, trainable=layer.trainable or freeze)
    if isinstance(layer, ConvTranspose):
        return replace(layer, filters=output_count, groups=1, trainable=True)
    if isinstance(layer, Conv):
        return replace(layer, filters=output_count, groups=1, connections=None, trainable=True)
    return replace(layer, units=output_count, trainable=True)


def _is_target_scaling(node: Node) -> bool:
    """Whether `node` is the fixed layer that scales a regression head's outputs to the units of its targets."""
    has_name = isinstance(node.layer, Dense) and node.layer.name == TARGET_SCALING_NAME
    return has_name and isinstance(node.inputs[0].layer, Dense) and node.inputs[0].shape == node.shape


def make_fully_convolutional(graph: Graph, input_shape: Shape) -> Node:
    """The graph on a larger input, with each Dense as the convolution that applies it at every position."""
    old_shape = graph.input.shape
    spatial_rank = len(old_shape) - 1
    has_same_rank = len(input_shape) == len(old_shape)
    if not spatial_rank or not has_same_rank or any(new < old for new, old in zip(input_shape, old_shape, strict=True)):
        raise ShapeError(
            f"slide_over needs a model of images or series, and an input_shape at least as large as its {old_shape}, "
            f"not {input_shape}"
        )
    graph = copy_graph(graph)
    new_nodes = {graph.input: Input(input_shape)}
    new_layers: dict[Layer, Layer] = {}
    windows = {graph.input: old_shape}  # the unflattened shape of each old node: its window in the new one
    for node in graph.nodes[1:]:
        layer = node.layer
        assert layer is not None
        window = windows[node.inputs[0]]
        if isinstance(layer, Flatten):
            new_nodes[node] = new_nodes[node.inputs[0]]
            windows[node] = window
            continue
        if len({source.shape for source in node.inputs}) > 1 and isinstance(layer, Arithmetic):
            raise FastconvError(f"slide_over cannot convert {type(layer).__name__}: it broadcasts within each window")
        has_flattened_input = any(
            len(source.shape) == 1 and math.prod(windows[source][1:]) > 1 for source in node.inputs
        )
        sliding_layer = _make_sliding_layer(layer, window, has_flattened_input)
        sliding_layer = new_layers.setdefault(layer, sliding_layer)
        new_nodes[node] = sliding_layer.connect([new_nodes[source] for source in node.inputs])
        if isinstance(layer, Dense) and sliding_layer is not layer:
            for role, parameter in sliding_layer.parameters.items():
                value = layer.parameters[role].value
                parameter.value = (value.T if layer.transposed else value).reshape(parameter.shape)
                parameter.trainable = layer.parameters[role].trainable
        if has_flattened_input and not isinstance(layer, Dense):
            windows[node] = window
        else:
            windows[node] = node.shape + (1,) * spatial_rank if len(node.shape) == 1 else node.shape
    return new_nodes[graph.output]


def _make_sliding_layer(layer: Layer, window: Shape, has_flattened_input: bool) -> Layer:
    """The layer that computes `layer` for every position of `window`. Raises if there is none."""
    is_2d = len(window) == 3
    if isinstance(layer, Dense) and (has_flattened_input or not layer.per_pixel):
        conv_type = Conv2D if is_2d else Conv1D
        return conv_type(layer.units, window[1:], bias=layer.bias, name=layer.name, trainable=layer.trainable)
    if isinstance(layer, Dense):
        return layer
    if isinstance(layer, GlobalPooling) or (
        isinstance(layer, AdaptiveAvgPool) and math.prod(layer.get_output_sizes(window)) == 1
    ):
        is_max = isinstance(layer, GlobalPooling) and layer.is_max
        pool_types = (MaxPool1D, MaxPool2D) if is_max else (AvgPool1D, AvgPool2D)
        return pool_types[is_2d](window[1:], 1, name=layer.name)
    if layer.spatial_locality is SpatialLocality.GLOBAL:
        cause = "its outputs may depend on their position or on the whole input"
    elif has_flattened_input and layer.spatial_locality is not SpatialLocality.ELEMENTWISE:
        cause = f"it is not elementwise, and its input is flattened from {window}"
    else:
        return layer
    raise FastconvError(f"slide_over cannot convert {type(layer).__name__}: {cause}")
