"""Columns that identify a row. As features they would leak the row order, and with it sorted labels."""

import enum
import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastconv.data.naming.columns import ROW_NUMBER_NAMES, is_label_name, is_quantity_name, normalise_name
from fastconv.data.naming.words import split_words
from fastconv.data.shapes import MIN_SERIES_LENGTH

MIN_ROW_COUNT = 10  # in fewer rows, values are no evidence
MAX_CHANCE_PROBABILITY = 1e-3  # that any feature of a table looks like an identifier
PROBE_ROW_COUNT = 1024
MAX_SERIES_IDENTIFIERS = 2
MIN_REGULAR_FRACTION = 0.8  # of a counter's steps; the others are gaps, repeated rows or restarts
MAX_COUNTER_GAP = 4  # the mean step of row numbers after some rows were deleted
MAX_LEVEL_COUNT = 20  # a sorted column with no more distinct values is a feature
MIN_SPARSE_IDENTIFIER = 10_000
IDENTIFIER_WORDS = {"id", "uid", "uuid", "guid", "rowid", "rownames"}
COUNTER_NAME = re.compile(
    r"#|key|serial|level_0|((row|sample|record|case|serial|line|obs|s|sr|sl)[ _.]*)?(no|nr|num|number|idx|index)\.?"
    r"|row|(?!.*(acid|lipid|valid|paid|grid|fluid|solid|liquid|humid|oid|bid|mid)$).*id"
)
# $12, EUR 12, 40%, 3.5 m/s2
QUANTITY = re.compile(r"(?:[^\w\s#]{1,2}\s*|[A-Z]{3} )?[0-9][0-9.,]*(?:\s*[^\d\s]{0,6}|\s[^\d\s]\S{0,11})")


class IdentifierStatus(enum.Enum):
    FEATURE = enum.auto()
    IDENTIFIER = enum.auto()
    AMBIGUOUS = enum.auto()


def is_identifier_name(name: str, is_fractional: bool, is_unique: bool) -> bool:
    """Whether a column with this name and such values is an identifier. Generic names need unique values."""
    normalised = normalise_name(name)
    if normalised in ROW_NUMBER_NAMES:
        return True
    if is_fractional or is_label_name(name):
        return False
    words = split_words(name)
    if words and (words[0] in IDENTIFIER_WORDS or words[-1] in IDENTIFIER_WORDS):
        return True
    return is_unique and bool(COUNTER_NAME.fullmatch(normalised) or normalised.startswith("unnamed: "))


def is_identifier_text(cells: Sequence[str]) -> bool:
    """Whether text cells are (nearly) all different, and not numbers with a unit."""
    if 10 * len(set(cells)) <= 9 * len(cells):
        return False
    probe = cells[:100]
    if 2 * sum(bool(QUANTITY.fullmatch(cell)) for cell in probe) > len(probe):
        return False
    return len(cells) >= MIN_ROW_COUNT or (len(cells) > 1 and all(re.search("[0-9]", cell) for cell in probe))


def find_identifier_columns(
    x: NDArray[np.generic], names: Sequence[str] = (), may_start_with_key: bool = False
) -> dict[int, IdentifierStatus]:
    """The columns of (N, F) `x` that are identifiers or ambiguous, by index.

    `names` are the columns' names, if any. `may_start_with_key` is for the first column of a table without names.
    """
    if len(x) < MIN_ROW_COUNT:
        return {}
    column_count = x.shape[1]
    statuses = {
        column: _classify_values(np.asarray(x[:, column], np.float64), column_count, names[column] if names else "")
        for column in _select_candidates(x)
    }
    if may_start_with_key and statuses.get(0) is not IdentifierStatus.IDENTIFIER and _has_leading_sparse_keys(x):
        statuses[0] = IdentifierStatus.AMBIGUOUS
    identifiers = [column for column, status in statuses.items() if status is IdentifierStatus.IDENTIFIER]
    ambiguous = [column for column, status in statuses.items() if status is IdentifierStatus.AMBIGUOUS]
    others = (x[:, column] for column in range(column_count) if column not in (*identifiers, *ambiguous))
    if ambiguous and not any(values.min() != values.max() for values in others):
        ambiguous = []  # a table needs a feature
    if column_count >= MIN_SERIES_LENGTH:  # a trend that the steps of a series share
        if len(identifiers) > MAX_SERIES_IDENTIFIERS:
            return {}
        ambiguous = ambiguous if len(ambiguous) <= MAX_SERIES_IDENTIFIERS else []
    return {column: statuses[column] for column in sorted(identifiers + ambiguous)}


def describe_ambiguity(column: str, keep_option: str, ignore_option: str) -> str:
    return (
        f"{column} may be a feature, or an identifier that would leak the row order; "
        f"give {keep_option} or {ignore_option}"
    )


def is_row_number_column(values: NDArray[np.float64], column_count: int, name: str = "") -> bool:
    """Whether (N,) `values` are integers that count upwards, or that are too distinct or ordered to be random.

    They may be a sample of the rows, so their steps do not show whether a column with a quantity's `name` is one.
    """
    count = len(values)
    if count < MIN_ROW_COUNT or is_quantity_name(name) or not _is_integer_column(values):
        return False
    distinct = np.unique(values)
    steps = np.diff(values)
    if 2 * len(distinct) > count and _find_dominant_step(values):
        return True
    if len(distinct) < count:
        return False
    if (steps > 0).all() or (steps < 0).all():
        return True
    # The probability that `count` uniform draws from the same grid of integers all differ.
    grid_size = np.ptp(distinct) / np.gcd.reduce(np.diff(distinct).astype(np.int64)) + 1
    log_probability = np.log1p(-np.arange(count) / grid_size).sum()
    return bool(log_probability < math.log(MAX_CHANCE_PROBABILITY / column_count))


def is_sparse_key_column(values: NDArray[np.float64]) -> bool:
    """Whether (N,) `values` are nearly all different integers, mostly of five or more digits."""
    if len(values) < MIN_ROW_COUNT or not _is_integer_column(values) or values.min() < 0:
        return False
    return bool(np.median(values) >= MIN_SPARSE_IDENTIFIER and 10 * len(np.unique(values)) >= 9 * len(values))


def _has_leading_sparse_keys(x: NDArray[np.generic]) -> bool:
    """Whether the first column holds sparse keys, unlike most of the next ones."""
    probe = np.asarray(x[:PROBE_ROW_COUNT, :MIN_SERIES_LENGTH], np.float64).T
    return is_sparse_key_column(probe[0]) and 2 * sum(map(is_sparse_key_column, probe[1:])) <= len(probe) - 1


def _select_candidates(x: NDArray[np.generic]) -> list[int]:
    """The columns that a few rows show to be sorted, or to hold mostly distinct integers."""
    first_rows = np.asarray(x[:MIN_ROW_COUNT], np.float64)
    spread_rows = np.asarray(x[np.linspace(0, len(x) - 1, MAX_LEVEL_COUNT).astype(int)], np.float64)
    is_candidate = _is_sorted(spread_rows)
    if x.dtype.itemsize > 1 or len(x) <= 2 * 256:
        is_integer = (first_rows == first_rows.round()).all(axis=0)
        is_candidate |= ~is_integer & _is_sorted(first_rows)
        columns = np.flatnonzero(is_integer & (first_rows != first_rows[0]).any(axis=0))
        probe = np.sort(x[:PROBE_ROW_COUNT, columns], axis=0)
        distinct_counts = 1 + (probe[1:] != probe[:-1]).sum(axis=0)
        is_candidate[columns[2 * distinct_counts > len(probe)]] = True
    return np.flatnonzero(is_candidate).tolist()


def _classify_values(values: NDArray[np.float64], column_count: int, name: str) -> IdentifierStatus:
    if not np.isfinite(values).all():
        return IdentifierStatus.FEATURE
    is_quantity = is_quantity_name(name)
    if not is_row_number_column(values, column_count):
        is_counter = _is_evenly_spaced(values) or _is_repeating_counter(values, is_quantity)
        return IdentifierStatus.AMBIGUOUS if is_counter else IdentifierStatus.FEATURE
    step = abs(_find_dominant_step(values) or _find_dominant_step(np.unique(values)))
    if step:
        return IdentifierStatus.AMBIGUOUS if is_quantity and step != 1 else IdentifierStatus.IDENTIFIER
    if is_quantity:
        return IdentifierStatus.FEATURE
    has_wide_gaps = _is_sorted(values) and np.ptp(values) > MAX_COUNTER_GAP * len(values)
    return IdentifierStatus.AMBIGUOUS if has_wide_gaps else IdentifierStatus.IDENTIFIER


def _is_integer_column(values: NDArray[np.float64]) -> bool:
    return bool((values == values.round()).all() and np.abs(values).max() < 2**62)


def _is_sorted(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Whether each column ascends or descends, with or without repeats."""
    return np.asarray((values[1:] >= values[:-1]).all(axis=0) != (values[1:] <= values[:-1]).all(axis=0))


def _find_dominant_step(values: NDArray[np.float64]) -> float:
    """The difference that most consecutive values have, or 0."""
    steps = np.diff(values)
    step = float(np.median(steps))
    return step if np.isclose(steps, step, 1e-4, 0).mean() >= MIN_REGULAR_FRACTION else 0


def _is_evenly_spaced(values: NDArray[np.float64]) -> bool:
    """Whether `values` have a constant step, as row / N does, apart from rounding. A short cycle does not count."""
    line, step = np.linspace(values[0], values[-1], len(values), retstep=True)
    if np.abs(values - line).max() < abs(step) / 4:
        return True
    return bool(_find_dominant_step(values)) and 2 * len(np.unique(values)) > len(values)


def _is_repeating_counter(values: NDArray[np.float64], is_quantity: bool) -> bool:
    """Whether `values` are sorted runs of equal length, as row // 3 is, or number groups of rows from 0 or 1."""
    if not _is_sorted(values):
        return False
    levels, run_lengths = np.unique(values, return_counts=True)
    if len(levels) <= MAX_LEVEL_COUNT or not _is_evenly_spaced(levels):
        return False
    is_regular = np.ptp(run_lengths[1:-1]) <= 1
    return bool(is_regular or (not is_quantity and levels[0] in (0, 1) and levels[1] - levels[0] == 1))
