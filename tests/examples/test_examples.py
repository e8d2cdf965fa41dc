"""Each example runs in this process. The test of examples/NAME.py is test_NAME."""

import runpy
import sys

import numpy as np
import pytest
from PIL import Image
from scipy import signal

from tests.interpreter import ROOT

EXAMPLES_DIRECTORY = ROOT / "examples"


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])


def load_example(name, run_name=None):
    """The example's globals. With run_name="__main__", it runs as a script first."""
    return runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name=run_name)


def run_example(name, *arguments, **options):
    return load_example(name)["main"](*arguments, **options)


def has_content(image_path):
    with Image.open(image_path) as image:
        return np.array(image.convert("L")).std() > 10


def test_every_example_is_tested_and_listed():
    names = [file.stem for file in EXAMPLES_DIRECTORY.glob("*.py")]
    assert names and [name for name in names if f"test_{name}" not in globals()] == []
    index = (EXAMPLES_DIRECTORY / "README.md").read_text()
    assert [name for name in names if f"({name}.py)" not in index] == []


def test_mnist():
    assert load_example("mnist", "__main__")["accuracy"] > 0.97


def test_custom_layer():
    script = load_example("custom_layer", "__main__")
    model = script["loaded_model"]
    test = script["data"].test
    assert model.evaluate(test.x, test.y)["accuracy"] > 0.96
    assert np.abs(model.state_dict()["2.weight"] - 0.25).max() > 0.05


def test_paper_training():
    error = run_example("paper_training", epochs=2)
    distorted_error = run_example("paper_training", distort=True, epochs=2)
    assert error < 0.08 and distorted_error < 0.08 and error != distorted_error


def test_rbf_codes():
    results = run_example("rbf_codes")
    assert len(results) == 4 and has_content("rbf_codes.png")
    for name, result in results.items():
        assert result["error"] < 0.035
        assert result["centre_change"] > 0.01 if "trainable" in name else result["centre_change"] == 0


def test_rejection():
    results = run_example("rejection")
    for result in results.values():
        assert 0.005 < result["error"] < 0.035 and 0 < result["rate_at_target"] < 0.3
        assert 0.02 < result["digits"] < 0.08  # the validation threshold generalises
    by_distance = results["RBF, distance"]
    assert by_distance["blank"] == 1 and by_distance["scrambled"] > 0.5
    assert by_distance["noise"] > max(0.9, results["softmax, gap"]["noise"])
    assert has_content("rejection.png")


def test_rejection_loads_clothing_from_path():
    clothes = np.arange(4 * 28 * 28).astype(np.uint8).reshape(4, 1, 28, 28)
    np.savez("clothes.npz", x_train=clothes[:2], y_train=[0, 1], x_test=clothes[2:], y_test=[0, 1])
    non_characters = load_example("rejection")["make_non_characters"](clothes, "clothes.npz")
    np.testing.assert_array_equal(non_characters["clothing"], clothes[2:])


def test_read_strings():
    results = run_example("read_strings")
    assert results["character_accuracy"] >= 0.95 and results["string_accuracy"] > 0.8 and results["difference"] < 1e-4
    assert has_content("read_strings.png")


@pytest.mark.parametrize(
    "predicted, expected_distance", [("12345", 0), ("12945", 1), ("1345", 1), ("23456", 2), ("", 5)]
)
def test_strings_are_scored_by_edit_distance(predicted, expected_distance):
    assert load_example("read_strings")["compute_edit_distance"](predicted, "12345") == expected_distance


def test_perceptron():
    results = run_example("perceptron")
    np.testing.assert_allclose(results["xor"], [0, 1, 1, 0], atol=0.1)
    assert results["binary"] > 0.94 and results["multiclass"] > 0.89 and results["r2"] > 0.995


def test_textbook():
    assert run_example("textbook") > 0.94 and has_content("textbook.png")


def test_weight_sharing(capsys):
    weight_counts, results = run_example("weight_sharing")
    assert weight_counts == {"dense": 10**12, "local": 10**8, "shared": 10**4}
    totals = [line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("total")]
    assert totals == ["1,000,000,000,000", "100,000,000", "10,000"]
    assert [result["weight_count"] for result in results.values()] == [512 * 28 * 28, 512 * 7 * 7, 8 * 7 * 7]
    assert all(result["accuracy"] > 0.94 for result in results.values())


def test_time_delay():
    accuracies = run_example("time_delay")
    assert accuracies["tdnn"] > max(0.95, accuracies["mlp"] + 0.2)


def test_time_delay_on_gunpoint(test_data_directory):
    assert run_example("time_delay", test_data_directory / "gunpoint")["tdnn"] > 0.95


def test_faces():
    assert run_example("faces") > 0.9


def test_faces_on_photographs(test_data_directory):
    assert run_example("faces", test_data_directory / "faces") > 0.9


def test_gabor():
    results = run_example("gabor")
    assert [name for name, result in results.items() if result["equals_bank"]] == ["Gabor, frozen"]
    assert results["Gabor, frozen"]["accuracy"] > max(0.95, results["random, frozen"]["accuracy"])
    assert results["Gabor, trained"]["accuracy"] > 0.95 and has_content("gabor.png")


def test_temporal_coherence():
    results = run_example("temporal_coherence")
    baseline, regularized = results["shifted"]
    assert len(baseline) == 5 and (regularized > baseline + 0.1).all()
    baseline, regularized = results["centred"]
    assert regularized.mean() > baseline.mean() > 0.7


# A positive pair, a negative pair within the margin, and a negative pair beyond it.
@pytest.mark.parametrize("is_consecutive, std", [(1, 1.0), (0, 0.1), (0, 1.0)])
def test_coherence_loss_gradient_matches_finite_differences(is_consecutive, std):
    function = load_example("temporal_coherence")["CoherenceLoss"].function.py_func
    output = np.random.default_rng(0).normal(0, std, 74)
    target = np.zeros(74)
    target[3] = 1
    target[10] = is_consecutive
    gradient = np.zeros(74)
    function(output, target, gradient)
    steps = 1e-5 * np.eye(74)
    upper_losses = [function(output + step, target, np.zeros(74)) for step in steps]
    lower_losses = [function(output - step, target, np.zeros(74)) for step in steps]
    np.testing.assert_allclose(gradient, np.subtract(upper_losses, lower_losses) / 2e-5, atol=1e-6)


def test_neocognitron():
    shifted = run_example("neocognitron")["shifted"]
    assert shifted["neocognitron"] > max(0.8, shifted["templates"] + 0.3)


def test_filter_in_njit():
    example = load_example("filter_in_njit")
    expected, actual = example["main"](step_count=5)
    for _ in range(5):
        expected = signal.correlate2d(expected, example["STENCIL"], "same")
    np.testing.assert_allclose(actual, expected, atol=1e-3)  # values are in 0..255
    assert has_content("diffusion.png")
