"""Inferring the label column of a table, when --label-column is not given."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastconv.data.identifiers import MIN_ROW_COUNT, is_row_number_column, is_sparse_key_column
from fastconv.data.labels import infer_integer_task, is_integral
from fastconv.data.naming.columns import LABEL_NAMES, OUTCOME_WORDS, is_label_name, is_target_amount_name
from fastconv.data.naming.words import split_words
from fastconv.data.shapes import MIN_SERIES_LENGTH
from fastconv.data.tables.cells import ColumnKind, estimate_number, is_number
from fastconv.data.tables.columns import describe_columns, get_column_names, sample_columns
from fastconv.data.tables.csv_table import CsvTable
from fastconv.errors import FastconvError

EDGE_COLUMN_COUNT = 4  # of a wide table, this many columns at each end are examined
MIN_DISTINCT_DISTANCE = 0.3  # between the distributions of a label and of the adjacent time step or pixel
MIN_TARGET_DISTANCE = 0.75  # the same for a regression target in a table of few rows
MIN_FEATURE_LEVEL_RATIO = 1.5  # of the distinct values of a typical feature to those of a label
type ColumnSamples = dict[int, NDArray[np.float64]]  # the values of some rows, by column


def make_label_error(table: CsvTable, candidates: Sequence[int] = ()) -> FastconvError:
    choices = " or ".join(table.format_option("--label-column", column) for column in candidates[:4])
    return FastconvError(
        f"cannot tell which column of {table.path} holds the labels; give {choices or '--label-column'}"
    )


def find_named_label(table: CsvTable, columns: Sequence[int], has_text: bool = False) -> int | None:
    """The one of `columns` that has a label's name. Raises if there are several."""
    names = get_column_names(table)
    if not names:
        return None
    if has_text or (len(columns) > 2 and _is_y_coordinate(names)):
        columns = [column for column in columns if names[column] != "y"]
    named = [column for column in columns if names[column] in LABEL_NAMES]
    named = named or [column for column in columns if not has_text and is_label_name(names[column])]
    if len(named) > 1:
        raise make_label_error(table, named)
    return named[0] if named else None


def _is_y_coordinate(names: list[str]) -> bool:
    return "x" in names or any({*pair} == {"y", "z"} for pair in itertools.pairwise(names))


def find_row_number_columns(table: CsvTable, samples: ColumnSamples, column_count: int) -> list[int]:
    """The columns of `samples` that cannot be labels, since their values number the rows."""
    return [
        column
        for column, values in samples.items()
        if is_row_number_column(values, column_count, table.get_column_name(column))
    ]


def infer_label_column(table: CsvTable, columns: list[int], kinds: list[ColumnKind], task: str | None) -> int:
    """The only plausible label among `columns`. Raises if there is none, or more than one."""
    texts = [column for column in columns if kinds[column] is ColumnKind.TEXT]
    if (named := find_named_label(table, columns, bool(texts))) is not None:
        return named
    if ColumnKind.VECTOR in kinds:
        others = [column for column in columns if kinds[column] is not ColumnKind.VECTOR]
        if len(others) != 1:
            raise make_label_error(table, others)
        return others[0]
    if len(texts) > 1:
        raise make_label_error(table, texts)
    samples = sample_numbers(table, [column for column in columns if kinds[column] is ColumnKind.NUMBER])
    if table.header is None and task != "regression" and _has_one_row_per_class(columns, kinds, samples):
        return columns[0]
    identifiers = find_row_number_columns(table, samples, len(columns))
    first = columns[0]
    if len(columns) < MIN_SERIES_LENGTH or len(identifiers) <= 2:
        columns = [column for column in columns if column not in identifiers]
    booleans = [column for column in columns if kinds[column] is ColumnKind.BOOLEAN]
    if texts or (len(booleans) == 1 and booleans[0] in (columns[0], columns[-1])):
        label = (texts or booleans)[0]
        if competitors := _find_competing_columns(table, label, columns, samples, kinds):
            raise make_label_error(table, [label, *competitors])
        if _has_mostly_singletons(table, label):
            problem = f"most values of {table.describe_column(label)} occur once"
            raise FastconvError(f"{make_label_error(table)} ({problem})")
        return label
    is_numbered = all(is_number(name) for column in columns if (name := table.get_column_name(column)))
    if not is_numbered or len(columns) < 2 or not {columns[0], columns[-1]} <= samples.keys():
        raise make_label_error(table)
    edge = _select_edge_column(columns, samples, task)
    if edge is None:
        hint = f" ({describe_columns(table, identifiers)} may number the rows)" if identifiers else ""
        raise FastconvError(f"{make_label_error(table, sorted({first, columns[0], columns[-1]}))}{hint}")
    return edge


def sample_numbers(table: CsvTable, columns: list[int]) -> ColumnSamples:
    """The values of some rows, in the edge columns if there are many. Cells that are not numbers are skipped."""
    if len(columns) >= MIN_SERIES_LENGTH:
        columns = columns[:EDGE_COLUMN_COUNT] + columns[-EDGE_COLUMN_COUNT:]
    samples = {}
    for column, cells in sample_columns(table, columns).items():
        values = {cell: estimate_number(cell) for cell in set(cells) if is_number(cell)}
        samples[column] = np.array([values[cell] for cell in cells if cell in values] or [0.0])
    return samples


def _has_classes(values: NDArray[np.float64], task: str | None = None) -> bool:
    if not is_integral(values) or not np.ptp(values):
        return False
    return infer_integer_task(values, "class" if task == "multiclass" else "label") == "multiclass"


def _is_only_integer_column(column: int, samples: ColumnSamples) -> bool:
    others = [values for other, values in samples.items() if other != column]
    return bool(others) and is_integral(samples[column]) and not any(map(is_integral, others))


def _has_one_row_per_class(columns: list[int], kinds: list[ColumnKind], samples: ColumnSamples) -> bool:
    """Whether a few series follow the numbers 1, 2, ..., and no other column can be their label."""
    if len(columns) < MIN_SERIES_LENGTH or any(kinds[column] is not ColumnKind.NUMBER for column in columns):
        return False
    first, second, third, before_last, last = (samples[column] for column in (*columns[:3], *columns[-2:]))
    return (
        np.array_equal(np.sort(first), 1 + np.arange(len(first)))
        and _has_classes(first)
        and not (_has_classes(second) or _has_classes(last))
        and max(_compute_ks_distance(second, third), _compute_ks_distance(last, before_last)) < MIN_TARGET_DISTANCE
    )


def _has_mostly_singletons(table: CsvTable, column: int) -> bool:
    def is_mostly_single(cells: list[str]) -> bool:
        counts = list(Counter(cells).values())
        return counts.count(1) >= MIN_ROW_COUNT and 2 * counts.count(1) > len(counts)

    if not is_mostly_single(sample_columns(table, [column])[column]):
        return False
    return is_mostly_single(table.read_columns([column])[column])  # a sample of the rows overestimates singletons


def _find_competing_columns(
    table: CsvTable, label: int, columns: list[int], samples: ColumnSamples, kinds: list[ColumnKind]
) -> list[int]:
    """The other columns that are as plausible a label as the text or boolean column `label`."""
    names = get_column_names(table)
    if table.header is None and columns[0] in samples and is_sparse_key_column(samples[columns[0]]):
        columns = columns[1:]
    others = [column for column in columns if column != label]

    def has_target_name(column: int) -> bool:
        name = table.get_column_name(column)
        if name and names[column] == "y":
            return column == label or not _is_y_coordinate(names)
        words = split_words(name)
        has_classes = kinds[column] is ColumnKind.BOOLEAN or (column in samples and _has_classes(samples[column]))
        return is_label_name(name) or not OUTCOME_WORDS.isdisjoint(words if has_classes else words[-1:])

    named = list(filter(has_target_name, others))
    if named or has_target_name(label) or not others:
        return named
    if label not in (columns[0], columns[-1]):
        return [columns[0], columns[-1]]
    amounts = [column for column in {others[0], others[-1]} if is_target_amount_name(table.get_column_name(column))]
    opposite = others if label == columns[-1] else others[::-1]
    return sorted({*amounts, opposite[0]} if _is_class_column(table, opposite, samples, kinds) else amounts)


def _is_class_column(table: CsvTable, columns: list[int], samples: ColumnSamples, kinds: list[ColumnKind]) -> bool:
    """Whether `columns[0]`, an end of the table, looks like a label beside the other `columns`."""
    end, *inner = columns
    level_counts = {column: len(np.unique(samples[column])) for column in columns if column in samples}
    level_counts |= {column: 2 for column in columns if kinds[column] is ColumnKind.BOOLEAN}
    if end not in level_counts:
        return False
    class_count = level_counts.pop(end)
    has_few_values = MIN_FEATURE_LEVEL_RATIO * class_count <= np.median(list(level_counts.values()) or np.inf)
    if end not in samples:
        return bool(has_few_values)
    values = samples[end]
    if not is_integral(values) or not 1 < class_count <= len(values) / 2:
        return False
    is_series = len(columns) >= MIN_SERIES_LENGTH and inner[0] in samples
    is_flag = class_count == 2 and values.max() == 1
    if is_series and not is_flag and _compute_ks_distance(values, samples[inner[0]]) <= MIN_DISTINCT_DISTANCE:
        return False
    if not inner or end < inner[0]:  # the first column is a label less often than the last
        return bool(has_few_values) and infer_integer_task(values, table.get_column_name(end)) == "multiclass"
    is_only_integer = _is_only_integer_column(end, {column: samples[column] for column in columns if column in samples})
    return bool(has_few_values and _has_classes(values)) or (table.header is None and is_only_integer)


def _compute_ks_distance(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """The Kolmogorov-Smirnov distance of two samples, from 0 to 1."""
    points = np.concatenate([first, second])
    first_cdf = np.searchsorted(np.sort(first), points, "right") / len(first)
    second_cdf = np.searchsorted(np.sort(second), points, "right") / len(second)
    return float(np.abs(first_cdf - second_cdf).max())


def _select_edge_column(columns: list[int], samples: ColumnSamples, task: str | None) -> int | None:
    """The first column (UCR, pixel tables) or the last (UCI), if only one of them is a plausible label."""
    first = columns[0]
    last = columns[-1]
    first_has_classes = task != "regression" and _has_classes(samples[first], task)
    last_has_classes = task != "regression" and _has_classes(samples[last], task)
    if len(columns) < MIN_SERIES_LENGTH or not {columns[1], columns[-2]} <= samples.keys():
        inner = {column: samples[column] for column in columns[1:] if column in samples}
        if first_has_classes and not last_has_classes:
            is_last_target = task is None and len(samples[last]) >= 10 and _is_only_integer_column(last, inner)
            return None if is_last_target else first
        is_repeated = len(np.unique(samples[last])) < len(samples[last])
        return last if last_has_classes and is_repeated and not first_has_classes else None
    # A time step or pixel is distributed like its neighbour, and a label is not.
    first_distance = _compute_ks_distance(samples[first], samples[columns[1]])
    last_distance = _compute_ks_distance(samples[last], samples[columns[-2]])
    is_first_distinct = first_distance > max(MIN_DISTINCT_DISTANCE, 2 * last_distance)
    is_last_distinct = last_distance > max(MIN_DISTINCT_DISTANCE, 2 * first_distance)
    if first_has_classes and (not last_has_classes or is_first_distinct):
        return first
    if last_has_classes:
        is_only_label = not is_integral(samples[first]) or is_last_distinct
        return last if is_only_label else None
    is_first_target = task == "regression" or is_integral(samples[first])
    return first if is_first_target and is_first_distinct else None
