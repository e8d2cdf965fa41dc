"""`load_data`: from a name or a path to a labelled data set."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from fastconv.data.context import ReadContext, TableOptions
from fastconv.data.dataset import Dataset, ProgressCallback, Split
from fastconv.data.directory_tree import scan_directory
from fastconv.data.labels import canonicalise_labels
from fastconv.data.named_sets import NAMED_SETS, fetch_named_set, resolve_set_name
from fastconv.data.sample_format import Column, SampleFormat
from fastconv.data.shapes import ShapeLike, parse_shape
from fastconv.data.sources import read_splits, select_test_split
from fastconv.data.splitting.held_out import count_duplicates, describe_duplicates, hold_out_test
from fastconv.data.splitting.record import SampleRecord
from fastconv.errors import FastconvError

SAMPLE_DIRECTORY = Path(__file__).with_name("sample")
SAMPLE_SHAPE = (1, 28, 28)
FINITE_CHECK_CHUNK_BYTES = 1 << 24

type Source = str | os.PathLike[str] | None


def load_data(
    source: Source = None,
    *,
    test: Source = None,
    shape: ShapeLike | None = None,
    image_side: int | None = None,
    label_column: Column | Iterable[Column] | None = None,
    ignore_columns: Column | Iterable[Column] = (),
    keep_columns: Column | Iterable[Column] = (),
    header: bool | None = None,
    decimal: str | None = None,
    task: str | None = None,
    format: SampleFormat | None = None,
    hold_out: bool | Callable[[Dataset], Dataset] = True,
    seed: int | None = 0,
    record: SampleRecord | None = None,
    progress: ProgressCallback | None = None,
) -> Dataset:
    """Read labelled data from a path, a named set such as "mnist", or by default the bundled sample of MNIST.

    test            separate test data. Without any, `hold_out` holds out a stratified 20%, by content and `seed`
    hold_out        False leaves data without splits as it is; a function replaces the default splitting
    shape           of one sample, where it cannot be inferred; images are resized to it
    image_side      without `shape`, large images get about this side in place of 64, or less if there are thousands
    label_column    of a table: a name, a number from 1, or "last"; a list for several labels or values a sample
    ignore_columns  of a table, which are neither features nor labels
    keep_columns    of a table, which are features although they look like identifiers
    header          whether a table has one, where that cannot be inferred
    decimal         a table's decimal mark, "." or ",", where that cannot be inferred
    task            "classification", "multilabel" or "regression"
    format          of an earlier Dataset, to read these files in the same way
    record          a model's `sample_record`; only samples that it has not seen are held out
    progress        called with a description, the completed amount and the total
    """
    table_options = TableOptions(
        label_columns=_make_column_tuple(label_column),
        ignore_columns=_make_column_tuple(ignore_columns),
        keep_columns=_make_column_tuple(keep_columns),
        header=header,
        decimal=decimal,
    )
    if {0, "0"} & set(table_options.label_columns):
        raise FastconvError(
            f"label_column={label_column!r}: columns are numbered from 1; the first is --label-column 1"
        )
    task = task or (format.task if format else None)
    context = ReadContext(format, None if shape is None else parse_shape(shape), task, progress, table_options)
    context.image_side = image_side
    if source is None and shape is None:
        context.shape = SAMPLE_SHAPE
    path = _resolve_source(source, context)
    splits = read_splits(path, context)
    if len(splits) == 1:
        splits = {"train": select_test_split(splits)}
    if "train" not in splits:
        if hold_out:
            raise FastconvError(f"{path} has no training split")
        splits["train"] = splits.pop("validation")
    if test is not None:
        splits["test"] = select_test_split(read_splits(_resolve_source(test, context), context))
    for name, split in list(splits.items()):
        if split.y is None:
            if name == "train" or (name == "test" and test is not None) or _is_idx_directory(path):
                raise FastconvError(
                    f"the {name} labels of {test if name == 'test' and test else path} are missing. They are a "
                    "directory for each class, a table's column, or a file like train-labels-idx1-ubyte or y_train.npy"
                )
            context.add_note(f"the {name} split has no labels, so it is not used")
            del splits[name]
    names = sorted(splits, key=lambda name: name != "train")
    task = canonicalise_labels([splits[name] for name in names], context)
    for name, split in splits.items():
        require_finite(split, f"the {name} split")
    if "test" not in splits and "validation" in splits:
        splits["test"] = splits.pop("validation")
        context.add_note("there is no test split, so the validation split serves as one")
    for name in "validation", "test":
        if name in splits and (duplicate_count := count_duplicates(splits[name], splits["train"])):
            context.add_note(describe_duplicates(name, splits[name], duplicate_count))
    assert context.format is not None
    format = dataclasses.replace(context.format, task=task)
    data = Dataset(splits["train"], splits.get("validation"), splits.get("test"), task, format, context.notes)
    if data.test is not None or not hold_out:
        return data
    if callable(hold_out):
        return hold_out(data)
    return hold_out_test(data, seed, SampleRecord() if record is None else record)


def _make_column_tuple(columns: Column | Iterable[Column] | None) -> tuple[Column, ...]:
    if columns is None:
        return ()
    return tuple(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else (columns,)


def is_named_set(source: str) -> bool:
    """Whether `source` means a download. Local data of that name takes precedence, but a run directory does not."""
    if not resolve_set_name(source):
        return False
    path = Path(source)
    return not path.exists() or (path.is_dir() and not scan_directory(path).entries)


def _resolve_source(source: Source, context: ReadContext) -> Path:
    if source is None:
        return SAMPLE_DIRECTORY
    if isinstance(source, str) and is_named_set(source):
        return fetch_named_set(str(resolve_set_name(source)), context)
    path = Path(source).expanduser()
    if os.path.exists(path):
        return path
    raise FastconvError(f"{source} is neither a file, a directory nor a named set ({', '.join(NAMED_SETS)})")


def _is_idx_directory(path: Path) -> bool:
    """An IDX set always has test labels, so a missing label file is an error. Other sets may withhold theirs."""
    return path.is_dir() and any(path.glob("*idx*"))


def require_finite(split: Split, description: str) -> None:
    x = split.x
    if x.dtype.kind != "f":
        return
    chunk_size = max(1, FINITE_CHECK_CHUNK_BYTES // x[:1].nbytes)
    for start in range(0, len(x), chunk_size):
        is_finite = np.isfinite(x[start : start + chunk_size]).all(axis=tuple(range(1, x.ndim)))
        if not is_finite.all():
            index = start + int(is_finite.argmin())
            name = f" ({split.names[index]})" if split.names else ""
            raise FastconvError(f"sample {index}{name} of {description} holds NaN or infinity")
