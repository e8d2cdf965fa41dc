"""The end of a step: sum each parameter's gradient over the batch, and apply it.

Where nothing needs the whole gradient at once, each slice goes to the optimizer while it is still in the cache.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.primitives import Operand, emit_binary, emit_column_sums
from fastconv.compiler.program import AllReduce, Buffer, Call, Label, MemorySpace, ParallelTasks, Ref
from fastconv.compiler.request import OptimizerConfig
from fastconv.compiler.translation import get_layer_titles
from fastconv.graph import Parameter
from fastconv.microkernels import elementwise, optimizers, reductions
from fastconv.microkernels.reorder import StridedRows
from fastconv.runtime.cpu import L1_BYTES, LANES
from fastconv.runtime.integers import ceil_div

SLICE_BYTES = L1_BYTES // 2
MAX_PARTIAL_BYTES = 128 << 10  # of one slice in all shards; the last slices delay the next step
MIN_SLICE_BYTES = 4 << 10
MIN_SLICES_PER_PARAMETER = 16
MAX_SLICES_PER_PARAMETER = 64
MIN_EPS = 1e-30  # masked weights have no gradient, and 0 / 0 would make them NaN
UPDATE_RULES = {
    "sgd": optimizers.SGD,
    "adam": optimizers.ADAM,
    "adamw": optimizers.ADAM,
    "rmsprop": optimizers.RMSPROP,
    "adadelta": optimizers.ADADELTA,
    "sdlm": optimizers.SDLM,
}


class ParameterSlice(NamedTuple):
    """Some rows of a stored parameter. `offset` and `size` locate them in the flat array."""

    parameter: Parameter
    rows: range
    offset: int
    size: int
    title: str
    mask: NDArray[np.float32] | None  # `size` factors that zero the absent connections


def _select_slice_row_count(context: LoweringContext, parameter: Parameter) -> int:
    matrix = context.matrices[parameter]
    row_multiple = math.lcm(*(grad.row_multiple for grad in context.deferred_grads[parameter]))
    partial_count = context.shard_count if parameter in context.partial_grads else 1
    byte_count = min(SLICE_BYTES, MAX_PARTIAL_BYTES // partial_count)
    if context.shard_count >= MIN_SLICES_PER_PARAMETER:  # as many workers wait for the last slices
        byte_count = min(byte_count, max(MIN_SLICE_BYTES, 4 * matrix.size // MIN_SLICES_PER_PARAMETER))
    multiples_in_cache = byte_count // (4 * matrix.stride * row_multiple)
    min_multiples = ceil_div(matrix.row_count, MAX_SLICES_PER_PARAMETER * row_multiple)
    return max(1, multiples_in_cache, min_multiples) * row_multiple


def _list_slices(context: LoweringContext) -> list[ParameterSlice]:
    layer_titles = get_layer_titles(context.request.graph)
    # Keyed by parameter, since custom layers may declare the same one.
    titles = {parameter: title for layer, title in layer_titles.items() for parameter in layer.parameters.values()}
    slices = []
    for parameter in filter(context.trainable.__contains__, titles):
        matrix = context.matrices[parameter]
        mask = None
        if parameter.mask is not None:
            mask = np.zeros(matrix.size, np.float32)
            matrix.get_view(mask, parameter)[...] = parameter.mask
        step = _select_slice_row_count(context, parameter)
        for start in range(0, matrix.row_count, step):
            rows = range(start, min(start + step, matrix.row_count))
            offset = matrix.offset + start * matrix.stride
            size = len(rows) * matrix.stride
            slice_mask = None if mask is None else mask[start * matrix.stride :][:size]
            slices.append(ParameterSlice(parameter, rows, offset, size, titles[parameter], slice_mask))
    return slices


def _iterate_slice_tasks(context: LoweringContext) -> Iterator[ParameterSlice]:
    """The calls that are emitted for each slice form a task. A layer's tasks wait only for that layer's passes."""
    for index, (title, slices) in enumerate(itertools.groupby(_list_slices(context), operator.attrgetter("title"))):
        context.step.append(parallel := ParallelTasks(is_linked=index > 0))
        for parameter_slice in slices:
            task: list[Call] = []
            parallel.tasks.append(task)
            context.label = Label(title, "update")
            with context.whole_batch(task):
                yield parameter_slice


def _emit_slice_grad(context: LoweringContext, parameter_slice: ParameterSlice, dst: Ref) -> None:
    parameter, rows, offset, size, _, mask = parameter_slice
    matrix = context.matrices[parameter]
    is_initialised = parameter in context.partial_grads
    if is_initialised:
        partial = context.partial_grads[parameter]
        partials = StridedRows(partial.advance(offset - matrix.offset), partial.buffer.size)
        emit_column_sums(context, partials, dst, context.shard_count, size, False)
    label = context.label
    for emit_rows, _ in context.deferred_grads[parameter]:
        emit_rows(rows, dst, is_initialised)
        is_initialised = True
    context.label = label
    if mask is not None:
        emit_binary(context, elementwise.MULTIPLY, dst, mask, dst, size)


def emit_full_gradient(context: LoweringContext) -> Ref:
    """The whole gradient, summed over the processes of a distributed run."""
    gradient = context.declare_parameter_array(MemorySpace.GRADIENT)
    for parameter_slice in _iterate_slice_tasks(context):
        _emit_slice_grad(context, parameter_slice, gradient.advance(parameter_slice.offset))
    if context.request.is_distributed:
        context.step.append(AllReduce(gradient))
    return gradient


def emit_sliced_update(
    context: LoweringContext, apply_slice: Callable[[ParameterSlice, Ref], None], gradient: Ref | None = None
) -> None:
    """Call `apply_slice` on each slice of `gradient`, which by default is summed slice by slice."""
    if gradient is None and context.request.is_distributed:
        gradient = emit_full_gradient(context)
    for parameter_slice in _iterate_slice_tasks(context):
        if gradient is None:
            grad = context.allocate_scratch(parameter_slice.size)
            _emit_slice_grad(context, parameter_slice, grad)
        else:
            grad = gradient.advance(parameter_slice.offset)
        apply_slice(parameter_slice, grad)


def _emit_clip_scale(context: LoweringContext, gradient: Ref, max_norm: float) -> Ref:
    slice_count = len(_list_slices(context))
    squares = context.allocate_persistent(slice_count, itemsize=8)
    scale = context.allocate_persistent(1)
    for index, (_, _, offset, size, _, _) in enumerate(_iterate_slice_tasks(context)):
        arguments = gradient.advance(offset), size, squares.advance(index)
        context.emit(reductions.sum_squares, *arguments, item_count=1, cycles=size / 2)
    with context.whole_batch():
        context.emit(
            optimizers.compute_clip_scale, squares, slice_count, max_norm, scale, item_count=1, cycles=slice_count
        )
    return scale


def _get_update_rule(config: OptimizerConfig) -> int:
    match config.rule:
        case "sgd" if config.momentum:
            return optimizers.NESTEROV if config.nesterov else optimizers.MOMENTUM
        case "rmsprop" if config.centered:
            return optimizers.RMSPROP_CENTERED
        case "rmsprop" if config.momentum:
            return optimizers.RMSPROP_MOMENTUM
    return UPDATE_RULES[config.rule]


def emit_optimizer_step(context: LoweringContext) -> None:
    config = context.request.optimizer
    rule = _get_update_rule(config)
    hyperparameters = optimizers.Hyperparameters(
        beta1=config.betas[0] if rule == optimizers.ADAM else config.momentum,
        beta2={"rmsprop": config.alpha, "adadelta": config.rho}.get(config.rule, config.betas[1]),
        eps=max(MIN_EPS, config.damping if rule == optimizers.SDLM else config.eps),
        weight_decay=0.0 if config.rule == "adamw" else config.weight_decay,
        decoupled_weight_decay=config.weight_decay if config.rule == "adamw" else 0.0,
        clip_value=config.clip_value or math.inf,
    )
    schedule = Ref(Buffer(optimizers.SCHEDULE_WIDTH, MemorySpace.SCHEDULE, itemsize=8))
    spaces = MemorySpace.WEIGHTS, MemorySpace.FIRST_MOMENT, MemorySpace.SECOND_MOMENT
    arrays = [context.declare_parameter_array(space) for space in spaces]
    gradient = None
    scale: Operand = np.ones(1, np.float32)
    if config.clip_norm is not None:
        gradient = emit_full_gradient(context)
        scale = _emit_clip_scale(context, gradient, config.clip_norm)

    def update_slice(parameter_slice: ParameterSlice, grad: Ref) -> None:
        weights, first_moment, second_moment = (array.advance(parameter_slice.offset) for array in arrays)
        arguments = (
            optimizers.UpdateBuffers(weights, grad, first_moment, second_moment),
            hyperparameters,
            schedule,
            scale,
        )
        vector_count = parameter_slice.size // LANES
        cycles = vector_count * (5 if config.rule in ("sgd", "sdlm") else 12)
        context.emit(optimizers.make_update(rule), *arguments, item_count=vector_count, cycles=cycles)

    emit_sliced_update(context, update_slice, gradient)
