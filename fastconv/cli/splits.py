"""Validating a run's splits, and recording them in the model before training."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from fastconv.cli.notes import SETTINGS_NOTE, TEST_FINGERPRINT_NOTE
from fastconv.cli.polarity import match_training_polarity
from fastconv.cli.run_context import RunContext
from fastconv.cli.run_inputs import RunInputs
from fastconv.cli.seen_samples import count_seen, describe_seen
from fastconv.data import Dataset, Split
from fastconv.data.splitting.held_out import count_duplicates
from fastconv.errors import FastconvError
from fastconv.training.arrays import compute_fingerprint


@dataclass(frozen=True)
class PreparedSplits:
    validation: Split | None
    validation_split: float  # the fraction of the training split that `fit` holds out
    duplicate_count: int  # test samples that the model is trained on


def prepare_splits(context: RunContext, inputs: RunInputs) -> PreparedSplits:
    """Collective. Updates the model's notes and sample record, and the data set's polarity and notes."""
    dataset = inputs.dataset
    model = inputs.model
    test = inputs.test_split
    model.notes[TEST_FINGERPRINT_NOTE] = _validate_test_split(context, inputs)
    model.notes[SETTINGS_NOTE] = inputs.settings.to_dict()
    is_inverted = match_training_polarity(dataset, model.preprocessing)
    validation = _select_validation_samples(dataset)
    validation_split = inputs.settings.get_validation_split(validation is not None)
    if not context.options.is_resuming and (seen_count := count_seen(test, model.sample_record)):
        dataset.notes.append(describe_seen(test, model.sample_record, seen_count))
    _record_samples(inputs, validation_split, is_inverted)
    duplicate_count = max(count_duplicates(test, dataset.train), count_seen(test, model.sample_record))
    return PreparedSplits(validation, validation_split, duplicate_count)


def _validate_test_split(context: RunContext, inputs: RunInputs) -> str:
    """Return the test split's fingerprint. `fit` validates the other splits."""
    dataset = inputs.dataset
    test = inputs.test_split
    test_fingerprint = compute_fingerprint([test.x, test.y], context.group)
    if context.options.is_resuming and inputs.model.notes.get(TEST_FINGERPRINT_NOTE) != test_fingerprint:
        raise FastconvError(f"cannot resume {context.path}: the test data has changed since the run began")
    if dataset.task == "multiclass" and not np.isin(test.y, dataset.train.y).any():
        raise FastconvError(f"none of the test labels, such as {test.y[0]}, is among the training labels")
    return test_fingerprint


def _select_validation_samples(dataset: Dataset) -> Split | None:
    """Drop the validation samples of classes that the training split lacks, and add a note on such classes."""
    validation = dataset.validation
    if dataset.task == "multiclass":
        train_labels = dataset.train.y
        if dataset.test and (unknown_classes := np.setdiff1d(dataset.test.y, train_labels)).size:
            dataset.notes.append(
                f"test classes with no training samples, such as {unknown_classes[0]}, count as errors"
            )
        if validation and not (is_known := np.isin(validation.y, train_labels)).all():
            dataset.notes.append(f"left out {(~is_known).sum():,} validation samples of classes that training lacks")
            validation = validation.take(np.flatnonzero(is_known))
    return validation or None


def _record_samples(inputs: RunInputs, validation_split: float, is_inverted: bool) -> None:
    """Add the training and validation samples to the model's record. With a `validation_split`, `fit` adds them."""
    dataset = inputs.dataset
    record = inputs.model.sample_record
    if record.seed is None:
        record = dataclasses.replace(record, seed=inputs.settings.seed)
    if not validation_split:
        record = record.add_split(dataset.train.hashes, dataset.validation.hashes if dataset.validation else None)
    elif is_inverted:  # `fit` hashes only the inverted samples
        record = record.add_validated(dataset.train.hashes)
    inputs.model.sample_record = record
