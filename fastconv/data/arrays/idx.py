"""IDX, the format of MNIST: the bytes 00 00 type ndim, big-endian 32-bit sizes, then big-endian values."""

import io
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip, isal_zlib
from numpy.typing import NDArray

from fastconv.data.limits import require_data_memory
from fastconv.errors import FastconvError

DTYPES_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
GZIP_MAGIC = b"\x1f\x8b"
MAX_COMPRESSION_RATIO = 1032  # of DEFLATE
CHUNK_BYTES = 1 << 22


def read_idx(path: str | Path) -> NDArray[Any]:
    """The array in an IDX file, gzipped or not, in native byte order."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            is_compressed = file.peek(2)[:2] == GZIP_MAGIC  # browsers decompress a download and keep its .gz name
            max_byte_count = path.stat().st_size * (MAX_COMPRESSION_RATIO if is_compressed else 1)
            return _read_stream(igzip.GzipFile(fileobj=file) if is_compressed else file, path, max_byte_count)
    except (EOFError, isal_zlib.error, igzip.BadGzipFile) as error:  # type: ignore[misc]
        raise FastconvError(f"{path} is truncated or damaged ({error}); download it again") from None
    except OSError as error:
        raise FastconvError(f"cannot read {path}: {error.strerror}") from None


def _read_header(stream: io.BufferedIOBase, path: Path) -> tuple[np.dtype[np.generic], tuple[int, ...]]:
    """The dtype and the shape."""
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in DTYPES_BY_CODE or not 1 <= magic[3] <= 4:
        raise FastconvError(f"{path} is not an IDX file of 1 to 4 dimensions: it starts with {magic!r}")
    ndim = magic[3]
    shape_bytes = stream.read(4 * ndim)
    if len(shape_bytes) < 4 * ndim:
        raise FastconvError(f"{path} is truncated within its header; download it again")
    return np.dtype(DTYPES_BY_CODE[magic[2]]), struct.unpack(f">{ndim}I", shape_bytes)


def _read_stream(stream: io.BufferedIOBase, path: Path, max_byte_count: int) -> NDArray[Any]:
    dtype, shape = _read_header(stream, path)
    byte_count = math.prod(shape) * dtype.itemsize
    if not byte_count:
        raise FastconvError(f"{path} is empty: its header gives the shape {shape}")
    truncation_message = f"{path} is truncated: it holds less than the shape {shape} in its header; download it again"
    if byte_count > max_byte_count:
        raise FastconvError(truncation_message)
    require_data_memory(byte_count, str(path))
    content = np.empty(byte_count, np.uint8)
    for start in range(0, byte_count, CHUNK_BYTES):
        chunk = content[start : start + CHUNK_BYTES]
        if stream.readinto(chunk.data) < len(chunk):
            raise FastconvError(truncation_message)
    if stream.read(1):  # reaching the end also checks gzip's CRC
        raise FastconvError(f"{path} is damaged: it holds more than the shape {shape} in its header")
    array = content.view(dtype).reshape(shape)
    return array if dtype.isnative else array.byteswap(inplace=True).view(dtype.newbyteorder())
