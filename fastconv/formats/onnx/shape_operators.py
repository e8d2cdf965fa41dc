"""Converters of the ONNX operators that select elements, or change a tensor's shape or element order."""

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.importing import spatial
from fastconv.formats.importing.views import View, get_sample_axis
from fastconv.formats.onnx.dependency import onnx
from fastconv.formats.onnx.node_context import BatchForm, NodeContext, register_converter
from fastconv.graph.padding import COPYING_MODES
from fastconv.runtime.integers import ceil_div

PADDING_MODES = {"constant": "constant"} | {onnx_name: mode for mode, onnx_name in COPYING_MODES.items()}


@register_converter("Identity")
def _convert_identity(context: NodeContext) -> View:
    return context.get_view()


@register_converter("Cast")
def _convert_cast(context: NodeContext) -> View:
    context.require_attribute("to", onnx.TensorProto.FLOAT)
    context.attributes.pop("saturate", None)  # applies only to 8-bit floats
    return context.get_view()


@register_converter("Flatten")
def _convert_flatten(context: NodeContext) -> View:
    view = context.get_view()
    axis = context.attributes.pop("axis", 1)
    if get_sample_axis(axis, view.rank) != 0:
        raise FastconvError(f"axis={axis} is not supported: it would split samples")
    return view.reindex(view.index.ravel())


@register_converter("Reshape")
def _convert_reshape(context: NodeContext) -> View:
    view = context.get_view()
    sizes = context.pop_attribute_or_input("shape", 1)
    if not context.attributes.pop("allowzero", 0):
        source_shape = (*[1] * (context.input_form is BatchForm.SECOND_AXIS), context.batch_size, *view.shape)
        sizes = [size or source_shape[axis] for axis, size in enumerate(sizes)]
    if sizes == [-1] and context.consumers == ["Gather"]:
        context.output_form = BatchForm.FLATTENED
        return view
    return view.reshape(sizes, context.batch_size)


@register_converter("Transpose")
def _convert_transpose(context: NodeContext) -> View:
    view = context.get_view()
    return view.transpose(context.attributes.pop("perm", list(range(view.rank, -1, -1))))


@register_converter("Squeeze")
def _convert_squeeze(context: NodeContext) -> View:
    view = context.get_view()
    unit_axes = [axis for axis, size in enumerate((context.batch_size, *view.shape)) if size == 1]
    return view.squeeze(context.pop_attribute_or_input("axes", 1, unit_axes))


@register_converter("Unsqueeze")
def _convert_unsqueeze(context: NodeContext) -> View:
    axes = context.pop_attribute_or_input("axes", 1)
    if axes == [0] and context.consumers == ["Reshape"]:
        context.output_form = BatchForm.SECOND_AXIS
        return context.get_view()
    return context.get_view().unsqueeze(axes)


@register_converter("Tile")
def _convert_tile(context: NodeContext) -> View:
    return context.get_view().tile(context.get_array(1).tolist())


@register_converter("Expand")
def _convert_expand(context: NodeContext) -> View:
    return context.get_view().expand(context.get_array(1).tolist(), context.batch_size)


@register_converter("Concat")
def _convert_concat(context: NodeContext) -> View:
    views = [context.get_view(index) for index in range(len(context.inputs))]
    return spatial.apply_concatenation(context.builder, views, context.attributes.pop("axis", 1))


@register_converter("Split")
def _convert_split(context: NodeContext) -> list[View]:
    view = context.get_view()
    axis = context.attributes.pop("axis", 0)
    size = view.shape[get_sample_axis(axis, view.rank)]
    chunk_size = ceil_div(size, context.attributes.pop("num_outputs", context.output_count))
    sizes = context.pop_attribute_or_input("split", 1, spatial.get_chunk_sizes(size, chunk_size))
    return spatial.apply_split(context.builder, view, axis, sizes)


@register_converter("Slice")
def _convert_slice(context: NodeContext) -> View:
    view = context.get_view()
    starts = context.pop_attribute_or_input("starts", 1)
    stops = context.pop_attribute_or_input("ends", 2)
    axes = context.pop_attribute_or_input("axes", 3, range(len(starts)))
    steps = context.get_array(4, [1] * len(starts)).tolist()
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        size = (context.batch_size, *view.shape)[axis]
        if step > 0 and (context.has_computed_sizes or axis == 0):
            stop = spatial.make_relative_stop(stop, size)
        view = spatial.apply_slice(context.builder, view, axis, start, stop, step)
    return view


@register_converter("Gather")
def _convert_gather(context: NodeContext) -> View:
    indices = context.get_array(1)
    if context.input_form is BatchForm.FLATTENED:
        context.require_attribute("axis", 0)
        view = context.get_view()
        sample_count = len(indices) if indices.ndim else 0
        is_whole_batch = sample_count == context.batch_size or context.has_computed_sizes
        if not is_whole_batch or not np.array_equal(indices.ravel(), np.arange(sample_count * view.index.size)):
            raise FastconvError("gathering from a flattened batch is supported only if it keeps the elements' order")
        return view.reindex(view.index.reshape(indices.shape[1:]))
    if indices.ndim:
        raise FastconvError(f"indices of shape {indices.shape} are not supported: expected one index")
    return spatial.apply_selection(context.builder, context.get_view(), context.attributes.pop("axis", 0), int(indices))


@register_converter("Pad")
def _convert_pad(context: NodeContext) -> View:
    view = context.get_view()
    margins = np.zeros((view.rank + 1, 2), int)  # the batch axis included
    margins[context.get_array(3, range(view.rank + 1))] = np.reshape(
        context.pop_attribute_or_input("pads", 1), (2, -1)
    ).T
    mode = PADDING_MODES[context.attributes.pop("mode", "constant")]
    value = np.asarray(context.pop_attribute_or_input("value", 2, 0.0)).item()
    return spatial.apply_padding(context.builder, view, tuple(map(tuple, margins.tolist())), mode, value)
