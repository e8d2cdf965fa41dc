"""Reads a module: captures it with `torch.export`, in training and in evaluation mode, and converts the capture."""

import functools
import itertools
from collections.abc import Iterator

from fastconv.errors import FastconvError
from fastconv.formats.torch.capture import capture_module, check_training_behaviour
from fastconv.formats.torch.dependency import torch
from fastconv.formats.torch.program_converter import CallKey, ProgramConverter, find_computed_calls
from fastconv.formats.torch.state import check_module, read_state
from fastconv.graph import Graph, Input, Node, RandomMask, Shape

MODE_SETTINGS = ("name", "trainable", "statistics")  # may differ between the captures


def read_module(module: torch.nn.Module, input_shape: Shape) -> Graph:
    check_module(module)
    input_shape = Input(input_shape).shape
    try:
        _check_batch_norms(module)
        return _convert_module(module, input_shape)
    except FastconvError as error:
        raise type(error)(f"cannot import {type(module).__name__}: {error}") from None


def _check_batch_norms(module: torch.nn.Module) -> None:
    for path, child in module.named_modules():
        if isinstance(child, torch.nn.modules.batchnorm._BatchNorm) and child.momentum is None:
            raise FastconvError(
                f"batch_norm in module {path!r} ({type(child).__name__}): momentum=None is not supported"
            )


def _convert_module(module: torch.nn.Module, input_shape: Shape) -> Graph:
    state = read_state(module)
    program = capture_module(module, input_shape, is_training=True)

    @functools.cache
    def get_computed_calls() -> set[CallKey]:
        try:
            larger_shape = (input_shape[0], *(2 * size for size in input_shape[1:]))
            return find_computed_calls(program, capture_module(module, larger_shape, is_training=True))
        except FastconvError:  # the module itself takes only one size
            return set()

    def convert_program(capture: torch.export.ExportedProgram, with_values: bool) -> Graph:
        converter = ProgramConverter(capture, module, state, get_computed_calls)
        return converter.builder.build_graph(converter.convert_program(), with_values)

    graph = convert_program(program, with_values=True)
    _check_same_inference(graph, convert_program(capture_module(module, input_shape, False), with_values=False))
    check_training_behaviour(module, program, input_shape, list(graph.get_trainable_parameters()))
    return graph


def _describe_inference(graph: Graph) -> Iterator[tuple[str | None, object]]:
    """The name and a comparable description of each node, without those that do nothing in inference."""
    keys = {parameter: key for key, parameter in graph.parameters.items() if parameter.trainable}
    positions: dict[Node, int] = {graph.input: 0}
    counter = itertools.count(1)
    for node in graph.nodes[1:]:
        assert node.layer is not None
        inputs = [positions[source] for source in node.inputs]
        if isinstance(node.layer, RandomMask):
            positions[node] = inputs[0]
            continue
        positions[node] = next(counter)
        settings = {name: value for name, value in node.layer.config().items() if name not in MODE_SETTINGS}
        yield node.layer.name, (type(node.layer), settings, inputs, list(map(keys.get, node.layer.parameters.values())))


def _check_same_inference(training_graph: Graph, evaluation_graph: Graph) -> None:
    """One graph serves both modes, so they may differ only in dropout and in batch norm's statistics."""
    for layer in evaluation_graph.layers.values():
        if isinstance(layer, RandomMask) and layer.rate:
            raise FastconvError(f"{layer.name!r} drops values in evaluation mode too; give it training=self.training")
    descriptions = map(_describe_inference, (training_graph, evaluation_graph))
    for (name, description), (other_name, other) in itertools.zip_longest(*descriptions, fillvalue=(None, None)):
        if description != other:
            raise FastconvError(
                f"at {name or other_name!r}, what it computes depends on the batch size or on self.training, "
                "other than through dropout, stochastic depth and batch norm"
            )
