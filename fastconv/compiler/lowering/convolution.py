"""The choice of an algorithm for each dense and convolution layer."""

from collections.abc import Sequence

from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.lowering.conv_base import ConvDescriptor, get_plane_axes, remove_padding
from fastconv.compiler.lowering.conv_depthwise import DepthwiseConvolution
from fastconv.compiler.lowering.conv_direct import DirectConvolution
from fastconv.compiler.lowering.conv_local import LocalConvolution
from fastconv.compiler.lowering.conv_transposed import make_transposed_convolution
from fastconv.compiler.lowering.conv_winograd import WinogradConvolution, select_decomposition
from fastconv.compiler.lowering.resampling import Resample
from fastconv.compiler.lowering.structural import PadImage
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.compiler.tensor import Layout
from fastconv.graph import Dense, LocallyConnected2D, Node
from fastconv.graph.padding import make_padding_maps
from fastconv.graph.weighted import Conv
from fastconv.graph.window import get_margins
from fastconv.planning.geometry import make_axis


@register_lowering(Dense)
def translate_dense(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    (src,) = inputs
    axes = make_axis(src.dims.height), make_axis(src.dims.width)
    if get_layer(node, Dense).transposed:
        return make_transposed_convolution(node, src, strategy, axes, 1)
    return DirectConvolution(node, src, strategy, ConvDescriptor(axes, 1, src.dims.channels, node.shape[0]))


@register_lowering(Conv)
def translate_convolution(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    (src,) = inputs
    layer = get_layer(node, Conv)
    axes = get_plane_axes(layer.get_axes(node.inputs[0].shape))
    if layer.padding_mode != "zeros":
        src = Resample(node, src, strategy, make_padding_maps(layer.padding_mode, src.dims[1:], get_margins(axes))).dst
        axes = remove_padding(axes)
    conv = ConvDescriptor(axes, layer.groups, src.dims.channels // layer.groups, layer.filters // layer.groups)
    if conv.is_depthwise:
        return DepthwiseConvolution(node, src, strategy, conv)
    if decomposition := select_decomposition(conv, strategy):
        return WinogradConvolution(node, src, strategy, decomposition)
    return DirectConvolution(node, src, strategy, conv)


@register_lowering(LocallyConnected2D)
def translate_locally_connected(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    (src,) = inputs
    layer = get_layer(node, LocallyConnected2D)
    axes = get_plane_axes(layer.get_axes(node.inputs[0].shape))
    padded = PadImage(node, src, strategy, get_margins(axes), 0.0, Layout.NHWC).dst
    conv = ConvDescriptor(remove_padding(axes), 1, src.dims.channels, layer.filters)
    return LocalConvolution(node, padded, strategy, conv)
