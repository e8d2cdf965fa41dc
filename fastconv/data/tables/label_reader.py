"""Converting the cells of label columns to an array of labels."""

import dataclasses
import re
import unicodedata
from collections import Counter

import numpy as np

from fastconv.data.context import ReadContext
from fastconv.data.labels import Labels, get_task, infer_task, is_integral, is_one_hot
from fastconv.data.limits import require_data_memory
from fastconv.data.missing_values import find_missing_label, is_missing
from fastconv.data.naming.columns import normalise_name
from fastconv.data.tables.cells import is_boolean, is_number
from fastconv.data.tables.columns import find_columns
from fastconv.data.tables.csv_table import CsvTable
from fastconv.data.tables.numbers import TextColumns, find_decimal_mark, parse_cells, reject_mixed_marks
from fastconv.data.tables.summary_rows import TOTAL_LINE
from fastconv.errors import FastconvError

ZERO_PADDED = re.compile(r"0[0-9]+")
TRAILING_ZERO = re.compile(r"[0-9]+[.,][0-9]*0")


class LabelReader:
    """Reads the label `columns` of a table. The first table of a data set fixes the task and the label format."""

    def __init__(self, table: CsvTable, columns: list[int], context: ReadContext, decimal: str | None) -> None:
        assert context.format is not None
        self.table = table
        self.columns = columns
        self.context = context
        self.decimal = decimal
        self.format = context.format
        self.task = get_task(context)
        self.is_first = self.format.label_column is None
        kept_columns = find_columns(table, context.table_options.keep_columns, required=False)
        self.is_literal = self.format.literal_labels or columns[0] in kept_columns

    def read_labels(self, texts: TextColumns) -> Labels:
        first = self.columns[0]
        y = self._read_column(first, texts[first]) if len(self.columns) == 1 else self._read_columns(texts)
        self.context.task = self.task or infer_task(y, self.table.get_column_name(first))
        if self.is_first:
            keys = tuple(normalise_name(self.table.get_column_name(column)) or column + 1 for column in self.columns)
            self.context.format = dataclasses.replace(
                self.format,
                label_column=keys[0],
                label_columns=keys,
                literal_labels=self.is_literal,
                text_labels=self.format.text_labels or (y.dtype.kind == "U" and self.context.task != "regression"),
                header=self.table.header is not None if self.format.header is None else self.format.header,
            )
        return y.astype(np.float32) if self.format.is_legacy_table and self.task == "regression" else y

    def _parse_numbers(self, column: int, cells: list[str]) -> Labels:
        has_marks = any("." in cell or "," in cell for cell in set(cells))
        if has_marks and self.decimal is None:
            self.decimal = find_decimal_mark(self.table, self.columns, self.context)
        if has_marks:
            reject_mixed_marks(self.table, [column], self.decimal, self.context)
        return parse_cells(self.table, column, cells, self.decimal)

    def _read_columns(self, texts: TextColumns) -> Labels:
        y = np.column_stack([self._parse_numbers(column, texts[column]) for column in self.columns])
        names = self.format.label_names or tuple(map(self.table.describe_column, self.columns))
        self.format = dataclasses.replace(self.format, label_names=names)
        if self.task in (None, "multiclass") and self.table.header and is_one_hot(y) and len(names) == y.shape[1]:
            return np.array(names)[y.argmax(axis=1)]
        return y

    def _read_column(self, column: int, cells: list[str]) -> Labels:
        counts = Counter(cells)
        words = [cell for cell in counts if not is_number(cell)]
        if separator := self._find_tag_separator(column, counts, words):
            return self._read_tags(column, cells, separator)
        if "" in counts:
            raise self.table.make_error(cells.index(""), column, "the label is empty; fill it or delete the row")
        if self.task == "regression" and all(map(is_boolean, words)):
            return self._parse_numbers(column, cells)
        if words:
            return self._read_text(column, cells, counts, words)
        if self.format.text_labels and self.task != "regression":
            return np.array(cells)
        may_be_codes = self.is_first and self.task != "regression"
        y = self._parse_numbers(column, cells)
        is_fractional_code = may_be_codes and self.task == "multiclass" and not is_integral(y)
        if is_fractional_code and (any(map(TRAILING_ZERO.fullmatch, counts)) or len(np.unique(y)) < len(counts)):
            return np.array(cells)  # 1.10 is not 1.1
        is_repeated = 2 * len(counts) <= len(cells)
        if may_be_codes and any(map(ZERO_PADDED.fullmatch, counts)) and (self.task or is_repeated or is_integral(y)):
            if not self.task and is_integral(y) and len(np.unique(y)) == len(counts):
                self.task = infer_task(y, self.table.get_column_name(column) or "class")
            if self.task != "regression":
                return np.array(cells)
        if is_integral(y):
            return y.astype(np.int64)
        if may_be_codes and not self.task and is_repeated and len(np.unique(y)) < len(counts):
            spellings: dict[object, str] = {}
            for row, (value, cell) in enumerate(zip(y.tolist(), cells, strict=True)):
                other = spellings.setdefault(value, cell)
                if other.lstrip("+-") != cell.lstrip("+-"):  # rounding gives both 0.0 and -0.0
                    problem = f"{cell!r} and {other!r} may be two classes or one amount"
                    hint = "give --task classification or --task regression"
                    raise self.table.make_error(row, column, f"{problem}; {hint}")
        return y

    def _read_text(self, column: int, cells: list[str], counts: Counter[str], words: list[str]) -> Labels:
        require_data_memory(4 * len(cells) * max(map(len, counts)), f"the labels of {self.table.path}")
        if not self.is_literal:
            self._reject_invalid_classes(column, cells, counts, words)
        if self.format.is_legacy_table:
            return np.array(cells)
        names = {cell: unicodedata.normalize("NFC", cell) for cell in counts}  # macOS stores accents decomposed
        if all(map(is_boolean, counts)):
            spellings: dict[str, str] = {}
            names = {cell: spellings.setdefault(cell.lower(), cell) for cell, _ in counts.most_common()}
        return np.array([names[cell] for cell in cells])

    def _reject_invalid_classes(self, column: int, cells: list[str], counts: Counter[str], words: list[str]) -> None:
        """Raise for a missing value, a word among numbers, or a single label that is a misspelling of another."""

        def make_label_error(label: str, problem: str) -> FastconvError:
            option = self.table.format_option("--keep-column", column)
            hint = f"correct it or delete the row; if it is a class, give {option}"
            return self.table.make_error(cells.index(label), column, f"the label {label[:40]!r} {problem}; {hint}")

        def fold_spelling(label: str) -> str:
            return unicodedata.normalize("NFKC", label).casefold().rstrip(".:")

        has_numbers = len(words) < len(counts)
        if has_numbers and (self.is_first or not self.format.text_labels):
            for word in words:
                is_outlier = counts[word] == 1 and 2 * len(words) <= len(counts)
                if is_missing(word) or is_outlier or self.task == "regression":
                    raise make_label_error(word, "is text in a column of numbers")
        if not self.format.is_legacy_table and (missing := find_missing_label(words)) is not None:
            raise make_label_error(missing, "marks a missing value")
        for word in words:
            if TOTAL_LINE.fullmatch(word) and (counts[word] == 1 or word.lower().startswith("sub")):
                raise make_label_error(word, "looks like a summary")
        repeated = {fold_spelling(label): label for label, count in counts.items() if count > 1 and len(label) > 1}
        for label in words:
            expected = repeated.get(fold_spelling(label), label) if counts[label] == 1 else label
            if unicodedata.normalize("NFC", expected) != unicodedata.normalize("NFC", label) and not is_boolean(label):
                raise make_label_error(label, f"is spelt {expected[:40]!r} elsewhere")

    def _find_tag_separator(self, column: int, counts: Counter[str], words: list[str]) -> str | None:
        """The separator of the tags, if each cell lists several labels."""
        if not self.is_first and (self.format.tag_separator or self.task != "multilabel"):
            return self.format.tag_separator
        if self.task == "multilabel":
            return next((mark for mark in "|;," if any(mark in word for word in words)), " ")
        if self.task or not words:
            return None
        if any("|" in word for word in words):
            return "|"
        for separator in ";, ":
            tag_sets = {frozenset(_split_tags(cell, separator)) for cell in counts if cell}
            tags = frozenset().union(*tag_sets)
            combinations = [tag_set for tag_set in tag_sets if len(tag_set) > 1]
            single_tags = frozenset().union(*(tag_set for tag_set in tag_sets if len(tag_set) == 1))
            is_composed = [tag_set <= single_tags for tag_set in combinations]
            is_combinatorial = len(tag_sets) > len(tags)
            is_named_tags = normalise_name(self.table.get_column_name(column)) == "tags"
            varies_in_size = len(set(map(len, tag_sets))) > 1
            if combinations and (is_named_tags or (is_combinatorial and varies_in_size)):
                return separator
            if is_combinatorial or any(is_composed):
                raise FastconvError(
                    f"the labels in {self.table.describe_column(column)} of {self.table.path} may be class names or "
                    f"lists of tags separated by {separator!r}; give --task classification or --task multilabel"
                )
        return None

    def _read_tags(self, column: int, cells: list[str], separator: str) -> Labels:
        tag_lists = {cell: _split_tags(cell, separator) for cell in dict.fromkeys(cells)}
        all_tags = {tag for tags in tag_lists.values() for tag in tags}
        is_numbered = all(tag.isdecimal() for tag in all_tags)
        names = self.format.label_names or tuple(sorted(all_tags, key=lambda tag: (len(tag) * is_numbered, tag)))
        indices = {name: index for index, name in enumerate(names)}
        missing = None if self.is_literal else find_missing_label(all_tags)
        require_data_memory(13 * len(cells) * len(names), f"the {len(names):,} tags of {self.table.path}")
        y = np.zeros((len(cells), len(names)), np.uint8)
        for row, cell in enumerate(cells):
            for tag in tag_lists[cell]:
                if tag == missing or tag not in indices:
                    problem = "marks a missing value" if tag == missing else "is not in the training data"
                    raise self.table.make_error(row, column, f"the tag {tag[:40]!r} {problem}; correct or delete it")
                y[row, indices[tag]] = 1
        self.task = "multilabel"
        self.format = dataclasses.replace(self.format, label_names=names, tag_separator=separator)
        return y


def _split_tags(cell: str, separator: str) -> list[str]:
    return [tag for tag in map(str.strip, unicodedata.normalize("NFC", cell).split(separator)) if tag]
