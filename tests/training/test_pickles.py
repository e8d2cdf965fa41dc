"""Pickles of release 0.1.0. They store module paths, class names and attribute names."""

import pickle
from pathlib import Path

import numpy as np
import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures" / "pickles-1"


@pytest.fixture(scope="module")
def expected():
    with np.load(FIXTURES / "expected.npz") as arrays:
        return dict(arrays)


def load_pickle(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["preset", "fit", "train_on_batch"])
def test_released_model_predicts_and_trains(name, expected):
    model = load_pickle(name)
    x = expected["images"]
    y = expected["labels"] if model.classes == ["a", "b", "c"] else np.arange(len(x)) % 3
    np.testing.assert_allclose(model(x), expected[f"{name}_outputs"], atol=1e-5)
    np.testing.assert_array_equal(model.predict(x), expected[f"{name}_predictions"])
    losses = model.fit(x, y, epochs=20)["loss"]
    assert losses[-1] < losses[0]
    assert model.train_on_batch(x, y)["loss"] < losses[0]


def test_released_recipe_and_history_are_readable():
    recipe = load_pickle("preset").recipe
    assert recipe.to_dict()["schedule"]["name"] == "one_cycle"
    history = load_pickle("fit").history
    assert history["epoch"] == [1, 2] and history.samples_seen == 36 and history.images_per_second > 0
    assert history.recipe.to_dict()["optimizer"]["momentum"] == 0.9


@pytest.mark.parametrize("name, target", [("classifier", "labels"), ("regressor", "values")])
def test_released_estimator_predicts_and_trains(name, target, expected):
    pytest.importorskip("sklearn")
    estimator = load_pickle(name)
    x = expected["features"]
    y = expected[target]
    np.testing.assert_allclose(estimator.model_(x), expected[f"{name}_outputs"], atol=1e-5)
    if name == "classifier":
        np.testing.assert_array_equal(estimator.predict(x), expected["classifier_predictions"])
    else:
        np.testing.assert_allclose(estimator.predict(x), expected["regressor_predictions"], atol=1e-5)
    assert estimator.set_params(epochs=30, schedule="constant").fit(x, y).score(x, y) > 0.9
