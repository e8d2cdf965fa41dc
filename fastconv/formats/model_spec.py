"""The contents of a model file, independent of its format."""

import math
from dataclasses import dataclass, field
from operator import le
from typing import Any

from fastconv.errors import FastconvError, ShapeError
from fastconv.formats.archive import JsonObject
from fastconv.graph import CustomLoss, Graph, Loss, Preprocessing

type ClassLabel = Any  # a str, int or float

TASKS = ("multiclass", "binary", "multilabel", "regression")


@dataclass
class ModelSpec:
    """`classes` has the labels as the user gave them, by output index; a single output has two, for 0 and 1.

    `task` is one of TASKS, or None before any training. `notes` has the recipe, the input format and the user's data.
    """

    graph: Graph
    preprocessing: Preprocessing = Preprocessing()
    loss: Loss | CustomLoss | None = None
    classes: list[ClassLabel] | None = None
    task: str | None = None
    notes: JsonObject = field(default_factory=dict)

    def validate(self) -> None:
        """Raise unless the fields are valid and consistent with the graph."""
        self._check_preprocessing()
        if self.task is not None and self.task not in TASKS:
            raise FastconvError(f"the task must be one of {', '.join(TASKS)}, not {self.task!r:.60}")
        if not isinstance(self.loss, Loss | CustomLoss | None):
            raise FastconvError(f"the loss must be a Loss, a CustomLoss or None, not {self.loss!r:.60}")
        if not isinstance(self.notes, dict):
            raise FastconvError(f"the notes must be a dict, not {self.notes!r:.60}")
        self._check_classes()

    def _check_preprocessing(self) -> None:
        shape = self.graph.input.shape
        for name, value in ("scale", self.preprocessing.scale), ("offset", self.preprocessing.offset):
            if not isinstance(value, float) and (value_count := len(value or ())) not in (1, shape[0]):
                raise ShapeError(f"the preprocessing's {name} needs one value or {shape[0]}, not {value_count}")
        if (raw_shape := self.preprocessing.raw_shape) is not None:
            has_same_channels = len(raw_shape) == len(shape) and raw_shape[0] == shape[0]
            if not (has_same_channels and all(map(le, raw_shape, shape, strict=True))):
                raise ShapeError(f"samples of raw_shape {raw_shape} do not fit inside the input of shape {shape}")
        if (raw_range := self.preprocessing.raw_range) is not None:
            is_pair = isinstance(raw_range, tuple) and len(raw_range) == 2
            if not (is_pair and raw_range[0] <= raw_range[1]):
                raise FastconvError(f"raw_range must be (min, max), not {raw_range!r}")

    def _check_classes(self) -> None:
        classes = self.classes
        if classes is None:
            return
        if not isinstance(classes, list) or not all(isinstance(label, str | int | float) for label in classes):
            raise FastconvError(f"the classes must be a list of numbers or strings, not {classes!r:.200}")
        max_class_count = max(2, math.prod(self.graph.output.shape))
        if not 1 <= len(set(classes)) == len(classes) <= max_class_count:
            raise FastconvError(f"the classes must be 1 to {max_class_count} distinct labels, not {classes!r:.200}")
