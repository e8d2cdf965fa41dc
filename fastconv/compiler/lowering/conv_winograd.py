"""Convolution by Winograd's algorithm in NHWC, one cache-sized chunk of tiles at a time.

A large or strided kernel is decomposed into small sub-kernels. Each reads its own shifted or strided view of the input,
and the views count as further channels in the GEMMs, so the outputs are transformed only once.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fastconv.compiler.batch_gemm import MIN_ROW_COUNT, extend_terms, iterate_row_blocks, prefers_batch_gemm
from fastconv.compiler.context import DeferredGrad, LoweringContext
from fastconv.compiler.gemm import emit_gemm, transpose_matrix
from fastconv.compiler.ir import Strategy, Value
from fastconv.compiler.lowering.conv_base import ConvDescriptor, Convolution
from fastconv.compiler.primitives import emit_fill, emit_transpose
from fastconv.compiler.program import Offsets, Ref, count_vectors, make_offsets
from fastconv.compiler.tensor import Layout
from fastconv.graph import Conv2D, Layer, Node
from fastconv.microkernels import winograd
from fastconv.microkernels.gemm import IndirectMatrix
from fastconv.microkernels.reorder import StridedRows
from fastconv.microkernels.winograd import POINT_COUNT, TILE_SIDE, SpatialTiles, WinogradTiles
from fastconv.planning import winograd as policy
from fastconv.planning.gemm import estimate_gemm_cycles
from fastconv.planning.geometry import get_padded_size
from fastconv.runtime.cpu import L2_BYTES, LANES, VECTOR_BYTES
from fastconv.runtime.integers import ceil_div, round_up

ROW_MULTIPLE = 12  # the usual tiles' mr divide it
MAX_SUB_KERNELS = 16  # each needs a transformed copy of the input
INFERENCE_MICRO_BATCH_SIZE = 8  # assumed for any batch, which keeps a sample's output independent of batch_size

type TileViews = Iterator[tuple[SpatialTiles, WinogradTiles]]


class Decomposition:
    """A kernel as squares (or rows) of `kernel_size` taps a side, whose taps are one stride apart."""

    def __init__(self, conv: ConvDescriptor, kernel_size: int) -> None:
        self.conv = conv
        self.kernel_size = kernel_size
        self.stride = conv.axes[1].stride
        self.is_1d = get_padded_size(conv.axes[0]) == 1
        starts = (
            [tap for tap in range(axis.kernel_size) if tap // self.stride % kernel_size == 0] for axis in conv.axes
        )
        self.first_taps = list(itertools.product(*starts))  # of each sub-kernel
        self.point_count = TILE_SIDE if self.is_1d else POINT_COUNT
        self.output_side = policy.get_output_tile_side(kernel_size)
        self.tile_rows, self.tile_columns = (ceil_div(axis.output_size, self.output_side) for axis in conv.axes)

    def estimate_cycles(self, strategy: Strategy) -> float:
        """For the forward pass over one sample, with its share of reading or transforming the weights."""
        sizes = self.point_count, len(self.first_taps), self.conv.in_channels, self.conv.out_channels, LANES
        weight_vector_count = policy.count_weight_vectors(*sizes)
        tile_count = self.tile_rows * self.tile_columns
        if strategy.is_inference:
            weight_cycles = 2 * weight_vector_count / INFERENCE_MICRO_BATCH_SIZE
        else:
            sample_count = strategy.micro_batch_size
            weight_bytes = weight_vector_count * VECTOR_BYTES
            if prefers_batch_gemm(strategy.max_gemm_span, sample_count * tile_count, weight_bytes):
                sample_count *= strategy.max_gemm_span
            weight_cycles = 4 * weight_vector_count / sample_count
        return tile_count * policy.estimate_tile_cycles(*sizes) + weight_cycles


def select_decomposition(conv: ConvDescriptor, strategy: Strategy) -> Decomposition | None:
    """The fastest one, or None if the algorithm does not apply or direct convolution is faster."""
    height_axis, width_axis = conv.axes
    has_one_stride = height_axis.stride == width_axis.stride or get_padded_size(height_axis) == 1
    is_supported = has_one_stride and height_axis.dilation == width_axis.dilation == conv.groups == 1
    if not (is_supported and conv.tap_count > 1 and strategy.layout is Layout.NHWC and strategy.allows_winograd):
        return None
    candidates = [Decomposition(conv, kernel_size) for kernel_size in winograd.KERNEL_SIZES]
    candidates = [candidate for candidate in candidates if len(candidate.first_taps) <= MAX_SUB_KERNELS]
    best = min(candidates, key=lambda candidate: candidate.estimate_cycles(strategy), default=None)
    output_vectors = conv.window_count * count_vectors(conv.out_channels)
    direct_cycles = estimate_gemm_cycles(output_vectors, conv.tap_count * conv.in_channels)
    return best if best and policy.is_winograd_faster(best.estimate_cycles(strategy), direct_cycles) else None


def estimate_weight_growth(layer: Layer) -> int:
    """The bytes that a layer's weights are likely to gain when transformed, before an algorithm is selected."""
    if not isinstance(layer, Conv2D) or layer.groups > 1:
        return 0
    out_channels, in_channels, *kernel = layer.parameters["weight"].shape
    stride = int(np.max(layer.stride))
    if in_channels < LANES or min(kernel) <= 2 * stride:
        return 0
    sub_kernel_count = math.prod(stride * ceil_div(size, max(winograd.KERNEL_SIZES) * stride) for size in kernel)
    return 4 * out_channels * in_channels * (sub_kernel_count * POINT_COUNT - math.prod(kernel))


def _advance(tiles: WinogradTiles, element_count: int) -> WinogradTiles:
    return tiles._replace(data=tiles.data.advance(element_count))


class WinogradConvolution(Convolution):
    """Its transforms pad as they read, and its two backward passes share each transformed chunk of `dst_grad`."""

    _transformed_weights: WinogradTiles
    _src_tiles: WinogradTiles  # of the last chunk
    _spans_batch: bool  # the GEMMs take the tiles of many micro-batches, each of which is one chunk

    def __init__(self, node: Node, src: Value, strategy: Strategy, decomposition: Decomposition) -> None:
        super().__init__(node, src, strategy, decomposition.conv)
        self.decomposition = decomposition
        self._tile_count = strategy.micro_batch_size * decomposition.tile_rows * decomposition.tile_columns

    @property
    def _src_width(self) -> int:
        """The padded channels of a transformed input tile: those of every sub-kernel's view."""
        return len(self.decomposition.first_taps) * self.src.descriptor.padded_channels

    @cached_property
    def _src_channels(self) -> Offsets:
        """The offsets of the real channels among them."""
        views = len(self.decomposition.first_taps), self.src.descriptor.padded_channels
        return make_offsets(views, (self.conv.in_channels, 1))

    @cached_property
    def _chunk_size(self) -> int:
        tile_bytes = 4 * self.decomposition.point_count * (self._src_width + self.dst.descriptor.padded_channels)
        chunk_count = min(ceil_div(self._tile_count * tile_bytes, L2_BYTES // 2), self._tile_count // MIN_ROW_COUNT)
        if chunk_count <= 1:
            return self._tile_count
        return round_up(ceil_div(self._tile_count, chunk_count), ROW_MULTIPLE)

    def _list_chunks(self) -> list[range]:
        tiles = range(self._tile_count)
        return [tiles[start : start + self._chunk_size] for start in tiles[:: self._chunk_size]]

    def _allocate_tiles(
        self, context: LoweringContext, tile_count: int, channels: int, is_persistent: bool = False
    ) -> WinogradTiles:
        point_stride, tile_stride = policy.get_domain_strides(tile_count, channels, LANES)
        allocate = context.allocate_persistent if is_persistent else context.allocate_temporary
        return WinogradTiles(allocate(self.decomposition.point_count * point_stride), point_stride, tile_stride)

    def _make_image_tiles(
        self, value: Value, data: Ref, chunk: range, padding: tuple[int, ...] = (0, 0), stride: int = 1
    ) -> SpatialTiles:
        return SpatialTiles(
            data,
            value.descriptor.height,
            value.descriptor.width,
            value.descriptor.padded_channels,
            pad_top=padding[0],
            pad_left=padding[1],
            tile_rows=self.decomposition.tile_rows,
            tile_columns=self.decomposition.tile_columns,
            tile_step=self.decomposition.output_side * stride,
            first_tile=chunk.start,
            tile_count=len(chunk),
            pixel_step=stride,
        )

    def _iterate_src_views(self, data: Ref, chunk: range, transformed: WinogradTiles) -> TileViews:
        """Each sub-kernel's input tiles, and its channels of `transformed`."""
        for index, taps in enumerate(self.decomposition.first_taps):
            padding = tuple(axis.pad_before - tap for axis, tap in zip(self.conv.axes, taps, strict=True))
            tiles = self._make_image_tiles(self.src, data, chunk, padding, self.decomposition.stride)
            yield tiles, _advance(transformed, index * self.src.descriptor.padded_channels)

    def _iterate_weight_views(self, data: Ref, rows: range, transformed: WinogradTiles) -> TileViews:
        """The same for some rows of the transformed weights, which are ordered by sub-kernel and then by channel."""
        in_channels = self.conv.in_channels
        for index, (top, left) in enumerate(self.decomposition.first_taps):
            start = max(rows.start, index * in_channels)
            stop = min(rows.stop, (index + 1) * in_channels)
            if start < stop:
                tiles = SpatialTiles(
                    data,
                    self.conv.axes[0].kernel_size,
                    self.conv.axes[1].kernel_size,
                    self.dst.descriptor.padded_channels,
                    pad_top=-top,
                    pad_left=-left,
                    tile_rows=1,
                    tile_columns=1,
                    tile_step=0,
                    first_tile=start % in_channels,
                    tile_count=stop - start,
                    pixel_step=self.decomposition.stride,
                )
                yield tiles, _advance(transformed, (start - rows.start) * transformed.tile_stride)

    def _estimate_transform_cycles(self, tiles: SpatialTiles, is_cached: bool = True) -> int:
        vector_count = tiles.tile_count * tiles.padded_channels // LANES
        return vector_count * policy.get_transform_cycles(self.decomposition.point_count) * (1 if is_cached else 4)

    def _emit_transform(self, context: LoweringContext, operand: str, src: SpatialTiles, dst: WinogradTiles) -> None:
        kernel = winograd.make_forward_transform(operand, self.decomposition.kernel_size, self.decomposition.is_1d)
        cycles = self._estimate_transform_cycles(src, is_cached=operand != "filter")
        context.emit(kernel, src, dst, item_count=src.tile_count, cycles=cycles)

    def _emit_inverse_transform(
        self, context: LoweringContext, operand: str, dst: SpatialTiles, src: WinogradTiles, add: bool = False
    ) -> None:
        biases = self.biases if operand == "output" else None
        context.emit(
            winograd.make_inverse_transform(operand, self.decomposition.kernel_size, self.decomposition.is_1d),
            *(src, dst, biases or src.data, biases is not None, operand == "output" and self.has_fused_relu, add),
            item_count=dst.padded_channels // LANES if operand == "input" else dst.tile_count,
            cycles=self._estimate_transform_cycles(dst),
        )

    def _make_matrix(self, tiles: WinogradTiles, row_count: int, columns: Offsets) -> IndirectMatrix:
        """(tile, channel) for each point."""
        points = make_offsets((self.decomposition.point_count, tiles.point_stride))
        return IndirectMatrix(tiles.data, points, make_offsets((row_count, tiles.tile_stride)), columns)

    def _emit_chunk_gemm(
        self,
        context: LoweringContext,
        operands: tuple[WinogradTiles, WinogradTiles, WinogradTiles],
        chunk: range,
        in_offsets: Offsets,
        out_width: int,
    ) -> None:
        """`operands` is (tiles, weights, result)."""
        tiles, weights, result = operands
        vectors = np.arange(0, out_width, LANES)
        matrices = self._make_matrix(tiles, len(chunk), in_offsets), self._make_matrix(result, len(chunk), vectors)
        b = self._make_matrix(weights, len(in_offsets), vectors)
        for a, c, count in iterate_row_blocks(context, *matrices, self._spans_batch):
            emit_gemm(context, a, b, c, flops=self.flops * count * len(chunk) / self._tile_count)

    def emit_forward(self, context: LoweringContext) -> Ref:
        out_channels = self.conv.out_channels
        row_count = len(self._src_channels)
        self.prepare_weights(context)
        weights = self._transformed_weights = self._allocate_tiles(context, row_count, out_channels, is_persistent=True)
        with context.prepacking():
            for view in self._iterate_weight_views(self.weights, range(row_count), weights):
                self._emit_transform(context, "filter", *view)
        self._spans_batch = prefers_batch_gemm(
            self.strategy.max_gemm_span, self._tile_count, 4 * weights.data.buffer.size
        )
        dst = context.allocate_temporary(self.dst.descriptor.size)
        src_tiles = self._src_tiles = self._allocate_tiles(context, self._chunk_size, self._src_width)
        dst_tiles = self._allocate_tiles(context, self._chunk_size, out_channels)
        for chunk in self._list_chunks():
            for view in self._iterate_src_views(self.src.ref, chunk, src_tiles):
                self._emit_transform(context, "input", *view)
            self._emit_chunk_gemm(context, (src_tiles, weights, dst_tiles), chunk, self._src_channels, out_channels)
            self._emit_inverse_transform(context, "output", self._make_image_tiles(self.dst, dst, chunk), dst_tiles)
        return dst

    def _emit_transposed_weights(self, context: LoweringContext) -> WinogradTiles:
        """The transformed weights with the input channels in the lanes."""
        conv = self.conv
        width = self.src.descriptor.padded_channels
        weights = self._transformed_weights
        transposed = self._allocate_tiles(context, conv.out_channels, self._src_width, is_persistent=True)
        with context.prepacking():
            for index in range(len(self.decomposition.first_taps)):
                parts = (
                    _advance(weights, index * conv.in_channels * weights.tile_stride),
                    _advance(transposed, index * width),
                )
                src, dst = (StridedRows(part.data, part.tile_stride, part.point_stride) for part in parts)
                emit_transpose(
                    context,
                    src,
                    dst,
                    self.decomposition.point_count,
                    conv.in_channels,
                    conv.out_channels,
                    width,
                    is_cached=False,
                )
        return transposed

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        out_channels = self.conv.out_channels
        descriptor = self.src.descriptor
        src_tiles = self._allocate_tiles(context, self._chunk_size, self._src_width)
        grad_tiles = self._allocate_tiles(context, self._chunk_size, out_channels)
        weight_grad_tiles = self._allocate_tiles(context, self._get_weight_slice_size(), out_channels)
        sum_point = winograd.SUM_POINT_INDEX % self.decomposition.point_count  # in a 1-D tile, the same column
        tile_sums = StridedRows(grad_tiles.data.advance(sum_point * grad_tiles.point_stride), grad_tiles.tile_stride)
        weights = self._emit_transposed_weights(context) if self.src.requires_grad else None
        src_grad = context.allocate_temporary(descriptor.size)
        zeroed_size = 0
        for chunk in self._list_chunks():
            context.set_stage("input gradient" if weights else "weight gradient")
            self._emit_transform(context, "output", self._make_image_tiles(self.dst, dst_grad, chunk), grad_tiles)
            context.set_stage("weight gradient")
            context.add_bias_grad(self.bias, tile_sums, len(chunk), self.dst.descriptor)
            if self.weight in context.trainable and self._spans_batch:
                self._emit_batch_weight_grad(context, grad_tiles)
            elif self.weight in context.trainable:
                for view in self._iterate_src_views(self.src.ref, chunk, src_tiles):
                    self._emit_transform(context, "input", *view)
                self._emit_chunk_weight_grad(context, src_tiles, grad_tiles, weight_grad_tiles, chunk)
            if weights:
                context.set_stage("input gradient")
                operands = grad_tiles, weights, src_tiles
                self._emit_chunk_gemm(context, operands, chunk, np.arange(out_channels), self._src_width)
                # Images are zeroed just before their first tile, so that they are still in the cache.
                needed_size = ceil_div(chunk.stop * descriptor.image_count, self._tile_count) * descriptor.image_size
                emit_fill(context, src_grad.advance(zeroed_size), needed_size - zeroed_size)
                zeroed_size = needed_size
                for view in self._iterate_src_views(src_grad, chunk, src_tiles):
                    self._emit_inverse_transform(context, "input", *view)
        if weights:
            yield self.src, src_grad

    def _emit_batch_weight_grad(self, context: LoweringContext, grads: WinogradTiles) -> None:
        """One GEMM over the batch, which overwrites the transformed weights. The update transforms its result back."""
        label = context.label
        conv = self.conv
        sums = self._transformed_weights
        vectors = np.arange(0, conv.out_channels, LANES)
        tiles = transpose_matrix(self._make_matrix(self._src_tiles, self._tile_count, self._src_channels))
        operands = extend_terms(context, tiles, self._make_matrix(grads, self._tile_count, vectors))
        result = self._make_matrix(sums, len(self._src_channels), vectors)
        with context.whole_batch(context.postponed):
            emit_gemm(context, *operands, result, flops=self.flops * context.micro_batch_count)

        def emit_rows(rows: range, dst: Ref, add: bool) -> None:
            context.label = label
            first_row = rows.start // conv.tap_count
            for view_start in range(0, len(self._src_channels), conv.in_channels):
                view_rows = range(view_start, view_start + len(rows) // conv.tap_count)
                view_sums = _advance(sums, (view_start + first_row) * sums.tile_stride)
                for view in self._iterate_weight_views(dst, view_rows, view_sums):
                    self._emit_inverse_transform(context, "filter", *view, add=add)

        context.deferred_grads[self.weight].append(DeferredGrad(emit_rows, conv.tap_count))

    def _get_weight_slice_size(self) -> int:
        """With one chunk, the weight gradient leaves the Winograd domain in cache-sized slices of rows."""
        row_count = len(self._src_channels)
        row_bytes = 4 * self.decomposition.point_count * self.dst.descriptor.padded_channels
        rows_in_cache = max(1, L2_BYTES // 4 // (row_bytes * ROW_MULTIPLE)) * ROW_MULTIPLE
        return min(row_count, rows_in_cache) if self._chunk_size >= self._tile_count else row_count

    def _emit_chunk_weight_grad(
        self, context: LoweringContext, src: WinogradTiles, grads: WinogradTiles, sums: WinogradTiles, chunk: range
    ) -> None:
        """Add one chunk's products to `sums`. The last chunk transforms them back."""
        all_rows = range(len(self._src_channels))
        slice_size = self._get_weight_slice_size()
        vectors = np.arange(0, self.conv.out_channels, LANES)
        for start in all_rows[::slice_size]:
            rows = all_rows[start : start + slice_size]
            result = self._make_matrix(sums, len(rows), vectors)
            emit_gemm(
                context,
                transpose_matrix(self._make_matrix(src, len(chunk), self._src_channels[rows])),
                self._make_matrix(grads, len(chunk), vectors),
                result,
                initial=result if chunk.start else None,
                flops=self.flops * len(chunk) / self._tile_count * len(rows) / len(all_rows),
            )
            if chunk.stop == self._tile_count:
                if not start:
                    weight_grad, add = context.get_partial_grad(self.weight, will_overwrite=True)
                for view in self._iterate_weight_views(weight_grad, rows, sums):
                    self._emit_inverse_transform(context, "filter", *view, add=add)
