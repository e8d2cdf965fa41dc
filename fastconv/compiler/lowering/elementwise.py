"""Activations and dropout."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastconv import graph as g
from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.primitives import emit_fill, emit_image_affine, estimate_streaming_cycles
from fastconv.compiler.program import Ref, count_vectors
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.compiler.tensor import Layout, TensorDescriptor
from fastconv.microkernels import activations, batch, elementwise
from fastconv.microkernels.activations import ActivationParameters

# For a vector, beyond the memory traffic.
ARITHMETIC_CYCLES = {
    activations.SIGMOID: 8,
    activations.TANH: 8,
    activations.ELU: 10,
    activations.SILU: 10,
    activations.GELU: 16,
    activations.GELU_TANH: 12,
}
PARAMETERLESS_KINDS = {
    g.ReLU: activations.RELU,
    g.Sigmoid: activations.SIGMOID,
    g.Tanh: activations.TANH,
    g.Hardsigmoid: activations.HARDSIGMOID,
    g.Hardswish: activations.HARDSWISH,
    g.SiLU: activations.SILU,
}


def _describe_activation(layer: g.Layer | None) -> tuple[int, ActivationParameters]:
    match layer:
        case g.LeakyReLU():
            return activations.LEAKY_RELU, ActivationParameters(beta=layer.negative_slope)
        case g.ScaledTanh():
            return activations.TANH, ActivationParameters(layer.amplitude, layer.slope)
        case g.ReLU6():
            return activations.CLIP, ActivationParameters(0.0, 6.0)
        case g.Clip():
            return activations.CLIP, ActivationParameters(*layer.bounds)
        case g.ELU():
            return activations.ELU, ActivationParameters(layer.alpha)
        case g.GELU():
            return activations.GELU if layer.approximate == "none" else activations.GELU_TANH, ActivationParameters()
    kind = next(kind for layer_type, kind in PARAMETERLESS_KINDS.items() if isinstance(layer, layer_type))
    return kind, ActivationParameters()


@register_lowering(*PARAMETERLESS_KINDS, g.LeakyReLU, g.ScaledTanh, g.ReLU6, g.Clip, g.ELU, g.GELU)
class Activation(Operation):
    """fusion.py may move its forward pass into its producer, and its backward pass into its consumer."""

    def __init__(self, node: g.Node, inputs: Sequence[Value], strategy: Strategy) -> None:
        super().__init__(node, inputs, strategy)
        self.kind, self.coefficients = _describe_activation(node.layer)
        self.is_relu = self.kind == activations.RELU
        self.is_forward_fused = False
        self.is_backward_fused = False

    @property
    def backward_reads_dst(self) -> bool:
        """Otherwise it reads the input."""
        return self.kind not in activations.NON_MONOTONIC_KINDS

    def select_src_layout(self, src: Value) -> Layout:
        return src.layout

    def emit_forward(self, context: LoweringContext) -> Ref:
        if self.is_forward_fused:
            return self.src.ref
        size = self.dst.descriptor.size
        is_in_place = self.src.is_overwritable and (self.backward_reads_dst or not self.dst.requires_grad)
        dst = self.src.ref if is_in_place else context.allocate_temporary(size)
        cycles = estimate_streaming_cycles(size) + count_vectors(size) * ARITHMETIC_CYCLES.get(self.kind, 0)
        kernel = activations.make_activation(self.kind)
        context.emit(kernel, self.src.ref, dst, size, self.coefficients, item_count=count_vectors(size), cycles=cycles)
        return dst

    def emit_derivative(self, context: LoweringContext, saved: Value, grad: Ref) -> Ref:
        """`grad` times the derivative. `saved` has the outputs if `backward_reads_dst`, and otherwise the inputs."""
        size = saved.descriptor.size
        result = context.reuse_grad(grad, size)
        arithmetic_cycles = 0 if self.backward_reads_dst else ARITHMETIC_CYCLES.get(self.kind, 0)
        context.emit(
            activations.make_activation_backward(self.kind),
            *(saved.ref, grad, result, size, self.coefficients),
            item_count=count_vectors(size),
            cycles=estimate_streaming_cycles(size, 2) + count_vectors(size) * arithmetic_cycles,
        )
        return result

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        saved = self.dst if self.backward_reads_dst else self.src
        yield self.src, dst_grad if self.is_backward_fused else self.emit_derivative(context, saved, dst_grad)


@register_lowering(g.Dropout)
class ApplyDropout(Operation):
    """The mask is a hash of each slot's random key, so the backward pass computes it again."""

    _channel_keys: Ref

    @property
    def _rate(self) -> float:
        return get_layer(self.node, g.RandomMask).rate

    @property
    def _pixel_descriptor(self) -> TensorDescriptor:
        return replace(self.dst.descriptor, height=1, width=1)

    @property
    def is_identity(self) -> bool:
        return self.strategy.is_inference or not self._rate

    def select_src_layout(self, src: Value) -> Layout:
        return self.strategy.layout if src.layout is Layout.NCHW else src.layout

    def _emit_dropout(self, context: LoweringContext, src: Ref, dst: Ref, descriptor: TensorDescriptor) -> None:
        arguments = src, dst, self._channel_keys, descriptor.pixel_count, descriptor.padded_channels, self._rate
        cycles = estimate_streaming_cycles(descriptor.size, 3)
        context.emit(elementwise.dropout, *arguments, item_count=descriptor.row_count, cycles=cycles)

    def _emit_mask(self, context: LoweringContext, src: Ref, dst: Ref) -> Ref:
        self._emit_dropout(context, src, dst, self.dst.descriptor)
        return dst

    def emit_forward(self, context: LoweringContext) -> Ref:
        pixel = self._pixel_descriptor
        keys = self._channel_keys = context.allocate_temporary(pixel.size)
        salt = context.request.graph.nodes.index(self.node)
        drops_samples = isinstance(self.node.layer, g.DropPath)
        context.emit(
            batch.derive_channel_keys,
            *(context.random_keys, keys, pixel.get_slot_offsets(keys), pixel.channels, salt, drops_samples),
            item_count=pixel.sample_count,
            cycles=4 * pixel.sample_count * pixel.channels,
        )
        dst = self.src.ref if self.src.is_overwritable else context.allocate_temporary(self.dst.descriptor.size)
        return self._emit_mask(context, self.src.ref, dst)

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        yield self.src, self._emit_mask(context, dst_grad, context.reuse_grad(dst_grad, self.dst.descriptor.size))


@register_lowering(g.SpatialDropout, g.DropPath)
class DropChannels(ApplyDropout):
    """The first pixel's mask scales every pixel."""

    def _emit_mask(self, context: LoweringContext, src: Ref, dst: Ref) -> Ref:
        pixel = self._pixel_descriptor
        factors = context.allocate_temporary(pixel.size)
        emit_fill(context, factors, pixel.size, 1.0)
        self._emit_dropout(context, factors, factors, pixel)
        emit_image_affine(context, [elementwise.AffineTerm(src, factors)], None, dst, self.dst.descriptor)
        return dst
