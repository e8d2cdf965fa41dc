"""Operations that move values: reorders, padding, concatenation, and the copy to the caller's array."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.lowering.resampling import Resample
from fastconv.compiler.primitives import count_planes, emit_padding, emit_reorder, emit_strided_copy
from fastconv.compiler.program import MemorySpace, Ref
from fastconv.compiler.registry import get_layer, register_lowering
from fastconv.compiler.tensor import Layout
from fastconv.graph import Concat, Node, Pad, Parameter
from fastconv.graph.padding import make_padding_maps
from fastconv.graph.window import Margins
from fastconv.microkernels.reorder import StridedRows
from fastconv.microkernels.samples import ImageDims


class Reorder(Operation):
    """A change of layout on behalf of `consumer`."""

    def __init__(self, consumer: Operation, src: Value, layout: Layout) -> None:
        super().__init__(consumer.node, [src], consumer.strategy, src.dims)
        self.title = consumer.title
        self.layout = layout
        self.dst.requires_grad = src.requires_grad

    def select_dst_layout(self) -> Layout:
        return self.layout

    def emit_forward(self, context: LoweringContext) -> Ref:
        return emit_reorder(context, self.src.ref, self.src.descriptor, self.layout)

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        yield self.src, emit_reorder(context, dst_grad, self.dst.descriptor, self.src.layout)


class StoreOutput(Operation):
    def __init__(self, node: Node, src: Value, strategy: Strategy, port: int) -> None:
        super().__init__(node, [src], strategy)
        self.port = port

    def select_src_layout(self, src: Value) -> Layout:
        return src.layout

    def select_dst_layout(self) -> Layout:
        return Layout.NCHW

    def emit_forward(self, context: LoweringContext) -> Ref:
        dst = context.declare_slot_array(MemorySpace.RESULTS, math.prod(self.dst.dims), port=self.port)
        return emit_reorder(context, self.src.ref, self.src.descriptor, Layout.NCHW, dst)


class PadImage(Operation):
    """In `layout`, or by default in the input's own."""

    def __init__(
        self, node: Node, src: Value, strategy: Strategy, margins: Margins, value: float, layout: Layout | None = None
    ) -> None:
        channels, height, width = src.dims
        super().__init__(node, [src], strategy, ImageDims(channels, height + sum(margins[0]), width + sum(margins[1])))
        self.margins = margins
        self.value = value
        self.layout = layout

    @property
    def parameters(self) -> Iterable[Parameter]:
        return ()

    @property
    def is_identity(self) -> bool:
        return self.dst.dims == self.src.dims

    def select_src_layout(self, src: Value) -> Layout:
        return self.layout or src.layout

    def emit_forward(self, context: LoweringContext) -> Ref:
        return emit_padding(context, self.src.ref, self.src.descriptor, self.margins, self.value)[0]

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        descriptor = self.src.descriptor
        (top, _), (left, _) = self.margins
        row_size = descriptor.width * descriptor.pixel_stride
        padded_row_size = self.dst.dims.width * descriptor.pixel_stride
        interior = dst_grad.advance(top * padded_row_size + left * descriptor.pixel_stride)
        src_grad = context.allocate_temporary(descriptor.size)
        emit_strided_copy(
            context,
            StridedRows(interior, padded_row_size, self.dst.dims.height * padded_row_size),
            StridedRows(src_grad, row_size, descriptor.height * row_size),
            descriptor.height,
            row_size,
            group_count=count_planes(descriptor),
        )
        yield self.src, src_grad


@register_lowering(Pad)
def translate_pad(node: Node, inputs: Sequence[Value], strategy: Strategy) -> Operation:
    layer = get_layer(node, Pad)
    shape = node.inputs[0].shape
    margins = layer.get_margins(shape)
    if layer.mode != "constant":
        return Resample(node, inputs[0], strategy, make_padding_maps(layer.mode, shape[1:], margins))
    return PadImage(node, inputs[0], strategy, ((0, 0), *margins)[-2:], layer.value)


@register_lowering(Concat)
class Concatenate(Operation):
    def _get_column_ranges(self) -> list[tuple[Value, int, int]]:
        """Each input, with the start and width of its columns in the output's rows."""
        widths = [part.descriptor.channels * part.descriptor.channel_stride for part in self.inputs]
        return list(zip(self.inputs, itertools.accumulate(widths[:-1], initial=0), widths, strict=True))

    def emit_forward(self, context: LoweringContext) -> Ref:
        descriptor = self.dst.descriptor
        dst = context.allocate_temporary(descriptor.size)
        for count, (part, start, width) in enumerate(self._get_column_ranges(), 1):
            src_rows = StridedRows(part.ref, part.descriptor.padded_channels)
            dst_rows = StridedRows(dst.advance(start), descriptor.padded_channels)
            padded_width = descriptor.padded_channels - start if count == len(self.inputs) else width
            emit_strided_copy(context, src_rows, dst_rows, descriptor.row_count, width, padded_width=padded_width)
        return dst

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        descriptor = self.dst.descriptor
        for part, start, width in self._get_column_ranges():
            if part.requires_grad:
                padded_width = part.descriptor.padded_channels
                grad = context.allocate_temporary(part.descriptor.size)
                src_rows = StridedRows(dst_grad.advance(start), descriptor.padded_channels)
                dst_rows = StridedRows(grad, padded_width)
                emit_strided_copy(context, src_rows, dst_rows, descriptor.row_count, width, padded_width=padded_width)
                yield part, grad
