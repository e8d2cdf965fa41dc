"""Files that the first release wrote load unchanged, and the same models are still written in the same way."""

import dataclasses
import json
import pickle
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import fastconv as fc
from fastconv.formats.archive import read_archive
from fastconv.graph.layer import LAYER_SCHEMAS
from tests.formats.fixture_models import BUILTIN_MODELS, CUSTOM_CLASSES, MODELS

FIXTURES = Path(__file__).parents[1] / "fixtures"
LAYER_FIXTURES = FIXTURES / "layers-1"
MODEL_FILES = [f"{name}.safetensors" for name in MODELS]
MODEL_FILES += [f"{name}.{suffix}" for name in BUILTIN_MODELS for suffix in ("onnx", "pickle")]
RELEASED_LAYER_COUNT = 26
LATER_SETTINGS = {
    "affine": True,
    "ceil_mode": False,
    "count_include_pad": True,
    "mode": "constant",
    "padding_mode": "zeros",
    "per_pixel": False,
    "statistics": "auto",
    "transposed": False,
}


def load_fixture(path):
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    if path.suffix == ".onnx":
        pytest.importorskip("onnx")
    return fc.load(path, custom=CUSTOM_CLASSES)


def read_fixture(name):
    return read_archive(LAYER_FIXTURES / f"{name}.safetensors")


def rebuild_model(name):
    """The model from its definition, with the fixture's weights."""
    model = MODELS[name]()
    model.load_state_dict(read_fixture(name)[1])
    return model


def describe_nodes(model):
    """The type, settings, shape and connectivity of each node, without going through the schema."""
    nodes = model.graph.nodes
    return [
        (type(node.layer), node.layer.config(), node.shape, model.layers.index(node.layer))
        + tuple(map(nodes.index, node.inputs))
        for node in nodes[1:]
    ]


def remove_later_keys(header):
    """Remove the optional keys that format version 2 added, which must have their defaults."""
    assert header["format_version"] == 2
    header["format_version"] = 1
    assert header["graph"].pop("parameters") == []
    for record in header["graph"]["layers"]:
        for key, default in LATER_SETTINGS.items():
            assert record["config"].pop(key, default) == default
    assert header["preprocessing"].pop("background") is None
    header["notes"].pop("fastconv.provenance", None)
    return header


@pytest.mark.parametrize("filename", MODEL_FILES)
def test_settings_and_weights_are_restored(filename):
    path = LAYER_FIXTURES / filename
    model = load_fixture(path)
    expected = rebuild_model(path.stem)
    assert describe_nodes(model) == describe_nodes(expected)
    assert type(model.loss) is type(expected.loss)
    assert isinstance(model.loss, fc.CustomLoss) or model.loss == expected.loss
    for attribute in "input_shape", "preprocessing", "recipe", "task", "classes", "notes":
        assert getattr(model, attribute) == getattr(expected, attribute), attribute
    assert model.graph.get_trainable_parameters().keys() == expected.graph.get_trainable_parameters().keys()
    assert model.count_parameters() == expected.count_parameters()
    np.testing.assert_equal(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("filename", MODEL_FILES)
def test_outputs_match_the_release(filename):
    path = LAYER_FIXTURES / filename
    with np.load(LAYER_FIXTURES / "expected.npz") as expected:
        outputs = load_fixture(path)(expected[f"{path.stem}.x"])
        np.testing.assert_allclose(outputs, expected[f"{path.stem}.outputs"], rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_saved_header_and_tensors_match_the_release(name, model_path):
    rebuild_model(name).save(model_path)
    header, arrays = read_archive(model_path)
    expected_header, expected_arrays = read_fixture(name)
    assert json.dumps(remove_later_keys(header), indent=0) == json.dumps(expected_header, indent=0)  # key order too
    assert arrays.keys() == expected_arrays.keys()
    for key, array in arrays.items():
        np.testing.assert_array_equal(array, expected_arrays[key], err_msg=key, strict=True)


@pytest.mark.parametrize("name", BUILTIN_MODELS)
def test_exported_graph_and_metadata_match_the_release(name, onnx_path):
    onnx = pytest.importorskip("onnx")
    rebuild_model(name).export(onnx_path)
    exported = onnx.load(onnx_path)
    expected = onnx.load(LAYER_FIXTURES / f"{name}.onnx")
    assert exported.graph == expected.graph
    metadata = {entry.key: entry.value for entry in exported.metadata_props}
    expected_metadata = {entry.key: entry.value for entry in expected.metadata_props}
    assert list(metadata) == list(expected_metadata)
    assert metadata.get("classes") == expected_metadata.get("classes")
    assert json.dumps(remove_later_keys(json.loads(metadata["fastconv"]))) == expected_metadata["fastconv"]


def test_fixtures_have_a_non_default_value_for_every_setting_of_every_released_layer():
    configs_by_tag = defaultdict(list)
    for name in BUILTIN_MODELS:
        for record in read_fixture(name)[0]["graph"]["layers"]:
            configs_by_tag[record["type"]].append(record["config"])
    assert len(configs_by_tag) == RELEASED_LAYER_COUNT

    classes_by_tag = {schema.type_tag: layer_class for layer_class, schema in LAYER_SCHEMAS.items()}
    for type_tag, configs in configs_by_tag.items():
        layer_class = classes_by_tag[type_tag]
        defaults = {field.name: field.default for field in dataclasses.fields(layer_class)}
        for key in configs[0].keys() - {"centres"}:  # stored as a tensor
            default = defaults[LAYER_SCHEMAS[layer_class].attributes[key]]
            values = [config[key] for config in configs]
            assert any(np.any(np.array(value, object) != default) for value in values), (type_tag, key)


def test_fixtures_have_every_released_task_and_loss():
    headers = [read_fixture(name)[0] for name in BUILTIN_MODELS]
    assert {header["task"] for header in headers} == {"multiclass", "binary", "multilabel", "regression", None}
    losses = {header["loss"]["name"] for header in headers if header["loss"]}
    assert losses == {"cross_entropy", "binary_cross_entropy", "mse", "half_squared", "rbf_mse", "rbf_map"}


def test_fixtures_have_no_absolute_path():
    pattern = re.compile(rb"/(tmp|home|root|work|usr|var|opt|Users)/|[A-Z]:\\+Users")
    assert [path.name for path in FIXTURES.rglob("*") if path.is_file() and pattern.search(path.read_bytes())] == []


def test_trained_model_loads_and_checkpoint_resumes(tmp_path):
    expected = np.load(FIXTURES / "expected-1.npz")
    model = fc.load(FIXTURES / "model-1.safetensors")
    np.testing.assert_allclose(model(expected["x"]), expected["outputs"], atol=1e-5)
    assert model.classes == ["bottom", "middle", "top"]

    path = shutil.copy(FIXTURES / "checkpoint-1.safetensors", tmp_path)
    resumed = fc.load(path)
    assert resumed.fit(expected["x"], expected["y"], checkpoint=path, resume=True)["epoch"] == [1, 2, 3]
    np.testing.assert_allclose(resumed(expected["x"]), expected["outputs"], atol=1e-4)
