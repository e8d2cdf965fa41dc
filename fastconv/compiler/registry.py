"""Which lowering translates which layer into operations."""

from collections.abc import Callable, Sequence

from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.errors import FastconvError
from fastconv.graph import Layer, Node

# An Operation class, or a function that builds a chain of operations and returns the last.
type Lowering = Callable[[Node, Sequence[Value], Strategy], Operation]
_LOWERINGS: dict[type, Lowering] = {}


def register_lowering[T: Lowering](*layer_types: type[Layer]) -> Callable[[T], T]:
    def register(lowering: T) -> T:
        _LOWERINGS.update(dict.fromkeys(layer_types, lowering))
        return lowering

    return register


def get_lowering(layer: Layer) -> Lowering:
    for layer_type in type(layer).__mro__:
        if layer_type in _LOWERINGS:
            return _LOWERINGS[layer_type]
    raise FastconvError(f"{type(layer).__name__} cannot run: a layer of your own must subclass CustomLayer")


def get_layer[T: Layer](node: Node, layer_type: type[T]) -> T:
    """The node's layer, typed."""
    assert isinstance(node.layer, layer_type)
    return node.layer
