"""Layers that select or rearrange the elements of a sample."""

import math
from dataclasses import KW_ONLY, dataclass

from fastconv.errors import FastconvError, ShapeError
from fastconv.graph.layer import Layer, SpatialLocality, check_groups, register_layer, validate_int
from fastconv.graph.onnx_writer import OnnxOperands, OnnxWriter
from fastconv.graph.parameter import Shape

MIN_INDEX = -(2**31) + 1


@register_layer("Reshape", {"shape": "shape"})
@dataclass(eq=False)
class Reshape(Layer):
    """A sample's values, in row-major order, as `shape`. It has one to three sizes, of which one may be -1."""

    shape: Shape

    def check(self) -> None:
        if not isinstance(self.shape, tuple | list) or not 1 <= len(self.shape) <= 3:
            raise FastconvError(f"shape must be (features,), (C, T) or (C, H, W), not {self.shape!r}")
        self.shape = tuple(validate_int("each size of shape", size, -1) for size in self.shape)
        if 0 in self.shape or self.shape.count(-1) > 1:
            raise FastconvError(f"shape must have positive sizes and at most one -1, not {self.shape}")

    def output_shape(self, *shapes: Shape) -> Shape:
        value_count = math.prod(shapes[0])
        shape = tuple(value_count // -math.prod(self.shape) if size == -1 else size for size in self.shape)
        if math.prod(shape) != value_count:
            raise ShapeError(f"its {value_count} values do not fill shape={self.shape}")
        return shape

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_reshape(operands.input, (0, *self.output_shape(operands.input_shape)))


@register_layer("Permute", {"axes": "axes"})
@dataclass(eq=False)
class Permute(Layer):
    """Transpose a sample, whose axes count from 0: `Permute((1, 0))` turns (T, C) into (C, T)."""

    axes: tuple[int, ...]

    def check(self) -> None:
        if not isinstance(self.axes, tuple | list) or set(self.axes) != set(range(len(self.axes))):
            raise FastconvError(f"axes must list each axis of a sample once, counting from 0, not {self.axes!r}")
        self.axes = tuple(map(int, self.axes))

    def output_shape(self, *shapes: Shape) -> Shape:
        if len(self.axes) != len(shapes[0]):
            raise ShapeError(f"axes={self.axes} needs samples of rank {len(self.axes)}")
        return tuple(shapes[0][axis] for axis in self.axes)

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Transpose", operands.input, perm=[0, *(axis + 1 for axis in self.axes)])


@register_layer("Slice", {"start": "start", "stop": "stop", "step": "step", "axis": "axis"})
@dataclass(eq=False)
class Slice(Layer):
    """Python's `start:stop:step` along one axis of a sample, by default its channels."""

    start: int | None = None
    stop: int | None = None
    step: int = 1
    _: KW_ONLY
    axis: int = 0

    @property
    def spatial_locality(self) -> SpatialLocality:  # type: ignore[override]
        return SpatialLocality.LOCAL if self.axis == 0 else SpatialLocality.GLOBAL

    def check(self) -> None:
        self.start = None if self.start is None else validate_int("start", self.start, MIN_INDEX)
        self.stop = None if self.stop is None else validate_int("stop", self.stop, MIN_INDEX)
        self.step = validate_int("step", self.step, MIN_INDEX)
        self.axis = validate_int("axis", self.axis, -3)
        if not self.step:
            raise FastconvError("step must not be 0")

    def get_indices(self, shape: Shape) -> tuple[int, range]:
        """The axis, counted from 0, and the indices that are selected along it."""
        if not -len(shape) <= self.axis < len(shape):
            raise ShapeError(f"axis={self.axis} is not an axis of a sample; they count from 0, the channels")
        indices = range(shape[self.axis])[self.start : self.stop : self.step]
        if not indices:
            raise ShapeError(f"{self.start}:{self.stop}:{self.step} selects none of {shape[self.axis]} positions")
        return self.axis % len(shape), indices

    def output_shape(self, *shapes: Shape) -> Shape:
        axis, indices = self.get_indices(shapes[0])
        return (*shapes[0][:axis], len(indices), *shapes[0][axis + 1 :])

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        axis, indices = self.get_indices(operands.input_shape)
        stop = MIN_INDEX if indices.stop < 0 else indices.stop
        bounds = [writer.add_int64_constant([value]) for value in (indices.start, stop, axis + 1, indices.step)]
        return writer.add_node("Slice", operands.input, *bounds)


@register_layer("ChannelShuffle", {"groups": "groups"})
@dataclass(eq=False)
class ChannelShuffle(Layer):
    """Interleave `groups` groups of consecutive channels, as ShuffleNet does."""

    groups: int

    spatial_locality = SpatialLocality.LOCAL

    def check(self) -> None:
        self.groups = validate_int("groups", self.groups)

    def output_shape(self, *shapes: Shape) -> Shape:
        check_groups(self.groups, shapes[0][0])
        return shapes[0]

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        channels, *sizes = operands.input_shape
        grouped = writer.add_reshape(operands.input, (0, self.groups, channels // self.groups, *sizes))
        shuffled = writer.add_node("Transpose", grouped, perm=[0, 2, 1, *range(3, 3 + len(sizes))])
        return writer.add_reshape(shuffled, (0, channels, *sizes))
