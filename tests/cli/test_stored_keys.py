"""The keys in the files that the commands write. They are part of the file format, so no rename may change them."""

import dataclasses
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import fastconv as fc
from fastconv.cli.settings import FIELD_BY_KEY, Settings
from tests.cli.helpers import invoke_cli, read_summary

STORED_SETTINGS = {
    "data": "a.csv",
    "test": "b.csv",
    "model": "mlp",
    "epochs": 1,
    "batch_size": 8,
    "optimizer": "sgd",
    "lr": 0.01,
    "momentum": 0.5,
    "weight_decay": 0.001,
    "clip_norm": 2.0,
    "schedule": "cosine",
    "loss": "mse",
    "augment": "none",
    "balance_classes": False,
    "validation_split": 0.25,
    "early_stopping": 3,
    "keep_best": True,
    "freeze": False,
    "label_column": "y",
    "ignore_column": ["p"],
    "keep_column": ["q"],
    "header": True,
    "decimal": ".",
    "shape": "2",
    "task": "regression",
    "normalise": "0,2",
    "seed": 5,
}
TRAIN_ARGUMENTS = """
    a.csv --test b.csv --model mlp --epochs 1 --batch-size 8 --optimizer sgd --lr 0.01 --momentum 0.5
    --weight-decay 0.001 --clip-norm 2 --schedule cosine --loss mse --augment none --validation-split 0.25
    --early-stopping 3 --keep-best --label-column y --ignore-column p --keep-column q --header --decimal .
    --shape 2 --task regression --normalise 0,2 --seed 5
"""
SUMMARY_KEYS = """
    model parameters task classes input_shape train_samples test_samples test_duplicates test_accuracy test_loss
    train_seconds compile_seconds images_per_second epochs batch_size optimizer lr seed threads ranks recipe settings
    version
"""


@pytest.fixture
def regression_run():
    rng = np.random.default_rng(0)
    for name in "a.csv", "b.csv":
        np.savetxt(name, rng.normal(size=(40, 4)), delimiter=",", header="p,q,r,y", comments="")
    invoke_cli("train", *shlex.split(TRAIN_ARGUMENTS), "--out", "run")
    return Path("run")


def test_every_settings_field_has_a_key():
    assert sorted(FIELD_BY_KEY.values()) == sorted(field.name for field in dataclasses.fields(Settings))


def test_settings_are_stored_under_option_names(regression_run):
    expected = STORED_SETTINGS | {"data": str(Path("a.csv").absolute()), "test": str(Path("b.csv").absolute())}
    assert fc.load(regression_run / "checkpoint.safetensors").notes["command"] == expected
    assert read_summary(regression_run)["settings"] == expected
    assert Settings.from_dict(expected).to_dict() == expected


def test_note_keys(trained_run):
    model_keys = {"preset", "format"}
    checkpoint_keys = model_keys | {"command", "command_test_data", "command_splits_by_content"}
    assert fc.load(trained_run / "model.safetensors").notes.keys() == model_keys
    assert fc.load(trained_run / "checkpoint.safetensors").notes.keys() == checkpoint_keys


def test_classification_result_keys(trained_run, image_directory):
    assert read_summary(trained_run).keys() == {
        *SUMMARY_KEYS.split(),
        "test_balanced_accuracy",
        "test_majority_baseline",
    }
    assert (trained_run / "metrics.csv").read_text().splitlines()[
        0
    ] == "epoch,loss,accuracy,lr,seconds,images_per_second"
    options = "--json", "--reject-gap", 0.1, "--target-error", 0.1
    result = json.loads(invoke_cli("evaluate", trained_run, image_directory, *options).stdout)
    expected_keys = """
        samples training_samples loss accuracy balanced_accuracy majority_baseline rejected accepted_accuracy
        reject_gap rejected_at_target classes confusion
    """
    assert list(result) == expected_keys.split()
    assert list(result["classes"][0]) == ["class", "precision", "recall", "f1", "samples"]


def test_regression_result_keys(regression_run):
    assert read_summary(regression_run).keys() == {*SUMMARY_KEYS.split(), "test_mae", "test_rmse", "test_r2"}
    result = json.loads(invoke_cli("evaluate", regression_run, "b.csv", "--json").stdout)
    assert list(result) == ["samples", "training_samples", "loss", "mae", "rmse", "r2"]
