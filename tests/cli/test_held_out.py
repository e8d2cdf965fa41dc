"""The commands never report a score on samples that the model has seen, or on pixels of another scale."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fastconv as fc
from tests.cli.helpers import invoke_cli, invoke_expecting_error, make_stripes, read_metrics, read_summary, run_predict
from tests.data.files import write_class_directories

RELEASED_RUN = Path(__file__).parents[1] / "fixtures" / "run-1"


def write_noise(path, rows=slice(400), repeats=1):
    """Random labels, which a model can only memorise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 20))
    y = rng.integers(0, 2, 600)
    np.savez(path, x=np.tile(x[rows], (repeats, 1)), y=np.tile(y[rows], repeats))


def run_evaluate(*arguments):
    return json.loads(invoke_cli("evaluate", *arguments, "--json").stdout)


def test_duplicates_stay_in_one_split():
    write_noise("a.npz", slice(200), repeats=3)
    invoke_cli("train", "a.npz", "--out", "run")
    assert float(read_metrics(Path("run"))[-1]["accuracy"]) > 0.95 > 0.7 > read_summary(Path("run"))["test_accuracy"]


@pytest.mark.parametrize("options", [[], ["--validation-split", 0.2]])
def test_evaluate_and_fine_tuning_test_only_on_unseen_samples(options):
    write_noise("a.npz")
    write_noise("grown.npz", slice(None, None, -1))
    write_noise("new.npz", slice(400, None))
    invoke_cli("train", "a.npz", "--seed", 3, *options, "--out", "run")
    result = run_evaluate("run/model.safetensors", "a.npz")
    assert (result["samples"], result["accuracy"]) == (80, read_summary(Path("run"))["test_accuracy"])
    assert [run_evaluate("run", name)["samples"] for name in ("grown.npz", "new.npz")] == [280, 200]
    for name, sample_count in ("a", 80), ("grown", 120):
        invoke_cli("train", f"{name}.npz", "--model", "run", "--seed", 4, *options, "--out", name)
        result = read_summary(Path(name))
        assert (result["test_samples"], result["test_duplicates"]) == (sample_count, 0)
        assert result["test_accuracy"] < 0.7
    invoke_cli("train", "--resume", "grown")
    assert read_summary(Path("grown"))["test_loss"] == result["test_loss"]


def test_model_trained_in_python_is_tested_on_unseen_samples():
    write_noise("a.npz")
    data = fc.load_data("a.npz", seed=5)
    model = fc.models.for_data(None, data.train.x, data.train.y)[1]
    model.fit(data.train.x, data.train.y)
    model.save("m.safetensors")
    assert run_evaluate("m.safetensors", "a.npz")["accuracy"] == model.evaluate(data.test.x, data.test.y)["accuracy"]
    assert np.array_equal(fc.load_data("a.npz", record=model.sample_record).test.x, data.test.x)
    invoke_cli("train", "a.npz", "--model", "m.safetensors", "--seed", 1, "--out", "run")
    assert read_summary(Path("run"))["test_accuracy"] < 0.7


def test_seen_samples_of_an_explicit_split_are_reported():
    write_noise("a.npz")
    write_noise("b.npz", slice(370, 420))
    output = invoke_cli("train", "a.npz", "--test", "b.npz", "--epochs", 1, "--out", "run").stderr
    assert "30 of the 50 test samples are duplicates" in output and read_summary(Path("run"))["test_duplicates"] == 30
    assert run_evaluate("run", "a.npz")["training_samples"] == 400
    assert "--test" in invoke_expecting_error("train", "a.npz", "--model", "run")


def test_run_stored_by_the_first_release_keeps_its_split():
    shutil.copytree(RELEASED_RUN, "run")
    shutil.copy("run/table.csv", ".")
    shutil.copy("run/model.safetensors", ".")
    expected = json.loads(Path("run/expected.json").read_text())
    rows = run_predict("run", "table.csv")
    labels = [line.rpartition(",")[2] for line in Path("table.csv").read_text().split()]
    accuracy = np.mean([rows[number - 1]["label"] == labels[number] for number in expected["test_ids"]])
    result = run_evaluate("run", "table.csv")
    assert (result["samples"], result["accuracy"]) == (12, accuracy)
    assert run_evaluate("model.safetensors", "table.csv") == result
    assert "sample_id numbers the rows" in invoke_expecting_error("train", "table.csv", "--model", "run")
    options = "--seed", 1, "--lr", 0, "--epochs", 1, "--keep-column", "sample_id"
    for name, model in ("a", "run"), ("b", "model.safetensors"):
        invoke_cli("train", "table.csv", "--model", model, *options, "--out", name)
        assert read_summary(Path(name))["test_loss"] == result["loss"]
    for _ in range(2):
        invoke_cli("train", "--resume", "run")
        assert read_summary(Path("run"))["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-4)
        val_losses = [float(row["val_loss"]) for row in read_metrics(Path("run"))]
        assert val_losses == pytest.approx(expected["val_loss"], rel=1e-4)


def test_class_counts_and_baselines_are_printed():
    y = np.where(np.arange(1000) % 20, "usual", "rare")
    np.savez("a.npz", x=np.random.default_rng(0).normal(size=(1000, 3)), y=y)
    result = invoke_cli("train", "a.npz", "--epochs", 3, "--out", "run")
    assert "rare (40), usual (760)" in result.stderr
    assert "accuracy 95.00% (190 of 200), balanced accuracy 50.00%, majority baseline 95.00%" in result.stdout
    assert read_summary(Path("run"))["test_balanced_accuracy"] == 0.5
    assert run_evaluate("run", "a.npz")["balanced_accuracy"] == 0.5


def test_regression_metrics_equal_those_of_evaluate():
    x = np.random.default_rng(0).normal(size=(100, 3))
    np.savez("a.npz", x=x, y=x[:, 0])
    np.savez("constant.npz", x=x + 1, y=np.full(100, 0.1))
    invoke_cli("train", "a.npz", "--epochs", 1, "--out", "run")
    expected = fc.load("run/model.safetensors").evaluate(x + 1, np.full(100, 0.1))
    assert {name: run_evaluate("run", "constant.npz")[name] for name in expected} == pytest.approx(expected)
    assert expected["r2"] == 0


def test_output_directory_shadows_no_preset_or_named_set(monkeypatch, npz_path):
    monkeypatch.setattr("fastconv.data.load.fetch_named_set", lambda name, reading: npz_path)
    for output_directory in "mlp", "mnist", "other":
        invoke_cli("train", "mnist", "--model", "mlp", "--epochs", 1, "--out", output_directory)
        assert Path(output_directory, "model.safetensors").read_bytes() == Path("mlp/model.safetensors").read_bytes()
    invoke_cli("train", "--resume", "mnist")


@pytest.mark.parametrize("scale", ["unit", "16-bit", "standardised"])
def test_image_files_are_converted_to_model_scale_or_rejected(scale):
    x, y = make_stripes(150)
    x_16_bit = x.astype(np.uint16) * 257
    samples = {"unit": x / 255, "16-bit": x_16_bit, "standardised": x / 70 - 1}[scale]
    np.savez("a.npz", x=samples, y=y)
    invoke_cli("train", "a.npz", "--model", "mlp", "--epochs", 1, "--out", "run")
    if scale != "unit":
        directory = write_class_directories(Path("bytes"), x[:3], y[:3])
        assert "8-bit pixels" in invoke_expecting_error("predict", "run", directory)
    if scale != "standardised":
        rows = run_predict("run", write_class_directories(Path("files"), x_16_bit if scale == "16-bit" else x, y))
        order = [int(Path(row["input"]).stem) for row in rows]
        expected = fc.load("run/model.safetensors").predict_proba(samples[order])
        np.testing.assert_allclose([float(row["confidence"]) for row in rows], expected.max(1), atol=1e-4)


def test_inverted_images_are_converted():
    data = fc.load_data()
    np.savez("a.npz", x=data.train.x[::10], y=data.train.y[::10])
    invoke_cli("train", "a.npz", "--epochs", 2, "--out", "run")
    x = data.test.x[::40, 0]
    y = data.test.y[::40]
    write_class_directories(Path("plain"), x, y)
    write_class_directories(Path("mixed"), np.where(np.arange(50)[:, None, None] % 5, x, 255 - x), y)
    assert "inverted 10 of 50 images" in invoke_cli("predict", "run", "mixed").stderr
    assert run_evaluate("run", "mixed") == run_evaluate("run", "plain")
    for name, images in ("dark", data.test.x[::10]), ("light", 255 - data.test.x[::10]):
        np.savez(f"{name}.npz", x_train=images, y_train=data.test.y[::10], x_test=x, y_test=y)
        invoke_cli("train", f"{name}.npz", "--model", "run", "--epochs", 1, "--validation-split", 0.2, "--out", name)
        invoke_cli("train", "--resume", name)
    assert read_summary(Path("light"))["test_loss"] == read_summary(Path("dark"))["test_loss"]


def test_normalise_composes_with_an_onnx_files_scaling():
    onnx = pytest.importorskip("onnx")
    x, y = make_stripes(30)
    model = fc.Sequential([fc.Flatten(), fc.Dense(3)], (1, 12, 12), seed=0, preprocessing=fc.Preprocessing(3.0, -0.4))
    model.export("m.onnx")
    stripped = onnx.load("m.onnx")
    del stripped.metadata_props[:]
    onnx.save(stripped, "m.onnx")
    np.savez("a.npz", x=x, y=y)
    expected = model.evaluate(x / 255, y)["loss"]
    assert run_evaluate("m.onnx", "a.npz", "--normalise", "0,255")["loss"] == pytest.approx(expected, rel=1e-4)
    assert "--normalise 0,255" in invoke_expecting_error("evaluate", "m.onnx", "a.npz")


def test_fine_tuning_on_other_label_columns():
    x = np.random.default_rng(0).normal(size=(200, 2))
    np.savetxt("a.csv", np.c_[x, x > 0, x < 1], "%g", ",", header="p,q,a,b,c,d", comments="")
    column_options = "--label-column", "a", "--label-column", "b", "--ignore-column", "c", "--ignore-column", "d"
    invoke_cli("train", "a.csv", *column_options, "--out", "run")
    invoke_cli("train", "a.csv", "--label-column", "c", "--label-column", "d", "--model", "run", "--out", "tuned")
    Path("new.csv").write_text("q,p\n2,-2\n")
    assert [run_predict(name, "new.csv")[0]["label"] for name in ("run", "tuned")] == ["b", "c"]


def test_table_columns_match_a_dataframes_by_name():
    pandas = pytest.importorskip("pandas")
    x = pandas.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["P", "Q"])
    y = np.where(x.P > 0, "high", "low")
    model = fc.models.for_data(None, x, y)[1]
    model.fit(x, y)
    model.save("m.safetensors")
    x[["Q", "P"]].assign(label=y).to_csv("a.csv", index=False)
    assert [row["label"] for row in run_predict("m.safetensors", "a.csv")] == model.predict(x).tolist()
    assert run_evaluate("m.safetensors", "a.csv")["accuracy"] == model.evaluate(x, y)["accuracy"]
    invoke_cli("train", "a.csv", "--out", "run")
    assert (fc.load("run/model.safetensors").predict(x) == y).mean() > 0.95


@pytest.mark.parametrize("shape", [(144,), (12, 12, 1), (12, 12, 3)])
def test_dense_model_takes_image_files_and_arrays(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 12, 12, 3 if shape[-1] == 3 else 1), np.uint8)
    model = fc.Sequential([fc.Flatten(), fc.Dense(3)], shape, seed=0, preprocessing=fc.Preprocessing(0.01))
    model.save("m.safetensors")
    x = pixels.reshape(4, *shape)
    np.save("x.npy", x)
    for source in write_class_directories(Path("files"), pixels.squeeze(), np.zeros(4, int)), "x.npy":
        confidences = [float(row["confidence"]) for row in run_predict("m.safetensors", source)]
        np.testing.assert_allclose(confidences, model.predict_proba(x).max(1), atol=1e-4)
    assert run_evaluate("m.safetensors", "files")["loss"] == pytest.approx(model.evaluate(x, [0] * 4)["loss"])
