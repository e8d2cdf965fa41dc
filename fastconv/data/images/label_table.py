"""A table of image file names and labels, as in Kaggle's competitions."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from fastconv.data.context import ReadContext
from fastconv.data.dataset import Split
from fastconv.data.directory_tree import is_image
from fastconv.data.images.reader import read_images
from fastconv.data.labels import Labels, get_task
from fastconv.data.naming.columns import has_word, is_label_name
from fastconv.data.naming.words import match_split
from fastconv.data.tables.cells import ColumnKind, is_boolean
from fastconv.data.tables.columns import (
    IDENTIFIER_REASON,
    IGNORED_REASON,
    NOT_LABEL_REASON,
    describe_columns,
    find_columns,
    get_width,
    match_label_columns,
)
from fastconv.data.tables.csv_table import MAX_PROBE_RECORDS, CsvTable, read_records, select_probe_rows
from fastconv.data.tables.features import ColumnSelection, add_column_notes, exclude_columns
from fastconv.data.tables.files import read_head
from fastconv.data.tables.header import classify_columns, open_table
from fastconv.data.tables.label_column import (
    find_named_label,
    find_row_number_columns,
    make_label_error,
    sample_numbers,
)
from fastconv.data.tables.label_reader import LabelReader
from fastconv.data.tables.numbers import TextColumns, parse_columns
from fastconv.data.tables.summary_rows import reject_named_summary
from fastconv.errors import FastconvError

FILE_WORDS = {"file", "filename", "fname", "path", "filepath", "image", "imageid", "img", "id", "name"}
MAX_COLUMN_COUNT = 1000  # a wider table holds pixels or series, whose integers would match numbered files


def _split_path(path: str) -> list[str]:
    """The components of a path with either slash."""
    components = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return [component for component in components if component not in ("", ".")]


class ImageIndex:
    """Finds the images that a table's cell may name."""

    def __init__(self, table_path: Path, image_paths: list[str]) -> None:
        self.directory = os.path.abspath(table_path.parent)
        self.split = match_split(table_path.name)
        self.paths: defaultdict[str, list[str]] = defaultdict(list)  # by file name, with and without the suffix
        for path in image_paths:
            name = unicodedata.normalize("NFC", os.path.basename(path)).casefold()
            stem = name.rpartition(".")[0]
            for key in {name, stem, f"#{stem.lstrip('0')}" if stem.isdecimal() else stem}:
                self.paths[key].append(path)

    def find_by_name(self, cell: str) -> list[str]:
        """The images with the cell's file name, in any directory. A spreadsheet turns 007 into 7 or 7.0."""
        name = "".join(_split_path(cell)[-1:]).casefold()
        number = name.removesuffix(".0")
        return self.paths.get(name) or (self.paths.get(f"#{number.lstrip('0')}", []) if number.isdecimal() else [])

    def find_images(self, cell: str) -> list[str]:
        """The best matches: a single one, unless the cell names no image or is ambiguous."""
        paths = self.find_by_name(cell)
        components = _split_path(cell)
        if len(paths) == 1 and len(components) == 1:
            return paths
        scores = {path: score for path in paths if (score := self._score_match(path, components))}
        best = max(scores.values(), default=None)
        return [path for path, score in scores.items() if score == best]

    def _score_match(self, path: str, components: list[str]) -> tuple[bool, ...] | None:
        *directories, name = _split_path(os.path.abspath(path))
        expected = [component.casefold() for component in components[:-1] if component != ".."]
        actual = [component.casefold() for component in directories]
        relative = _split_path(os.path.relpath(path, self.directory))[:-1]
        has_directories = not expected or actual[-len(expected) :] == expected
        # A path from another machine ends with the image's path below the table.
        depth = len(relative)
        is_relocated = len(expected) > depth and actual[len(actual) - depth :] == expected[len(expected) - depth :]
        if not has_directories and not is_relocated:
            return None
        is_relative = [component.casefold() for component in relative if component != ".."] == expected
        is_in_split = self.split is not None and any(match_split(component) == self.split for component in relative)
        has_same_case = components[-1] in (name, name.rpartition(".")[0])
        return has_directories, is_relative, is_in_split, has_same_case


def read_image_table(
    path: Path, image_paths: list[str], context: ReadContext, with_labels: bool = True
) -> Split | None:
    """The images that a table names, in its row order. None if no column of `path` names any of `image_paths`."""
    index = ImageIndex(path, image_paths)
    if not _has_image_name_column(path, index):
        return None
    table = open_table(path, context, context.table_options.header)
    name_column = _find_name_column(table, index, context)
    if name_column is None:
        return None
    if context.table_options.header is None:
        table = _correct_header(table, name_column, index, context)
    reject_named_summary(table, find_columns(table, context.table_options.keep_columns, required=False))
    texts = parse_columns(table, [], range(get_width(table)), None)[1]
    paths = [_resolve_name(table, row, name_column, cell, index) for row, cell in enumerate(texts[name_column])]
    selection = _select_label_columns(table, name_column, texts, context) if with_labels else ColumnSelection([], [])
    is_first = context.format is None
    x = read_images(paths, context)
    if not selection.labels:
        return Split(x, None, paths)
    y = LabelReader(table, selection.labels, context, None).read_labels(texts)
    _reject_conflicting_labels(table, name_column, paths, y)
    if is_first:
        context.add_note(f"the images are named in {table.describe_column(name_column)} of {path.name}")
        add_column_notes(table, selection, context)
    return Split(x, y, paths)


def _has_image_name_column(path: Path, index: ImageIndex) -> bool:
    """Whether `path` is a table in which a column names images in most rows, or names one with its suffix."""
    try:
        table = read_records(path)
    except FastconvError:
        lines = read_head(path).splitlines()[:MAX_PROBE_RECORDS]
        if 2 * sum(any(map(index.find_by_name, re.split(r'[,;|\t"]', line))) for line in lines) > len(lines):
            raise
        return False
    rows = [table.get_cells(row) for row in select_probe_rows(table.records)]
    rows = [cells for cells in rows if len(cells) == table.column_count <= MAX_COLUMN_COUNT]
    is_tabular = 2 * len(rows) > len(select_probe_rows(table.records))
    return is_tabular and any(_score_names(list(cells), index) for cells in zip(*rows, strict=True))


def _score_names(cells: list[str], index: ImageIndex) -> tuple[bool, int] | None:
    """Whether the cells have image suffixes, and how many distinct ones match. None if they do not name images."""
    matched = {cell for cell in cells if index.find_by_name(cell)}
    has_suffixes = 2 * sum(map(is_image, cells)) >= len(cells)
    is_name_column = bool(matched) if has_suffixes else 2 * len(matched) >= len(cells) > 0
    return (has_suffixes, len(matched)) if is_name_column else None


def _find_name_column(table: CsvTable, index: ImageIndex, context: ReadContext) -> int | None:
    rows = [cells for cells in map(table.get_cells, select_probe_rows(table.records)) if len(cells) >= get_width(table)]
    options = context.table_options
    excluded = find_columns(table, (*options.ignore_columns, *options.label_columns), required=False)
    scores = {}
    for column in range(get_width(table)):
        name = table.get_column_name(column)
        if column in excluded or is_label_name(name):
            continue
        if score := _score_names([cells[column] for cells in rows], index):
            is_file_name = has_word(name, FILE_WORDS)
            if score[0] or is_file_name or column == 0 or not all(cells[column].isdecimal() for cells in rows):
                scores[column] = (score[0], is_file_name, score[1])
    best = [column for column, score in scores.items() if score == max(scores.values())]
    if len({tuple(tuple(index.find_by_name(cells[column])) for cells in rows) for column in best}) > 1:
        raise FastconvError(
            f"{describe_columns(table, best)} of {table.path} all name images; give --ignore-column for all but one"
        )
    return max(best, key=lambda column: len(_split_path(rows[0][column])), default=None)


def _correct_header(table: CsvTable, name_column: int, index: ImageIndex, context: ReadContext) -> CsvTable:
    """A first row that names an image is a sample, although a table of text is assumed to have a header."""
    name = table.get_column_name(name_column)
    if name and (index.find_by_name(name) or is_image(name)) and name.casefold() not in FILE_WORDS:
        return open_table(table.path, context, False)
    return table


def _resolve_name(table: CsvTable, row: int, column: int, cell: str, index: ImageIndex) -> str:
    paths = index.find_images(cell)
    if not paths:
        raise table.make_error(row, column, f"no image matches {cell[:200]!r}; correct the name or delete the row")
    if len(paths) > 1:
        problem = f"{cell[:200]!r} matches both {paths[0]} and {paths[1]}; give its path relative to the table"
        raise table.make_error(row, column, problem)
    return paths[0]


def _select_label_columns(
    table: CsvTable, name_column: int, texts: TextColumns, context: ReadContext
) -> ColumnSelection:
    stored = context.format
    is_matched = stored is not None and stored.label_column is not None
    if is_matched and (table.header or not context.table_options.label_columns):
        labels = match_label_columns(table, context, [name_column])
        if labels or table.header:
            return ColumnSelection([], labels)
    labels = find_columns(table, context.table_options.label_columns, required=stored is None)
    ignored = find_columns(table, context.table_options.ignore_columns, required=stored is None)
    excluded = dict.fromkeys(ignored, IGNORED_REASON)
    columns = [column for column in range(get_width(table)) if column not in (name_column, *ignored)]
    if not labels and (named := find_named_label(table, columns, has_text=False)) is not None:
        is_coordinate = table.get_column_name(named).lower() == "y" and len(columns) > 1
        labels = [] if is_coordinate else [named]
    if not labels and len(columns) > 1:
        kinds = classify_columns(table)
        excluded |= exclude_columns(table, columns, kinds)
        numbers = sample_numbers(table, [column for column in columns if kinds[column] is ColumnKind.NUMBER])
        excluded |= dict.fromkeys(find_row_number_columns(table, numbers, len(columns)), IDENTIFIER_REASON)
        columns = [column for column in columns if column not in excluded]
        is_binary = all(_is_binary_cell(cell) for column in columns for cell in set(texts[column]))
        is_numeric = all(kinds[column] is ColumnKind.NUMBER for column in columns)
        is_regression = get_task(context) == "regression" and is_numeric
        if len(columns) > 1 and not is_binary and not is_regression:
            raise make_label_error(table, columns)
    labels = labels or [column for column in columns if any(texts[column])]
    excluded |= {column: NOT_LABEL_REASON for column in columns if column not in labels}
    return ColumnSelection([], labels, excluded)


def _is_binary_cell(cell: str) -> bool:
    return cell in ("0", "1", "0.0", "1.0", "0,0", "1,0") or is_boolean(cell)


def _reject_conflicting_labels(table: CsvTable, name_column: int, paths: list[str], y: Labels) -> None:
    first_rows: dict[str, int] = {}
    for row, path in enumerate(paths):
        first = first_rows.setdefault(path, row)
        if first != row and not np.array_equal(y[first], y[row]):
            problem = f"row {table.line_numbers[first]} gives this image another label; use one row for each image"
            raise table.make_error(row, name_column, problem)
