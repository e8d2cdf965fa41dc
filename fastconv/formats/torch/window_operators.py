"""Converters of ATen's convolution, pooling, interpolation and padding operators."""

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.importing import pointwise, spatial
from fastconv.formats.importing.views import View
from fastconv.formats.torch.call import Argument, Call, register_converter


@register_converter("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
def _convert_convolution(call: Call) -> View:
    is_transposed = "transpose" in call.operator
    names = "stride", "dilation", *["output_padding"] * is_transposed
    settings: dict[str, Argument] = {name: call.get_sizes(name) for name in names}
    padding = call["padding"] if isinstance(call["padding"], str) else call.get_sizes("padding")
    operands = call.view, call.get_weight("weight"), call.get_weight("bias")
    return spatial.apply_convolution(
        call.builder, *operands, call["groups"], is_transposed, padding=padding, **settings
    )


@register_converter("max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d")
def _convert_pooling(call: Call) -> View:
    call.require_argument("dilation", 1, [1], [1, 1])
    call.require_argument("divisor_override", None)
    settings: dict[str, Argument] = {
        name: call[name] for name in ("ceil_mode", "count_include_pad") if name in call.arguments
    }
    settings |= {"stride": call.get_sizes("stride") or None, "padding": call.get_sizes("padding")}
    is_max = call.operator.startswith("max")
    kernel_size = call.get_sizes("kernel_size")
    if tuple(kernel_size) == call.view.shape[1:] and not any(settings["padding"]) and call.has_computed_sizes():
        return spatial.apply_adaptive_pooling(call.builder, call.view, is_max, [1] * len(kernel_size))
    return spatial.apply_pooling(call.builder, call.view, is_max, kernel_size, **settings)


@register_converter("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d")
def _convert_adaptive_pooling(call: Call) -> View | list[View]:
    is_max = "max" in call.operator
    rank = int(call.operator[-2])
    sizes = zip(call.output_shape[-rank:], call.view.shape[-rank:], strict=True)
    output_size = [None if new == old > 1 and call.has_computed_sizes() else new for new, old in sizes]
    is_fixed = None not in output_size and set(output_size) != {1} and call.has_computed_sizes()
    view = call.builder.fix_size(call.view) if is_fixed else call.view
    output = spatial.apply_adaptive_pooling(call.builder, view, is_max, output_size)
    return [output] if is_max else output  # without the indices


@register_converter("mean", "sum", "amax", "max")
def _convert_reduction(call: Call) -> View | list[View]:
    axes = call.arguments.get("dim")
    if axes is None or axes == []:
        raise FastconvError("it is supported only along given axes of a sample")
    axes = axes if isinstance(axes, list) else [axes]
    view = call.builder.fix_size(call.view) if call.operator == "sum" else call.view  # a sum is a scaled mean
    output = spatial.apply_reduction(call.builder, view, "max" in call.operator, axes, call["keepdim"])
    if call.operator == "sum":
        count = call.view.index.size // output.index.size
        output = pointwise.apply_affine(call.builder, output, count, 0.0)
    return [output] if call.operator == "max" else output  # without the indices


INTERPOLATION_MODES = {
    **dict.fromkeys(("upsample_nearest1d", "upsample_nearest2d"), "nearest"),
    **dict.fromkeys(("_upsample_nearest_exact1d", "_upsample_nearest_exact2d"), "nearest-exact"),
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d"), "linear"),
}


@register_converter(*INTERPOLATION_MODES)
def _convert_interpolation(call: Call) -> View:
    settings = {"mode": INTERPOLATION_MODES[call.operator], "align_corners": call.arguments.get("align_corners", False)}
    factors = call["scale_factors"]
    is_computed = factors is None and call.has_computed_sizes()
    layer = spatial.make_upsampling(call.view.shape[1:], call.output_shape[2:], factors, is_computed, **settings)
    view = call.builder.fix_size(call.view) if is_computed and layer.output_size else call.view
    return spatial.apply_upsampling(call.builder, view, layer)


@register_converter("pad", "constant_pad_nd")
def _convert_pad(call: Call) -> View:
    pairs = [(before, after) for before, after in np.reshape(call["pad"], (-1, 2)).tolist()]
    margins = (*[(0, 0)] * (call.view.rank + 1 - len(pairs)), *reversed(pairs))
    mode = call.arguments.get("mode", "constant")
    return spatial.apply_padding(call.builder, call.view, margins, mode, call["value"] or 0.0)
