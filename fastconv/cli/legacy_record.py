"""Reconstructing the SampleRecord of a run from the first release, which stored none."""

import contextlib
from pathlib import Path

import numpy as np

from fastconv.cli.notes import FORMAT_NOTE, SETTINGS_NOTE, TEST_FINGERPRINT_NOTE
from fastconv.cli.run_directory import CHECKPOINT_FILE
from fastconv.cli.settings import Settings
from fastconv.data import Dataset, SampleRecord
from fastconv.data.normalisation import fit_preprocessing
from fastconv.data.splitting.held_out import get_strata, split_test_by_position
from fastconv.data.splitting.stratified import Indices, split_by_position
from fastconv.errors import FastconvError
from fastconv.formats.archive import read_archive, translate_read_errors
from fastconv.training import Model
from fastconv.training.arrays import compute_fingerprint
from fastconv.training.distributed import SINGLE_PROCESS

COMMON_SEEDS = (*range(10), 42, 123, 1234)


def recover_sample_record(model: Model, model_path: str, dataset: Dataset, seed: int) -> None:
    """Set `model.sample_record` if the run was split from the undivided `dataset`.

    The run's checkpoint has the seed and the test split's fingerprint. Without that file, `seed` and COMMON_SEEDS are
    tried, and a split is recognised by the normalisation of its training rows.
    """
    if model.sample_record or not model.provenance.is_from_first_release or FORMAT_NOTE not in model.notes:
        return
    stored_settings, test_fingerprint = _read_checkpoint_notes(model_path)
    seeds = dict.fromkeys([seed, *COMMON_SEEDS])
    candidates = [stored_settings] if stored_settings else [Settings(seed=candidate) for candidate in seeds]
    all_rows = np.arange(len(dataset.train))
    if _has_normalisation(model, dataset, all_rows):
        model.sample_record = _make_record(dataset, all_rows, candidates[0])
        return
    for settings in candidates:
        with contextlib.suppress(FastconvError):  # data that cannot be split is not the run's
            train_rows, test_rows = split_test_by_position(dataset, settings.seed)
            if _has_fingerprint(dataset, test_rows, test_fingerprint) or _has_normalisation(model, dataset, train_rows):
                model.sample_record = _make_record(dataset, train_rows, settings)
                return
    extrema = [value for value in model.preprocessing.raw_range or () if value % 1]  # integers can match by chance
    if len(extrema) == 2 and all((dataset.train.x == value).any() for value in extrema):
        raise FastconvError(
            f"{model_path} was trained on some of this data, but does not record which samples; use its run "
            "directory with the data as it was then, or separate test data"
        )


def _read_checkpoint_notes(model_path: str) -> tuple[Settings | None, str | None]:
    """The settings and the test fingerprint in the checkpoint beside the model. Each is None if it is missing."""
    path = Path(model_path).expanduser()
    checkpoint_path = (path if path.is_dir() else path.parent) / CHECKPOINT_FILE
    if not checkpoint_path.is_file():
        return None, None
    header = read_archive(checkpoint_path)[0]
    with translate_read_errors(checkpoint_path):
        notes = header["notes"]
        settings = Settings.from_dict(notes[SETTINGS_NOTE]) if SETTINGS_NOTE in notes else None
        return settings, notes.get(TEST_FINGERPRINT_NOTE)


def _has_fingerprint(dataset: Dataset, rows: Indices, expected: str | None) -> bool:
    if expected is None:
        return False
    test = dataset.train.take(rows)
    return compute_fingerprint([test.x, test.y], SINGLE_PROCESS) == expected


def _has_normalisation(model: Model, dataset: Dataset, rows: Indices) -> bool:
    """Whether the model's scale and offset are those computed from `rows`."""
    learned = fit_preprocessing(dataset.train.x, rows)
    return learned.scale == model.preprocessing.scale and learned.offset == model.preprocessing.offset


def _make_record(dataset: Dataset, rows: Indices, settings: Settings) -> SampleRecord:
    """The record of a run that took its training and validation samples from `rows`."""
    hashes = dataset.train.hashes[rows]
    record = SampleRecord(settings.seed)
    validation_split = settings.get_validation_split(dataset.validation is not None)
    if not validation_split:
        return record.add_split(hashes)
    strata = get_strata(dataset)
    row_strata = None if strata is None else strata[rows]
    train_indices, validation_indices = split_by_position(len(rows), row_strata, validation_split, settings.seed)
    return record.add_split(hashes[train_indices], hashes[validation_indices])
