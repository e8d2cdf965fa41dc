"""The native model file: a ModelSpec as an archive's header and arrays."""

from collections.abc import Iterable

from fastconv.errors import FastconvError
from fastconv.formats.archive import JsonObject, NamedArrays, read_archive, translate_read_errors, write_archive
from fastconv.formats.atomic import PathLike
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.schema import CustomObject, decode_model, encode_model
from fastconv.formats.weights import assign_weights, check_finite

RUN_PREFIX = "run/"  # of the arrays that a checkpoint adds to a model file


def write_model(spec: ModelSpec, path: PathLike) -> None:
    write_archive(path, *serialize_model(spec))


def read_model(path: PathLike, custom: Iterable[CustomObject] = ()) -> ModelSpec:
    """Read a model or a checkpoint. `custom` has the classes of the user-defined layers and losses in it."""
    header, arrays = read_archive(path)
    with translate_read_errors(path):
        return deserialize_model(header, arrays, custom)


def serialize_model(spec: ModelSpec) -> tuple[JsonObject, NamedArrays]:
    """The header and the arrays of a model. Raises for a model that `deserialize_model` would reject."""
    header = encode_model(spec)
    arrays = {key: parameter.value for key, parameter in spec.graph.parameters.items()}
    try:
        spec.validate()
        check_finite(arrays)
    except FastconvError as error:
        raise type(error)(f"the model cannot be saved, since it could not be loaded: {error}") from None
    return header, arrays


def deserialize_model(header: JsonObject, arrays: NamedArrays, custom: Iterable[CustomObject] = ()) -> ModelSpec:
    spec = decode_model(header, custom)
    parameters = spec.graph.parameters
    weights = {key: array for key, array in arrays.items() if key in parameters or not key.startswith(RUN_PREFIX)}
    assign_weights(spec.graph, weights)
    spec.validate()
    return spec
