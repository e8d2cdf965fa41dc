"""The settings of a training run: their resolution from the options, and their stored form."""

import os
from dataclasses import dataclass, field

from fastconv.cli.options import SettingValues
from fastconv.data.load import is_named_set
from fastconv.errors import FastconvError
from fastconv.models.selection import PRESET_NAMES, normalise_preset_name

DEFAULT_VALIDATION_SPLIT = 0.1
CHANGEABLE_ON_RESUME = ("data", "test", "epochs")  # the data may have moved; its fingerprint is checked

# Each key is an option's name, and is stored in the checkpoint and in summary.json, in this order.
FIELD_BY_KEY = {
    "data": "data_source",
    "test": "test_source",
    "model": "model_source",
    "epochs": "epochs",
    "batch_size": "batch_size",
    "optimizer": "optimizer",
    "lr": "lr",
    "momentum": "momentum",
    "weight_decay": "weight_decay",
    "clip_norm": "clip_norm",
    "schedule": "schedule",
    "loss": "loss",
    "augment": "augmentation",
    "balance_classes": "balance_classes",
    "validation_split": "validation_split",
    "early_stopping": "early_stopping",
    "keep_best": "keep_best",
    "freeze": "freeze",
    "unfreeze": "unfreeze",
    "label_column": "label_column",
    "ignore_column": "ignore_columns",
    "keep_column": "keep_columns",
    "header": "header",
    "decimal": "decimal",
    "shape": "shape",
    "task": "task",
    "normalise": "normalisation",
    "seed": "seed",
    "pretrained": "pretrained",
    "weights": "weights_path",
}
OPTIONAL_KEYS = ("pretrained", "weights", "unfreeze")  # stored only if given
NEGATABLE_KEYS = ("header", "pretrained")  # --no-KEY gives False


@dataclass(frozen=True)
class Settings:
    """The options that determine a run's result."""

    data_source: str | None = None
    test_source: str | None = None
    model_source: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    optimizer: str | None = None
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    schedule: str | None = None
    loss: str | None = None
    augmentation: str | None = None
    balance_classes: bool = False
    validation_split: float | None = None
    early_stopping: int | None = None
    keep_best: bool = False
    freeze: bool = False
    unfreeze: bool | None = None
    label_column: str | list[str] | None = None  # a list for two or more
    ignore_columns: list[str] = field(default_factory=list)
    keep_columns: list[str] = field(default_factory=list)
    header: bool | None = None
    decimal: str | None = None
    shape: str | None = None
    task: str | None = None
    normalisation: str | None = None
    seed: int = 0
    pretrained: bool | None = None
    weights_path: str | None = None

    @classmethod
    def from_dict(cls, values: SettingValues) -> Settings:
        """A missing key gets its default: an earlier release stored fewer keys."""
        return cls(**{FIELD_BY_KEY[key]: value for key, value in values.items()})

    def to_dict(self) -> SettingValues:
        values = {key: getattr(self, field_name) for key, field_name in FIELD_BY_KEY.items()}
        return {key: value for key, value in values.items() if value is not None or key not in OPTIONAL_KEYS}

    @property
    def restores_best_epoch(self) -> bool:
        return bool(self.early_stopping or self.keep_best)

    def get_validation_split(self, has_validation_data: bool) -> float:
        """The fraction of the training split to validate on. Epoch selection never uses the test split."""
        if has_validation_data and self.validation_split:
            raise FastconvError(
                f"the data has its own validation split, so omit --validation-split {self.validation_split}"
            )
        if self.validation_split is None and not has_validation_data and self.restores_best_epoch:
            return DEFAULT_VALIDATION_SPLIT
        return self.validation_split or 0.0


def resolve_settings(parsed_values: SettingValues) -> Settings:
    return Settings.from_dict(_select_given_values(parsed_values))


def resolve_resumed_settings(stored: Settings, parsed_values: SettingValues) -> Settings:
    """`stored` updated with the given options, of which only CHANGEABLE_ON_RESUME may differ from it."""
    stored_values = stored.to_dict()
    given_values = _select_given_values(parsed_values)
    for key, value in given_values.items():
        if key not in CHANGEABLE_ON_RESUME and value != stored_values.get(key):
            raise FastconvError(
                f"a resumed run keeps its settings, so --{key.replace('_', '-')} cannot change to {value}. "
                "To continue training with other settings, give its model.safetensors as --model"
            )
    return Settings.from_dict(stored_values | given_values)


def is_preset_name(model_source: str) -> bool:
    """A preset's name never means a path, since a run directory may have that name. ./NAME is the path."""
    return normalise_preset_name(model_source) in PRESET_NAMES


def _select_given_values(parsed_values: SettingValues) -> SettingValues:
    """The options that the user gave, in their stored form."""
    given_values: SettingValues = {}
    for key in FIELD_BY_KEY:
        value = parsed_values[key]
        is_unset_flag = value is False and key not in NEGATABLE_KEYS
        if value in (None, ()) or is_unset_flag:
            continue
        if key in ("data", "test"):
            value = value if is_named_set(value) else _make_absolute(value)
        elif key == "model":
            value = value if is_preset_name(value) else _make_absolute(value)
        elif key == "weights":
            value = _make_absolute(value)
        elif key == "label_column" and len(value) == 1:
            value = value[0]
        elif isinstance(value, tuple):
            value = list(value)
        given_values[key] = value
    return given_values


def _make_absolute(source: str) -> str:
    """An existing path becomes absolute, so that the run resumes from any working directory."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else source
