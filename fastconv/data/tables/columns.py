"""Finding a table's columns by name, by number, or by the stored format of a training table."""

import enum
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from fastconv.data.context import ReadContext
from fastconv.data.identifiers import is_identifier_name, is_identifier_text
from fastconv.data.naming.columns import normalise_name
from fastconv.data.naming.words import match_split
from fastconv.data.sample_format import Column, SampleFormat
from fastconv.data.tables.cells import ColumnKind, is_number
from fastconv.data.tables.csv_table import CsvTable
from fastconv.errors import FastconvError

MIN_SAMPLE_ROWS = 48
MAX_SAMPLE_ROWS = 2000
MAX_SAMPLE_CHARACTERS = 1 << 22
MAX_LISTED_NAMES = 6
POSITION_KEY = re.compile(r"[0-9]+|first|last|-1", re.IGNORECASE)
# Why a column is excluded, as the notes print it.
EMPTY_REASON = "it is empty"
IDENTIFIER_REASON = "it identifies the rows"
IGNORED_REASON = "it was given as --ignore-column"
NOT_LABEL_REASON = "it is not a label"

type FeatureAndLabelColumns = tuple[list[int], list[int]]  # the feature columns and the label columns


class ColumnRole(enum.Enum):
    FEATURE = enum.auto()
    LABEL = enum.auto()
    IDENTIFIER = enum.auto()
    IGNORED = enum.auto()


type ColumnLayout = tuple[ColumnRole, ...]  # by column
# The sets of roles that a later table may lack, the most likely first.
OPTIONAL_ROLES = [
    (*ignored, *identifier, *label)
    for ignored, identifier, label in itertools.product(
        [(), (ColumnRole.IGNORED,)], [(), (ColumnRole.IDENTIFIER,)], [(), (ColumnRole.LABEL,)]
    )
]


def get_column_names(table: CsvTable) -> list[str]:
    """The normalised name of each column, or [] without a header."""
    return [normalise_name(name) for name in table.header or ()]


def get_width(table: CsvTable) -> int:
    return table.column_count - table.padding_column_count


def find_columns(table: CsvTable, keys: Iterable[Column], required: bool = True) -> list[int]:
    """The indices of the columns given by name, by number from 1, or as "first" or "last"."""
    columns = []
    width = get_width(table)
    names = None
    for given in keys:
        names = names or get_column_names(table)
        key = normalise_name(str(given))
        if key in names and (isinstance(given, str) or not 1 <= given <= width):
            if key and names.count(key) > 1:
                raise FastconvError(f"{table.path} has two columns named {key}; rename one")
            columns.append(names.index(key))
        elif key in ("first", "last", "-1"):
            named_identifiers = [is_identifier_name(name, False, False) or not name for name in table.header or ()]
            usable = [column for column in range(width) if not any(named_identifiers[column : column + 1])] or [0]
            columns.append(usable[0 if key == "first" else -1])
        elif key.isdecimal() and 1 <= int(key) <= width:
            columns.append(int(key) - 1)
        elif required:
            choices = f"{format_names(names, 12)}, or " if names else ""
            raise FastconvError(f"{table.path} has no column {given}; give {choices}a number from 1 to {width}")
    return list(dict.fromkeys(columns))


def format_names(names: Sequence[str], limit: int = MAX_LISTED_NAMES) -> str:
    return ", ".join(names[:limit]) + ", ..." * (len(names) > limit)


def describe_columns(table: CsvTable, columns: Sequence[int]) -> str:
    return format_names([table.describe_column(column) for column in columns[: MAX_LISTED_NAMES + 1]])


def require_distinct_names(table: CsvTable, columns: Iterable[int]) -> None:
    names = get_column_names(table)
    counts = Counter(names[column] for column in columns) if names else {}
    for name, count in counts.items():
        if count > 1:
            raise FastconvError(f"{table.path} has two columns named {name or repr(name)}; rename one")


def sample_columns(table: CsvTable, columns: Sequence[int]) -> dict[int, list[str]]:
    """The stripped cells of `columns` in all rows of a short table, or in a fixed random sample of rows."""
    rows = list(range(len(table)))
    count = max(MIN_SAMPLE_ROWS, min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CHARACTERS // len(table.records[-1])))
    if len(table) > count:
        rows = np.sort(np.random.default_rng(0).choice(len(table), count, replace=False)).tolist()
    return table.take_rows(rows).read_columns(columns) if columns else {}


def find_exclusion_reason(table: CsvTable, column: int, kind: ColumnKind, cells: Sequence[str]) -> str | None:
    """Why a column is neither a feature nor a label, judged by its name and its text `cells`; None if it may be."""
    distinct = set(cells)
    name = table.get_column_name(column)
    if distinct == {""}:
        return EMPTY_REASON
    is_fractional = kind is ColumnKind.NUMBER and not all(is_integer_text(cell) for cell in distinct)
    is_unique = len(distinct) == len(cells) > 1
    if (table.header and column == 0 and not name) or is_identifier_name(name, is_fractional, is_unique):
        return IDENTIFIER_REASON
    if kind is not ColumnKind.TEXT:
        return None
    splits = {match_split(cell) for cell in itertools.islice(distinct, 8)}
    if len(distinct) < 8 and None not in splits and (len(splits) > 1 or len(distinct) == 1):
        return "it names splits; to use them, save each split as a file of its own"
    if len(distinct) == 1 and len(cells) > 2:
        return "it has the same text in every row"
    return IDENTIFIER_REASON if is_identifier_text(cells) else None


def is_integer_text(cell: str) -> bool:
    """Whether `cell` is anything but a number with a fraction."""
    return not is_number(cell) or "e" in cell.lower() or not cell.replace(",", ".").partition(".")[2].strip("0")


def match_label_columns(table: CsvTable, context: ReadContext, features: Iterable[int] = ()) -> list[int]:
    """The label columns of a later table: those named by the option, or else those of the training table."""
    assert context.format is not None
    stored_keys = context.format.get_label_columns()
    names = get_column_names(table)
    keys = context.table_options.label_columns
    given_names = [normalise_name(key) for key in keys if isinstance(key, str) and not POSITION_KEY.fullmatch(key)]
    if names and given_names and tuple(given_names) != stored_keys:
        columns = find_columns(table, keys)
    elif stored_keys and all(key in names for key in stored_keys):
        columns = [names.index(str(key)) for key in stored_keys]
    else:
        numbers = [key for key in stored_keys if isinstance(key, int)]
        columns = find_columns(table, keys or numbers, required=False)
        columns = columns if len(columns) >= len(set(keys or stored_keys)) else []
    return columns if set(features).isdisjoint(columns) else []


def match_columns_by_name(table: CsvTable, context: ReadContext) -> FeatureAndLabelColumns:
    assert context.format is not None and context.format.columns is not None
    names = get_column_names(table)[: get_width(table)]
    expected = [normalise_name(name) for name in context.format.columns]
    indices = {name: column for column, name in enumerate(names)}
    if missing := [name for name in expected if name not in indices]:
        raise FastconvError(f"{table.path} lacks {len(missing):,} of the training data's columns, such as {missing[0]}")
    required = set(expected) - {""}
    require_distinct_names(table, [column for column, name in enumerate(names) if name in required])
    features = [indices[name] for name in expected]
    return features, match_label_columns(table, context, features)


def match_columns_by_position(
    table: CsvTable, kinds: list[ColumnKind], context: ReadContext
) -> FeatureAndLabelColumns | None:
    """The roles of a table whose columns are the training table's, with or without those that are not features.

    Returns None if the training table does not determine them.
    """
    format = context.format
    assert format is not None
    layout = _get_layout(format, 1 if ColumnKind.VECTOR in kinds else math.prod(format.shape))
    if layout is None:
        return None
    columns = list(range(get_width(table)))
    if table.header:
        columns = [column for column in columns if not is_identifier_name(table.header[column] or "id", False, False)]
    subsets = [tuple(role for role in layout if role not in absent) for absent in OPTIONAL_ROLES]
    candidates = [roles for roles in dict.fromkeys(subsets) if len(roles) == len(columns)]
    if not candidates:
        if ColumnRole.LABEL not in layout or format.is_legacy_table:
            return None
        raise FastconvError(
            f"{table.path} has {len(columns):,} columns; expected the {len(layout):,} of the training table, "
            f"or its {layout.count(ColumnRole.FEATURE):,} features with or without its label and identifier columns"
        )
    if len(candidates) > 1 and not format.is_legacy_table:
        candidates = _select_plausible_layouts(table, columns, kinds, candidates, format)
    features = [column for column, role in zip(columns, candidates[0], strict=True) if role is ColumnRole.FEATURE]
    labels = [column for column, role in zip(columns, candidates[0], strict=True) if role is ColumnRole.LABEL]
    if len(labels) > 1:
        labels = [labels[rank] for rank in np.argsort(np.argsort(format.label_numbers))]
    given = find_columns(table, context.table_options.label_columns, required=False)
    is_moved = len(given) == len(labels) > 0 and ColumnRole.IDENTIFIER not in layout and set(given) <= set(features)
    return (sorted({*features, *labels} - set(given)), given) if is_moved else (features, labels)


def _get_layout(format: SampleFormat, feature_count: int) -> ColumnLayout | None:
    """The role of each column of the training table."""
    label_numbers = format.label_numbers
    if format.is_legacy_table and isinstance(format.label_column, int):
        label_numbers = (format.label_column,)
    elif format.column_count is None:
        return None
    roles = dict.fromkeys(map(int, format.ignore_columns), ColumnRole.IGNORED)
    roles |= dict.fromkeys(format.identifier_columns, ColumnRole.IDENTIFIER)
    roles |= dict.fromkeys(label_numbers, ColumnRole.LABEL)
    layout = tuple(roles.get(number, ColumnRole.FEATURE) for number in range(1, feature_count + len(roles) + 1))
    return layout if layout.count(ColumnRole.FEATURE) == feature_count else None


def _select_plausible_layouts(
    table: CsvTable, columns: list[int], kinds: list[ColumnKind], layouts: list[ColumnLayout], format: SampleFormat
) -> list[ColumnLayout]:
    """Of layouts of equal length, those that fit the cells best. Raises if they differ in their features."""
    differing = [index for index, roles in enumerate(zip(*layouts, strict=True)) if len(set(roles)) > 1]
    samples = sample_columns(table, [columns[index] for index in differing])

    def score_role(column: int, role: ColumnRole) -> float:
        cells = samples[column]
        is_text = kinds[column] is ColumnKind.TEXT
        is_discrete = all(map(is_integer_text, cells))
        if role is ColumnRole.IDENTIFIER:
            is_counter = len(cells) > 2 and all(cell.isdecimal() for cell in cells) and _is_ascending(cells)
            return float(is_counter) if is_discrete and len(set(cells)) == len(cells) else -math.inf
        if role is ColumnRole.LABEL and format.task != "regression":
            return 0 if is_discrete and (format.text_labels or not is_text) else -math.inf
        return -math.inf if is_text and role is not ColumnRole.IGNORED else 0

    scores = [sum(score_role(columns[index], layout[index]) for index in differing) for layout in layouts]
    best = [layout for layout, score in zip(layouts, scores, strict=True) if score == max(scores)]
    if len({tuple(role is ColumnRole.FEATURE for role in layout) for layout in best}) > 1:
        raise FastconvError(
            f"cannot tell whether {table.path} lacks the label or another column of the training table; "
            "give it all of that table's columns, or only the features"
        )
    return best


def _is_ascending(cells: list[str]) -> bool:
    return all(int(first) < int(second) for first, second in itertools.pairwise(cells))
