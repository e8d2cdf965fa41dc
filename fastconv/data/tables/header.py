"""Finding a table's titles, comments and header, and its first data row."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastconv.data.context import ReadContext
from fastconv.data.missing_values import is_missing
from fastconv.data.naming.columns import HEADER_NAMES, normalise_name
from fastconv.data.tables.cells import ColumnKind, classify_column, estimate_number, is_boolean, is_number, is_vector
from fastconv.data.tables.csv_table import SEPARATORS, CsvTable, read_records, select_probe_rows, split_cells
from fastconv.errors import FastconvError

MAX_PREAMBLE_ROWS = 200
MIN_EVIDENCE_ROWS = 8
MIN_NUMBERED_COLUMNS = 16  # a sample this long does not count upwards by chance
COMMENT_PREFIX = re.compile(r"#+\s*")


def open_table(
    path: Path, context: ReadContext, header: bool | None, separators: Sequence[str | None] = SEPARATORS
) -> CsvTable:
    """The data records of a file. `header` None means that the presence of a header is inferred."""
    if context.table_options.decimal == "," and "," in separators:
        separators = [*(separator for separator in separators if separator != ","), ","]
    table = read_records(path, separators)
    kinds = classify_columns(table, skip_count=1)
    filled_columns = [column for column, kind in enumerate(kinds) if kind is not ColumnKind.EMPTY] or [0]
    width = filled_columns[-1] + 1
    stored = context.format
    given = (*context.table_options.label_columns, *(stored.get_label_columns() if stored else ()))
    given_names = {normalise_name(name) for name in given if isinstance(name, str) and not is_number(name)}
    known_names = (HEADER_NAMES | given_names) - {"y", "first", "last"}

    preamble = _read_preamble(table, kinds, width)
    candidates = {row: names for row in range(len(preamble)) if (names := _parse_header(table, row, width))}
    if header is False:
        candidates = {}
    if candidates:
        # A row below the header stays in the data: it may be a sample with missing values.
        row = max(candidates, key=lambda row: _score_header(table.records[row], candidates[row], known_names))
        _drop_preamble(table, preamble[:row], width)
        _set_header(table, candidates[row])
    else:
        _drop_preamble(table, list(itertools.takewhile(lambda cells: _is_title(table, cells, width), preamble)), width)
        if header or (header is None and _is_numeric_header(table, kinds, known_names, context)):
            _set_header(table, _parse_header(table, 0, width) or table.get_cells(0))
    named_columns = [column for column, name in enumerate(table.header or ()) if name]
    table.padding_column_count = table.column_count - max(width, 1 + max(named_columns, default=0))
    return table


def classify_columns(table: CsvTable, skip_count: int = 0) -> list[ColumnKind]:
    """The kind of each column, from a few rows after the first `skip_count`."""
    rows = [
        cells for cells in map(table.get_cells, select_probe_rows(table.records)) if len(cells) == table.column_count
    ]
    rows = rows[skip_count:] or rows or [[""] * table.column_count]
    return [classify_column(cells) for cells in zip(*rows, strict=True)]


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_boolean(cell) or is_vector(cell)


def _read_preamble(table: CsvTable, kinds: list[ColumnKind], width: int) -> list[list[str]]:
    """The cells of the records above the first one that has values in most of the value columns."""
    columns = [column for column, kind in enumerate(kinds) if kind not in (ColumnKind.TEXT, ColumnKind.EMPTY)][:64]
    preamble: list[list[str]] = []
    for row in range(min(len(table), MAX_PREAMBLE_ROWS)):
        cells = table.get_cells(row)
        if len(cells) >= width and not table.records[row].startswith("# "):
            if columns and 2 * sum(_is_value(cells[column]) for column in columns) >= len(columns):
                break
            if not columns and all(cells[:width]):
                return [*preamble, cells]  # in a table of text, the first full row may be the header
        preamble.append(cells)
    return preamble


def _parse_header(table: CsvTable, row: int, width: int) -> list[str] | None:
    """The names of the first `width` or more columns, if this record can be a header."""
    record = table.records[row]
    names = table.get_cells(row)
    prefix = COMMENT_PREFIX.match(record)
    if prefix and (uncommented := record[prefix.end() :].strip()):
        # np.savetxt's header follows "# ", and may have another separator than the data.
        for separator in table.separator, ",", None:
            if len(cells := split_cells([uncommented], separator)) == width and all(cells):
                return cells
        if table.separator is None and len(names) == width + 1:
            return None
    if len(names) == width - 1 and all(names) and not prefix and not any(map(is_number, names)):
        is_quoted = record.startswith('"')
        if is_quoted or _has_row_names(table, row + 1):
            return ["", *names]  # R's write.table does not name the column of row names
    if 2 * sum(bool(name) and is_missing(name) for name in names) >= width:
        return None
    filled_count = sum(map(bool, names))
    is_complete = 2 * filled_count > width or (not names[0] and filled_count == width - 1)
    is_wide_enough = len(names) >= width and (table.separator is not None or len(names) == width)
    return names if is_wide_enough and is_complete and not any(names[table.column_count :]) else None


def _has_row_names(table: CsvTable, start: int) -> bool:
    cells = [table.get_cells(row)[0] for row in range(start, min(len(table), start + 16))]
    return len(set(cells)) == len(cells) and all(cell.isdecimal() or not is_number(cell) for cell in cells)


def _score_header(record: str, names: list[str], known_names: Collection[str]) -> tuple[bool, bool, int]:
    has_known_name = any(normalise_name(name) in known_names for name in names)
    return has_known_name, not record.startswith("# "), sum(map(bool, names))


def _is_title(table: CsvTable, cells: list[str], width: int) -> bool:
    """Whether a record above the data of a headerless table is a title, and not a sample with invalid cells."""
    if cells[0].startswith("#") or len(cells) < width or (table.separator is None and len(cells) > width):
        return True
    first_cells = Counter(table.get_cells(row)[0] for row in select_probe_rows(table.records))
    return width > 1 and not any(cells[1:]) and not is_number(cells[0]) and first_cells[cells[0]] < 2


def _drop_preamble(table: CsvTable, preamble: list[list[str]], width: int) -> None:
    for row, cells in enumerate(preamble):
        filled = list(filter(None, cells))
        if len(filled) > 1 and 2 * sum(map(is_number, filled)) > len(filled) and not cells[0].startswith("#"):
            raise table.make_error(row, min(len(cells), width), f"the row has {len(cells)} cells, not {width}")
    table.drop_rows(len(preamble))


def _set_header(table: CsvTable, names: list[str]) -> None:
    table.header = (names + [""] * table.column_count)[: table.column_count]
    table.drop_rows(1)


def _get_steps(cells: list[str]) -> NDArray[np.float64]:
    """The differences of the first of these numbers."""
    values = [estimate_number(cell) for cell in cells[: 4 * MIN_NUMBERED_COLUMNS]]
    return np.array([second - first for first, second in itertools.pairwise(values)])


def _get_constant_step(cells: list[str]) -> float | None:
    """The constant positive difference of these numbers, if they have one."""
    steps = _get_steps(cells)
    return float(steps[0]) if len(steps) and steps[0] > 0 and np.allclose(steps, steps[0]) else None


def _is_numeric_header(
    table: CsvTable, kinds: list[ColumnKind], known_names: Collection[str], context: ReadContext
) -> bool:
    """Whether a first row of mostly numbers is a header, such as pandas' 0,1,2. Raises if it may be either."""
    first = table.get_cells(0)
    numbers = list(filter(is_number, first))
    words = [normalise_name(cell) for cell in set(first).difference(numbers, [""])]
    stored = context.format
    if stored and stored.columns and set(stored.columns) <= set(map(normalise_name, first)):
        return True
    body = [table.get_cells(row) for row in select_probe_rows(table.records)[1:]]
    body_words = Counter(normalise_name(cell) for cells in body for cell in (*cells[:2], *cells[-2:]))
    if any(word in known_names and word not in body_words for word in words):
        return True
    if not first[0] and numbers == [str(number) for number in range(len(first) - 1)]:
        return True  # pandas' default names after its index column
    if len(words) > 1 or any(map(is_missing, words)) or (stored and stored.is_legacy_table):
        return False
    has_no_record = not stored or stored.header is None
    if words and has_no_record and _is_word_above_classes(table, first, numbers):
        raise _make_header_error(table)
    numbered = numbers if _get_constant_step(numbers) or len(numbers) < 4 else numbers[1:]
    if (
        not body
        or not _get_constant_step(numbered)
        or _get_constant_step([cell for cell in body[0] if is_number(cell)][-len(numbered) :])
    ):
        return False
    if words and (words[0] in body_words or (max(body_words.values()) == 1 and kinds[0] is ColumnKind.TEXT)):
        return False  # the word is a label or an identifier
    body_columns = zip(*body, strict=False)
    integer_column_count = sum(any(cell.lstrip("-").isdecimal() for cell in cells) for cells in body_columns)
    is_fractional = len(body) >= MIN_EVIDENCE_ROWS and 2 * integer_column_count < len(first)
    is_default = numbers == [str(number) for number in range(len(numbers))]
    if is_default and (is_fractional or len(numbers) >= MIN_NUMBERED_COLUMNS):
        return True
    if len(numbered) < 3 or (len(numbers) < 4 and not words) or not has_no_record:
        return False
    raise _make_header_error(table)


def _is_word_above_classes(table: CsvTable, first: list[str], numbers: list[str]) -> bool:
    """Whether the first row is sorted numbers, such as wavelengths, and a word that no other row has as its class."""
    column = next(column for column, cell in enumerate(first) if cell and not is_number(cell))
    if len(numbers) < 2 or len(table) <= MIN_EVIDENCE_ROWS:
        return False
    steps = _get_steps(numbers)
    if not ((steps > 0).all() or (steps < 0).all()):
        return False
    cells = table.read_columns([column])[column]
    counts = Counter(cells[1:])
    return cells[0] not in counts and min(counts.values()) > 2 and not all(map(is_number, counts))


def _make_header_error(table: CsvTable) -> FastconvError:
    return table.make_error(0, None, "these may be column numbers or a sample; give --header or --no-header")
