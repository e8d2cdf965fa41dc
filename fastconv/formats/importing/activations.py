"""Recognises an activation that is written out as arithmetic, such as x * sigmoid(x), by evaluating it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv import graph as g
from fastconv.formats.importing.builder import GraphBuilder, UnsupportedOperation
from fastconv.formats.importing.views import Array

MAX_PATTERN_NODES = 12
TOLERANCE = 2e-6  # for constants that were rounded to float32
PROBES = np.concatenate([np.linspace(-12, 12, 193), np.geomspace(16, 1e30, 30), -np.geomspace(16, 1e30, 30)])

compute_erf = np.vectorize(math.erf)


def _compute_sigmoid(x: Array) -> Array:
    return (1 + np.tanh(x / 2)) / 2


def _compute_hardsigmoid(x: Array) -> Array:
    return np.clip(x / 6 + 0.5, 0, 1)


def _compute_gelu(layer: g.GELU, x: Array) -> Array:
    if layer.approximate == "none":
        return x * (1 + compute_erf(x / math.sqrt(2))) / 2
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


type Definition = Any  # a function of a layer and of its inputs' arrays
DEFINITIONS: dict[type, Definition] = {
    g.ReLU: lambda layer, x: np.maximum(x, 0),
    g.ReLU6: lambda layer, x: np.clip(x, 0, 6),
    g.Clip: lambda layer, x: np.clip(x, *layer.bounds),
    g.Sigmoid: lambda layer, x: _compute_sigmoid(x),
    g.Tanh: lambda layer, x: np.tanh(x),
    g.Hardsigmoid: lambda layer, x: _compute_hardsigmoid(x),
    g.Hardswish: lambda layer, x: x * _compute_hardsigmoid(x),
    g.SiLU: lambda layer, x: x * _compute_sigmoid(x),
    g.GELU: _compute_gelu,
    g.ScaleShift: lambda layer, x: x * layer.scale + layer.shift,
    g.Add: lambda layer, *terms: functools.reduce(np.add, terms),
    g.Subtract: lambda layer, *terms: functools.reduce(np.subtract, terms),
    g.Multiply: lambda layer, *factors: functools.reduce(np.multiply, factors),
    UnsupportedOperation: lambda layer, x: layer.function(x),
}
CANDIDATES: tuple[Callable[[], g.Layer], ...] = (
    g.ReLU,
    g.ReLU6,
    g.Hardsigmoid,
    g.Hardswish,
    g.SiLU,
    g.GELU,
    functools.partial(g.GELU, "tanh"),
)


@functools.cache
def _evaluate_candidates() -> list[Array]:
    layers = [make_layer() for make_layer in CANDIDATES]
    return [DEFINITIONS[type(layer)](layer, PROBES) for layer in layers]


def _is_scalar_function(node: g.Node) -> bool:
    if node.layer is None or type(node.layer) not in DEFINITIONS:
        return False
    is_elementwise = (
        isinstance(node.layer, UnsupportedOperation) or node.layer.spatial_locality is g.SpatialLocality.ELEMENTWISE
    )
    return is_elementwise and all(source.shape == node.shape for source in node.inputs)


def _evaluate_node(node: g.Node, base: g.Node, ancestor_nodes: list[g.Node]) -> Array | None:
    """`node` where `base` has the values PROBES, or None if it is not a function of `base` alone."""
    if node is base:
        return PROBES
    if node not in ancestor_nodes or not _is_scalar_function(node):
        return None
    operands = [_evaluate_node(source, base, ancestor_nodes) for source in node.inputs]
    return (
        None if any(operand is None for operand in operands) else DEFINITIONS[type(node.layer)](node.layer, *operands)
    )


def fuse_activation(builder: GraphBuilder, node: g.Node) -> g.Node:
    """One activation layer in place of `node` and the arithmetic before it, or else `node` itself."""
    ancestor_nodes = [node]
    for member in ancestor_nodes:  # breadth first, while it grows
        if _is_scalar_function(member) and len(ancestor_nodes) < MAX_PATTERN_NODES:
            ancestor_nodes += [source for source in dict.fromkeys(member.inputs) if source not in ancestor_nodes]
    for base in reversed(ancestor_nodes[1:]):
        with np.errstate(all="ignore"):
            values = _evaluate_node(node, base, ancestor_nodes)
        for make_layer, expected in zip(CANDIDATES, _evaluate_candidates(), strict=True):
            if values is not None and np.allclose(values, expected, TOLERANCE, TOLERANCE):
                return builder.connect(make_layer(), base)
    return node
