"""Features in one table and labels in another: X_train.csv and y_train.csv."""

import itertools
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastconv.data.context import ReadContext
from fastconv.data.dataset import Split
from fastconv.data.identifiers import is_row_number_column
from fastconv.data.naming.columns import HEADER_NAMES, LABEL_NAMES, normalise_name
from fastconv.data.tables.cells import ColumnKind, is_number
from fastconv.data.tables.columns import (
    IDENTIFIER_REASON,
    IGNORED_REASON,
    NOT_LABEL_REASON,
    POSITION_KEY,
    find_columns,
    get_column_names,
    get_width,
    is_integer_text,
    match_label_columns,
)
from fastconv.data.tables.csv_table import DELIMITERS, MAX_PROBE_RECORDS, CsvTable, select_probe_rows
from fastconv.data.tables.features import (
    ColumnSelection,
    TableSamples,
    add_column_notes,
    exclude_columns,
    has_identifier_name,
    read_samples,
)
from fastconv.data.tables.header import classify_columns, open_table
from fastconv.data.tables.label_column import find_named_label, make_label_error, sample_numbers
from fastconv.data.tables.label_reader import LabelReader
from fastconv.data.tables.numbers import TextColumns, parse_columns
from fastconv.data.tables.summary_rows import reject_unmarked_summary
from fastconv.errors import FastconvError

MAX_SHARED_COLUMNS = 4
MAX_TITLE_ROWS = 4


def has_label_column(table: CsvTable, context: ReadContext) -> bool:
    """Whether the stored format, a column's name or --label-column says that the labels are in this table."""
    if context.format and (context.format.is_legacy_table or context.format.label_numbers):
        return True
    keys = context.table_options.label_columns
    given_names = [key for key in keys if isinstance(key, str) and not POSITION_KEY.fullmatch(key)]
    has_label_name = not (LABEL_NAMES - {"y"}).isdisjoint(get_column_names(table))
    return has_label_name or bool(find_columns(table, given_names, required=False))


def read_with_label_file(x_table: CsvTable, y_path: Path, context: ReadContext) -> Split:
    is_first = context.format is None
    y_table = _open_label_file(y_path, x_table, context)
    shared = _find_shared_identifiers(x_table, y_table)
    selection = _select_label_columns(y_table, list(shared.values()), context)
    label_names = {normalise_name(y_table.get_column_name(column)) for column in selection.labels} - {""}
    x_names = get_column_names(x_table)
    copies = [column for column, name in enumerate(x_names) if name in label_names and not is_number(name)]
    exclusions = dict.fromkeys(copies, "it is also in the label file") | dict.fromkeys(shared, IDENTIFIER_REASON)
    samples = read_samples(x_table, context, True, exclusions)
    texts = parse_columns(y_table, [], range(get_width(y_table)), None)[1]
    rows = _join_rows(x_table, samples, y_table, selection, texts, context)
    y = LabelReader(y_table, selection.labels, context, samples.decimal).read_labels(texts)[rows]
    reject_unmarked_summary(x_table, samples.x, y, context)
    if is_first:
        add_column_notes(y_table, selection, context)
    return Split(samples.x, y)


def _select_label_separators(table: CsvTable, x_table: CsvTable, context: ReadContext) -> list[str | None]:
    """The spaces of class names and the decimal commas of a single column are not separators."""
    if table.separator is None and ColumnKind.TEXT in classify_columns(table):
        first_cells = table.read_columns([0])[0]
        if len(set(first_cells)) < len(first_cells):  # not identifiers
            return list(DELIMITERS)
    if table.separator == "," and table.column_count == 2 and all(map(is_number, table.records[:MAX_PROBE_RECORDS])):
        cells = [cell for row in select_probe_rows(x_table.records) for cell in x_table.get_cells(row)]
        has_commas = x_table.separator != "," and any("," in cell for cell in cells)
        if has_commas or x_table.separator == ";" or context.table_options.decimal == ",":
            return [";"]
    return [table.separator]


def _open_label_file(path: Path, x_table: CsvTable, context: ReadContext) -> CsvTable:
    """A column of text or numbers does not show whether it has a header, but the number of samples does."""
    sample_count = len(x_table)
    table = open_table(path, context, None)
    separators = _select_label_separators(table, x_table, context)
    if separators != [table.separator]:
        table = open_table(path, context, None, separators)
    header_option = context.table_options.header
    has_known_name = not HEADER_NAMES.isdisjoint(get_column_names(table))
    is_header_ambiguous = not has_known_name and not any(map(is_number, table.get_cells(-1)))
    if table.header and len(table) == sample_count - 1 and (is_header_ambiguous or header_option is False):
        without_header = open_table(path, context, False, separators)
        records = without_header.records
        if header_option is False or records.count(records[0]) > 1 or table.column_count > 1:
            return without_header
    if not table.header and len(table) == sample_count + 1:
        with_header = open_table(path, context, True, separators)
        pandas_default_name = str(table.column_count - 1)
        if header_option or (with_header.header or [])[-1] == pandas_default_name:
            return with_header
    _drop_label_titles(table, sample_count)
    return table


def _drop_label_titles(table: CsvTable, sample_count: int) -> None:
    """In a single column a title looks like the header, and the header like a label, until the rows are counted."""
    surplus = table.records[: max(0, len(table) - sample_count)]
    if not table.header or table.column_count > 1 or not 0 < len(surplus) <= MAX_TITLE_ROWS:
        return
    is_title = table.header[0].startswith("sep=") or " " in table.header[0] or table.line_numbers[0] > 2
    if is_title and all(not is_number(record) and table.records.count(record) == 1 for record in surplus):
        table.header = table.get_cells(len(surplus) - 1)
        table.drop_rows(len(surplus))


def _find_shared_identifiers(x_table: CsvTable, y_table: CsvTable) -> dict[int, int]:
    """For a column of `x_table`, the column of `y_table` that has the same distinct keys in any order."""
    if get_width(y_table) < 2:
        return {}
    y_names = get_column_names(y_table)
    x_names = get_column_names(x_table)
    pairs = {0: 0} | {column: y_names.index(name) for column, name in enumerate(x_names) if name in y_names}
    shared = {}
    for x_column, y_column in itertools.islice(pairs.items(), MAX_SHARED_COLUMNS):
        y_keys = set(map(_normalise_key, y_table.read_columns([y_column])[y_column]))
        if len(y_keys) == len(y_table) > 2 and all(map(is_integer_text, y_keys)):
            x_keys = list(map(_normalise_key, x_table.read_columns([x_column])[x_column]))
            if len(set(x_keys)) == len(x_keys) and y_keys.issuperset(x_keys):
                shared[x_column] = y_column
    return shared


def _select_label_columns(table: CsvTable, identifiers: list[int], context: ReadContext) -> ColumnSelection:
    """All columns of a label file but its identifiers, unless an option or a name selects some."""
    columns = list(range(get_width(table)))
    if context.format and context.format.label_column is not None and table.header:
        labels = match_label_columns(table, context)
    else:
        labels = find_columns(table, context.table_options.label_columns)
    ignored = find_columns(table, context.table_options.ignore_columns, required=False) if table.header else []
    excluded = dict.fromkeys(ignored, IGNORED_REASON)
    kinds = classify_columns(table)
    others = [column for column in columns if column not in (*labels, *ignored)]
    excluded |= {column: IDENTIFIER_REASON for column in others if column in identifiers}
    reasons = exclude_columns(table, others, kinds)
    if set(others) <= {*reasons, *excluded}:
        # The only candidate holds the labels even if they are all different, unless its name says otherwise.
        candidates = [column for column in others if column not in excluded and not has_identifier_name(table, column)]
        reasons = {column: reason for column, reason in reasons.items() if labels or column not in candidates[-1:]}
    excluded |= reasons
    if len(columns) > 1 and 0 in others and is_row_number_column(sample_numbers(table, [0])[0], 1):
        excluded[0] = IDENTIFIER_REASON
    remaining = [column for column in columns if column not in excluded]
    if not labels:
        named = find_named_label(table, remaining)
        is_coordinate = named is not None and get_column_names(table)[named] == "y" and "x" in get_column_names(table)
        labels = remaining if named is None or is_coordinate else [named]
        if not labels or (len(labels) > 1 and ColumnKind.TEXT in [kinds[column] for column in labels]):
            raise make_label_error(table, labels)
    excluded |= {column: NOT_LABEL_REASON for column in remaining if column not in labels}
    return ColumnSelection([], labels, excluded)


def _join_rows(
    x_table: CsvTable,
    samples: TableSamples,
    y_table: CsvTable,
    selection: ColumnSelection,
    texts: TextColumns,
    context: ReadContext,
) -> NDArray[np.intp]:
    """The row of the label file for each sample."""
    x_names = get_column_names(x_table)
    y_names = get_column_names(y_table)
    pairs = [(x, y) for x in samples.selection.get_identifiers() for y in selection.get_identifiers()]
    same_names = [(x, y) for x, y in pairs if x_names[x : x + 1] == y_names[y : y + 1]]
    same_names.sort(key=lambda pair: not x_table.get_column_name(pair[0]))  # a named one before pandas' index
    for x_column, y_column in same_names or pairs:
        x_keys = list(map(_normalise_key, samples.texts[x_column]))
        y_keys = list(map(_normalise_key, texts[y_column]))
        if x_keys == y_keys:
            break
        rows = {key: row for row, key in enumerate(y_keys)}
        absent = [row for row, key in enumerate(x_keys) if key not in rows]
        if len(rows) == len(y_keys) and not absent:
            context.add_note(
                f"joined {y_table.path.name} to {x_table.path.name} by {x_table.describe_column(x_column)}"
            )
            return np.array([rows[key] for key in x_keys])
        if same_names and absent:
            raise x_table.make_error(absent[0], x_column, f"{y_table.path.name} has no row for {x_keys[absent[0]]!r}")
        if same_names:
            row = next(row for row, key in enumerate(y_keys) if rows[key] != row)
            problem = f"{y_keys[row]!r} is in several rows, so the files cannot be joined"
            raise y_table.make_error(row, y_column, problem)
    if len(y_table) != len(x_table):
        hint = "; if one has a header, give --header or --no-header" * (abs(len(y_table) - len(x_table)) == 1)
        raise FastconvError(
            f"{x_table.path} has {len(x_table):,} samples, but {y_table.path} has {len(y_table):,} labels{hint}"
        )
    return np.arange(len(x_table))


def _normalise_key(cell: str) -> str:
    """An identifier in a form in which 7, 007 and 7.0 are equal."""
    if cell.isdecimal():
        return cell.lstrip("0") or "0"
    try:
        return f"{float(cell):.17g}" if "." in cell else cell
    except ValueError:
        return cell
