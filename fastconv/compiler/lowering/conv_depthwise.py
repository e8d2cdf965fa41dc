"""Depthwise convolution: the GEMM lane by lane, which is the same in NHWC and HWCN.

A GEMM group is one vector of the padded channels in one image. It has one row, and a column for each pixel.
"""

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.gemm import emit_gemm, select_tile
from fastconv.compiler.lowering.conv_backward_data import plan_gathers
from fastconv.compiler.lowering.conv_base import ZERO_OFFSET, Convolution
from fastconv.compiler.primitives import emit_channel_broadcast
from fastconv.compiler.program import Offsets, Ref, make_offsets
from fastconv.compiler.tensor import TensorDescriptor
from fastconv.microkernels.gemm import IndirectMatrix
from fastconv.planning.gemm import DEPTHWISE_TILES
from fastconv.runtime.cpu import LANES


class DepthwiseConvolution(Convolution):
    @property
    def _width(self) -> int:
        return self.src.descriptor.padded_channels

    @property
    def _vector_offsets(self) -> Offsets:
        return make_offsets((self._width // LANES, LANES))

    def _make_image_matrix(
        self, data: Ref, descriptor: TensorDescriptor, rows: Offsets, columns: Offsets
    ) -> IndirectMatrix:
        return IndirectMatrix(data, descriptor.repeat_over_images(self._vector_offsets), rows, columns)

    def _make_weight_matrix(self, data: Ref, columns: Offsets) -> IndirectMatrix:
        groups = make_offsets((self.src.descriptor.image_count, 0), self._vector_offsets)
        return IndirectMatrix(data, groups, ZERO_OFFSET, columns)

    def emit_convolution(self, context: LoweringContext, dst: Ref) -> None:
        conv = self.conv
        padded = self.padded_descriptor
        pixels = make_offsets((conv.window_count, self._width))
        biases = self.biases and emit_channel_broadcast(context, self.biases, padded)
        weights = emit_channel_broadcast(context, self.weights, padded, conv.tap_count)
        emit_gemm(
            context,
            self._make_weight_matrix(weights, make_offsets((conv.tap_count, self._width))),
            self._make_image_matrix(
                self.padded_src, padded, conv.get_tap_offsets(padded), conv.get_window_offsets(padded)
            ),
            self._make_image_matrix(dst, self.dst.descriptor, ZERO_OFFSET, pixels),
            initial=self._make_weight_matrix(biases, pixels * 0) if biases else None,
            relu=self.has_fused_relu,
            is_depthwise=True,
            flops=self.flops,
        )

    def emit_backward_weights(self, context: LoweringContext, dst_grad: Ref) -> None:
        conv = self.conv
        padded = self.padded_descriptor
        vectors = self._vector_offsets
        windows = padded.repeat_over_images(conv.get_window_offsets(padded))
        weight_grad = context.allocate_temporary(conv.tap_count * self._width)
        emit_gemm(
            context,
            IndirectMatrix(dst_grad, vectors, ZERO_OFFSET, make_offsets((len(windows), self._width))),
            IndirectMatrix(self.padded_src, vectors, windows, conv.get_tap_offsets(padded)),
            IndirectMatrix(weight_grad, vectors, ZERO_OFFSET, make_offsets((conv.tap_count, self._width))),
            is_depthwise=True,
            flops=self.flops,
        )
        context.add_channel_grad(self.weight, weight_grad, padded, conv.tap_count)

    def emit_backward_data(self, context: LoweringContext, dst_grad: Ref, src_grad: Ref) -> None:
        descriptor = self.src.descriptor
        weights = emit_channel_broadcast(context, self.weights, descriptor, self.conv.tap_count)
        group_count = descriptor.image_count * len(self._vector_offsets)

        def estimate_cycles(pixel_count: int, tap_count: int) -> float:
            return group_count * select_tile(1, pixel_count, tap_count, DEPTHWISE_TILES)[0]

        dst_grad, padded, gathers = plan_gathers(context, self.conv, dst_grad, self.dst.descriptor, estimate_cycles)
        with context.independent_calls():
            for gather in gathers:
                emit_gemm(
                    context,
                    self._make_weight_matrix(weights, gather.taps * self._width),
                    self._make_image_matrix(dst_grad, padded, gather.tap_offsets, gather.dst_offsets),
                    self._make_image_matrix(src_grad, descriptor, ZERO_OFFSET, gather.src_offsets),
                    is_depthwise=True,
                    flops=self.flops / len(gathers),
                )
