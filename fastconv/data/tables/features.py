"""The feature columns of a table as samples, and the text of its other columns."""

import dataclasses
import math
import re
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fastconv.data.context import ReadContext
from fastconv.data.identifiers import (
    IdentifierStatus,
    describe_ambiguity,
    find_identifier_columns,
    is_identifier_name,
    is_row_number_column,
)
from fastconv.data.labels import get_task
from fastconv.data.naming.columns import normalise_name
from fastconv.data.precision import is_lossy_in_float32
from fastconv.data.shapes import drop_columns, reshape_samples
from fastconv.data.tables.cells import ColumnKind, is_number
from fastconv.data.tables.columns import (
    EMPTY_REASON,
    IDENTIFIER_REASON,
    IGNORED_REASON,
    describe_columns,
    find_columns,
    find_exclusion_reason,
    get_column_names,
    get_width,
    match_columns_by_name,
    match_columns_by_position,
    require_distinct_names,
    sample_columns,
)
from fastconv.data.tables.csv_table import CsvTable
from fastconv.data.tables.header import classify_columns
from fastconv.data.tables.label_column import (
    find_named_label,
    find_row_number_columns,
    infer_label_column,
    sample_numbers,
)
from fastconv.data.tables.numbers import (
    NumberMatrix,
    TextColumns,
    find_decimal_mark,
    parse_columns,
    parse_vectors,
    reject_mixed_marks,
)
from fastconv.data.tables.summary_rows import reject_named_summary, reject_subtotals
from fastconv.errors import FastconvError

PIXEL_NAME = re.compile(r"pixel_?([0-9]{1,9})")
TIME_STEP_NAME = re.compile(r"(t|att)?_?[\d.]+")
FLOAT32_MAX_INTEGER = 2**24


@dataclass
class ColumnSelection:
    """The role of each column of a table, by index. `excluded` gives the reason for each one that is left out."""

    features: list[int]
    labels: list[int]
    excluded: dict[int, str] = field(default_factory=dict)

    def get_identifiers(self) -> list[int]:
        return sorted(column for column, reason in self.excluded.items() if reason == IDENTIFIER_REASON)


@dataclass
class TableSamples:
    """`x` in the data set's format, and the `texts` of the columns that are not features."""

    x: NDArray[np.generic]
    texts: TextColumns
    selection: ColumnSelection
    decimal: str | None


def read_samples(
    table: CsvTable, context: ReadContext, needs_labels: bool, pair_exclusions: dict[int, str] | None = None
) -> TableSamples:
    """Read a table's features. The first table of a data set fixes the format.

    `pair_exclusions` is given if the labels are in a second file: the columns that it shows not to be features.
    """
    stored = context.format
    is_summary_checked = needs_labels and not (stored and stored.is_legacy_table)
    if is_summary_checked and not (stored and stored.literal_labels):
        reject_named_summary(table, find_columns(table, context.table_options.keep_columns, required=False))
    kinds = classify_columns(table)
    matched = _match_stored_columns(table, kinds, context, pair_exclusions)
    if matched and needs_labels and pair_exclusions is None and not matched.labels:
        matched.labels = _infer_unrecorded_labels(table, matched, kinds, context)
    selection = matched or _select_columns(table, kinds, context, pair_exclusions)
    if not selection.features:
        raise _make_no_features_error(table, selection)

    vectors = [column for column in selection.features if kinds[column] is ColumnKind.VECTOR]
    number_columns = [] if vectors else sorted(selection.features)
    text_columns = sorted(set(range(table.column_count)) - set(number_columns))
    decimal = find_decimal_mark(table, number_columns, context)
    reject_mixed_marks(table, number_columns, decimal, context)
    numbers, texts = parse_columns(table, number_columns, text_columns, decimal)
    _reject_values_in_empty_columns(table, selection, texts)
    if vectors:
        numbers = parse_vectors(table, vectors[0], texts.pop(vectors[0]))
    if is_summary_checked:
        for column in selection.get_identifiers():
            reject_subtotals(table, column, texts[column])
    if not vectors:
        if not matched:
            numbers = _drop_identifiers(table, numbers, selection, texts, context)
        if selection.features != sorted(selection.features):
            numbers = numbers.take(np.argsort(np.argsort(selection.features)), axis=1)

    names = get_column_names(table)
    has_step_names = not names or all(TIME_STEP_NAME.fullmatch(names[column]) for column in selection.features)
    is_series = bool(vectors) or has_step_names
    x = reshape_samples(_narrow_dtype(numbers, context), context, str(table.path), is_series)
    if x.dtype == np.uint8 and x.ndim < 4:
        x = x.astype(np.float64 if stored and stored.float64 else np.float32)  # only pixels stay uint8
    if stored is None:
        _record_format(table, selection, context, decimal, x.dtype == np.float64)
    return TableSamples(x, texts, selection, decimal)


def has_identifier_name(table: CsvTable, column: int) -> bool:
    """Whether the header may name an identifier here, if the values agree."""
    return table.header is not None and is_identifier_name(table.header[column] or "id", False, True)


def exclude_columns(table: CsvTable, columns: list[int], kinds: list[ColumnKind]) -> dict[int, str]:
    """Those of `columns` that their names or their text show to be neither features nor labels, with the reasons."""
    textual_kinds = ColumnKind.TEXT, ColumnKind.EMPTY
    candidates = [column for column in columns if kinds[column] in textual_kinds or has_identifier_name(table, column)]
    samples = sample_columns(table, candidates)
    reasons = {column: find_exclusion_reason(table, column, kinds[column], cells) for column, cells in samples.items()}
    return {column: reason for column, reason in reasons.items() if reason}


def add_column_notes(table: CsvTable, selection: ColumnSelection, context: ReadContext) -> None:
    file_name = table.path.name
    if selection.labels:
        verb = "are" if table.header is None else "are in"
        context.add_note(f"the labels {verb} {describe_columns(table, selection.labels)} of {file_name}")
    if features := selection.features:
        count = f"{len(features):,} feature column{'s' * (len(features) > 1)}"
        context.add_note(f"used {count} of {file_name}: {describe_columns(table, features)}")
    for reason in dict.fromkeys(selection.excluded.values()):
        columns = sorted(column for column, other in selection.excluded.items() if other == reason)
        hint = "; --keep-column overrides that" * (reason == IDENTIFIER_REASON and bool(features))
        context.add_note(f"left out {describe_columns(table, columns)} of {file_name}: {reason}{hint}")


def _match_stored_columns(
    table: CsvTable, kinds: list[ColumnKind], context: ReadContext, pair_exclusions: dict[int, str] | None
) -> ColumnSelection | None:
    if context.format is None:
        return None
    has_names = context.format.columns and table.header
    roles = match_columns_by_name(table, context) if has_names else match_columns_by_position(table, kinds, context)
    if roles is None:
        return None
    features, labels = roles
    others = sorted(set(range(get_width(table))) - {*features, *labels})
    identifiers = [column for column in others if has_identifier_name(table, column)]
    excluded = dict.fromkeys(identifiers, IDENTIFIER_REASON)
    if pair_exclusions is None:
        return ColumnSelection(features, labels, excluded)
    excluded |= {column: reason for column, reason in pair_exclusions.items() if column not in features}
    return ColumnSelection(features, [], excluded)


def _infer_unrecorded_labels(
    table: CsvTable, selection: ColumnSelection, kinds: list[ColumnKind], context: ReadContext
) -> list[int]:
    """The label among the columns that are not features, if the stored format names features but no label."""
    assert context.format is not None
    if context.format.label_column is not None or not (context.format.columns and table.header):
        return []
    if given := find_columns(table, context.table_options.label_columns):
        features = describe_columns(table, [column for column in given if column in selection.features])
        raise FastconvError(f"{features} of {table.path} is a feature of the model; give another --label-column")
    used = {*selection.features, *find_columns(table, context.table_options.ignore_columns, required=False)}
    columns = [column for column in range(get_width(table)) if column not in used]
    if (named := find_named_label(table, columns, has_text=True)) is not None:
        return [named]
    excluded = exclude_columns(table, columns, kinds)
    columns = [column for column in columns if column not in excluded]
    row_numbers = find_row_number_columns(table, sample_numbers(table, columns), len(columns))
    columns = [column for column in columns if column not in row_numbers]
    return columns if len(columns) < 2 else [infer_label_column(table, columns, kinds, get_task(context))]


def _select_columns(
    table: CsvTable, kinds: list[ColumnKind], context: ReadContext, pair_exclusions: dict[int, str] | None
) -> ColumnSelection:
    """Assign roles from the options and the table alone. Identifiers that only their values show remain features."""
    options = context.table_options
    names = get_column_names(table)
    is_strict = context.format is None and pair_exclusions is None
    ignored = find_columns(table, options.ignore_columns, is_strict)
    kept = find_columns(table, options.keep_columns, is_strict)
    labels = find_columns(table, options.label_columns, is_strict) if pair_exclusions is None else []
    for column in set(ignored) & {*kept, *labels}:
        raise FastconvError(f"{table.format_option('--ignore-column', column)} conflicts with another column option")
    excluded = dict.fromkeys(ignored, IGNORED_REASON)
    columns = [column for column in range(get_width(table)) if column not in excluded]
    if pair_exclusions is None and not labels:
        named = find_named_label(table, columns, has_text=True)
        labels = [] if named is None else [named]
    excluded |= exclude_columns(table, [column for column in columns if column not in (*kept, *labels)], kinds)
    excluded |= {column: reason for column, reason in (pair_exclusions or {}).items() if column not in kept}
    columns = [column for column in columns if column not in excluded]
    vectors = [column for column in columns if kinds[column] is ColumnKind.VECTOR and column not in labels]

    if not columns:
        return ColumnSelection([], [], excluded)
    feature_count = None if context.format is None else 1 if vectors else math.prod(context.format.shape)
    if len(columns) == feature_count and (options.label_columns or not labels):
        labels = []
    elif pair_exclusions is None and not labels and not _has_extra_row_number_column(table, columns, feature_count):
        labels = find_columns(table, options.label_columns)  # raises if a given column is absent
        labels = labels or [infer_label_column(table, columns, kinds, get_task(context))]
    features = [column for column in columns if column not in labels]

    if len(vectors) > 1:
        hint = "give --ignore-column for all but one"
        raise FastconvError(f"{table.path} has lists of values in {describe_columns(table, vectors)}; {hint}")
    if vectors:
        others = [column for column in features if column not in vectors]
        excluded |= dict.fromkeys(others, f"the samples are in {table.describe_column(vectors[0])}")
        features = vectors
    for column in features:
        if kinds[column] is ColumnKind.TEXT:
            row = next(row for row in range(len(table)) if not is_number("".join(table.get_cells(row)[column:][:1])))
            problem = f"{table.read_cells([row])[0, column].strip()[:40]!r} is not a number, and the column holds text"
            hint = f"give {table.format_option('--ignore-column', column)}, or encode it as numbers"
            raise table.make_error(row, column, f"{problem}; {hint}")
    require_distinct_names(table, features + labels)
    if names and all(PIXEL_NAME.fullmatch(names[column]) for column in features):
        features.sort(key=lambda column: int(names[column].lstrip("pixel_")))
    return ColumnSelection(features, labels, excluded)


def _has_extra_row_number_column(table: CsvTable, columns: list[int], feature_count: int | None) -> bool:
    """Whether the table has one column more than the model has features, and that column numbers the rows."""
    if feature_count is None or len(columns) != feature_count + 1:
        return False
    return is_row_number_column(sample_numbers(table, columns[:1])[columns[0]], 1)


def _make_no_features_error(table: CsvTable, selection: ColumnSelection) -> FastconvError:
    for column in selection.get_identifiers():
        return FastconvError(
            f"{table.describe_column(column)} of {table.path} looks like a row number or identifier, and no other "
            f"feature varies; if it is a feature, give {table.format_option('--keep-column', column)}, "
            "and otherwise --ignore-column"
        )
    return FastconvError(f"{table.path} has no columns of features")


def _reject_values_in_empty_columns(table: CsvTable, selection: ColumnSelection, texts: TextColumns) -> None:
    """A column that is empty in the examined rows must be so in all."""
    empty = [column for column, reason in selection.excluded.items() if reason == EMPTY_REASON]
    for column in (*empty, *range(get_width(table), table.column_count)):
        if cell := next(filter(None, texts[column]), None):
            problem = f"{cell[:40]!r} is in a column that is empty elsewhere; delete it, or give --ignore-column"
            raise table.make_error(texts[column].index(cell), column, problem)


def _drop_identifiers(
    table: CsvTable, numbers: NumberMatrix, selection: ColumnSelection, texts: TextColumns, context: ReadContext
) -> NumberMatrix:
    """Move the columns of `numbers` whose values number the rows from the features to `texts`."""
    shape = context.format.shape if context.format else context.shape
    if shape and math.prod(shape) == numbers.shape[1] and (context.format or len(shape) > 1):
        return numbers
    columns = sorted(selection.features)
    kept = find_columns(table, context.table_options.keep_columns, required=False)
    names = [table.get_column_name(column) for column in columns]
    may_start_with_key = columns[0] == 0 and (not names[0] or is_number(names[0]))
    statuses = find_identifier_columns(numbers, names, may_start_with_key)
    indices = [index for index in statuses if columns[index] not in kept]
    if not indices:
        return numbers
    for column in (columns[index] for index in indices if statuses[index] is IdentifierStatus.AMBIGUOUS):
        options = (table.format_option(option, column) for option in ("--keep-column", "--ignore-column"))
        raise FastconvError(describe_ambiguity(f"{table.describe_column(column)} of {table.path}", *options))
    for index in indices:
        selection.features.remove(columns[index])
        selection.excluded[columns[index]] = IDENTIFIER_REASON
        texts[columns[index]] = numbers[:, index].astype(np.int64).astype(str).tolist()
    numbers = drop_columns(numbers, indices)
    if not (numbers != numbers[0]).any():
        excluded = {columns[index]: IDENTIFIER_REASON for index in indices}
        raise _make_no_features_error(table, ColumnSelection([], [], excluded))
    return numbers


def _narrow_dtype(numbers: NumberMatrix, context: ReadContext) -> NDArray[np.generic]:
    """uint8 if all values fit, else float32, unless that would lose a feature's signal."""
    stored = context.format
    if numbers.dtype == np.uint8 or (stored and stored.float64):
        return numbers
    if stored is None:
        needs_float64 = is_lossy_in_float32(numbers)
    else:
        # A model that was not trained on a table does not record the precision that it needs.
        is_recorded = stored.is_legacy_table or stored.column_count is not None
        needs_float64 = not is_recorded and (
            np.abs(numbers).max() > FLOAT32_MAX_INTEGER or is_lossy_in_float32(numbers)
        )
    if needs_float64:
        return numbers
    x = numbers.astype(np.float32)
    return x.astype(np.uint8) if x.min() >= 0 and x.max() <= 255 and (x == x.round()).all() else x


def _record_format(
    table: CsvTable, selection: ColumnSelection, context: ReadContext, decimal: str | None, is_float64: bool
) -> None:
    assert context.format is not None
    identifiers = selection.get_identifiers()
    header = table.header
    context.format = dataclasses.replace(
        context.format,
        columns=tuple(normalise_name(header[column]) for column in selection.features) if header else None,
        ignore_columns=tuple(str(column + 1) for column in sorted(selection.excluded) if column not in identifiers),
        identifier_columns=tuple(column + 1 for column in identifiers),
        label_numbers=tuple(column + 1 for column in selection.labels),
        column_count=get_width(table),
        header=header is not None,
        decimal=decimal,
        float64=is_float64,
    )
    add_column_notes(table, selection, context)
