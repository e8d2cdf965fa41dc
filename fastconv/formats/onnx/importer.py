"""Reads an ONNX file: an unmodified export from its metadata, and any other model operator by operator."""

import functools
from pathlib import Path

from fastconv.errors import FastconvError
from fastconv.formats.archive import translate_read_errors
from fastconv.formats.atomic import PathLike
from fastconv.formats.importing.views import Array
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.onnx.dependency import onnx
from fastconv.formats.onnx.graph_converter import STANDARD_DOMAINS, GraphConverter, check_operators
from fastconv.formats.onnx.metadata import decode_classes, decode_export, is_unmodified_export
from fastconv.graph import Shape


def read_onnx(path: PathLike, input_shape: Shape | None = None) -> ModelSpec:
    """`input_shape` gives the sizes that the file leaves dynamic."""
    with translate_read_errors(path):
        model = _parse_model(Path(path).read_bytes())
        read_tensor = functools.partial(_read_tensor, directory=Path(path).parent)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        if is_unmodified_export(metadata, model.graph):
            return decode_export(metadata, {tensor.name: read_tensor(tensor) for tensor in model.graph.initializer})
        check_operators(model.graph)
        opset = next((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), None)
        if not opset or opset > onnx.defs.onnx_opset_version():
            raise FastconvError(f"its opset {opset} is unknown to onnx {onnx.__version__}")
        spec = GraphConverter(model.graph, opset, read_tensor).convert_graph(input_shape)
        spec.classes = decode_classes(metadata, spec.graph.output.shape[0])
        spec.validate()
        return spec


def _parse_model(content: bytes) -> onnx.ModelProto:
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = None
    if model is None or not model.graph.node or not model.opset_import:
        raise FastconvError("it is damaged or not an ONNX model")
    return model


def _read_tensor(tensor: onnx.TensorProto, directory: Path) -> Array:
    for entry in tensor.external_data:
        if entry.key == "location" and not (directory / entry.value).resolve().is_relative_to(directory.resolve()):
            raise FastconvError(f"its weights are in {entry.value!r}, outside the model's directory")
    try:
        return onnx.numpy_helper.to_array(tensor, str(directory))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise FastconvError(f"its tensor {tensor.name!r} is missing or damaged: {str(error)!r:.300}") from None
