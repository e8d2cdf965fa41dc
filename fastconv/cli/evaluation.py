"""Evaluating a model on labelled samples."""

from dataclasses import dataclass

import numpy as np

from fastconv.data import Split
from fastconv.errors import FastconvError
from fastconv.training import Model
from fastconv.training.arrays import Array
from fastconv.training.distributed import SINGLE_PROCESS, ProcessGroup
from fastconv.training.metrics import compute_balance_metrics, compute_class_metrics, compute_metrics
from fastconv.training.objective import Label


@dataclass
class Evaluation:
    """For a single-label task, `targets` and `predictions` are (N,) indices into `classes`; otherwise (N, outputs).

    `classes` ends with those that the model was not trained on, whose samples count as errors.
    """

    task: str
    metrics: dict[str, float]
    classes: list[Label]
    targets: Array
    predictions: Array
    scores: Array
    confidences: Array

    @property
    def is_single_label(self) -> bool:
        return self.targets.ndim == 1

    def compute_confusion_matrix(self, class_indices: Array | None = None) -> Array:
        """Counts by true class (rows) and predicted class (columns), for `class_indices` or by default all classes."""
        if class_indices is None:
            class_indices = np.arange(len(self.classes))
        size = len(class_indices)
        matrix_indices = np.full(len(self.classes), size)  # the other classes go to an extra row and column
        matrix_indices[class_indices] = np.arange(size)
        counts = np.zeros((size + 1, size + 1), np.int64)
        np.add.at(counts, (matrix_indices[self.targets], matrix_indices[self.predictions]), 1)
        return counts[:-1, :-1]

    def compute_class_rows(self) -> list[dict[str, Label | None]]:
        """The label, precision, recall, F1 and sample count of each class."""
        rows = compute_class_metrics(self.predictions, self.targets, len(self.classes))
        return [{"class": label, **row} for label, row in zip(self.classes, rows, strict=True)]


def evaluate_model(model: Model, split: Split, threads: int | None, group: ProcessGroup = SINGLE_PROCESS) -> Evaluation:
    """Collective. Each rank scores a shard of the samples, and all get the whole result."""
    pipeline = model.inference
    x = pipeline.validator.validate_samples(split.x, group=group)
    shard = group.get_shard(len(split))
    with group.share_errors():
        shard_scores = pipeline.compute_scores(x[shard.start : shard.stop], threads)
    scores = np.concatenate(group.all_gather(shard_scores))
    if pipeline.objective.task in ("regression", "multilabel"):
        return _evaluate_multi_output(model, scores, split.y, threads)
    return _evaluate_single_label(model, scores, split.y, threads)


def _evaluate_multi_output(model: Model, scores: Array, y: Array, threads: int | None) -> Evaluation:
    pipeline = model.inference
    task = str(pipeline.objective.task)
    encoded_targets = pipeline.objective.encode(model.provenance.centre_targets(y))
    predictions, targets = pipeline.decoder.pair_with_targets(scores, encoded_targets)
    metrics = {"loss": float(pipeline.objective.compute_losses(scores, encoded_targets, threads).mean())}
    metrics |= compute_metrics(task, predictions, targets)
    if task == "multilabel":
        metrics |= compute_balance_metrics(predictions, targets)
    elif offset := model.provenance.target_offset:
        predictions = predictions + np.array(offset)
        targets = targets + np.array(offset)
    names = model.provenance.target_names or range(targets.shape[1])
    return Evaluation(task, metrics, list(names), targets, predictions, scores, np.ones(len(targets)))


def _evaluate_single_label(model: Model, scores: Array, y: Array, threads: int | None) -> Evaluation:
    pipeline = model.inference
    task = str(pipeline.objective.task)
    classes, targets = _encode_labels(pipeline.decoder.labels.tolist(), y)
    is_known = targets < len(pipeline.decoder.labels)
    if not is_known.any():
        raise FastconvError(
            f"none of the data's labels, such as {classes[-1]!r}, is among the model's classes, such as {classes[0]!r}"
        )
    predictions = pipeline.decoder.classify(scores)
    metrics = {"loss": float(pipeline.objective.compute_losses(scores[is_known], targets[is_known], threads).mean())}
    metrics |= compute_metrics(task, predictions, targets) | compute_balance_metrics(predictions, targets)
    return Evaluation(
        task, metrics, classes, targets, predictions, scores, pipeline.decoder.compute_probabilities(scores).max(1)
    )


def _encode_labels(model_classes: list[Label], y: Array) -> tuple[list[Label], Array]:
    """`model_classes` followed by the other labels in `y`, and each sample's index in that list. "7" matches 7."""
    if y.ndim != 1:
        raise FastconvError(f"the model gives one class for each sample, but the labels have shape {y.shape}")
    index_by_label = {key: index for index, label in enumerate(model_classes) for key in (label, str(label))}
    labels, inverse = np.unique(y, return_inverse=True)
    classes = list(model_classes)
    class_indices = []
    for label in labels.tolist():
        index = index_by_label.get(label, index_by_label.get(str(label), len(classes)))
        if index == len(classes):
            classes.append(label)
        class_indices.append(index)
    return classes, np.array(class_indices, np.int64)[inverse]
