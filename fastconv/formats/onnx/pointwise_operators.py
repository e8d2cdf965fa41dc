"""Converters of ONNX's activations, arithmetic, normalisations and matrix products."""

import math

import numpy as np

from fastconv import graph as g
from fastconv.errors import FastconvError
from fastconv.formats.importing import pointwise
from fastconv.formats.importing.activations import compute_erf
from fastconv.formats.importing.builder import Constant, UnsupportedOperation
from fastconv.formats.importing.views import View, get_sample_axis
from fastconv.formats.onnx.input_view import InputView
from fastconv.formats.onnx.node_context import NodeContext, register_converter

ACTIVATIONS = {"Relu": g.ReLU, "Sigmoid": g.Sigmoid, "Tanh": g.Tanh, "HardSwish": g.Hardswish}  # by operator


@register_converter(*ACTIVATIONS, "LeakyRelu", "Elu", "Gelu", "Swish")
def _convert_activation(context: NodeContext) -> View:
    layer: g.Layer
    match context.operator:
        case "LeakyRelu":
            layer = g.LeakyReLU(context.attributes.pop("alpha", 0.01))
        case "Elu":
            layer = g.ELU(context.attributes.pop("alpha", 1.0))
        case "Gelu":
            layer = g.GELU(context.attributes.pop("approximate", "none"))
        case "Swish":
            context.require_attribute("alpha", 1.0)
            layer = g.SiLU()
        case _:
            layer = ACTIVATIONS[context.operator]()
    return pointwise.apply_activation(context.builder, layer, context.get_view())


@register_converter("Pow")
def _convert_power(context: NodeContext) -> View:
    return pointwise.apply_power(context.builder, context.get_view(), context.get_scalar(1))


@register_converter("Erf", "Erfc")
def _convert_error_function(context: NodeContext) -> View:
    view = context.get_view()
    function = compute_erf if context.operator == "Erf" else lambda x: 1 - compute_erf(x)
    return pointwise.apply_activation(context.builder, UnsupportedOperation(function, context.description), view)


@register_converter("Clip")
def _convert_clip(context: NodeContext) -> View:
    minimum = context.get_scalar(1, context.attributes.pop("min", -math.inf))
    maximum = context.get_scalar(2, context.attributes.pop("max", math.inf))
    return pointwise.apply_clip(context.builder, context.get_view(), min(minimum, maximum), maximum)


@register_converter("Min", "Max")
def _convert_bound(context: NodeContext) -> View:
    if len(context.inputs) != 2:
        raise FastconvError(f"expected one tensor and one number, got {len(context.inputs)} inputs")
    view_index = 0 if isinstance(context.inputs[0], View) else 1
    bound = context.get_scalar(1 - view_index)
    bounds = (None, bound) if context.operator == "Min" else (bound, None)
    return pointwise.apply_clip(context.builder, context.get_view(view_index), *bounds)


@register_converter("HardSigmoid")
def _convert_hard_sigmoid(context: NodeContext) -> View:
    factors = context.attributes.pop("alpha", 0.2), context.attributes.pop("beta", 0.5)
    return pointwise.apply_clip(
        context.builder, pointwise.apply_affine(context.builder, context.get_view(), *factors), 0, 1
    )


@register_converter("Dropout")
def _convert_dropout(context: NodeContext) -> View:
    context.attributes.pop("seed", None)
    is_training_by_default = context.opset < 7 and not context.attributes.pop("is_test", 0)
    if context.get_array(2, is_training_by_default):
        raise FastconvError("training_mode=True is not supported")
    layer = g.Dropout(context.pop_attribute_or_input("ratio", 1, 0.5))
    return pointwise.apply_dropout(context.builder, layer, context.get_view())


@register_converter("Softmax", "LogSoftmax")
def _convert_softmax(context: NodeContext) -> View:
    view = context.get_view()
    axis = context.attributes.pop("axis", 1 if context.opset < 13 else -1)
    layer = g.Softmax() if context.operator == "Softmax" else g.LogSoftmax()
    if context.opset >= 13:
        return pointwise.apply_to_channels(context.builder, layer, view, axis)
    # Before opset 13, it covers `axis` and all later axes.
    rows = view.reindex(view.index.reshape(*view.shape[: get_sample_axis(axis, view.rank)], -1))
    output = pointwise.apply_to_channels(context.builder, layer, rows, -1)
    return output.reindex(output.index.reshape(view.shape))


@register_converter("Gemm", "MatMul")
def _convert_gemm(context: NodeContext) -> View:
    view = context.get_view()
    matrix = context.get_constant(1)
    context.require_attribute("transA", 0)
    context.attributes.pop("broadcast", None)
    weight = matrix.array if context.attributes.pop("transB", 0) else matrix.array.T
    weight = weight if (alpha := context.attributes.pop("alpha", 1.0)) == 1 else alpha * weight
    bias = context.attributes.pop("beta", 1.0) * context.get_array(2, 0.0)
    if bias.size != math.prod(bias.shape[-1:]):
        raise FastconvError(f"a bias of shape {bias.shape} does not broadcast to one sample")
    bias_constant = Constant(np.broadcast_to(bias.ravel(), weight.shape[:1])) if context.has_input(2) else None
    return pointwise.apply_dense(context.builder, view, matrix._replace(array=weight), bias_constant)


@register_converter("BatchNormalization")
def _convert_batch_norm(context: NodeContext) -> View:
    context.require_attribute("training_mode", 0)
    context.require_attribute("spatial", 1)
    if context.opset < 7 and not context.attributes.pop("is_test", 0):
        raise FastconvError("is_test=0 is not supported")
    momentum = round(1 - context.attributes.pop("momentum", 0.9), 6)
    layer = g.BatchNorm(eps=context.attributes.pop("epsilon", 1e-5), momentum=momentum)
    roles = "weight", "bias", "running_mean", "running_var"
    weights = {role: context.get_constant(index) for index, role in enumerate(roles, 1)}
    return pointwise.apply_to_channels(context.builder, layer, context.get_view(), 1, **weights)


@register_converter("InstanceNormalization", "GroupNormalization")
def _convert_group_norm(context: NodeContext) -> View:
    view = context.get_view()
    context.attributes.pop("stash_type", None)  # a precision
    eps = context.attributes.pop("epsilon", 1e-5)
    groups = context.attributes.pop("num_groups", view.shape[0])
    weight, bias = (context.get_array(index) for index in (1, 2))
    if view.shape[0] != view.node.shape[0] and (weight == 1).all() and not bias.any():  # PyTorch's GroupNorm
        return pointwise.apply_group_norm(context.builder, view, groups, eps, None, None)
    factors = (Constant(array.repeat(view.shape[0] // array.size)) for array in (weight, bias))
    return pointwise.apply_group_norm(context.builder, view, groups, eps, *factors)


@register_converter("LayerNormalization")
def _convert_layer_norm(context: NodeContext) -> View:
    view = context.get_view()
    context.attributes.pop("stash_type", None)  # a precision
    axis = context.attributes.pop("axis", -1)
    if get_sample_axis(axis, view.rank) != view.rank - 1:
        raise FastconvError(f"axis={axis} is not supported: it must be the last one")
    layer = g.LayerNorm(eps=context.attributes.pop("epsilon", 1e-5))
    bias = context.get_constant(2) if context.has_input(2) else None
    return pointwise.apply_normalization(context.builder, layer, view, -1, context.get_constant(1), bias)


@register_converter("Add", "Sum", "Sub", "Mul", "Div", "Neg")
def _convert_arithmetic(context: NodeContext) -> View:
    """A constant scale or shift becomes preprocessing at the input, else a missing weight, else a ScaleShift."""
    operation = {"Sum": "Add", "Neg": "Mul"}.get(context.operator, context.operator)
    operands = [operand for operand in context.inputs if operand is not None]
    if context.operator == "Neg":
        operands.append(Constant(np.array(-1.0)))
    if len(operands) == 2 and any(isinstance(operand, Constant) for operand in operands):
        view, scale, shift = pointwise.get_affine_factors(operation, operands)
        if isinstance(view, InputView):
            return view.apply_affine(scale, shift)
        if context.is_sole_consumer and (absorbed := pointwise.absorb_affine(context.builder, view, scale, shift)):
            return absorbed
    return pointwise.apply_arithmetic(context.builder, operation, operands)
