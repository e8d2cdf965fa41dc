"""The .ts files of aeon, sktime and the UEA archive: @ metadata, then a line of colon-separated channels a series."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastconv.data.context import ReadContext
from fastconv.data.dataset import Split, describe_shape
from fastconv.data.labels import get_task
from fastconv.data.limits import require_data_memory
from fastconv.data.missing_values import is_missing
from fastconv.data.naming.words import SPLIT_WORDS, split_file_name
from fastconv.data.precision import is_lossy_in_float32
from fastconv.data.sample_format import SampleFormat
from fastconv.data.tables.cells import is_number
from fastconv.data.tables.csv_table import CsvTable, read_lines
from fastconv.data.tables.numbers import parse_cells
from fastconv.errors import FastconvError, ShapeError
from fastconv.graph.parameter import FLOAT32_MAX


@dataclass
class TsFile:
    """The data lines, each split into the text of its channels, and the metadata by lower-case key."""

    table: CsvTable
    metadata: dict[str, list[str]]
    series: list[list[str]]
    labels: list[str] | None

    def get_max_length(self) -> int:
        return 1 + max(channel.count(",") for channels in self.series for channel in channels)


def read_ts(path: Path, context: ReadContext, with_labels: bool = True) -> Split:
    """(N, channels, steps). A shorter series is padded at its end with its last value; a longer one is an error."""
    file = _open_ts(path)
    is_first = context.format is None
    format = context.format or _choose_format(file, context)
    if len(format.shape) != 2:
        raise ShapeError(f"{path} holds series, but the samples must be {describe_shape(format.shape)}")
    channel_count, length = format.shape
    require_data_memory(12 * len(file.series) * channel_count * length, str(path))
    x = np.empty((len(file.series), channel_count, length))
    padded_count = 0
    for row, channels in enumerate(file.series):
        if len(channels) != channel_count:
            raise file.table.make_error(row, None, f"the series has {len(channels)} channels, not {channel_count}")
        values = [_parse_channel(file.table, row, text) for text in channels]
        if (step_count := max(map(len, values))) > length:
            hint = f"train with --shape {channel_count},{file.get_max_length()}"
            problem = f"the series has {step_count} steps, and samples have {length}"
            raise file.table.make_error(row, None, f"{problem}; {hint}")
        padded_count += min(map(len, values)) < length
        for channel, steps in enumerate(values):
            x[row, channel, : len(steps)] = steps
            x[row, channel, len(steps) :] = steps[-1]
    if padded_count:
        context.add_note(
            f"padded {padded_count:,} series of {path.name} to {length:,} steps by repeating their last values"
        )
    if is_first:
        by_channel = x.swapaxes(1, 2).reshape(-1, channel_count)
        format = dataclasses.replace(format, float64=is_lossy_in_float32(by_channel))
        context.format = format
    return Split(x if format.float64 else x.astype(np.float32), _read_labels(file, context) if with_labels else None)


def _is_enabled(metadata: dict[str, list[str]], key: str) -> bool:
    return [value.lower() for value in metadata.get(key, [])[:1]] == ["true"]


def _open_ts(path: Path) -> TsFile:
    lines, line_numbers = read_lines(path)
    metadata = {}
    start = 0
    while "@data" not in metadata:
        if start == len(lines):
            raise FastconvError(f"{path} has no @data line, which .ts files (aeon, sktime) have above their series")
        key, *values = lines[start].split()
        metadata[key.lower()] = values
        start += 1
    if _is_enabled(metadata, "@timestamps"):
        raise FastconvError(f"{path} has time stamps; resample the series, and save the .ts file without them")
    table = CsvTable(path, lines, line_numbers, ":")
    table.drop_rows(start)
    series = [table.get_cells(row) for row in range(len(table))]
    if not _is_enabled(metadata, "@classlabel") and not _is_enabled(metadata, "@targetlabel"):
        return TsFile(table, metadata, series, None)
    for row, cells in enumerate(series):
        if len(cells) < 2:
            raise table.make_error(row, None, "expected channels and a label, separated by colons")
    return TsFile(table, metadata, [cells[:-1] for cells in series], [cells[-1] for cells in series])


def _choose_format(file: TsFile, context: ReadContext) -> SampleFormat:
    """The length is that of --shape, or of the longest series in this file and in its other splits beside it."""
    if context.shape:
        return SampleFormat(context.shape if len(context.shape) > 1 else (len(file.series[0]), *context.shape))

    def remove_split(path: Path) -> list[str]:
        return [word for word in split_file_name(path.name) if word not in SPLIT_WORDS]

    path = file.table.path
    length = file.get_max_length()
    if not _is_enabled(file.metadata, "@equallength"):
        for other in path.parent.iterdir():
            if other != path and not other.name.startswith(".") and remove_split(other) == remove_split(path):
                length = max(length, _open_ts(other).get_max_length())
    return SampleFormat((len(file.series[0]), length))


def _parse_channel(table: CsvTable, row: int, text: str) -> NDArray[np.float64]:
    try:
        values = np.loadtxt([text or "?"], np.float64, None, ",", ndmin=1)
        if np.abs(values).max() <= FLOAT32_MAX:
            return values
    except ValueError:
        pass
    cell = next((cell for cell in map(str.strip, text.split(",")) if not is_number(cell)), text)
    problem = "marks a missing value; fill it in" if is_missing(cell) else "is not a finite number"
    raise table.make_error(row, None, f"{cell[:40]!r} {problem}")


def _read_labels(file: TsFile, context: ReadContext) -> NDArray[np.generic] | None:
    if file.labels is None:
        return None
    column = len(file.series[0])
    if _is_enabled(file.metadata, "@targetlabel"):
        context.task = get_task(context) or "regression"
        return parse_cells(file.table, column, file.labels, ".")
    declared = file.metadata["@classlabel"][1:]
    spellings = {name.lower(): name for name in declared} | {name: name for name in declared}
    labels = []
    for row, label in enumerate(file.labels):
        name = spellings.get(label) or spellings.get(label.lower())
        if name is None and (declared or is_missing(label)):
            raise file.table.make_error(row, column, f"the label {label[:40]!r} is not among those of @classLabel")
        labels.append(name or label)
    return np.array(labels)
