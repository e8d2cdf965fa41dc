"""Group and layer normalisation, whose statistics lie within one sample."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.lowering.arithmetic import ChannelAffine
from fastconv.compiler.lowering.normalization import emit_sample_moments, get_affine_operands
from fastconv.compiler.lowering.rowwise import get_row_layout
from fastconv.compiler.primitives import emit_fill, emit_image_affine, estimate_streaming_cycles
from fastconv.compiler.program import Ref
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.compiler.tensor import Layout
from fastconv.graph import GroupNorm, LayerNorm, Node
from fastconv.microkernels import group_norm, rowwise
from fastconv.microkernels.elementwise import AffineTerm
from fastconv.microkernels.reorder import StridedRows


@register_lowering(GroupNorm)
class GroupNormalization(Operation):
    """dst = src * scale + shift, with factors for each channel of each sample."""

    accepts_relu = True
    _operands: group_norm.GroupNormOperands
    _scale: Ref

    def _allocate_factors(self, context: LoweringContext, count: int) -> list[Ref]:
        """Zeros, which the lanes past the last channel keep."""
        size = self.dst.descriptor.image_count * self.dst.descriptor.padded_channels
        factors = [context.allocate_temporary(size) for _ in range(count)]
        for ref in factors:
            emit_fill(context, ref, size)
        return factors

    def emit_forward(self, context: LoweringContext) -> Ref:
        layer = get_layer(self.node, GroupNorm)
        descriptor = self.dst.descriptor
        moments, moment_descriptor = emit_sample_moments(context, self.src.ref, self.src)
        self._scale, shift = self._allocate_factors(context, 2)
        self._operands = group_norm.GroupNormOperands(
            moments,
            moment_descriptor.get_slot_offsets(moments),
            replace(descriptor, height=1, width=1).get_slot_offsets(shift),
            *get_affine_operands(context, layer, descriptor.channels),
            channels=descriptor.channels,
            group_size=descriptor.channels // layer.groups,
            pixel_count=descriptor.pixel_count,
            eps=layer.eps,
        )
        context.emit(
            group_norm.compute_group_factors,
            *(self._operands, self._scale, shift),
            item_count=descriptor.sample_count,
            cycles=descriptor.sample_count * (8 * descriptor.channels + 40 * layer.groups),
        )
        dst = context.allocate_temporary(descriptor.size)
        emit_image_affine(context, [AffineTerm(self.src.ref, self._scale)], shift, dst, descriptor, self.has_fused_relu)
        return dst

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        layer = get_layer(self.node, GroupNorm)
        descriptor = self.dst.descriptor
        grad_moments, _ = emit_sample_moments(context, dst_grad, self.src)
        grads = group_norm.GroupNormGrads(*self._allocate_factors(context, 4))
        context.emit(
            group_norm.compute_group_grads,
            *(self._operands, grad_moments, grads),
            item_count=descriptor.sample_count,
            cycles=descriptor.sample_count * (16 * descriptor.channels + 60 * layer.groups),
        )
        for role, grad in ("weight", grads.weight), ("bias", grads.bias):
            rows = StridedRows(grad, descriptor.padded_channels)
            context.add_bias_grad(layer.parameters.get(role), rows, descriptor.image_count, descriptor)
        if self.src.requires_grad:
            src_grad = context.reuse_grad(dst_grad, descriptor.size)
            terms = [AffineTerm(dst_grad, self._scale), AffineTerm(self.src.ref, grads.slope)]
            emit_image_affine(context, terms, grads.shift, src_grad, descriptor)
            yield self.src, src_grad


class NormalizeChannels(Operation):
    """Layer normalisation without its weight and bias."""

    src_layout = Layout.NHWC
    backward_reads_dst = True
    parameters = ()
    _inverse_deviations: Ref

    def _estimate_cycles(self) -> float:
        return estimate_streaming_cycles(self.dst.descriptor.size, 4) + 30 * self.dst.descriptor.row_count

    def emit_forward(self, context: LoweringContext) -> Ref:
        descriptor = self.dst.descriptor
        dst = self.src.ref if self.src.is_overwritable else context.allocate_temporary(descriptor.size)
        self._inverse_deviations = context.allocate_temporary(descriptor.row_count)
        eps = get_layer(self.node, LayerNorm).eps
        arguments = self.src.ref, dst, self._inverse_deviations, get_row_layout(descriptor), eps
        context.emit(
            rowwise.normalize_rows, *arguments, item_count=descriptor.row_count, cycles=self._estimate_cycles()
        )
        return dst

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        descriptor = self.dst.descriptor
        src_grad = context.reuse_grad(dst_grad, descriptor.size)
        context.emit(
            rowwise.normalize_rows_backward,
            *(self.dst.ref, dst_grad, src_grad, self._inverse_deviations, get_row_layout(descriptor)),
            item_count=descriptor.row_count,
            cycles=self._estimate_cycles(),
        )
        yield self.src, src_grad


@register_lowering(LayerNorm)
def translate_layer_norm(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    normalization = NormalizeChannels(node, inputs, strategy)
    factors = get_layer(node, LayerNorm).parameters.values()
    return ChannelAffine(node, normalization.dst, strategy, *factors) if factors else normalization
