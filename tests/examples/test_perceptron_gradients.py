"""One SGD step of a multilayer perceptron against the textbook back-propagation formulas."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import fastconv as fc


class Activation(NamedTuple):
    layer_classes: list[type]
    function: Callable
    derivative: Callable  # in terms of the function's output


ACTIVATIONS = {
    "logistic": Activation([fc.Sigmoid], lambda x: 1 / (1 + np.exp(-x)), lambda y: y * (1 - y)),
    "tanh": Activation([fc.Tanh], np.tanh, lambda y: 1 - y**2),
    "identity": Activation([], lambda x: x, np.ones_like),
}


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize("hidden_name", ["logistic", "tanh"])
@pytest.mark.parametrize("output_name, output_count", [("logistic", 1), ("logistic", 3), ("tanh", 3), ("identity", 2)])
def test_sgd_step_matches_analytic_gradients(batch_size, hidden_name, output_name, output_count):
    rng = np.random.default_rng(0)
    x0 = rng.normal(size=(batch_size, 4))
    targets = rng.uniform(0.1, 0.9, (batch_size, output_count))
    hidden = ACTIVATIONS[hidden_name]
    output = ACTIVATIONS[output_name]
    layers = []
    for name, units, activation in ("first", 6, hidden), ("second", 5, hidden), ("third", output_count, output):
        layers += [fc.Dense(units, name=name), *(layer_class() for layer_class in activation.layer_classes)]
    model = fc.Sequential(layers, (4,), seed=0, loss="half_squared", task="regression")
    initial_weights = model.state_dict()
    w1, b1, w2, b2, w3, b3 = (value.astype(float) for value in initial_weights.values())

    x1 = hidden.function(x0 @ w1.T + b1)
    x2 = hidden.function(x1 @ w2.T + b2)
    y = output.function(x2 @ w3.T + b3)
    # The gradients with respect to each layer's pre-activation.
    grad3 = (y - targets) * output.derivative(y)
    grad2 = grad3 @ w3 * hidden.derivative(x2)
    grad1 = grad2 @ w2 * hidden.derivative(x1)

    logs = model.train_on_batch(x0, targets, optimizer=fc.SGD(lr=1.0))
    assert logs["loss"] == pytest.approx(((y - targets) ** 2).sum() / 2 / batch_size, rel=1e-4)
    updates = {key: initial_weights[key] - value for key, value in model.state_dict().items()}
    for name, grad, x in ("first", grad1, x0), ("second", grad2, x1), ("third", grad3, x2):
        np.testing.assert_allclose(updates[f"{name}.bias"], grad.mean(0), rtol=1e-4, atol=3e-7)
        np.testing.assert_allclose(updates[f"{name}.weight"], grad.T @ x / batch_size, rtol=1e-4, atol=3e-7)
