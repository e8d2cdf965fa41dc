"""Recognising and opening IDX, npy and npz files."""

import contextlib
import math
import os
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from fastconv.data.arrays.idx import read_idx
from fastconv.data.limits import require_data_memory
from fastconv.data.naming.words import is_label_file_of, match_role
from fastconv.errors import FastconvError

type ArrayLoaders = dict[str, Callable[[], NDArray[Any]]]  # by the name of the array or of its file

LOCAL_HEADER_LENGTHS_OFFSET = 26  # in a ZIP member's local header
IDX_NAME = re.compile(r"(^|[-_.])(idx\d?([-_.]\w+)?|ubyte)(\.gz)?$", re.IGNORECASE)
ZIP_ERRORS = zipfile.BadZipFile, zlib.error, RuntimeError, OSError, EOFError
NPY_ERRORS = ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError


def is_array_file(path: Path) -> bool:
    """Whether `path` holds one array whose role its name gives: IDX, npy, or an npz with a single member."""
    if path.suffix.lower() != ".npz":
        return path.suffix.lower() == ".npy" or bool(IDX_NAME.search(path.name))
    try:
        names = list(make_npz_loaders(path))
    except FastconvError:
        return False  # reading it as an archive reports the error
    # test.npz with only `x` is a split beside train.npz with `x` and `y`.
    return len(names) == 1 and (match_role(names[0]) is None or match_role(path.name) is not None)


def read_array(path: Path) -> NDArray[Any]:
    """The array in a file that `is_array_file` accepts. An npy file is memory-mapped."""
    if path.suffix.lower() == ".npz":
        load_array = next(iter(make_npz_loaders(path).values()))
        return load_array()
    if path.suffix.lower() == ".npy":
        with _translate_read_errors(path), path.open("rb") as file:
            _validate_npy_header(file, path.stat().st_size)
            return np.load(path, mmap_mode="r", allow_pickle=False)
    array = read_idx(path)
    is_transposed = array.ndim == 3 and path.name.lower().startswith("emnist")
    return array.swapaxes(1, 2) if is_transposed else array


def make_file_loaders(paths: list[Path]) -> ArrayLoaders:
    """A .gz file is skipped if its uncompressed copy is also in `paths`."""
    distinct_paths = [path for path in paths if path.suffix != ".gz" or path.with_suffix("") not in paths]
    return {path.name: partial(read_array, path) for path in distinct_paths}


def make_paired_loaders(path: Path, siblings: list[Path]) -> ArrayLoaders:
    """The loaders of the samples in `path`, and of their label file among `siblings`."""
    if match_role(path.name) == "y":
        raise FastconvError(f"{path} holds labels; name the file of samples, or their directory")
    label_paths = [file for file in siblings if is_label_file_of(file.name, path.name) and is_array_file(file)]
    return make_file_loaders([path]) | make_file_loaders(label_paths)


def make_npz_loaders(path: Path) -> ArrayLoaders:
    with _translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    return {member.filename.removesuffix(".npy"): partial(_read_member, path, member) for member in members}


def _read_member(path: Path, member: zipfile.ZipInfo) -> NDArray[Any]:
    require_data_memory(member.file_size, f"{member.filename} in {path}")
    with _translate_read_errors(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
        _validate_npy_header(file, member.file_size)
        if member.compress_type == zipfile.ZIP_STORED:
            return _read_stored_member(path, member)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_stored_member(path: Path, member: zipfile.ZipInfo) -> NDArray[Any]:
    """An uncompressed member, in one read. zipfile copies it in chunks, and its CRC is several times slower."""
    with path.open("rb") as file:
        file.seek(member.header_offset + LOCAL_HEADER_LENGTHS_OFFSET)
        start = file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)  # past the name and the extra field
        array = np.lib.format.read_array(file, allow_pickle=False)
        header_size = file.tell() - start - array.nbytes
        file.seek(start)
        checksum = isal_zlib.crc32(file.read(header_size))
        checksum = isal_zlib.crc32(array.ravel("K").view(np.uint8).data, checksum)
    if checksum != member.CRC:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {member.filename!r}")
    return array


@contextlib.contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (*ZIP_ERRORS, *NPY_ERRORS) as error:
        raise FastconvError(f"cannot read {path}: {error or 'it is truncated'}") from None


def _validate_npy_header(file: IO[bytes], file_size: int) -> None:
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(f"dtype {dtype} holds pickled objects, which could run code. Save arrays of numbers or of str")
    if math.prod(shape) * max(dtype.itemsize, 1) > file_size - file.tell():
        raise ValueError(f"it is truncated: it holds less than the shape {shape} in its header")
