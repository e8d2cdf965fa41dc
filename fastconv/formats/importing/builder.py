"""Builds the graph of an imported model: it names the layers, binds their weights, and turns views into nodes."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastconv import graph as g
from fastconv.errors import FastconvError
from fastconv.formats.importing.views import Array, View, make_flat_indices
from fastconv.formats.weights import check_finite
from fastconv.graph.layer import Setting

UPSAMPLING_LAYERS = {1: g.Upsample1D, 2: g.Upsample2D}  # by the number of spatial axes


@dataclass(eq=False)
class StateTensor:
    """An entry of a module's state_dict, which must keep its `keys`, its shape and its element order."""

    value: Array
    keys: tuple[str, ...]
    is_parameter: bool
    is_trainable: bool


class Constant(NamedTuple):
    """An operand that does not depend on the input. Constants of one `origin` are views of one stored tensor."""

    array: Array
    origin: Hashable = None

    @property
    def state(self) -> StateTensor | None:
        return self.origin if isinstance(self.origin, StateTensor) else None

    @property
    def is_parameter(self) -> bool:
        return self.state is not None and self.state.is_parameter

    def is_same_as(self, other: Constant) -> bool:
        return self.state is other.state and (self.state is not None or np.array_equal(self.array, other.array))


@dataclass(eq=False)
class UnsupportedOperation(g.Layer):
    """An operation that has no layer of its own. It is an error unless it turns out to be part of an activation."""

    function: Setting
    description: str


class GraphBuilder:
    """While `scope` is set, new layers are named after it."""

    def __init__(self) -> None:
        self.scope: str | None = None
        self.weights: dict[g.Layer, dict[str, Constant]] = {}
        self._name_counts: Counter[str] = Counter()
        self._layers_by_origin: dict[Hashable, list[g.Layer]] = defaultdict(list)

    def _reserve_name(self, name: str | None) -> str | None:
        while name and self._name_counts[name]:
            self._name_counts[name] += 1
            name = f"{name}_{self._name_counts[name] - 1}"
        if name:
            self._name_counts[name] += 1
        return name or None

    def connect(self, layer: g.Layer, *nodes: g.Node) -> g.Node:
        layer.name = self._reserve_name(self.scope)
        return layer(*nodes)

    def connect_auxiliary(self, layer: g.Layer, *nodes: g.Node) -> g.Node:
        """For a layer that only prepares an operand, and so leaves the scope's own name to another."""
        layer.name = self._reserve_name(self.scope and f"{self.scope}.{type(layer).__name__.lower()}")
        return layer(*nodes)

    def connect_weighted(self, layer: g.Layer, node: g.Node, **operands: Constant | None) -> g.Node:
        """`operands` has the weights by role. An earlier layer with the same settings and weights is used again."""
        weights = {role: constant for role, constant in operands.items() if constant is not None}
        if not weights:
            return self.connect(layer, node)
        first = next(iter(weights.values()))
        # Exporters merge equal tensors, such as those of two new batch norms, so only a kernel proves sharing.
        is_shareable = first.state or (first.origin is not None and isinstance(layer, g.weighted.Weighted))
        candidates = self._layers_by_origin[first.origin] if is_shareable else []
        for candidate in candidates:
            other_weights = self.weights[candidate]
            if (
                type(candidate) is type(layer)
                and candidate.config() == layer.config() | {"name": candidate.name, "trainable": candidate.trainable}
                and other_weights.keys() == weights.keys()
                and all(constant.is_same_as(other_weights[role]) for role, constant in weights.items())
            ):
                return candidate(node)
        candidates.append(layer)
        self.weights[layer] = weights
        states = [constant.state for constant in weights.values() if constant.state and constant.state.is_parameter]
        if states and not any(state.is_trainable for state in states):
            layer.trainable = False
        module_path, _, role = first.state.keys[0].rpartition(".") if first.state else ("", "", "")
        layer.name = self._reserve_name(module_path if module_path and role in weights else self.scope)
        result = layer(node)
        for role, constant in weights.items():
            _check_weight(role, constant, layer.parameters[role])
        return result

    def build_graph(self, output: g.Node, with_values: bool = True) -> g.Graph:
        """The graph that ends in `output`, with its weights."""
        graph = g.Graph(output)
        parameters: dict[StateTensor, g.Parameter] = {}
        for name, layer in graph.layers.items():
            if isinstance(layer, UnsupportedOperation):
                raise FastconvError(f"{layer.description}: it is supported only as part of an activation such as GELU")
            for role, constant in self.weights.get(layer, {}).items():
                parameter = layer.parameters[role]
                state = constant.state
                if state and parameters.setdefault(state, parameter) is not parameter:
                    layer.tie_parameter(role, parameters[state])
                    parameters[state].keys = state.keys
                    continue
                if state and state.keys != (f"{name}.{role}",):
                    parameter.keys = state.keys
                if self.scope is not None and parameter.learned and not (state and state.is_trainable):
                    parameter.trainable = not layer.trainable and constant.is_parameter  # the layer's flag suffices
                if with_values:
                    check_finite({state.keys[0] if state else f"{name}.{role}": constant.array})
                    parameter.value = constant.array.reshape(parameter.shape)
        return g.Graph(output)

    def materialize_view(self, view: View, channel_axis: int = 0) -> g.Node:
        """A node with the view's elements and shape, except that `channel_axis` is first."""
        index = np.moveaxis(np.atleast_1d(view.index), channel_axis, 0)
        if index.ndim > 3:
            raise FastconvError(f"samples of shape {view.shape} are not supported: a layer takes at most three axes")
        view = view.reindex(index)
        node = view.node
        if not view.is_ordered():
            node = self._repeat_elements(view) if view.has_repeats else self._reorder_elements(view)
        return self._reshape_node(node, view.shape)

    def fix_size(self, view: View) -> View:
        """The same tensor, behind a layer that raises if a resize changes its shape."""
        return View(self.connect_auxiliary(g.Reshape(view.node.shape), view.node), view.index)

    def select_channels(self, view: View, axis: int) -> View:
        """An equal view in which `axis` of a sample runs over the node's channels. The node may have any rank."""
        return view if view.has_channels_at(axis) else View.from_node(self.materialize_view(view, axis), axis)

    def _reshape_node(self, node: g.Node, shape: g.Shape) -> g.Node:
        if shape == node.shape:
            return node
        if len(shape) == 1:
            return self.connect_auxiliary(g.Flatten(), node)
        # Two forms that do not fix the spatial sizes, so that the model can be resized.
        if len(shape) == 3 and node.shape == (*shape[1:], 1) and shape[0] == 1:
            return self.connect_auxiliary(g.Permute((2, 0, 1)), node)
        if shape[0] == node.shape[0] and math.prod(shape[1:-1]) == 1 < shape[-1]:
            shape = (*shape[:-1], -1)
        return self.connect_auxiliary(g.Reshape(shape), node)

    def _reorder_elements(self, view: View) -> g.Node:
        node = view.node
        order = view.index.ravel()
        indices = make_flat_indices(node.shape)
        channels = node.shape[0]
        for groups in (count for count in range(2, min(channels, 65)) if channels % count == 0):
            if np.array_equal(order, indices.reshape(groups, channels // groups, -1).swapaxes(0, 1).ravel()):
                return self.connect_auxiliary(g.ChannelShuffle(groups), node)
        # A transpose of the node itself, or of the node in the shape that the view had before it was transposed.
        strides = [
            np.ptp(view.index[(0,) * axis].reshape(size, -1)[:, 0]) // max(1, size - 1)
            for axis, size in enumerate(view.shape)
        ]
        for shape in node.shape, tuple(view.shape[axis] for axis in np.argsort(strides)[::-1]):
            for axes in itertools.permutations(range(len(shape))):
                if np.array_equal(order, indices.reshape(shape).transpose(axes).ravel()):
                    return self.connect_auxiliary(g.Permute(axes), self._reshape_node(node, shape))
        raise FastconvError(f"no layer rearranges the elements of {node.shape} into this order of {view.shape}")

    def _repeat_elements(self, view: View) -> g.Node:
        """Repeats of the whole tensor along the channels, and of each pixel along the other axes."""
        index = view.index
        factors = [_count_leading_repeats(index, axis) for axis in range(1, index.ndim)]
        distinct = index[:, *(slice(None, None, factor) for factor in factors)]
        copy_count = max(1, distinct.size // math.prod(view.node.shape))
        distinct = distinct[: len(distinct) // copy_count]
        expected = np.concatenate([distinct] * copy_count)
        for axis, factor in enumerate(factors, 1):
            expected = expected.repeat(factor, axis)
        source = view.reindex(distinct)
        if source.has_repeats or not np.array_equal(expected, index):
            raise FastconvError(f"no layer repeats the elements of {view.node.shape} into this order of {view.shape}")
        node = self.materialize_view(source)
        if copy_count > 1:
            node = self.connect_auxiliary(g.Concat(), *[node] * copy_count)
        if math.prod(factors) > 1:
            node = self.connect_auxiliary(UPSAMPLING_LAYERS[len(factors)](tuple(factors)), node)
        return node


def _count_leading_repeats(index: Array, axis: int) -> int:
    line = np.moveaxis(index, axis, -1)[(0,) * (index.ndim - 1)]
    return int((line == line[0]).cumprod().sum())


def _check_weight(role: str, constant: Constant, parameter: g.Parameter) -> None:
    state = constant.state
    name = f"its {role}" + (f" {state.keys[0]!r}" if state else "")
    shape = (state.value if state else constant.array).shape
    if shape != parameter.shape:
        raise FastconvError(f"{name} has shape {shape}, and the layer needs {parameter.shape}")
    if state and not constant.array.flags.c_contiguous:
        raise FastconvError(f"{name} is used transposed, which is not supported")
