"""Writes a model as standard ONNX operators. Each layer emits its own nodes, in `Layer.emit_onnx`."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastconv.errors import FastconvError, LimitError
from fastconv.formats.atomic import PathLike, write_atomically
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.onnx.dependency import onnx
from fastconv.formats.onnx.metadata import encode_metadata
from fastconv.graph import Graph, Parameter, Preprocessing, Shape
from fastconv.graph.layer import is_builtin_layer
from fastconv.graph.onnx_writer import OnnxAttribute, OnnxOperands, OnnxWriter
from fastconv.version import __version__

OPSET = 13  # old enough for nearly every runtime
IR_VERSION = 7
MAX_WEIGHT_BYTES = 2_000_000_000  # a protobuf message is limited to 2 GiB
INPUT_NAME = "input"
OUTPUT_NAME = "output"


class _GraphWriter(OnnxWriter):
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def add_node(self, operator: str, *inputs: str, **attributes: OnnxAttribute) -> str:
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def add_constant(self, value: ArrayLike, dtype: type = np.float32) -> str:
        return self.add_initializer(f"constant_{len(self.initializers)}", value, dtype)

    def add_initializer(self, name: str, value: ArrayLike, dtype: type = np.float32) -> str:
        self.initializers.append(onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name


def write_onnx(spec: ModelSpec, path: PathLike, output_offset: list[float] | None = None) -> None:
    """The file maps raw float32 samples, "input", to the model's outputs, "output". Distances are negated."""
    graph = spec.graph
    _check_exportable(graph)
    writer = _GraphWriter()
    parameter_names = {
        parameter: writer.add_initializer(key, parameter.value)
        for key, parameter in graph.parameters.items()
        if parameter.dtype is np.float32
    }
    x = _emit_preprocessing(writer, spec.preprocessing, graph.input.shape)
    y = _emit_layers(writer, graph, x, parameter_names)
    outputs_distances = graph.output.layer is not None and graph.output.layer.outputs_distances
    y = writer.add_node("Neg" if outputs_distances else "Identity", y)
    if output_offset is not None:
        writer.add_node("Add", y, _add_channel_constant(writer, output_offset, graph.output.shape))
    writer.nodes[-1].output[0] = OUTPUT_NAME

    input_info = _make_value_info(INPUT_NAME, spec.preprocessing.raw_shape or graph.input.shape)
    output_info = _make_value_info(OUTPUT_NAME, graph.output.shape)
    model = onnx.helper.make_model(
        onnx.helper.make_graph(writer.nodes, "fastconv", [input_info], [output_info], writer.initializers),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="fastconv",
        producer_version=__version__,
    )
    onnx.helper.set_model_props(model, encode_metadata(spec, model.graph))
    write_atomically(path, model.SerializeToString())


def _check_exportable(graph: Graph) -> None:
    custom_names = sorted({type(layer).__name__ for layer in graph.layers.values() if not is_builtin_layer(layer)})
    if custom_names:
        raise FastconvError(f"cannot export the custom layer {', '.join(custom_names)}: ONNX has no operator for it")
    weight_bytes = 4 * sum(math.prod(parameter.shape) for parameter in graph.parameters.values())
    if weight_bytes > MAX_WEIGHT_BYTES:
        raise LimitError(f"an ONNX file holds at most {MAX_WEIGHT_BYTES:,} bytes of weights, not {weight_bytes:,}")


def _emit_preprocessing(writer: OnnxWriter, preprocessing: Preprocessing, shape: Shape) -> str:
    total_padding = np.subtract(shape, preprocessing.raw_shape or shape)[1:]
    x = writer.add_pad(INPUT_NAME, [(total // 2, total - total // 2) for total in total_padding])
    for operator, values, identity in ("Mul", preprocessing.scale, 1), ("Add", preprocessing.offset, 0):
        if np.any(np.asarray(values) != identity):
            x = writer.add_node(operator, x, _add_channel_constant(writer, values, shape))
    return x


def _emit_layers(writer: OnnxWriter, graph: Graph, x: str, parameter_names: dict[Parameter, str]) -> str:
    tensor_names = {graph.input: x}
    for node in graph.nodes[1:]:
        assert node.layer
        inputs = [tensor_names[source] for source in node.inputs]
        parameters = {
            role: parameter_names[parameter]
            for role, parameter in node.layer.parameters.items()
            if parameter in parameter_names
        }
        shapes = [source.shape for source in node.inputs]
        tensor_names[node] = node.layer.emit_onnx(writer, OnnxOperands(inputs, parameters, shapes))
    return tensor_names[graph.output]


def _add_channel_constant(writer: OnnxWriter, values: ArrayLike, sample_shape: Shape) -> str:
    """One value, or one for each channel, shaped to broadcast against a sample."""
    return writer.add_constant(np.reshape(values, (-1,) + (1,) * (len(sample_shape) - 1)))


def _make_value_info(name: str, sample_shape: Shape) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *sample_shape])
