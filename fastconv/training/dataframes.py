"""DataFrames as x and y. Their columns are matched by name to those of the training data."""

from collections.abc import Sequence
from typing import Any

from fastconv.errors import FastconvError

type FrameOrArray = Any  # a pandas or Polars DataFrame, or anything array-like


def get_column_names(frame: object) -> list[str] | None:
    """The names of a pandas or Polars DataFrame's columns, or None for an array."""
    return [str(column) for column in getattr(frame, "columns", ())] or None


def get_target_names(frame: object) -> list[str] | None:
    """A single column has only one order, so its name does not matter."""
    names = get_column_names(frame)
    return names if names and len(names) > 1 else None


def has_default_column_names(names: Sequence[str]) -> bool:
    """Whether these are the names that pandas gives to the columns of an array."""
    return list(names) == list(map(str, range(len(names))))


def select_columns(frame: FrameOrArray, expected: Sequence[str] | None, argument: str) -> FrameOrArray:
    """The `expected` columns of `frame`, in that order. Letter case matters only where it distinguishes columns."""
    if expected is None or (names := get_column_names(frame)) is None or names == list(expected):
        return frame
    if (has_default_column_names(names) or has_default_column_names(expected)) and not set(expected) <= set(names):
        return frame  # one side has no names
    folded_names = [name.strip().casefold() for name in names]
    selected = []
    for name in expected:
        candidates = names if name in names else folded_names
        key = name if name in names else name.strip().casefold()
        if (count := candidates.count(key)) != 1:
            raise FastconvError(
                f"{argument} has {count or 'no'} columns named {name!r:.60}, and needs one; the model was trained on "
                f"{list(expected)!r:.200}. Pass an array to match columns by position"
            )
        selected.append(frame.columns[candidates.index(key)])
    return frame[selected]
