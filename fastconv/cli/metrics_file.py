"""A run's metrics.csv."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastconv.formats.atomic import DeferredWrites, is_in_use_error, translate_write_errors, write_atomically

type Row = Mapping[str, object]


class MetricsFile:
    """A row for each epoch, and a column for each key that any row has. A missing value is an empty cell."""

    def __init__(self, path: Path, deferred_writes: DeferredWrites) -> None:
        self._path = path
        self._deferred_writes = deferred_writes
        self._rows: list[Row] = []
        self._columns: list[str] = []

    def reset(self, rows: Sequence[Row]) -> None:
        self._rows = [dict(row) for row in rows]
        if rows or self._path.exists():
            self._rewrite_file()

    def append(self, rows: Sequence[Row]) -> None:
        self._rows += [dict(row) for row in rows]
        has_new_column = any(key not in self._columns for row in rows for key in row)
        if has_new_column or self._deferred_writes.is_pending(self._path) or not self._try_append(rows):
            self._rewrite_file()

    def _try_append(self, rows: Sequence[Row]) -> bool:
        """False if the file was removed or another program holds it open."""
        with translate_write_errors(self._path):
            try:
                with self._path.open("ab") as file:
                    if not file.tell():
                        return False
                    file.write(self._encode_rows(rows, with_header=False))
            except OSError as error:
                if is_in_use_error(error):
                    return False
                raise
        return True

    def _rewrite_file(self) -> None:
        self._columns = list(dict.fromkeys(key for row in self._rows for key in row))
        write_atomically(self._path, self._encode_rows(self._rows, with_header=bool(self._rows)))

    def _encode_rows(self, rows: Sequence[Row], with_header: bool) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        if with_header:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
