"""Converts convolution, pooling, resampling, padding, slicing and concatenation."""

import math
from collections.abc import Sequence

import numpy as np

from fastconv import graph as g
from fastconv.errors import FastconvError
from fastconv.formats.importing.builder import UPSAMPLING_LAYERS, Constant, GraphBuilder
from fastconv.formats.importing.views import View, get_sample_axis
from fastconv.graph.layer import Setting
from fastconv.graph.window import Margins

# By the number of spatial axes.
CONVOLUTIONS = {1: g.Conv1D, 2: g.Conv2D}
TRANSPOSED_CONVOLUTIONS = {1: g.ConvTranspose1D, 2: g.ConvTranspose2D}
MAX_POOLS = {1: g.MaxPool1D, 2: g.MaxPool2D}
AVERAGE_POOLS = {1: g.AvgPool1D, 2: g.AvgPool2D}
ADAPTIVE_POOLS = {1: g.AdaptiveAvgPool1D, 2: g.AdaptiveAvgPool2D}
GLOBAL_MAX_POOLS = {1: g.GlobalMaxPool1D, 2: g.GlobalMaxPool2D}
GLOBAL_AVERAGE_POOLS = {1: g.GlobalAvgPool1D, 2: g.GlobalAvgPool2D}


def _check_spatial_rank(view: View, rank: int) -> None:
    """`rank` is the number of axes that the operation slides over."""
    if rank not in (1, 2) or rank != view.rank - 1:
        raise FastconvError(
            f"a window of {rank} axes on samples of shape {view.shape} is not supported: expected (C, T) or (C, H, W)"
        )


def apply_convolution(
    builder: GraphBuilder,
    view: View,
    weight: Constant,
    bias: Constant | None,
    groups: int,
    is_transposed: bool = False,
    **settings: Setting,
) -> View:
    shape = weight.array.shape
    rank = len(shape) - 2
    _check_spatial_rank(view, rank)
    layer_type = (TRANSPOSED_CONVOLUTIONS if is_transposed else CONVOLUTIONS)[rank]
    filters = shape[1] * groups if is_transposed else shape[0]
    layer = layer_type(filters, shape[2:], groups=groups, bias=bias is not None, **settings)
    return View.from_node(builder.connect_weighted(layer, builder.materialize_view(view), weight=weight, bias=bias))


def apply_pooling(
    builder: GraphBuilder, view: View, is_max: bool, kernel_size: Sequence[int], **settings: Setting
) -> View:
    rank = len(kernel_size)
    _check_spatial_rank(view, rank)
    layer = (MAX_POOLS if is_max else AVERAGE_POOLS)[rank](tuple(kernel_size), **settings)
    return View.from_node(builder.connect(layer, builder.materialize_view(view)))


def apply_adaptive_pooling(builder: GraphBuilder, view: View, is_max: bool, output_size: Sequence[int | None]) -> View:
    """None in `output_size` keeps that axis."""
    rank = len(output_size)
    _check_spatial_rank(view, rank)
    if set(output_size) == {1}:
        return apply_reduction(builder, view, is_max, range(2, 2 + rank), keeps_axes=True)
    if not is_max:
        return View.from_node(builder.connect(ADAPTIVE_POOLS[rank](tuple(output_size)), builder.materialize_view(view)))
    window, remainders = np.divmod(
        view.shape[1:], [new or old for new, old in zip(output_size, view.shape[1:], strict=True)]
    )
    if remainders.any():
        raise FastconvError(f"output_size={list(output_size)} must divide the input's {view.shape[1:]} for a maximum")
    return apply_pooling(builder, builder.fix_size(view), True, window.tolist())


def apply_reduction(builder: GraphBuilder, view: View, is_max: bool, axes: Sequence[int], keeps_axes: bool) -> View:
    """The mean or the maximum over `axes` of the batch."""
    reduced = sorted({get_sample_axis(axis, view.rank) for axis in axes})
    kept = [axis for axis in range(view.rank) if axis not in reduced]
    kept_shape = [view.shape[axis] for axis in kept]
    channel_axis = view.find_channel_axis()
    if not is_max and view.rank == 3 and len(reduced) == 1 and channel_axis in kept:
        sizes = [1 if axis in reduced else None for axis in range(view.rank) if axis != channel_axis]
        node = builder.connect(g.AdaptiveAvgPool2D(tuple(sizes)), builder.materialize_view(view, channel_axis))
        index = View.from_node(node, channel_axis).index
    elif view.rank == 3 and reduced == [channel_axis]:  # across each pixel's channels, as the width of (H, W, C)
        channels_last = builder.materialize_view(view.reindex(np.moveaxis(view.index, channel_axis, -1)))
        node = builder.connect((g.MaxPool2D if is_max else g.AvgPool2D)((1, view.shape[channel_axis])), channels_last)
        index = View.from_node(node).index
    else:
        rows = view.reindex(view.index.transpose(kept + reduced).reshape(math.prod(kept_shape), -1))
        node = builder.select_channels(rows, 0).node
        if spatial_rank := len(node.shape) - 1:
            node = builder.connect((GLOBAL_MAX_POOLS if is_max else GLOBAL_AVERAGE_POOLS)[spatial_rank](), node)
        index = View.from_node(node).index
    index = index.reshape(kept_shape)
    return View(node, np.expand_dims(index, tuple(reduced)) if keeps_axes else index)


def apply_upsampling(builder: GraphBuilder, view: View, layer: g.Upsample, channel_axis: int = 0) -> View:
    return View.from_node(builder.connect(layer, builder.materialize_view(view, channel_axis)), channel_axis)


def make_upsampling(
    sizes: Sequence[int],
    output_sizes: Sequence[int],
    factors: Sequence[float] | None,
    is_computed: bool,
    **settings: Setting,
) -> g.Upsample:
    """`factors` is None if the output's size was given.

    If that size `is_computed` from another tensor's, an integer ratio becomes a factor, so the model can be resized.
    """
    if len(sizes) not in UPSAMPLING_LAYERS:
        raise FastconvError(f"interpolation along {len(sizes)} axes is not supported")
    layer_type = UPSAMPLING_LAYERS[len(sizes)]
    ratios = np.divide(output_sizes, sizes)
    if factors is None and (not is_computed or (ratios % 1).any()):
        return layer_type(output_size=tuple(output_sizes), **settings)
    return layer_type(tuple(ratios.tolist() if factors is None else factors), **settings)


def apply_padding(builder: GraphBuilder, view: View, margins: Margins, mode: str, value: float) -> View:
    """`margins` has (before, after) for each axis of the batch. A negative margin crops."""
    if any(margins[0]):
        raise FastconvError(f"padding {margins[0]} of the batch axis is not supported")
    if np.min(margins) < 0 and mode != "constant":
        raise FastconvError(f"negative padding {margins[1:]} with mode={mode!r} is not supported")
    for axis, (before, after) in enumerate(margins[1:], 1):
        view = apply_slice(builder, view, axis, -min(before, 0), after if after < 0 else None)
    remaining = np.maximum(margins[1:], 0)
    while remaining.any():
        if view.rank == 1:
            padded = apply_padding(builder, view.unsqueeze([1]), ((0, 0), (0, 0), *remaining.tolist()), mode, value)
            return padded.squeeze([1])
        # Pad leaves its first axis alone, so the channels are padded with another axis in front.
        channel_axis = view.find_channel_axis()
        first_axis = channel_axis if np.delete(remaining, channel_axis, 0).any() else (channel_axis + 1) % view.rank
        layer = g.Pad(
            tuple(np.delete(remaining, first_axis, 0).tolist()), value if mode == "constant" else 0, mode=mode
        )
        view = View.from_node(builder.connect(layer, builder.materialize_view(view, first_axis)), first_axis)
        remaining[np.arange(view.rank) != first_axis] = 0
    return view


def apply_slice(
    builder: GraphBuilder, view: View, axis: int, start: int | None, stop: int | None, step: int = 1
) -> View:
    """Python's start:stop:step along `axis` of the batch."""
    limit = -g.indexing.MIN_INDEX
    start, stop = (None if bound is None or abs(bound) >= limit else bound for bound in (start, stop))
    if not start and stop is None and step == 1:
        return view
    axis = get_sample_axis(axis, view.rank)
    channel_axis = view.find_channel_axis()
    layer = g.Slice(start, stop, step, axis=0 if axis == channel_axis else axis + (axis < channel_axis))
    return View.from_node(builder.connect(layer, builder.materialize_view(view, channel_axis)), channel_axis)


def make_relative_stop(stop: int, size: int) -> int | None:
    """For a stop that is computed from the size: one that keeps its distance to the end when the model is resized."""
    return stop if stop <= 0 else stop - size if stop < size else None


def apply_selection(builder: GraphBuilder, view: View, axis: int, position: int) -> View:
    """One position along `axis` of the batch, without that axis."""
    return apply_slice(builder, view, axis, position, position + 1 or None).squeeze([axis])


def apply_split(builder: GraphBuilder, view: View, axis: int, sizes: Sequence[int]) -> list[View]:
    stops = np.cumsum(sizes).tolist()
    if stops[-1] != view.shape[get_sample_axis(axis, view.rank)]:
        raise FastconvError(f"the sizes {list(sizes)} do not add up to axis {axis} of samples of {view.shape}")
    channel_axis = view.find_channel_axis()
    view = View.from_node(builder.materialize_view(view, channel_axis), channel_axis)  # once for all parts
    if get_sample_axis(axis, view.rank) != channel_axis:
        view = builder.fix_size(view)
    return [apply_slice(builder, view, axis, stop - size, stop) for stop, size in zip(stops, sizes, strict=True)]


def get_chunk_sizes(size: int, chunk_size: int) -> list[int]:
    return [min(chunk_size, size - start) for start in range(0, size, chunk_size)]


def apply_concatenation(builder: GraphBuilder, views: Sequence[View], axis: int) -> View:
    if len(views) == 1:
        return views[0]
    axis = get_sample_axis(axis, views[0].rank)
    nodes = [builder.materialize_view(view, axis) for view in views]
    return View.from_node(builder.connect(g.Concat(), *nodes), axis)
