"""Transposed convolution: a convolution from the output to the input, with its forward and backward_data swapped."""

from collections.abc import Iterator, Sequence

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.lowering.arithmetic import ChannelAffine
from fastconv.compiler.lowering.conv_base import ConvDescriptor, PlaneAxes, get_plane_axes
from fastconv.compiler.lowering.conv_depthwise import DepthwiseConvolution
from fastconv.compiler.lowering.conv_direct import DirectConvolution
from fastconv.compiler.primitives import emit_padding, emit_strided_copy
from fastconv.compiler.program import Ref
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.compiler.tensor import Layout
from fastconv.graph import Node
from fastconv.graph.transposed import ConvTranspose
from fastconv.graph.weighted import Weighted
from fastconv.microkernels.reorder import StridedRows


class _AdjointConvolution(DirectConvolution):
    def prefers_dot_product(self, context: LoweringContext) -> bool:
        return False  # its order of summation would make a prediction depend on the batch size


class TransposedConvolution(Operation):
    """Without the bias. The weights, stored as (out_channels, taps, in_channels), are also those of `adjoint`."""

    def __init__(self, node: Node, src: Value, strategy: Strategy, axes: PlaneAxes, groups: int) -> None:
        super().__init__(node, [src], strategy)
        conv = ConvDescriptor(axes, groups, node.shape[0] // groups, src.dims.channels // groups)
        self.adjoint = (DepthwiseConvolution if conv.is_depthwise else _AdjointConvolution)(
            node, self.dst, strategy, conv
        )
        self.adjoint.bias = None

    def emit_forward(self, context: LoweringContext) -> Ref:
        self.adjoint.dst = self.src
        self.adjoint.prepare_weights(context)
        dst = context.allocate_temporary(self.dst.descriptor.size)
        self.adjoint.emit_backward_data(context, self.src.ref, dst)
        return dst

    def _emit_zero_padded_src(self, context: LoweringContext) -> Ref:
        """The input takes the role of a gradient, whose lanes past the last channel must be zero."""
        descriptor = self.src.descriptor
        width = descriptor.padded_channels
        if descriptor.layout is Layout.HWCN or width == descriptor.channels:
            return self.src.ref
        copy = context.allocate_temporary(descriptor.size)
        rows = StridedRows(self.src.ref, width), StridedRows(copy, width)
        emit_strided_copy(context, *rows, descriptor.row_count, descriptor.channels, padded_width=width)
        return copy

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        adjoint = self.adjoint
        margins = tuple((axis.pad_before, max(0, axis.pad_after)) for axis in adjoint.conv.axes)
        adjoint.padded_src, adjoint.padded_descriptor = emit_padding(context, dst_grad, self.dst.descriptor, margins)
        if adjoint.weight in context.trainable:
            context.set_stage("weight gradient")
            adjoint.emit_backward_weights(context, self._emit_zero_padded_src(context))
        if self.src.requires_grad:
            context.set_stage("input gradient")
            src_grad = context.allocate_temporary(self.src.descriptor.size)
            adjoint.emit_convolution(context, src_grad)
            yield self.src, src_grad


def make_transposed_convolution(node: Node, src: Value, strategy: Strategy, axes: PlaneAxes, groups: int) -> Operation:
    """With the layer's bias."""
    convolution = TransposedConvolution(node, src, strategy, axes, groups)
    bias = get_layer(node, Weighted).parameters.get("bias")
    return ChannelAffine(node, convolution.dst, strategy, 1.0, bias) if bias else convolution


@register_lowering(ConvTranspose)
def translate_transposed_convolution(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    layer = get_layer(node, ConvTranspose)
    axes = get_plane_axes(layer.get_axes(node.inputs[0].shape))
    return make_transposed_convolution(node, inputs[0], strategy, axes, layer.groups)
