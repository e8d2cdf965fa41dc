"""The keys that training writes to files. They are format version 1, and their order determines a file's bytes."""

import dataclasses

import pytest

import fastconv as fc
from fastconv.formats import checkpoint_schema as schema
from fastconv.formats.archive import read_archive
from fastconv.training import OPTIMIZERS, SCHEDULES
from fastconv.training.provenance import Provenance
from fastconv.training.state import Progress
from tests.training.helpers import make_blobs, make_mlp

COMMON_OPTIMIZER_KEYS = "lr weight_decay clip_norm clip_value"


def join_keys(record):
    return " ".join(record)


def test_checkpoint_keys(tmp_path):
    model = fc.Sequential([fc.Dense(3, bias=False)], (5,), seed=0)
    callbacks = [fc.KeepBest(mode="max"), fc.EarlyStopping()]
    model.fit(*make_blobs(), epochs=2, validation_split=0.2, callbacks=callbacks, checkpoint=tmp_path / "c")
    header, arrays = read_archive(tmp_path / "c")
    run = header["run"]
    assert join_keys(run) == "history position settings callbacks finished"
    assert join_keys(run["history"]) == "recipe epochs train_seconds compile_seconds samples_seen interrupted"
    assert join_keys(run["position"]) == "epoch step epoch_step sums seconds lr base_lr"
    assert join_keys(run["settings"]) == "seed shuffle validation_split planned_batch data prior_steps"
    assert {name: join_keys(record) for name, record in run["callbacks"].items()} == {
        "KeepBest.0": "monitor mode min_delta",
        "EarlyStopping.0": "monitor mode min_delta patience restore_best_weights",
    }
    assert set(arrays) == {
        "0.weight",
        "run/KeepBest.0/0.weight",
        "run/last/0.weight",
        "run/optimizer/0.weight.momentum",
        "run/optimizer/0.weight.variance",
        "run/optimizer/steps",
    }


def test_model_note_keys(tmp_path):
    make_mlp(task="multiclass", recipe=fc.Recipe(augmentation=fc.Augmentation(shift=1))).save(tmp_path / "m")
    notes = read_archive(tmp_path / "m")[0]["notes"]
    assert join_keys(notes) == "recipe fastconv.provenance"
    assert join_keys(notes["recipe"]) == "epochs batch_size optimizer schedule augmentation"
    assert join_keys(notes["recipe"]["augmentation"]) == "shift flip rotate scale squeeze shear elastic smoothness"
    assert join_keys(notes["fastconv.provenance"]) == (
        "step_count initial_checksum samples label_checksum feature_names target_names target_offset "
        "is_task_inferred is_from_first_release"
    )


@pytest.mark.parametrize(
    "section, value, name, keys",
    [
        ("optimizer", fc.SGD(), "sgd", f"{COMMON_OPTIMIZER_KEYS} momentum nesterov"),
        ("optimizer", fc.Adam(), "adam", f"{COMMON_OPTIMIZER_KEYS} betas eps"),
        ("optimizer", fc.AdamW(), "adamw", f"{COMMON_OPTIMIZER_KEYS} betas eps"),
        ("optimizer", fc.RMSprop(), "rmsprop", f"{COMMON_OPTIMIZER_KEYS} alpha eps momentum centered"),
        ("optimizer", fc.Adadelta(), "adadelta", f"{COMMON_OPTIMIZER_KEYS} rho eps"),
        ("optimizer", fc.SDLM(), "sdlm", f"{COMMON_OPTIMIZER_KEYS} damping samples"),
        ("schedule", fc.Constant(), "constant", "warmup"),
        ("schedule", fc.StepDecay(), "step", "warmup every gamma"),
        ("schedule", fc.Cosine(), "cosine", "warmup final"),
        ("schedule", fc.OneCycle(), "one_cycle", "warmup rise start final"),
        ("schedule", fc.Piecewise(), "piecewise", "warmup after values"),
        ("schedule", lambda epoch: 0.5**epoch, "function", "warmup values initial_lr"),
    ],
)
def test_optimizer_and_schedule_keys(section, value, name, keys):
    recipe = fc.Recipe(**{section: value})
    record = recipe.to_dict()
    assert join_keys(record[section]) == f"{keys} name"
    assert record[section]["name"] == name
    assert fc.Recipe.from_dict(record) == recipe


def test_schema_covers_every_dataclass_field():
    tables = {
        fc.History: schema.HISTORY_KEYS,
        fc.Recipe: schema.RECIPE_KEYS,
        fc.Augmentation: schema.AUGMENTATION_KEYS,
        fc.KeepBest: schema.CALLBACK_KEYS[schema.KEEP_BEST],
        fc.EarlyStopping: schema.CALLBACK_KEYS[schema.EARLY_STOPPING],
        fc.ReduceLROnPlateau: schema.CALLBACK_KEYS[schema.REDUCE_LR_ON_PLATEAU],
        Progress: schema.POSITION_KEYS,
        Provenance: schema.PROVENANCE_KEYS,
        **{cls: schema.OPTIMIZER_KEYS[name] for name, cls in OPTIMIZERS.items()},
        **{cls: schema.SCHEDULE_KEYS[name] for name, cls in SCHEDULES.items()},
    }
    for cls, table in tables.items():
        assert set(table.values()) == {field.name for field in dataclasses.fields(cls)}, cls
