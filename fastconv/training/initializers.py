"""The initial weights of a preset, which `fit` may still adapt to the data and the optimizer."""

from dataclasses import replace

import numpy as np

from fastconv.formats.archive import JsonObject, NamedArrays
from fastconv.graph import Graph


def is_untrained(graph: Graph) -> bool:
    """Whether the weights still have the values that their seeds give."""
    initial_weights = _draw_initial_weights(graph)
    return all(np.array_equal(graph.parameters[key].value, value) for key, value in initial_weights.items())


def initialize_for_sdlm(graph: Graph) -> None:
    """Reinitialise, within sqrt(6) / sqrt(fan-in), the layers that have the default initialisation.

    That is the paper's 2.4 over the square root of the fan-in. Over the fan-in itself, as printed, the first curvature
    is nearly zero, and the paper's rates saturate every unit within a few steps. PyTorch's bound often does the same.
    """
    for key, value in _draw_initial_weights(graph, default_scheme="he").items():
        graph.parameters[key].value = value


def _draw_initial_weights(graph: Graph, default_scheme: str = "pytorch") -> NamedArrays:
    """The seeded initial values of the trainable layers that have an `init`, with "pytorch" as `default_scheme`."""
    keys = {parameter: key for key, parameter in graph.parameters.items()}
    weights = {}
    for node in graph.nodes:
        layer = node.layer
        if layer is None or not layer.has_init_scheme or not layer.trainable:
            continue
        scheme = layer.config()["init"]
        changes: JsonObject = {"init": default_scheme if scheme == "pytorch" else scheme}
        for role, parameter in replace(layer, **changes).declare(node.inputs[0].shape).items():
            parameter.seed = layer.parameters[role].seed
            weights[keys[layer.parameters[role]]] = parameter.value
    return weights
