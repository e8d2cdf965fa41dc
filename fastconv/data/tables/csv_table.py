"""A delimited text file as records and cells. NumPy's `loadtxt` does all tokenising."""

import dataclasses
import functools
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastconv.data.limits import MAX_TABLE_COLUMNS, require_data_memory
from fastconv.data.tables.cells import is_number, is_vector
from fastconv.errors import FastconvError, LimitError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".data", ".dat", ".ts")
DELIMITERS = ("\t", ";", ",", "|")  # in order of preference
SEPARATORS = (*DELIMITERS, None)  # None stands for runs of whitespace
EMPTY_LINE = re.compile(r'(?:[\s,;|\x1a]|"")*+|```\w*\s*')  # also a Markdown code fence
QUOTED_CELL = re.compile(r'(?<![^\s,;|])"(?:[^"]|"")*+"')
MAX_QUOTED_PROBE_LINES = 500
MAX_PROBE_RECORDS = 32
MAX_PROBE_CHARACTERS = 1 << 17
MIN_PROBE_RECORDS = 4
type Cells = NDArray[np.object_]  # (rows, columns) of str


@dataclass
class CsvTable:
    """The non-empty records of a file, each with the number of its first line.

    column_count          cells in a record
    padding_column_count  trailing columns with no name and no values, which a record may omit
    header                the column names as written
    """

    path: Path
    records: list[str]
    line_numbers: list[int]
    separator: str | None
    column_count: int = 1
    padding_column_count: int = 0
    header: list[str] | None = None
    has_quotes: bool = False

    def __len__(self) -> int:
        return len(self.records)

    def get_cells(self, row: int) -> list[str]:
        return list(_split_record(self.records[row], self.separator))

    def read_cells(self, rows: Sequence[int]) -> Cells:
        """(len(rows), column_count) unstripped cells. Raises for a row with another number of cells."""
        try:
            cells = tokenise_lines([self.records[row] for row in rows], self.separator)
            if cells.shape == (len(rows), self.column_count):
                return cells
        except ValueError:
            pass
        cells = np.full((len(rows), self.column_count), "", object)
        expected = self.column_count - self.padding_column_count
        for index, row in enumerate(rows):
            row_cells = self.get_cells(row)
            if len(row_cells) < expected or any(row_cells[self.column_count :]):
                problem = f"the row has {len(row_cells)} cells, not {expected}"
                raise self.make_error(row, min(len(row_cells), expected), problem)
            cells[index, : len(row_cells)] = row_cells[: self.column_count]
        return cells

    def read_columns(self, columns: Sequence[int]) -> dict[int, list[str]]:
        """The stripped cells of `columns`. Cells beyond the last of them are not checked."""
        try:
            cells = np.loadtxt(self.records, object, None, self.separator, usecols=columns, ndmin=2, quotechar='"')
        except ValueError:
            cells = np.vstack([self.read_cells([row])[:, list(columns)] for row in range(len(self))])
        return {column: list(map(str.strip, cells[:, index])) for index, column in enumerate(columns)}

    def take_rows(self, rows: Sequence[int]) -> CsvTable:
        records = [self.records[row] for row in rows]
        return dataclasses.replace(self, records=records, line_numbers=[self.line_numbers[row] for row in rows])

    def drop_rows(self, count: int) -> None:
        del self.records[:count]
        del self.line_numbers[:count]
        if not self.records:
            raise FastconvError(f"{self.path} holds no rows of data")

    def get_column_name(self, column: int) -> str:
        return self.header[column] if self.header and column < len(self.header) else ""

    def describe_column(self, column: int) -> str:
        return self.get_column_name(column) or f"column {column + 1}"

    def format_option(self, option: str, column: int) -> str:
        """The command-line text that applies `option` to `column`."""
        name = self.get_column_name(column)
        return f"{option} {name if re.fullmatch(r'[^\W\d]\w*', name) else column + 1}"

    def make_error(self, row: int, column: int | None, problem: str) -> FastconvError:
        location = f"{self.path}, row {self.line_numbers[row]}"
        if column is not None:
            name = self.get_column_name(column)
            location += f", column {column + 1}" + (f" ({name})" if name else "")
        return FastconvError(f"{location}: {problem}")


def tokenise_lines(lines: Iterable[str], separator: str | None, max_rows: int | None = None) -> Cells:
    return np.loadtxt(lines, object, None, separator, ndmin=2, max_rows=max_rows, quotechar='"')


def split_cells(lines: Iterable[str], separator: str | None) -> list[str]:
    """The stripped cells of the first record. An iterator is advanced past that record only."""
    return list(map(str.strip, tokenise_lines(lines, separator, max_rows=1)[0]))


@functools.lru_cache(2 * MAX_PROBE_RECORDS)
def _split_record(record: str, separator: str | None) -> tuple[str, ...]:
    return tuple(split_cells([record], separator))


def read_lines(path: Path) -> tuple[list[str], list[int]]:
    """The lines that have content, and their numbers from 1."""
    from charset_normalizer import from_path

    require_data_memory(3 * path.stat().st_size, str(path))
    # With a one-byte chunk no language statistics apply, so valid UTF-8 is never taken for Windows-1252.
    match = from_path(path, 1, 1, math.inf, ["utf_8", "utf_16", "cp1252"], preemptive_behaviour=False).best()
    if match is None or "\0" in (text := str(match)):
        raise FastconvError(
            f"{path} is not UTF-8, UTF-16 or Windows-1252 text, or it holds NUL characters; "
            'in a spreadsheet, save it as "CSV UTF-8"'
        )
    del match  # it holds the bytes
    lines = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True).split("\n")
    has_content = [not match for match in map(EMPTY_LINE.fullmatch, lines)]
    if not any(has_content):
        raise FastconvError(f"{path} holds no rows of data")
    return list(itertools.compress(lines, has_content)), list(itertools.compress(itertools.count(1), has_content))


def read_records(path: Path, separators: Sequence[str | None] = SEPARATORS) -> CsvTable:
    """All records of a file, split by the one of `separators` that gives the most records of equal length."""
    lines, line_numbers = read_lines(path)
    column_count = 1 + max(line.count(mark) for line in lines[:MIN_PROBE_RECORDS] for mark in DELIMITERS)
    _require_column_limit(path, column_count)
    has_quotes = any('"' in line for line in lines)
    probe = lines
    if has_quotes and any(line.count('"') % 2 for line in lines):
        probe = QUOTED_CELL.sub('"text"', "\n".join(lines[:MAX_QUOTED_PROBE_LINES])).split("\n")
    probe = [probe[row] for row in select_probe_rows(probe)]
    separator = max(separators, key=lambda candidate: _score_separator(probe, candidate))
    if not _score_separator(probe, separator)[0]:
        separator = "\0"  # a single column
    table = CsvTable(path, lines, line_numbers, separator, has_quotes=has_quotes)
    if has_quotes:
        _join_quoted_lines(table)
    widths = Counter(len(table.get_cells(row)) for row in reversed(select_probe_rows(table.records)))
    table.column_count = widths.most_common(1)[0][0]
    _require_column_limit(path, table.column_count)
    return table


def select_probe_rows(records: list[str]) -> list[int]:
    """The indices of a few records: the first ones, and others spread to the end."""
    length = max(len(records[-1]), len(records[len(records) // 2]))
    count = max(MIN_PROBE_RECORDS, min(MAX_PROBE_RECORDS, MAX_PROBE_CHARACTERS // length))
    spaced_rows = np.linspace(0, len(records) - 1, count).astype(int).tolist()
    return sorted({*range(min(count // 2, len(records))), *spaced_rows})


def _require_column_limit(path: Path, column_count: int) -> None:
    if column_count > MAX_TABLE_COLUMNS:
        raise LimitError(
            f"{path} has {column_count:,} columns, and a table may have {MAX_TABLE_COLUMNS:,}; save it as .npy"
        )


def _score_separator(lines: list[str], separator: str | None) -> tuple[int, bool, bool, float]:
    """Lines of the usual length; whether all cells are values; whether it is a delimiter; the fraction of values."""
    lines = [line for line in lines if not line.startswith("# ")] or lines
    if separator is None and any(re.search(r"[,;|]\s", line) for line in lines[-2:]):
        return 0, False, False, 0
    rows = [_split_record(line, separator) for line in lines if separator is None or separator in line]
    widths = Counter(len(cells) for cells in reversed(rows) if len(cells) > 1)
    width, row_count = widths.most_common(1)[0] if widths else (0, 0)
    if 3 * row_count <= len(lines) or (row_count == 1 and len(lines) > 2):
        return 0, False, False, 0
    cells = [cell for cells in rows if len(cells) == width for cell in cells[:16]]
    value_count = sum(is_number(cell) or is_vector(cell) for cell in cells)
    return row_count, value_count == len(cells), separator is not None, value_count / len(cells)


def _join_quoted_lines(table: CsvTable) -> None:
    """Make one record of the lines that a quoted cell spans."""
    lines = table.records
    if (separator := table.separator) and any(f'{separator} "' in line for line in lines):
        lines = [line.replace(f'{separator} "', f'{separator}"') for line in lines]  # loadtxt needs the quote first
    remaining = zip(lines, table.line_numbers, strict=True)
    table.records = []
    table.line_numbers = []

    def extend_record() -> Iterator[str]:
        yield spanned[0] + "\n"
        for line, _ in remaining:
            spanned.append(line)
            yield line + "\n"
        raise table.make_error(-1, None, "a quotation mark is not closed")

    for line, line_number in remaining:
        table.line_numbers.append(line_number)
        spanned = [line]
        if line.count('"') % 2:
            split_cells(extend_record(), separator)
        table.records.append("\n".join(spanned))
