"""ONNX's node test cases for the supported operators: each passes or is rejected."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import fastconv as fc
from fastconv.errors import FastconvError

onnx = pytest.importorskip("onnx")


def collect_node_cases():
    from onnx.backend.test.case.node import collect_testcases

    from fastconv.formats.onnx.graph_converter import CONVERTERS

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return [
        case
        for case in cases
        if len(case.model.graph.node) == 1
        and case.model.graph.node[0].op_type in CONVERTERS
        and "expanded" not in case.name
    ]


def run_case(case, path):
    """Every input but the first becomes a constant, as weights are in a model."""
    inputs, outputs = case.data_sets[0]
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for value_info, value in list(zip(model.graph.input, inputs, strict=False))[1:]:
        tensor = value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(np.asarray(value))
        model.graph.initializer.append(tensor)
        model.graph.initializer[-1].name = value_info.name
    onnx.save(model, path)
    try:
        loaded = fc.load(path)
    except FastconvError as error:
        assert not re.search("damaged|malformed", str(error)), f"{case.name}: {error}"
        return "rejected"
    np.testing.assert_allclose(loaded(inputs[0]), outputs[0], case.rtol, case.atol, strict=True, err_msg=case.name)
    return "passed"


def test_node_cases_pass_or_are_rejected_as_documented(onnx_path):
    counts = Counter((case.model.graph.node[0].op_type, run_case(case, onnx_path)) for case in collect_node_cases())
    manual = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([\w, ]+) \| (\d+) \| (\d+) \|", manual, re.MULTILINE)
    assert {name for row in rows for name in row[0].split(", ")} >= {operator for operator, _ in counts}, counts
    for names, passed_count, rejected_count in rows:
        actual_counts = [sum(counts[name, result] for name in names.split(", ")) for result in ("passed", "rejected")]
        assert (actual_counts[0] > 0) >= (int(passed_count) > 0), names
        if f"onnx {onnx.__version__}" in manual:  # other versions have other cases
            assert actual_counts == [int(passed_count), int(rejected_count)], names
