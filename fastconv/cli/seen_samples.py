"""Excluding the samples that a saved model has seen from its test data, in fine-tuning and in evaluation."""

import contextlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fastconv.cli.legacy_record import recover_sample_record
from fastconv.data import Dataset, SampleRecord, Split
from fastconv.data.splitting.held_out import get_strata, hold_out_test, split_test_by_position
from fastconv.data.splitting.stratified import split_test
from fastconv.errors import FastconvError, ShapeError
from fastconv.training import Model

NO_TEST_SPLIT_MESSAGE = "the data has no test split, so all of it is used"


def hold_out_unseen(dataset: Dataset, model: Model, model_path: str, seed: int) -> Dataset:
    """Split undivided data so that `model` has seen none of the test split, for any `seed`."""
    recover_sample_record(model, model_path, dataset, seed)
    if not model.sample_record and model.provenance.is_from_first_release:
        # Unconfirmed, but if this is the stored run's data and seed, only its own test samples are unseen.
        train_rows = split_test_by_position(dataset, seed)[0]
        model.sample_record = SampleRecord(seed).add_validated(dataset.train.hashes[train_rows])
    return hold_out_test(dataset, seed, model.sample_record)


def record_resized_samples(model: Model, dataset: Dataset, read_at_model_size: Callable[[], Dataset]) -> None:
    """The record has hashes of pixels, so for data that is read at another size it needs those samples' new hashes."""
    record = model.sample_record
    if not record:
        return
    try:
        original = read_at_model_size()
    except ShapeError:  # arrays of another size, which the model cannot have seen
        return
    for old, new in (original.train, dataset.train), (original.test, dataset.test):
        if old and new:
            is_seen = _match_seen(old, original, record) if original.test is None else record.match_seen(old.hashes)
            is_validated = record.match_seen(old.hashes) & ~record.match_trained(old.hashes)
            is_trained = (is_seen | record.match_probes(old.hashes)) & ~is_validated
            model.sample_record = model.sample_record.add_split(new.hashes[is_trained], new.hashes[is_validated])


def _match_seen(split: Split, dataset: Dataset, record: SampleRecord) -> NDArray[np.bool_]:
    """`split` is all of undivided data."""
    is_seen = record.match_seen(split.hashes)
    if record.match_probes(split.hashes).any():  # the record lists only a subset of the seen samples
        with contextlib.suppress(FastconvError):
            is_seen[split_test(split.hashes, get_strata(dataset), 0, record)[0]] = True
    return is_seen


def select_unseen(dataset: Dataset, model: Model, model_path: str) -> tuple[Split, list[str]]:
    """The samples to evaluate on, and notes on the selection. An explicit test split is used in full."""
    is_undivided = dataset.test is None
    if is_undivided:
        recover_sample_record(model, model_path, dataset, 0)
    split = dataset.test or dataset.train
    record = model.sample_record
    if not record:
        note = f"{NO_TEST_SPLIT_MESSAGE}; the model has no record of its training samples"
        return split, [note] if is_undivided else []
    notes = []
    if is_undivided:
        is_seen = _match_seen(split, dataset, record)
        if is_seen.any() and not is_seen.all():
            note = f"left out {is_seen.sum():,} of {len(split):,} samples, which the model was trained or validated on"
            return split.take(np.flatnonzero(~is_seen)), [note]
        notes.append(NO_TEST_SPLIT_MESSAGE)
    if seen_count := count_seen(split, record):
        notes.append(describe_seen(split, record, seen_count))
    return split, notes


def count_seen(split: Split, record: SampleRecord) -> int:
    return int((record.match_trained(split.hashes) | record.match_probes(split.hashes)).sum())


def describe_seen(split: Split, record: SampleRecord, seen_count: int) -> str:
    qualifier = "at least " if len(record.probes) else ""
    return f"{qualifier}{seen_count:,} of the {len(split):,} test samples are also in the model's training data"
