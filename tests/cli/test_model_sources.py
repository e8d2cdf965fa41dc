"""Backbones, resized models, dense models on image files, and PyTorch modules as --model."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import fastconv as fc
from fastconv.cli.input_format import get_sample_format
from tests.cli.helpers import COMMAND, invoke_cli, invoke_expecting_error, make_stripes, read_summary, run_predict
from tests.data.files import write_class_directories
from tests.models.weights import SMALL, serve_hub, write_random_weights

TORCH_SOURCE = """
def make_head(output_count):
    from torch import nn
    return nn.Sequential(nn.Flatten(), nn.Linear(144, output_count))

def build_fixed():
    return make_head(10)

def build_for_classes(num_classes=1000):
    return make_head(num_classes)

def build_for_data(input_shape, classes):
    assert input_shape == (1, 12, 12)
    return make_head(classes)

def build_flat():
    return make_head(3)[1:]
"""


def read_confidences(*arguments):
    return [float(row["confidence"]) for row in run_predict(*arguments)]


def save_pooling_model(path):
    layers = [fc.Conv2D(4, 3), fc.ReLU(), fc.GlobalAvgPool2D(), fc.Dense(3)]
    fc.Sequential(layers, (1, 16, 16), seed=0, preprocessing=fc.Preprocessing(1 / 255)).save(path)


def test_backbone_downloads_once_and_resumes_without_hub(npz_path, tmp_path):
    path = write_random_weights(tmp_path / "w.safetensors")
    options = "--model", "mobilenet_v3_small", "--epochs", 1, "--freeze", "--out", "run"
    with serve_hub(tmp_path / "cache", path.read_bytes()):
        output = invoke_cli("train", npz_path, *options).stderr
    assert output.count("downloading") == 1 and f"pretrained from {SMALL.repository}" in output
    with serve_hub(tmp_path / "empty", status=404) as request_paths:
        invoke_cli("train", "--resume", "run", "--epochs", 2)
        assert "2,542,856" in invoke_cli("info", "mobilenet_v3_small").stdout
        assert not request_paths
        assert "--weights PATH" in invoke_expecting_error("train", npz_path, "--model", "resnet18")
    model = fc.load("run/model.safetensors")
    assert np.array_equal(model.state_dict()["conv_head.weight"], load_file(path)["conv_head.weight"])
    assert model.preprocessing.scale == pytest.approx([1 / 255 / 0.226])


def test_local_weights_and_no_pretrained_need_no_hub(image_directory, tmp_path):
    path = write_random_weights(tmp_path / "w.safetensors")
    arguments = "train", image_directory, "--model", "mobilenet-v3-small", "--epochs", 1, "--lr", 0
    with serve_hub(tmp_path / "empty", status=404) as request_paths:
        invoke_cli(*arguments, "--weights", path, "--out", "local")
        invoke_cli(*arguments, "--no-pretrained", "--out", "scratch")
    assert not request_paths and read_summary(Path("scratch"))["settings"]["pretrained"] is False
    for name in "local", "scratch":
        weight = fc.load(f"{name}/model.safetensors").state_dict()["conv_head.weight"]
        assert np.array_equal(weight, load_file(path)["conv_head.weight"]) == (name == "local")


@pytest.mark.parametrize(
    "options, message",
    [
        ("--model resnet18 --no-pretrained --weights w.safetensors", "not both"),
        ("--model resnet18 --no-pretrained --freeze", "--freeze is for fine-tuning"),
        ("--model resnet18 --weights w.pth", "pickle"),
        ("--model vgg --weights w.safetensors", "--weights needs one of resnet18"),
        ("--model m.onnx --no-pretrained", "--no-pretrained needs a preset"),
    ],
)
def test_contradictory_weight_options_are_rejected(options, message):
    assert message in invoke_expecting_error("train", *options.split())


def test_image_side_raises_default_size():
    write_class_directories(Path("large"), *make_stripes(6, side=300))
    shapes = [fc.load_data("large", image_side=side, hold_out=False).format.shape for side in (None, 224, 400)]
    assert shapes == [(1, 64, 64), (1, 224, 224), (1, 300, 300)]


@pytest.mark.parametrize("side", [10, 24])
def test_shape_resizes_saved_model(image_directory, side):
    save_pooling_model("m.safetensors")
    invoke_cli("train", image_directory, "--model", "m.safetensors", "--shape", f"{side},{side}", "--out", "run")
    model = fc.load("run/model.safetensors")
    assert model.input.shape == model.input_shape == tuple(model.notes["format"]["shape"]) == (1, side, side)

    resized = model.resize((1, 20, 30))
    resized.save("resized.safetensors")
    path = next(image_directory.rglob("*.png"))
    x = np.asarray(Image.open(path).resize((30, 20), Image.Resampling.BILINEAR))[None]
    expected = pytest.approx(resized.predict_proba(x).max(1), abs=1e-4)
    assert read_confidences("resized.safetensors", path) == expected
    assert read_confidences("run", path, "--shape", "20,30") == expected


def test_resized_model_keeps_pixel_format():
    save_pooling_model("m.safetensors")
    model = fc.load("m.safetensors")
    model.notes["format"] = {"shape": [1, 16, 16], "deep": True, "white_level": 4095}
    sample_format = get_sample_format(model.resize((1, 20, 30)))
    assert (sample_format.shape, sample_format.white_level) == ((1, 20, 30), 4095)


def test_shape_reports_layer_that_cannot_be_resized(trained_run, image_directory):
    arguments = "train", image_directory, "--model", trained_run, "--epochs", 1, "--shape"
    message = invoke_expecting_error(*arguments, "20,20")
    assert "cannot resize" in message and "Dense" in message
    output = invoke_cli(*arguments, "10,10").stderr
    assert "cannot resize" in output and "each sample is centred" in output


@pytest.mark.parametrize(
    "input_shape, image_shape, options",
    [
        ((144,), (12, 12, 1), ()),
        ((432,), (3, 12, 12), ()),
        ((432,), (12, 12, 3), ("--shape", "12,12,3")),
        ((12, 12, 3), (12, 12, 3), ()),
        ((120,), (12, 10, 1), ("--shape", "12,10")),
    ],
)
def test_dense_model_trains_on_image_files(input_shape, image_shape, options):
    is_channels_first = image_shape[0] == 3
    x = np.random.default_rng(0).integers(0, 256, (30, *image_shape), np.uint8)
    y = np.arange(30) % 3
    write_class_directories(Path("files"), (np.moveaxis(x, 1, -1) if is_channels_first else x).squeeze(), y)
    x = x.reshape(30, *input_shape)
    model = fc.Sequential([fc.Flatten(), fc.Dense(3)], input_shape, seed=0, preprocessing=fc.Preprocessing(0.01))
    model.save("m.safetensors")
    result = json.loads(invoke_cli("evaluate", "m.safetensors", "files", "--json", *options).stdout)
    assert result["loss"] == pytest.approx(model.evaluate(x, y)["loss"], rel=1e-5)

    invoke_cli("train", "files", "--model", "m.safetensors", "--epochs", 1, "--out", "run", *options)
    invoke_cli("train", "--resume", "run", "--epochs", 2)
    result = json.loads(invoke_cli("evaluate", "run", "files", "--json").stdout)
    assert (result["samples"], result["loss"]) == (6, pytest.approx(read_summary(Path("run"))["test_loss"]))
    np.save("x.npy", x)
    for path, arguments in ("m.safetensors", options), ("run/model.safetensors", ()):
        expected = pytest.approx(sorted(fc.load(path).predict_proba(x).max(1)), abs=1e-4)
        for source in "files", "x.npy":
            assert sorted(read_confidences(path, source, *arguments)) == expected


@pytest.mark.parametrize("function", ["build_fixed", "build_for_classes", "build_for_data", "build_flat"])
def test_torch_module_trains_and_resumes(image_directory, function):
    pytest.importorskip("torch")
    Path("net.py").write_text(TORCH_SOURCE)
    invoke_cli("train", image_directory, "--model", f"net.py:{function}", "--epochs", 2, "--out", "run")
    Path("net.py").unlink()
    invoke_cli("train", "--resume", "run", "--epochs", 20)
    weights = fc.load("run/model.safetensors").state_dict()
    assert {key: value.shape for key, value in weights.items()} == {"1.weight": (3, 144), "1.bias": (3,)}
    assert read_summary(Path("run"))["test_accuracy"] > 0.9


def test_torch_module_is_seeded_if_function_imports_torch(image_directory):
    pytest.importorskip("torch")
    Path("net.py").write_text(TORCH_SOURCE)
    arguments = "train", str(image_directory), "--model", "net.py:build_for_classes", "--epochs", "1", "--seed", "5"
    invoke_cli(*arguments, "--out", "a")
    subprocess.run([*COMMAND, *arguments, "--out", "b"], check=True, capture_output=True)
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()


def test_shape_gives_dynamic_sizes_of_onnx_file(image_directory):
    onnx = pytest.importorskip("onnx")
    model = fc.Sequential([fc.Conv2D(2, 3), fc.Flatten(), fc.Dense(3)], (1, 12, 12), seed=0)
    model.export("m.onnx")
    dynamic = onnx.load("m.onnx")
    del dynamic.metadata_props[:]
    for index in 2, 3:
        dynamic.graph.input[0].type.tensor_type.shape.dim[index].dim_param = f"size{index}"
    onnx.save(dynamic, "dynamic.onnx")
    assert "dynamic sizes" in invoke_expecting_error("predict", "dynamic.onnx", image_directory)
    assert run_predict("dynamic.onnx", image_directory, "--shape", "1,12,12") == run_predict("m.onnx", image_directory)


def test_samples_seen_at_another_size_stay_out_of_the_test_split(image_directory):
    save_pooling_model("pooling.safetensors")
    invoke_cli("train", image_directory, "--model", "pooling.safetensors", "--epochs", 1, "--out", "first")
    results = [
        json.loads(invoke_cli("evaluate", "first", image_directory, "--json", *options).stdout)
        for options in ((), ("--shape", "20,20"))
    ]
    assert results[1]["samples"] == results[0]["samples"]
    invoke_cli(
        "train", image_directory, "--model", "first", "--shape", "20,20", "--seed", 5, "--epochs", 1, "--out", "second"
    )
    # Had the second run trained on any of the first test split, fewer samples would remain.
    result = json.loads(invoke_cli("evaluate", "second", image_directory, "--json", "--shape", "16,16").stdout)
    assert result["samples"] == results[0]["samples"]


def test_unfreeze_trains_every_layer_at_the_fine_tuning_rate(npz_path, tmp_path):
    path = write_random_weights(tmp_path / "w.safetensors")
    invoke_cli("train", npz_path, "--model", SMALL.name, "--weights", path, "--freeze", "--epochs", 1, "--out", "head")
    frozen = invoke_cli("train", npz_path, "--model", "head", "--epochs", 1, "--out", "frozen").stderr
    unfrozen = invoke_cli("train", npz_path, "--model", "head", "--unfreeze", "--epochs", 1, "--out", "all").stderr
    assert "not frozen" in frozen and "at lr 0.005," in frozen
    assert "not frozen" not in unfrozen and f"at lr {SMALL.fine_tuning_lr}," in unfrozen
    weight = fc.load("all/model.safetensors").state_dict()["conv_head.weight"]
    assert not np.array_equal(weight, load_file(path)["conv_head.weight"])
