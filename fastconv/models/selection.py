"""Selects a preset for a data set, and adapts its shape, preprocessing and recipe to the data."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from fastconv.data.labels import infer_task
from fastconv.data.normalisation import fit_preprocessing
from fastconv.data.precision import is_lossy_in_float32
from fastconv.errors import FastconvError, ShapeError
from fastconv.formats.checkpoint_schema import PRETRAINED_NOTE, UNFROZEN_LR_NOTE
from fastconv.formats.model_spec import TASKS
from fastconv.graph import Dense, Graph, Preprocessing
from fastconv.graph.layer import is_channels_last_input
from fastconv.models.backbones import BACKBONES, Pretrained
from fastconv.models.presets import PRESETS
from fastconv.models.recipes import LINEAR_PROBE_RECIPE, make_backbone_recipe, make_recipe
from fastconv.training import Model
from fastconv.training.arrays import Array, compute_finite_range, to_numeric_array
from fastconv.training.dataframes import get_column_names, get_target_names
from fastconv.training.objective import DEFAULT_LOSSES, to_label_array
from fastconv.training.pixel_scale import MAX_SMALL_VALUE, is_unit_range, rescale_preprocessing
from fastconv.training.provenance import Provenance
from fastconv.training.transforms import TARGET_SCALING_NAME

PRESET_NAMES = (*PRESETS, *BACKBONES)


class PixelScaleWarning(UserWarning):
    """The data is on no scale for which the normalisation of pretrained weights is defined."""


def normalise_preset_name(name: str) -> str:
    return name.lower().replace("_", "-")


def for_data(
    name: str | None,
    x: ArrayLike,
    y: ArrayLike,
    task: str | None = None,
    seed: int | None = 0,
    *,
    pretrained: Pretrained | None = None,
    freeze: bool = False,
) -> tuple[str, Model]:
    """Build the preset `name` for x and y, and return (name, model). If `name` is None, the shape of x selects it.

    x is (N, C, H, W), (N, C, T) or (N, features). If `task` is None, it is inferred from y as in load_data, which
    rejects integers that could be either class labels or regression targets.
    `pretrained` is passed to a backbone, for which None means True.
    `freeze` freezes all of a pretrained backbone but its head.
    """
    feature_names = get_column_names(x)
    x = to_numeric_array(x, "x")
    if not 2 <= x.ndim <= 4:
        raise ShapeError(f"x must be (N, features), (N, C, T) or (N, C, H, W), not {x.shape}")
    if x.ndim == 4 and is_channels_last_input(x.shape[1:]):
        x = np.moveaxis(x, -1, 1)
    input_shape = x.shape[1:]
    labels = to_label_array(y, len(x))
    task = task or infer_task(labels)
    name = normalise_preset_name(name) if name else _select_preset(x, task)
    build_preset = _get_preset_builder(name, pretrained, freeze)
    if task not in TASKS:
        raise FastconvError(f"task must be one of {', '.join(TASKS)}, not {task!r}")

    if task in ("binary", "multiclass") and labels.ndim == 1:
        classes = np.unique(labels).tolist()
        if len(classes) < 2:
            raise FastconvError(f"every sample has the label {classes[0]!r}; training needs two classes or more")
        model = build_preset(input_shape, classes, seed)
        task = "multiclass"  # two classes get two outputs
    else:
        model = build_preset(input_shape, labels[0].size, seed)
        if task != "multiclass":
            model = _adapt_head(model, labels, task, seed)

    keeps_paper_scaling = name == "lenet5" and x.dtype == np.uint8 and _has_black_border(x)
    if PRETRAINED_NOTE in model.notes:
        model.preprocessing = _adapt_pretrained_preprocessing(model.preprocessing, x)
    elif not keeps_paper_scaling:
        model.preprocessing = replace(fit_preprocessing(x), raw_shape=model.preprocessing.raw_shape)
    model.task = task
    if freeze:
        for layer in Graph(model.node(BACKBONES[name].architecture.head_name).inputs[0]).layers.values():
            layer.trainable = False
        model.recipe = LINEAR_PROBE_RECIPE
        model.notes[UNFROZEN_LR_NOTE] = [LINEAR_PROBE_RECIPE.optimizer.lr, BACKBONES[name].fine_tuning_lr]
    if name in BACKBONES and model.recipe:
        model.recipe = make_backbone_recipe(model.recipe, input_shape, len(x), task)
    else:
        model.recipe = make_recipe(name, input_shape, len(x), task)
    model.provenance = replace(model.provenance, feature_names=feature_names, target_names=get_target_names(y))
    return name, model


def _get_preset_builder(name: str, pretrained: Pretrained | None, freeze: bool) -> Callable[..., Model]:
    if name not in PRESET_NAMES:
        raise FastconvError(f"the preset name must be one of {', '.join(PRESET_NAMES)}, not {name!r}")
    if pretrained is None:
        pretrained = name in BACKBONES
    if pretrained and name not in BACKBONES:
        raise FastconvError(f"pretrained={pretrained!r} needs one of {', '.join(BACKBONES)}, not {name}")
    if freeze and not pretrained:
        raise FastconvError(f"freeze=True needs pretrained weights, but those of {name} would be random")
    return partial(BACKBONES[name], pretrained=pretrained) if name in BACKBONES else PRESETS[name]


def _adapt_pretrained_preprocessing(preprocessing: Preprocessing, x: Array) -> Preprocessing:
    """The normalisation that the weights were trained with, for pixels in 0..255 or 0..1. Otherwise that of x."""
    low, high = compute_finite_range(x)
    if is_unit_range((low, high)):
        return rescale_preprocessing(preprocessing, (low, high))
    if x.dtype == np.uint8 or (low >= 0 and MAX_SMALL_VALUE < high <= 255):
        return preprocessing
    message = (
        f"the samples lie in {low:.3g}..{high:.5g}, which is neither 0..255 nor 0..1, so they are standardised with "
        "their own mean and deviation in place of those of the pretrained weights"
    )
    warnings.warn(message, PixelScaleWarning, stacklevel=3)
    return fit_preprocessing(x)


def _select_preset(x: Array, task: str) -> str:
    if x.ndim < 4:
        return "mlp" if x.ndim == 2 or x.shape[2] < 8 else "tdnn"
    channels, height, width = x.shape[1:]
    if min(height, width) < 8:
        return "mlp"
    if channels > 1 or max(height, width) > 32:
        return "vgg"
    return "lenet5" if min(height, width) >= 20 and task in ("binary", "multiclass") else "convnet"


def _has_black_border(x: Array) -> bool:
    subset = x[:: max(1, len(x) // 256)]
    return bool(np.median(subset[..., [0, -1], :]) == 0 and subset.max() > 127)


def _adapt_head(model: Model, labels: Array, task: str, seed: int | None) -> Model:
    """Rebuild the model with independent outputs, for a task other than multiclass classification."""
    output = model.output
    target_offset = None
    if output.layer is not None and output.layer.outputs_distances:
        output = Dense(output.shape[0], name=output.layer.name)(output.inputs[0])
    if task == "regression":
        # A frozen last layer maps standardised outputs to the targets' mean and standard deviation.
        targets = to_numeric_array(labels, "y").reshape(len(labels), -1).astype(np.float64)
        mean = targets.mean(0)
        std = targets.std(0)
        target_offset = mean.tolist() if is_lossy_in_float32(targets) else None
        scaling_layer = Dense(targets.shape[1], trainable=False, name=TARGET_SCALING_NAME)
        output = scaling_layer(output)
        scaling_layer.parameters["weight"].value = np.diag(np.where(std > 0, std, 1.0))
        scaling_layer.parameters["bias"].value = mean * (target_offset is None)
    adapted = Model(model.input, output, seed=seed, preprocessing=model.preprocessing, loss=DEFAULT_LOSSES[task])
    adapted.provenance = Provenance(target_offset=target_offset)
    adapted.recipe = model.recipe
    adapted.notes = model.notes
    return adapted
