"""Named arrays and a JSON header in one safetensors file, with a version and a checksum."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from fastconv.errors import FastconvError
from fastconv.formats.atomic import PathLike, write_atomically

FORMAT_VERSION = 2
METADATA_KEY = "fastconv"  # the only key: safetensors writes several in random order, and files must be reproducible

type NamedArrays = dict[str, NDArray[Any]]
type JsonValue = Any  # what `json` reads or writes
type JsonObject = dict[str, JsonValue]


def write_archive(path: PathLike, header: JsonObject, arrays: NamedArrays) -> None:
    try:
        header = json.loads(json.dumps({**header, "format_version": FORMAT_VERSION}, default=_convert_to_json))
    except TypeError as error:
        raise FastconvError(f"cannot write {path}: settings and notes must be JSON, but {error}") from None
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header_json = json.dumps({**header, "sha256": _compute_checksum(header, arrays)})
    write_atomically(path, safetensors.numpy.save(arrays, {METADATA_KEY: header_json}))


def read_archive(path: PathLike) -> tuple[JsonObject, NamedArrays]:
    # open() comes first because its OSError is more specific than that of safetensors.
    with translate_read_errors(path), open(path, "rb"), safetensors.safe_open(path, "np") as file:
        if (header_json := (file.metadata() or {}).get(METADATA_KEY)) is None:
            raise FastconvError("it is not a fastconv model; give bare weights to model.load_state_dict()")
        header = json.loads(header_json)
        if (version := header["format_version"]) > FORMAT_VERSION:
            raise FastconvError(f"its format version {version} is newer than {FORMAT_VERSION}; upgrade fastconv")
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if header.pop("sha256") != _compute_checksum(header, arrays):
            raise FastconvError("it is damaged: its checksum does not match")
    return header, arrays


@contextmanager
def translate_read_errors(path: PathLike) -> Iterator[None]:
    """Translate any exception raised while reading `path` into a FastconvError that names the file."""
    try:
        yield
    except FastconvError as error:
        raise type(error)(f"cannot load {path}: {error}") from None
    except OSError as error:
        raise FastconvError(f"cannot load {path}: {error.strerror or error}") from None
    except Exception as error:
        raise FastconvError(f"cannot load {path}: it is damaged or not a fastconv model ({error!r:.200})") from None


def _compute_checksum(header: JsonObject, arrays: NamedArrays) -> str:
    names = sorted(arrays)
    layout = [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]
    digest = hashlib.sha256(json.dumps([header, layout], sort_keys=True).encode())
    for name in names:
        digest.update(arrays[name].reshape(-1).data)
    return digest.hexdigest()


def _convert_to_json(value: object) -> JsonValue:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"one value is of type {type(value).__name__}")
