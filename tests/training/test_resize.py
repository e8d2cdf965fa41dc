import numpy as np
import pytest

import fastconv as fc
from tests.reference import compute_outputs


def make_model(*head):
    return fc.Sequential([fc.Conv2D(4, 3, stride=2, padding="same"), fc.BatchNorm(), *head], (2, 8, 8), seed=0)


def test_resized_copy_has_the_weights_and_classes_and_trains_apart():
    model = make_model(fc.AdaptiveAvgPool2D(2), fc.Flatten(), fc.Dense(2))
    x = np.random.default_rng(0).normal(size=(8, 2, 13, 10)).astype(np.float32)
    labels = np.array(["cat", "dog"] * 4)
    model.fit(x[:, :, :8, :8], labels, epochs=1)
    state = model.state_dict()
    resized = model.resize((2, 13, 10))
    np.testing.assert_equal(resized.state_dict(), state)
    np.testing.assert_allclose(resized(x), compute_outputs(resized.graph, x), atol=1e-5)
    assert (resized.classes, resized.loss, resized.input_shape) == (["cat", "dog"], model.loss, (2, 13, 10))
    resized.fit(x, labels, epochs=1)
    np.testing.assert_equal(model.state_dict(), state)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 16, 16), r"layer 3: Dense.*\(2, 64\)"), ((3, 8, 8), "keeps the channels"), ((2, 8), "rank")],
)
def test_shape_that_the_graph_cannot_take_is_rejected(shape, message):
    with pytest.raises(fc.ShapeError, match=message):
        make_model(fc.Flatten(), fc.Dense(2)).resize(shape)


def test_freezing_one_parameter_takes_effect_in_the_next_step():
    model = make_model(fc.GlobalAvgPool2D(), fc.Dense(2))
    x = np.random.default_rng(0).normal(size=(4, 2, 8, 8))
    model.train_on_batch(x, [0, 1, 0, 1])
    model.layers[-1].parameters["weight"].trainable = False
    state = model.state_dict()
    model.train_on_batch(x, [0, 1, 0, 1])
    assert [key for key, value in model.state_dict().items() if np.array_equal(value, state[key])] == ["3.weight"]


def test_flat_model_takes_grey_images_but_not_colour_ones():
    model = fc.Sequential([fc.Dense(2)], (48,), seed=0)
    x = np.random.default_rng(0).normal(size=(2, 48))
    np.testing.assert_array_equal(model(x.reshape(2, 1, 6, 8)), model(x))
    with pytest.raises(fc.ShapeError, match="channels first or last"):
        model(x.reshape(2, 3, 4, 4))
