"""Locally connected layers: each output pixel is a group of the GEMM, with weights of its own."""

import numpy as np

from fastconv.compiler.batch_gemm import emit_weight_grad
from fastconv.compiler.context import LoweringContext
from fastconv.compiler.gemm import emit_dot_product, emit_gemm, transpose_matrix
from fastconv.compiler.lowering.conv_base import Convolution
from fastconv.compiler.primitives import emit_fill
from fastconv.compiler.program import Ref, make_offsets
from fastconv.compiler.tensor import Layout
from fastconv.microkernels.gemm import IndirectMatrix
from fastconv.microkernels.reorder import StridedRows
from fastconv.runtime.cpu import LANES


class LocalConvolution(Convolution):
    """The input is padded already. Weights are stored as (pixel, in_channels, taps, out_channels)."""

    src_layout = Layout.NHWC
    shares_weights = False

    @property
    def _width(self) -> int:
        return self.dst.descriptor.padded_channels

    def _make_patch_matrix(self, data: Ref) -> IndirectMatrix:
        """(sample, patch) for each output pixel."""
        descriptor = self.src.descriptor
        samples = make_offsets((descriptor.image_count, descriptor.image_size))
        patch = make_offsets((self.conv.in_channels, 1), self.conv.get_tap_offsets(descriptor))
        return IndirectMatrix(data, self.conv.get_window_offsets(descriptor), samples, patch)

    def _make_dst_matrix(self, data: Ref) -> IndirectMatrix:
        """(sample, channel) for each output pixel."""
        descriptor = self.dst.descriptor
        pixels = make_offsets((descriptor.pixel_count, self._width))
        samples = make_offsets((descriptor.image_count, descriptor.image_size))
        return IndirectMatrix(data, pixels, samples, np.arange(0, self._width, LANES))

    def _make_weight_matrix(self, data: Ref) -> IndirectMatrix:
        """(patch, channel) for each output pixel."""
        patch_size = self.conv.in_channels * self.conv.tap_count
        pixels = make_offsets((self.conv.window_count, patch_size * self._width))
        return IndirectMatrix(data, pixels, make_offsets((patch_size, self._width)), np.arange(0, self._width, LANES))

    def emit_convolution(self, context: LoweringContext, dst: Ref) -> None:
        result = self._make_dst_matrix(dst)
        bias = result._replace(data=self.biases, rows=result.rows * 0) if self.biases else None
        patches = self._make_patch_matrix(self.padded_src)
        weights = self._make_weight_matrix(self.weights)
        emit_gemm(context, patches, weights, result, initial=bias, relu=self.has_fused_relu, flops=self.flops)

    def emit_backward_bias(self, context: LoweringContext, dst_grad: Ref) -> None:
        descriptor = self.dst.descriptor
        context.add_bias_grad(
            self.bias, StridedRows(dst_grad, descriptor.image_size), descriptor.image_count, descriptor
        )

    def emit_backward_weights(self, context: LoweringContext, dst_grad: Ref) -> None:
        patches = transpose_matrix(self._make_patch_matrix(self.padded_src))
        grads = self._make_dst_matrix(dst_grad)
        emit_weight_grad(
            context, self.weight, patches, grads, self._make_weight_matrix, self.is_weight_large, self.flops
        )

    def emit_backward_data(self, context: LoweringContext, dst_grad: Ref, src_grad: Ref) -> None:
        """One tap at a time, so that no two groups add to one pixel."""
        conv = self.conv
        emit_fill(context, src_grad, self.src.descriptor.size)
        grads = self._make_dst_matrix(dst_grad)
        weights = transpose_matrix(self._make_weight_matrix(self.weights))
        patches = self._make_patch_matrix(src_grad)
        for tap in range(conv.tap_count):
            tap_weights, result = (x._replace(columns=x.columns[tap :: conv.tap_count]) for x in (weights, patches))
            emit_dot_product(context, grads, tap_weights, result, True, self.flops / conv.tap_count)
