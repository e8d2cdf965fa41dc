"""SDLM's curvature: the diagonal of the Gauss-Newton matrix, by a backward pass with every Jacobian entry squared.

An operation that requires a gradient and has no rule here is refused.
"""

import functools
from collections.abc import Iterable

from fastconv.compiler.autodiff import emit_backward_pass
from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Function, Operation, Value
from fastconv.compiler.lowering.arithmetic import ChannelAffine, Sum
from fastconv.compiler.lowering.conv_base import Convolution
from fastconv.compiler.lowering.elementwise import Activation, ApplyDropout
from fastconv.compiler.lowering.indexing import GatherChannels, ReshapeImage
from fastconv.compiler.lowering.loss import ComputeLoss
from fastconv.compiler.lowering.normalization import BatchNormalization
from fastconv.compiler.lowering.pooling import Pool
from fastconv.compiler.lowering.resampling import Resample
from fastconv.compiler.lowering.rowwise import ApplySoftmax, BroadcastChannel, RbfDistances, get_row_layout
from fastconv.compiler.lowering.structural import Concatenate, PadImage, Reorder
from fastconv.compiler.primitives import emit_binary
from fastconv.compiler.program import MemorySpace, Ref, round_up_to_lanes
from fastconv.compiler.update import ParameterSlice, emit_sliced_update
from fastconv.errors import FastconvError
from fastconv.graph import Loss
from fastconv.microkernels import elementwise, losses
from fastconv.microkernels.curvature import compute_distance_curvature, make_loss_curvature

type Curvatures = Iterable[tuple[Value, Ref]]


def substitute_loss_curvature(function: Function) -> None:
    """Make each loss write its second derivative in place of its first."""
    for operation in function.operations:
        if isinstance(operation, ComputeLoss):
            if not isinstance(operation.config.loss, Loss):
                name = type(operation.config.loss).__name__
                raise FastconvError(f"SDLM has no curvature for a custom loss ({name}); use another optimizer")
            # The target class's distance stands for any loss of distances.
            operation.kernel = make_loss_curvature(losses.RBF_DISTANCE if operation.reads_distances else operation.kind)


def emit_curvature_pass(context: LoweringContext, function: Function) -> None:
    """Add this step's curvature to the second moment."""
    emit_backward_pass(context, function, _emit_curvature)
    totals = context.declare_parameter_array(MemorySpace.SECOND_MOMENT)

    def accumulate_slice(parameter_slice: ParameterSlice, curvature: Ref) -> None:
        total = totals.advance(parameter_slice.offset)
        emit_binary(context, elementwise.ADD, total, curvature, total, parameter_slice.size)

    emit_sliced_update(context, accumulate_slice)


def _emit_square(context: LoweringContext, src: Ref, size: int) -> Ref:
    dst = context.allocate_temporary(size)
    emit_binary(context, elementwise.MULTIPLY, src, src, dst, size)
    return dst


def _reject_trainable(operation: Operation, context: LoweringContext, updates_statistics: bool = False) -> None:
    if updates_statistics or not context.trainable.isdisjoint(operation.parameters):
        raise FastconvError(f"SDLM has no curvature for the trainable layer {operation.title}; use another optimizer")


@functools.singledispatch
def _emit_curvature(operation: Operation, context: LoweringContext, curvature: Ref) -> Curvatures:
    raise FastconvError(f"SDLM has no curvature for layer {operation.title}; use another optimizer")


@_emit_curvature.register
def _reject_softmax(operation: ApplySoftmax, context: LoweringContext, curvature: Ref) -> Curvatures:
    raise FastconvError(
        f"SDLM has no curvature for layer {operation.title}, unless it is the last layer under cross_entropy"
    )


@_emit_curvature.register(
    ComputeLoss | BroadcastChannel | Concatenate | GatherChannels | PadImage | Reorder | ReshapeImage | Sum
)
def _emit_unchanged(operation: Operation, context: LoweringContext, curvature: Ref) -> Curvatures:
    """Jacobians of zeros and ones are their own squares."""
    return operation.emit_backward(context, curvature)


@_emit_curvature.register(Activation | ApplyDropout)
def _emit_twice(operation: Operation, context: LoweringContext, curvature: Ref) -> Curvatures:
    """A diagonal Jacobian is squared by applying it twice."""
    ((_, once),) = operation.emit_backward(context, curvature)
    return operation.emit_backward(context, once)


@_emit_curvature.register
def _emit_channel_affine(operation: ChannelAffine, context: LoweringContext, curvature: Ref) -> Curvatures:
    _reject_trainable(operation, context)
    return _emit_twice(operation, context, curvature)


@_emit_curvature.register
def _emit_resample(operation: Resample, context: LoweringContext, curvature: Ref) -> Curvatures:
    operation.axis_maps = tuple(axis_map._replace(weights=axis_map.weights**2) for axis_map in operation.axis_maps)
    return operation.emit_backward(context, curvature)


@_emit_curvature.register
def _emit_pool(operation: Pool, context: LoweringContext, curvature: Ref) -> Curvatures:
    operation.scale **= 2
    return operation.emit_backward(context, curvature)


@_emit_curvature.register
def _emit_convolution(operation: Convolution, context: LoweringContext, curvature: Ref) -> Curvatures:
    if operation.weight in context.trainable:
        operation.padded_src = _emit_square(context, operation.padded_src, operation.padded_descriptor.size)
    if operation.src.requires_grad:
        with context.prepacking():
            operation.weights = _emit_square(context, operation.weights, operation.matrix.size)
    return operation.emit_backward(context, curvature)


@_emit_curvature.register
def _emit_batch_norm(operation: BatchNormalization, context: LoweringContext, curvature: Ref) -> Curvatures:
    _reject_trainable(operation, context, operation.uses_batch_statistics)
    operation.scale = _emit_square(context, operation.scale, round_up_to_lanes(operation.dst.dims.channels))
    return operation.emit_backward(context, curvature)


@_emit_curvature.register
def _emit_rbf(operation: RbfDistances, context: LoweringContext, curvature: Ref) -> Curvatures:
    features = operation.src.descriptor
    distances = operation.dst.descriptor

    def emit_sums(item_count: int, item_stride: int, term_count: int, term_stride: int) -> Ref:
        dst = context.allocate_temporary(item_count * features.padded_channels)
        arguments = curvature, item_stride, term_stride, term_count, dst, get_row_layout(features)
        context.emit(compute_distance_curvature, *arguments, item_count=item_count, cycles=operation.estimate_cycles())
        return dst

    if operation.centres in context.trainable:
        sums = emit_sums(distances.channels, 1, distances.row_count, distances.padded_channels)
        context.add_channel_grad(operation.centres, sums, features, distances.channels)
    if operation.src.requires_grad:
        yield operation.src, emit_sums(distances.row_count, distances.padded_channels, distances.channels, 1)
