"""Keras' and PyTorch's habits work, or get a hint."""

import numpy as np
import pytest

import fastconv as fc
from fastconv.errors import FastconvError
from fastconv.graph.keywords import ACTIVATIONS

X = np.random.default_rng(0).normal(size=(4, 1, 8, 8)).astype(np.float32)


def make_keras_style_model():
    layers = [
        fc.Input((1, 8, 8)),
        fc.Conv2D(filters=4, kernel_size=(3, 3), strides=1, padding="SAME", use_bias=False, activation="tanh"),
        fc.MaxPool2D(pool_size=(2, 2), strides=None),
        fc.Flatten(),
        fc.Dense(5, activation=fc.LeakyReLU(alpha=0.3)),
        fc.Dense(3, activation="softmax", name="head"),
    ]
    return fc.Sequential(layers, seed=0)


def test_keras_keywords_build_the_explicit_model():
    features = [fc.Conv2D(4, 3, padding="same", bias=False), fc.Tanh(), fc.MaxPool2D(2), fc.Flatten()]
    head = [fc.Dense(5), fc.LeakyReLU(0.3), fc.Dense(3, name="head"), fc.Softmax()]
    expected = fc.Sequential(features + head, (1, 8, 8), seed=0)
    model = make_keras_style_model()
    assert [(type(layer), layer.config()) for layer in model.layers] == [
        (type(layer), layer.config()) for layer in expected.layers
    ]
    np.testing.assert_array_equal(model(X), expected(X))


def test_attached_activation_is_applied_once_in_every_copy(tmp_path):
    model = make_keras_style_model()
    model.save(tmp_path / "model.safetensors")
    copies = fc.load(tmp_path / "model.safetensors"), fc.Sequential(model.layers, (1, 8, 8)), model.resize((1, 8, 8))
    for other in copies:
        np.testing.assert_array_equal(other(X), model(X))
    np.testing.assert_allclose(model.slide_over((1, 8, 8))(X)[:, :, 0, 0], model(X), atol=1e-6)
    assert list(map(type, model.with_head(2).layers)) == list(map(type, model.layers))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_name_selects_a_layer(name):
    node = fc.Dense(2, activation=name)(fc.Input((2,)))
    assert type(node.layer).__name__.lower() == {"swish": "silu", "hard_silu": "hardswish"}.get(
        name, name.replace("_", "")
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fc.Conv2D(8, 3, input_shape=(28, 28, 1)), "input_shape, channels first, to fc.Sequential"),
        (lambda: fc.Conv2D(1, 32, 3), r"Conv2D\(filters, kernel_size\).*infers its input's size"),
        (lambda: fc.Dense(in_features=3, out_features=2), "infers its input's size"),
        (lambda: fc.BatchNorm(64), "infers its input's size"),
        (lambda: fc.Dense(4, kernel_regularizer="l2"), "weight_decay"),
        (lambda: fc.Dense(4, activation="selu"), "activation must be one of .*relu.*not 'selu'"),
        (lambda: fc.Dense(unit=4), "did you mean units"),
        (lambda: fc.MaxPool2D(kernel_size=2, pool_size=2), "kernel_size twice"),
        (lambda: fc.Upsample2D(size=2), "scale_factor for a factor"),
        (lambda: fc.Conv2D(4, 3, padding="causal"), "1-D layer"),
        (lambda: fc.Conv2D(4, 3, padding="reflect"), "padding_mode='reflect'"),
        (lambda: fc.Sequential([fc.Dense(2)]), "input_shape="),
    ],
)
def test_foreign_argument_gets_a_hint(build, message):
    with pytest.raises(FastconvError, match=message):
        build()


def test_foreign_name_gets_a_hint():
    with pytest.raises(AttributeError, match="use MaxPool2D"):
        fc.MaxPooling2D  # noqa: B018
    with pytest.raises(AttributeError, match="pass optimizer and loss to fit"):
        make_keras_style_model().compile(optimizer="adam")
