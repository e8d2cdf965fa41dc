import subprocess
import sys

import numpy as np
import pytest

import fastconv as fc
from fastconv import graph as g
from fastconv.errors import FastconvError, LimitError
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.native import serialize_model
from tests.formats.onnx_runtime import make_samples, open_session, run_onnx
from tests.random_graphs import LAYER_CASES, make_random_graph
from tests.reference import compute_outputs

onnx = pytest.importorskip("onnx")

from fastconv.formats.onnx.exporter import write_onnx  # noqa: E402
from fastconv.formats.onnx.importer import read_onnx  # noqa: E402


def get_output_sign(graph):
    """An export negates distances."""
    return -1 if graph.output.layer.outputs_distances else 1


def check_export(graph, onnx_path):
    write_onnx(ModelSpec(graph), onnx_path)
    onnx.checker.check_model(onnx_path, full_check=True)
    sign = get_output_sign(graph)
    for sample_count in 1, 5:
        x = make_samples(graph.input.shape, sample_count)
        np.testing.assert_allclose(run_onnx(onnx_path, x), sign * compute_outputs(graph, x), atol=1e-4, rtol=0)
    header, weights = serialize_model(ModelSpec(graph))
    loaded_header, loaded_weights = serialize_model(read_onnx(onnx_path))
    assert loaded_header == header
    np.testing.assert_equal(loaded_weights, weights)


@pytest.mark.parametrize("name", LAYER_CASES)
def test_layer_matches_reference_in_onnx_runtime_and_round_trips(name, onnx_path):
    check_export(LAYER_CASES[name](), onnx_path)


@pytest.mark.parametrize("seed", range(60))
def test_random_graph_matches_reference_in_onnx_runtime_and_round_trips(seed, onnx_path):
    check_export(make_random_graph(seed), onnx_path)


@pytest.mark.parametrize("make_consumer", [g.MaxPool2D, g.AvgPool2D, lambda size: g.Conv2D(2, size)])
@pytest.mark.parametrize("padding", [1, 3])
def test_zero_padding_is_correct_after_onnx_runtime_fusions(make_consumer, padding, onnx_path):
    x = g.Conv2D(3, 1)(g.Input((2, 4, 4)))
    check_export(g.Graph(g.Tanh()(make_consumer(2)(g.Pad(padding)(x)))), onnx_path)


def test_preprocessing_pads_then_scales_and_classes_are_in_metadata(onnx_path):
    graph = g.Graph(g.Dense(2)(g.Flatten()(g.Input((2, 7, 8)))))
    preprocessing = g.Preprocessing((0.5, 2.0), -0.25, raw_shape=(2, 4, 6), raw_range=(0, 255))
    spec = ModelSpec(graph, preprocessing, g.Loss("cross_entropy"), ["猫", "dog"], "multiclass", {"a": 1})
    write_onnx(spec, onnx_path)
    x = make_samples((2, 4, 6))
    preprocessed = np.pad(x, [(0, 0), (0, 0), (1, 2), (1, 1)]) * np.reshape([0.5, 2.0], (2, 1, 1)) - 0.25
    np.testing.assert_allclose(run_onnx(onnx_path, x), compute_outputs(graph, preprocessed), atol=1e-5)
    assert serialize_model(read_onnx(onnx_path))[0] == serialize_model(spec)[0]
    assert open_session(onnx_path).get_modelmeta().custom_metadata_map["classes"] == '["\\u732b", "dog"]'


def test_edited_export_is_converted_from_its_operators(onnx_path):
    graph = g.Graph(g.Dense(2)(g.Tanh()(g.Input((3,)))))
    write_onnx(ModelSpec(graph, g.Preprocessing((1.0, 2.0, 3.0), 0.5), classes=["a", "b"]), onnx_path)
    model = onnx.load(onnx_path)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Relu"
    onnx.save(model, onnx_path)
    loaded = read_onnx(onnx_path)
    x = make_samples((3,))
    assert (loaded.classes, loaded.preprocessing) == (["a", "b"], g.Preprocessing((1.0, 2.0, 3.0), 0.5))
    np.testing.assert_allclose(compute_outputs(loaded.graph, x * [1, 2, 3] + 0.5), run_onnx(onnx_path, x), atol=1e-5)


@pytest.mark.parametrize("name", fc.models.PRESETS)
def test_onnx_runtime_reproduces_every_preset(name, onnx_path):
    model = fc.models.PRESETS[name]()
    model.export(onnx_path)
    shape = model.preprocessing.raw_shape or model.graph.input.shape
    x = np.random.default_rng(0).uniform(*model.preprocessing.raw_range or (-1, 1), (5, *shape)).astype(np.float32)
    sign = get_output_sign(model.graph)
    np.testing.assert_allclose(run_onnx(onnx_path, x), sign * model(x), atol=1e-4, rtol=0)
    np.testing.assert_array_equal(fc.load(onnx_path)(x), model(x))


def test_custom_layer_is_rejected_by_name_and_the_old_file_is_kept(onnx_path):
    class Swish(g.ReLU):
        pass

    onnx_path.write_bytes(b"old")
    with pytest.raises(FastconvError, match="custom layer Swish"):
        write_onnx(ModelSpec(g.Graph(Swish()(g.Input((3,))))), onnx_path)
    assert onnx_path.read_bytes() == b"old"


def test_model_over_the_size_limit_is_rejected_before_allocation(onnx_path):
    with pytest.raises(LimitError, match="bytes of weights"):
        write_onnx(ModelSpec(g.Graph(g.Dense(10**6)(g.Input((10**6,))))), onnx_path)


@pytest.mark.parametrize("module", ["exporter", "importer"])
def test_missing_onnx_package_raises_install_hint(module):
    code = f"import sys; sys.modules['onnx'] = None; import fastconv.formats.onnx.{module}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'FastconvError: ONNX files need the onnx extra: run pip install ".[onnx]"' in result.stderr
