"""What all convolution algorithms share: the descriptor, the weights, and the order of the three passes."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.lowering.normalization import BatchNormalization
from fastconv.compiler.parameter_layout import StoredMatrix
from fastconv.compiler.primitives import emit_affine, emit_padding
from fastconv.compiler.program import Offsets, Ref
from fastconv.compiler.tensor import TensorDescriptor
from fastconv.graph import Node
from fastconv.graph.window import get_margins
from fastconv.microkernels.reorder import StridedRows
from fastconv.planning.geometry import WindowAxis, get_padded_size, make_axis

type PlaneAxes = tuple[WindowAxis, WindowAxis]  # (height, width)
ZERO_OFFSET = np.zeros(1, np.int64)  # the indirection buffer of a single group, row or column


def get_plane_axes(axes: tuple[WindowAxis, ...]) -> PlaneAxes:
    """A series is one row of pixels, and a flat sample is one pixel."""
    height_axis, width_axis = (make_axis(1), make_axis(1), *axes)[-2:]
    return height_axis, width_axis


def remove_padding(axes: PlaneAxes) -> PlaneAxes:
    """The same windows on an input that is padded already."""
    rows, columns = (make_axis(get_padded_size(axis), axis.kernel_size, axis.stride, axis.dilation) for axis in axes)
    return rows, columns


class ConvDescriptor(NamedTuple):
    """The channel counts are those of one group. Weights are stored as (in_channels, taps, groups * out_channels)."""

    axes: PlaneAxes
    groups: int
    in_channels: int
    out_channels: int

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.in_channels == self.out_channels == 1

    @property
    def tap_count(self) -> int:
        return self.axes[0].kernel_size * self.axes[1].kernel_size

    @property
    def window_count(self) -> int:
        return self.axes[0].output_size * self.axes[1].output_size

    def get_window_offsets(self, padded: TensorDescriptor) -> Offsets:
        """Where each output's window starts in one padded image."""
        return padded.get_pixel_offsets(*(np.arange(axis.output_size) * axis.stride for axis in self.axes))

    def get_tap_offsets(self, padded: TensorDescriptor) -> Offsets:
        """Where each tap is from the start of its window."""
        return padded.get_pixel_offsets(*(np.arange(axis.kernel_size) * axis.dilation for axis in self.axes))


class Convolution(Operation):
    """Subclasses emit the forward, backward_weights and backward_data passes of one algorithm."""

    accepts_relu = True
    shares_weights: ClassVar[bool] = True  # among all pixels

    matrix: StoredMatrix
    weights: Ref
    biases: Ref | None
    padded_src: Ref
    padded_descriptor: TensorDescriptor

    def __init__(self, node: Node, src: Value, strategy: Strategy, conv: ConvDescriptor) -> None:
        super().__init__(node, [src], strategy)
        assert node.layer is not None
        self.conv = conv
        self.weight = node.layer.parameters["weight"]
        self.bias = node.layer.parameters.get("bias")
        self.folded_norm: BatchNormalization | None = None
        connection_count = conv.window_count * conv.tap_count * conv.in_channels * conv.out_channels * conv.groups
        self.flops = 2 * strategy.micro_batch_size * connection_count  # of one pass, by the direct algorithm

    @property
    def is_weight_large(self) -> bool:
        """Whether a gradient for each shard would be more data than the operands that it is computed from."""
        return self.matrix.size > self.padded_descriptor.size + self.dst.descriptor.size

    def prepare_weights(self, context: LoweringContext) -> None:
        matrix = self.matrix = context.matrices[self.weight]
        self.weights = context.get_weights(self.weight)
        self.biases = context.get_weights(self.bias) if self.bias else None
        if self.folded_norm:
            scale, shift = self.folded_norm.emit_inference_factors(context)
            weights = context.allocate_persistent(matrix.size)
            with context.prepacking():
                emit_affine(context, self.weights, scale, None, weights, matrix.row_count, matrix.stride)
                if self.biases:
                    emit_affine(context, self.biases, scale, shift, shift, 1, matrix.stride)
            self.weights = weights
            self.biases = shift

    def emit_forward(self, context: LoweringContext) -> Ref:
        self.prepare_weights(context)
        margins = get_margins(self.conv.axes)
        self.padded_src, self.padded_descriptor = emit_padding(context, self.src.ref, self.src.descriptor, margins)
        dst = context.allocate_temporary(self.dst.descriptor.size)
        self.emit_convolution(context, dst)
        return dst

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        context.set_stage("weight gradient")
        self.emit_backward_bias(context, dst_grad)
        if self.weight in context.trainable:
            self.emit_backward_weights(context, dst_grad)
        if self.src.requires_grad:
            context.set_stage("input gradient")
            src_grad = context.allocate_temporary(self.src.descriptor.size)
            self.emit_backward_data(context, dst_grad, src_grad)
            yield self.src, src_grad

    def emit_backward_bias(self, context: LoweringContext, dst_grad: Ref) -> None:
        descriptor = self.dst.descriptor
        context.add_bias_grad(
            self.bias, StridedRows(dst_grad, descriptor.padded_channels), descriptor.row_count, descriptor
        )

    def emit_convolution(self, context: LoweringContext, dst: Ref) -> None:
        raise NotImplementedError

    def emit_backward_weights(self, context: LoweringContext, dst_grad: Ref) -> None:
        raise NotImplementedError

    def emit_backward_data(self, context: LoweringContext, dst_grad: Ref, src_grad: Ref) -> None:
        raise NotImplementedError
