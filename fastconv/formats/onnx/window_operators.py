"""Converters of ONNX's convolution, pooling and interpolation operators."""

import functools

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.importing import spatial
from fastconv.formats.importing.builder import Constant
from fastconv.formats.importing.views import Array, View, check_size
from fastconv.formats.onnx.input_view import is_single_row_series
from fastconv.formats.onnx.node_context import Converter, NodeContext, register_converter
from fastconv.graph.layer import Setting
from fastconv.graph.window import Margins
from fastconv.planning.geometry import get_same_padding, get_span

WINDOW_ATTRIBUTES = {"kernel_shape", "strides", "dilations", "pads", "output_padding", "output_shape"}
INTERPOLATION_SETTINGS: dict[str, list[dict[str, Setting]]] = {
    "nearest": [{"mode": "nearest"}, {"mode": "nearest-exact"}],
    "linear": [{"mode": "linear"}, {"mode": "linear", "align_corners": True}],
}


def _get_kernel_size(context: NodeContext) -> list[int]:
    return list(context.get_array(1).shape[2:] if context.has_input(1) else context.attributes["kernel_shape"])


def _convert_single_rows(converter: Converter) -> Converter:
    """Convert a 2-D operator that does nothing along the single row of (C, 1, T) as the 1-D operator on (C, T)."""

    @functools.wraps(converter)
    def convert(context: NodeContext) -> View | list[View]:
        view = context.get_view()
        attributes = context.attributes
        kernel_size = _get_kernel_size(context)
        extents = [*attributes.get("pads", [])[::2], *attributes.get("output_padding", [])[:1]]
        if not is_single_row_series(view) or len(kernel_size) != 2 or kernel_size[0] != 1 or any(extents):
            return converter(context)
        for name in attributes.keys() & WINDOW_ATTRIBUTES:
            attributes[name] = attributes[name][1::2]
        context.inputs[0] = view.squeeze([2])
        if context.has_input(1):
            context.inputs[1] = context.get_constant(1)._replace(array=context.get_array(1)[:, :, 0])
        output = converter(context)
        assert isinstance(output, View)
        return output.unsqueeze([2])

    return convert


def _pop_window(context: NodeContext) -> tuple[list[int], list[int], list[int], Margins, str]:
    """The kernel size, stride, dilation, explicit margins and `auto_pad`."""
    kernel_size = _get_kernel_size(context)
    context.require_attribute("kernel_shape", kernel_size)
    rank = len(kernel_size)
    stride = context.attributes.pop("strides", [1] * rank)
    dilation = context.attributes.pop("dilations", [1] * rank)
    pads = context.attributes.pop("pads", [0] * 2 * rank)
    if rank not in (1, 2) or (len(stride), len(dilation), len(pads)) != (rank, rank, 2 * rank):
        raise FastconvError(f"kernel_shape={kernel_size} with strides={stride} and pads={pads} is not supported")
    margins = tuple(zip(pads[:rank], pads[rank:], strict=True))
    return kernel_size, stride, dilation, margins, context.attributes.pop("auto_pad", "NOTSET")


def _pop_sliding_window(context: NodeContext) -> tuple[list[int], list[int], dict[str, Setting]]:
    """The kernel size, the dilation, and the settings `stride` and `padding`."""
    kernel_size, stride, dilation, margins, auto_pad = _pop_window(context)
    padding: Setting = {"NOTSET": margins, "VALID": 0, "SAME_UPPER": "same", "SAME_LOWER": None}[auto_pad]
    if padding is None:
        windows = zip(context.get_view().shape[1:], kernel_size, stride, dilation, strict=True)
        padding = [get_same_padding(*window)[::-1] for window in windows]
    if auto_pad != "NOTSET":
        context.attributes.pop("ceil_mode", None)  # applies only to explicit padding
    return kernel_size, dilation, {"stride": stride, "padding": padding}


def _get_weights(context: NodeContext) -> tuple[Constant, Constant | None, int]:
    bias = context.get_constant(2) if context.has_input(2) else None
    return context.get_constant(1), bias, context.attributes.pop("group", 1)


@register_converter("Conv")
@_convert_single_rows
def _convert_conv(context: NodeContext) -> View:
    _, dilation, settings = _pop_sliding_window(context)
    weights = _get_weights(context)
    return spatial.apply_convolution(context.builder, context.get_view(), *weights, dilation=dilation, **settings)


@register_converter("ConvTranspose")
@_convert_single_rows
def _convert_transposed_conv(context: NodeContext) -> View:
    view = context.get_view()
    kernel_size, stride, dilation, margins, auto_pad = _pop_window(context)
    extension = np.array(context.attributes.pop("output_padding", [0] * len(stride)))
    before, after = np.transpose(margins)
    sizes = np.array(view.shape[1:])
    output_sizes = context.attributes.pop("output_shape", sizes * stride if auto_pad.startswith("SAME") else None)
    if output_sizes is not None:
        spans = [get_span(*window) for window in zip(kernel_size, dilation, strict=True)]
        total = (sizes - 1) * stride + spans + extension - output_sizes[-len(stride) :]
        before = np.maximum(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
        after = total - before
    padding = np.transpose([before, np.maximum(after - extension, 0)]).tolist()
    settings = {"stride": stride, "dilation": dilation, "output_padding": np.maximum(extension - after, 0).tolist()}
    return spatial.apply_convolution(context.builder, view, *_get_weights(context), True, padding=padding, **settings)


@register_converter("MaxPool", "AveragePool")
@_convert_single_rows
def _convert_pool(context: NodeContext) -> View:
    context.require_attribute("dilations", 1)
    context.attributes.pop("storage_order", None)  # applies only to the indices output, which is rejected
    kernel_size, _, settings = _pop_sliding_window(context)
    settings["ceil_mode"] = context.attributes.pop("ceil_mode", 0)
    is_max = context.operator == "MaxPool"
    if not is_max:
        settings["count_include_pad"] = context.attributes.pop("count_include_pad", 0)
    return spatial.apply_pooling(context.builder, context.get_view(), is_max, kernel_size, **settings)


@register_converter("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax")
def _convert_reduction(context: NodeContext) -> View:
    view = context.get_view()
    first_axis = 2 if context.operator.startswith("Global") else 0
    all_axes = list(range(first_axis, view.rank + 1))
    axes = context.pop_attribute_or_input("axes", 1, [])
    if context.attributes.pop("noop_with_empty_axes", 0) and not axes:
        return view
    keeps_axes = context.attributes.pop("keepdims", 1)
    return spatial.apply_reduction(context.builder, view, "Max" in context.operator, axes or all_axes, keeps_axes)


def _get_source_positions(transform: str, size: int, output_size: int, scale: float) -> Array:
    """Where each output lies in the input, by ONNX's `coordinate_transformation_mode`."""
    outputs = np.arange(output_size)
    match transform:
        case "half_pixel" | "pytorch_half_pixel":
            return (outputs + 0.5) / scale - 0.5 if transform == "half_pixel" or output_size > 1 else outputs
        case "align_corners":
            return outputs * (size - 1) / max(1, output_size - 1)
        case "asymmetric":
            return outputs / scale
        case "tf_half_pixel_for_nn":
            return (outputs + 0.5) / scale
    raise FastconvError(f"coordinate_transformation_mode={transform!r} is not supported")


def _round_positions(positions: Array, nearest_mode: str) -> Array:
    positions = positions.round(5)  # a position that is an integer or a half may be just below or above it
    return {
        "round_prefer_floor": np.ceil(positions - 0.5),
        "round_prefer_ceil": np.floor(positions + 0.5),
        "floor": np.floor(positions),
        "ceil": np.ceil(positions),
    }[nearest_mode]


def _pop_resize_geometry(context: NodeContext) -> tuple[Array, Array | None]:
    """The output's shape, and the scales unless that shape was given. Both include the batch axis."""
    shape = np.array((context.batch_size, *context.get_view().shape))
    axes = context.attributes.pop("axes", slice(None))
    has_region_input = context.operator == "Resize" and context.opset >= 11
    given_scales = context.pop_attribute_or_input("scales", 2 if has_region_input else 1, [])
    if not given_scales:
        shape[axes] = context.get_array(3)
        return shape, None
    scales = np.ones(len(shape))
    scales[axes] = given_scales
    return np.floor(shape * scales).astype(int), scales


@register_converter("Resize", "Upsample")
def _convert_resize(context: NodeContext) -> View:
    """Selects the layer that reads the same positions as the operator."""
    view = context.get_view()
    attributes = context.attributes
    for name, expected in ("antialias", 0), ("keep_aspect_ratio_policy", "stretch"):
        context.require_attribute(name, expected)
    for name in "cubic_coeff_a", "exclude_outside", "extrapolation_value":
        attributes.pop(name, None)  # they apply only to modes that are rejected
    is_legacy = context.opset < 11
    mode = attributes.pop("mode", "nearest")
    transform = attributes.pop("coordinate_transformation_mode", "asymmetric" if is_legacy else "half_pixel")
    nearest_mode = attributes.pop("nearest_mode", "floor" if is_legacy else "round_prefer_floor")
    shape, scales = _pop_resize_geometry(context)
    check_size(shape[1:].tolist())
    channel_axis = view.find_channel_axis()
    other_axes = [0, channel_axis + 1]
    if view.rank < 2 or shape[other_axes].tolist() != [context.batch_size, view.shape[channel_axis]]:
        raise FastconvError(f"the output shape {shape.tolist()} is not supported: only spatial axes can be resized")
    sizes = np.delete(view.shape, channel_axis).tolist()
    output_sizes = np.delete(shape, other_axes).tolist()
    factors = None if scales is None else np.delete(scales, other_axes).tolist()
    expected_positions = []
    for size, output_size, scale in zip(sizes, output_sizes, factors or np.divide(output_sizes, sizes), strict=True):
        positions = _get_source_positions(transform, size, output_size, scale)
        positions = _round_positions(positions, nearest_mode) if mode == "nearest" else positions
        expected_positions.append(positions.clip(0, size - 1))
    for settings in INTERPOLATION_SETTINGS.get(mode, ()):
        layer = spatial.make_upsampling(sizes, output_sizes, factors, context.has_computed_sizes, **settings)
        axis_maps = layer.get_axis_maps((1, *sizes))
        if all(
            np.allclose((axis_map.indices * axis_map.weights).sum(1), positions, 0, 1e-4)
            for axis_map, positions in zip(axis_maps, expected_positions, strict=True)
        ):
            return spatial.apply_upsampling(context.builder, view, layer, channel_axis)
    rounding = f" and nearest_mode={nearest_mode!r}" if mode == "nearest" else ""
    raise FastconvError(
        f"mode={mode!r} with coordinate_transformation_mode={transform!r}{rounding} is not supported "
        f"from {sizes} to {output_sizes}"
    )
