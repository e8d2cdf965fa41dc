"""The predict command."""

import csv
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fastconv.cli.inference import load_inference_model
from fastconv.cli.input_format import describe_channel_order, get_sample_format, infer_image_format, restore_layout
from fastconv.cli.input_scaling import adapt_preprocessing
from fastconv.cli.polarity import match_polarity
from fastconv.cli.terminal import Console, escape_csv_cell, format_table
from fastconv.data import Split, stream_inputs
from fastconv.training import Model

type Row = Sequence[object]


def run_prediction(
    model_path: str,
    inputs: tuple[str, ...],
    reject_gap: float | None,
    reject_distance: float | None,
    header: bool | None,
    decimal: str | None,
    shape: str | None,
    normalise: str | None,
    threads: int | None,
    custom_file: str | None,
) -> None:
    model = load_inference_model(model_path, custom_file, normalise, shape)
    base_preprocessing = model.preprocessing
    column_names = _get_column_names(model)
    sample_format = get_sample_format(model)
    image_format = infer_image_format(model)
    layout_notes = describe_channel_order(image_format) if image_format else []
    with Console() as console:
        chunks = stream_inputs(
            inputs, sample_format, console.update_progress, header=header, decimal=decimal, image_format=image_format
        )
        for index, chunk in enumerate(chunks):
            model.preprocessing = adapt_preprocessing(base_preprocessing, chunk)
            is_image_chunk = chunk.x.ndim == 4
            chunk, notes = match_polarity(
                restore_layout(chunk, image_format or sample_format, model), model.preprocessing
            )
            if is_image_chunk:
                notes += layout_notes
                layout_notes = []
            rows = _predict_rows(model, chunk, reject_gap, reject_distance, threads)
            console.clear_progress()
            for note in notes:
                console.print_message(note)
            _print_rows(itertools.chain([column_names], rows) if index == 0 else rows)


def _get_column_names(model: Model) -> Row:
    if model.inference.objective.task != "regression":
        return ["input", "label", "confidence"]
    output_count = math.prod(model.output_shape)
    if output_count == 1:
        return ["input", "value"]
    return ["input", *(f"value{index + 1}" for index in range(output_count))]


def _predict_rows(
    model: Model, chunk: Split, reject_gap: float | None, reject_distance: float | None, threads: int | None
) -> Iterator[Row]:
    """A row for each sample. A rejected sample has an empty label."""
    pipeline = model.inference
    names = chunk.names or []
    scores = pipeline.compute_scores(pipeline.validator.validate_samples(chunk.x), threads)
    if reject_gap is None and reject_distance is None:
        rejection_mask = np.zeros(len(chunk), bool)
    else:
        rejection_mask = pipeline.decoder.compute_rejection_mask(scores, reject_gap, reject_distance)
    if pipeline.objective.task == "regression":
        values = pipeline.decoder.decode_predictions(scores).reshape(len(chunk), -1).astype(str)
        return ([name, *row] for name, row in zip(names, values, strict=True))
    probabilities = pipeline.decoder.compute_probabilities(scores)
    labels = pipeline.decoder.decode_predictions(scores).tolist()
    if pipeline.objective.task == "multilabel":
        label_names = np.array(model.provenance.target_names or range(probabilities[0].size), str)
        labels = [" ".join(label_names[np.flatnonzero(row)]) for row in labels]
        confidences = np.maximum(probabilities, 1 - probabilities).min(1)
    else:
        confidences = probabilities.max(1)
    records = zip(names, labels, confidences.tolist(), rejection_mask.tolist(), strict=True)
    return (
        [name, "" if is_rejected else label, f"{confidence:.4f}"] for name, label, confidence, is_rejected in records
    )


def _print_rows(rows: Iterable[Row]) -> None:
    if sys.stdout.isatty():
        print(format_table(rows, left_aligned_count=2))
    else:
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(escape_csv_cell, row) for row in rows)
    sys.stdout.flush()
