"""Outputs, losses and gradients against NumPy and its finite differences, and against PyTorch where it is installed."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from numba import njit

from fastconv import graph as g
from fastconv.compiler import batch_gemm, update
from fastconv.compiler.lowering import conv_winograd
from fastconv.compiler.lowering.conv_base import Convolution
from fastconv.executor import OptimizerConfig, Predictor, Trainer, compute_sample_losses
from fastconv.graph.losses import SigmoidFocalLoss
from fastconv.microkernels import winograd
from tests import reference
from tests.executor.batches import assert_close, make_batches, make_samples
from tests.layer_table import LAYER_TABLE, LayerRow, torch
from tests.random_graphs import LAYER_CASES, build_graph, make_random_graph

HALF_SQUARED = g.Loss("half_squared")


def check_graph(graph, sample_count, batch_size, loss=HALF_SQUARED, has_labels=False, threads=1, targets=None):
    x, random_targets = make_samples(graph, sample_count, has_labels)
    targets = random_targets if targets is None else targets
    outputs = Predictor(graph, g.Preprocessing())(x, threads)
    expected_outputs = reference.compute_outputs(graph, x)
    assert_close(outputs, expected_outputs)
    expected_losses = reference.compute_losses(loss, graph.output.layer, expected_outputs, targets)
    assert_close(compute_sample_losses(graph, loss, outputs, targets)[0], expected_losses)

    batches = make_batches(sample_count, batch_size)
    random_keys = batches.random_keys[0, :sample_count]
    trainer = Trainer(graph, g.Preprocessing(), loss, OptimizerConfig(), batch_size, threads=threads)
    gradients = trainer.compute_gradients(x, targets, batches)
    assert gradients.keys() == graph.get_trainable_parameters().keys()

    def compute_mean_loss(parameters):
        (y,) = reference.evaluate_graph(graph, [x.astype(np.float64)], parameters, random_keys)
        return reference.compute_losses(loss, graph.output.layer, y, targets).mean()

    reference.assert_matches_finite_differences(gradients, reference.get_parameters(graph), compute_mean_loss)
    if torch:
        expected = reference.compute_torch_gradients(graph, loss, x, targets, random_keys)
        max_gradient = max(np.abs(gradient).max() for gradient in expected.values())
        for key, gradient in gradients.items():
            assert_close(gradient, expected[key], scale=0.05 * max_gradient)


@pytest.mark.parametrize("case", LAYER_CASES)
def test_every_layer(case, strategy):
    check_graph(LAYER_CASES[case](), sample_count=17, batch_size=19)


@pytest.mark.parametrize("strategy", ["nhwc", "winograd"], indirect=True)
@pytest.mark.parametrize("case", [case for case in LAYER_CASES if case.startswith(("Conv", "Dense", "Locally"))])
def test_gemms_over_the_batch(case, strategy, batch_gemms, monkeypatch):
    monkeypatch.setattr(Convolution, "is_weight_large", True)
    monkeypatch.setattr(batch_gemm, "MIN_ROW_COUNT", 10**6)
    monkeypatch.setattr(conv_winograd, "MIN_ROW_COUNT", 10**6)
    monkeypatch.setattr(update, "SLICE_BYTES", 0)
    check_graph(LAYER_CASES[case](), sample_count=13, batch_size=14)


@pytest.mark.parametrize("seed", range(12))
def test_shards_of_several_micro_batches(seed, strategy, batch_gemms):
    check_graph(make_random_graph(seed), sample_count=35, batch_size=37, threads=2)


@pytest.mark.parametrize("seed", range(len(g.LAYERS)))
def test_random_graphs(seed, strategy, maximal_parallelism):
    sample_count, empty_count, threads = np.random.default_rng(seed).integers([4, 0, 1], [40, 4, 4]).tolist()
    check_graph(make_random_graph(seed), sample_count, sample_count + empty_count, threads=threads)


@pytest.mark.parametrize("batch_size", [1, 2, 50])
@pytest.mark.parametrize("case", ["Conv2D-3x3", "Conv2D-strided", "Dense", "MaxPool2D"])
def test_default_strategy(case, batch_size):
    check_graph(LAYER_CASES[case](), batch_size, batch_size)


def test_shared_weights_at_batch_size_one():
    shared = g.Dense(21)
    check_graph(build_graph(shared(g.Tanh()(shared(g.Input((21,)))))), 1, 1)


def test_dropout_on_a_shared_value_and_a_shared_gradient(strategy):
    x = g.Tanh()(g.Conv2D(5, 3)(g.Input((2, 6, 7))))
    check_graph(build_graph(g.Add()(g.Dropout(0.4)(x), g.Dropout(0.2)(x), x)), 17, 19)


@dataclass(eq=False)
class GatedProjection(g.CustomLayer):
    """(C, T) -> (units, T): tanh(weight @ x) * gain."""

    units: int

    def output_shape(self, shape):
        return self.units, shape[1]

    def declare(self, shape):
        shapes = {"weight": (self.units, shape[0]), "gain": (shape[1],)}
        return {role: g.Parameter(size, lambda rng, size: rng.uniform(0.2, 0.8, size)) for role, size in shapes.items()}

    @staticmethod
    @njit
    def forward(x, y, weight, gain):
        for n, unit, t in np.ndindex(y.shape):
            total = 0.0
            for channel in range(x.shape[1]):
                total += weight[unit, channel] * x[n, channel, t]
            y[n, unit, t] = np.tanh(total) * gain[t]

    @staticmethod
    @njit
    def backward(x, y, dy, dx, weight, gain, weight_grad, gain_grad):
        for n, unit, t in np.ndindex(y.shape):
            activation = y[n, unit, t] / gain[t]
            gain_grad[t] += dy[n, unit, t] * activation
            dy[n, unit, t] *= gain[t] * (1 - activation**2)
            for channel in range(x.shape[1]):
                weight_grad[unit, channel] += dy[n, unit, t] * x[n, channel, t]
                dx[n, channel, t] += dy[n, unit, t] * weight[unit, channel]


@pytest.mark.parametrize("is_trainable", [True, False])
def test_custom_layer(is_trainable, strategy, monkeypatch):
    """The layer is used twice, changes the shape, reads its own output, and overwrites dy."""
    row = LayerRow(
        lambda call: np.tanh(call.weight @ call.x) * call.parameters["gain"],
        lambda call: (call.weight @ call.x).tanh() * call.parameters["gain"],
        {},
    )
    monkeypatch.setitem(LAYER_TABLE, GatedProjection, row)
    layer = GatedProjection(5, trainable=is_trainable)
    x = g.Conv1D(3, 2)(g.Input((2, 8)))
    check_graph(build_graph(g.Add()(g.LeakyReLU(0.1)(layer(x)), layer(g.Tanh()(x)), g.Conv1D(5, 1)(x))), 17, 19)


LOSS_CASES = [
    *(g.Loss(name) for name in g.LOSSES if name != "contrastive"),
    *(g.Loss(name, label_smoothing=0.1) for name in g.LOSSES[:2]),
    g.Loss("rbf_map", j=4.0),
    g.Loss("huber", delta=0.3),
    g.Loss("focal", gamma=0.5),
    SigmoidFocalLoss("focal"),
    SigmoidFocalLoss("focal", gamma=0.5, alpha=0.25),
    g.Loss("dice", smooth=0),
]


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("output_layer_type", [g.Dense, g.RBF])
@pytest.mark.parametrize("output_count", [1, 3, 37])
@pytest.mark.parametrize("loss", LOSS_CASES, ids=lambda loss: loss.name)
def test_every_loss(loss, output_count, output_layer_type, has_labels):
    if output_count == 1 and loss.name in ("cross_entropy", "focal") and not loss.applies_sigmoid:
        output_count = 2  # with one output it is zero
    check_graph(build_graph(output_layer_type(output_count)(g.Dense(4)(g.Input((5,))))), 7, 7, loss, has_labels)


@pytest.mark.parametrize("loss", [g.Loss("dice"), SigmoidFocalLoss("focal"), g.Loss("l1")], ids=lambda loss: loss.name)
def test_loss_of_images(loss, strategy):
    check_graph(build_graph(g.Conv2D(2, 3)(g.Input((3, 7, 9)))), 17, 19, loss)


@pytest.mark.parametrize("output_count", [1, 3, 37])
def test_contrastive_loss(output_count, strategy):
    graph = build_graph(g.Dense(output_count)(g.Input((5,))))
    x, _ = make_samples(graph, 17)
    labels = np.arange(17) % 2
    outputs = reference.compute_outputs(graph, x)
    distances = np.linalg.norm(outputs, axis=1)
    loss = g.Loss("contrastive", margin=distances.mean())
    losses, is_correct = compute_sample_losses(graph, loss, outputs, labels)
    assert_close(losses, reference.compute_losses(loss, None, outputs, labels))
    np.testing.assert_array_equal(is_correct, (distances < loss.margin / 2) == labels)
    check_graph(graph, 17, 19, loss, targets=labels)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize("loss_type", [g.Loss, SigmoidFocalLoss])
def test_focal_loss_of_large_logits(loss_type, gamma):
    """Each sample is one logit row. A saturated output has the gradient of the cross-entropy if wrong, else none."""
    loss = loss_type("focal", gamma=gamma)
    logits = np.array([[1e4, -1e4, -50], [-200, 200, -1e6], [-90, -1e30, 90]], np.float32)
    labels = np.array([0, 0, 1])
    graph = build_graph(g.Dense(3, bias=False)(g.Input((3,))))
    graph.parameters["0.weight"].value = logits.T
    expected_losses = reference.compute_losses(loss, None, logits.astype(np.float64), labels)
    np.testing.assert_allclose(compute_sample_losses(graph, loss, logits, labels)[0], expected_losses, 1e-6, 1e-12)
    trainer = Trainer(graph, g.Preprocessing(), loss, OptimizerConfig(), 3)
    gradient = trainer.compute_gradients(np.eye(3, dtype=np.float32), labels, make_batches(3, 3))["0.weight"]
    assert_close(gradient.T, ((logits > 0) - np.eye(3)[labels]) / (9 if loss.applies_sigmoid else 3))


@pytest.mark.parametrize("name, targets", [("contrastive", np.array([0, 1])), ("l1", np.zeros((2, 3), np.float32))])
def test_gradient_is_zero_at_a_distance_of_zero(name, targets):
    graph = build_graph(g.Dense(3)(g.Input((2,))))
    graph.parameters["0.bias"].value = np.zeros(3)
    trainer = Trainer(graph, g.Preprocessing(), g.Loss(name), OptimizerConfig(), 2)
    gradients = trainer.compute_gradients(np.zeros((2, 2), np.float32), targets, make_batches(2, 2))
    np.testing.assert_array_equal(gradients["0.bias"], 0)


def test_winograd_across_chunks(strategy):
    x = g.Input((3, 21, 26))
    for layer in g.Conv2D(20, 3, padding=1), g.ReLU(), g.Conv2D(130, 3), g.Tanh(), g.Conv2D(9, 5, padding=(1, 3)):
        x = layer(x)
    check_graph(build_graph(x), 5, 5)


@pytest.mark.parametrize("sub_kernel_size", winograd.KERNEL_SIZES)
@pytest.mark.parametrize(
    "make_layer, shape",
    [
        (partial(g.Conv2D, 11, 7, padding=3), (19, 14)),
        (partial(g.Conv2D, 40, (6, 2), padding=((0, 4), (3, 1))), (9, 30)),
        (partial(g.Conv2D, 9, 7, stride=2, padding=2), (22, 17)),
        (partial(g.Conv2D, 9, 2, stride=3), (13, 12)),
        (partial(g.Conv1D, 20, 9, padding="same"), (700,)),
        (partial(g.Conv1D, 5, 7, stride=2, padding=1), (41,)),
    ],
)
@pytest.mark.parametrize("strategy", ["winograd"], indirect=True)
def test_winograd_with_sub_kernels(make_layer, shape, sub_kernel_size, strategy, monkeypatch):
    monkeypatch.setattr(winograd, "KERNEL_SIZES", (sub_kernel_size,))
    layer = make_layer()
    check_graph(build_graph(layer(type(layer)(13, 1)(g.Input((2, *shape))))), 5, 5)
