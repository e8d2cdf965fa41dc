"""Parsing and classifying the text of a table's cells."""

import enum
import re
from collections.abc import Iterable

from fastconv.data.missing_values import is_missing

BOOLEANS = {"true": 1.0, "false": 0.0}
MIN_VECTOR_LENGTH = 9
GROUP_SPACES = "\xa0\u202f\u2009 '’"
PLAIN_NUMBERS = re.compile(r"(?:-?[0-9]++(?:\.[0-9]++)?+(?: |$))++")  # the usual case, in one match
VECTOR_PUNCTUATION = str.maketrans("[],\n", "    ")


def _compile_number_pattern(decimal: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{group}{GROUP_SPACES}][0-9]{{3}})+(?:[{decimal}][0-9]*)?"
    plain = rf"(?:[0-9]+(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    unsigned = f"(?:{plain}|{grouped})"
    # Ledgers write -1.5 as (1.5) or 1.5-. Without a mark or three digits, that may be a footnote or a grade.
    is_amount = r"(?=[0-9]*[.,]|[0-9]{3})"
    return re.compile(rf"[-+−]?{unsigned}|\({is_amount}{unsigned}\)|{is_amount}{unsigned}-")


NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
TO_PYTHON_NUMBER = {
    ".": str.maketrans("−", "-", "," + GROUP_SPACES),
    ",": str.maketrans("−,", "-.", "." + GROUP_SPACES),
}


class ColumnKind(enum.Enum):
    EMPTY = enum.auto()
    NUMBER = enum.auto()
    BOOLEAN = enum.auto()
    VECTOR = enum.auto()  # each cell lists the values of a whole sample
    TEXT = enum.auto()


def is_number(cell: str) -> bool:
    """Whether `cell` is a number with either decimal mark."""
    return bool(NUMBER_PATTERNS["."].fullmatch(cell) or NUMBER_PATTERNS[","].fullmatch(cell))


def is_boolean(cell: str) -> bool:
    return cell.lower() in BOOLEANS


def is_vector(cell: str) -> bool:
    values = cell.translate(VECTOR_PUNCTUATION).split(maxsplit=MIN_VECTOR_LENGTH)[:MIN_VECTOR_LENGTH]
    return len(values) == MIN_VECTOR_LENGTH and all(map(is_number, values))


def parse_number(cell: str, decimal: str) -> float:
    """The value of a number, which may have digit grouping, or of True or False. Raises ValueError."""
    cell = cell.strip()
    if NUMBER_PATTERNS[decimal].fullmatch(cell):
        if cell[-1] in ")-":
            cell = "-" + cell.strip("()-")
        return float(cell.translate(TO_PYTHON_NUMBER[decimal]))
    if is_boolean(cell):
        return BOOLEANS[cell.lower()]
    raise ValueError(cell)


def estimate_number(cell: str) -> float:
    """The value of a number whose decimal mark is not yet known."""
    try:
        return parse_number(cell, "," if "," in cell else ".")
    except ValueError:
        return parse_number(cell, "." if "," in cell else ",")


def classify_column(cells: Iterable[str]) -> ColumnKind:
    """The kind of at least half of these stripped cells. Missing values do not count."""
    filled = list(filter(None, cells))
    if not filled:
        return ColumnKind.EMPTY
    if PLAIN_NUMBERS.fullmatch(" ".join(filled)) and " " not in filled[0]:
        return ColumnKind.NUMBER
    others = [cell for cell in filled if not is_number(cell.strip("()-"))]  # (1) is a number, though not read
    number_count = len(filled) - len(others)
    others = [cell for cell in others if not is_missing(cell)]
    if number_count >= len(others):
        return ColumnKind.NUMBER
    for kind, matches in (ColumnKind.BOOLEAN, is_boolean), (ColumnKind.VECTOR, is_vector):
        if 2 * sum(map(matches, others)) > len(others):
            return kind
    return ColumnKind.TEXT
