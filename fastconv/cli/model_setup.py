"""Building the model of a new run, or adapting a saved one to the data.

The two are loaded together: a preset takes its shape from the data, and a saved model determines how the data is read.
"""

import dataclasses
import os
import warnings

import numpy as np

from fastconv.cli.data_loading import load_dataset, load_dataset_for_model
from fastconv.cli.input_format import is_channels_last_dense
from fastconv.cli.input_scaling import (
    adapt_preprocessing,
    is_input_scale_unknown,
    require_byte_scale,
    set_normalisation,
)
from fastconv.cli.input_shape import resize_model
from fastconv.cli.model_files import load_model
from fastconv.cli.notes import FORMAT_NOTE
from fastconv.cli.settings import Settings, is_preset_name
from fastconv.cli.terminal import Console
from fastconv.cli.user_code import call_builder, convert_module, is_data_dependent, load_builder, parse_builder_file
from fastconv.data import Dataset
from fastconv.data.dataset import ProgressCallback, describe_shape
from fastconv.data.normalisation import fit_preprocessing
from fastconv.errors import FastconvError, ShapeError
from fastconv.formats.checkpoint_schema import DYNAMIC_SIZE_NOTE, PRETRAINED_NOTE
from fastconv.models.backbones import BACKBONES, IMAGENET_SHAPE, Backbone
from fastconv.models.selection import PRESET_NAMES, PixelScaleWarning, for_data, normalise_preset_name
from fastconv.models.weight_files import fetch_weights, resolve_weights_path
from fastconv.training import Model
from fastconv.training.transforms import TARGET_SCALING_NAME


def set_up_model(settings: Settings, custom_file: str | None, console: Console) -> tuple[Model, Dataset]:
    """The model that --model names, ready to train, and its data."""
    _validate_weight_options(settings)
    model, dataset = _load_model_and_dataset(settings, custom_file, console)
    if settings.unfreeze:
        _unfreeze_layers(model)
    _configure_preprocessing(model, dataset, settings)
    _record_data_format(model, dataset)
    return model, dataset


def _unfreeze_layers(model: Model) -> None:
    """RBF centres and the scaling of regression targets are fixed by design, and stay so."""
    for layer in model.layers:
        if not layer.outputs_distances and layer.name != TARGET_SCALING_NAME:
            layer.trainable = True


def _get_backbone(source: str | None) -> Backbone | None:
    return BACKBONES.get(normalise_preset_name(source or ""))


def _validate_weight_options(settings: Settings) -> None:
    source = settings.model_source
    actual = f", not {source}" if source else ""
    is_preset = source is None or is_preset_name(source)
    is_backbone = _get_backbone(source) is not None
    if settings.freeze and settings.unfreeze:
        raise FastconvError("give --freeze or --unfreeze, not both")
    if settings.pretrained is False and settings.weights_path:
        raise FastconvError(f"give --no-pretrained or --weights {settings.weights_path}, not both")
    if settings.pretrained is False and not is_preset:
        raise FastconvError(f"--no-pretrained needs a preset as --model{actual}, which has its own weights")
    if (settings.pretrained or settings.weights_path) and not is_backbone:
        option = "--weights" if settings.weights_path else "--pretrained"
        raise FastconvError(f"{option} needs one of {', '.join(BACKBONES)} as --model{actual}")
    if settings.freeze and is_preset and (not is_backbone or settings.pretrained is False):
        raise FastconvError(
            "--freeze is for fine-tuning: give a pretrained backbone, FILE.py:FUNCTION, or a .safetensors or .onnx "
            f"file as --model{actual}{' with --no-pretrained' * is_backbone}"
        )


def _load_model_and_dataset(settings: Settings, custom_file: str | None, console: Console) -> tuple[Model, Dataset]:
    source = settings.model_source
    if source is None or is_preset_name(source):
        return _build_preset(settings, console)
    if parse_builder_file(source):
        return _build_user_model(source, settings, console.update_progress)
    if _is_saved_model(source):
        model = load_model(source, custom_file, settings.shape)
        model, dataset = _match_model_to_data(model, settings, console.update_progress)
        return _adapt_head(model, dataset, settings), dataset
    raise FastconvError(
        f"--model is a preset ({', '.join(PRESET_NAMES)}), FILE.py:FUNCTION, or a .safetensors or .onnx file; "
        f"not {source}"
    )


def _build_preset(settings: Settings, console: Console) -> tuple[Model, Dataset]:
    backbone = _get_backbone(settings.model_source)
    pretrained = settings.weights_path or (backbone is not None and settings.pretrained is not False)
    # Missing weights are reported before the data is read.
    if settings.weights_path:
        resolve_weights_path(settings.weights_path)
    elif backbone and pretrained:
        fetch_weights(backbone.repository, console.print_message)
    dataset = load_dataset(settings, console.update_progress, image_side=IMAGENET_SHAPE[1] if pretrained else None)
    train = dataset.train
    with warnings.catch_warnings(record=True, action="always", category=PixelScaleWarning) as caught:
        model = for_data(
            settings.model_source,
            train.x,
            train.y,
            dataset.task,
            settings.seed,
            pretrained=pretrained,
            freeze=settings.freeze,
        )[1]
    if not settings.normalisation:
        dataset.notes += [str(warning.message) for warning in caught]
    return model, dataset


def _is_saved_model(source: str) -> bool:
    return not is_preset_name(source) and (os.path.exists(source) or source.lower().endswith((".safetensors", ".onnx")))


def _count_outputs(dataset: Dataset) -> int:
    return len(np.unique(dataset.train.y)) if dataset.task == "multiclass" else dataset.train.y[0].size


def _build_user_model(source: str, settings: Settings, progress: ProgressCallback) -> tuple[Model, Dataset]:
    builder = load_builder(source)
    dataset = None
    if is_data_dependent(builder):
        dataset = load_dataset(settings, progress)
        built = call_builder(builder, settings.seed, dataset.format.shape, _count_outputs(dataset))
    else:
        built = call_builder(builder, settings.seed)
    if isinstance(built, Model):
        model = built
    else:
        dataset = dataset or load_dataset(settings, progress)
        model = convert_module(built, dataset.format.shape)
    if dataset is None or model.input_shape != dataset.format.shape:
        model, dataset = _match_model_to_data(model, settings, progress)
    is_binary = model.output_shape == (1,) and dataset.task == "multiclass" and _count_outputs(dataset) == 2
    if settings.freeze or not (isinstance(built, Model) or is_binary):
        model = _adapt_head(model, dataset, settings)
    return model, dataset


def _match_model_to_data(model: Model, settings: Settings, progress: ProgressCallback) -> tuple[Model, Dataset]:
    """Read the data for a model whose input shape is set. The model is resized to --shape, or pads smaller samples."""
    dataset = load_dataset_for_model(model, settings, progress)
    actual = dataset.train.x.shape[1:]
    expected = model.input.shape
    if actual == model.input_shape:
        return model, dataset
    mismatch = f"the model takes {describe_shape(expected)}, but the data has {describe_shape(actual)}"
    if len(actual) != len(expected) or actual[0] != expected[0]:
        raise ShapeError(mismatch)
    is_larger = any(np.greater(actual, expected))
    if settings.shape or model.notes.get(DYNAMIC_SIZE_NOTE):
        try:
            model = resize_model(model, actual)
        except ShapeError as error:
            if is_larger:
                raise
            dataset.notes.append(str(error))
        else:
            dataset.notes.append(f"the model is resized from {describe_shape(expected)}")
            return model, dataset
    elif is_larger:
        raise ShapeError(f"{mismatch}; --shape {','.join(map(str, actual))} resizes a model with global pooling")
    model.preprocessing = dataclasses.replace(model.preprocessing, raw_shape=None if actual == expected else actual)
    dataset.notes.append(f"each sample is centred in the model's input of {expected}")
    return model, dataset


def _adapt_head(model: Model, dataset: Dataset, settings: Settings) -> Model:
    """`model` if its outputs match the data's labels, and otherwise a copy with a new last layer."""
    output_count = _count_outputs(dataset)
    task = "multiclass" if model.task == "binary" else model.task
    classes = np.unique(dataset.train.y).tolist() if dataset.task == "multiclass" else None
    if classes and model.classes:
        is_compatible = set(classes) == set(model.classes)
    else:
        is_compatible = model.output_shape == (output_count,) and task in (None, dataset.task)
    if is_compatible and not settings.freeze:
        return model
    head = model.output.layer
    outputs_distances = head is not None and head.outputs_distances
    if task == "regression" or (outputs_distances and dataset.task != "multiclass"):
        raise FastconvError(f"the last layer of this {task} model cannot be replaced; train a preset on the new data")
    model = model.with_head(output_count, freeze=settings.freeze, seed=settings.seed)
    model.classes = classes
    dataset.notes.append(f"the model gets a new last layer of {output_count} outputs")
    return model


def _configure_preprocessing(model: Model, dataset: Dataset, settings: Settings) -> None:
    if settings.normalisation:
        set_normalisation(model, settings.normalisation, settings.model_source)
        if PRETRAINED_NOTE in model.notes:
            dataset.notes.append("--normalise replaces the normalisation that the pretrained weights were trained with")
    elif is_input_scale_unknown(model):
        x = dataset.train.x
        learned = fit_preprocessing(x.reshape(len(x), 1, -1) if is_channels_last_dense(model) else x)
        model.preprocessing = dataclasses.replace(learned, raw_shape=model.preprocessing.raw_shape)
        dataset.notes.append("the model has no preprocessing, so it gets the training data's normalisation")
    else:
        require_byte_scale(model, settings.model_source)
        model.preprocessing = adapt_preprocessing(model.preprocessing, dataset.train)


def _record_data_format(model: Model, dataset: Dataset) -> None:
    """Store what `evaluate` and `predict` need to read other files in the same way."""
    if model.task is None and dataset.task != "multiclass":
        model.task = dataset.task
    model.notes[FORMAT_NOTE] = dataset.format.to_dict()
    model.provenance = dataclasses.replace(
        model.provenance,
        feature_names=list(dataset.format.columns or ()) or None,
        target_names=list(dataset.format.label_names) or None,
    )
