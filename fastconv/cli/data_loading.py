"""Loading a run's data and holding out its test split."""

import dataclasses
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fastconv.cli.input_format import (
    describe_channel_order,
    fits_dense_input,
    get_sample_format,
    infer_image_format,
    restore_dataset_layout,
    set_image_shape,
)
from fastconv.cli.input_shape import parse_shape_option
from fastconv.cli.seen_samples import hold_out_unseen, record_resized_samples
from fastconv.cli.settings import Settings
from fastconv.data import Dataset, SampleFormat, load_data
from fastconv.data.dataset import ProgressCallback
from fastconv.data.identifiers import IdentifierStatus, find_identifier_columns
from fastconv.data.shapes import is_channels_last
from fastconv.errors import FastconvError, ShapeError
from fastconv.graph import Shape
from fastconv.training import Model


def load_dataset(
    settings: Settings,
    progress: ProgressCallback,
    sample_format: SampleFormat | None = None,
    hold_out: bool | Callable[[Dataset], Dataset] = True,
    image_side: int | None = None,
) -> Dataset:
    """Read the files on another thread while this one imports Numba."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            load_data,
            settings.data_source,
            test=settings.test_source,
            shape=settings.shape,
            image_side=image_side,
            label_column=settings.label_column,
            ignore_columns=settings.ignore_columns,
            keep_columns=settings.keep_columns,
            header=settings.header,
            decimal=settings.decimal,
            task=settings.task,
            hold_out=hold_out,
            format=sample_format,
            seed=settings.seed,
            progress=progress,
        )
        importlib.import_module("fastconv.executor")
        return future.result()


def load_dataset_for_model(model: Model, settings: Settings, progress: ProgressCallback) -> Dataset:
    """Read the data in the model's input shape where possible, and hold out only samples that it has not seen."""
    sample_format = dataclasses.replace(get_sample_format(model), task=None, text_labels=False)
    if settings.label_column is not None:
        sample_format = dataclasses.replace(
            sample_format, label_column=None, label_columns=(), label_names=(), tag_separator=None
        )
    model_format = sample_format
    given_shape = parse_shape_option(settings.shape, model) if settings.shape else None
    if given_shape and sample_format.deep and len(given_shape) == 3:
        sample_format = set_image_shape(sample_format, given_shape)
        is_reusable = True
    else:  # any other format is inferred from the new files
        is_reusable = bool(sample_format.columns or sample_format.deep) and not given_shape
    shape = given_shape or sample_format.shape
    if not given_shape and sample_format.channels_last and fits_dense_input(shape, model):
        shape = (*shape[1:], shape[0])

    def convert_layout(dataset: Dataset) -> Dataset:
        if is_channels_last(shape) and fits_dense_input(dataset.format.shape, model):
            dataset.format = dataclasses.replace(dataset.format, channels_last=True)
        restore_dataset_layout(dataset, model)
        return dataset

    def read_at_model_size() -> Dataset:
        own_format = model_format if model_format.deep else None
        return load_dataset(_set_shape(settings, model_format.shape), progress, own_format, hold_out=False)

    is_prepared = False  # `hold_out` is called only for data without a test split

    def prepare_dataset(dataset: Dataset) -> Dataset:
        nonlocal is_prepared
        if (
            not is_prepared
            and len(model.input_shape) == 3
            and given_shape
            and dataset.format.shape != model_format.shape
        ):
            record_resized_samples(model, dataset, read_at_model_size)
        is_prepared = True
        return convert_layout(dataset)

    def hold_out(dataset: Dataset) -> Dataset:
        return hold_out_unseen(prepare_dataset(dataset), model, settings.model_source or "", settings.seed)

    try:
        dataset = load_dataset(_set_shape(settings, shape), progress, sample_format if is_reusable else None, hold_out)
    except ShapeError:
        image_format = None if given_shape else infer_image_format(model)
        fallback_settings = _set_shape(settings, image_format.shape) if image_format else settings
        dataset = load_dataset(fallback_settings, progress, hold_out=hold_out)
        dataset.notes += describe_channel_order(image_format) if image_format else []
    prepare_dataset(dataset)
    if sample_format.is_legacy_table and not settings.keep_columns:
        _reject_identifier_features(dataset)
    return dataset


def _set_shape(settings: Settings, shape: Shape) -> Settings:
    return dataclasses.replace(settings, shape=",".join(map(str, shape)))


def _reject_identifier_features(dataset: Dataset) -> None:
    """A stored model's features are fixed, and those of one from the first release may include an identifier."""
    names = dataset.format.columns or ()
    features = dataset.train.x.reshape(len(dataset.train), -1)
    for column, status in find_identifier_columns(features, names).items():
        if status is IdentifierStatus.IDENTIFIER:
            raise FastconvError(
                f"the model's feature {names[column] if names else column + 1} numbers the rows, which can leak their "
                "labels; train a new model, or give --keep-column with that column"
            )
