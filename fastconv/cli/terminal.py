"""Terminal output. Names from the user's files are escaped, so that no terminal or spreadsheet interprets them."""

import re
import sys
import time
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.progress import Progress

# Control codes, line separators, bidirectional marks, and the surrogates for a file name's undecodable bytes.
UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
FORMULA_PATTERN = re.compile(r"\s*[=+\-@](?<![+-])|\s*[+-](?![0-9.]+([eE][-+]?[0-9]+)?$)")
REDRAW_INTERVAL = 0.2  # seconds


def escape_unprintable(value: object) -> str:
    return UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], str(value))


def escape_csv_cell(value: object) -> str:
    """Text that a spreadsheet would evaluate as a formula gets a leading apostrophe. Signed numbers are unchanged."""
    text = escape_unprintable(value)
    return "'" + text if FORMULA_PATTERN.match(text) else text


def print_message(message: str) -> None:
    print(escape_unprintable(message), file=sys.stderr, flush=True)


def format_table(rows: Iterable[Sequence[object]], left_aligned_count: int = 1) -> str:
    """The first `left_aligned_count` columns are left-aligned, and the others right-aligned."""
    text_rows = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(_get_display_width, column)) for column in zip(*text_rows, strict=True)]

    def pad_cell(column: int, cell: str) -> str:
        padding = " " * (widths[column] - _get_display_width(cell))
        return cell + padding if column < left_aligned_count else padding + cell

    lines = ("  ".join(pad_cell(column, cell) for column, cell in enumerate(row)) for row in text_rows)
    return "\n".join(line.rstrip() for line in lines)


def _get_display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


class Console:
    """Messages on stderr, and a progress bar if that is a terminal. Leaving its context clears the bar."""

    def __init__(self, is_enabled: bool = True) -> None:
        self._is_enabled = is_enabled
        self._shows_progress = is_enabled and sys.stderr.isatty()
        self._last_draw_time = time.monotonic()
        self._bar: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.clear_progress()

    def print_message(self, message: str) -> None:
        if self._is_enabled:
            self.clear_progress()
            print_message(message)

    def update_progress(self, description: str, completed: int, total: int) -> None:
        """`total` is 0 if it is unknown."""
        if not self._shows_progress or time.monotonic() < self._last_draw_time + REDRAW_INTERVAL:
            return
        if self._bar is None:
            self._bar = _create_progress_bar()
            self._bar.start()
        task_id = self._bar.task_ids[0]
        self._bar.update(task_id, description=escape_unprintable(description), completed=completed, total=total or None)
        self._bar.refresh()
        self._last_draw_time = time.monotonic()

    def clear_progress(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _create_progress_bar() -> Progress:
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
    )
    bar.add_task("")
    return bar
