"""A user's own Numba functions as microkernels. They compile in each process, since the cache's key omits them."""

import functools
import math
from collections.abc import Callable, Iterator

from numba import carray, njit
from numba.core.errors import NumbaError
from numba.extending import is_jitted

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Value
from fastconv.compiler.primitives import emit_binary, emit_copy, emit_fill
from fastconv.compiler.program import Ref
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.compiler.tensor import Layout
from fastconv.errors import FastconvError
from fastconv.graph import CustomLayer, Shape
from fastconv.microkernels import elementwise
from fastconv.microkernels.definition import (
    AccessRange,
    FloatPointer,
    Microkernel,
    compile_microkernel,
    get_access_range,
)
from fastconv.microkernels.losses import LossBuffers
from fastconv.runtime.pointers import offset_pointer

type ParameterSpans = tuple[tuple[int, Shape], ...]  # the offset and shape of each parameter
type UserFunction = Callable[..., object]
type RangeFunction = Callable[..., list[AccessRange]]


def _ensure_jitted(function: UserFunction) -> UserFunction:
    return function if is_jitted(function) else njit(function)


def _compile_wrapper(wrapper: UserFunction, get_ranges: RangeFunction, user_function: UserFunction) -> Microkernel:
    kernel = njit(wrapper, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    kernel.access_ranges = get_ranges
    try:
        compile_microkernel(kernel)
    except (NumbaError, TypeError) as error:
        raise FastconvError(f"Numba cannot compile {user_function.__qualname__}: {error}") from error
    return kernel


@functools.cache
def _make_view_getter(spans: ParameterSpans) -> Callable[[FloatPointer], tuple[object, ...]]:
    """A compiled function from a pointer to the tuple of the arrays behind it."""
    if not spans:
        return njit(lambda base: ())
    offset, shape = spans[0]
    get_other_views = _make_view_getter(spans[1:])
    return njit(lambda base: (carray(offset_pointer(base, offset), shape),) + get_other_views(base))


@functools.cache
def _compile_custom_pass(
    user_function: UserFunction, is_backward: bool, src_shape: Shape, dst_shape: Shape, spans: ParameterSpans
) -> Microkernel:
    """One work item. The forward pass does not use the last three pointers."""
    function = _ensure_jitted(user_function)
    get_views = _make_view_getter(spans)
    parameter_size = max((offset + math.prod(shape) for offset, shape in spans), default=0)

    def get_ranges(sample_count: int, *pointers_and_item_count: Ref) -> list[AccessRange]:
        sizes = sample_count * math.prod(src_shape), sample_count * math.prod(dst_shape), parameter_size
        src, dst, weights, *grads = map(get_access_range, pointers_and_item_count[:-1], sizes * 2, strict=True)
        if is_backward:
            return [src, dst, weights, *(grad.mark_written() for grad in grads)]
        return [src, dst.mark_written(), weights]

    def run_custom_pass(
        sample_count: int,
        src: FloatPointer,
        dst: FloatPointer,
        weights: FloatPointer,
        src_grad: FloatPointer,
        dst_grad: FloatPointer,
        weight_grads: FloatPointer,
        start: int,
        stop: int,
    ) -> None:
        values = carray(src, (sample_count,) + src_shape), carray(dst, (sample_count,) + dst_shape)
        if is_backward:
            grads = carray(dst_grad, (sample_count,) + dst_shape), carray(src_grad, (sample_count,) + src_shape)
            function(*(values + grads + get_views(weights) + get_views(weight_grads)))
        else:
            function(*(values + get_views(weights)))

    return _compile_wrapper(run_custom_pass, get_ranges, user_function)


@functools.cache
def compile_custom_loss(user_function: Callable[..., float], output_shape: Shape) -> Microkernel:
    function = _ensure_jitted(user_function)

    def run_custom_loss(buffers: LossBuffers, setting: float, start: int, stop: int) -> None:
        width, stride = buffers.row
        for n in range(start, stop):
            output = carray(offset_pointer(buffers.outputs, n * stride), output_shape)
            target = carray(offset_pointer(buffers.targets, n * stride), (width,))
            grad = carray(offset_pointer(buffers.grads, n * stride), output_shape)
            buffers.results[2 * n] = function(output, target, grad)

    def get_ranges(buffers: LossBuffers, setting: float, item_count: int) -> list[AccessRange]:
        return buffers.get_access_ranges(item_count, writes_targets=True)

    return _compile_wrapper(run_custom_loss, get_ranges, user_function)


@register_lowering(CustomLayer)
class CallCustomLayer(Operation):
    src_layout = Layout.NCHW
    backward_reads_dst = True

    def _get_spans(self, context: LoweringContext) -> ParameterSpans:
        offsets = [context.matrices[parameter].offset for parameter in self.parameters]
        return tuple((offset - offsets[0], p.shape) for offset, p in zip(offsets, self.parameters, strict=True))

    def _emit_call(self, context: LoweringContext, name: str, dst: Ref, grads: tuple[Ref, ...] = ()) -> None:
        layer_type = type(get_layer(self.node, CustomLayer))
        if not hasattr(layer_type, name):
            raise FastconvError(f"{layer_type.__name__} has no {name} function")
        shapes = self.node.inputs[0].shape, self.node.shape
        kernel = _compile_custom_pass(getattr(layer_type, name), name == "backward", *shapes, self._get_spans(context))
        values = self.src.ref, dst, next(map(context.get_weights, self.parameters), self.src.ref)
        cycles = 4 * (self.src.descriptor.size + self.dst.descriptor.size)
        context.emit(kernel, context.micro_batch_size, *values, *(grads or values), item_count=1, cycles=cycles)

    def emit_forward(self, context: LoweringContext) -> Ref:
        dst = context.allocate_temporary(self.dst.descriptor.size)
        emit_fill(context, dst, self.dst.descriptor.size)
        self._emit_call(context, "forward", dst)
        return dst

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        parameter_size = sum(context.matrices[parameter].size for parameter in self.parameters)
        src_grad = context.allocate_temporary(self.src.descriptor.size)
        weight_grads = context.allocate_temporary(parameter_size)
        dst_grad_copy = context.allocate_temporary(self.dst.descriptor.size)  # the user's function may overwrite it
        emit_fill(context, src_grad, self.src.descriptor.size)
        emit_fill(context, weight_grads, parameter_size)
        emit_copy(context, dst_grad, dst_grad_copy, self.dst.descriptor.size)
        self._emit_call(context, "backward", self.dst.ref, (src_grad, dst_grad_copy, weight_grads))
        for parameter, (offset, _) in zip(self.parameters, self._get_spans(context), strict=True):
            if parameter in context.trainable:
                total = context.get_partial_grad(parameter)[0]
                size = context.matrices[parameter].size
                emit_binary(context, elementwise.ADD, total, weight_grads.advance(offset), total, size)
        if self.src.requires_grad:
            yield self.src, src_grad
