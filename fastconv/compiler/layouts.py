"""The passes that decide how values lie in memory, and which may be overwritten."""

from fastconv.compiler.ir import Function, Operation
from fastconv.compiler.lowering.structural import Reorder
from fastconv.compiler.tensor import TensorDescriptor


def assign_layouts(function: Function) -> None:
    """Give each value its descriptor, with a Reorder before each operation that reads another layout."""
    operations: list[Operation] = []

    def append(operation: Operation) -> None:
        sample_count = operation.strategy.micro_batch_size
        operation.dst.descriptor = TensorDescriptor(operation.select_dst_layout(), sample_count, *operation.dst.dims)
        operations.append(operation)

    for operation in function.operations:
        for index, value in enumerate(operation.inputs):
            if (layout := operation.select_src_layout(value)) is not value.layout:
                reorder = Reorder(operation, value, layout)
                append(reorder)
                operation.inputs[index] = reorder.dst
        append(operation)
    function.operations = operations


def mark_overwritable_values(function: Function) -> None:
    """A consumer may compute in place on a value that nothing else reads."""
    use_counts = function.count_uses()
    for operation in function.operations:
        dst = operation.dst
        is_saved = dst.requires_grad and operation.backward_reads_dst
        owns_memory = not operation.is_view or operation.src.is_overwritable
        dst.is_overwritable = use_counts[dst] == 1 and owns_memory and not is_saved
