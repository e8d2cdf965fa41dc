"""Batch normalisation. Its statistics span the micro-batches, and the processes of a distributed run."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Value
from fastconv.compiler.primitives import (
    Operand,
    emit_affine,
    emit_affine_terms,
    emit_channel_broadcast,
    estimate_streaming_cycles,
)
from fastconv.compiler.program import AllReduce, Link, Ref
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.compiler.request import ExecutionMode
from fastconv.compiler.tensor import TensorDescriptor
from fastconv.graph import BatchNorm, Layer
from fastconv.microkernels import batch, batch_norm, elementwise, reductions
from fastconv.microkernels.batch_norm import MOMENT_COUNT, BatchNormParameters


def get_affine_operands(context: LoweringContext, layer: Layer, channels: int) -> tuple[Operand, Operand]:
    """A normalisation's weight and bias, which are ones and zeros if it has none."""
    if "weight" not in layer.parameters:
        return np.ones(channels, np.float32), np.zeros(channels, np.float32)
    return context.get_weights(layer.parameters["weight"]), context.get_weights(layer.parameters["bias"])


def emit_sample_moments(context: LoweringContext, values: Ref, src: Value) -> tuple[Ref, TensorDescriptor]:
    """The result of `compute_moments`, as a tensor of three pixels. `values` is `src` itself, or a gradient."""
    descriptor = src.descriptor
    moment_descriptor = replace(descriptor, height=1, width=3)
    moments = context.allocate_temporary(moment_descriptor.size)
    context.emit(
        reductions.compute_moments,
        *(values, src.ref, moments, descriptor.pixel_count, descriptor.padded_channels, values == src.ref),
        item_count=descriptor.image_count,
        cycles=estimate_streaming_cycles(descriptor.size, 2),
    )
    return moments, moment_descriptor


@register_lowering(BatchNorm)
class BatchNormalization(Operation):
    """dst = src * scale + shift, with factors for each channel from the batch's moments or the running averages."""

    accepts_relu = True
    scale: Ref
    _moments: Ref | None = None

    @property
    def _layer(self) -> BatchNorm:
        return get_layer(self.node, BatchNorm)

    @property
    def uses_batch_statistics(self) -> bool:
        return self._moments is not None

    def _get_operands(self, context: LoweringContext) -> BatchNormParameters:
        layer = self._layer
        weight, bias = get_affine_operands(context, layer, self.dst.dims.channels)
        mean, variance = (context.get_weights(layer.parameters[role]) for role in layer.running_statistics)
        return BatchNormParameters(weight, bias, mean, variance, layer.eps, layer.momentum)

    def _emit_factors(self, context: LoweringContext, moments: Ref | None) -> tuple[Ref, Ref]:
        channels = self.dst.dims.channels
        scale = context.allocate_persistent(channels)
        shift = context.allocate_persistent(channels)
        updates_averages = context.request.mode is ExecutionMode.TRAIN
        context.emit(
            batch_norm.compute_forward_factors,
            *(self._get_operands(context), moments or np.zeros(0), moments is not None, updates_averages, scale, shift),
            item_count=channels,
            cycles=30 * channels,
            link=moments and Link.SAME_ITEMS,
        )
        return scale, shift

    def emit_inference_factors(self, context: LoweringContext) -> tuple[Ref, Ref]:
        """Each channel's scale and shift from the running averages."""
        with context.prepacking():
            return self._emit_factors(context, None)

    def _emit_moments(self, context: LoweringContext, values: Ref) -> Ref:
        """This process's count, sum(values) and sum(values * src), for each channel."""
        descriptor = self.src.descriptor
        is_centred = values == self.src.ref
        partial, per_sample = emit_sample_moments(context, values, self.src)
        moments = context.allocate_persistent(MOMENT_COUNT * descriptor.channels, itemsize=8)
        slots = per_sample.get_slot_offsets(partial, context.micro_batch_count)
        with context.whole_batch():
            context.emit(
                batch_norm.reduce_batch_moments,
                *(
                    partial,
                    slots,
                    context.sample_indices,
                    context.slot_count,
                    descriptor.pixel_count,
                    is_centred,
                    moments,
                ),
                item_count=descriptor.channels,
                cycles=8 * context.slot_count * descriptor.channels,
            )
        return moments

    def emit_forward(self, context: LoweringContext) -> Ref:
        descriptor = self.dst.descriptor
        if self._layer.updates_statistics and not self.strategy.is_inference:
            self._moments = self._emit_moments(context, self.src.ref)
            if context.request.is_distributed:
                context.step.append(AllReduce(self._moments))
            with context.whole_batch():
                self.scale, shift = self._emit_factors(context, self._moments)
        else:
            self.scale, shift = self.emit_inference_factors(context)
        dst = context.allocate_temporary(descriptor.size)
        scale = emit_channel_broadcast(context, self.scale, descriptor)
        shift = emit_channel_broadcast(context, shift, descriptor)
        width = descriptor.padded_channels
        emit_affine(context, self.src.ref, scale, shift, dst, descriptor.row_count, width, self.has_fused_relu)
        return dst

    def _emit_parameter_grads(self, context: LoweringContext, moments: Ref, grad_moments: Ref) -> None:
        channels = self.dst.dims.channels
        weight_grad = context.allocate_persistent(channels)
        bias_grad = context.allocate_persistent(channels)
        context.add_batch_grad(self._layer.parameters["weight"], weight_grad)
        context.add_batch_grad(self._layer.parameters["bias"], bias_grad)
        with context.whole_batch():
            arguments = self._get_operands(context), moments, grad_moments, weight_grad, bias_grad
            context.emit(
                batch_norm.compute_parameter_grads,
                *arguments,
                item_count=channels,
                cycles=30 * channels,
                link=Link.SAME_ITEMS,
            )

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        descriptor = self.dst.descriptor
        channels = descriptor.channels
        width = descriptor.padded_channels
        is_learning = not context.trainable.isdisjoint(self.parameters)
        if is_learning or self._moments is not None:
            grad_moments = self._emit_moments(context, dst_grad)
        if is_learning:  # moments with a count of zero select the running statistics
            moments = self._moments or context.allocate_persistent(MOMENT_COUNT * channels, itemsize=8)
            self._emit_parameter_grads(context, moments, grad_moments)
        if not self.src.requires_grad:
            return
        src_grad = context.reuse_grad(dst_grad, descriptor.size)
        if self._moments is None:
            scale = emit_channel_broadcast(context, self.scale, descriptor)
            emit_affine(context, dst_grad, scale, None, src_grad, descriptor.row_count, width)
            yield self.src, src_grad
            return

        if context.request.is_distributed:
            context.step.append(AllReduce(grad_moments))
        slope = context.allocate_persistent(channels)
        shift = context.allocate_persistent(channels)
        with context.whole_batch():
            arguments = self._get_operands(context), self._moments, grad_moments, slope, shift
            context.emit(
                batch_norm.compute_backward_factors,
                *arguments,
                item_count=channels,
                cycles=40 * channels,
                link=Link.SAME_ITEMS,
            )
        scale, slope, shift = (emit_channel_broadcast(context, f, descriptor) for f in (self.scale, slope, shift))
        terms = [elementwise.AffineTerm(dst_grad, scale), elementwise.AffineTerm(self.src.ref, slope)]
        geometry = elementwise.AffineGeometry(width, descriptor.row_count, 0)
        emit_affine_terms(context, terms, shift, src_grad, geometry, descriptor.row_count)
        context.emit(
            batch.zero_empty_slots,
            *(
                context.sample_indices,
                src_grad,
                descriptor.get_slot_offsets(src_grad),
                channels,
                descriptor.pixel_count,
            ),
            item_count=descriptor.sample_count,
            cycles=0,
        )
        yield self.src, src_grad
