import numpy as np
import pytest

import fastconv as fc


def test_stored_preset_names_are_stable():
    expected = ["lenet5", "lenet-relu", "textbook", "mlp", "convnet", "vgg", "resnet8", "tdnn"]
    assert list(fc.models.PRESETS) == expected
    assert [build_preset().notes["preset"] for build_preset in fc.models.PRESETS.values()] == expected


def test_lenet5_matches_paper_architecture(capsys):
    model = fc.models.lenet5()
    model.summary()
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in capsys.readouterr().out.splitlines()}
    assert [rows[name] for name in ("input", "C1", "S2", "C3", "S4", "C5", "F6", "output", "total")] == [
        "1 x 32 x 32",
        "Conv2D 6 x 28 x 28 156 122,304",
        "Subsample2D 6 x 14 x 14 12 5,880",
        "Conv2D 16 x 10 x 10 1,516 151,600",
        "Subsample2D 16 x 5 x 5 32 2,000",
        "Conv2D 120 x 1 x 1 48,120 48,120",
        "Dense 84 10,164 10,164",
        "RBF 10 fixed 840",
        "60,000 340,908",
    ]
    preprocessed = model.activations(np.full((1, 28, 28), 255, np.uint8), model.input)[0, 0]
    expected = np.pad(np.full((28, 28), 1.175), 2, constant_values=-0.1)
    np.testing.assert_allclose(preprocessed, expected, atol=1e-6)


def test_paper_initialisation_is_bounded_by_fan_in():
    weights = fc.models.lenet5(init="paper").state_dict()
    for key, fan_in in ("C1.weight", 25), ("C5.weight", 400), ("F6.weight", 120):
        assert 0.95 < abs(weights[key]).max() * fan_in / 2.4 <= 1.000001


@pytest.mark.parametrize("name", fc.models.PRESETS)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 33, 47), (2, 128, 100)])
def test_presets_adapt_to_shape_and_classes(name, shape):
    shape = shape[:2] if name == "tdnn" else shape
    model = fc.models.PRESETS[name](shape, 13)
    assert (model.input_shape, model.output_shape) == (shape, (13,))
    assert model.recipe and model.loss


@pytest.mark.parametrize("name", fc.models.PRESETS)
def test_every_preset_learns(name):
    rng = np.random.default_rng(0)
    y = np.arange(160) % 2
    stripes = np.sin(np.arange(12) * (0.7 + 1.5 * y[:, None]))[:, None, None, :]
    x = (128 + 90 * stripes + rng.normal(0, 9, (160, 1, 12, 12))).clip(0, 255).astype(np.uint8)
    x = x[:, 0] if name == "tdnn" else x
    labels = np.array(["wide", "fine"])[y]
    model = fc.models.for_data(name, x[:128], labels[:128])[1]
    model.fit(x[:128], labels[:128], epochs=12)
    assert model.evaluate(x[128:], labels[128:])["accuracy"] > 0.95


def test_lenet5_learns_digits():
    data = fc.load_data()
    model = fc.models.lenet5()
    model.fit(data.train.x, data.train.y, epochs=2)
    assert model.evaluate(data.test.x, data.test.y)["accuracy"] > 0.95


@pytest.mark.parametrize(
    "shape, expected",
    [
        ((1, 28, 28), "lenet5"),
        ((1, 8, 8), "convnet"),
        ((3, 32, 32), "vgg"),
        ((1, 64, 64), "vgg"),
        ((2, 90), "tdnn"),
        ((7,), "mlp"),
    ],
)
def test_preset_is_selected_by_input_shape(shape, expected):
    x = np.random.default_rng(0).integers(0, 256, (40, *shape), dtype=np.uint8)
    name, model = fc.models.for_data(None, x, np.arange(40) % 4 + 1, "multiclass", 0)
    assert (name, model.classes, model.input_shape) == (expected, [1, 2, 3, 4], shape)
    assert model.recipe.epochs > fc.models.RECIPES[name].epochs and model.recipe.batch_size == 16


def test_regression_fits_large_targets():
    x = np.random.default_rng(0).normal(1000, 50, (300, 4))
    y = 3e5 + 1e3 * (x[:, 0] - x[:, 1])
    model = fc.models.for_data(None, x, y)[1]
    model.fit(x, y, epochs=20)
    assert model.evaluate(x, y)["r2"] > 0.99


@pytest.mark.parametrize("name", ["lenet5", "vgg"])
def test_regression_disables_augmentation(name):
    x = np.zeros((8, 1, 28, 28), np.uint8)
    assert fc.models.for_data(name, x, np.arange(8) % 2)[1].recipe.augmentation.shift
    assert fc.models.for_data(name, x, np.linspace(0, 1, 8))[1].recipe.augmentation is None


def test_lenet5_supports_multilabel_targets():
    x = np.zeros((8, 1, 28, 28), np.uint8)
    y = np.ones((8, 3), int)
    model = fc.models.for_data("lenet5", x, y)[1]
    model.fit(x, y, epochs=5)
    assert model.task == "multilabel" and (model.predict(x) == y).all()


def test_invalid_arguments_are_rejected():
    with pytest.raises(fc.ShapeError, match="try mlp or tdnn"):
        fc.models.vgg((20,))
    with pytest.raises(fc.FastconvError, match="must be one of lenet5"):
        fc.models.for_data("alexnet", np.zeros((2, 3)), [0, 1])
    with pytest.raises(fc.FastconvError, match="two classes or more"):
        fc.models.for_data(None, np.zeros((2, 3)), [1, 1])
