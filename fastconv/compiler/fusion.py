"""The passes that merge an operation into its neighbour, so that a tensor is read or written once less."""

from collections.abc import Iterator

from fastconv.compiler.ir import Function, Operation
from fastconv.compiler.lowering.conv_base import Convolution
from fastconv.compiler.lowering.elementwise import Activation
from fastconv.compiler.lowering.normalization import BatchNormalization
from fastconv.compiler.lowering.pooling import Pool


def _find_exclusive_pairs(function: Function) -> Iterator[tuple[Operation, Operation]]:
    """Each (producer, consumer) in which the consumer has one input, and is that value's only use."""
    use_counts = function.count_uses()
    for operation in function.operations:
        if len(operation.inputs) == 1 and use_counts[operation.src] == 1:
            yield operation.src.producer, operation


def fold_batch_norm(function: Function) -> None:
    """In inference, a batch norm after a convolution becomes part of its prepacked weights."""
    folded: set[Operation] = set()
    for producer, consumer in _find_exclusive_pairs(function):
        is_inference = consumer.strategy.is_inference
        if (
            is_inference
            and isinstance(consumer, BatchNormalization)
            and isinstance(producer, Convolution)
            and producer.shares_weights
        ):
            producer.folded_norm = consumer
            folded.add(consumer)
    function.bypass(folded)


def fuse_relu(function: Function) -> None:
    """A ReLU becomes the epilogue of the operation before it. Its own operation stays for the backward pass."""
    for producer, consumer in _find_exclusive_pairs(function):
        if producer.accepts_relu and isinstance(consumer, Activation) and consumer.is_relu:
            producer.has_fused_relu = consumer.is_forward_fused = True


def eliminate_identities(function: Function) -> None:
    function.bypass({operation for operation in function.operations if operation.is_identity})


def fuse_activation_grads(function: Function) -> None:
    """Pooling's backward pass applies the derivative of the activation before it, on the way to memory."""
    for producer, consumer in _find_exclusive_pairs(function):
        if (
            isinstance(producer, Activation)
            and producer.backward_reads_dst
            and isinstance(consumer, Pool)
            and consumer.accepts_activation_grad
        ):
            consumer.fused_activation = producer
            producer.is_backward_fused = True
