"""Reverse-mode differentiation of a function whose outputs are losses."""

from collections.abc import Callable, Iterable

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Function, Operation, Value
from fastconv.compiler.primitives import emit_binary
from fastconv.compiler.program import Label, Ref
from fastconv.graph import Parameter
from fastconv.microkernels import elementwise

type BackwardRule = Callable[[Operation, LoweringContext, Ref], Iterable[tuple[Value, Ref]]]


def mark_required_grads(function: Function, trainable: set[Parameter]) -> None:
    """A value requires a gradient if it depends on a trainable parameter."""
    for operation in function.operations:
        has_trainable = not trainable.isdisjoint(operation.parameters)
        operation.dst.requires_grad = has_trainable or any(value.requires_grad for value in operation.inputs)


def emit_gradient(operation: Operation, context: LoweringContext, dst_grad: Ref) -> Iterable[tuple[Value, Ref]]:
    return operation.emit_backward(context, dst_grad)


def emit_backward_pass(context: LoweringContext, function: Function, rule: BackwardRule = emit_gradient) -> None:
    """Apply `rule` to each operation in reverse order, and sum the gradients of values that have several uses."""
    grads = {loss: loss.ref for loss in function.outputs}  # a loss's buffer holds its own derivative

    def accumulate_grad(value: Value, grad: Ref) -> None:
        if value in grads:
            total = context.reuse_grad(grads[value], value.descriptor.size)
            emit_binary(context, elementwise.ADD, grads[value], grad, total, value.descriptor.size)
            grad = total
        grads[value] = grad

    for operation in reversed(function.operations):
        if operation.dst.requires_grad:
            context.label = Label(operation.title, "backward")
            for value, grad in rule(operation, context, grads.pop(operation.dst)):
                accumulate_grad(value, grad)
    context.flush_postponed()
