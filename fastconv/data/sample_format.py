"""How files became samples. A model stores this, so that later files are read in the same way."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fastconv.errors import FastconvError
from fastconv.graph import Shape

type Column = str | int  # a name, or a number from 1
type JsonValue = Any

DECIMAL_MARKS = (".", ",")
# The keys are part of the model file format, and must not change when a field of SampleFormat is renamed.
FIELDS_BY_STORED_KEY = {
    "columns": "columns",
    "label_column": "label_column",
    "ignore_columns": "ignore_columns",
    "identifier_columns": "identifier_columns",
    "label_numbers": "label_numbers",
    "column_count": "column_count",
    "header": "header",
    "decimal": "decimal",
    "float64": "float64",
    "label_columns": "label_columns",
    "label_names": "label_names",
    "tag_separator": "tag_separator",
    "text_labels": "text_labels",
    "literal_labels": "literal_labels",
    "array_ignore_columns": "array_ignore_columns",
    "array_label_columns": "array_label_columns",
    "deep": "deep",
    "white_level": "white_level",
    "integer_white_level": "integer_white_level",
    "float_white_level": "float_white_level",
    "value_offset": "value_offset",
    "shape": "shape",
    "task": "task",
    "channels_last": "channels_last",
}


@dataclass(frozen=True, kw_only=True)
class PixelFormat:
    """The fields of SampleFormat that apply to image files.

    A high-bit-depth file has more than 8 bits a channel, or signed values.
    Its pixels become (value - value_offset) * 255 / white level.

    deep                 samples are float32, and keep the precision of high-bit-depth files
    white_level          of every high-bit-depth file. None leaves it to the file's header and the next two fields
    integer_white_level  of integer files, fitted to the training images. None means 65535
    float_white_level    of floating-point files, fitted to the training images. None means 1
    value_offset         nonzero if the training values are so far from 0 that float32 would round their differences
    """

    deep: bool = False
    white_level: float | None = None
    integer_white_level: float | None = None
    float_white_level: float | None = None
    value_offset: float = 0.0

    def has_valid_pixel_fields(self) -> bool:
        levels = self.white_level, self.integer_white_level, self.float_white_level
        has_valid_levels = all(level is None or (_is_finite(level) and level > 0) for level in levels)
        return has_valid_levels and _is_finite(self.value_offset)


@dataclass(frozen=True, kw_only=True)
class TableFormat:
    """The fields of SampleFormat that apply to tables and labels.

    columns             the feature columns by name, in order
    label_column        the first label column: its name, or its number from 1
    ignore_columns      the numbers of the columns that were left out, other than identifiers
    identifier_columns  the numbers of the identifier columns
    label_numbers       the numbers of the label columns
    column_count        the number of columns of the training table; None for other sources
    header              whether the training table had a header
    decimal             its decimal mark; None if none of its numbers had one
    float64             samples are float64, since float32 would lose a feature's signal
    label_columns       all label columns, each as `label_column`
    label_names         the name of each output of a multilabel or multi-output task: column names or tags
    tag_separator       the separator of the tags in a single multilabel column
    text_labels         labels are text, even those that spell a number
    literal_labels      the label column was given as --keep-column, so that NA is a class
    array_ignore_columns  the numbers of the columns that were left out of a 2-D array
    array_label_columns   the numbers of the columns that were selected from a label matrix
    """

    columns: tuple[str, ...] | None = None
    label_column: Column | None = None
    ignore_columns: tuple[str, ...] = ()
    identifier_columns: tuple[int, ...] = ()
    label_numbers: tuple[int, ...] = ()
    column_count: int | None = None
    header: bool | None = None
    decimal: str | None = None
    float64: bool = False
    label_columns: tuple[Column, ...] = ()
    label_names: tuple[str, ...] = ()
    tag_separator: str | None = None
    text_labels: bool = False
    literal_labels: bool = False
    array_ignore_columns: tuple[int, ...] = ()
    array_label_columns: tuple[int, ...] = ()

    @property
    def is_legacy_table(self) -> bool:
        """Whether this records a table with only `columns`, `label_column` and `ignore_columns`."""
        return self.label_column is not None and self.header is None

    def get_label_columns(self) -> tuple[Column, ...]:
        return self.label_columns or (() if self.label_column is None else (self.label_column,))

    def has_valid_table_fields(self) -> bool:
        names = (*(self.columns or ()), *self.ignore_columns, *self.label_names)
        numbers = (*self.identifier_columns, *self.label_numbers, *self.array_ignore_columns, *self.array_label_columns)
        flags = (self.float64, self.text_labels, self.literal_labels)
        return (
            all(isinstance(name, str) for name in names)
            and all(number.isdecimal() for number in self.ignore_columns)
            and all(type(number) is int and number > 0 for number in numbers)
            and all(isinstance(flag, bool) for flag in flags)
            and all(isinstance(column, str | int | None) for column in (self.label_column, *self.label_columns))
            and isinstance(self.column_count, int | None)
            and isinstance(self.header, bool | None)
            and self.decimal in (None, *DECIMAL_MARKS)
            and self.tag_separator in (None, " ", "|", ";", ",")
        )


@dataclass(frozen=True)
class SampleFormat(PixelFormat, TableFormat):
    """The shape and the task of a data set, and the settings with which its files were read.

    shape          of one sample; images are resized to it, and are grey if it has one channel
    channels_last  flat rows hold (H, W, C) or (T, C)
    """

    shape: Shape
    task: str | None = None
    channels_last: bool = False

    def has_valid_fields(self) -> bool:
        has_valid_shape = 1 <= len(self.shape) <= 3 and all(type(size) is int and size > 0 for size in self.shape)
        return has_valid_shape and self.has_valid_pixel_fields() and self.has_valid_table_fields()

    def to_dict(self) -> dict[str, JsonValue]:
        values = {key: getattr(self, name) for key, name in FIELDS_BY_STORED_KEY.items()}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}

    @classmethod
    def from_dict(cls, stored: object) -> SampleFormat:
        """The inverse of `to_dict`. Every key but "shape" is optional."""
        if not isinstance(stored, Mapping) or "shape" not in stored:
            raise _make_format_error(f"expected a dict with the key 'shape', got {stored!r:.80}")
        return cls(**dict(_parse_field(key, value) for key, value in stored.items()))


def _parse_field(key: str, stored_value: JsonValue) -> tuple[str, JsonValue]:
    """The name and the validated value of the field that is stored under `key`."""
    if key not in FIELDS_BY_STORED_KEY:
        raise _make_format_error(f"the key {key!r} is unknown")
    name = FIELDS_BY_STORED_KEY[key]
    value: JsonValue = tuple(stored_value) if isinstance(stored_value, list) else stored_value
    try:
        is_valid = replace(SampleFormat((1,)), **{name: value}).has_valid_fields()
    except TypeError, AttributeError:
        is_valid = False
    if not is_valid:
        raise _make_format_error(f"{key!r} has the invalid value {stored_value!r:.80}")
    return name, value


def _make_format_error(problem: str) -> FastconvError:
    return FastconvError(f"the model's record of its input format is damaged: {problem}")


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
