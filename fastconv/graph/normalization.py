"""Layers that scale and shift each channel, by statistics or by constants."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from fastconv.errors import FastconvError, ShapeError
from fastconv.graph.layer import (
    Layer,
    Setting,
    SpatialLocality,
    WeightLayout,
    check_groups,
    register_layer,
    validate_bool,
    validate_choice,
    validate_float,
    validate_int,
)
from fastconv.graph.onnx_writer import OnnxOperands, OnnxWriter
from fastconv.graph.parameter import FLOAT32_MAX, Parameter, Shape, make_constant_initializer

NORMALIZATION_SETTINGS = {"eps": "eps", "affine": "affine"}


def _emit_onnx_affine(writer: OnnxWriter, x: str, operands: OnnxOperands) -> str:
    """Apply the parameters `weight` and `bias`, where they exist, to each channel."""
    shape = (-1,) + (1,) * (len(operands.input_shape) - 1)
    for role, operator in ("weight", "Mul"), ("bias", "Add"):
        if role in operands.parameters:
            x = writer.add_node(operator, x, writer.add_reshape(operands.parameters[role], shape))
    return x


@dataclass(eq=False, kw_only=True)
class Normalization(Layer):
    """(x - mean) / sqrt(variance + eps), and if `affine` a learned weight and bias for each channel."""

    eps: float = 1e-5
    affine: bool = True

    min_eps: ClassVar[float] = 1e-20  # an empty slot of a batch has no variance

    def check(self) -> None:
        self.eps = validate_float("eps", self.eps, self.min_eps)
        self.affine = validate_bool("affine", self.affine)

    def declare(self, shape: Shape) -> dict[str, Parameter]:
        initial_values = {"weight": 1.0, "bias": 0.0} if self.affine else {}
        return {role: Parameter(shape[:1], make_constant_initializer(value)) for role, value in initial_values.items()}


@register_layer("BatchNorm", {**NORMALIZATION_SETTINGS, "momentum": "momentum", "statistics": "statistics"})
@dataclass(eq=False, kw_only=True)
class BatchNorm(Normalization):
    """Normalise each channel over the batch, with PyTorch's running statistics and its meaning of `momentum`.

    `statistics` is what training uses: "batch", which also updates the running statistics; "running"; or "auto", which
    is "batch" unless the layer is frozen. A batch with a single value for each channel uses the running statistics.
    """

    momentum: float = 0.1
    statistics: str = "auto"

    spatial_locality = SpatialLocality.LOCAL  # in inference
    min_eps = 0.0
    running_statistics = "running_mean", "running_var"
    step_counter_role = "num_batches_tracked"

    def check(self) -> None:
        super().check()
        self.momentum = validate_float("momentum", self.momentum, 0.0, 1.0)
        validate_choice("statistics", self.statistics, ("auto", "batch", "running"))

    @property
    def updates_statistics(self) -> bool:
        return self.trainable if self.statistics == "auto" else self.statistics == "batch"

    def declare(self, shape: Shape) -> dict[str, Parameter]:
        return super().declare(shape) | {
            "running_mean": Parameter(shape[:1], make_constant_initializer(0.0), learned=False),
            "running_var": Parameter(shape[:1], make_constant_initializer(1.0), learned=False),
            "num_batches_tracked": Parameter((), make_constant_initializer(0), learned=False, dtype=np.int64),
        }

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        constants = [] if self.affine else [np.full(operands.input_shape[0], value) for value in (1, 0)]
        inputs = [operands.input, *map(writer.add_constant, constants), *operands.parameters.values()]
        return writer.add_node("BatchNormalization", *inputs, epsilon=self.eps, momentum=1 - self.momentum)


@register_layer("GroupNorm", {**NORMALIZATION_SETTINGS, "groups": "groups"})
@dataclass(eq=False)
class GroupNorm(Normalization):
    """Normalise each sample over `groups` groups of consecutive channels, with all their pixels."""

    groups: int = 32

    def check(self) -> None:
        super().check()
        self.groups = validate_int("groups", self.groups)

    def output_shape(self, *shapes: Shape) -> Shape:
        check_groups(self.groups, shapes[0][0])
        return shapes[0]

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        shape = operands.input_shape
        grouped = writer.add_reshape(operands.input, (0, self.groups, math.prod(shape) // self.groups))
        identity = [writer.add_constant(np.full(self.groups, value)) for value in (1, 0)]
        normalized = writer.add_node("InstanceNormalization", grouped, *identity, epsilon=self.eps)
        return _emit_onnx_affine(writer, writer.add_reshape(normalized, (0, *shape)), operands)


@register_layer("LayerNorm", NORMALIZATION_SETTINGS)
class LayerNorm(Normalization):
    """Normalise the features of each sample, or the channels of each pixel, as ConvNeXt and Keras do."""

    spatial_locality = SpatialLocality.LOCAL

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        centred = writer.add_node("Sub", operands.input, writer.add_node("ReduceMean", operands.input, axes=[1]))
        variance = writer.add_node("ReduceMean", writer.add_node("Mul", centred, centred), axes=[1])
        deviation = writer.add_node("Sqrt", writer.add_node("Add", variance, writer.add_constant(self.eps)))
        return _emit_onnx_affine(writer, writer.add_node("Div", centred, deviation), operands)


@register_layer(
    "ScaleShift",
    {
        "scale": "scale",
        "shift": "shift",
        "learn_scale": "learn_scale",
        "learn_shift": "learn_shift",
        "parameter_shape": "parameter_shape",
    },
)
@dataclass(eq=False)
class ScaleShift(Layer):
    """x * scale + shift, each one number or one for each channel.

    They are constants. `learn_scale` and `learn_shift` make them the initial values of the parameters `weight` and
    `bias`, which have the shape (C,), or another `parameter_shape` of C values such as (C, 1, 1).
    """

    scale: Setting = 1.0
    shift: Setting = 0.0
    _: KW_ONLY
    learn_scale: bool = False
    learn_shift: bool = False
    parameter_shape: Shape | None = None

    weight_layout = WeightLayout.FLAT

    @property
    def spatial_locality(self) -> SpatialLocality:  # type: ignore[override]
        is_uniform = isinstance(self.scale, float) and isinstance(self.shift, float) and not self.parameters
        return SpatialLocality.ELEMENTWISE if is_uniform else SpatialLocality.LOCAL

    @property
    def construction_settings(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("name", *["scale"] * self.learn_scale, *["shift"] * self.learn_shift)

    def check(self) -> None:
        self.scale = _parse_channel_values("scale", self.scale)
        self.shift = _parse_channel_values("shift", self.shift)
        self.learn_scale = validate_bool("learn_scale", self.learn_scale)
        self.learn_shift = validate_bool("learn_shift", self.learn_shift)
        if self.parameter_shape is not None:
            self.parameter_shape = tuple(validate_int("each of parameter_shape", size) for size in self.parameter_shape)

    def output_shape(self, *shapes: Shape) -> Shape:
        channels = shapes[0][0]
        for name, values in ("scale", self.scale), ("shift", self.shift):
            if np.size(values) not in (1, channels):
                raise ShapeError(f"{name} needs one value or {channels}, not {np.size(values)}")
        if self.parameter_shape is not None and math.prod(self.parameter_shape) != channels:
            raise ShapeError(f"parameter_shape={self.parameter_shape} must hold {channels} values")
        return shapes[0]

    def declare(self, shape: Shape) -> dict[str, Parameter]:
        parameter_shape = shape[:1] if self.parameter_shape is None else self.parameter_shape
        candidates = ("weight", self.scale, self.learn_scale), ("bias", self.shift, self.learn_shift)
        return {
            role: Parameter(parameter_shape, make_constant_initializer(np.resize(values, parameter_shape)))
            for role, values, is_learned in candidates
            if is_learned
        }

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        names = dict(operands.parameters)
        for role, values, identity in ("weight", self.scale, 1.0), ("bias", self.shift, 0.0):
            if role not in names and values != identity:
                names[role] = writer.add_constant(values)
        return _emit_onnx_affine(writer, operands.input, operands._replace(parameters=names))


def _parse_channel_values(name: str, values: Setting) -> float | tuple[float, ...]:
    """One number, or a tuple of several."""
    items = tuple(validate_float(name, item, -FLOAT32_MAX, FLOAT32_MAX) for item in np.ravel(values).tolist())
    if np.squeeze(values).ndim > 1 or not items:
        raise FastconvError(f"{name} must be one number or one for each channel, not of shape {np.shape(values)}")
    return items[0] if len(items) == 1 else items
