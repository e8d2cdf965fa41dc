"""The keys under which a file stores a training run, a recipe and a model's provenance.

Each table maps a stored key to the Python attribute that holds its value. The keys and their order are the file
format and never change; rename an attribute by editing the value.
"""

from fastconv.formats.archive import NamedArrays
from fastconv.formats.native import RUN_PREFIX

type KeyTable = dict[str, str]

# header[RUN] and its sections.
RUN = "run"
HISTORY = "history"
POSITION = "position"
SETTINGS = "settings"
CALLBACKS = "callbacks"
FINISHED = "finished"

HISTORY_KEYS = {
    "recipe": "recipe",
    "epochs": "epochs",
    "train_seconds": "train_seconds",
    "compile_seconds": "compile_seconds",
    "samples_seen": "samples_seen",
    "interrupted": "interrupted",
}
POSITION_KEYS = {
    "epoch": "epoch",
    "step": "step",
    "epoch_step": "epoch_step",
    "sums": "epoch_sums",
    "seconds": "epoch_seconds",
    "lr": "last_lr",
    "base_lr": "base_lr",
}

# The keys of SETTINGS. Release 0.1.0 wrote no PRIOR_STEPS.
SEED = "seed"
SHUFFLE = "shuffle"
VALIDATION_SPLIT = "validation_split"
PLANNED_BATCH_SIZE = "planned_batch"
DATA_FINGERPRINT = "data"
PRIOR_STEPS = "prior_steps"

# CALLBACKS has a record for each of these built-in callbacks, under "NAME.N".
KEEP_BEST = "KeepBest"
EARLY_STOPPING = "EarlyStopping"
REDUCE_LR_ON_PLATEAU = "ReduceLROnPlateau"
_MONITOR_KEYS = {"monitor": "monitor", "mode": "mode", "min_delta": "min_delta"}
CALLBACK_KEYS = {
    KEEP_BEST: _MONITOR_KEYS,
    EARLY_STOPPING: {**_MONITOR_KEYS, "patience": "patience", "restore_best_weights": "restore_best_weights"},
    REDUCE_LR_ON_PLATEAU: {
        **_MONITOR_KEYS,
        "factor": "factor",
        "patience": "patience",
        "cooldown": "cooldown",
        "min_lr": "min_lr",
        "verbose": "verbose",
    },
}

# Array groups. A callback's group is its "NAME.N".
OPTIMIZER_GROUP = "optimizer"
LAST_WEIGHTS_GROUP = "last"

# Keys of header["notes"].
PRESET_NOTE = "preset"
PRETRAINED_NOTE = "pretrained"  # the repository or the file name of the weights that a backbone started from
UNFROZEN_LR_NOTE = "unfrozen_lr"  # [the recipe's rate for a new head, the rate that replaces it once more layers train]
DYNAMIC_SIZE_NOTE = "dynamic_size"  # true if the ONNX file left the input's spatial sizes open
RECIPE_NOTE = "recipe"
PROVENANCE_NOTE = "fastconv.provenance"

RECIPE_KEYS = {
    "epochs": "epochs",
    "batch_size": "batch_size",
    "optimizer": "optimizer",
    "schedule": "schedule",
    "augmentation": "augmentation",
}
TYPE_NAME = "name"  # the last key of an optimizer's or a schedule's record; its value selects the table below
CUSTOM_SCHEDULE = "custom"
FUNCTION_SCHEDULE = "function"
_COMMON_OPTIMIZER_KEYS = {
    "lr": "lr",
    "weight_decay": "weight_decay",
    "clip_norm": "clip_norm",
    "clip_value": "clip_value",
}
_ADAM_KEYS = {**_COMMON_OPTIMIZER_KEYS, "betas": "betas", "eps": "eps"}
OPTIMIZER_KEYS = {
    "sgd": {**_COMMON_OPTIMIZER_KEYS, "momentum": "momentum", "nesterov": "nesterov"},
    "adam": _ADAM_KEYS,
    "adamw": _ADAM_KEYS,
    "rmsprop": {
        **_COMMON_OPTIMIZER_KEYS,
        "alpha": "alpha",
        "eps": "eps",
        "momentum": "momentum",
        "centered": "centered",
    },
    "adadelta": {**_COMMON_OPTIMIZER_KEYS, "rho": "rho", "eps": "eps"},
    "sdlm": {**_COMMON_OPTIMIZER_KEYS, "damping": "damping", "samples": "samples"},
}
SCHEDULE_KEYS: dict[str, KeyTable] = {
    "constant": {"warmup": "warmup"},
    "step": {"warmup": "warmup", "every": "every", "gamma": "gamma"},
    "cosine": {"warmup": "warmup", "final": "final"},
    "one_cycle": {"warmup": "warmup", "rise": "rise", "start": "start", "final": "final"},
    "piecewise": {"warmup": "warmup", "after": "after", "values": "values"},
    FUNCTION_SCHEDULE: {"warmup": "warmup", "values": "values", "initial_lr": "initial_lr"},
    CUSTOM_SCHEDULE: {},
}
AUGMENTATION_KEYS = {
    "shift": "shift",
    "flip": "flip",
    "rotate": "rotate",
    "scale": "scale",
    "squeeze": "squeeze",
    "shear": "shear",
    "elastic": "elastic",
    "smoothness": "smoothness",
}

PROVENANCE_KEYS = {
    "step_count": "step_count",
    "initial_checksum": "initial_checksum",
    "samples": "samples",
    "label_checksum": "label_checksum",
    "feature_names": "feature_names",
    "target_names": "target_names",
    "target_offset": "target_offset",
    "is_task_inferred": "is_task_inferred",
    "is_from_first_release": "is_from_first_release",
}


def flatten_array_groups(groups: dict[str, NamedArrays]) -> NamedArrays:
    return {f"{RUN_PREFIX}{group}/{key}": array for group, arrays in groups.items() for key, array in arrays.items()}


def extract_array_group(arrays: NamedArrays, group: str) -> NamedArrays:
    prefix = f"{RUN_PREFIX}{group}/"
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
