import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastconv as fc
from fastconv.cli.commands import train
from fastconv.cli.terminal import escape_csv_cell
from fastconv.models import PRESETS
from tests.cli.helpers import (
    COMMAND,
    invoke_cli,
    invoke_expecting_error,
    make_stripes,
    read_metrics,
    read_summary,
    run_predict,
)
from tests.data.files import write_class_directories, write_pixel_csv

QUICK_OPTIONS = "--model", "mlp", "--epochs", 2
BUILDER_SOURCE = """
import fastconv as fc

def build_for_data(input_shape: ImportedOnlyForTypeCheckers, classes):
    return fc.Sequential([fc.Flatten(), fc.Dense(classes)], input_shape)

def build_fixed():
    return fc.Sequential([fc.Flatten(), fc.Dense(3)], (1, 14, 14))
"""
CUSTOM_LAYER_SOURCE = """
import fastconv as fc
from numba import njit

class Double(fc.CustomLayer):
    @staticmethod
    @njit
    def forward(x, y):
        for i in range(x.size):
            y.flat[i] = 2 * x.flat[i]

    @staticmethod
    @njit
    def backward(x, y, dy, dx):
        for i in range(x.size):
            dx.flat[i] = 2 * dy.flat[i]

def build(input_shape):
    return fc.Sequential([fc.Flatten(), fc.Dense(3), Double()], input_shape)
"""


def test_help_imports_no_heavy_dependency():
    script = """if True:
        import sys
        from fastconv.cli import main, train
        for command in main, train:
            command(["--help"], standalone_mode=False)
        sys.exit(sorted({"numba", "numpy", "rich", "matplotlib"} & set(sys.modules)) or None)"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and "Examples:" in result.stdout, result.stderr


def test_help_lists_presets_and_manual_lists_options():
    assert all(name in train.help for name in PRESETS) and fc.__version__ in invoke_cli("--version").stdout
    manual = (Path(__file__).parents[2] / "docs/command-line.md").read_text(encoding="utf-8")
    assert [option.opts for option in train.params[1:] if option.opts[0] not in manual] == []


def test_train_without_arguments_uses_bundled_sample():
    result = invoke_cli("train")
    (directory,) = Path("runs").iterdir()
    metrics = read_summary(directory)
    assert metrics["test_accuracy"] >= 0.975 and (metrics["parameters"], metrics["train_samples"]) == (60_000, 10_000)
    assert "lenet5" in result.stderr and f"{metrics['test_accuracy']:.2%}" in result.stdout


def test_run_directory_contents(trained_run, image_directory):
    plot_files = {"curves.png", "confusion.png", "filters.png", "mistakes.png"}
    other_files = {"model.safetensors", "checkpoint.safetensors", "metrics.csv", "summary.json"}
    assert {file.name for file in trained_run.iterdir()} - {".fastconv.lock"} == plot_files | other_files
    assert all(np.asarray(Image.open(trained_run / name).convert("L")).std() > 5 for name in plot_files)
    assert [row["epoch"] for row in read_metrics(trained_run)] == list("12345678")
    assert read_summary(trained_run)["classes"] == ["low", "middle", "top"]
    assert read_summary(trained_run)["test_accuracy"] > 0.9
    assert image_directory.name.encode() not in (trained_run / "model.safetensors").read_bytes()


def test_predict_evaluate_and_python_agree(trained_run, tmp_path):
    x, y = make_stripes(60, seed=5)
    x[:20] = x[:20] // 2 + x[1:21] // 2  # ambiguous samples
    names = np.array(["top", "middle", "low"])[y]
    directory = write_class_directories(tmp_path / "new", x, names)
    rows = run_predict(trained_run, directory)
    model = fc.load(trained_run / "model.safetensors")
    order = [int(Path(row["input"]).stem) for row in rows]
    assert [row["label"] for row in rows] == model.predict(x[order]).tolist()
    assert np.allclose([float(row["confidence"]) for row in rows], model.predict_proba(x[order]).max(1), atol=1e-4)
    metrics = json.loads(invoke_cli("evaluate", trained_run, directory, "--json").stdout)
    assert metrics["accuracy"] == model.evaluate(x, names)["accuracy"] < 1
    sklearn_metrics = pytest.importorskip("sklearn.metrics")
    assert metrics["confusion"] == sklearn_metrics.confusion_matrix(names, model.predict(x)).tolist()
    expected_f1 = sklearn_metrics.f1_score(names, model.predict(x), average=None)
    assert [row["f1"] for row in metrics["classes"]] == pytest.approx(expected_f1)
    gap = json.loads(invoke_cli("evaluate", trained_run, directory, "--json", "--target-error", 0).stdout)["reject_gap"]
    assert "accuracy of the rest 100.00%" in invoke_cli("evaluate", trained_run, directory, "--reject-gap", gap).stdout
    assert {row["label"] for row in run_predict(trained_run, directory, "--reject-gap", 1e9)} == {""}


def test_class_missing_from_training_counts_as_errors(tmp_path):
    x, y = make_stripes(90)
    for split, rows in ("train", y < 2), ("val", slice(9)), ("test", slice(30)):
        write_class_directories(tmp_path / "set" / split, x[rows], y[rows])
    assert "count as errors" in invoke_cli("train", "set", *QUICK_OPTIONS, "--out", "run").stderr
    assert read_summary(tmp_path / "run")["test_accuracy"] <= 2 / 3


def test_model_is_independent_of_test_split(tmp_path):
    x, y = make_stripes(200)
    for name, shift in ("a", 0), ("b", 1):
        np.savez(f"{name}.npz", x_train=x, y_train=y, x_test=x // (1 + shift), y_test=(y + shift) % 3)
        invoke_cli("train", f"{name}.npz", "--model", "mlp", "--epochs", 6, "--early-stopping", 1, "--out", name)
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()
    assert read_summary(tmp_path / "a")["train_samples"] == 180 and "val_loss" in read_metrics(tmp_path / "a")[0]


def test_regression_on_table(tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 3))
    np.savetxt("houses.csv", np.c_[x, 5e4 * x[:, 0] + 2e5], delimiter=",", header="a,b,c,price", comments="")
    invoke_cli("train", "houses.csv", "--label-column", "price", "--out", "run")
    assert read_summary(tmp_path / "run")["test_r2"] > 0.95
    assert "R2" in invoke_cli("evaluate", "run", "houses.csv").stdout
    Path("new.csv").write_text("c,b,a\n0,0,1\n")
    assert float(run_predict("run", "new.csv")[0]["value"]) == pytest.approx(2.5e5, rel=0.05)


def test_multilabel_training_and_prediction(tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 3))
    np.savez("tags.npz", x=x, y=x > 0)
    np.save("new.npy", [[2.0, -2.0, 2.0]])
    invoke_cli("train", "tags.npz", "--out", "run")
    assert read_summary(tmp_path / "run")["test_accuracy"] > 0.9 and run_predict("run", "new.npy")[0]["label"] == "0 2"


def test_predict_reads_unlabelled_pixel_csv(trained_run, tmp_path):
    rows = run_predict(trained_run, write_pixel_csv(tmp_path / "test.csv", make_stripes(3)[0]))
    assert [row["label"] for row in rows] == ["top", "middle", "low"]


def test_pixels_on_another_scale_are_rejected(trained_run):
    np.save("floats.npy", make_stripes(3)[0] / 255)
    assert "0..255" in invoke_expecting_error("predict", trained_run, "floats.npy")


def test_options_override_recipe(image_directory, tmp_path):
    options = "--optimizer sgd --lr 0.02 --momentum 0.5 --schedule cosine --batch-size 7 --augment shift=1,flip"
    options += " --balance-classes --profile --out run"
    result = invoke_cli("train", image_directory, *QUICK_OPTIONS, *options.split())
    assert "batch 7, sgd at lr 0.02, momentum 0.5, cosine schedule, augment shift=1,flip" in result.stderr
    assert json.loads(Path("run/trace.json").read_text())["traceEvents"] and len(result.stdout.splitlines()) > 3


def test_smaller_batch_lowers_learning_rate():
    invoke_cli("train", "--batch-size", 1, "--epochs", 1, "--out", "run")
    assert read_summary(Path("run"))["test_accuracy"] > 0.9


def test_sdlm_selects_paper_recipe():
    sample = fc.load_data().train
    np.savez("digits.npz", x=sample.x[:100], y=sample.y[:100])
    output = invoke_cli("train", "digits.npz", "--optimizer", "sdlm", "--out", "run").stderr
    assert "20 epochs, batch 1, sdlm at lr 0.0005, piecewise schedule, rbf_mse loss" in output


@pytest.mark.parametrize("function, shape", [("build_for_data", (1, 12, 12)), ("build_fixed", (1, 14, 14))])
def test_builder_function_model_is_seeded(image_directory, function, shape):
    Path("net.py").write_text(BUILDER_SOURCE)
    for output_directory in "a", "b":
        invoke_cli("train", image_directory, "--model", f"net.py:{function}", "--out", output_directory)
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()
    assert fc.load("a/model.safetensors").input_shape == shape and read_summary(Path("a"))["test_accuracy"] > 0.9


def test_custom_layers_require_custom_option(image_directory):
    Path("doubling.py").write_text(CUSTOM_LAYER_SOURCE)
    invoke_cli("train", image_directory, "--model", "doubling.py:build", "--out", "run")
    for arguments in ("evaluate", "run", image_directory), ("train", "--resume", "run"):
        assert "--custom" in invoke_expecting_error(*arguments)
        assert "accuracy 100.00%" in invoke_cli(*arguments, "--custom", "doubling.py").stdout


def test_fine_tuning_keeps_or_replaces_head(trained_run, image_directory, tmp_path):
    before = fc.load(trained_run / "model.safetensors").state_dict()
    model_path = trained_run / "model.safetensors"
    invoke_cli("train", image_directory, "--model", model_path, "--epochs", 1, "--lr", 0, "--out", "same")
    unchanged = fc.load("same/model.safetensors").state_dict()
    assert all(np.array_equal(value, before[key]) for key, value in unchanged.items())
    write_class_directories(tmp_path / "four", *make_stripes(80, side=24, class_count=4))
    invoke_cli("train", "four", "--model", trained_run, "--freeze", "--out", "new")
    after = fc.load("new/model.safetensors")
    first_key = next(iter(before))
    assert after.classes == [0, 1, 2, 3] and np.array_equal(after.state_dict()[first_key], before[first_key])


def test_exported_onnx_matches_model(trained_run, image_directory):
    runtime = pytest.importorskip("onnxruntime")
    invoke_cli("export", trained_run, "model.onnx")
    session = runtime.InferenceSession("model.onnx")
    x = make_stripes(5)[0][:, None].astype(np.float32)
    actual = session.run(None, {session.get_inputs()[0].name: x})[0]
    assert np.allclose(actual, fc.load(trained_run / "model.safetensors")(x), atol=1e-4)
    assert run_predict("model.onnx", image_directory / "test") == run_predict(trained_run, image_directory / "test")
    assert "--force" in invoke_expecting_error("export", trained_run, "model.onnx")


def test_fine_tuning_external_onnx_model(test_data_directory):
    pytest.importorskip("onnx")
    invoke_cli("train", "--model", test_data_directory / "onnx/lenet.onnx", "--epochs", 1, "--out", "run")
    assert read_summary(Path("run"))["test_accuracy"] > 0.95


def test_info_describes_system_model_and_preset(trained_run):
    assert "numba" in invoke_cli("info").stdout and "low, middle, top" in invoke_cli("info", trained_run).stdout
    assert "340,908" in invoke_cli("info", "lenet5").stdout


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("train nowhere", "neither a file"),
        ("train --model lenet6", "lenet5"),
        ("train --model missing.safetensors", "missing.safetensors"),
        ("train --model net.py", "FUNCTION"),
        ("train --augment wobble", "shear"),
        ("train --schedule linear", "cosine"),
        ("train --shape 5,5", "(28, 28)"),
        ("train --freeze", "fine-tuning"),
        ("train --freeze --model mlp", "not mlp"),
        ("train --resume a --out b", "omit --out b"),
        ("train --resume nowhere", "checkpoint"),
        ("predict missing.safetensors a.png", "missing.safetensors"),
    ],
)
def test_user_error_prints_one_message_and_leaves_no_run_directory(arguments, expected):
    assert expected in invoke_expecting_error(*arguments.split()) and not list(Path("runs").glob("*"))


@pytest.mark.parametrize("text", ["=1+1", "@SUM(A1)", "+cmd", "-2+3", " =1"])
def test_csv_formulas_are_escaped(text):
    assert escape_csv_cell(text) == "'" + text and escape_csv_cell(-1) == "-1" and escape_csv_cell("a-b") == "a-b"


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such file names")
def test_special_characters_in_names_are_escaped(tmp_path):
    names = np.array(["=HYPERLINK(1)", "$\\frac{$ [bold red]猫", "\x1b[2J\n..\\up"])
    x, y = make_stripes(90)
    directory = write_class_directories(tmp_path / "=set\x1b[31m", x, names[np.where(np.arange(90) < 60, y, y[::-1])])
    results = [
        invoke_cli("train", directory.name, *QUICK_OPTIONS, "--out", "run"),
        *(invoke_cli(command, "run", directory.name) for command in ("evaluate", "predict")),
        invoke_cli("info", "run"),
    ]
    assert not any("\x1b" in result.output for result in results) and "[bold red]" in results[1].stdout
    assert "\\x1b[2J\\n" in results[1].stdout and read_summary(Path("run"))["classes"] == sorted(names)
    assert not any(cell.startswith("=") for row in run_predict("run", directory.name) for cell in row.values())


@pytest.mark.skipif(os.name == "nt", reason="Windows has no pseudo-terminals")
def test_predict_prints_table_on_terminal(trained_run, image_directory):
    controller, terminal = os.openpty()
    image_path = next(image_directory.glob("test/top/*"))
    subprocess.run([*COMMAND, "predict", trained_run, image_path], stdout=terminal, check=True)
    output = os.read(controller, 4096).decode()
    os.close(controller)
    os.close(terminal)
    assert output.split()[:3] == ["input", "label", "confidence"] and output.split()[4] == "top"
