"""Sums and products of tensors, with broadcasting, and the scale and shift of each channel."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.lowering.resampling import Resample
from fastconv.compiler.lowering.rowwise import BroadcastChannel
from fastconv.compiler.primitives import (
    Operand,
    emit_affine,
    emit_binary,
    emit_channel_broadcast,
    emit_image_affine,
    estimate_streaming_cycles,
    make_channel_constant,
)
from fastconv.compiler.program import Ref
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.compiler.tensor import Layout, TensorDescriptor, get_image_dims
from fastconv.graph import Add, Multiply, Node, Parameter, ScaleShift, Subtract
from fastconv.graph.axis_map import make_selection
from fastconv.microkernels import elementwise
from fastconv.microkernels.reorder import StridedRows

type ChannelFactor = Parameter | float | tuple[float, ...]


def _emit_scale_backward(
    context: LoweringContext,
    term: elementwise.AffineTerm,
    dst_grad: Ref,
    descriptor: TensorDescriptor,
    is_per_image: bool,
) -> tuple[Ref, Ref]:
    """The gradient of the values, and that of the factors for each image."""
    width = descriptor.padded_channels
    src_grad = context.reuse_grad(dst_grad, descriptor.size)
    factor_grads = context.allocate_temporary(descriptor.image_count * width)
    geometry = elementwise.AffineGeometry(width, descriptor.pixel_count, width if is_per_image else 0)
    context.emit(
        elementwise.scale_backward,
        *(term, dst_grad, src_grad, factor_grads, geometry),
        item_count=descriptor.image_count,
        cycles=estimate_streaming_cycles(descriptor.size, 3),
    )
    return src_grad, factor_grads


class ChannelAffine(Operation):
    """dst = src * scale + shift. Each factor is a parameter or a constant, with a value for each channel."""

    accepts_relu = True
    _scale_vector: Operand

    def __init__(self, node: Node, src: Value, strategy: Strategy, scale: ChannelFactor, shift: ChannelFactor) -> None:
        super().__init__(node, [src], strategy, src.dims)
        self.scale = scale
        self.shift = shift

    def select_src_layout(self, src: Value) -> Layout:
        return self.strategy.layout if src.layout is Layout.NCHW else src.layout

    def _emit_vector(self, context: LoweringContext, factor: ChannelFactor) -> Operand:
        if isinstance(factor, Parameter):
            return emit_channel_broadcast(context, context.get_weights(factor), self.dst.descriptor)
        return make_channel_constant(factor, self.dst.descriptor)

    def emit_forward(self, context: LoweringContext) -> Ref:
        descriptor = self.dst.descriptor
        is_in_place = self.src.is_overwritable and self.scale not in context.trainable
        dst = self.src.ref if is_in_place else context.allocate_temporary(descriptor.size)
        self._scale_vector = self._emit_vector(context, self.scale)
        factors = self._scale_vector, self._emit_vector(context, self.shift)
        width = descriptor.padded_channels
        emit_affine(context, self.src.ref, *factors, dst, descriptor.row_count, width, self.has_fused_relu)
        return dst

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        descriptor = self.dst.descriptor
        width = descriptor.padded_channels
        if isinstance(self.shift, Parameter):
            context.add_bias_grad(self.shift, StridedRows(dst_grad, width), descriptor.row_count, descriptor)
        if isinstance(self.scale, Parameter) and self.scale in context.trainable:
            term = elementwise.AffineTerm(self.src.ref, self._scale_vector)
            src_grad, scale_grads = _emit_scale_backward(context, term, dst_grad, descriptor, is_per_image=False)
            context.add_bias_grad(self.scale, StridedRows(scale_grads, width), descriptor.image_count, descriptor)
        else:
            src_grad = context.reuse_grad(dst_grad, descriptor.size)
            emit_affine(context, dst_grad, self._scale_vector, None, src_grad, descriptor.row_count, width)
        if self.src.requires_grad:
            yield self.src, src_grad


@register_lowering(ScaleShift)
def translate_scale_shift(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    layer = get_layer(node, ScaleShift)
    scale = layer.parameters.get("weight") or layer.scale
    return ChannelAffine(node, inputs[0], strategy, scale, layer.parameters.get("bias") or layer.shift)


class Sum(Operation):
    accepts_relu = True

    def emit_forward(self, context: LoweringContext) -> Ref:
        size = self.dst.descriptor.size
        dst = context.allocate_temporary(size)
        total = self.src.ref
        for count, term in enumerate(self.inputs[1:], 2):
            has_relu = self.has_fused_relu and count == len(self.inputs)
            emit_binary(context, elementwise.ADD_RELU if has_relu else elementwise.ADD, total, term.ref, dst, size)
            total = dst
        return dst

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        context.shared_grads.add(dst_grad)
        return ((term, dst_grad) for term in self.inputs if term.requires_grad)


class Product(Operation):
    """Of two tensors of the output's shape."""

    def _emit_product(self, context: LoweringContext, left: Ref, right: Ref) -> Ref:
        size = self.dst.descriptor.size
        dst = context.allocate_temporary(size)
        emit_binary(context, elementwise.MULTIPLY, left, right, dst, size)
        return dst

    def emit_forward(self, context: LoweringContext) -> Ref:
        return self._emit_product(context, self.src.ref, self.inputs[1].ref)

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> list[tuple[Value, Ref]]:
        pairs = self.inputs, self.inputs[::-1]
        return [
            (value, self._emit_product(context, dst_grad, other.ref)) for value, other in pairs if value.requires_grad
        ]


class Gate(Operation):
    """A tensor times a factor for each of its samples' channels, as in squeeze-and-excitation."""

    def emit_forward(self, context: LoweringContext) -> Ref:
        dst = context.allocate_temporary(self.dst.descriptor.size)
        emit_image_affine(
            context, [elementwise.AffineTerm(*(v.ref for v in self.inputs))], None, dst, self.dst.descriptor
        )
        return dst

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> list[tuple[Value, Ref]]:
        term = elementwise.AffineTerm(*(value.ref for value in self.inputs))
        grads = _emit_scale_backward(context, term, dst_grad, self.dst.descriptor, is_per_image=True)
        return [(value, grad) for value, grad in zip(self.inputs, grads, strict=True) if value.requires_grad]


def _broadcast_channels(node: Node, value: Value, strategy: Strategy) -> Value:
    return value if value.dims.channels == node.shape[0] else BroadcastChannel(node, value, strategy).dst


def _broadcast(node: Node, value: Value, strategy: Strategy) -> Value:
    """`value` in the node's shape."""
    sizes = zip(value.dims[1:], get_image_dims(node.shape)[1:], strict=True)
    axis_maps = [make_selection(old, np.arange(new) % old) for old, new in sizes]
    return _broadcast_channels(node, Resample(node, value, strategy, axis_maps).dst, strategy)


@register_lowering(Add)
def translate_add(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    return Sum(node, [_broadcast(node, value, strategy) for value in inputs], strategy)


@register_lowering(Subtract)
def translate_subtract(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    negated = [ChannelAffine(node, value, strategy, -1.0, 0.0).dst for value in inputs[1:]]
    return translate_add(node, [inputs[0], *negated], strategy)


@register_lowering(Multiply)
def translate_multiply(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    largest, *factors = sorted(inputs, key=lambda value: -math.prod(value.dims))
    product = _broadcast(node, largest, strategy)
    for factor in factors:
        if math.prod(factor.dims[1:]) == 1 < math.prod(node.shape[1:]):
            product = Gate(node, [product, _broadcast_channels(node, factor, strategy)], strategy).dst
        else:
            product = Product(node, [product, _broadcast(node, factor, strategy)], strategy).dst
    return product.producer
