"""Metrics of predictions against targets. `evaluate`, validation and the commands all compute them here."""

from dataclasses import dataclass, field

import numpy as np

from fastconv.errors import FastconvError
from fastconv.runtime.blocks import map_blocks
from fastconv.training.arrays import Array

type Metrics = dict[str, float]

MIN_COLUMNS_PER_BLOCK = 64  # several cache lines of each row


def compute_sample_terms(
    task: str, predictions: Array, targets: Array, rejected: Array | None = None
) -> dict[str, Array]:
    """The (N,) values of which the metrics are means.

    Both arrays are (N,) class indices, (N, labels) of 0 and 1 for multilabel, or (N, outputs) for regression.
    """
    if task == "regression":
        errors = predictions.astype(np.float64) - targets
        return {"mae": np.abs(errors).mean(1), "mse": np.square(errors).mean(1)}
    is_correct = (predictions == targets).reshape(len(targets), -1)
    terms = {"accuracy": is_correct.mean(1)}
    if task == "multilabel":
        terms["exact_match"] = is_correct.all(1)
    if rejected is not None:
        terms |= {"rejected": rejected, "accepted_accuracy": terms["accuracy"] * ~rejected}
    return terms


@dataclass
class MetricSums:
    """Weighted sums of per-sample terms, over any number of chunks and ranks."""

    weight: float = 0.0
    sums: Metrics = field(default_factory=dict)

    def add_terms(self, terms: dict[str, Array], weights: Array | None = None) -> None:
        if weights is None:
            weights = np.ones(len(next(iter(terms.values()))))
        sums = {name: float((weights * values).sum()) for name, values in terms.items()}
        self.merge(MetricSums(float(weights.sum()), sums))

    def merge(self, other: MetricSums) -> None:
        self.weight += other.weight
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value

    def compute_metrics(self, targets: Array, weights: Array | None = None, threads: int | None = 1) -> Metrics:
        """`targets` and `weights` are those of all the samples; r2 needs their variance."""
        if not self.weight:
            raise FastconvError(f"all {len(targets)} samples to evaluate have a sample_weight of zero")
        metrics = {name: total / self.weight for name, total in self.sums.items()}
        if "rejected" in metrics:
            accepted = self.weight - self.sums["rejected"]
            metrics["accepted_accuracy"] = self.sums["accepted_accuracy"] / accepted if accepted > 0 else np.nan
        if "mse" in metrics:
            mse = metrics.pop("mse")
            metrics |= {"rmse": mse**0.5, "r2": _compute_r2(mse, targets, weights, threads)}
        return metrics


def compute_metrics(task: str, predictions: Array, targets: Array, rejected: Array | None = None) -> Metrics:
    sums = MetricSums()
    sums.add_terms(compute_sample_terms(task, predictions, targets, rejected))
    return sums.compute_metrics(targets)


def compute_training_metrics(loss_sum: float, correct_count: float, weight: float, targets: Array) -> Metrics:
    """The means of a step's or an epoch's weighted sums. There is an accuracy only if `targets` are class indices."""
    metrics = {"loss": float(loss_sum / (weight or 1.0))}
    if targets.ndim == 1:
        metrics["accuracy"] = float(correct_count / (weight or 1.0))
    return metrics


def _compute_r2(mse: float, targets: Array, weights: Array | None, threads: int | None) -> float:
    """Outputs count in proportion to their variance. For constant targets: 1 if exact, else 0, as in scikit-learn."""
    rows = targets.reshape(len(targets), -1)

    def compute_variances(columns: slice) -> Array:
        deviations = rows[:, columns].astype(np.float64) - rows[0, columns]  # exactly zero for constant targets
        return np.average(np.square(deviations - np.average(deviations, 0, weights)), 0, weights)

    variances = map_blocks(compute_variances, rows.shape[1], len(rows), threads, MIN_COLUMNS_PER_BLOCK)
    variance = np.concatenate(variances).mean()
    return float(1 - mse / variance) if variance else float(mse == 0)


def compute_balance_metrics(predictions: Array, targets: Array) -> Metrics:
    """The mean recall of the classes in `targets`, and the accuracy of always predicting the most frequent one.

    For (N, labels), each is the mean over the labels.
    """
    recalls = []
    majority_fractions = []
    prediction_columns = predictions.reshape(len(targets), -1).T
    target_columns = targets.reshape(len(targets), -1).T
    for predicted, expected in zip(prediction_columns, target_columns, strict=True):
        classes = expected.astype(np.int64)
        counts = np.bincount(classes)
        correct_counts = np.bincount(classes, predicted == expected)
        recalls.append((correct_counts[counts > 0] / counts[counts > 0]).mean())
        majority_fractions.append(counts.max() / len(classes))
    return {"balanced_accuracy": float(np.mean(recalls)), "majority_baseline": float(np.mean(majority_fractions))}


def compute_class_metrics(predictions: Array, targets: Array, class_count: int) -> list[dict[str, float | None]]:
    """Precision, recall, F1 and the sample count of each class, or of each label of (N, labels). None is undefined."""
    if targets.ndim == 1:
        selections = targets[targets == predictions], predictions, targets
        counts = [np.bincount(indices, minlength=class_count) for indices in selections]
    else:
        counts = [flags.sum(0) for flags in (targets * predictions, predictions, targets)]
    return [
        {
            "precision": float(correct / predicted) if predicted else None,
            "recall": float(correct / expected) if expected else None,
            "f1": float(2 * correct / (predicted + expected)) if predicted + expected else None,
            "samples": int(expected),
        }
        for correct, predicted, expected in zip(*counts, strict=True)
    ]
