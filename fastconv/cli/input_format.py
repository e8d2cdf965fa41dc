"""The format in which files are read for a model."""

import dataclasses
import math

import numpy as np

from fastconv.cli.input_scaling import is_standardised_range
from fastconv.cli.notes import FORMAT_NOTE
from fastconv.data import Dataset, SampleFormat, Split
from fastconv.data.naming.columns import normalise_name
from fastconv.data.shapes import MIN_IMAGE_SIDE, is_channels_last
from fastconv.graph import Shape
from fastconv.graph.layer import is_channels_last_input
from fastconv.training import Model
from fastconv.training.dataframes import has_default_column_names
from fastconv.training.pixel_scale import is_deep_range


def get_sample_format(model: Model) -> SampleFormat:
    """The stored format. For a model that the command did not train, only the shape and the columns are known."""
    sample_format = _get_stored_format(model)
    if sample_format is None:
        names = model.provenance.feature_names or []
        columns = None if has_default_column_names(names) else tuple(map(normalise_name, names))
        sample_format = SampleFormat(model.input_shape, columns=columns)
        if is_channels_last_dense(model) and not columns:
            sample_format = set_image_shape(sample_format, model.input_shape)
    return _adapt_bit_depth(dataclasses.replace(sample_format, task=model.task), model)


def infer_image_format(model: Model) -> SampleFormat | None:
    """The format of image files for a model of flat samples: a square, grey or else RGB with its channels first."""
    sample_format = get_sample_format(model)
    is_known_not_pixels = FORMAT_NOTE in model.notes and model.inference.validator.pixel_range is None
    if len(sample_format.shape) != 1 or sample_format.columns or is_known_not_pixels:
        return None
    for channel_count in 1, 3:
        side = math.isqrt(sample_format.shape[0] // channel_count)
        if sample_format.shape == (channel_count * side * side,) and side >= MIN_IMAGE_SIDE:
            return dataclasses.replace(sample_format, shape=(channel_count, side, side))
    return None


def describe_channel_order(image_format: SampleFormat) -> list[str]:
    """A note on the order that `infer_image_format` assumes, unless the images are grey."""
    channel_count, height, width = image_format.shape
    note = (
        f"images are flattened with their channels first, as in PyTorch; give --shape {height},{width},{channel_count} "
        "for channels last, as in Keras"
    )
    return [note] if channel_count > 1 else []


def set_image_shape(sample_format: SampleFormat, shape: Shape) -> SampleFormat:
    """`shape` is (C, H, W), or (H, W, C) for a dense model that takes its channels last."""
    channels_last = is_channels_last(shape)
    shape = (shape[-1], *shape[:-1]) if channels_last else shape
    return dataclasses.replace(sample_format, shape=shape, channels_last=channels_last)


def is_channels_last_dense(model: Model) -> bool:
    """Whether the input is (H, W, C), which a model that starts with Flatten may have."""
    return len(model.input_shape) == 3 and is_channels_last_input(model.input_shape)


def fits_dense_input(shape: Shape, model: Model) -> bool:
    """Whether `restore_layout` converts samples of `shape` to the model's input."""
    if is_channels_last_dense(model):
        return (*shape[1:], shape[0]) == model.input_shape
    return len(shape) > 1 and model.input_shape == (math.prod(shape),)


def restore_layout(split: Split, sample_format: SampleFormat, model: Model) -> Split:
    """Reshape images that were read in `sample_format` to a dense model's input. Other samples are unchanged."""
    shape = split.x.shape[1:]
    if shape in model.inference.validator.shapes or not fits_dense_input(shape, model):
        return split
    x = np.moveaxis(split.x, 1, -1) if sample_format.channels_last or is_channels_last_dense(model) else split.x
    return Split(x.reshape(len(split), *model.input_shape), split.y, split.names)


def restore_images(split: Split, sample_format: SampleFormat, model: Model) -> Split:
    """The inverse of `restore_layout`."""
    shape = sample_format.shape
    if not fits_dense_input(shape, model):
        return split
    if sample_format.channels_last:
        return Split(np.moveaxis(split.x.reshape(-1, *shape[1:], shape[0]), -1, 1), split.y, split.names)
    return Split(split.x.reshape(-1, *shape), split.y, split.names)


def restore_dataset_layout(dataset: Dataset, model: Model) -> None:
    """Apply `restore_layout` to every split."""
    dataset.train = restore_layout(dataset.train, dataset.format, model)
    dataset.validation = dataset.validation and restore_layout(dataset.validation, dataset.format, model)
    dataset.test = dataset.test and restore_layout(dataset.test, dataset.format, model)


def _get_stored_format(model: Model) -> SampleFormat | None:
    """None if there is none that fits the model. That of a resized image model gets the new size."""
    if FORMAT_NOTE not in model.notes:
        return None
    stored = SampleFormat.from_dict(model.notes[FORMAT_NOTE])
    if stored.shape in model.inference.validator.shapes or fits_dense_input(stored.shape, model):
        return stored
    is_resized = len(stored.shape) == len(model.input_shape) == 3 and not (stored.columns or stored.column_count)
    return dataclasses.replace(stored, shape=model.input_shape) if is_resized else None


def _adapt_bit_depth(sample_format: SampleFormat, model: Model) -> SampleFormat:
    """A model of 16-bit or standardised arrays gets an image file's raw values, not values scaled to 0..255."""
    pixel_range = model.inference.validator.pixel_range
    if pixel_range is None or sample_format.deep:
        return sample_format
    if is_deep_range(pixel_range) or is_standardised_range(pixel_range):
        return dataclasses.replace(sample_format, deep=True, white_level=255)
    return sample_format
