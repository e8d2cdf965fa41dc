"""The inference path of a model: input validation, the executor's Predictor, and output decoding."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fastconv.graph import Graph, Node, Preprocessing
from fastconv.training.arrays import Array
from fastconv.training.input_validator import InputValidator
from fastconv.training.objective import Objective
from fastconv.training.output_decoder import OutputDecoder
from fastconv.training.provenance import Provenance

if TYPE_CHECKING:
    from fastconv.executor import CancelCheck, Predictor

MAX_CHUNK_INPUT_VALUES = 2**26  # 256 RGB images of 224 x 224, which the predictor reads without a copy
MAX_CHUNK_OUTPUT_VALUES = 2**22  # scores in memory at once


class InferencePipeline:
    """Valid for one set of a model's settings. `predictors` caches a plan for each output node, and may outlive it."""

    def __init__(
        self,
        objective: Objective,
        preprocessing: Preprocessing,
        provenance: Provenance,
        predictors: dict[Node, Predictor],
    ) -> None:
        self.objective = objective.infer_from_graph()
        self.validator = InputValidator(objective.graph.input.shape, preprocessing, provenance.feature_names)
        self.decoder = OutputDecoder(self.objective, provenance.target_offset)
        self.predictors = predictors
        self._preprocessing = preprocessing

    @cached_property
    def chunk_size(self) -> int:
        """The number of samples to evaluate at once: a power of two.

        Metrics are summed by chunk, so it must not depend on the thread count.
        """
        input_count = math.prod(self.objective.graph.input.shape)
        output_count = self.objective.output_count
        max_sample_count = min(MAX_CHUNK_INPUT_VALUES / input_count, MAX_CHUNK_OUTPUT_VALUES / output_count)
        return 2 ** int(np.clip(math.log2(max_sample_count), 4, 14))

    def compute_outputs(
        self,
        node: Node,
        x: Array,
        threads: int | None = None,
        is_cancelled: CancelCheck = bool,
        indices: Array | None = None,
    ) -> Array:
        """The float32 (N, *node.shape) outputs of `node`, for validated samples x, or for x[indices]."""
        if (predictor := self.predictors.get(node)) is None:
            from fastconv.executor import Predictor

            predictor = self.predictors[node] = Predictor(Graph(node), self._preprocessing)
        return predictor(x, threads, is_cancelled, indices)

    def compute_scores(
        self, x: Array, threads: int | None = None, is_cancelled: CancelCheck = bool, indices: Array | None = None
    ) -> Array:
        """The values that the loss and the decoder take."""
        return self.compute_outputs(self.objective.score_graph.output, x, threads, is_cancelled, indices)
