"""The evaluate command."""

import math
from functools import partial

import numpy as np

from fastconv.cli.evaluation import Evaluation, evaluate_model
from fastconv.cli.inference import load_inference_model
from fastconv.cli.input_format import (
    describe_channel_order,
    get_sample_format,
    infer_image_format,
    restore_dataset_layout,
)
from fastconv.cli.input_scaling import adapt_preprocessing
from fastconv.cli.metrics_json import format_metrics_json
from fastconv.cli.model_files import load_model
from fastconv.cli.polarity import match_polarity
from fastconv.cli.report import format_report
from fastconv.cli.seen_samples import count_seen, record_resized_samples, select_unseen
from fastconv.cli.terminal import Console, print_message
from fastconv.data import Split, load_data
from fastconv.errors import ShapeError
from fastconv.training import Model, rejection_curve
from fastconv.training.arrays import Array
from fastconv.training.metrics import compute_metrics


def run_evaluation(
    model_path: str,
    data: str | None,
    as_json: bool,
    target_error: float | None,
    reject_gap: float | None,
    reject_distance: float | None,
    label_column: tuple[str, ...],
    header: bool | None,
    decimal: str | None,
    shape: str | None,
    normalise: str | None,
    threads: int | None,
    custom_file: str | None,
) -> None:
    model = load_inference_model(model_path, custom_file, normalise, shape)
    with Console() as console:
        read_dataset = partial(
            load_data,
            data,
            task=model.inference.objective.task,
            label_column=label_column,
            header=header,
            decimal=decimal,
            hold_out=False,
            progress=console.update_progress,
        )
        try:
            dataset = read_dataset(format=get_sample_format(model))
        except ShapeError:
            if (image_format := infer_image_format(model)) is None:
                raise
            dataset = read_dataset(format=image_format)
            dataset.notes += describe_channel_order(image_format)
        if (
            shape
            and model.sample_record
            and (stored := load_model(model_path, custom_file)).input_shape != model.input_shape
        ):
            record_resized_samples(model, dataset, partial(read_dataset, format=get_sample_format(stored)))
    restore_dataset_layout(dataset, model)
    split, selection_notes = select_unseen(dataset, model, model_path)
    seen_count = count_seen(split, model.sample_record)
    model.preprocessing = adapt_preprocessing(model.preprocessing, split)
    split, polarity_notes = match_polarity(split, model.preprocessing)
    for note in dataset.notes + selection_notes + polarity_notes:
        print_message(note)
    evaluation = evaluate_model(model, split, threads)
    sections = [format_report(evaluation)]
    if reject_gap is not None or reject_distance is not None:
        is_rejected = model.inference.decoder.compute_rejection_mask(evaluation.scores, reject_gap, reject_distance)
        sections.append(_add_rejection_metrics(evaluation, is_rejected))
    if target_error is not None:
        sections.append(_add_rejection_threshold(evaluation, model, split, target_error))
    print(_format_json(evaluation, seen_count) if as_json else "\n\n".join(sections))


def _add_rejection_metrics(evaluation: Evaluation, is_rejected: Array) -> str:
    """Add the rejection rate and the accuracy of the accepted samples to `evaluation`, and return them as text."""
    evaluation.metrics |= compute_metrics(evaluation.task, evaluation.predictions, evaluation.targets, is_rejected)
    text = f"rejected {evaluation.metrics['rejected']:.2%}"
    if not is_rejected.all():
        text += f"; accuracy of the rest {evaluation.metrics['accepted_accuracy']:.2%}"
    return text


def _add_rejection_threshold(evaluation: Evaluation, model: Model, split: Split, target_error: float) -> str:
    """Add the smallest gap that achieves `target_error` to `evaluation`, and return it as text."""
    labels = np.array(evaluation.classes)[evaluation.targets]
    gap, rejection_rate = rejection_curve(model, split.x, labels).at_error(target_error)
    evaluation.metrics |= {"reject_gap": gap, "rejected_at_target": rejection_rate}
    if math.isnan(gap):
        return f"no --reject-gap brings the error down to {target_error:.2%}"
    return (
        f"--reject-gap {gap!r} rejects {rejection_rate:.2%} of these samples, "
        f"and leaves an error of at most {target_error:.2%}"
    )


def _format_json(evaluation: Evaluation, seen_count: int) -> str:
    result: dict[str, object] = {"samples": len(evaluation.targets), "training_samples": seen_count}
    result |= evaluation.metrics
    if evaluation.task != "regression":
        result["classes"] = evaluation.compute_class_rows()
    if evaluation.is_single_label:
        result["confusion"] = evaluation.compute_confusion_matrix().tolist()
    return format_metrics_json(result)
