"""Converts elementwise operations, and those that normalise or mix the channels of each pixel."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastconv import graph as g
from fastconv.errors import FastconvError
from fastconv.formats.importing.activations import fuse_activation
from fastconv.formats.importing.builder import Constant, GraphBuilder
from fastconv.formats.importing.views import Array, View, collapse_uniform_axes, get_sample_axis


def apply_activation(builder: GraphBuilder, layer: g.Layer, view: View) -> View:
    """`layer` is a function of each element alone, so the view's layout does not matter."""
    return View(builder.connect(layer, view.node), view.index)


def apply_clip(builder: GraphBuilder, view: View, minimum: float | None, maximum: float | None) -> View:
    bounds = [None if bound is None or abs(bound) >= g.parameter.FLOAT32_MAX else bound for bound in (minimum, maximum)]
    layer = g.ReLU6() if bounds == [0, 6] else g.ReLU() if bounds == [0, None] else g.Clip(*bounds)
    node = builder.connect(layer, view.node)
    return View(node if bounds in ([0, 6], [0, None]) else fuse_activation(builder, node), view.index)


def apply_power(builder: GraphBuilder, view: View, exponent: float) -> View:
    if exponent in (1, 2, 3):
        return _combine_views(builder, g.Multiply(), [view] * int(exponent))
    raise FastconvError(f"exponent={exponent} is not supported")


def apply_dropout(builder: GraphBuilder, layer: g.RandomMask, view: View) -> View:
    if view.has_repeats or isinstance(layer, g.SpatialDropout):
        view = builder.select_channels(view, 0)
    return apply_activation(builder, layer, view)


def apply_to_channels(builder: GraphBuilder, layer: g.Layer, view: View, axis: int, **weights: Constant | None) -> View:
    """Apply a layer that works on channels to `axis` of the batch. It treats all pixels alike."""
    axis = get_sample_axis(axis, view.rank)
    view = builder.select_channels(view, axis)
    node = builder.connect_weighted(layer, view.node, **weights)
    shape = np.moveaxis(view.index, axis, 0).shape
    return View(node, np.moveaxis(View.from_node(node).index.reshape(-1, *shape[1:]), 0, axis))


def apply_dense(builder: GraphBuilder, view: View, weight: Constant, bias: Constant | None) -> View:
    """view @ weight.T + bias."""
    if weight.array.ndim != 2 or not view.rank or weight.array.shape[1] != view.shape[-1]:
        raise FastconvError(f"a weight of shape {weight.array.shape} does not fit samples of shape {view.shape}")
    if view.rank == 1 and not weight.state and not view.has_repeats and not view.is_ordered():
        weight = weight._replace(array=weight.array[:, np.argsort(view.index)])  # it absorbs a transpose
        view = view.reindex(np.arange(view.index.size))
    view = builder.select_channels(view, view.rank - 1)
    if view.index.size == view.shape[-1]:
        view = View(builder.materialize_view(view.reindex(view.index.ravel())), view.index)
    stored = weight.state.value if weight.state else weight.array
    is_transposed = weight.array.shape != stored.shape or not (weight.state is None or weight.array.flags.c_contiguous)
    layer = g.Dense(
        len(weight.array), bias=bias is not None, per_pixel=len(view.node.shape) > 1, transposed=is_transposed
    )
    return apply_to_channels(
        builder, layer, view, -1, weight=weight._replace(array=weight.array.T) if is_transposed else weight, bias=bias
    )


def apply_group_norm(
    builder: GraphBuilder, view: View, groups: int, eps: float, weight: Constant | None, bias: Constant | None
) -> View:
    """The groups are consecutive parts of a sample, so without weights they may be those of the node's channels."""
    if weight is None and bias is None and view.is_ordered() and view.node.shape[0] % groups == 0:
        return apply_activation(builder, g.GroupNorm(groups, eps=eps, affine=False), view)
    return apply_normalization(builder, g.GroupNorm(groups, eps=eps), view, 1, weight, bias)


def apply_normalization(
    builder: GraphBuilder,
    layer: g.Normalization,
    view: View,
    axis: int,
    weight: Constant | None,
    bias: Constant | None,
    **statistics: Constant | None,
) -> View:
    layer.affine = weight is not None and bias is not None
    if layer.affine:
        return apply_to_channels(builder, layer, view, axis, weight=weight, bias=bias, **statistics)
    view = apply_to_channels(builder, layer, view, axis, **statistics)
    trailing_axes = (1,) * (view.rank - 1 - get_sample_axis(axis, view.rank))
    for operation, constant in ("Mul", weight), ("Add", bias):
        if constant is not None:
            operand = constant._replace(array=constant.array.reshape(-1, *trailing_axes))
            view = apply_arithmetic(builder, operation, [view, operand])
    return view


def align_constant(constant: ArrayLike, view: View) -> Array:
    """`constant`, which broadcasts against the batch, with the rank of a sample and size 1 where it does not vary."""
    array = collapse_uniform_axes(np.asarray(constant, np.float64)) if np.size(constant) else np.asarray(constant)
    batch_shape = (1, *view.shape)
    given_shape = np.shape(constant)[-view.rank :] if view.rank else ()
    if not array.size or np.broadcast_shapes(array.shape, given_shape, batch_shape) != batch_shape:
        raise FastconvError(f"a constant of shape {np.shape(constant)} does not broadcast to one sample, {batch_shape}")
    return array.reshape((1,) * (len(batch_shape) - array.ndim) + array.shape)[0, ...]


def _find_varying_axis(*arrays: Array) -> int | None:
    axes = {axis for array in arrays for axis, size in enumerate(array.shape) if size > 1}
    if len(axes) > 1:
        raise FastconvError(f"a constant that varies within a channel, along the axes {sorted(axes)}, is not supported")
    return axes.pop() if axes else None


def _is_uniform(layer: g.ScaleShift) -> bool:
    return layer.spatial_locality is g.SpatialLocality.ELEMENTWISE


def apply_affine(builder: GraphBuilder, view: View, scale: ArrayLike, shift: ArrayLike) -> View:
    """view * scale + shift with constants. It merges with a constant ScaleShift before it."""
    factors = align_constant(scale, view), align_constant(shift, view)
    if (axis := _find_varying_axis(*factors)) is not None:
        view = builder.select_channels(view, axis)
    node = view.node
    scale, shift = (factor.ravel() for factor in factors)
    previous = node.layer
    # A scalar after a scale for each channel stays apart, since it may begin an activation.
    if isinstance(previous, g.ScaleShift) and not previous.parameters and (axis is not None or _is_uniform(previous)):
        shift = np.multiply(previous.shift, scale) + shift
        scale = np.multiply(previous.scale, scale)
        (node,) = node.inputs
    if np.allclose(scale, 1, 1e-9, 0) and not np.any(shift):
        return View(node, view.index)
    return View(fuse_activation(builder, builder.connect(g.ScaleShift(scale, shift), node)), view.index)


def absorb_affine(builder: GraphBuilder, view: View, scale: Array, shift: Array) -> View | None:
    """view * scale + shift as weights of the layer before it, where an exporter wrote those as operators."""
    layer = view.node.layer
    factors = align_constant(scale, view), align_constant(shift, view)
    axis = _find_varying_axis(*factors)
    channels = view.node.shape[0]
    is_per_channel = max(scale.size, shift.size) >= channels and (axis is None or view.has_channels_at(axis))
    if layer is None or not is_per_channel:
        return None
    scale, shift = (np.broadcast_to(factor.ravel(), channels) for factor in factors)
    weights = builder.weights.get(layer, {})
    if isinstance(layer, g.weighted.Weighted) and not layer.bias and (scale == 1).all():
        weights = weights | {"bias": Constant(shift)}
        layer = dataclasses.replace(layer, bias=True)
    elif isinstance(layer, g.GroupNorm):
        weight, bias = (weights[role].array for role in ("weight", "bias")) if weights else (1.0, 0.0)
        weights = {"weight": Constant(weight * scale), "bias": Constant(bias * scale + shift)}
        layer = dataclasses.replace(layer, affine=True)
    else:
        return None
    return View(builder.connect_weighted(layer, view.node.inputs[0], **weights), view.index)


def _apply_learned_factor(builder: GraphBuilder, view: View, role: str, constant: Constant) -> View:
    state = constant.state
    assert state is not None
    positions = align_constant(np.arange(constant.array.size).reshape(constant.array.shape), view)
    axis = _find_varying_axis(positions)
    shape = None if state.value.ndim == 1 else state.value.shape
    layer = g.ScaleShift(learn_scale=role == "weight", learn_shift=role == "bias", parameter_shape=shape)
    if axis is not None:
        return apply_to_channels(builder, layer, view, 1 + axis, **{role: constant})
    # One value in all: the tensor becomes a single channel.
    output = apply_to_channels(builder, layer, view.reindex(view.index.reshape(1, -1)), 1, **{role: constant})
    return output.reindex(output.index.reshape(view.shape))


def get_affine_factors(operation: str, operands: Sequence[View | Constant]) -> tuple[View, Array, Array]:
    """An `operation` of a tensor and a constant, as (view, scale, shift). It is "Add", "Sub", "Mul" or "Div"."""
    is_reversed = isinstance(operands[0], Constant)
    view, constant = operands[::-1] if is_reversed else operands
    assert isinstance(view, View) and isinstance(constant, Constant)
    array = constant.array.astype(np.float64)
    if operation == "Div" and is_reversed:
        raise FastconvError("a constant as input 0, the dividend, is not supported")
    if operation in ("Mul", "Div"):
        with np.errstate(divide="ignore"):  # the layer rejects infinity
            return view, array if operation == "Mul" else 1 / array, np.zeros(())
    if operation == "Sub":
        return (view, -np.ones(()), array) if is_reversed else (view, np.ones(()), -array)
    return view, np.ones(()), array


def apply_arithmetic(builder: GraphBuilder, operation: str, operands: Sequence[View | Constant]) -> View:
    """`operation` is "Add", "Sub", "Mul" or "Div". The operands broadcast as in NumPy."""
    views = [operand for operand in operands if isinstance(operand, View)]
    constants = [operand for operand in operands if isinstance(operand, Constant)]
    if not constants:
        if operation == "Div":
            raise FastconvError("expected a constant divisor, got two tensors")
        return _combine_views(builder, {"Add": g.Add, "Sub": g.Subtract, "Mul": g.Multiply}[operation](), views)
    if len(operands) != 2:
        raise FastconvError(f"expected one tensor and one constant, got {len(views)} and {len(constants)}")
    state = constants[0].state
    if not (state and state.is_parameter and (state.is_trainable or operation in ("Add", "Mul"))):
        return apply_affine(builder, *get_affine_factors(operation, operands))
    if operation not in ("Add", "Mul"):
        raise FastconvError("a parameter can be a factor or a summand, but not part of a difference or a quotient")
    return _apply_learned_factor(builder, views[0], "weight" if operation == "Mul" else "bias", constants[0])


def _combine_views(builder: GraphBuilder, layer: g.Layer, views: list[View]) -> View:
    first = views[0]
    if len(views) == 1:
        return first
    if all(view.node.shape == first.node.shape and np.array_equal(view.index, first.index) for view in views):
        return View(fuse_activation(builder, builder.connect(layer, *(view.node for view in views))), first.index)
    if len({view.rank for view in views}) > 1:
        raise FastconvError(f"samples of different ranks are not supported: {[view.shape for view in views]}")
    shape = np.broadcast_shapes(*(view.shape for view in views))
    views = [view.reindex(collapse_uniform_axes(view.index)) if view.has_repeats else view for view in views]
    axis = max(views, key=lambda view: view.index.size).find_channel_axis()
    has_pixels = any(view.index.size > view.shape[axis] for view in views) if first.rank else False
    nodes = []
    for view in views:
        is_flat = len(view.node.shape) == 1 and view.index.size == math.prod(view.shape[axis : axis + 1])
        nodes.append(
            view.node if is_flat and has_pixels and view.is_ordered() else builder.materialize_view(view, axis)
        )
    result = View.from_node(builder.connect(layer, *nodes), axis)
    return result.reindex(np.broadcast_to(result.index, shape) if shape else result.index[0])
