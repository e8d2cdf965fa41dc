"""The start of every program: samples from the caller's array, augmented and preprocessed."""

import math

import numpy as np
from numpy.typing import NDArray

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy
from fastconv.compiler.primitives import emit_affine, estimate_streaming_cycles
from fastconv.compiler.program import Buffer, MemorySpace, Ref, round_up_to_lanes
from fastconv.compiler.request import InputConfig
from fastconv.compiler.tensor import Layout, get_image_dims
from fastconv.errors import FastconvError, LimitError, ShapeError
from fastconv.graph import Augmentation, Node
from fastconv.microkernels import samples
from fastconv.microkernels.samples import WARP_MARGIN, ImageDims, Jitter

MAX_WARPED_PIXELS = 1 << 24  # their offsets must be exact in float32


def _make_gaussian_basis(size: int, smoothness: float) -> NDArray[np.float64]:
    """(size, knots): turns independent noise at the knots into a smooth field of the same variance."""
    knots = np.linspace(0, size - 1, min(math.ceil((size - 1) / (1.5 * smoothness)) + 1, 256))
    sigma = max(smoothness, size / 384)
    weights = np.exp(-0.5 * ((np.arange(size)[:, None] - knots) / sigma) ** 2)
    return weights / np.linalg.norm(weights, axis=1, keepdims=True)


class GatherSamples(Operation):
    def __init__(self, node: Node, strategy: Strategy, config: InputConfig, port: int) -> None:
        super().__init__(node, (), strategy)
        self.config = config
        self.port = port

    def select_dst_layout(self) -> Layout:
        return Layout.NCHW

    def emit_forward(self, context: LoweringContext) -> Ref:
        augmentation = self.config.augmentation or Augmentation()
        shape = self.config.spec.shape
        if len(shape) == 1 and (augmentation.needs_interpolation or augmentation.shift or augmentation.flip):
            raise FastconvError(f"augmentation needs images or series, and these samples are flat, of shape {shape}")
        if augmentation.needs_interpolation:
            dst = self._emit_warp(context, augmentation)
        else:
            shift = int(augmentation.shift)
            jitter = Jitter(shift * (self.dst.dims.height > 1), shift, augmentation.flip)
            dst = self._emit_gather(context, self.dst.dims, jitter)
        self._emit_preprocessing(context, dst)
        return dst

    def _emit_gather(self, context: LoweringContext, dst_dims: ImageDims, jitter: Jitter) -> Ref:
        dtype, shape, (sample_stride, *strides) = self.config.spec
        src_dims = get_image_dims(shape)
        src_strides = ImageDims(strides[0], strides[1] if len(strides) == 3 else 0, strides[-1])
        if (
            src_dims.channels != dst_dims.channels
            or src_dims.height > dst_dims.height
            or src_dims.width > dst_dims.width
        ):
            raise ShapeError(f"raw samples of shape {shape} do not fit in the input {self.node.shape}")
        is_contiguous = strides == [math.prod(shape[axis + 1 :]) for axis in range(len(strides))]
        if is_contiguous and src_dims == dst_dims and not any(jitter):  # copied as one row
            src_dims = dst_dims = ImageDims(1, 1, math.prod(shape))
            src_strides = ImageDims(0, 0, 1)
        sample_count = context.micro_batch_size
        size = sample_count * math.prod(dst_dims)
        data = Ref(Buffer(0, MemorySpace.SAMPLES, port=self.port))
        source = samples.SampleSource(context.sample_indices, context.random_keys, sample_stride, src_dims, src_strides)
        dst = context.allocate_temporary(size)
        cycles = estimate_streaming_cycles(size, 4) + 300 * sample_count
        context.emit(
            samples.make_gather(dtype), data, source, dst, dst_dims, jitter, item_count=sample_count, cycles=cycles
        )
        return dst

    def _emit_warp(self, context: LoweringContext, augmentation: Augmentation) -> Ref:
        dims = self.dst.dims
        padded_dims = ImageDims(dims.channels, dims.height + 2 * WARP_MARGIN, dims.width + 2 * WARP_MARGIN)
        if padded_dims.height * padded_dims.width > MAX_WARPED_PIXELS:
            raise LimitError(f"distortions take images of up to {MAX_WARPED_PIXELS:,} pixels, not {self.node.shape}")
        images = self._emit_gather(context, padded_dims, Jitter(flip=augmentation.flip))
        knots = slice(None if augmentation.elastic else 0)
        row_basis = _make_gaussian_basis(dims.height, augmentation.smoothness)[:, knots]
        row_basis = row_basis * augmentation.elastic * math.sqrt(3)  # the noise is uniform in -1..1
        column_basis = _make_gaussian_basis(dims.width, augmentation.smoothness)[:, knots]
        scratch = context.allocate_scratch(2 * row_basis.shape[1] * round_up_to_lanes(dims.width))
        field = samples.ElasticField(row_basis, column_basis.T, row_basis.shape[1], column_basis.shape[1], scratch)
        distortion = samples.Distortion(
            augmentation.shift,
            math.radians(augmentation.rotate),
            augmentation.scale,
            augmentation.squeeze,
            augmentation.shear,
        )
        size = self.dst.descriptor.size
        dst = context.allocate_temporary(size)
        arguments = images, dst, context.random_keys, dims, distortion, field
        context.emit(samples.warp_images, *arguments, item_count=context.micro_batch_size, cycles=5 * size)
        return dst

    def _emit_preprocessing(self, context: LoweringContext, images: Ref) -> None:
        preprocessing = self.config.preprocessing
        if (preprocessing.scale, preprocessing.offset) == (1.0, 0.0):
            return
        descriptor = self.dst.descriptor
        channels = descriptor.channels
        factors = np.ravel(preprocessing.scale), np.ravel(preprocessing.offset)
        if any(len(factor) not in (1, channels) for factor in factors):
            raise ShapeError(
                f"the preprocessing's scale and offset must have 1 or {channels} values each, "
                f"not {len(factors[0])} and {len(factors[1])}"
            )
        scale, offset = (np.resize(f, channels).astype(np.float32).repeat(descriptor.pixel_count) for f in factors)
        emit_affine(context, images, scale, offset, images, descriptor.sample_count, descriptor.image_size)
