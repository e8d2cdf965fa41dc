"""The description of the data that the train command prints."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastconv.data import Dataset
from fastconv.data.dataset import describe_shape

MAX_LISTED_CLASSES = 100
LINE_WIDTH = 100


def describe_dataset(dataset: Dataset) -> list[str]:
    splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    sizes = " + ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
    prefix = f"{sizes}; {describe_shape(dataset.format.shape)}"
    y = dataset.train.y
    if dataset.task == "regression":
        return [f"{prefix}; regression, on targets in {y.min():.6g}..{y.max():.6g}"]
    if dataset.task == "multilabel":
        names = dataset.format.label_names or range(y.shape[1])
        return [f"{prefix}; {y.shape[1]:,} labels a sample", *_format_class_counts(names, y.sum(0).astype(np.int64))]
    classes, counts = np.unique(y, return_counts=True)
    return [f"{prefix}; {len(classes):,} classes", *_format_class_counts(classes.tolist(), counts)]


def _format_class_counts(names: Sequence[object], counts: NDArray[np.integer]) -> list[str]:
    """Wrapped lines of "NAME (COUNT)" items."""
    items = [f"{name} ({count:,})" for name, count in zip(names[:MAX_LISTED_CLASSES], counts, strict=False)]
    if len(unlisted := counts[MAX_LISTED_CLASSES:]):
        items.append(f"and {len(unlisted):,} more ({unlisted.min():,} to {unlisted.max():,} each)")
    lines = [f"in training: {items[0]}"]
    for item in items[1:]:
        lines[-1] += ","
        if len(lines[-1]) + len(item) < LINE_WIDTH:
            lines[-1] += f" {item}"
        else:
            lines.append(item)
    return lines
