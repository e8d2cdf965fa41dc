"""Formatting an evaluation as text."""

import numpy as np

from fastconv.cli.evaluation import Evaluation
from fastconv.cli.terminal import format_table

MAX_PRINTED_MATRIX_SIZE = 20
MAX_PRINTED_CONFUSIONS = 20


def format_main_metrics(evaluation: Evaluation) -> str:
    targets = evaluation.targets
    if evaluation.task == "regression":
        errors = "RMSE {rmse:.4g}, MAE {mae:.4g}, R2 {r2:.4f}".format(**evaluation.metrics)
        return f"{errors} on {len(targets):,} samples"
    correct_count = (targets == evaluation.predictions).sum()
    return f"accuracy {evaluation.metrics['accuracy']:.2%} ({correct_count:,} of {targets.size:,})"


def format_summary(evaluation: Evaluation) -> str:
    """The main metrics, and for classification those that account for class imbalance."""
    if evaluation.task == "regression":
        return format_main_metrics(evaluation)
    template = "balanced accuracy {balanced_accuracy:.2%}, majority baseline {majority_baseline:.2%}"
    return f"{format_main_metrics(evaluation)}, {template.format(**evaluation.metrics)}"


def format_report(evaluation: Evaluation) -> str:
    """The summary, the metrics of each class and the confusions."""
    sections = [format_summary(evaluation)]
    if evaluation.task != "regression":
        sections.append(_format_class_table(evaluation))
    if evaluation.is_single_label:
        if len(evaluation.classes) <= MAX_PRINTED_MATRIX_SIZE:
            sections.append(_format_confusion_matrix(evaluation))
        elif (evaluation.targets != evaluation.predictions).any():
            sections.append(_format_top_confusions(evaluation))
    return "\n\n".join(sections)


def _format_class_table(evaluation: Evaluation) -> str:
    metric_names = ("precision", "recall", "f1")
    rows: list[list[object]] = [["class", *metric_names, "samples"]]
    for row in evaluation.compute_class_rows():
        percentages = ["-" if row[name] is None else f"{row[name]:.2%}" for name in metric_names]
        rows.append([row["class"], *percentages, row["samples"]])
    return format_table(rows)


def _format_confusion_matrix(evaluation: Evaluation) -> str:
    classes = evaluation.classes
    rows = [[label, *counts] for label, counts in zip(classes, evaluation.compute_confusion_matrix(), strict=True)]
    return "confusion matrix\n" + format_table([["true \\ predicted", *classes], *rows])


def _format_top_confusions(evaluation: Evaluation) -> str:
    is_error = evaluation.targets != evaluation.predictions
    error_pairs = np.stack([evaluation.targets, evaluation.predictions], 1)[is_error]
    pairs, counts = np.unique(error_pairs, axis=0, return_counts=True)
    rows: list[list[object]] = [["true", "predicted", "samples"]]
    for index in np.argsort(-counts, kind="stable")[:MAX_PRINTED_CONFUSIONS]:
        target, prediction = pairs[index]
        rows.append([evaluation.classes[target], evaluation.classes[prediction], counts[index]])
    return "most frequent confusions\n" + format_table(rows, left_aligned_count=2)
