"""What a model records about its training. A model file stores it as one of its notes."""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np

from fastconv.data.splitting.record import SampleRecord
from fastconv.formats.archive import JsonObject
from fastconv.formats.checkpoint_schema import PROVENANCE_KEYS
from fastconv.formats.records import decode_record, encode_record
from fastconv.graph import Graph
from fastconv.graph.layer import validate_float, validate_int
from fastconv.training.arrays import Array


@dataclass(frozen=True)
class Provenance:
    """
    step_count        optimizer steps in all calls so far; it selects the random streams of the next call
    initial_checksum  of the weights before the first step
    samples           those that have influenced the weights
    label_checksum    of the last training set that `samples` lists in full
    feature_names     the columns of x, if it was a table
    target_names      the columns of y, if it was a table
    target_offset     added to the outputs of a regression model whose targets float32 could not distinguish
    is_task_inferred  the task was inferred from targets, which later ones may contradict
    is_from_first_release  the model was stored without a Provenance, so its data may have been split by position
    """

    step_count: int = 0
    initial_checksum: int | None = None
    samples: SampleRecord = field(default_factory=SampleRecord)
    label_checksum: int | None = None
    feature_names: list[str] | None = None
    target_names: list[str] | None = None
    target_offset: list[float] | None = None
    is_task_inferred: bool = False
    is_from_first_release: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def clear_samples(self) -> Provenance:
        return replace(self, samples=SampleRecord(), label_checksum=None)

    def with_step_count(self, step_count: int) -> Provenance:
        """Equivalent to dataclasses.replace, which is too slow to call for every step."""
        result = object.__new__(Provenance)
        vars(result).update(vars(self), step_count=step_count)
        return result

    def to_dict(self) -> JsonObject:
        return encode_record(self, PROVENANCE_KEYS, samples=self.samples.serialized)

    @classmethod
    def from_dict(cls, record: JsonObject) -> Provenance:
        attributes = decode_record(record, PROVENANCE_KEYS)
        attributes["step_count"] = validate_int("step_count", attributes["step_count"], 0)
        attributes["samples"] = SampleRecord.from_dict(attributes["samples"])
        if offsets := attributes["target_offset"]:
            attributes["target_offset"] = [validate_float("target_offset", offset) for offset in offsets]
        for name in "feature_names", "target_names":
            if column_names := attributes[name]:
                attributes[name] = list(map(str, column_names))
        return cls(**attributes)

    def centre_targets(self, y: Array) -> Array:
        """y minus `target_offset`: the values that the graph should output."""
        offset = self.target_offset
        return y if offset is None or y.dtype.kind == "U" or y[0].size != len(offset) else y - np.array(offset)


def compute_weight_checksum(graph: Graph) -> int:
    checksum = 0
    for parameter in graph.parameters.values():
        checksum = zlib.crc32(np.ascontiguousarray(parameter.value), checksum)
    return checksum
