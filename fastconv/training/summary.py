"""A graph's size, computed from its shapes without allocating weights."""

from itertools import pairwise

from fastconv.graph import Graph, Layer, Node

HEADER = ["Layer", "Type", "Output", "Parameters", "Connections"]
ALIGNMENTS = "<<<>>"


def count_graph_parameters(graph: Graph) -> int:
    return _count_layer_parameters(*graph.layers.values())


def count_graph_connections(graph: Graph) -> int:
    return sum(map(_count_node_connections, graph.nodes))


def format_summary(graph: Graph) -> str:
    names = {layer: name if name.isprintable() else ascii(name) for name, layer in graph.layers.items()}
    rows = [HEADER, ["input", "", _format_shape(graph.input), "", ""]]
    seen_layers: set[Layer] = set()
    for previous, node in pairwise(graph.nodes):
        layer = node.layer
        assert layer is not None
        description = type(layer).__name__
        if node.inputs != (previous,):
            input_names = [names[source.layer] if source.layer else "input" for source in node.inputs]
            description += f" of {', '.join(input_names)}"
        parameters = _format_count(_count_layer_parameters(layer))
        if layer.parameters and layer in seen_layers:
            parameters = "shared"
        elif layer.parameters and not layer.trainable:
            parameters = f"{parameters} frozen" if parameters else "fixed"
        seen_layers.add(layer)
        connections = _format_count(_count_node_connections(node))
        rows.append([names[layer], description, _format_shape(node), parameters, connections])
    rows.append(["total", "", "", f"{count_graph_parameters(graph):,}", f"{count_graph_connections(graph):,}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(ALIGNMENTS, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats, strict=True)).rstrip() for row in rows)


def _count_layer_parameters(*layers: Layer) -> int:
    """Weights, including frozen ones, but not running statistics, absent connections or fixed centres."""
    counted_layers = [layer for layer in layers if layer.trainable or not layer.outputs_distances]
    parameters = {parameter for layer in counted_layers for parameter in layer.parameters.values()}
    return sum(parameter.weight_count for parameter in parameters if parameter.learned)


def _count_node_connections(node: Node) -> int:
    return node.layer.connection_count(node.inputs[0].shape) if node.layer else 0


def _format_shape(node: Node) -> str:
    return " x ".join(map(str, node.shape))


def _format_count(count: int) -> str:
    return f"{count:,}" if count else ""
