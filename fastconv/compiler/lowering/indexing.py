"""Operations that reshape a sample, or select or rearrange its channels."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.lowering.resampling import Resample
from fastconv.compiler.primitives import emit_fill, emit_strided_copy, estimate_streaming_cycles
from fastconv.compiler.program import Offsets, Ref
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.compiler.tensor import Layout, TensorDescriptor, get_image_dims
from fastconv.graph import ChannelShuffle, Flatten, Node, Permute, Reshape, Slice
from fastconv.graph.axis_map import make_selection
from fastconv.microkernels import resampling
from fastconv.microkernels.reorder import StridedRows
from fastconv.microkernels.samples import ImageDims
from fastconv.runtime.cpu import LANES


class ReshapeImage(Operation):
    """It keeps the channels, or its input or its output is flat.

    The output is a view if it keeps the channels, and in NCHW. HWCN stays HWCN, by a transpose of whole vectors.
    """

    def __init__(self, node: Node, src: Value, strategy: Strategy, dims: ImageDims) -> None:
        super().__init__(node, [src], strategy, dims)
        self.keeps_channels = dims.channels == src.dims.channels

    @property
    def is_identity(self) -> bool:
        return self.dst.dims == self.src.dims

    @property
    def is_view(self) -> bool:
        return self.keeps_channels or self.src.layout is Layout.NCHW

    def select_src_layout(self, src: Value) -> Layout:
        return src.layout if self.keeps_channels or src.layout is Layout.HWCN else Layout.NCHW

    def _emit_transpose(self, context: LoweringContext, src: Ref, old: TensorDescriptor, new: TensorDescriptor) -> Ref:
        if self.is_view:
            return src
        image = old if new.pixel_count == 1 else new
        image_strides = image.padded_channels, LANES
        flat_strides = LANES, image.pixel_count * LANES
        dst = context.allocate_temporary(image.size)
        src_rows = StridedRows(src, *(image_strides if image is old else flat_strides))
        dst_rows = StridedRows(dst, *(flat_strides if image is old else image_strides))
        emit_strided_copy(context, src_rows, dst_rows, image.pixel_count, LANES, group_count=image.channels)
        return dst

    def emit_forward(self, context: LoweringContext) -> Ref:
        return self._emit_transpose(context, self.src.ref, self.src.descriptor, self.dst.descriptor)

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        yield self.src, self._emit_transpose(context, dst_grad, self.dst.descriptor, self.src.descriptor)


def flatten_value(node: Node, src: Value, strategy: Strategy) -> Value:
    return ReshapeImage(node, src, strategy, ImageDims(math.prod(src.dims), 1, 1)).dst


@register_lowering(Flatten, Reshape)
def translate_reshape(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    (src,) = inputs
    dims = get_image_dims(node.shape)
    return ReshapeImage(
        node, src if dims.channels == src.dims.channels else flatten_value(node, src, strategy), strategy, dims
    )


class GatherChannels(Operation):
    """Channel c of the output is channel indices[c] of the input. No index repeats."""

    def __init__(self, node: Node, src: Value, strategy: Strategy, indices: Offsets) -> None:
        super().__init__(node, [src], strategy, src.dims._replace(channels=len(indices)))
        self.indices = indices
        self.is_range = bool((np.diff(indices) == 1).all())

    @property
    def is_identity(self) -> bool:
        return self.is_range and self.dst.dims == self.src.dims

    def select_src_layout(self, src: Value) -> Layout:
        return self.strategy.layout if src.layout is Layout.NCHW else src.layout

    @property
    def _interleaves_halves(self) -> bool:
        channels = self.src.dims.channels
        if self.src.layout is not Layout.NHWC or channels % 2:
            return False
        return np.array_equal(self.indices, _get_shuffle_indices(channels, 2))

    def _emit_gather(self, context: LoweringContext, src: Ref, is_inverse: bool) -> Ref:
        old, new = (
            (self.dst.descriptor, self.src.descriptor) if is_inverse else (self.src.descriptor, self.dst.descriptor)
        )
        dst = context.allocate_temporary(new.size)
        if self.is_range:
            start = self.indices[0] * old.channel_stride
            width = len(self.indices) * old.channel_stride
            if is_inverse and start:
                emit_fill(context, dst, new.size)
            src_rows = StridedRows(src if is_inverse else src.advance(start), old.padded_channels)
            dst_rows = StridedRows(dst.advance(start) if is_inverse else dst, new.padded_channels)
            padded_width = width if is_inverse and start else new.padded_channels
            emit_strided_copy(context, src_rows, dst_rows, new.row_count, width, padded_width=padded_width)
        elif self._interleaves_halves:
            arguments = src, dst, new.channels // 2, new.padded_channels, is_inverse
            cycles = estimate_streaming_cycles(new.size, 3)
            context.emit(resampling.interleave_halves, *arguments, item_count=new.row_count, cycles=cycles)
        else:
            offsets = self.indices * old.channel_stride
            if is_inverse:
                offsets = np.full(new.channels, -1)
                offsets[self.indices] = np.arange(old.channels) * old.channel_stride
            indices = resampling.ChannelIndices(offsets, new.channels, old.padded_channels, new.padded_channels)
            kernel = resampling.make_channel_gather(new.layout is Layout.HWCN)
            context.emit(kernel, src, dst, indices, item_count=new.row_count, cycles=2 * new.row_count * new.channels)
        return dst

    def emit_forward(self, context: LoweringContext) -> Ref:
        return self._emit_gather(context, self.src.ref, is_inverse=False)

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        yield self.src, self._emit_gather(context, dst_grad, is_inverse=True)


def _get_shuffle_indices(channels: int, groups: int) -> Offsets:
    return np.arange(channels).reshape(groups, -1).T.ravel()


@register_lowering(ChannelShuffle)
def translate_channel_shuffle(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    indices = _get_shuffle_indices(node.shape[0], get_layer(node, ChannelShuffle).groups)
    return GatherChannels(node, inputs[0], strategy, indices)


@register_lowering(Slice)
def translate_slice(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    shape = node.inputs[0].shape
    axis, indices = get_layer(node, Slice).get_indices(shape)
    if axis == 0:
        return GatherChannels(node, inputs[0], strategy, np.array(indices))
    axis_maps = [make_selection(size, indices if index == axis else None) for index, size in enumerate(shape[1:], 1)]
    return Resample(node, inputs[0], strategy, axis_maps)


@register_lowering(Permute)
def translate_permute(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    shape = node.inputs[0].shape
    indices = np.arange(math.prod(shape)).reshape(shape).transpose(get_layer(node, Permute).axes).ravel()
    permuted = GatherChannels(node, flatten_value(node, inputs[0], strategy), strategy, indices)
    return translate_reshape(node, [permuted.dst], strategy)
