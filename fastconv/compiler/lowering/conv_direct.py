"""Direct convolution and dense layers, as indirect GEMMs.

Matrices here are (pixel, patch), (patch, channel) and (pixel, channel). In NHWC the images are the GEMM's scalars and
the weights its vectors. In HWCN it is the other way round, and all three matrices are transposed.
"""

from functools import cached_property, partial

import numpy as np

from fastconv.compiler.batch_gemm import emit_weight_grad, iterate_row_blocks, prefers_batch_gemm
from fastconv.compiler.context import DeferredGrad, LoweringContext
from fastconv.compiler.gemm import emit_dot_product, emit_gemm, estimate_cycles, transpose_matrix
from fastconv.compiler.ir import Value
from fastconv.compiler.lowering.conv_backward_data import plan_gathers
from fastconv.compiler.lowering.conv_base import ZERO_OFFSET, Convolution
from fastconv.compiler.primitives import emit_fill, emit_reorder, emit_transpose, estimate_streaming_cycles
from fastconv.compiler.program import Offsets, Ref, count_vectors, make_offsets, round_up_to_lanes
from fastconv.compiler.tensor import Layout, TensorDescriptor
from fastconv.microkernels.gemm import IndirectMatrix, outer_product
from fastconv.microkernels.reorder import StridedRows
from fastconv.planning.geometry import get_span
from fastconv.runtime.cpu import L2_BYTES, LANES

SLICE_ROW_MULTIPLE = 24  # every tile's mr divides it


def _list_vector_channels(channel_count: int, layout: Layout) -> Offsets:
    """The first channel of each vector."""
    return np.arange(0, channel_count, 1 if layout is Layout.HWCN else LANES)


class DirectConvolution(Convolution):
    @property
    def _layout(self) -> Layout:
        return self.strategy.layout

    def select_src_layout(self, src: Value) -> Layout:
        """In NHWC the input is read one scalar at a time, so NCHW serves unless it needs a gradient."""
        keeps_layout = self._layout is Layout.NHWC and src.layout is Layout.NCHW and not src.requires_grad
        return Layout.NCHW if keeps_layout else self._layout

    def select_dst_layout(self) -> Layout:
        return self._layout

    @cached_property
    def _patches(self) -> tuple[Offsets, Offsets, Offsets]:
        """The offsets of the groups, the windows and the elements of a patch, in the padded input."""
        padded = self.padded_descriptor
        return (
            make_offsets((self.conv.groups, self.conv.in_channels * padded.channel_stride)),
            padded.repeat_over_images(self.conv.get_window_offsets(padded)),
            make_offsets((self.conv.in_channels, padded.channel_stride), self.conv.get_tap_offsets(padded)),
        )

    def _get_lane_counts(self, channel_count: int) -> Offsets | None:
        """A group's last vector must not write the next group's channels."""
        if self.conv.groups == 1 or not channel_count % LANES or self._layout is Layout.HWCN:
            return None
        return np.minimum(channel_count - _list_vector_channels(channel_count, Layout.NHWC), LANES)

    def _make_image_matrix(
        self, data: Ref, descriptor: TensorDescriptor, channel_count: int, pixels: Offsets | None = None
    ) -> IndirectMatrix:
        groups = make_offsets((self.conv.groups, channel_count * descriptor.channel_stride))
        pixels = make_offsets((descriptor.row_count, descriptor.pixel_stride)) if pixels is None else pixels
        channels = _list_vector_channels(channel_count, descriptor.layout) * descriptor.channel_stride
        return IndirectMatrix(data, groups, pixels, channels)

    def _make_weight_matrix(self, data: Ref, rows: Offsets, layout: Layout) -> IndirectMatrix:
        groups = make_offsets((self.conv.groups, self.conv.out_channels))
        return IndirectMatrix(
            data, groups, rows * self.matrix.stride, _list_vector_channels(self.conv.out_channels, layout)
        )

    @property
    def _spans_batch(self) -> bool:
        """Whether the forward and backward_data GEMMs take the rows of many micro-batches."""
        sizes = self.strategy.max_gemm_span, self.dst.descriptor.row_count, 4 * self.matrix.size
        return self._layout is Layout.NHWC and prefers_batch_gemm(*sizes)

    def _emit_image_gemm(
        self,
        context: LoweringContext,
        operands: tuple[IndirectMatrix, IndirectMatrix, IndirectMatrix],
        channel_count: int,
        flops: float,
        bias: IndirectMatrix | None = None,
        relu: bool = False,
    ) -> None:
        """`operands` is (images, weights, result), and the result has `channel_count` channels in a group."""
        images, weights, result = operands
        if self._layout is Layout.HWCN:
            a, b, c = map(transpose_matrix, (weights, images, result))
            initial = transpose_matrix(bias) if bias else None
            emit_gemm(context, a, b, c, initial=initial, is_initial_scalar=True, relu=relu, flops=flops)
            return
        lane_counts = self._get_lane_counts(channel_count)
        for a, c, count in iterate_row_blocks(context, images, result, self._spans_batch):
            initial = bias._replace(rows=c.rows * 0) if bias else None
            emit_gemm(context, a, weights, c, initial=initial, lane_counts=lane_counts, relu=relu, flops=flops * count)

    def emit_convolution(self, context: LoweringContext, dst: Ref) -> None:
        out_channels = self.conv.out_channels
        if self._get_lane_counts(out_channels) is not None:
            emit_fill(context, dst, self.dst.descriptor.size)
        patches = IndirectMatrix(self.padded_src, *self._patches)
        weights = self._make_weight_matrix(self.weights, np.arange(self.matrix.row_count), self._layout)
        result = self._make_image_matrix(dst, self.dst.descriptor, out_channels)
        bias = self._make_weight_matrix(self.biases, patches.rows * 0, self._layout) if self.biases else None
        self._emit_image_gemm(context, (patches, weights, result), out_channels, self.flops, bias, self.has_fused_relu)

    def emit_backward_weights(self, context: LoweringContext, dst_grad: Ref) -> None:
        """Small weights have a gradient for each shard, and large ones a single sum over the batch.

        That sum is made slice by slice in the update if `dst_grad`, which each slice reads, stays in the cache.
        """
        conv = self.conv
        is_nhwc = self._layout is Layout.NHWC
        is_large = self.is_weight_large
        is_grad_cached = 4 * context.micro_batch_count * self.dst.descriptor.size <= L2_BYTES // 2
        if is_large and conv.groups == 1 and (is_grad_cached or not is_nhwc):
            self._defer_backward_weights(context, dst_grad)
            return
        groups, windows, patch = self._patches
        order = np.argsort(patch, kind="stable")  # so that a tile's rows share cache lines
        patches = IndirectMatrix(self.padded_src, groups, patch[order], windows)
        grads = self._make_image_matrix(dst_grad, self.dst.descriptor, conv.out_channels)
        make_result = partial(self._make_weight_matrix, rows=order, layout=self._layout)
        if is_nhwc:
            lane_counts = self._get_lane_counts(conv.out_channels)
            emit_weight_grad(context, self.weight, patches, grads, make_result, is_large, self.flops, lane_counts)
        else:
            weight_grad, add = context.get_partial_grad(self.weight)
            a, b, c = map(transpose_matrix, (grads, patches, make_result(weight_grad)))
            emit_dot_product(context, a, b, c, add, self.flops)

    def _defer_backward_weights(self, context: LoweringContext, dst_grad: Ref) -> None:
        label = context.label
        padded = self.padded_descriptor
        descriptor = self.dst.descriptor.with_layout(Layout.NHWC)
        dst_grad = emit_reorder(context, dst_grad, self.dst.descriptor, Layout.NHWC)
        src_samples = padded.get_slot_offsets(self.padded_src, context.micro_batch_count).samples
        dst_samples = descriptor.get_slot_offsets(dst_grad, context.micro_batch_count).samples
        windows = make_offsets(src_samples, self.conv.get_window_offsets(padded))
        pixels = make_offsets(dst_samples, (descriptor.pixel_count, descriptor.pixel_stride))

        def emit_rows(rows: range, weight_grad: Ref, add: bool) -> None:
            context.label = label
            patches = IndirectMatrix(self.padded_src, ZERO_OFFSET, self._patches[2][rows.start : rows.stop], windows)
            flops = self.flops * context.micro_batch_count * len(rows) / self.matrix.row_count
            if len(windows) == 1:
                arguments = patches, dst_grad, weight_grad, self.matrix.stride, add
                cycles = estimate_streaming_cycles(len(rows) * self.matrix.stride)
                context.emit(outer_product, *arguments, item_count=len(rows), cycles=cycles, flops=flops)
            else:
                grads = self._make_image_matrix(dst_grad, descriptor, self.conv.out_channels, pixels)
                result = self._make_weight_matrix(weight_grad, np.arange(len(rows)), Layout.NHWC)
                emit_gemm(context, patches, grads, result, initial=result if add else None, flops=flops)

        context.deferred_grads[self.weight].append(DeferredGrad(emit_rows, SLICE_ROW_MULTIPLE))

    def prefers_dot_product(self, context: LoweringContext) -> bool:
        """For backward_data in NHWC. The GEMM needs transposed weights, which few pixels do not amortise, and few
        input channels leave most of its lanes empty."""
        conv = self.conv
        if self._layout is Layout.HWCN or conv.groups > 1:
            return False
        m = self.src.descriptor.row_count * context.micro_batch_count
        gemm_cycles = estimate_cycles(m, count_vectors(conv.in_channels), conv.tap_count * conv.out_channels)
        dot_product_cycles = estimate_cycles(
            m, conv.in_channels, conv.tap_count * count_vectors(conv.out_channels), True
        )
        return m * LANES < conv.tap_count * self.matrix.stride or dot_product_cycles < gemm_cycles

    def _prepare_backward_weights(
        self, context: LoweringContext, is_dot_product: bool
    ) -> tuple[Ref, int, int, Offsets]:
        """The weights for backward_data: their buffer, tap stride, output channel stride and input channel offsets."""
        conv = self.conv
        stride = self.matrix.stride
        if self._layout is Layout.HWCN or is_dot_product:
            return self.weights, stride, 1, make_offsets((conv.in_channels, conv.tap_count * stride))
        out_stride = round_up_to_lanes(conv.in_channels)
        tap_stride = stride * out_stride
        weights = context.allocate_persistent(conv.tap_count * tap_stride)
        src_rows = StridedRows(self.weights, conv.tap_count * stride, stride)
        dst_rows = StridedRows(weights, out_stride, tap_stride)
        with context.prepacking():
            emit_transpose(
                context, src_rows, dst_rows, conv.tap_count, conv.in_channels, stride, out_stride, is_cached=False
            )
        return weights, tap_stride, out_stride, _list_vector_channels(conv.in_channels, Layout.NHWC)

    def emit_backward_data(self, context: LoweringContext, dst_grad: Ref, src_grad: Ref) -> None:
        conv = self.conv
        descriptor = self.src.descriptor
        is_dot_product = self.prefers_dot_product(context)
        skips_pixels = any(get_span(axis.kernel_size, axis.dilation) < axis.stride for axis in conv.axes)
        if is_dot_product or skips_pixels or self._get_lane_counts(conv.in_channels) is not None:
            emit_fill(context, src_grad, descriptor.size)
        weights, tap_stride, out_stride, in_offsets = self._prepare_backward_weights(context, is_dot_product)
        out_channels = np.arange(0, conv.out_channels, LANES if is_dot_product else 1)
        groups = make_offsets((conv.groups, conv.out_channels))

        def estimate_gather_cycles(pixel_count: int, tap_count: int) -> float:
            m, n = descriptor.image_count * pixel_count, len(in_offsets)
            if self._layout is Layout.HWCN:
                m, n = n, m
            return conv.groups * estimate_cycles(m, n, tap_count * len(out_channels), is_dot_product)

        dst_grad, padded, gathers = plan_gathers(context, conv, dst_grad, self.dst.descriptor, estimate_gather_cycles)
        gathers = [gather for gather in gathers if len(gather.taps) or not skips_pixels]
        with context.independent_calls():
            for gather in gathers:
                grads = IndirectMatrix(
                    dst_grad,
                    groups * padded.channel_stride,
                    padded.repeat_over_images(gather.dst_offsets),
                    make_offsets(gather.tap_offsets, out_channels * padded.channel_stride),
                )
                weight_rows = make_offsets(gather.taps * tap_stride, out_channels * out_stride)
                taps = IndirectMatrix(weights, groups * out_stride, weight_rows, in_offsets)
                pixels = descriptor.repeat_over_images(gather.src_offsets)
                result = self._make_image_matrix(src_grad, descriptor, conv.in_channels, pixels)
                flops = self.flops / len(gathers)
                if is_dot_product:
                    result = result._replace(columns=np.arange(conv.in_channels))
                    for a, c, count in iterate_row_blocks(context, grads, result, self._spans_batch):
                        emit_dot_product(context, a, taps, c, False, flops * count)
                else:
                    self._emit_image_gemm(context, (grads, taps, result), conv.in_channels, flops)
