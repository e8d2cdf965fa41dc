"""Content hashes, which identify a sample whatever its position, file, dtype or memory layout."""

import math

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

type Hashes = NDArray[np.uint64]

HASH_BYTES = 6  # model files store hashes, so neither this nor the function may change
CHUNK_VALUES = 1 << 17
PREFILTER_VALUES = 16


def hash_samples(x: NDArray[np.generic]) -> Hashes:
    """A hash of the values of each of x (N, ...). A memory map is read in chunks."""
    hashes = np.empty(len(x), np.uint64)
    chunk_size = max(1, CHUNK_VALUES // max(1, math.prod(x.shape[1:])))
    for start in range(0, len(x), chunk_size):
        chunk = np.ascontiguousarray(x[start : start + chunk_size])
        hashes[start : start + chunk_size] = _hash_values(chunk.reshape(len(chunk), -1))
    return hashes >> np.uint64(64 - 8 * HASH_BYTES)


def match_hashes(sorted_hashes: Hashes, hashes: Hashes) -> NDArray[np.bool_]:
    """Whether each of `hashes` is in `sorted_hashes`."""
    if not len(sorted_hashes):
        return np.zeros(len(hashes), bool)
    return sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip") == hashes


def find_duplicate_candidates(x: NDArray[np.generic], others: NDArray[np.generic]) -> NDArray[np.intp]:
    """The rows of x that may equal one of `others`, judged by a few values, which saves hashing the rest."""
    return np.flatnonzero(match_hashes(np.sort(_hash_centre(others)), _hash_centre(x)))


def _hash_centre(x: NDArray[np.generic]) -> Hashes:
    """A hash of the middle of each sample's central row, where images of figures differ most."""
    start = max(0, (x.shape[-1] - PREFILTER_VALUES) // 2)
    centre = x[:, *(size // 2 for size in x.shape[1:-1]), start : start + PREFILTER_VALUES]
    multipliers = mix_bits(np.arange(1, centre.shape[1] + 1, dtype=np.uint64))
    hashes = np.empty(len(x), np.uint64)
    chunk_size = CHUNK_VALUES // PREFILTER_VALUES
    for row in range(0, len(x), chunk_size):
        with np.errstate(over="ignore"):
            values = centre[row : row + chunk_size].astype(np.float32) + np.float32(0)
        hashes[row : row + chunk_size] = values.view(np.uint32) @ multipliers
    return hashes


def mix_bits(values: Hashes) -> Hashes:
    """SplitMix64's finaliser."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def _hash_values(rows: NDArray[np.generic]) -> Hashes:
    """Each row is hashed in the narrowest of uint8, float32 and float64 that holds it exactly."""
    if rows.dtype == np.uint8:
        return _hash_bytes(rows)
    hashes = np.empty(len(rows), np.uint64)
    pending = np.arange(len(rows))
    for dtype in "u1", "<f4", "<f8":
        if dtype in ("<f8", rows.dtype):
            hashes[pending] = _hash_bytes(np.add(rows, 0, dtype=dtype))  # adding 0 turns -0.0 into 0.0
            break
        if _match_exact_rows(rows[:, :: max(1, rows.shape[1] // 7)], dtype).any():  # a few columns rule out most data
            is_exact = _match_exact_rows(rows, dtype)
            hashes[pending[is_exact]] = _hash_bytes(rows[is_exact].astype(dtype) + 0)
            rows = rows[~is_exact]
            pending = pending[~is_exact]
    return hashes


def _match_exact_rows(rows: NDArray[np.generic], dtype: str) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore", over="ignore"):
        return (rows.astype(dtype) == rows).all(axis=1)


def _hash_bytes(rows: NDArray[np.generic]) -> Hashes:
    return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64, len(rows))
