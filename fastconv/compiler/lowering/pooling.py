"""Pooling, and LeNet's subsampling."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.lowering.conv_base import ConvDescriptor, get_plane_axes
from fastconv.compiler.lowering.conv_depthwise import DepthwiseConvolution
from fastconv.compiler.lowering.elementwise import Activation
from fastconv.compiler.lowering.resampling import Resample
from fastconv.compiler.lowering.structural import PadImage
from fastconv.compiler.primitives import emit_fill, estimate_streaming_cycles
from fastconv.compiler.program import Ref
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.graph import Node, Parameter, Subsample2D
from fastconv.graph.pooling import AveragePooling, Pooling
from fastconv.graph.window import get_margins
from fastconv.microkernels import pooling
from fastconv.microkernels.activations import IDENTITY, ActivationParameters
from fastconv.planning.geometry import make_axis


class Pool(Operation):
    """Each window's maximum, or `scale` times its sum. Its input is a PadImage."""

    _windows: pooling.PoolWindows
    _indices: Ref  # the tap of each maximum

    def __init__(self, node: Node, src: Value, strategy: Strategy, is_mean: bool) -> None:
        layer = get_layer(node, Pooling)
        self.axes = get_plane_axes(layer.get_axes(node.inputs[0].shape))
        self.is_max = layer.is_max
        padding = PadImage(
            node, src, strategy, get_margins(self.axes), -math.inf if self.is_max else 0.0, strategy.layout
        )
        super().__init__(node, [padding.dst], strategy)
        self.tap_count = math.prod(axis.kernel_size for axis in self.axes)
        self.scale = 1 / self.tap_count if is_mean and not self.is_max else 1.0
        self.has_overlap = any(axis.stride < axis.kernel_size and axis.output_size > 1 for axis in self.axes)
        self.covers_src = not self.has_overlap and math.prod(self.dst.dims) * self.tap_count == math.prod(self.src.dims)
        self.fused_activation: Activation | None = None

    @property
    def parameters(self) -> Iterable[Parameter]:
        return ()

    @property
    def accepts_activation_grad(self) -> bool:
        """It applies to the maxima alone, or to each input as its one window writes it."""
        return self.src.requires_grad and (self.is_max or self.covers_src)

    @property
    def backward_reads_dst(self) -> bool:
        return self.is_max and self.fused_activation is not None

    @property
    def _is_unrolled(self) -> bool:
        return self.tap_count == pooling.UNROLLED_TAP_COUNT

    def _estimate_cycles(self) -> float:
        return estimate_streaming_cycles(self.dst.descriptor.size * (self.tap_count + 1))

    def emit_forward(self, context: LoweringContext) -> Ref:
        descriptor = self.src.descriptor
        window_offsets = descriptor.get_pixel_offsets(
            *(np.arange(axis.output_size) * axis.stride for axis in self.axes)
        )
        tap_offsets = descriptor.get_pixel_offsets(*(np.arange(axis.kernel_size) for axis in self.axes))
        self._windows = pooling.PoolWindows(
            descriptor.repeat_over_images(window_offsets), tap_offsets, self.tap_count, descriptor.padded_channels
        )
        kind = pooling.SUM if not self.is_max else pooling.MAX_WITH_INDICES if self.src.requires_grad else pooling.MAX
        size = self.dst.descriptor.size
        dst = context.allocate_temporary(size)
        self._indices = context.allocate_temporary(size) if kind == pooling.MAX_WITH_INDICES else dst
        context.emit(
            pooling.make_pool(kind, self._is_unrolled),
            *(self.src.ref, dst, self._indices, self._windows, self.scale),
            item_count=self.dst.descriptor.row_count,
            cycles=self._estimate_cycles(),
        )
        return dst

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        activation = self.fused_activation
        if activation and self.is_max:
            dst_grad = activation.emit_derivative(context, self.dst, dst_grad)
            activation = None
        # With an activation, the gradient replaces the output that its derivative is computed from.
        src_grad = self.src.ref if activation else context.allocate_temporary(self.src.descriptor.size)
        if not self.covers_src:
            emit_fill(context, src_grad, self.src.descriptor.size)
        context.emit(
            pooling.make_pool_backward(self.is_max, self._is_unrolled, activation.kind if activation else IDENTITY),
            *(dst_grad, src_grad, self._indices if self.is_max else dst_grad, self._windows, self.scale),
            pooling.FusedActivation(src_grad, activation.coefficients if activation else ActivationParameters()),
            self.has_overlap,
            item_count=self.dst.descriptor.row_count,
            cycles=1.5 * self._estimate_cycles(),
            is_splittable=not self.has_overlap,
        )
        yield self.src, src_grad


@register_lowering(Pooling)
def translate_pooling(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    if isinstance(node.layer, AveragePooling) and (axis_maps := node.layer.get_axis_maps(node.inputs[0].shape)):
        return Resample(node, inputs[0], strategy, axis_maps)
    return Pool(node, inputs[0], strategy, is_mean=True)


@register_lowering(Subsample2D)
def translate_subsample(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    """Sums of 2x2 windows, and then a 1x1 depthwise convolution."""
    sums = Pool(node, inputs[0], strategy, is_mean=False).dst
    channels, height, width = sums.dims
    return DepthwiseConvolution(
        node, sums, strategy, ConvDescriptor((make_axis(height), make_axis(width)), channels, 1, 1)
    )
