"""Pairing arrays of samples and labels by their names, and selecting their columns."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv.data.arrays.files import IDX_NAME, ArrayLoaders
from fastconv.data.context import ReadContext
from fastconv.data.dataset import Split, Splits
from fastconv.data.identifiers import IdentifierStatus, describe_ambiguity, find_identifier_columns
from fastconv.data.labels import get_task
from fastconv.data.missing_values import find_missing_label
from fastconv.data.naming.words import WORDS_BY_SPLIT, match_role, match_split
from fastconv.data.sample_format import Column
from fastconv.data.shapes import drop_columns, reshape_samples
from fastconv.errors import FastconvError

type ArrayKey = tuple[str, str]  # the split and the role

QMNIST_LABEL_COLUMNS = 8  # the class, then the writer and other metadata
NAMING_HINT = "name the arrays x_train, y_train, x_test and y_test"


def read_arrays(loaders: ArrayLoaders, context: ReadContext, path: Path) -> Splits:
    """The splits that the arrays of `loaders` make. `path` is their archive or directory, for messages."""
    names = _index_array_names(list(loaders), path)
    with ThreadPoolExecutor() as pool:  # zlib releases the GIL
        arrays = dict(zip(names, pool.map(lambda name: loaders[name](), names.values()), strict=True))
    splits = {}
    is_first = context.format is None
    for split in WORDS_BY_SPLIT:
        if (x := arrays.get((split, "x"))) is None:
            continue
        source = f"{names[split, 'x']} in {path}"
        require_real_dtype(x, source)
        x = _reshape_features(x, context, source)
        if (y := arrays.get((split, "y"))) is not None:
            y_name = names[split, "y"]
            if y.shape[:1] != x.shape[:1]:
                raise FastconvError(f"{source} has {len(x):,} samples, but {y_name} has shape {y.shape}")
            y = _select_label_columns(np.array(y), y_name, context)
            if is_first:
                _reject_missing_labels(y, f"{y_name} in {path}")
            y = apply_class_names(y, arrays.get(("train", "classes")))
        splits[split] = Split(x, y)
    if not splits:
        raise FastconvError(f"{path} holds no samples; {NAMING_HINT}")
    return splits


def require_real_dtype(x: NDArray[Any], source: str) -> None:
    if x.dtype.kind not in "buif":
        raise FastconvError(f"{source} holds {x.dtype}, not real numbers")


def apply_class_names(y: NDArray[Any], classes: NDArray[Any] | None) -> NDArray[Any]:
    """classes[y] if `classes` has a distinct name for each index in `y`, and otherwise `y`."""
    if classes is None or classes.ndim != 1 or classes.dtype.kind not in "SU" or y.dtype.kind not in "iu":
        return y
    is_valid_index = y.size == len(y) and y.min() >= 0 and y.max() < len(classes) == len(set(classes))
    return np.array(classes)[y] if is_valid_index else y


def _index_array_names(names: list[str], path: Path) -> dict[ArrayKey, str]:
    """A name without a split means "train". A name without a role means "x", unless another name has that role."""
    roles = {name: match_role(name) for name in names}
    default_role = None if "x" in roles.values() else "x"
    names_by_key: dict[ArrayKey, str] = {}
    for name in names:
        if role := roles[name] or default_role:
            first_name = names_by_key.setdefault((match_split(name) or "train", role), name)
            if first_name != name:
                raise FastconvError(
                    f"{path} has both {first_name} and {name}. Name one file of samples, or {NAMING_HINT}"
                )
    for (split, role), name in names_by_key.items():
        if role == "y" and (split, "x") not in names_by_key:
            raise FastconvError(f"{path} has the labels {name}, but their samples (images) are missing")
    return names_by_key


def _resolve_column_indices(keys: tuple[Column, ...], column_count: int, source: str) -> list[int]:
    aliases = {"first": "1", "last": str(column_count), "-1": str(column_count)}
    numbers = [aliases.get(str(key), str(key)) for key in keys]
    for number in numbers:
        if not number.isdecimal() or not 1 <= int(number) <= column_count:
            raise FastconvError(f"{source} has no column {number}; give a number from 1 to {column_count}")
    return [int(number) - 1 for number in numbers]


def _reshape_features(x: NDArray[Any], context: ReadContext, source: str) -> NDArray[Any]:
    """As `reshape_samples`. The first 2-D array of a data set also sets the columns to drop."""
    if context.format is not None or x.ndim != 2 or not x.size:
        return reshape_samples(x, context, source)
    dropped = _select_dropped_columns(x, context, source)
    x = reshape_samples(drop_columns(x, dropped) if dropped else x, context, source)
    assert context.format is not None
    context.format = dataclasses.replace(context.format, array_ignore_columns=tuple(column + 1 for column in dropped))
    return x


def _select_dropped_columns(x: NDArray[Any], context: ReadContext, source: str) -> list[int]:
    """The columns of (N, F) `x` that --ignore-column gives or that are identifiers."""
    column_count = x.shape[1]
    ignored = _resolve_column_indices(context.table_options.ignore_columns, column_count, source)
    kept = _resolve_column_indices(context.table_options.keep_columns, column_count, source)
    is_flattened = context.shape is not None and len(context.shape) > 1 and math.prod(context.shape) == column_count
    statuses = {} if is_flattened else find_identifier_columns(x)
    if len(statuses) == column_count > 2:
        statuses = {}  # a trend that all features share
    identifiers = [column for column in statuses if column not in (*ignored, *kept)]
    for number in (column + 1 for column in identifiers if statuses[column] is IdentifierStatus.AMBIGUOUS):
        options = f"--keep-column {number}", f"--ignore-column {number}"
        raise FastconvError(describe_ambiguity(f"column {number} of {source}", *options))
    dropped = sorted({*ignored, *identifiers})
    if len(dropped) == column_count:
        hint = f"; if it is a feature, give --keep-column {identifiers[0] + 1}" if identifiers else ""
        raise FastconvError(f"{source} has no column other than row numbers or those given as --ignore-column{hint}")
    for number in (column + 1 for column in identifiers):
        context.add_note(f"left out column {number} of {source}: it identifies the rows; --keep-column overrides that")
    return dropped


def _select_label_columns(y: NDArray[Any], name: str, context: ReadContext) -> NDArray[Any]:
    """The columns of a label matrix that --label-column gives, or the class column of QMNIST's."""
    assert context.format is not None
    if y.ndim != 2 or y.shape[1] == 1:
        return y
    if keys := context.table_options.label_columns or context.format.array_label_columns:
        columns = _resolve_column_indices(keys, y.shape[1], name)
        numbers = tuple(column + 1 for column in columns)
        context.format = dataclasses.replace(context.format, array_label_columns=numbers)
        return y[:, columns]
    is_qmnist = y.shape[1] == QMNIST_LABEL_COLUMNS and y.dtype.kind in "iu" and y.max() > 1
    if is_qmnist and ("qmnist" in name.lower() or IDX_NAME.search(name)) and get_task(context) != "regression":
        context.add_note(f"the labels are column 1 of {name}; as in QMNIST, the other columns are metadata")
        return y[:, 0]
    return y


def _reject_missing_labels(y: NDArray[Any], source: str) -> None:
    if y.dtype.kind == "U" and (missing := find_missing_label(np.unique(y).tolist())) is not None:
        raise FastconvError(
            f"the label {missing!r} of sample {np.argwhere(y == missing)[0, 0]} of {source} marks a missing value; "
            "if it is a class, store the labels as indices into an array named classes"
        )
