"""The result of `load_data`: a data set and its splits."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv.data.hashing import Hashes, hash_samples
from fastconv.data.limits import get_data_directory
from fastconv.data.sample_format import SampleFormat
from fastconv.errors import FastconvError
from fastconv.graph import Shape
from fastconv.runtime.resources import MAX_UNCHECKED_BYTES, get_memory_limit

type ProgressCallback = Callable[[str, int, int], None]  # description, completed, total
type OptionalLabels = Any  # an array (N,) or (N, outputs), or None for unlabelled samples
type Splits = dict[str, Split]  # by "train", "validation" or "test"

COPY_CHUNK_BYTES = 1 << 24


@dataclass
class Split:
    """Samples `x` (N, C, H, W), (N, C, T) or (N, features), their labels `y`, and the `names` of their files."""

    x: NDArray[Any]
    y: OptionalLabels = None
    names: list[str] | None = None

    def __len__(self) -> int:
        return len(self.x)

    @cached_property
    def hashes(self) -> Hashes:
        return hash_samples(self.x)

    def has_cached_hashes(self) -> bool:
        return "hashes" in vars(self)

    def take(self, rows: NDArray[np.integer]) -> Split:
        """A copy of `rows`. If `x` is memory-mapped and the copy is large, it is backed by a temporary file."""
        byte_count = len(rows) * self.x[:1].nbytes
        if isinstance(self.x, np.memmap) and byte_count > MAX_UNCHECKED_BYTES and byte_count > get_memory_limit() / 4:
            x = _copy_to_disk(self.x, rows)
        else:
            x = np.asarray(self.x[rows])
        y = None if self.y is None else self.y[rows]
        subset = Split(x, y, self.names and [self.names[row] for row in rows])
        if self.has_cached_hashes():
            subset.hashes = self.hashes[rows]
        return subset


def _copy_to_disk(x: NDArray[Any], rows: NDArray[np.integer]) -> NDArray[Any]:
    directory = get_data_directory()  # the system's temporary directory may be a tmpfs
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as file:
            for chunk in np.array_split(rows, 1 + len(rows) * x[:1].nbytes // COPY_CHUNK_BYTES):
                file.write(x[chunk].tobytes())
            file.flush()
            return np.memmap(file, x.dtype, "r", shape=(len(rows), *x.shape[1:]))
    except OSError as error:
        raise FastconvError(
            f"cannot copy {len(rows):,} samples to {directory}: {error.strerror}. Give the test split as separate files"
        ) from None


@dataclass
class Dataset:
    """`task` is "multiclass", "multilabel" or "regression". `notes` tells the user what was inferred."""

    train: Split
    validation: Split | None
    test: Split | None
    task: str
    format: SampleFormat
    notes: list[str] = field(default_factory=list)


def describe_shape(shape: Shape) -> str:
    if len(shape) == 1:
        return f"{shape[0]:,} features"
    if len(shape) == 2:
        return f"series of {shape[1]:,} steps" + f" and {shape[0]} channels" * (shape[0] > 1)
    colour_mode = {1: "grey", 3: "colour"}.get(shape[0], f"{shape[0]}-channel")
    return f"{shape[1]}x{shape[2]} {colour_mode} images"
