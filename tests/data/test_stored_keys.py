"""The keys and the encoding with which model files store SampleFormat and SampleRecord."""

import dataclasses
import json

import numpy as np
import pytest

from fastconv.data import SampleFormat, SampleRecord
from fastconv.errors import FastconvError

STORED_FORMAT = {
    "columns": ["a", "b"],
    "label_column": "y",
    "ignore_columns": ["3"],
    "identifier_columns": [4],
    "label_numbers": [5, 6],
    "column_count": 6,
    "header": True,
    "decimal": ",",
    "float64": True,
    "label_columns": ["y", 6],
    "label_names": ["p", "q"],
    "tag_separator": "|",
    "text_labels": True,
    "literal_labels": True,
    "array_ignore_columns": [7],
    "array_label_columns": [8],
    "deep": True,
    "white_level": 255.0,
    "integer_white_level": 4095.0,
    "float_white_level": 1.0,
    "value_offset": 0.5,
    "shape": [1, 2, 3],
    "task": "multilabel",
    "channels_last": True,
}
STORED_RECORD = {
    "seed": 7,
    "trained": "AQAAAAAAAgAAAAAA",
    "validated": "AwAAAAAA",
    "probes": "////////",
    "last_split": [9, "oA=="],
}


def test_sample_format_keys_are_pinned():
    format = SampleFormat.from_dict(STORED_FORMAT)
    assert json.dumps(format.to_dict()) == json.dumps(STORED_FORMAT)
    assert (format.shape, format.columns, format.integer_white_level) == ((1, 2, 3), ("a", "b"), 4095)


def test_every_sample_format_field_is_stored():
    format = SampleFormat.from_dict(STORED_FORMAT)
    assert all(getattr(format, field.name) != field.default for field in dataclasses.fields(format))


@pytest.mark.parametrize(
    "stored, message",
    [
        (None, "'shape', got None"),
        ({"task": "regression"}, "the key 'shape'"),
        ({"shape": 5}, "'shape' has the invalid value 5"),
        ({"shape": [3], "decimal": ";"}, "'decimal' has the invalid value ';'"),
        ({"shape": [3], "colour": True}, "'colour' is unknown"),
    ],
)
def test_invalid_sample_format_error_names_the_key(stored, message):
    with pytest.raises(FastconvError, match=message):
        SampleFormat.from_dict(stored)


def test_sample_record_keys_are_pinned():
    record = SampleRecord(
        seed=7,
        trained=np.array([1, 2], np.uint64),
        validated=np.array([3], np.uint64),
        probes=np.array([2**48 - 1], np.uint64),
        last_split=(9, b"\xa0"),
    )
    assert json.dumps(record.serialized) == json.dumps(STORED_RECORD)
    assert SampleRecord.from_dict(STORED_RECORD).serialized == STORED_RECORD
