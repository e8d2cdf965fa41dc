"""Holding out the test split of a data set, and counting its duplicates of training samples."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fastconv.data.dataset import Dataset, Split
from fastconv.data.hashing import find_duplicate_candidates, hash_samples, match_hashes
from fastconv.data.splitting.record import SampleRecord
from fastconv.data.splitting.stratified import SplitIndices, get_test_fraction, split_by_position, split_test
from fastconv.runtime.resources import MAX_UNCHECKED_BYTES


def get_strata(data: Dataset) -> NDArray[np.generic] | None:
    return data.train.y if data.task == "multiclass" else None


def hold_out_test(data: Dataset, seed: int | None, record: SampleRecord) -> Dataset:
    """`data` with a new test split, of samples that the model of `record` has not seen."""
    held_out = apply_split(data, split_test(data.train.hashes, get_strata(data), seed, record))
    if record.match_trained(data.train.hashes).any():
        held_out.notes[-1] += ", among those that the model has not seen"
    return held_out


def split_test_by_position(data: Dataset, seed: int) -> SplitIndices:
    return split_by_position(len(data.train), get_strata(data), get_test_fraction(len(data.train)), seed)


def apply_split(data: Dataset, split: SplitIndices) -> Dataset:
    kept, held = split
    method = "shuffled and stratified" if data.task == "multiclass" else "shuffled"
    note = f"there is no test split, so held out {len(held):,} of {len(data.train):,} samples, {method}"
    return replace(data, train=data.train.take(kept), test=data.train.take(held), notes=[*data.notes, note])


def count_duplicates(held_out: Split, training: Split) -> int:
    """The number of samples of `held_out` that are also in `training`."""
    rows = find_duplicate_candidates(training.x, held_out.x)
    if len(rows) * training.x[:1].nbytes > MAX_UNCHECKED_BYTES or training.has_cached_hashes():
        hashes = training.hashes[rows]
    else:
        hashes = hash_samples(training.x[rows])
    return int(match_hashes(np.sort(hashes), held_out.hashes).sum()) if len(rows) else 0


def describe_duplicates(name: str, held_out: Split, duplicate_count: int) -> str:
    return (
        f"{duplicate_count:,} of the {len(held_out):,} {name} samples are duplicates of training samples, "
        f"so the {name} score is too high"
    )
