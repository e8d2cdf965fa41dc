"""Converters of ATen's activations, arithmetic, normalisations and matrix products."""

from collections.abc import Callable

import numpy as np

from fastconv import graph as g
from fastconv.errors import FastconvError
from fastconv.formats.importing import pointwise, spatial
from fastconv.formats.importing.activations import compute_erf
from fastconv.formats.importing.builder import Constant, UnsupportedOperation
from fastconv.formats.importing.views import View
from fastconv.formats.torch.call import Call, register_converter
from fastconv.formats.torch.random_masks import RANDOM_NUMBERS_MESSAGE, BernoulliMask, apply_mask

ACTIVATIONS: dict[str, Callable[[Call], g.Layer]] = {
    "relu": lambda call: g.ReLU(),
    "relu6": lambda call: g.ReLU6(),
    "leaky_relu": lambda call: g.LeakyReLU(call["negative_slope"]),
    "elu": lambda call: g.ELU(call["alpha"]),
    "sigmoid": lambda call: g.Sigmoid(),
    "tanh": lambda call: g.Tanh(),
    "silu": lambda call: g.SiLU(),
    "gelu": lambda call: g.GELU(call["approximate"]),
    "hardswish": lambda call: g.Hardswish(),
    "hardsigmoid": lambda call: g.Hardsigmoid(),
    "erf": lambda call: UnsupportedOperation(compute_erf, call.description),
}


@register_converter(*ACTIVATIONS)
def _convert_activation(call: Call) -> View:
    call.require_argument("scale", 1)
    call.require_argument("input_scale", 1)
    return pointwise.apply_activation(call.builder, ACTIVATIONS[call.operator](call), call.view)


@register_converter("hardtanh", "clamp", "clip", "clamp_min", "clamp_max")
def _convert_clamp(call: Call) -> View:
    names = ("min_val", "max_val") if call.operator == "hardtanh" else ("min", "max")
    bounds = [call.get_number(name) if name in call.arguments else None for name in names]
    return pointwise.apply_clip(call.builder, call.view, *bounds)


@register_converter("softmax", "log_softmax")
def _convert_softmax(call: Call) -> View:
    layer = g.Softmax() if call.operator == "softmax" else g.LogSoftmax()
    return pointwise.apply_to_channels(call.builder, layer, call.view, call["dim"])


@register_converter("dropout", "feature_dropout")
def _convert_dropout(call: Call) -> View:
    layer = (g.Dropout if call.operator == "dropout" else g.SpatialDropout)(call["p"])
    return pointwise.apply_dropout(call.builder, layer, call.view) if call["train"] else call.view


OPERATIONS = {
    "add": "Add",
    "sub": "Sub",
    "rsub": "Sub",
    "mul": "Mul",
    "multiply": "Mul",
    "div": "Div",
    "true_divide": "Div",
}


@register_converter(*OPERATIONS)
def _convert_arithmetic(call: Call) -> View:
    call.require_argument("rounding_mode", None)
    left = call["self"]
    right = call["other"]
    if call.operator == "rsub":
        left, right = right, left
    for view, mask in (left, right), (right, left):
        if isinstance(mask, BernoulliMask) and OPERATIONS[call.operator] == "Mul":
            return apply_mask(call.builder, view, mask, call.batch_size)
    left, right = (Constant(np.array(value)) if isinstance(value, int | float) else value for value in (left, right))
    if not isinstance(left, View | Constant) or not isinstance(right, View | Constant):
        raise FastconvError(RANDOM_NUMBERS_MESSAGE)
    if isinstance(right, View):
        right = pointwise.apply_affine(call.builder, right, call.arguments.get("alpha", 1), 0.0)
    else:
        call.require_argument("alpha", 1)
    return pointwise.apply_arithmetic(call.builder, OPERATIONS[call.operator], [left, right])


@register_converter("glu")
def _convert_gated_linear_unit(call: Call) -> View:
    size = call.output_shape[call["dim"]]
    values, gate = spatial.apply_split(call.builder, call.view, call["dim"], [size, size])
    return pointwise.apply_arithmetic(
        call.builder, "Mul", [values, pointwise.apply_activation(call.builder, g.Sigmoid(), gate)]
    )


@register_converter("neg")
def _convert_negation(call: Call) -> View:
    return pointwise.apply_affine(call.builder, call.view, -1.0, 0.0)


@register_converter("pow", "square")
def _convert_power(call: Call) -> View:
    exponent = 2 if call.operator == "square" else call.get_number("exponent")
    return pointwise.apply_power(call.builder, call.view, exponent)


@register_converter("linear")
def _convert_linear(call: Call) -> View:
    return pointwise.apply_dense(call.builder, call.view, call.get_weight("weight"), call.get_weight("bias"))


@register_converter("matmul", "mm")
def _convert_matrix_product(call: Call) -> View:
    matrix = call.get_weight("other" if call.operator == "matmul" else "mat2")
    return pointwise.apply_dense(call.builder, call.view, matrix._replace(array=matrix.array.T), None)


@register_converter("batch_norm")
def _convert_batch_norm(call: Call) -> View:
    mean = call.get_weight("running_mean")
    if mean is None:
        raise FastconvError("track_running_stats=False is not supported: a prediction would depend on its batch")
    weight = call.get_weight("weight")
    bias = call.get_weight("bias")
    states = [constant.state for constant in (weight, bias) if constant and constant.state]
    is_frozen = weight is not None and not any(state.is_trainable for state in states)
    statistics = "auto"
    if not call["training"] and not is_frozen:
        statistics = "running"
    elif call["training"] and is_frozen and call.is_module_training:
        statistics = "batch"
    counter = mean.state and call.state.get(mean.state.keys[0].removesuffix("running_mean") + "num_batches_tracked")
    layer = g.BatchNorm(eps=call["eps"], momentum=call["momentum"], statistics=statistics)
    buffers = {"running_mean": mean, "running_var": call.get_weight("running_var")}
    buffers["num_batches_tracked"] = Constant(counter.value, counter) if counter else None
    return pointwise.apply_normalization(call.builder, layer, call.view, 1, weight, bias, **buffers)


@register_converter("group_norm", "instance_norm")
def _convert_group_norm(call: Call) -> View:
    if call.arguments.get("running_mean") is not None:
        raise FastconvError("track_running_stats=True is not supported")
    groups = call.arguments.get("num_groups", call.view.shape[0])
    weights = call.get_weight("weight"), call.get_weight("bias")
    return pointwise.apply_group_norm(call.builder, call.view, groups, call["eps"], *weights)


@register_converter("layer_norm")
def _convert_layer_norm(call: Call) -> View:
    weight = call.get_weight("weight")
    bias = call.get_weight("bias")
    axis_count = len(call["normalized_shape"])
    if axis_count == 1:
        return pointwise.apply_normalization(call.builder, g.LayerNorm(eps=call["eps"]), call.view, -1, weight, bias)
    if axis_count != call.view.rank or weight or bias:
        raise FastconvError(f"normalized_shape={call['normalized_shape']} is not supported: it must be one axis")
    return pointwise.apply_group_norm(call.builder, call.view, 1, call["eps"], None, None)
