"""The options and the state that the readers of one data set share."""

from dataclasses import dataclass, field

from fastconv.data.dataset import ProgressCallback
from fastconv.data.sample_format import DECIMAL_MARKS, Column, SampleFormat
from fastconv.errors import FastconvError
from fastconv.graph import Shape


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The arguments of load_data that apply to tables. None and () mean that the value is inferred."""

    label_columns: tuple[Column, ...] = ()
    ignore_columns: tuple[Column, ...] = ()
    keep_columns: tuple[Column, ...] = ()
    header: bool | None = None
    decimal: str | None = None  # "." or ","

    def __post_init__(self) -> None:
        if not isinstance(self.header, bool | None):
            raise FastconvError(f"header must be True, False or None, not {self.header!r}")
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise FastconvError(f"--decimal must be '.' or ',', not {self.decimal!r}")
        for option, columns in (
            ("--label-column", self.label_columns),
            ("--ignore-column", self.ignore_columns),
            ("--keep-column", self.keep_columns),
        ):
            for column in columns:
                if isinstance(column, bool) or not (isinstance(column, str) or hasattr(column, "__index__")):
                    raise FastconvError(f"{option} takes a column name or a number from 1, not {column!r}")


@dataclass
class ReadContext:
    """`shape` is the requested sample shape. The first split that is read sets `format` for the others."""

    format: SampleFormat | None = None
    shape: Shape | None = None
    task: str | None = None
    progress: ProgressCallback | None = None
    table_options: TableOptions = TableOptions()
    notes: list[str] = field(default_factory=list)
    image_side: int | None = None  # see load_data

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def report_progress(self, description: str, completed: int, total: int) -> None:
        if self.progress:
            self.progress(description, completed, total)
