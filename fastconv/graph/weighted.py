"""Layers with a weight tensor: dense, convolution, locally connected and RBF."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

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
    validate_int,
)
from fastconv.graph.onnx_writer import OnnxOperands, OnnxWriter
from fastconv.graph.padding import COPYING_MODES, check_margins, emit_onnx_padding
from fastconv.graph.parameter import INIT_BOUNDS, Parameter, Shape, make_constant_initializer, make_uniform_initializer
from fastconv.graph.window import (
    Padding,
    Sizes,
    get_margins,
    get_onnx_window_attributes,
    make_window_axes,
    parse_padding,
    validate_per_axis,
)
from fastconv.planning.geometry import WindowAxis

WEIGHTED_SETTINGS = {"bias": "bias", "init": "init"}
FILTER_SETTINGS = {
    **WEIGHTED_SETTINGS,
    "filters": "filters",
    "kernel_size": "kernel_size",
    "stride": "stride",
    "padding": "padding",
    "dilation": "dilation",
}
CONV_SETTINGS = {**FILTER_SETTINGS, "groups": "groups", "connections": "connections", "padding_mode": "padding_mode"}


@dataclass(eq=False, kw_only=True)
class Weighted(Layer):
    """`init` selects the bound of the uniform initializer: "pytorch", "lecun", "he", or "paper" (2.4 / fan-in)."""

    bias: bool = True
    init: str = "pytorch"

    has_init_scheme = True

    def check(self) -> None:
        self.bias = validate_bool("bias", self.bias)
        if not isinstance(self.init, str) or self.init not in INIT_BOUNDS:
            raise FastconvError(f"init must be one of {', '.join(INIT_BOUNDS)}, not {self.init!r}")

    def _declare_weight_and_bias(
        self, weight_shape: Shape, bias_shape: Shape, fan_in: ArrayLike, mask: NDArray[np.bool_] | None = None
    ) -> dict[str, Parameter]:
        initializer = make_uniform_initializer(self.init, fan_in)
        parameters = {"weight": Parameter(weight_shape, initializer, mask=mask)}
        if self.bias:
            bias_initializer = make_constant_initializer(0.0) if self.init in ("lecun", "he") else initializer
            parameters["bias"] = Parameter(bias_shape, bias_initializer)
        return parameters

    def connection_count(self, shape: Shape) -> int:
        return sum(parameter.weight_count for parameter in self.parameters.values())


@register_layer("Dense", {**WEIGHTED_SETTINGS, "units": "units", "per_pixel": "per_pixel", "transposed": "transposed"})
@dataclass(eq=False)
class Dense(Weighted):
    """(features,) -> (units,). The weight is (units, features).

    With `per_pixel`, it maps the channels of each pixel, as a 1x1 convolution does: (C, ...) -> (units, ...).
    With `transposed`, the weight is (features, units), so a decoder can be tied to its encoder.
    """

    units: int
    _: KW_ONLY
    per_pixel: bool = False
    transposed: bool = False

    def check(self) -> None:
        super().check()
        self.units = validate_int("units", self.units)
        self.per_pixel = validate_bool("per_pixel", self.per_pixel)
        self.transposed = validate_bool("transposed", self.transposed)

    def output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes[0]) != 1 and not self.per_pixel:
            raise ShapeError(f"expected samples of (features,), not of rank {len(shapes[0])}; put Flatten() before it")
        return (self.units, *shapes[0][1:])

    def declare(self, shape: Shape) -> dict[str, Parameter]:
        weight_shape = (shape[0], self.units) if self.transposed else (self.units, shape[0])
        return self._declare_weight_and_bias(weight_shape, (self.units,), float(shape[0]))

    def connection_count(self, shape: Shape) -> int:
        return super().connection_count(shape) * math.prod(shape[1:])

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        weight, *bias = operands.parameters.values()
        if self.transposed:
            weight = writer.add_node("Transpose", weight)
        if spatial_rank := len(operands.input_shape) - 1:
            return writer.add_node(
                "Conv", operands.input, writer.add_reshape(weight, (0, 0) + (1,) * spatial_rank), *bias
            )
        return writer.add_node("Gemm", operands.input, weight, *bias, transB=1)


@dataclass(eq=False)
class Filters(Weighted):
    """Weights in a sliding window.

    `padding` is a number, one or a pair for each axis, "same", "valid", or in 1-D "causal", which pads only the past.
    """

    filters: int
    kernel_size: Sizes
    _: KW_ONLY
    stride: Sizes = 1
    padding: Padding = 0
    dilation: Sizes = 1

    rank: ClassVar[int] = 2

    def check(self) -> None:
        super().check()
        self.filters = validate_int("filters", self.filters)
        self.kernel_size = validate_per_axis("kernel_size", self.kernel_size, self.rank)
        self.stride = validate_per_axis("stride", self.stride, self.rank)
        self.dilation = validate_per_axis("dilation", self.dilation, self.rank)
        self.padding = parse_padding(self.padding, self.rank)

    def get_axes(self, shape: Shape) -> tuple[WindowAxis, ...]:
        return make_window_axes(shape, self.kernel_size, self.stride, self.dilation, self.padding)

    def output_shape(self, *shapes: Shape) -> Shape:
        return (self.filters, *(axis.output_size for axis in self.get_axes(shapes[0])))


@dataclass(eq=False, kw_only=True)
class Conv(Filters):
    """`connections` lists each filter's input channels, or is a (filters, channels) array of booleans.

    `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    """

    groups: int = 1
    connections: Setting = None
    padding_mode: str = "zeros"

    @property
    def spatial_locality(self) -> SpatialLocality:  # type: ignore[override]
        return SpatialLocality.GLOBAL if self.padding_mode == "circular" else SpatialLocality.LOCAL

    def check(self) -> None:
        super().check()
        validate_choice("padding_mode", self.padding_mode, ("zeros", *COPYING_MODES))
        self.groups = validate_int("groups", self.groups)
        if self.filters % self.groups:
            raise FastconvError(f"groups={self.groups} must divide filters={self.filters}")
        if self.connections is None:
            return
        if self.groups != 1:
            raise FastconvError(f"give groups={self.groups} or connections, not both")
        self.connections = _parse_connections(self.connections, self.filters)

    def output_shape(self, *shapes: Shape) -> Shape:
        margins = get_margins(self.get_axes(shapes[0]))
        check_margins(self.padding_mode, shapes[0][1:], margins)
        return super().output_shape(*shapes)

    def declare(self, shape: Shape) -> dict[str, Parameter]:
        channels = shape[0]
        kernel_size = tuple(axis.kernel_size for axis in self.get_axes(shape))
        check_groups(self.groups, channels)
        weight_shape = (self.filters, channels // self.groups, *kernel_size)
        if self.connections is None:
            return self._declare_weight_and_bias(weight_shape, (self.filters,), float(math.prod(weight_shape[1:])))
        if (max_channel := max(map(max, self.connections))) >= channels:
            raise ShapeError(f"connections has the channel index {max_channel}, but there are only {channels} channels")
        mask = np.zeros(weight_shape[:2] + (1,) * self.rank, bool)
        for row, indices in zip(mask, self.connections, strict=True):
            row[list(indices)] = True
        fan_in = [len(indices) * math.prod(kernel_size) for indices in self.connections]
        return self._declare_weight_and_bias(weight_shape, (self.filters,), fan_in, mask)

    def connection_count(self, shape: Shape) -> int:
        return super().connection_count(shape) * math.prod(self.output_shape(shape)[1:])

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        """Absent connections are zeros in the weight."""
        x = operands.input
        axes = self.get_axes(operands.input_shape)
        window = get_onnx_window_attributes(axes)
        if self.padding_mode != "zeros":
            x = emit_onnx_padding(writer, operands, self.padding_mode, get_margins(axes))
            del window["pads"]
        return writer.add_node(
            "Conv", x, *operands.parameters.values(), group=self.groups, dilations=self.dilation, **window
        )


@register_layer("Conv2D", CONV_SETTINGS)
class Conv2D(Conv):
    """(C, H, W) -> (filters, H', W'). The weight is (filters, C / groups, kh, kw)."""


@register_layer("Conv1D", CONV_SETTINGS)
class Conv1D(Conv):
    """(C, T) -> (filters, T'). The weight is (filters, C / groups, k)."""

    rank = 1


@register_layer("LocallyConnected2D", FILTER_SETTINGS)
class LocallyConnected2D(Filters):
    """Conv2D without weight sharing. The weight is (filters, H', W', C, kh, kw) and the bias (filters, H', W')."""

    def declare(self, shape: Shape) -> dict[str, Parameter]:
        output_shape = self.output_shape(shape)
        patch_shape = (shape[0], *(axis.kernel_size for axis in self.get_axes(shape)))
        return self._declare_weight_and_bias(output_shape + patch_shape, output_shape, float(math.prod(patch_shape)))

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        """Gather the patches into (N, C, H', kh, W', kw), and contract each with its own weights."""
        height, width = self.get_axes(operands.input_shape)
        x = writer.add_pad(operands.input, get_margins((height, width)))
        for axis_index, axis in (3, width), (2, height):
            taps = np.arange(axis.output_size)[:, None] * axis.stride + np.arange(axis.kernel_size) * axis.dilation
            x = writer.add_node("Gather", x, writer.add_int64_constant(taps), axis=axis_index)
        y = writer.add_node("Einsum", x, operands.parameters["weight"], equation="nchiwj,fhwcij->nfhw")
        return writer.add_node("Add", y, operands.parameters["bias"]) if self.bias else y


@register_layer("RBF", {"units": "units", "centres": "centres"})
@dataclass(eq=False)
class RBF(Layer):
    """Squared distances to `units` centres, along the first axis: (C, ...) -> (units, ...). The nearest is predicted.

    `centres` is (units, C); the default is random codes of +-1. They stay fixed unless `trainable=True`.
    """

    units: int
    centres: Setting = None
    _: KW_ONLY
    trainable: bool = False

    spatial_locality = SpatialLocality.LOCAL
    weight_layout = WeightLayout.ROW_MAJOR
    outputs_distances = True

    def check(self) -> None:
        self.units = validate_int("units", self.units)
        if self.centres is not None:
            self.centres = np.array(self.centres, np.float32)
            if self.centres.ndim < 2 or len(self.centres) != self.units:
                raise ShapeError(f"centres must be ({self.units}, features), not {self.centres.shape}")
            self.centres = self.centres.reshape(self.units, -1)
            self.centres.flags.writeable = False  # the parameter holds the values that the model uses

    def config(self) -> dict[str, Setting]:
        return {**super().config(), "centres": None}  # they are stored with the weights

    def output_shape(self, *shapes: Shape) -> Shape:
        if self.centres is not None and self.centres.shape[1] != shapes[0][0]:
            raise ShapeError(f"its centres have {self.centres.shape[1]} features, not {shapes[0][0]}")
        return (self.units, *shapes[0][1:])

    def declare(self, shape: Shape) -> dict[str, Parameter]:
        initializer = _sample_random_signs if self.centres is None else make_constant_initializer(self.centres)
        return {"centres": Parameter((self.units, shape[0]), initializer)}

    def connection_count(self, shape: Shape) -> int:
        return self.units * math.prod(shape)

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        """Subtracts before squaring: expanding the square would cause cancellation."""
        channels, *sizes = operands.input_shape
        centres = writer.add_reshape(operands.parameters["centres"], (self.units, channels) + (1,) * len(sizes))
        x = writer.add_node("Unsqueeze", operands.input, writer.add_int64_constant([1]))
        difference = writer.add_node("Sub", x, centres)
        square = writer.add_node("Mul", difference, difference)
        return writer.add_node("ReduceSum", square, writer.add_int64_constant([2]), keepdims=0)


def _parse_connections(connections: Setting, filter_count: int) -> tuple[tuple[int, ...], ...]:
    """The sorted input channel indices of each filter."""
    arrays = [np.asarray(list(row)) for row in connections]
    rows = [(np.flatnonzero(row) if row.dtype == bool else row).tolist() for row in arrays]
    if len(rows) != filter_count or not all(row and len(set(row)) == len(row) for row in rows):
        raise FastconvError(
            f"connections must list one or more distinct input channels for all {filter_count} filters, "
            f"not {rows!r:.200}"
        )
    return tuple(tuple(sorted(validate_int("each index in connections", index, 0) for index in row)) for row in rows)


def _sample_random_signs(rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
    return rng.choice([-1.0, 1.0], shape)
