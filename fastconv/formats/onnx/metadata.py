"""The metadata properties of an ONNX export, from which the model is restored exactly."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.archive import FORMAT_VERSION, NamedArrays
from fastconv.formats.model_spec import ClassLabel, ModelSpec
from fastconv.formats.native import deserialize_model, serialize_model
from fastconv.formats.onnx.dependency import onnx
from fastconv.graph import CustomLoss

CLASSES_KEY = "classes"  # JSON: the labels by output index
HEADER_KEY = "fastconv"  # JSON: the header of a native model file, and the parameters that are not float32
CHECKSUM_KEY = "fastconv_sha256"
CONSTANT_NAME = re.compile(r"constant_\d+")  # the initializers that are not parameters


def encode_metadata(spec: ModelSpec, graph: onnx.GraphProto) -> dict[str, str]:
    if isinstance(spec.loss, CustomLoss):  # the file must load without the user's code
        spec = replace(spec, loss=None)
    header, arrays = serialize_model(spec)
    header["format_version"] = FORMAT_VERSION
    header["counters"] = {key: array for key, array in arrays.items() if array.dtype != np.float32}
    header_json = json.dumps(header, default=lambda value: value.tolist())
    metadata = {HEADER_KEY: header_json, CHECKSUM_KEY: _compute_checksum(graph, header_json)}
    if spec.classes is not None:
        metadata[CLASSES_KEY] = json.dumps(spec.classes)
    return metadata


def is_unmodified_export(metadata: Mapping[str, str], graph: onnx.GraphProto) -> bool:
    """False for a third-party model, and for an export that a tool has edited, whose header may be out of date."""
    return metadata.get(CHECKSUM_KEY) == _compute_checksum(graph, metadata.get(HEADER_KEY, ""))


def decode_export(metadata: Mapping[str, str], initializers: NamedArrays) -> ModelSpec:
    """The model of an unmodified export."""
    header = json.loads(metadata.get(HEADER_KEY, ""))
    if (version := header["format_version"]) > FORMAT_VERSION:
        raise FastconvError(f"a newer fastconv wrote it, in format version {version}; upgrade fastconv")
    weights = {name: array for name, array in initializers.items() if not CONSTANT_NAME.fullmatch(name)}
    return deserialize_model(header, weights | header["counters"])


def decode_classes(metadata: Mapping[str, str], output_count: int) -> list[ClassLabel] | None:
    """The classes of an edited export, if they still match its outputs."""
    if HEADER_KEY not in metadata or CLASSES_KEY not in metadata:
        return None
    classes = json.loads(metadata[CLASSES_KEY])
    return classes if len(classes) == max(2, output_count) else None


def _compute_checksum(graph: onnx.GraphProto, header_json: str) -> str:
    digest = hashlib.sha256(header_json.encode())
    for message in *graph.input, *graph.initializer, *graph.node, *graph.output:
        digest.update(message.SerializeToString())
    return digest.hexdigest()
