"""The record of a training run."""

import math
from dataclasses import dataclass, field
from typing import Any

from fastconv.training.recipe import Recipe

type LogValue = Any  # a number, or whatever a callback adds
type Logs = dict[str, LogValue]


@dataclass
class History:
    """`epochs` has a dict for each completed epoch, including those before a resume. `history["loss"]` is a column.

    The keys are epoch (from 1), loss, accuracy (for class labels), each metric of `evaluate` with the prefix "val_"
    (with validation), lr (of the last step), seconds and images_per_second. Times exclude validation.
    """

    recipe: Recipe
    epochs: list[Logs] = field(default_factory=list)
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    samples_seen: int = 0
    interrupted: bool = False

    def __getitem__(self, name: str) -> list[LogValue]:
        """The value of `name` in each epoch; NaN where a callback did not log it."""
        if self.epochs and name not in self:
            raise KeyError(name)
        return [logs.get(name, math.nan) for logs in self.epochs]

    def __contains__(self, name: str) -> bool:
        return any(name in logs for logs in self.epochs)

    @property
    def history(self) -> dict[str, list[LogValue]]:
        """All the columns."""
        return {name: self[name] for name in dict.fromkeys(name for logs in self.epochs for name in logs)}

    @property
    def images_per_second(self) -> float:
        return self.samples_seen / self.train_seconds if self.train_seconds else 0.0
