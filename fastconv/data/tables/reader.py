"""Tables with a sample in each row, whose labels are in a column or in a second file."""

from pathlib import Path

from fastconv.data.context import ReadContext
from fastconv.data.dataset import Split
from fastconv.data.tables.csv_table import CsvTable
from fastconv.data.tables.features import read_samples
from fastconv.data.tables.files import find_label_file
from fastconv.data.tables.header import open_table
from fastconv.data.tables.label_file import has_label_column, read_with_label_file
from fastconv.data.tables.label_reader import LabelReader
from fastconv.data.tables.summary_rows import reject_unmarked_summary
from fastconv.data.tables.ts_format import read_ts


def read_table(path: Path, context: ReadContext, with_labels: bool = True) -> Split:
    """Later tables of a data set are matched to the first, and may lack the labels."""
    if path.suffix.lower() == ".ts":
        return read_ts(path, context, with_labels)
    table = open_table(path, context, context.table_options.header)
    is_labelled = has_label_column(table, context)
    split = _read_single_table(table, context, with_labels) if is_labelled or not with_labels else None
    # A table with labels of its own is read alone, since a file beside it may only list the class names.
    if with_labels and (split is None or split.y is None) and (label_path := find_label_file(path)):
        return read_with_label_file(table, label_path, context)
    return _read_single_table(table, context, with_labels) if split is None else split


def _read_single_table(table: CsvTable, context: ReadContext, with_labels: bool) -> Split:
    samples = read_samples(table, context, with_labels)
    if not with_labels or not samples.selection.labels:
        return Split(samples.x)
    y = LabelReader(table, samples.selection.labels, context, samples.decimal).read_labels(samples.texts)
    reject_unmarked_summary(table, samples.x, y, context)
    return Split(samples.x, y)
