"""The program under construction, with the buffers that all lowerings share."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from fastconv.compiler.primitives import emit_channel_reduction, emit_column_sums, emit_copy, emit_fill
from fastconv.compiler.program import Buffer, MemorySpace, Program, Ref
from fastconv.compiler.request import CompileRequest
from fastconv.compiler.tensor import Layout, TensorDescriptor
from fastconv.graph import Parameter
from fastconv.microkernels.reorder import StridedRows
from fastconv.runtime.integers import ceil_div


class DeferredGrad(NamedTuple):
    """A gradient over the whole batch. `emit_rows(rows, dst, add)` takes rows that start at a `row_multiple`."""

    emit_rows: Callable[[range, Ref, bool], None]
    row_multiple: int = 1


class LoweringContext(Program):
    """A parameter's gradient is the sum of its `partial_grads` over the shards and of its `deferred_grads`."""

    def __init__(self, request: CompileRequest, micro_batch_size: int) -> None:
        super().__init__(ceil_div(request.batch_size, micro_batch_size), micro_batch_size)
        self.request = request
        self.matrices = request.parameter_layout.matrices
        self.trainable = set() if request.is_inference else set(request.graph.get_trainable_parameters().values())
        self.sample_indices = self.declare_slot_array(MemorySpace.SAMPLE_INDICES, itemsize=8)
        self.random_keys = self.declare_slot_array(MemorySpace.RANDOM_KEYS, itemsize=8)
        self.partial_grads: dict[Parameter, Ref] = {}
        self.deferred_grads: dict[Parameter, list[DeferredGrad]] = defaultdict(list)
        self.shared_grads: set[Ref] = set()  # gradients of several values, which none may overwrite
        self._weights = self.declare_parameter_array(MemorySpace.WEIGHTS)

    def declare_slot_array(self, space: MemorySpace, width: int = 1, itemsize: int = 4, port: int = 0) -> Ref:
        """An external array with `width` elements for each slot of the batch."""
        return Ref(Buffer(self.micro_batch_size * width, space, is_per_micro_batch=True, itemsize=itemsize, port=port))

    def declare_parameter_array(self, space: MemorySpace) -> Ref:
        """An external array in the parameter layout."""
        return Ref(Buffer(self.request.parameter_layout.size, space))

    def get_weights(self, parameter: Parameter) -> Ref:
        return self._weights.advance(self.matrices[parameter].offset)

    def reuse_grad(self, grad: Ref, size: int) -> Ref:
        """A buffer for the result of the last use of `grad`: `grad` itself, unless it is shared."""
        return self.allocate_temporary(size) if grad in self.shared_grads else grad

    def get_partial_grad(self, parameter: Parameter, will_overwrite: bool = False) -> tuple[Ref, bool]:
        """This shard's gradient, and whether to add to it. It starts at zero unless the caller overwrites it."""
        if parameter in self.partial_grads:
            return self.partial_grads[parameter], True
        size = self.matrices[parameter].size
        grad = self.partial_grads[parameter] = self.allocate_per_shard(size)
        if self.shard_count < self.micro_batch_count:
            with self.prepacking():
                emit_fill(self, grad, self.shard_count * grad.buffer.size)
        elif will_overwrite:
            return grad, False
        else:
            emit_fill(self, grad, size)
        return grad, True

    def add_batch_grad(self, parameter: Parameter, grad: Ref) -> None:
        """Add a gradient that is already summed over the batch."""
        stride = self.matrices[parameter].stride

        def emit_rows(rows: range, dst: Ref, add: bool) -> None:
            emit_copy(self, grad.advance(rows.start * stride), dst, len(rows) * stride, add)

        self.deferred_grads[parameter].append(DeferredGrad(emit_rows))

    def add_channel_grad(
        self, parameter: Parameter, grad: Ref, descriptor: TensorDescriptor, row_count: int = 1
    ) -> None:
        """Add rows of the tensor's `padded_channels` to a parameter with rows of one value for each channel."""
        emit_channel_reduction(self, grad, self.get_partial_grad(parameter)[0], descriptor, row_count)

    def add_bias_grad(
        self, bias: Parameter | None, grads: StridedRows, row_count: int, descriptor: TensorDescriptor
    ) -> None:
        """Add the sum of `row_count` rows in the tensor's layout, if `bias` is trainable."""
        if bias is None or bias not in self.trainable:
            return
        if descriptor.layout is not Layout.HWCN:
            dst, add = self.get_partial_grad(bias, will_overwrite=True)
            emit_column_sums(self, grads, dst, row_count, self.matrices[bias].size, add)
            return
        sums = grads.data
        if row_count > 1:
            sums = self.allocate_temporary(descriptor.padded_channels)
            emit_column_sums(self, grads, sums, row_count, descriptor.padded_channels, False)
        self.add_channel_grad(bias, sums, descriptor)
