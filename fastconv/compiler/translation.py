"""The first pass: from the nodes of a graph to operations."""

from fastconv.compiler.ir import Function, Operation, Strategy, Value
from fastconv.compiler.lowering.input import GatherSamples
from fastconv.compiler.lowering.loss import ComputeLoss
from fastconv.compiler.lowering.structural import StoreOutput
from fastconv.compiler.registry import get_lowering
from fastconv.compiler.request import CompileRequest
from fastconv.graph import Graph, Layer, Node


def get_layer_titles(graph: Graph) -> dict[Layer, str]:
    """How the profile and error messages name each layer."""
    return {layer: f"{name} {type(layer).__name__}" for name, layer in graph.layers.items()}


def translate_graph(request: CompileRequest, strategy: Strategy) -> Function:
    graph = request.graph
    titles = get_layer_titles(graph)
    operations: dict[Operation, None] = {}
    values: dict[Node, Value] = {}

    def append_chain(operation: Operation, title: str) -> Value:
        for value in operation.inputs:
            if value.producer not in operations:
                append_chain(value.producer, title)
        operation.title = title
        operations[operation] = None
        return operation.dst

    for node in graph.nodes:
        if node.layer is None:
            port = graph.inputs.index(node)
            values[node] = append_chain(GatherSamples(node, strategy, request.inputs[port], port), "input")
        else:
            inputs = [values[source] for source in node.inputs]
            values[node] = append_chain(get_lowering(node.layer)(node, inputs, strategy), titles[node.layer])

    outputs = []
    for port, node in enumerate(graph.outputs):
        terminal = Node(None, (node,), node.shape)
        if request.losses:
            loss = ComputeLoss(terminal, values[node], strategy, request.losses[port], port)
            outputs.append(append_chain(loss, "loss"))
        else:
            outputs.append(append_chain(StoreOutput(terminal, values[node], strategy, port), "output"))
    return Function(list(operations), outputs)
