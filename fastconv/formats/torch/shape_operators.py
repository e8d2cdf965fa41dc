"""Converters of the ATen operators that select elements, or change a tensor's shape or element order."""

import math
from collections.abc import Sequence

import numpy as np

from fastconv import graph as g
from fastconv.errors import FastconvError
from fastconv.formats.importing import pointwise, spatial
from fastconv.formats.importing.builder import Constant
from fastconv.formats.importing.views import View, get_sample_axis
from fastconv.formats.torch.call import Argument, Call, register_converter
from fastconv.formats.torch.dependency import torch


@register_converter("alias", "clone", "contiguous", "to", "_to_copy", "type_as")
def _convert_copy(call: Call) -> View:
    call.require_argument("dtype", None, torch.float32, torch.float64)
    return call.view


@register_converter(
    "view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"
)
def _convert_reshape(call: Call) -> View:
    return call.view.reshape(call.output_shape, call.batch_size)


@register_converter("permute", "transpose", "swapaxes", "movedim", "moveaxis", "mT")
def _convert_transpose(call: Call) -> View:
    sizes = range(2, call.view.rank + 3)  # all different, so the result's shape is the permutation
    _, *arguments = call.arguments.values()
    shape = getattr(torch.ops.aten, call.operator)(torch.empty(*sizes, device="meta"), *arguments).shape
    return call.view.transpose([sizes.index(size) for size in shape])


@register_converter("expand", "expand_as", "broadcast_to")
def _convert_expand(call: Call) -> View:
    return call.view.expand(call.output_shape, call.batch_size)


@register_converter("repeat")
def _convert_repeat(call: Call) -> View:
    return call.view.tile(call["repeats"])


@register_converter("repeat_interleave")
def _convert_repeat_interleave(call: Call) -> View:
    view = call.view
    return view.reindex(view.index.repeat(call.get_number("repeats"), get_sample_axis(call["dim"] or 0, view.rank)))


@register_converter("channel_shuffle")
def _convert_channel_shuffle(call: Call) -> View:
    return pointwise.apply_to_channels(call.builder, g.ChannelShuffle(call["groups"]), call.view, 1)


def _require_views(operands: Sequence[Argument]) -> list[View]:
    for index, operand in enumerate(operands):
        if not isinstance(operand, View):
            raise FastconvError(f"operand {index} must depend on the input")
    return list(operands)


@register_converter("cat", "concat", "concatenate", "stack")
def _convert_concatenation(call: Call) -> View:
    views: Sequence[Argument] = call["tensors"]
    *leading, last = views
    if (
        leading
        and isinstance(last, Constant)
        and call.operator != "stack"
        and not last.state
        and np.ptp(last.array) == 0
    ):
        view = spatial.apply_concatenation(call.builder, _require_views(leading), call["dim"])
        margins = [(0, 0)] * (view.rank + 1)
        margins[call["dim"]] = (0, last.array.shape[call["dim"]])
        return spatial.apply_padding(call.builder, view, tuple(margins), "constant", float(last.array.flat[0]))
    views = _require_views(views)
    if call.operator == "stack":
        views = [view.unsqueeze([call["dim"]]) for view in views]
    return spatial.apply_concatenation(call.builder, views, call["dim"])


@register_converter("slice")
def _convert_slice(call: Call) -> View:
    axis = call["dim"] % (call.view.rank + 1)
    stop = call["end"]
    size = (call.batch_size, *call.view.shape)[axis]
    if stop is not None and 0 < stop <= size and (axis == 0 or (axis > 1 and call.has_computed_sizes())):
        stop = spatial.make_relative_stop(stop, size)
    return spatial.apply_slice(call.builder, call.view, axis, call["start"], stop, call["step"])


@register_converter("narrow")
def _convert_narrow(call: Call) -> View:
    start = call["start"]
    return spatial.apply_slice(call.builder, call.view, call["dim"], start, start + call["length"] or None)


@register_converter("select")
def _convert_select(call: Call) -> View:
    return spatial.apply_selection(call.builder, call.view, call["dim"], call["index"])


@register_converter("unbind")
def _convert_unbind(call: Call) -> list[View]:
    size = call.view.shape[get_sample_axis(call["dim"], call.view.rank)]
    return [
        part.squeeze([call["dim"]]) for part in spatial.apply_split(call.builder, call.view, call["dim"], [1] * size)
    ]


@register_converter("chunk", "split", "split_with_sizes")
def _convert_split(call: Call) -> list[View]:
    view = call.view
    size = view.shape[get_sample_axis(call["dim"], view.rank)]
    sizes = call.arguments.get("split_sizes") or call.arguments.get("split_size") or math.ceil(size / call["chunks"])
    sizes = sizes if isinstance(sizes, list) else spatial.get_chunk_sizes(size, sizes)
    return spatial.apply_split(call.builder, view, call["dim"], sizes)
