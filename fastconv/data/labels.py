"""The task that labels imply, and their canonical form for it."""

import dataclasses
import re

import numpy as np
from numpy.typing import NDArray

from fastconv.data.context import ReadContext
from fastconv.data.dataset import Split
from fastconv.data.naming.columns import AMOUNT_WORDS, CLASS_WORDS, has_word
from fastconv.data.precision import is_lossy_in_float32
from fastconv.errors import FastconvError

CANONICAL_TASKS = {
    "classification": "multiclass",
    "multiclass": "multiclass",
    "binary": "multiclass",
    "multilabel": "multilabel",
    "regression": "regression",
}
MAX_CODE_COUNT = 20  # more classes than this must be numbered from 0 or 1
CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")

type Labels = NDArray[np.generic]  # (N,) or (N, outputs)


def get_task(context: ReadContext) -> str | None:
    """The canonical name of the task that was given or has been inferred, if any."""
    if context.task is not None and context.task not in CANONICAL_TASKS:
        raise FastconvError(f"the task must be classification, multilabel or regression, not {context.task!r}")
    return None if context.task is None else CANONICAL_TASKS[context.task]


def canonicalise_labels(splits: list[Split], context: ReadContext) -> str:
    """Convert the labels of `splits` in place. Returns the task, inferred from the first split if it is not given."""
    task = get_task(context)
    labels = [_validate_labels(split.y) for split in splits]
    has_text_classes = context.format is not None and context.format.text_labels and task in (None, "multiclass")
    if any(y.dtype.kind == "U" for y in labels) or (has_text_classes and labels[0].ndim == 1):
        labels = [y.astype(str) for y in labels]
        task = task or "multiclass"
        names = (str(name) for y in labels for name in np.unique(y))
        if not has_text_classes and all(map(CANONICAL_INTEGER.fullmatch, names)):
            labels = [y.astype(np.int64) for y in labels]
        elif context.format and task == "multiclass":
            context.format = dataclasses.replace(context.format, text_labels=True)
    task = task or infer_task(labels[0])
    labels = [_convert_labels(y, task) for y in labels]
    if task != "multiclass" and not is_lossy_in_float32(labels[0]):
        labels = [y.astype(np.float32) for y in labels]
    for split, y in zip(splits, labels, strict=True):
        if y.shape[1:] != labels[0].shape[1:]:
            raise FastconvError(f"the splits' labels differ in shape: {labels[0].shape} and {y.shape}")
        split.y = y
    return task


def infer_task(y: Labels, name: str = "") -> str:
    """Return "multiclass", "multilabel" or "regression". Raises if integers may be classes or amounts.

    `name` is the header of the label column, which counts as evidence.
    """
    y = _validate_labels(np.asarray(y))
    if y.dtype.kind == "U" or is_one_hot(y):
        return "multiclass"
    if is_binary_matrix(y):
        return "multilabel"
    if not is_integral(y):
        return "regression"
    if y.ndim == 2:
        if np.isin(y[:, 0], range(MAX_CODE_COUNT)).all() and np.asarray(y, np.float64).max() > 10 * MAX_CODE_COUNT:
            raise FastconvError(
                f"the labels are integers of shape {y.shape}, which may be a class with metadata or several amounts; "
                "give --label-column 1, or --task regression (task= in Python)"
            )
        return "regression"
    if task := infer_integer_task(y, name):
        return task
    values = np.unique(y).astype(np.int64)
    raise FastconvError(
        f"the labels are {len(values):,} different integers from {values[0]} to {values[-1]}, which may be classes "
        "or amounts; give --task classification or --task regression (task= in Python)"
    )


def infer_integer_task(y: Labels, name: str = "") -> str | None:
    """The task for (N,) integer labels, or None if it is ambiguous."""
    values, counts = np.unique(np.asarray(y, np.float64), return_counts=True)
    class_count = len(values)
    is_repeated = np.median(counts) > 1
    is_indexed = values[0] in (0, 1) and values[-1] - values[0] < 1.1 * class_count
    if class_count <= 2 and (is_repeated or values[-1] < MAX_CODE_COUNT or not has_word(name, AMOUNT_WORDS)):
        return "multiclass"
    if has_word(name, CLASS_WORDS | {"group"}) and (is_repeated or class_count <= MAX_CODE_COUNT):
        return "multiclass"
    if has_word(name, AMOUNT_WORDS):
        return None if is_indexed and class_count <= MAX_CODE_COUNT else "regression"
    is_label = has_word(name, {"label", "labels"})
    is_index_subset = -1 <= values[0] <= 1 and values[-1] < 2 * class_count
    if class_count > MAX_CODE_COUNT:
        is_classes = is_repeated and (is_indexed or (is_label and is_index_subset)) and not _is_bell_shaped(counts)
    elif np.abs(values).max() < MAX_CODE_COUNT or is_index_subset:
        is_classes = True
    elif is_repeated:
        is_classes = is_label or class_count <= 5 or (class_count <= 10 and values[0] < 10)
    else:
        is_classes = is_label and class_count <= 5
    return "multiclass" if is_classes else None


def is_integral(y: Labels) -> bool:
    if y.dtype.kind != "f":
        return True
    values = np.asarray(y, np.float64)
    return bool((values == values.round()).all() and np.abs(values).max() < 2**53)


def is_binary_matrix(y: Labels) -> bool:
    return y.ndim == 2 and y.dtype.kind != "U" and bool(((y == 0) | (y == 1)).all())


def is_one_hot(y: Labels) -> bool:
    return is_binary_matrix(y) and bool((y.sum(axis=1) == 1).all())


def _is_bell_shaped(counts: NDArray[np.intp]) -> bool:
    """Whether the frequencies of consecutive values rise and fall smoothly, as those of an amount do."""
    log_counts = np.log(counts)
    if log_counts.max() - max(log_counts[0], log_counts[-1]) < np.log(5):
        return False
    return bool(np.corrcoef(log_counts[1:], log_counts[:-1])[0, 1] > 0.75)


def _validate_labels(y: Labels) -> Labels:
    if y.dtype.kind not in "buifSU" or not 1 <= y.ndim <= 2 or not y.size:
        raise FastconvError(f"labels must be numbers or text, one or a row for each sample, not {y.dtype} {y.shape}")
    if y.dtype.kind == "f" and not (is_finite := np.isfinite(y).reshape(len(y), -1).all(axis=1)).all():
        raise FastconvError(f"the label of sample {is_finite.argmin()} is NaN or infinity")
    if y.dtype.kind == "S":
        y = np.char.decode(y.astype(np.bytes_), errors="replace")
    return y.reshape(len(y)) if y.size == len(y) else y


def _convert_labels(y: Labels, task: str) -> Labels:
    if task == "multiclass":
        if is_one_hot(y):
            return y.argmax(axis=1)
        if y.ndim == 2:
            raise FastconvError(
                f"classification needs one label for each sample, but the labels have shape {y.shape}; "
                "give one --label-column"
            )
        return y.astype(np.int64) if y.dtype.kind != "U" and is_integral(y) else y
    if task == "multilabel" and not is_binary_matrix(y):
        raise FastconvError(
            f"a multilabel task needs a row of 0s and 1s for each sample, but the labels have shape {y.shape} "
            f"and values such as {np.unique(y)[-3:].tolist()}"
        )
    try:
        return y.astype(np.float64)
    except ValueError as error:
        raise FastconvError(f"regression needs numbers as labels, but these are text ({error})") from None
