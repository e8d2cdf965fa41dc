"""The numbers of a table: its decimal mark, and its columns as arrays."""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fastconv.data.context import ReadContext
from fastconv.data.limits import require_data_memory
from fastconv.data.tables.cells import NUMBER_PATTERNS, VECTOR_PUNCTUATION, is_number, parse_number
from fastconv.data.tables.csv_table import CsvTable
from fastconv.errors import FastconvError
from fastconv.graph.parameter import FLOAT32_MAX

CHUNK_CELL_COUNT = 1 << 19
SWAP_MARKS = str.maketrans(",.", ".,")
MARK_BEFORE_DIGIT = re.compile(r"[.,][0-9]")
type NumberMatrix = NDArray[np.uint8] | NDArray[np.float64]  # (rows, columns)
type TextColumns = dict[int, list[str]]  # the stripped cells of each column


def find_decimal_mark(table: CsvTable, columns: Sequence[int], context: ReadContext) -> str | None:
    """The decimal mark of these columns, or None if no number has one. Raises if 1.250 may be 1250."""
    if context.table_options.decimal or not columns:
        return context.table_options.decimal
    if table.separator == "," and not table.has_quotes:
        return "."
    ambiguous: dict[str, tuple[int, int]] = {}  # the first such cell for each mark
    for row, record in enumerate(table.records):
        if ("." in record or "," in record) and (table.separator == "," or MARK_BEFORE_DIGIT.search(record)):
            if table.separator == "," and "." not in record and '"' not in record:
                continue
            cells = table.get_cells(row)
            for column in columns:
                cell = cells[column] if column < len(cells) else ""
                if "." in cell or "," in cell:
                    marks = [mark for mark, pattern in NUMBER_PATTERNS.items() if pattern.fullmatch(cell)]
                    if len(marks) == 1:
                        return marks[0]
                    if marks:
                        ambiguous.setdefault("." if "." in cell else ",", (row, column))
    if not ambiguous:
        return None
    mark, (row, column) = next(iter(ambiguous.items()))
    stored = context.format
    if table.separator == "," and "." in ambiguous:
        return "."
    if stored and stored.decimal:
        return stored.decimal
    if len(ambiguous) == 1 and (mark == ",") == (table.separator == ";"):
        # The mark that is usual with this separator, unless 950 beside 1.250 suggests digit grouping.
        cells = table.read_columns([column])[column]
        if not any(cell.lstrip("-+").isdecimal() for cell in cells):
            return mark
    if stored and stored.is_legacy_table and (mark == "." or table.separator == ";"):
        return mark
    raise _make_ambiguity_error(table, row, column)


def reject_mixed_marks(table: CsvTable, columns: Sequence[int], decimal: str | None, context: ReadContext) -> None:
    """Raise if a column has 2,5 and 1.234 but nothing like 1.234,5: two conventions may have been mixed."""
    group = "." if decimal == "," else ","
    is_given = context.table_options.decimal or (context.format and context.format.decimal == decimal)
    if (
        not columns
        or not decimal
        or is_given
        or table.separator == ","
        or not any(group in record for record in table.records)
    ):
        return
    for column, cells in table.read_columns(columns).items():
        grouped = [row for row, cell in enumerate(cells) if group in cell and NUMBER_PATTERNS[decimal].fullmatch(cell)]
        is_ambiguous = bool(grouped) and all(NUMBER_PATTERNS[group].fullmatch(cells[row]) for row in grouped)
        if is_ambiguous and any(decimal in cell for cell in cells):
            raise _make_ambiguity_error(table, grouped[0], column)


def _make_ambiguity_error(table: CsvTable, row: int, column: int) -> FastconvError:
    problem = "may be a fraction or have a thousands separator; give --decimal . or --decimal ,"
    return table.make_error(row, column, f"{table.get_cells(row)[column]!r} {problem}")


def parse_columns(
    table: CsvTable, number_columns: Sequence[int], text_columns: Sequence[int], decimal: str | None
) -> tuple[NumberMatrix, TextColumns]:
    """The ascending `number_columns`, as uint8 if they are written so and else as float64, and the `text_columns`."""
    require_data_memory(len(table) * len(number_columns), str(table.path))
    numbers: NumberMatrix = np.empty((len(table), len(number_columns)), np.uint8)
    texts: TextColumns = {column: [] for column in text_columns}
    parser = ChunkParser(table, number_columns, decimal or ".")
    step = max(1, CHUNK_CELL_COUNT // table.column_count)
    for start in range(0, len(table), step):
        rows = range(start, min(start + step, len(table)))
        values, cells = parser.parse_rows(rows)
        if values.dtype.itemsize > numbers.dtype.itemsize:
            require_data_memory(12 * numbers.size, str(table.path))  # the float64 values and their float32 copy
            widened = np.empty(numbers.shape, np.float64)
            widened[:start] = numbers[:start]
            numbers = widened
        numbers[start : rows.stop] = values
        for column in texts:
            texts[column] += map(str.strip, cells[column])
    return numbers, texts


def parse_vectors(table: CsvTable, column: int, cells: list[str]) -> NumberMatrix:
    """(N, values) from cells that each list a sample's values."""
    records = [cell.translate(VECTOR_PUNCTUATION).strip() for cell in cells]
    if "" in records:
        raise table.make_error(records.index(""), column, "the cell is empty; fill it or delete the row")
    vectors = CsvTable(table.path, records, table.line_numbers, None, len(records[0].split()))
    try:
        return parse_columns(vectors, range(vectors.column_count), [], ".")[0]
    except FastconvError as error:
        raise type(error)(f"among the values in the cells of {table.describe_column(column)}: {error}") from None


def parse_cells(table: CsvTable, column: int, cells: Sequence[str], decimal: str | None) -> NDArray[np.float64]:
    """The values of all `cells` of a column."""
    values = {}
    for cell in dict.fromkeys(cells):
        try:
            values[cell] = _parse_finite_number(cell, decimal or ".")
        except ValueError:
            raise _make_number_error(table, cells.index(cell), column, decimal or ".") from None
    return np.fromiter(map(values.__getitem__, cells), np.float64, len(cells))


class ChunkParser:
    """Parses consecutive rows with one `loadtxt` call, into records with a field for each run of number columns."""

    def __init__(self, table: CsvTable, number_columns: Sequence[int], decimal: str) -> None:
        self.table = table
        self.number_columns = number_columns
        self.decimal = decimal
        self.dtypes: list[type[np.generic]] = [np.uint8, np.float64]
        self.has_swapped_marks = decimal == "," and table.separator != ","  # loadtxt reads only decimal points
        self.runs: list[tuple[int, int]] = []  # (first column, number count); a count of 0 is one text column
        selected = set(number_columns)
        for is_selected, group in itertools.groupby(range(table.column_count), selected.__contains__):
            columns = list(group)
            self.runs += [(columns[0], len(columns))] if is_selected else [(column, 0) for column in columns]
        self.converters: dict[int | str, Callable[[str], float]] = {}
        if decimal == "," and not self.has_swapped_marks:
            self._add_converters(number_columns)

    def parse_rows(self, rows: range) -> tuple[NumberMatrix, dict[int, Sequence[str]]]:
        records = self.table.records[rows.start : rows.stop]
        if self.has_swapped_marks:
            records = [record.translate(SWAP_MARKS) for record in records]
        for dtype in list(self.dtypes):
            try:
                return self._load_records(records, dtype)
            except ValueError:
                self.dtypes = [np.float64]
        return self._parse_each_cell(rows)

    def _add_converters(self, columns: Sequence[int]) -> None:
        converter = partial(parse_number, decimal="." if self.has_swapped_marks else self.decimal)
        self.converters |= dict.fromkeys(columns, converter)
        self.dtypes = [np.float64]

    def _load_records(
        self, records: list[str], dtype: type[np.generic]
    ) -> tuple[NumberMatrix, dict[int, Sequence[str]]]:
        fields = np.dtype(
            [(str(start), dtype, (count,)) if count else (str(start), object) for start, count in self.runs]
        )
        parsed = np.loadtxt(records, fields, None, self.table.separator, self.converters, ndmin=1, quotechar='"')
        blocks = [parsed[str(start)] for start, count in self.runs if count]
        values = np.concatenate(blocks, axis=1) if blocks else np.empty((len(parsed), 0), np.uint8)
        if len(parsed) != len(records) or (values.dtype != np.uint8 and not np.abs(values).max() <= FLOAT32_MAX):
            raise ValueError(f"expected {len(records)} rows of finite values")
        cells = {start: parsed[str(start)].tolist() for start, count in self.runs if not count}
        if self.has_swapped_marks:
            cells = {column: [cell.translate(SWAP_MARKS) for cell in texts] for column, texts in cells.items()}
        return values, dict(cells)

    def _parse_each_cell(self, rows: range) -> tuple[NumberMatrix, dict[int, Sequence[str]]]:
        """Reads booleans, digit grouping and uneven trailing separators, and locates any invalid cell."""
        cells = self.table.read_cells(rows)
        values = np.empty((len(rows), len(self.number_columns)), np.float64)
        for index, row in enumerate(rows):
            for output_column, column in enumerate(self.number_columns):
                try:
                    values[index, output_column] = _parse_finite_number(cells[index, column], self.decimal)
                except ValueError:
                    raise _make_number_error(self.table, row, column, self.decimal) from None
        plain = re.compile(rf"[-+0-9eE\s{self.decimal}]*")
        self._add_converters(
            [column for column in self.number_columns if not plain.fullmatch("".join(cells[:, column]))]
        )
        return values, {start: cells[:, start].tolist() for start, count in self.runs if not count}


def _parse_finite_number(cell: str, decimal: str) -> float:
    value = parse_number(cell, decimal)
    if abs(value) > FLOAT32_MAX:
        raise ValueError(cell)
    return value


def _make_number_error(table: CsvTable, row: int, column: int, decimal: str) -> FastconvError:
    cells = table.get_cells(row)
    cell = cells[column] if column < len(cells) else ""
    ignore_hint = f"or give {table.format_option('--ignore-column', column)}"
    if not cell:
        return table.make_error(row, column, f"the cell is empty; fill it, delete the row, {ignore_hint}")
    if is_number(cell) and not NUMBER_PATTERNS[decimal].fullmatch(cell):
        hint = f"the decimal mark is {decimal!r} here; write all numbers alike, or give --decimal"
    elif row == 0 and table.header is None:
        hint = f"if this row names the columns, give --header; otherwise correct the cell, {ignore_hint}"
    elif row == 0 and not any(map(is_number, cells)):
        hint = "if this row holds units or is a second header, delete it"
    else:
        hint = f"correct the cell, {ignore_hint}"
    return table.make_error(row, column, f"{cell[:40]!r} is not a finite number; {hint}")
