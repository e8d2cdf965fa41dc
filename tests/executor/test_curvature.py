"""SDLM's curvature and step, against the paper's rules written out in NumPy."""

import numpy as np
import pytest

from fastconv import graph as g
from fastconv.errors import FastconvError
from fastconv.executor import OptimizerConfig, Trainer
from tests import reference
from tests.executor.batches import assert_close, make_batches, make_samples
from tests.kernels.reference import NO_PADDING, compute_convolution
from tests.random_graphs import build_graph

WINDOW = {"stride": (1, 1), "padding": NO_PADDING, "dilation": (1, 1), "groups": 1}
CONNECTIONS = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]], bool)


def build_chain(shape, *layers):
    x = g.Input(shape)
    for layer in layers:
        x = layer(x)
    return build_graph(x)


def estimate_curvature(graph, loss, x, targets):
    trainer = Trainer(graph, g.Preprocessing(), g.Loss(loss), OptimizerConfig("sdlm"), len(x))
    trainer.estimate_curvature(x, targets, make_batches(len(x), len(x)))
    return trainer


def apply_scaled_tanh(a):
    """The activation, and the square of its derivative."""
    return 1.7159 * np.tanh(2 * a / 3), (1.7159 * 2 / 3 / np.cosh(2 * a / 3) ** 2) ** 2


def compute_lenet_curvature(weights, x):
    """h_a = f'(a)^2 sum(w^2 h_next), and each weight sums h_a x^2 over the connections that share it."""
    w1, b1, scale, b2, w3, b3, w4, b4 = (np.asarray(value, np.float64) for value in weights)
    scale = scale[:, None, None]
    y1, slope1 = apply_scaled_tanh(compute_convolution(x, w1, np.zeros, **WINDOW)[0] + b1[:, None, None])
    sums = y1.reshape(len(x), 3, 5, 2, 5, 2).sum(axis=(3, 5))
    y2, slope2 = apply_scaled_tanh(sums * scale + b2[:, None, None])
    a3 = compute_convolution(y2, w3, np.zeros, **WINDOW, connections=CONNECTIONS)[0] + b3[:, None, None]
    y3, slope3 = apply_scaled_tanh(a3)
    flat = y3.reshape(len(x), -1)
    h4 = 2 * apply_scaled_tanh(flat @ w4.T + b4)[1]  # a squared distance has the second derivative 2
    h3 = slope3 * (h4 @ w4**2).reshape(y3.shape)
    _, h_y2, h_w3, _ = compute_convolution(y2**2, w3**2, lambda shape: h3, **WINDOW, connections=CONNECTIONS)
    h2 = slope2 * h_y2
    h1 = slope1 * (h2 * scale**2).repeat(2, 2).repeat(2, 3)
    h_w1 = compute_convolution(x**2, w1**2, lambda shape: h1, **WINDOW)[2]
    axes = 0, 2, 3
    totals = h_w1, h1.sum(axes), (h2 * sums**2).sum(axes), h2.sum(axes), h_w3, h3.sum(axes), h4.T @ flat**2, h4.sum(0)
    return [total / len(x) for total in totals]


def test_lenet_curvature_scales_the_step(strategy):
    sparse = g.Conv2D(4, 3, connections=[np.flatnonzero(row).tolist() for row in CONNECTIONS])
    features = g.Conv2D(3, 3), g.ScaledTanh(), g.Subsample2D(), g.ScaledTanh(), sparse, g.ScaledTanh()
    graph = build_chain((1, 12, 12), *features, g.Flatten(), g.Dense(5), g.ScaledTanh(), g.RBF(3))
    x, y = make_samples(graph, 9, has_labels=True)
    batches = make_batches(9, 9)
    parameters = graph.get_trainable_parameters()
    before = {key: parameter.value.copy() for key, parameter in parameters.items()}
    trainer = estimate_curvature(graph, "rbf_mse", x, y)
    gradients = trainer.compute_gradients(x, y, batches)
    state = trainer.get_state()
    trainer.run_steps(x, y, batches, [0.01])
    for key, expected in zip(parameters, compute_lenet_curvature(before.values(), x), strict=True):
        assert_close(state[f"{key}.curvature"], expected)
        assert_close(before[key] - parameters[key].value, 0.01 * gradients[key] / (0.02 + expected), tolerance=1e-3)


def test_curvature_through_frozen_norm_dropout_and_pooling(strategy):
    """Each output depends on a bias through separate pixels, so the squared Jacobian is easy to write out."""
    layers = g.Conv2D(3, 1), g.BatchNorm(trainable=False), g.Dropout(0.4), g.AvgPool2D(2)
    graph = build_chain((2, 4, 4), *layers)
    x, targets = make_samples(graph, 9)
    state = estimate_curvature(graph, "half_squared", x, targets).get_state()

    prefix = g.Graph(graph.nodes[3])
    parameters = reference.get_parameters(prefix)
    base, shifted = (
        reference.evaluate_graph(prefix, [x], parameters | {"0.bias": parameters["0.bias"] + step}, np.arange(9))[0]
        for step in (0, 1)
    )
    assert_close(state["0.bias.curvature"], (((shifted - base) / 4) ** 2).sum((2, 3)).mean(0))


def test_layer_before_all_weights_needs_no_curvature_rule():
    graph = build_chain((4,), g.Softmax(), g.Dense(2))
    state = estimate_curvature(graph, "half_squared", *make_samples(graph, 4)).get_state()
    assert_close(state["1.bias.curvature"], np.ones(2))


@pytest.mark.parametrize("make_layer", [g.Softmax, g.BatchNorm])
def test_layer_without_a_curvature_rule_is_rejected(make_layer):
    graph = build_chain((4,), g.Dense(3), make_layer(), g.Dense(2))
    with pytest.raises(FastconvError, match=f"SDLM has no curvature for .*{make_layer.__name__}"):
        estimate_curvature(graph, "mse", *make_samples(graph, 4))


@pytest.mark.parametrize("loss", ["l1", "huber", "nll", "focal", "dice", "contrastive"])
def test_loss_without_a_curvature_is_rejected(loss):
    graph = build_chain((4,), g.Dense(2))
    with pytest.raises(FastconvError, match=f"SDLM has no curvature for the {loss} loss"):
        estimate_curvature(graph, loss, *make_samples(graph, 4, has_labels=True))
