"""Layers that keep the shape of their input: activations and dropout."""

import math
from dataclasses import dataclass

from fastconv.errors import FastconvError
from fastconv.graph.layer import Layer, SpatialLocality, register_layer, validate_choice, validate_float
from fastconv.graph.normalization import BatchNorm  # noqa: F401 (released pickles name it in this module)
from fastconv.graph.onnx_writer import OnnxOperands, OnnxWriter
from fastconv.graph.parameter import FLOAT32_MAX


@register_layer("Sigmoid")
class Sigmoid(Layer):
    """1 / (1 + exp(-x))."""

    spatial_locality = SpatialLocality.ELEMENTWISE
    outputs_probabilities = True

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Sigmoid", operands.input)


@register_layer("Tanh")
class Tanh(Layer):
    """tanh(x)."""

    spatial_locality = SpatialLocality.ELEMENTWISE

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Tanh", operands.input)


@register_layer("ScaledTanh", {"amplitude": "amplitude", "slope": "slope"})
@dataclass(eq=False)
class ScaledTanh(Layer):
    """amplitude * tanh(slope * x). LeNet-5's defaults map +-1 to +-1."""

    amplitude: float = 1.7159
    slope: float = 2 / 3

    spatial_locality = SpatialLocality.ELEMENTWISE

    def check(self) -> None:
        self.amplitude = validate_float("amplitude", self.amplitude, 1e-6)
        self.slope = validate_float("slope", self.slope)

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        scaled = writer.add_node("Mul", operands.input, writer.add_constant(self.slope))
        return writer.add_node("Mul", writer.add_node("Tanh", scaled), writer.add_constant(self.amplitude))


@register_layer("ReLU")
class ReLU(Layer):
    """max(x, 0)."""

    spatial_locality = SpatialLocality.ELEMENTWISE

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Relu", operands.input)


@register_layer("LeakyReLU", {"negative_slope": "negative_slope"})
@dataclass(eq=False)
class LeakyReLU(Layer):
    """x where it is positive, else negative_slope * x."""

    negative_slope: float = 0.01

    spatial_locality = SpatialLocality.ELEMENTWISE

    def check(self) -> None:
        self.negative_slope = validate_float("negative_slope", self.negative_slope, 0.0)

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("LeakyRelu", operands.input, alpha=self.negative_slope)


@register_layer("Clip", {"minimum": "minimum", "maximum": "maximum"})
@dataclass(eq=False)
class Clip(Layer):
    """x limited to minimum..maximum. A bound of None is no limit."""

    minimum: float | None = None
    maximum: float | None = None

    spatial_locality = SpatialLocality.ELEMENTWISE

    @property
    def bounds(self) -> tuple[float, float]:
        return (
            -math.inf if self.minimum is None else self.minimum,
            math.inf if self.maximum is None else self.maximum,
        )

    def check(self) -> None:
        for name in "minimum", "maximum":
            if (bound := getattr(self, name)) is not None:
                setattr(self, name, validate_float(name, bound, -FLOAT32_MAX, FLOAT32_MAX))
        if self.bounds[0] > self.bounds[1]:
            raise FastconvError(f"minimum={self.minimum} must not exceed maximum={self.maximum}")

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Clip", operands.input, *map(writer.add_constant, self.bounds))


@register_layer("ReLU6")
class ReLU6(Layer):
    """x limited to 0..6."""

    spatial_locality = SpatialLocality.ELEMENTWISE

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Clip", operands.input, writer.add_constant(0), writer.add_constant(6))


@register_layer("Hardsigmoid")
class Hardsigmoid(Layer):
    """x / 6 + 1 / 2, limited to 0..1."""

    spatial_locality = SpatialLocality.ELEMENTWISE

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("HardSigmoid", operands.input, alpha=1 / 6, beta=0.5)


@register_layer("Hardswish")
class Hardswish(Layer):
    """x * hardsigmoid(x)."""

    spatial_locality = SpatialLocality.ELEMENTWISE

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Mul", operands.input, Hardsigmoid().emit_onnx(writer, operands))


@register_layer("SiLU")
class SiLU(Layer):
    """x * sigmoid(x), also called swish."""

    spatial_locality = SpatialLocality.ELEMENTWISE

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Mul", operands.input, writer.add_node("Sigmoid", operands.input))


@register_layer("GELU", {"approximate": "approximate"})
@dataclass(eq=False)
class GELU(Layer):
    """x times the normal distribution function of x. `approximate` is "none" or "tanh", as in PyTorch."""

    approximate: str = "none"

    spatial_locality = SpatialLocality.ELEMENTWISE

    def check(self) -> None:
        validate_choice("approximate", self.approximate, ("none", "tanh"))

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        x = operands.input
        if self.approximate == "none":
            sigmoidal = writer.add_node("Erf", writer.add_node("Div", x, writer.add_constant(math.sqrt(2))))
        else:
            cube = writer.add_node("Pow", x, writer.add_constant(3))
            cubic = writer.add_node("Add", x, writer.add_node("Mul", cube, writer.add_constant(0.044715)))
            sigmoidal = writer.add_node(
                "Tanh", writer.add_node("Mul", cubic, writer.add_constant(math.sqrt(2 / math.pi)))
            )
        doubled = writer.add_node("Mul", x, writer.add_node("Add", sigmoidal, writer.add_constant(1)))
        return writer.add_node("Mul", doubled, writer.add_constant(0.5))


@register_layer("ELU", {"alpha": "alpha"})
@dataclass(eq=False)
class ELU(Layer):
    """x where it is positive, else alpha * (exp(x) - 1)."""

    alpha: float = 1.0

    spatial_locality = SpatialLocality.ELEMENTWISE

    def check(self) -> None:
        self.alpha = validate_float("alpha", self.alpha, 0.0)

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Elu", operands.input, alpha=self.alpha)


@register_layer("Softmax")
class Softmax(Layer):
    """Softmax over the first axis of a sample: its features or channels."""

    spatial_locality = SpatialLocality.LOCAL
    outputs_probabilities = True

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("Softmax", operands.input, axis=1)


@register_layer("LogSoftmax")
class LogSoftmax(Layer):
    """The logarithm of Softmax, computed stably."""

    spatial_locality = SpatialLocality.LOCAL
    outputs_log_probabilities = True

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return writer.add_node("LogSoftmax", operands.input, axis=1)


@dataclass(eq=False)
class RandomMask(Layer):
    """In training, zero values with probability `rate`, and scale the rest up to keep the mean."""

    rate: float = 0.5

    spatial_locality = SpatialLocality.ELEMENTWISE

    def check(self) -> None:
        self.rate = validate_float("rate", self.rate, 0.0, 1.0)

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        return operands.input


@register_layer("Dropout", {"rate": "rate"})
class Dropout(RandomMask):
    """Drops single values."""


@register_layer("SpatialDropout", {"rate": "rate"})
class SpatialDropout(RandomMask):
    """Drops whole channels of a sample, as PyTorch's Dropout2d does."""


@register_layer("DropPath", {"rate": "rate"})
@dataclass(eq=False)
class DropPath(RandomMask):
    """Stochastic depth: drops whole samples, on the branch of a residual block."""

    rate: float = 0.1
