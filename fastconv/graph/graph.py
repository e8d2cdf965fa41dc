"""The computation graph: the nodes between the inputs and the outputs, in execution order."""

from collections.abc import Sequence

import numpy as np

from fastconv.errors import FastconvError, LimitError
from fastconv.graph.layer import Layer, Node
from fastconv.graph.parameter import Parameter, PickleState

MAX_NODES = 2000


class Graph:
    """`nodes` is in topological order. `layers` has each layer once, keyed by its name or else its index.

    A graph with several inputs needs `inputs`, which gives their order.
    """

    def __init__(self, *outputs: Node, inputs: Sequence[Node] = ()) -> None:
        self.nodes = _sort_topologically(outputs)
        input_nodes = [node for node in self.nodes if node.layer is None]
        if len(input_nodes) != max(1, len(inputs)) or not set(inputs) <= set(input_nodes):
            raise FastconvError(
                f"a graph must have exactly one Input, or those in inputs={list(inputs)}; it has {input_nodes}"
            )
        self.inputs = tuple(inputs or input_nodes)
        self.outputs = outputs
        self.layers: dict[str, Layer] = {}
        for index, layer in enumerate(dict.fromkeys(node.layer for node in self.nodes if node.layer)):
            name = layer.name or str(index)
            if self.layers.setdefault(name, layer) is not layer:
                raise FastconvError(f"two layers are named {name!r}")
        self.parameters: dict[str, Parameter] = {}  # by state_dict key; a tied parameter has several
        for name, layer in self.layers.items():
            for role, parameter in layer.parameters.items():
                for key in parameter.keys or [f"{name}.{role}"]:
                    if self.parameters.setdefault(key, parameter) is not parameter:
                        raise FastconvError(f"two parameters have the state_dict key {key!r}")

    def __setstate__(self, state: PickleState) -> None:
        if "input" in state:  # a pickle from the first release
            state["inputs"] = (state.pop("input"),)
            state["outputs"] = (state.pop("output"),)
        vars(self).update(state)

    @property
    def input(self) -> Node:
        (node,) = self.inputs
        return node

    @property
    def output(self) -> Node:
        (node,) = self.outputs
        return node

    def get_trainable_parameters(self) -> dict[str, Parameter]:
        """The parameters that an optimizer updates, each under its first state_dict key."""
        trainable_layers = [layer for layer in self.layers.values() if layer.trainable]
        unfrozen = {parameter for layer in trainable_layers for parameter in layer.parameters.values()}
        keys: dict[Parameter, str] = {}
        for key, parameter in self.parameters.items():
            if parameter.learned and parameter.trainable and parameter in unfrozen:
                keys.setdefault(parameter, key)
        return {key: parameter for parameter, key in keys.items()}

    def get_revisions(self) -> list[int]:
        """A plan of this graph stays valid while these do not change."""
        layer_revisions = [layer.revision for layer in self.layers.values()]
        return layer_revisions + [parameter.trainable for parameter in self.parameters.values()]

    def seed_parameters(self, seed: int | None) -> None:
        """Seed the initializers of the parameters that no other graph has seeded."""
        seeds = np.random.SeedSequence(seed).spawn(len(self.parameters))
        for parameter, child_seed in zip(self.parameters.values(), seeds, strict=True):
            parameter.seed = parameter.seed or child_seed


def _sort_topologically(outputs: Sequence[Node]) -> list[Node]:
    ordered: dict[Node, None] = {}
    stack = list(reversed(outputs))
    while stack:
        unvisited = [node for node in stack[-1].inputs if node not in ordered]
        if unvisited:
            stack += reversed(unvisited)
        else:
            ordered.setdefault(stack.pop())
        if len(ordered) > MAX_NODES + 1:
            raise LimitError(f"a graph may have at most {MAX_NODES} layers, counting each use")
    return list(ordered)
