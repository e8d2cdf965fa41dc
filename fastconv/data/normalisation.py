"""Fitting the normalisation of samples."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv.errors import FastconvError
from fastconv.graph import Preprocessing

MAX_VALUE_COUNT = 1 << 21  # of a larger set, a fixed random subset of samples is read
MIN_SAMPLE_COUNT = 256  # of that subset
CHUNK_VALUES = 1 << 18


def fit_preprocessing(x: NDArray[Any], subset: NDArray[np.int64] | None = None) -> Preprocessing:
    """Scale each channel of (N, C, ...), or each feature of (N, F), to mean 0 and standard deviation 1.

    Flat uint8 samples are pixels and share one scale, so that a nearly constant pixel is not amplified.
    With `subset`, the result is that for x[subset], without its copy.
    """
    if x.ndim < 2 or not x.size:
        raise FastconvError(f"cannot fit a normalisation to x of shape {x.shape}")
    sample_size = math.prod(x.shape[1:])
    available_count = len(x) if subset is None else len(subset)
    sample_count = min(available_count, max(MIN_SAMPLE_COUNT, MAX_VALUE_COUNT // sample_size))
    rows = np.sort(np.random.default_rng(0).choice(available_count, sample_count, replace=False))
    rows = rows if subset is None else subset[rows]
    channel_count = 1 if x.ndim == 2 and x.dtype == np.uint8 else x.shape[1]

    # Summing differences from a data point avoids catastrophic cancellation in the variance.
    shift = np.asarray(x[rows[0]], np.float64).reshape(channel_count, -1)[:, :1]
    sums = np.zeros(channel_count)
    square_sums = np.zeros(channel_count)
    min_value = math.inf
    max_value = -math.inf
    chunk_count = min(sample_count, 1 + sample_count * sample_size // CHUNK_VALUES)
    for chunk_rows in np.array_split(rows, chunk_count):
        chunk = np.asarray(x[chunk_rows], np.float64).reshape(len(chunk_rows), channel_count, -1)
        if not (is_finite := np.isfinite(chunk).all(axis=(1, 2))).all():
            raise FastconvError(f"sample {chunk_rows[is_finite.argmin()]} holds NaN or infinity")
        min_value = min(min_value, chunk.min())
        max_value = max(max_value, chunk.max())
        chunk -= shift
        sums += chunk.sum(axis=(0, 2))
        square_sums += np.square(chunk).sum(axis=(0, 2))

    value_count = sample_count * sample_size / channel_count  # in each channel
    mean = shift[:, 0] + sums / value_count
    std = np.sqrt(np.maximum(square_sums / value_count - (sums / value_count) ** 2, 0))
    resolution = max(float(np.finfo(x.dtype).eps), 1e-14) if x.dtype.kind == "f" else 1e-14
    scale = 1 / np.where(std > resolution * np.abs(mean) + 1e-30, std, np.maximum(np.abs(mean), 1))
    if channel_count == 1:
        return Preprocessing(float(scale[0]), float(-mean[0] * scale[0]), raw_range=(min_value, max_value))
    return Preprocessing(tuple(scale), tuple(-mean * scale), raw_range=(min_value, max_value))
