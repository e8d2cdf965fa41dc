"""Validation and encoding of training data, and inference of the model's settings from it."""

import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.checkpoint_schema import PRESET_NOTE, PRETRAINED_NOTE
from fastconv.graph import Preprocessing
from fastconv.training.arrays import Array, compute_finite_range, to_sample_array
from fastconv.training.dataframes import get_column_names, get_target_names, select_columns
from fastconv.training.distributed import SINGLE_PROCESS, ProcessGroup
from fastconv.training.initializers import is_untrained
from fastconv.training.input_validator import InputValidator
from fastconv.training.objective import Objective, to_label_array
from fastconv.training.pixel_scale import (
    check_scale,
    diagnose_scale,
    get_pixel_range,
    infer_pixel_range,
    is_known_scale,
    rescale_preprocessing,
)
from fastconv.training.polarity import infer_background
from fastconv.training.protocol import TrainableModel
from fastconv.training.provenance import compute_weight_checksum
from fastconv.training.sample_set import SampleSet, validate_weights

type RawBatch = Any  # (x, y) or (x, y, sample_weight) as the user gave it, not yet validated


class DataEncoder:
    """Accumulates what the data implies in `objective`, `preprocessing` and `provenance`.

    The model does not change until `update_model`, so invalid data leaves it as it was.
    """

    def __init__(
        self,
        model: TrainableModel,
        objective: Objective,
        preprocessing: Preprocessing,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.objective = objective
        self.preprocessing = preprocessing
        self.provenance = model.provenance
        if objective.task is None:
            self.provenance = replace(self.provenance, is_task_inferred=True)
        self._sample_shapes = model.inference.validator.shapes
        self._is_scratch_preset = PRESET_NOTE in model.notes and PRETRAINED_NOTE not in model.notes
        self._is_first_training = not model.provenance.step_count
        self._group = group

    def encode(self, training: RawBatch, validation: RawBatch = None) -> tuple[SampleSet, SampleSet | None]:
        """Collective. The training and the validation samples, with their labels encoded as targets."""
        group = self._group
        with group.share_errors():
            splits = [self._parse_batch(batch) for batch in (training, validation) if batch is not None]
            if self.provenance.is_task_inferred:
                self.objective.check_inferred_task(splits[0].targets)
            self.objective = self.objective.infer_from_labels(*(split.targets for split in splits))
            splits = [split._replace(targets=self.objective.encode(split.targets)) for split in splits]
        if group.size > 1:
            self._check_same_on_all_ranks(splits)
        self._infer_scale(splits[0].x)
        background = infer_background(splits[0].x, self.preprocessing, self._is_first_training)
        if background != self.preprocessing.background:
            self.preprocessing = replace(self.preprocessing, background=background)
        self._is_first_training = False
        if len(splits) == 1:
            return splits[0], None
        validator = InputValidator(self.objective.graph.input.shape, self.preprocessing, self.provenance.feature_names)
        validator.validate_samples(splits[1].x, name="the validation data", group=group)
        return splits[0], splits[1]

    def record_probes(self, x: Array) -> None:
        """Record that the model trains on all of x, by the hashes of a few samples."""
        self.provenance = replace(self.provenance, samples=self.provenance.samples.add_probes(x))

    def record_initial_weights(self) -> None:
        if not self.provenance.step_count:
            checksum = compute_weight_checksum(self.objective.graph)
            self.provenance = replace(self.provenance, initial_checksum=checksum)

    def update_model(self, model: TrainableModel) -> None:
        objective = self.objective
        if (model.loss, model.task, model.classes) != (objective.loss, objective.task, objective.classes):
            model.loss = objective.loss
            model.task = objective.task
            model.classes = objective.classes
        model.preprocessing = self.preprocessing
        model.provenance = self.provenance

    def _parse_batch(self, batch: RawBatch) -> SampleSet:
        """The result's `targets` are still labels."""
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            length = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
            raise FastconvError(
                "a batch, and validation_data, must be (x, y) or (x, y, sample_weight), "
                f"not {type(batch).__name__}{length}; is y missing?"
            )
        provenance = self.provenance
        feature_names = provenance.feature_names or get_column_names(batch[0])
        target_names = provenance.target_names or get_target_names(batch[1])
        if (feature_names, target_names) != (provenance.feature_names, provenance.target_names):
            self.provenance = replace(provenance, feature_names=feature_names, target_names=target_names)
        x = to_sample_array(select_columns(batch[0], feature_names, "x"), self._sample_shapes)
        labels = provenance.centre_targets(to_label_array(select_columns(batch[1], target_names, "y"), len(x)))
        return SampleSet(x, labels, validate_weights(batch[2] if len(batch) == 3 else None, len(x)))

    def _check_same_on_all_ranks(self, splits: list[SampleSet]) -> None:
        signature = [(split.x.shape, split.x.dtype.name, zlib.crc32(split.targets.data)) for split in splits]
        signatures = self._group.all_gather(signature)
        for rank, other in enumerate(signatures):
            if other != signatures[0]:
                message = (
                    f"the ranks have different data: the shape, dtype and label checksum are {signatures[0]} on "
                    f"rank 0 and {other} on rank {rank}; give each rank the whole set"
                )
                self._group.raise_on_all(FastconvError(message))

    def _infer_scale(self, x: Array) -> None:
        """Record the pixel range of an image model, or check x against it. An untrained preset adopts that of x."""
        preprocessing = self.preprocessing
        graph = self.objective.graph
        expected = get_pixel_range(preprocessing, graph.input.shape)
        if x.dtype == np.uint8 and preprocessing.raw_range and (expected is None or is_known_scale(x, expected)):
            return  # uint8 is always finite, so a pass over x is unnecessary
        value_range = compute_finite_range(x, "x", self._group)
        with self._group.share_errors():
            if preprocessing.raw_range is None:
                if raw_range := infer_pixel_range(x, value_range):
                    self.preprocessing = replace(preprocessing, raw_range=raw_range)
            elif expected is not None and diagnose_scale(x, value_range, preprocessing):
                if not (self._is_scratch_preset and self._is_first_training and is_untrained(graph)):
                    check_scale(x, value_range, preprocessing)
                self.preprocessing = rescale_preprocessing(preprocessing, value_range)
