"""The intermediate representation: operations on values, in topological order.

An operation declares the properties that the passes read, and emits its own forward and backward calls.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.program import Ref
from fastconv.compiler.tensor import Layout, TensorDescriptor, get_image_dims
from fastconv.graph import Node, Parameter
from fastconv.microkernels.samples import ImageDims


class Strategy(NamedTuple):
    """The choices that one run of the passes is given. Convolutions produce `layout`, which is NHWC or HWCN."""

    layout: Layout
    micro_batch_size: int
    max_gemm_span: int  # in micro-batches: all of them, or 1
    is_inference: bool
    allows_winograd: bool = True


class Value:
    """One micro-batch of a tensor. Each pass fills in more of it."""

    descriptor: TensorDescriptor  # from assign_layouts
    ref: Ref  # from emit_forward_pass

    def __init__(self, producer: Operation, dims: ImageDims) -> None:
        self.producer = producer
        self.dims = dims
        self.requires_grad = False  # from mark_required_grads
        self.is_overwritable = False  # by its consumer; from mark_overwritable_values

    @property
    def layout(self) -> Layout:
        return self.descriptor.layout


class Operation:
    """All or part of one node of the graph. It keeps what its forward pass saves for its backward pass.

    The output has the node's shape unless `dims` is given.
    """

    accepts_relu: ClassVar[bool] = False  # the forward pass can end in a ReLU, and does if `has_fused_relu`
    src_layout: ClassVar[Layout | None] = None  # of the inputs and the output; by default the strategy's

    def __init__(self, node: Node, inputs: Sequence[Value], strategy: Strategy, dims: ImageDims | None = None) -> None:
        self.node = node
        self.inputs = list(inputs)
        self.strategy = strategy
        self.dst = Value(self, dims or get_image_dims(node.shape))
        self.title = ""  # in the profile
        self.has_fused_relu = False

    @property
    def src(self) -> Value:
        return self.inputs[0]

    @property
    def parameters(self) -> Iterable[Parameter]:
        """Those that this operation reads."""
        return self.node.layer.parameters.values() if self.node.layer else ()

    @property
    def is_identity(self) -> bool:
        return False

    @property
    def is_view(self) -> bool:
        """Whether the output is the input's memory."""
        return False

    @property
    def backward_reads_dst(self) -> bool:
        """Whether the output must stay intact until the backward pass. The inputs always do."""
        return False

    def select_src_layout(self, src: Value) -> Layout:
        """The layout in which to read an input, given the one that it has."""
        return self.src_layout or self.strategy.layout

    def select_dst_layout(self) -> Layout:
        return self.src.layout

    def emit_forward(self, context: LoweringContext) -> Ref:
        """Compute the output from the inputs' `ref`, and return its buffer."""
        raise NotImplementedError

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterable[tuple[Value, Ref]]:
        """Add to the gradients of the trainable parameters, and yield that of each input that requires one."""
        raise NotImplementedError


@dataclass
class Function:
    """Each of the graph's inputs is an operation without inputs. Each of `outputs` is stored, or is a loss."""

    operations: list[Operation]
    outputs: list[Value]

    def count_uses(self) -> Counter[Value]:
        return Counter(value for operation in self.operations for value in operation.inputs)

    def bypass(self, removed: set[Operation]) -> None:
        """Remove operations; their consumers read their input instead."""
        self.operations = [operation for operation in self.operations if operation not in removed]
        for operation in self.operations:
            for index, value in enumerate(operation.inputs):
                while value.producer in removed:
                    value = value.producer.src
                operation.inputs[index] = value
