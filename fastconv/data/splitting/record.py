"""The record of the samples that have influenced a model, which later splits keep out of its test data."""

import base64
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fastconv.data.hashing import HASH_BYTES, Hashes, hash_samples, match_hashes
from fastconv.data.sample_format import JsonValue

MAX_HASH_COUNT = 1 << 20  # of `trained` and of `validated`; it bounds the model file's header
PROBE_COUNT = 64  # for one data set
MAX_PROBE_COUNT = 1024


def _make_empty_hashes() -> Hashes:
    return np.empty(0, np.uint64)


@dataclass(frozen=True, eq=False)
class SampleRecord:
    """Content hashes of samples. `SampleRecord()` is that of a model which has seen none.

    seed       that drew the model's test split
    trained    samples that it trained on
    validated  samples that it was validated on, and that may have chosen its epoch
    probes     a few samples of each training set that is not listed in full, newest last
    last_split the checksum of the labels of the last validation split, and a bit for each row that it held out
    """

    seed: int | None = None
    trained: Hashes = field(default_factory=_make_empty_hashes, repr=False)
    validated: Hashes = field(default_factory=_make_empty_hashes, repr=False)
    probes: Hashes = field(default_factory=_make_empty_hashes, repr=False)
    last_split: tuple[int, bytes] | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return any(map(len, (self.trained, self.validated, self.probes)))

    def add_split(self, trained: Hashes, validated: Hashes | None = None) -> SampleRecord:
        if len(all_trained := np.union1d(self.trained, trained)) <= MAX_HASH_COUNT:
            record = replace(self, trained=all_trained, probes=self.probes[~np.isin(self.probes, trained)])
        else:
            record = self._add_probe_hashes(trained[_select_probe_indices(len(trained))])
        return record if validated is None else record.add_validated(validated)

    def add_validated(self, hashes: Hashes) -> SampleRecord:
        """Keep these samples out of later test splits. A later validation split may still take them."""
        validated = np.union1d(self.validated, hashes)
        return replace(self, validated=validated) if len(validated) <= MAX_HASH_COUNT else self

    def add_positions(self, label_checksum: int, held: NDArray[np.int64], row_count: int) -> SampleRecord:
        return replace(self, last_split=(label_checksum, np.packbits(np.bincount(held, minlength=row_count)).tobytes()))

    def match_positions(self, label_checksum: int, hashes: Hashes) -> NDArray[np.bool_]:
        """Whether each sample is unknown but in a row that was trained on, as after rescaling or augmenting x."""
        if self.last_split is None or self.last_split[0] != label_checksum:
            return np.zeros(len(hashes), bool)
        was_held = np.unpackbits(np.frombuffer(self.last_split[1], np.uint8), count=len(hashes)).astype(bool)
        return ~was_held & ~self.match_seen(hashes)

    def add_probes(self, x: NDArray[np.generic]) -> SampleRecord:
        """Record that the model trains on all of `x`, by hashing only PROBE_COUNT of its samples."""
        return self._add_probe_hashes(hash_samples(x[_select_probe_indices(len(x))]))

    def _add_probe_hashes(self, hashes: Hashes) -> SampleRecord:
        known = set(self.probes.tolist())
        is_new = np.array([value not in known for value in hashes.tolist()]) & ~match_hashes(self.trained, hashes)
        if not is_new.any():
            return self
        return replace(self, probes=np.concatenate([self.probes, np.unique(hashes[is_new])])[-MAX_PROBE_COUNT:])

    def match_trained(self, hashes: Hashes) -> NDArray[np.bool_]:
        return match_hashes(self.trained, hashes)

    def match_seen(self, hashes: Hashes) -> NDArray[np.bool_]:
        """Whether each sample was trained or validated on."""
        return match_hashes(self.trained, hashes) | match_hashes(self.validated, hashes)

    def match_probes(self, hashes: Hashes) -> NDArray[np.bool_]:
        return match_hashes(np.sort(self.probes), hashes)

    @cached_property
    def serialized(self) -> dict[str, JsonValue]:
        """The record as JSON. The keys are part of the model file format."""
        return {
            "seed": self.seed,
            "trained": _encode_hashes(self.trained),
            "validated": _encode_hashes(self.validated),
            "probes": _encode_hashes(self.probes),
            "last_split": self.last_split and [self.last_split[0], base64.b64encode(self.last_split[1]).decode()],
        }

    @classmethod
    def from_dict(cls, stored: dict[str, JsonValue]) -> SampleRecord:
        last_split = stored["last_split"]
        return cls(
            seed=None if stored["seed"] is None else abs(int(stored["seed"])),
            trained=_decode_hashes(stored["trained"]),
            validated=_decode_hashes(stored["validated"]),
            probes=_decode_hashes(stored["probes"]),
            last_split=last_split and (last_split[0], base64.b64decode(last_split[1])),
        )


def _encode_hashes(hashes: Hashes) -> str:
    """The base64 of `hashes`, in HASH_BYTES little-endian bytes each."""
    hash_bytes = hashes.astype("<u8").view(np.uint8).reshape(-1, 8)
    return base64.b64encode(hash_bytes[:, :HASH_BYTES].tobytes()).decode()


def _decode_hashes(text: str) -> Hashes:
    hash_bytes = np.frombuffer(base64.b64decode(text), np.uint8).reshape(-1, HASH_BYTES)
    return np.pad(hash_bytes, ((0, 0), (0, 8 - HASH_BYTES))).view("<u8").ravel()


def _select_probe_indices(count: int) -> NDArray[np.int64]:
    return np.linspace(0, count - 1, min(count, PROBE_COUNT)).astype(np.int64)
