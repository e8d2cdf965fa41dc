"""Operations across the channels of each pixel, in NHWC: softmax, broadcasts and RBF distances."""

from collections.abc import Iterator

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.primitives import estimate_streaming_cycles
from fastconv.compiler.program import Ref, count_vectors
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.compiler.tensor import Layout, TensorDescriptor
from fastconv.graph import RBF, LogSoftmax, Node, Parameter, Softmax
from fastconv.microkernels import rowwise


def get_row_layout(descriptor: TensorDescriptor) -> rowwise.RowLayout:
    return rowwise.RowLayout(descriptor.channels, descriptor.padded_channels)


@register_lowering(Softmax, LogSoftmax)
class ApplySoftmax(Operation):
    src_layout = Layout.NHWC
    backward_reads_dst = True

    def emit_forward(self, context: LoweringContext) -> Ref:
        descriptor = self.dst.descriptor
        dst = context.allocate_temporary(descriptor.size)
        arguments = self.src.ref, dst, get_row_layout(descriptor)
        cycles = descriptor.row_count * (80 + 3 * descriptor.channels)
        kernel = rowwise.log_softmax if isinstance(self.node.layer, LogSoftmax) else rowwise.softmax
        context.emit(kernel, *arguments, item_count=descriptor.row_count, cycles=cycles)
        return dst

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        descriptor = self.dst.descriptor
        src_grad = context.allocate_temporary(descriptor.size)
        arguments = self.dst.ref, dst_grad, src_grad, get_row_layout(descriptor)
        cycles = descriptor.row_count * (20 + descriptor.channels)
        kernel = rowwise.log_softmax_backward if isinstance(self.node.layer, LogSoftmax) else rowwise.softmax_backward
        context.emit(kernel, *arguments, item_count=descriptor.row_count, cycles=cycles)
        yield self.src, src_grad


class BroadcastChannel(Operation):
    """From one channel to those of the node."""

    src_layout = Layout.NHWC

    def __init__(self, node: Node, src: Value, strategy: Strategy) -> None:
        super().__init__(node, [src], strategy, src.dims._replace(channels=node.shape[0]))

    def _emit_sums(self, context: LoweringContext, src: Ref, old: TensorDescriptor, new: TensorDescriptor) -> Ref:
        dst = context.allocate_temporary(new.size)
        arguments = src, get_row_layout(old), dst, get_row_layout(new)
        cycles = estimate_streaming_cycles(old.size + new.size) + 6 * new.row_count
        context.emit(rowwise.broadcast_row_sums, *arguments, item_count=new.row_count, cycles=cycles)
        return dst

    def emit_forward(self, context: LoweringContext) -> Ref:
        return self._emit_sums(context, self.src.ref, self.src.descriptor, self.dst.descriptor)

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        yield self.src, self._emit_sums(context, dst_grad, self.dst.descriptor, self.src.descriptor)


@register_lowering(RBF)
class RbfDistances(Operation):
    src_layout = Layout.NHWC

    @property
    def centres(self) -> Parameter:
        return get_layer(self.node, RBF).parameters["centres"]

    def estimate_cycles(self) -> float:
        return self.dst.descriptor.row_count * self.dst.dims.channels * (2 * count_vectors(self.src.dims.channels) + 6)

    def _get_operands(self, context: LoweringContext, distances: Ref) -> rowwise.RbfOperands:
        features = self.src.ref, context.get_weights(self.centres), get_row_layout(self.src.descriptor)
        return rowwise.RbfOperands(*features, distances, get_row_layout(self.dst.descriptor))

    def emit_forward(self, context: LoweringContext) -> Ref:
        descriptor = self.dst.descriptor
        dst = context.allocate_temporary(descriptor.size)
        operands = self._get_operands(context, dst)
        context.emit(
            rowwise.compute_distances, operands, item_count=descriptor.row_count, cycles=self.estimate_cycles()
        )
        return dst

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        row_count = self.dst.descriptor.row_count
        centre_count = self.dst.dims.channels

        def emit_grad(item_count: int, is_for_centres: bool) -> Ref:
            grad = context.allocate_temporary(item_count * self.src.descriptor.padded_channels)
            arguments = self._get_operands(context, dst_grad), grad, row_count, is_for_centres
            context.emit(
                rowwise.compute_distance_grads, *arguments, item_count=item_count, cycles=self.estimate_cycles()
            )
            return grad

        if self.centres in context.trainable:
            context.add_channel_grad(self.centres, emit_grad(centre_count, True), self.src.descriptor, centre_count)
        if self.src.requires_grad:
            yield self.src, emit_grad(row_count, False)
