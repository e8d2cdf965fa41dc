"""Validation of sample arrays. Large ones are read in chunks, so a memory map may be larger than memory."""

import hashlib
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastconv.errors import FastconvError, ShapeError
from fastconv.graph import Shape
from fastconv.graph.parameter import FLOAT32_MAX
from fastconv.runtime.integers import ceil_div
from fastconv.training.distributed import SINGLE_PROCESS, ProcessGroup

CHUNK_BYTES = 1 << 19  # stays in L2 between the two reductions; the fingerprints in checkpoints depend on it

type Array = NDArray[Any]
type ValueRange = tuple[float, float]  # (min, max)


def to_numeric_array(values: ArrayLike, name: str) -> Array:
    try:
        array = np.asarray(values)
        array = array.astype(np.float64) if array.dtype.kind == "O" else array
    except (TypeError, ValueError) as error:
        raise FastconvError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "buif":
        raise FastconvError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def to_sample_array(x: ArrayLike, shapes: tuple[Shape, ...]) -> Array:
    """A view of x as (N, *shape) for one of `shapes`. x may omit a single channel, or have its channels last.

    Images of one channel are flattened for a flat shape, which may need a copy. Others would need an order.
    """
    x = to_numeric_array(x, "x")
    sample_shape = x.shape[1:]
    if sample_shape in shapes:
        return x
    for shape in shapes:
        if x.ndim and (1, *sample_shape) == shape:
            return x[:, None]
        if x.ndim > 2 and (sample_shape[-1], *sample_shape[:-1]) == shape:
            return np.moveaxis(x, -1, 1)
        if x.ndim > 2 and shape == (math.prod(sample_shape),):
            if sum(size > 1 for size in sample_shape) > 2:
                raise ShapeError(
                    f"x has shape {x.shape}, but the model takes (N, {shape[0]}); use x.reshape(len(x), -1), "
                    "with the channels first or last as in the model's training"
                )
            return x.reshape(len(x), *shape)
    expected = " or ".join(f"(N, {', '.join(map(str, shape))})" for shape in shapes)
    hint = "; for one sample, pass x[None]" if any(x.shape in (shape, shape[1:]) for shape in shapes) else ""
    raise ShapeError(f"x has shape {x.shape}, but the model takes {expected}{hint}")


def compute_finite_range(x: Array, name: str = "x", group: ProcessGroup = SINGLE_PROCESS) -> ValueRange:
    """The minimum and maximum of x. Raises, with the sample's index, for a value that is not a finite float32."""
    if not x.size:
        return 0.0, 0.0
    if x.nbytes <= CHUNK_BYTES and group.size == 1:
        return _compute_chunk_range(x, 0, name)
    with group.share_errors():
        local_ranges = [_compute_chunk_range(chunk, start, name) for start, chunk in _get_local_chunks(x, group)]
    ranges = [value_range for rank_ranges in group.all_gather(local_ranges) for value_range in rank_ranges]
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def compute_fingerprint(arrays: list[Array | None], group: ProcessGroup) -> str:
    """A hash of the contents of `arrays` that does not depend on the number of ranks."""
    local_checksums = [
        [zlib.crc32(np.ascontiguousarray(chunk).data) for _, chunk in _get_local_chunks(array, group)]
        for array in arrays
        if array is not None
    ]
    shards_by_array = zip(*group.all_gather(local_checksums), strict=True)
    checksums = [[checksum for shard in shards for checksum in shard] for shards in shards_by_array]
    layout = [None if array is None else (array.shape, array.dtype.name) for array in arrays]
    return hashlib.sha256(repr((layout, checksums)).encode()).hexdigest()


def _get_local_chunks(x: Array, group: ProcessGroup) -> list[tuple[int, Array]]:
    """This rank's chunks of x, each with the index of its first sample."""
    chunk_size = max(1, CHUNK_BYTES // max(1, x[:1].nbytes))
    starts = [index * chunk_size for index in group.get_shard(ceil_div(len(x), chunk_size))]
    return [(start, x[start : start + chunk_size]) for start in starts]


def _compute_chunk_range(chunk: Array, start: int, name: str) -> ValueRange:
    low = float(np.minimum.reduce(chunk, None))
    high = float(np.maximum.reduce(chunk, None))
    if not -FLOAT32_MAX <= low <= high <= FLOAT32_MAX:
        index = np.unravel_index(np.argmin(np.abs(chunk, dtype=np.float64) <= FLOAT32_MAX), chunk.shape)
        raise FastconvError(
            f"sample {start + index[0]} of {name} holds {chunk[index]}, which is not a finite float32; "
            "remove or fill in NaN and infinite values"
        )
    return low, high
