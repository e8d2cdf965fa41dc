"""Matching the scale of the input to the scale that a model was trained on."""

import dataclasses

import numpy as np

from fastconv.cli.notes import FORMAT_NOTE
from fastconv.data import Split
from fastconv.data.directory_tree import is_image
from fastconv.errors import FastconvError
from fastconv.graph import Preprocessing
from fastconv.training import Model
from fastconv.training.pixel_scale import MAX_SMALL_VALUE, is_deep_range, is_unit_range, prepend_affine


def is_standardised_range(value_range: tuple[float, float]) -> bool:
    return value_range[0] < 0 and value_range[1] <= MAX_SMALL_VALUE


def is_input_scale_unknown(model: Model) -> bool:
    """Whether the model has no input scaling and was not trained by the command."""
    has_scaling = dataclasses.replace(model.preprocessing, raw_shape=None) != Preprocessing()
    return not has_scaling and FORMAT_NOTE not in model.notes


def set_normalisation(model: Model, normalisation: str, model_source: str | None) -> None:
    """Apply --normalise. It replaces the model's scaling, but precedes an ONNX file's, which is part of its graph."""
    try:
        mean, std = map(float, normalisation.split(","))
        scale = 1 / std
    except ValueError, ZeroDivisionError:
        raise FastconvError(
            f"--normalise takes a mean and a standard deviation, such as 0,255, not {normalisation!r}"
        ) from None
    preprocessing = model.preprocessing
    if not _is_onnx_file(model_source):
        preprocessing = Preprocessing(raw_shape=preprocessing.raw_shape)
    model.preprocessing = prepend_affine(preprocessing, scale, -mean * scale)


def require_byte_scale(model: Model, model_source: str | None) -> None:
    """Reject an ONNX image model whose scaling shows that it takes pixels in 0..1 rather than 0..255."""
    preprocessing = model.preprocessing
    is_range_unknown = _is_onnx_file(model_source) and preprocessing.raw_range is None and len(model.input_shape) == 3
    if is_range_unknown and (min_scale := np.abs(preprocessing.scale).min()) > 1:
        raise FastconvError(
            f"{model_source} multiplies its input by {min_scale:.3g}, so it does not take pixels in 0..255; "
            "give --normalise 0,255, or --normalise 0,1 for arrays that are on its scale"
        )


def adapt_preprocessing(preprocessing: Preprocessing, split: Split) -> Preprocessing:
    """The preprocessing for samples from image files, whose scale is known. That for arrays is unchanged."""
    raw_range = preprocessing.raw_range
    if raw_range is None or not split.names or not is_image(split.names[0]):
        return preprocessing
    max_value = float(split.x.max())
    if is_unit_range(raw_range) and max_value > 1:
        return prepend_affine(preprocessing, 1 / 255, 0)
    if not 0 < max_value <= 255:
        return preprocessing
    if is_deep_range(raw_range) or (is_standardised_range(raw_range) and (split.x % 1 == 0).all()):
        raise FastconvError(
            f"{split.names[0]} has 8-bit pixels, but the model was trained on arrays in "
            f"{raw_range[0]:.3g}..{raw_range[1]:.5g}; give arrays on that scale, or --normalise MEAN,STD"
        )
    return preprocessing


def _is_onnx_file(model_source: str | None) -> bool:
    return model_source is not None and model_source.lower().endswith(".onnx")
