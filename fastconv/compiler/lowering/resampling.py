"""Linear maps along the spatial axes. The backward pass is the same microkernel on the transposed maps."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.primitives import estimate_streaming_cycles
from fastconv.compiler.program import Ref
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.compiler.tensor import TensorDescriptor
from fastconv.graph import Node, Parameter
from fastconv.graph.axis_map import AxisMap, make_selection
from fastconv.graph.resampling import Resampling
from fastconv.microkernels import resampling
from fastconv.microkernels.samples import ImageDims


def _make_sparse_axis(axis_map: AxisMap, src_stride: int, is_transposed: bool) -> resampling.SparseAxis:
    outputs, taps = np.nonzero(axis_map.weights)
    inputs = axis_map.indices[outputs, taps]
    weights = axis_map.weights[outputs, taps].astype(np.float32)
    dst_indices, src_indices = (inputs, outputs) if is_transposed else (outputs, inputs)
    size = axis_map.input_size if is_transposed else axis_map.output_size
    order = np.argsort(dst_indices, kind="stable")
    starts = np.searchsorted(dst_indices[order], np.arange(size + 1))
    return resampling.SparseAxis(size, starts, src_indices[order] * src_stride, weights[order])


class Resample(Operation):
    """`axis_maps` has a map for each spatial axis of an image or a series."""

    def __init__(self, node: Node, src: Value, strategy: Strategy, axis_maps: Sequence[AxisMap]) -> None:
        self.axis_maps = (make_selection(1), *axis_maps)[-2:]
        rows, columns = self.axis_maps
        super().__init__(node, [src], strategy, ImageDims(src.dims.channels, rows.output_size, columns.output_size))

    @property
    def parameters(self) -> Iterable[Parameter]:
        return ()

    @property
    def is_identity(self) -> bool:
        return all(axis_map.is_identity for axis_map in self.axis_maps)

    def _emit_maps(self, context: LoweringContext, src: Ref, is_transposed: bool) -> Ref:
        descriptors: list[TensorDescriptor] = [self.src.descriptor, self.dst.descriptor]
        old, new = descriptors[::-1] if is_transposed else descriptors
        width = old.padded_channels
        rows = _make_sparse_axis(self.axis_maps[0], old.width * width, is_transposed)
        columns = _make_sparse_axis(self.axis_maps[1], width, is_transposed)
        dst = context.allocate_temporary(new.size)
        read_size = old.image_count * len(rows.offsets) * len(columns.offsets) * width
        context.emit(
            resampling.resample,
            *(src, dst, rows, columns, width, old.image_size),
            item_count=new.row_count,
            cycles=estimate_streaming_cycles(read_size + new.size) + 10 * new.row_count,
        )
        return dst

    def emit_forward(self, context: LoweringContext) -> Ref:
        return self._emit_maps(context, self.src.ref, is_transposed=False)

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        yield self.src, self._emit_maps(context, dst_grad, is_transposed=True)


@register_lowering(Resampling)
def translate_resampling(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    return Resample(node, inputs[0], strategy, get_layer(node, Resampling).get_axis_maps(node.inputs[0].shape))
