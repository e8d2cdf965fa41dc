import copy
import random

import numpy as np
import pytest
import safetensors.numpy

import fastconv as fc
from fastconv.formats import archive
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.native import read_model, write_model
from tests.random_graphs import LAYER_CASES, make_random_graph
from tests.training.helpers import ActionCallback, assert_weights_equal, make_blobs, make_mlp, make_stochastic_model

FUZZ_VALUES = [None, True, -1, 0, 1, 2, 3, 7, 2**31, 2**64, 0.5, 1e308, float("nan"), "", "same", "os.system", "Add"]
FUZZ_VALUES += [[], [0], [1, 1], [[0, 1], [2, 0]], [-1], [9, 9, 9, 9], {}, {"custom": "Path"}]


def build_case_model(case):
    graph = LAYER_CASES[case]()
    return fc.Model(graph.input, graph.output)


def list_json_entries(value):
    """Every (container, key) inside a JSON value."""
    if not isinstance(value, dict | list):
        return []
    keys = value if isinstance(value, dict) else range(len(value))
    return [entry for key in keys for entry in [(value, key), *list_json_entries(value[key])]]


@pytest.mark.parametrize("case", LAYER_CASES)
def test_layer_round_trips(case, tmp_path):
    model = build_case_model(case)
    model.save(tmp_path / "first")
    loaded = fc.load(tmp_path / "first")
    loaded.save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    x = np.random.default_rng(0).normal(size=(3, *model.input_shape))
    np.testing.assert_array_equal(loaded(x), model(x))


@pytest.mark.parametrize("seed", range(60))
def test_random_graph_round_trips(seed, tmp_path):
    graph = make_random_graph(seed)
    write_model(ModelSpec(graph), tmp_path / "first")
    loaded = read_model(tmp_path / "first")
    write_model(loaded, tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    for node, expected in zip(loaded.graph.nodes[1:], graph.nodes[1:], strict=True):
        assert type(node.layer) is type(expected.layer)
        assert node.layer.config() == expected.layer.config()
        assert node.shape == expected.shape


@pytest.mark.parametrize("name", fc.models.PRESETS)
def test_preset_settings_round_trip(name, model_path):
    model = fc.models.PRESETS[name](classes=["=a", "\x1b", "字"])
    model.notes["user"] = {"list": [1, None]}
    model.save(model_path)
    loaded = fc.load(model_path)
    for attribute in "preprocessing", "loss", "recipe", "classes", "notes":
        assert getattr(loaded, attribute) == getattr(model, attribute)
    assert safetensors.numpy.load_file(model_path).keys() == model.state_dict().keys()


def test_truncated_or_corrupted_file_raises_a_one_line_error(model_path):
    model = make_stochastic_model()
    model.save(model_path)
    content = model_path.read_bytes()
    for size in range(0, len(content), 37):
        model_path.write_bytes(content[:size])
        with pytest.raises(fc.FastconvError, match="cannot load"):
            fc.load(model_path)
    rng = random.Random(0)
    for _ in range(600):
        corrupted = bytearray(content)
        corrupted[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        model_path.write_bytes(corrupted)
        try:
            loaded = fc.load(model_path)
        except fc.FastconvError as error:
            assert str(model_path) in str(error) and "\n" not in str(error)
        else:  # an equivalent file, such as with 1E-05 for 1e-05
            assert_weights_equal(loaded, model)
            assert str(loaded) == str(model) and loaded.preprocessing == model.preprocessing


def test_error_identifies_foreign_newer_and_missing_files(tmp_path, monkeypatch):
    safetensors.numpy.save_file({"weight": np.zeros(3)}, tmp_path / "foreign")
    np.save(tmp_path / "array.npy", np.zeros(100))
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", archive.FORMAT_VERSION + 1)
        make_stochastic_model().save(tmp_path / "newer")
    causes = {"foreign": "load_state_dict", "array.npy": "not a fastconv model", "newer": "upgrade", "none": "No such"}
    for name, cause in causes.items():
        with pytest.raises(fc.FastconvError, match=cause):
            fc.load(tmp_path / name)


def test_fuzzed_header_with_valid_checksum_is_rejected_or_runs(model_path):
    archives = []
    for case in LAYER_CASES:
        build_case_model(case).save(model_path)
        archives.append(archive.read_archive(model_path))
    rng = random.Random(0)
    loaded_count = 0
    for _ in range(700):
        header, arrays = copy.deepcopy(rng.choice(archives))
        container, key = rng.choice(list_json_entries(header))
        if rng.random() < 0.1:
            del container[key]
        else:
            container[key] = rng.choice(FUZZ_VALUES)
        archive.write_archive(model_path, header, arrays)
        try:
            model = fc.load(model_path)
            outputs = model(np.ones((2, *model.input_shape), np.float32))
        except fc.FastconvError:
            continue
        assert outputs.shape == (2, *model.output_shape)
        loaded_count += 1
    assert 50 < loaded_count < 400


@pytest.mark.parametrize(
    "edit_graph",
    [
        lambda graph: graph.update(input=[1, 10**5, 10**5]),
        lambda graph: graph["nodes"].extend([graph["nodes"][2]] * 3000),
        lambda graph: graph["layers"][0]["config"].update(stride=2**40),
    ],
)
def test_file_over_a_limit_raises_limit_error(edit_graph, model_path):
    make_stochastic_model().save(model_path)
    header, arrays = archive.read_archive(model_path)
    edit_graph(header["graph"])
    archive.write_archive(model_path, header, arrays)
    with pytest.raises(fc.LimitError, match="at most"):
        fc.load(model_path)


def test_failed_save_keeps_the_old_file(model_path):
    model = make_stochastic_model()
    model.save(model_path)
    model.notes["invalid"] = object()
    with pytest.raises(fc.FastconvError, match="must be JSON"):
        model.save(model_path)
    assert fc.load(model_path).notes == {}


def test_fuzzed_checkpoint_is_rejected_or_resumes(model_path):
    x, y = make_blobs()
    callbacks = [fc.KeepBest(), ActionCallback(fc.Run.interrupt, epoch=1)]
    make_mlp().fit(x, y, epochs=2, validation_split=0.2, checkpoint=model_path, callbacks=callbacks)
    valid_header, arrays = archive.read_archive(model_path)
    rng = random.Random(0)
    rejected_count = 0
    for _ in range(400):
        header = copy.deepcopy(valid_header)
        container, key = rng.choice(list_json_entries(header["run"]))
        container[key] = rng.choice([None, -1, 0, 3, 0.5, "a", [], {}])
        archive.write_archive(model_path, header, arrays)
        try:
            make_mlp().fit(x, y, checkpoint=model_path, resume=True)
        except fc.FastconvError:
            rejected_count += 1
    assert 200 < rejected_count < 400
