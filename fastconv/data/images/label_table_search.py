"""Pairing tables of file names and labels with the images that they name."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fastconv.data.context import ReadContext
from fastconv.data.dataset import Split, Splits
from fastconv.data.directory_tree import Directory, is_image, scan_directory
from fastconv.data.images.label_table import read_image_table
from fastconv.data.images.layout import assign_splits
from fastconv.data.naming.paths import (
    SPLIT_NAMES,
    combine_splits,
    get_split,
    is_container_name,
    is_plain_split_name,
    list_words,
)
from fastconv.data.naming.words import match_role
from fastconv.data.tables.csv_table import MAX_PROBE_RECORDS
from fastconv.data.tables.files import is_table, read_head
from fastconv.errors import FastconvError

ANNOTATION_WORDS = {"label", "labels", "annotation", "annotations", "meta", "metadata", "truth", "targets", "csv"}
MAX_LABEL_COLUMNS = 256  # a wider table holds samples, so no images are searched for
MAX_SEARCHED_DIRECTORIES = 16
FRACTION = re.compile(r"-?[0-9]*\.0*[1-9][0-9]*(e[-+]?[0-9]+)?")
MAX_TABLES_PER_DIRECTORY = 16  # more are annotations of one image each

type ImageSplits = dict[str, str | None]  # the split of each image path; None in data without splits


def is_label_table_allowed(context: ReadContext) -> bool:
    """False if the samples are known to be rows of a table, even where a column of it names images."""
    return context.format is None or (len(context.format.shape) == 3 and not context.format.columns)


def _has_label_table_name(table: Path) -> bool:
    return get_split(table.stem) is not None or not ANNOTATION_WORDS.isdisjoint(list_words(table.stem))


def list_tables(directory: Directory) -> Iterator[Path]:
    tables = list(filter(is_table, directory.other_files))
    if len(tables) <= MAX_TABLES_PER_DIRECTORY:
        yield from tables
    for child in directory.children:
        yield from list_tables(child)


def list_sibling_tables(directory: Directory) -> list[Path]:
    """The tables in the parent directory that may label this one: train.csv labels train/, but not test/."""
    split = get_split(directory.name)
    allowed_splits = {None: (None, *SPLIT_NAMES), "train": (None, *SPLIT_NAMES[:2])}.get(split, (split,))
    parent = _scan_if_readable(_get_parent(directory.path), max_depth=0)
    return [
        table
        for table in filter(is_table, parent.other_files)
        if get_split(table.stem) in allowed_splits
        and (_has_label_table_name(table) or _has_image_suffix(read_head(table)))
    ]


def read_table_with_images(table: Path, context: ReadContext, with_labels: bool) -> Splits:
    """The images that `table` names, from its directory or near it. Empty if it is an ordinary table."""
    if not is_label_table_allowed(context):
        return {}
    head = read_head(table)
    if any(len(re.findall(r"[,;\t| ]+", line)) >= MAX_LABEL_COLUMNS for line in head.splitlines()[:2]):
        return {}
    if not _has_image_suffix(head) and not _has_possible_name_column(head):
        return {}
    directories = [table.parent]
    if table.absolute().parent.name.casefold() in ANNOTATION_WORDS:  # annotations/labels.csv beside images/
        directories.append(_get_parent(table.parent))
    for directory in directories:
        root = _scan_if_readable(directory) if _has_image_suffix(head) else _scan_likely_directories(directory, table)
        if root.images or root.image_children:
            break
    return read_label_tables([table], root, context, with_labels)


def _has_possible_name_column(head: str) -> bool:
    """False if every column has fractions or few values, which saves a search of the directories nearby."""
    rows = [re.split(r"[,;\t| ]+", line) for line in head.splitlines()[1:-1][:MAX_PROBE_RECORDS]]
    if len(rows) < MAX_PROBE_RECORDS or len(set(map(len, rows))) > 1:
        return True
    columns = [cells for cells in zip(*rows, strict=True) if 3 * len(set(cells)) > len(cells)]
    return not all(any(map(FRACTION.fullmatch, cells)) for cells in columns)


def _get_parent(path: Path) -> Path:
    return Path(os.path.normpath(path / os.pardir))


def _scan_if_readable(path: Path, max_depth: int | None = None) -> Directory:
    """For directories that the user did not name."""
    try:
        return scan_directory(path, max_depth)
    except FastconvError:
        return Directory(path, [])


def _scan_likely_directories(directory: Path, table: Path) -> Directory:
    """A bounded search, since any table may have a column of identifiers and may be in a home directory."""
    root = _scan_if_readable(directory, max_depth=0)
    try:
        paths = sorted(path for path in directory.iterdir() if path.name[0] != "." and path.is_dir())
    except OSError:
        return root
    for path in paths:
        if is_container_name(path.name) or get_split(path.name):
            root.entries.append(_scan_if_readable(path))
        elif path.name == table.stem or (_has_label_table_name(table) and len(paths) <= MAX_SEARCHED_DIRECTORIES):
            root.entries.append(_scan_if_readable(path, max_depth=0))
    return root


def _has_image_suffix(text: str) -> bool:
    return any(map(is_image, re.findall(r"\.\w+", text)))


def _get_stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0].casefold()


def read_label_tables(tables: list[Path], root: Directory, context: ReadContext, with_labels: bool) -> Splits:
    """The splits from those of `tables` that name images below `root`."""
    if copy := _find_nested_copy(root):
        root = Directory(root.path, [entry for entry in root.entries if entry is not copy])
        tables = [table for table in tables if not table.is_relative_to(copy.path)]
    image_splits = _find_image_splits(root)
    if not image_splits:
        return {}
    # The first table fixes the format, so it should hold the training labels.
    tables = sorted(tables, key=lambda table: match_role(table.stem) != "y")
    tables.sort(key=lambda table: SPLIT_NAMES.index(_get_table_split(table, root) or "train"))
    splits: Splits = {}
    sources: dict[str, Path] = {}
    for table in tables:
        table_split = _get_table_split(table, root)
        paths = _select_images(table, table_split, image_splits)
        samples = read_image_table(table, paths, context, with_labels) if paths else None
        if samples is None:
            continue
        for split, subset in _group_samples_by_split(samples, table_split, image_splits).items():
            if split in splits and splits[split].y is not None:
                if subset.y is None:
                    continue
                raise FastconvError(f"both {sources[split]} and {table} label the {split} images; name one")
            splits[split] = subset
            sources[split] = table
    return splits


def _find_nested_copy(root: Directory) -> Directory | None:
    """A subdirectory that repeats the tables and the image directories beside it."""

    def list_names(directory: Directory, excluded: Directory | None = None) -> set[str]:
        tables = {path.name for path in filter(is_table, directory.other_files)}
        return tables and tables | {child.name for child in directory.image_children if child is not excluded}

    copies = (child for child in root.image_children if child.image_children and list_names(child))
    return next((child for child in copies if list_names(child) == list_names(root, excluded=child)), None)


def _find_image_splits(root: Directory) -> ImageSplits:
    while not root.images and len(root.image_children) == 1 and root.image_children[0].image_children:
        root = root.image_children[0]  # a wrapper's name is not a split
    return {path: split for split, paths in assign_splits(root, None, is_class=False) for path in paths}


def _get_table_split(table: Path, root: Directory) -> str | None:
    is_in_split_directory = table.parent != root.path and is_plain_split_name(table.parent.name)
    return get_split(table.stem) or (get_split(table.parent.name) if is_in_split_directory else None)


def _select_images(table: Path, table_split: str | None, image_splits: ImageSplits) -> list[str]:
    """The images that a table may name. train/ and test/ often hold different files of the same name."""
    if table_split not in (None, "train") and table_split in image_splits.values():
        return [path for path, split in image_splits.items() if split == table_split]
    paths = [path for path, split in image_splits.items() if split in (None, "train")]
    if table_split is not None:
        return paths
    held_out_paths = [path for path, split in image_splits.items() if split not in (None, "train")]
    has_directories = re.search(r"\w[/\\]\w", read_head(table).partition("\n")[2])
    ambiguous_stems = set() if has_directories else set(map(_get_stem, paths))
    return paths + [path for path in held_out_paths if _get_stem(path) not in ambiguous_stems]


def _group_samples_by_split(samples: Split, table_split: str | None, image_splits: ImageSplits) -> Splits:
    row_splits = np.array([combine_splits(table_split, image_splits[path]) or "train" for path in samples.names or ()])
    if len(set(row_splits)) == 1:
        return {str(row_splits[0]): samples}
    return {split: samples.take(np.flatnonzero(row_splits == split)) for split in SPLIT_NAMES if split in row_splits}
