"""Finding the tables in a directory, and their label files."""

import re
from pathlib import Path

from fastconv.data.naming.paths import get_split, is_auxiliary_name, is_document_name, list_words
from fastconv.data.naming.words import is_label_file_of, list_subject_words, match_role
from fastconv.data.tables import csv_table
from fastconv.errors import FastconvError

HEAD_SIZE = 1 << 16
LABEL_SUFFIX = ".labels"
SPLIT_SUFFIXES = dict.fromkeys((".train", ".tra", ".trn"), "train") | dict.fromkeys((".test", ".tes", ".tst"), "test")


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(csv_table.TABLE_SUFFIXES) and not is_document_name(path.name)


def get_suffix_split(path: Path) -> str | None:
    """The split of a table such as zip.train or optdigits.tes."""
    return SPLIT_SUFFIXES.get(path.suffix.lower())


def read_head(path: Path) -> str:
    """The start of a text file, for a quick test of what it holds. Dropping NUL keeps ASCII readable in UTF-16."""
    with path.open("rb") as file:
        return file.read(HEAD_SIZE).replace(b"\0", b"").decode("utf-8-sig", errors="replace")


def is_prose(path: Path) -> bool:
    """Whether this is a .txt file in which numbers are not the majority, such as a description of the data."""
    if path.suffix.lower() != ".txt":
        return False
    tokens = re.findall(r"[^\s,;|\"]+", read_head(path))
    return 2 * sum(token.lstrip("+-.")[:1].isdigit() for token in tokens) <= len(tokens)


def find_label_file(path: Path) -> Path | None:
    """The table beside `path` whose name differs only in its role: y_train.csv for X_train.csv."""
    if not path.is_file() or path.suffix.lower() == ".npz":
        return None
    try:
        siblings = sorted(path.parent.iterdir())
    except PermissionError:
        return None
    tables = [file for file in siblings if (is_table(file) or file.suffix == LABEL_SUFFIX) and file.name[0] != "."]
    candidates = [file for file in tables if is_label_file_of(file.name, path.name)]
    candidates = candidates or [file for file in tables if _is_qualified_label_file(file, path)]
    candidates = list(filter(Path.is_file, candidates))
    if "x" not in list_words(path.stem):  # beside data.csv, a short labels.txt lists the names of the classes
        candidates = [file for file in candidates if 2 * _count_rows(file) > _count_rows(path)]
    candidates = [file for file in candidates if file.suffix == path.suffix] or candidates
    if len(candidates) > 1:
        raise FastconvError(
            f"both {candidates[0]} and {candidates[1].name} may hold the labels of {path.name}; move one"
        )
    return candidates[0] if candidates else None


def _is_qualified_label_file(label_path: Path, path: Path) -> bool:
    """As is_label_file_of, with more words at the end: train_targets_scored.csv for train_features.csv."""
    has_roles = match_role(label_path.stem) == "y" and match_role(path.stem) == "x"
    if not has_roles or get_split(label_path.stem) != get_split(path.stem):
        return False
    words = list_subject_words(path.stem)
    label_words = list_subject_words(label_path.stem)
    qualifier = " ".join(label_words[len(words) :])
    return bool(words) and label_words[: len(words)] == words and not is_auxiliary_name(qualifier)


def _count_rows(path: Path) -> int:
    return len(csv_table.read_lines(path)[0])


def select_data_files(paths: list[Path], directory: Path) -> dict[str, Path]:
    """The file of each split. Names that refer to no split count only if none does."""
    if any(not get_suffix_split(path) and not is_prose(path) for path in paths):
        paths = [path for path in paths if not get_suffix_split(path)]
    stems = {path.stem for path in paths if path.suffix.lower() != ".ts"}
    paths = [path for path in paths if path.suffix.lower() != ".ts" or path.stem not in stems]  # the same series twice
    has_label_files = any(match_role(path.stem) == "y" or path.with_suffix(LABEL_SUFFIX).exists() for path in paths)
    label_paths = {path: find_label_file(path) for path in paths} if has_label_files else {}
    by_split: dict[str | None, list[Path]] = {}
    for path in paths:
        if path not in label_paths.values():
            by_split.setdefault(get_suffix_split(path) or get_split(path.name), []).append(path)
    if len(by_split) > 1:
        by_split.pop(None, None)
    selected = {}
    for split, candidates in by_split.items():
        candidates = (
            [file for file in candidates if label_paths.get(file)]
            or [file for file in candidates if not is_prose(file)]
            or candidates
        )
        if len(candidates) > 1:
            hint = "name one, and use --test" if split else "name one"
            raise FastconvError(f"{directory} has both {candidates[0].name} and {candidates[1].name}; {hint}")
        selected[split or "train"] = candidates[0]
    return selected
