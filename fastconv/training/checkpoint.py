"""Checkpoints: model files that also store the config and a snapshot of a run. formats/ has their schema."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats import checkpoint_schema as schema
from fastconv.formats.archive import JsonObject, NamedArrays, read_archive, translate_read_errors, write_archive
from fastconv.formats.atomic import PathLike
from fastconv.formats.checkpoint_schema import extract_array_group
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.native import RUN_PREFIX, deserialize_model, serialize_model
from fastconv.formats.records import decode_record, encode_record
from fastconv.formats.schema import encode_graph
from fastconv.formats.weights import assign_weights, copy_weights
from fastconv.graph import CustomLoss, Graph, Loss
from fastconv.graph.layer import validate_float, validate_int
from fastconv.training.callbacks import Callback, EarlyStopping, KeepBest, ReduceLROnPlateau
from fastconv.training.config import TrainConfig
from fastconv.training.history import History
from fastconv.training.objective import Label
from fastconv.training.recipe import Recipe
from fastconv.training.state import SUM_COUNT, Progress, Snapshot

_BUILTIN_LOGS = {"epoch", "loss", "accuracy", "exact_match", "mae", "rmse", "r2", "lr", "seconds", "images_per_second"}
_CALLBACK_TYPES: dict[str, type[Callback]] = {
    schema.KEEP_BEST: KeepBest,
    schema.EARLY_STOPPING: EarlyStopping,
    schema.REDUCE_LR_ON_PLATEAU: ReduceLROnPlateau,
}
_CALLBACK_NAMES = {callback_type: name for name, callback_type in _CALLBACK_TYPES.items()}


class Checkpoint(NamedTuple):
    """A run resumes from `snapshot.weights`. When writing, leave them empty if they are the weights of `spec`."""

    spec: ModelSpec
    config: TrainConfig
    snapshot: Snapshot


def write_checkpoint(path: PathLike, checkpoint: Checkpoint, is_finished: bool) -> None:
    spec, config, snapshot = checkpoint
    callbacks = _name_callbacks(config.callbacks)
    header, arrays = serialize_model(spec)
    recipe = config.recipe.to_dict()
    header[schema.RUN] = {
        schema.HISTORY: encode_record(snapshot.history, schema.HISTORY_KEYS, recipe=recipe, interrupted=False),
        schema.POSITION: encode_record(snapshot.progress, schema.POSITION_KEYS),
        schema.SETTINGS: _encode_settings(config, snapshot.planned_batch_size),
        schema.CALLBACKS: {
            name: encode_record(callback, schema.CALLBACK_KEYS[_CALLBACK_NAMES[type(callback)]])
            for name, callback in callbacks.items()
            if type(callback) in _CALLBACK_NAMES
        },
        schema.FINISHED: is_finished,
    }
    groups = {schema.OPTIMIZER_GROUP: snapshot.optimizer_state, schema.LAST_WEIGHTS_GROUP: snapshot.weights}
    groups |= {name: callback.state() for name, callback in callbacks.items()}
    write_archive(path, header, arrays | schema.flatten_array_groups(groups))


def read_checkpoint(
    path: PathLike, graph: Graph, loss: Loss | CustomLoss | None, callbacks: Sequence[Callback]
) -> Checkpoint:
    """The checkpoint of a model with the layers of `graph`. `graph` and `loss` supply any custom classes.

    `callbacks` load their stored state. The result's config has them, and then the other stored callbacks.
    """
    header, arrays = read_archive(path)
    with translate_read_errors(path):
        if schema.RUN not in header:
            raise FastconvError("it is a model, not a checkpoint; load it and fit without resume=True")
        spec = deserialize_model(header, arrays, [*graph.layers.values(), loss])
        if _serialize_graph(spec.graph) != _serialize_graph(graph):
            raise FastconvError("it is the checkpoint of a model with other layers; fc.load(path) gives that model")
        if last_weights := extract_array_group(arrays, schema.LAST_WEIGHTS_GROUP):
            assign_weights(spec.graph, last_weights)
        run = header[schema.RUN]
        settings = run[schema.SETTINGS]
        snapshot = Snapshot(
            weights=copy_weights(spec.graph),
            optimizer_state=extract_array_group(arrays, schema.OPTIMIZER_GROUP),
            planned_batch_size=validate_int(schema.PLANNED_BATCH_SIZE, settings[schema.PLANNED_BATCH_SIZE]),
            progress=_decode_progress(run[schema.POSITION]),
            history=_decode_history(run[schema.HISTORY]),
        )
        validate_float(schema.VALIDATION_SPLIT, settings[schema.VALIDATION_SPLIT] or 0.0, 0.0, 1.0)
        has_prior_steps = schema.PRIOR_STEPS in settings
        config = TrainConfig(
            recipe=snapshot.history.recipe,
            seed=validate_int(schema.SEED, settings[schema.SEED], 0),
            shuffle=settings[schema.SHUFFLE],
            validation_split=settings[schema.VALIDATION_SPLIT],
            prior_steps=validate_int(schema.PRIOR_STEPS, settings[schema.PRIOR_STEPS], 0) if has_prior_steps else None,
            data_fingerprint=settings[schema.DATA_FINGERPRINT],
            callbacks=_restore_callbacks(callbacks, run[schema.CALLBACKS], arrays),
            checkpoint_path=path,
        )
        return Checkpoint(spec, config, snapshot)


def check_overwritable(path: PathLike, graph: Graph, classes: list[Label] | None) -> None:
    """A new run may replace only the weights that it starts from, or a finished run of the same shapes and classes."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        return
    header, arrays = read_archive(path)
    with translate_read_errors(path):
        run = header.get(schema.RUN)
        step_count = None if run is None else run[schema.POSITION]["step"]
        is_unfinished = step_count and not header[schema.RUN][schema.FINISHED]
    if is_unfinished:
        raise FastconvError(f"{path} holds an unfinished run: pass resume=True to continue it, or delete it")
    stored_shapes = {key: array.shape for key, array in arrays.items() if not key.startswith(RUN_PREFIX)}
    is_same_model = stored_shapes == {key: parameter.shape for key, parameter in graph.parameters.items()}
    if is_same_model and (run is None or header.get("classes") != classes):
        is_same_model = all(np.array_equal(arrays[key], parameter.value) for key, parameter in graph.parameters.items())
    if not is_same_model and (run is None or step_count):
        raise FastconvError(f"checkpoint={path} holds another model, which would be lost; give another path")


def _encode_settings(config: TrainConfig, planned_batch_size: int) -> JsonObject:
    settings = {
        schema.SEED: config.seed,
        schema.SHUFFLE: config.shuffle,
        schema.VALIDATION_SPLIT: config.validation_split,
        schema.PLANNED_BATCH_SIZE: planned_batch_size,
        schema.DATA_FINGERPRINT: config.data_fingerprint,
    }
    if config.prior_steps is not None:
        settings[schema.PRIOR_STEPS] = config.prior_steps
    return settings


def _decode_progress(record: JsonObject) -> Progress:
    progress = Progress(**decode_record(record, schema.POSITION_KEYS))
    validate_int("epoch", progress.epoch, 0)
    validate_int("step", progress.step, 0)
    validate_int("epoch_step", progress.epoch_step, 0)
    validate_float("seconds", progress.epoch_seconds, 0.0)
    if progress.base_lr is not None:
        validate_float("base_lr", progress.base_lr, 0.0)
    progress.epoch_sums = [validate_float(f"sums[{index}]", progress.epoch_sums[index]) for index in range(SUM_COUNT)]
    return progress


def _decode_history(record: JsonObject) -> History:
    attributes = decode_record(record, schema.HISTORY_KEYS)
    history = History(Recipe.from_dict(attributes.pop("recipe")), **attributes)
    if not isinstance(history.epochs, list) or not all("loss" in logs for logs in history.epochs):
        raise FastconvError(f"its history is damaged: epochs must be rows with a loss, not {history.epochs!r:.100}")
    log_names = [name for logs in history.epochs[:1] for name in logs if name.removeprefix("val_") in _BUILTIN_LOGS]
    values = [history.train_seconds, history.compile_seconds, history.samples_seen]
    values += [logs[name] for logs in history.epochs for name in log_names]
    for value in values:
        if not isinstance(value, int | float):
            raise FastconvError(f"its history is damaged: expected a number, not {value!r:.100}")
    return history


def _restore_callbacks(given: Sequence[Callback], records: JsonObject, arrays: NamedArrays) -> tuple[Callback, ...]:
    callbacks = list(given)
    given_names = _name_callbacks(given)
    for name, record in records.items():
        if name not in given_names:
            type_name = name.partition(".")[0]
            callbacks.append(_CALLBACK_TYPES[type_name](**decode_record(record, schema.CALLBACK_KEYS[type_name])))
    for name, callback in _name_callbacks(callbacks).items():
        callback.load_state(extract_array_group(arrays, name))
    return tuple(callbacks)


def _name_callbacks(callbacks: Iterable[Callback]) -> dict[str, Callback]:
    """Each callback as "CLASS.N". N counts within its class, so that other callbacks do not affect the name."""
    counts: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        type_name = _CALLBACK_NAMES.get(type(callback), type(callback).__name__)
        named[f"{type_name}.{counts[type_name]}"] = callback
        counts[type_name] += 1
    return named


def _serialize_graph(graph: Graph) -> str:
    return json.dumps(encode_graph(graph), sort_keys=True, default=repr)
