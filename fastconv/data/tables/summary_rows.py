"""Rows of totals or averages, which spreadsheets add to a table. They are rejected, since they are not samples."""

import itertools
import re
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from fastconv.data.context import ReadContext
from fastconv.data.tables.csv_table import CsvTable

TOTAL_PATTERN = r"(?:grand |sub-? ?)?totals?"
SUMMARY_CELL = re.compile(
    rf"(?:(?:\w+ )?{TOTAL_PATTERN}(?: \(.*\))?|sum|summe|gesamt\w*|totale|totaal|average|avg|mean|median)\s*[.:]?", re.I
)
TOTAL_LINE = re.compile(rf"^{TOTAL_PATTERN}:?$", re.I | re.M)
MIN_ROW_COUNT = 4
MAX_PROBE_COLUMNS = 32
MAX_DECIMALS = 6
FLOAT32_TOLERANCE = 2e-7
MAX_CHANCE_PROBABILITY = 1e-4  # that a sample equals the means of the others


def reject_named_summary(table: CsvTable, literal_columns: Collection[int] = ()) -> None:
    """Raise if the first row or one of the last has a word such as Total that is in no other row."""
    if len(table) < 3:
        return
    for row in len(table) - 1, len(table) - 2, 0:
        for column, cell in enumerate(table.get_cells(row)):
            is_summary = cell[:1].isalpha() and column not in literal_columns and SUMMARY_CELL.fullmatch(cell)
            if is_summary and sum(cell in record for record in table.records) == 1:
                raise table.make_error(row, column, f"{cell!r} looks like a summary, not a sample; delete the row")


def reject_subtotals(table: CsvTable, column: int, cells: list[str]) -> None:
    """Raise if a cell of an identifier column says Total or Subtotal, or if only its last cell is empty."""
    if len(cells) >= MIN_ROW_COUNT and not cells[-1] and all(cells[:-1]):
        problem = "only this row has no identifier, so it looks like a summary; delete it, or fill the cell"
        raise table.make_error(len(cells) - 1, column, problem)
    if match := TOTAL_LINE.search("\n".join(cells)):
        row = next(row for row, cell in enumerate(cells) if match[0] in cell)
        raise table.make_error(row, column, f"{match[0]!r} looks like a summary, not a sample; delete the row")


def reject_unmarked_summary(
    table: CsvTable, x: NDArray[np.generic], y: NDArray[np.generic], context: ReadContext
) -> None:
    """Raise for a first or last row of sums or means. A legacy format's rows of means remain samples."""
    if len(x) >= MIN_ROW_COUNT:
        _reject_column_sums(table, x)
        if y.dtype.kind == "f" and not (context.format and context.format.is_legacy_table):
            _reject_column_means(table, x, y)


def _probe_columns(x: NDArray[np.generic]) -> NDArray[np.float64]:
    """Some columns of (N, ...) `x`, as (columns, N)."""
    x = x.reshape(len(x), -1)
    return np.ascontiguousarray(x[:, :: 1 + x.shape[1] // MAX_PROBE_COLUMNS].T, np.float64)


def _reject_column_means(table: CsvTable, x: NDArray[np.generic], y: NDArray[np.generic]) -> None:
    """Raise if the first or last row of `x` and `y` holds the rounded means of the other rows in every column."""
    for row, others in (len(x) - 1, slice(-1)), (0, slice(1, None)):
        probability = 1.0
        for values in itertools.chain.from_iterable(map(_probe_columns, (y, x))):
            mean = values[others].mean()
            matches = [count for count in range(MAX_DECIMALS + 1) if _is_rounded(mean, count, values[row])]
            if not matches:
                break
            if (deviation := np.median(np.abs(values[others] - mean))) and mean != round(mean):
                probability *= min(1, max(10.0 ** -matches[-1], FLOAT32_TOLERANCE * abs(mean)) / deviation)
        else:
            if probability < MAX_CHANCE_PROBABILITY:
                raise table.make_error(row, None, "this row holds the means of the other rows, not a sample; delete it")


def _is_rounded(exact: float, decimal_count: int, value: float) -> bool:
    """Whether `value` is `exact` to this many decimals, with a tie rounded either way."""
    tolerance = FLOAT32_TOLERANCE * abs(value)
    has_decimal_count = decimal_count == MAX_DECIMALS or abs(round(value, decimal_count) - value) <= tolerance
    return has_decimal_count and abs(value - exact) <= 10.0**-decimal_count / 2 + tolerance


def _reject_column_sums(table: CsvTable, x: NDArray[np.generic]) -> None:
    """Raise if the first or last row of (N, ...) `x` holds the sums of the other rows in most columns."""
    values = _probe_columns(x)
    for row, others in (len(x) - 1, values[:, :-1]), (0, values[:, 1:]):
        sums = others.sum(axis=1)
        errors = np.abs(values[:, row] - sums)
        max_magnitudes = np.maximum(others.max(axis=1), -others.min(axis=1))
        is_informative = np.count_nonzero(others, axis=1) >= MIN_ROW_COUNT - 1
        is_exact = is_informative & (errors <= 1e-6 * max_magnitudes)
        # A sum of rounded values is inexact, so it must also stand out from its terms.
        is_outlier = is_informative & (np.abs(sums) > 2 * max_magnitudes) & (errors <= 2e-3 * np.abs(sums))
        has_evidence = is_outlier.any() or (is_exact & (sums != sums.round())).sum() > 1
        if has_evidence and 2 * (is_exact | is_outlier).sum() >= is_informative.sum():
            raise table.make_error(row, None, "this row holds the totals of the other rows, not a sample; delete it")
