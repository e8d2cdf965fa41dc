"""Writers of text tables for the tests."""

import numpy as np

from fastconv.data import SampleFormat, load_data, read_inputs


def write_rows(path, rows, header=None, separator=","):
    lines = [header] * (header is not None) + [separator.join(map(str, row)) for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def load_rows(directory, rows, header_line=None, separator=",", **options):
    return load_data(write_rows(directory / "table.csv", rows, header_line, separator), hold_out=False, **options)


def load_text(directory, content, name="table.csv", **options):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_data(directory / name, hold_out=False, **options)


def round_trip_format(data):
    """The format of `data` as a model file returns it."""
    return SampleFormat.from_dict(data.format.to_dict())


def read_new_rows(directory, data, rows, header=None, separator=","):
    return read_inputs(write_rows(directory / "new.csv", rows, header, separator), round_trip_format(data)).x


def make_features(row_count=60, column_count=3, seed=0):
    """Values that float32 and text both hold exactly, none of them an integer."""
    return (2 * np.random.default_rng(seed).integers(-999, 999, (row_count, column_count)) + 1) / 16


def join_columns(*columns):
    """Rows from 1-D and 2-D columns, each keeping its type."""
    blocks = [np.asarray(column, object).reshape(len(column), -1) for column in columns]
    return np.hstack(blocks).tolist()
