"""The interface through which the modules below Model read and update it."""

from typing import Protocol

from fastconv.formats.archive import JsonObject
from fastconv.formats.model_spec import ModelSpec
from fastconv.graph import CustomLoss, Graph, Loss, Preprocessing
from fastconv.training.history import History
from fastconv.training.inference import InferencePipeline
from fastconv.training.objective import Label
from fastconv.training.provenance import Provenance
from fastconv.training.recipe import Recipe


class TrainableModel(Protocol):
    graph: Graph
    preprocessing: Preprocessing
    loss: Loss | CustomLoss | None
    task: str | None
    classes: list[Label] | None
    recipe: Recipe | None
    notes: JsonObject
    provenance: Provenance
    history: History | None

    @property
    def inference(self) -> InferencePipeline: ...

    def to_spec(self) -> ModelSpec: ...
