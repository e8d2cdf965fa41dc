"""Blocks that are composed from several layers: broadcasts, tied and frozen parameters, and saved activations."""

import numpy as np
import pytest

from fastconv import graph as g
from fastconv.errors import ShapeError
from fastconv.executor import Predictor
from tests.executor.batches import make_samples
from tests.executor.test_gradients import check_graph
from tests.random_graphs import LAYER_CASES, build_graph, make_random_graph

SHAPE = (18, 5, 4)


def test_random_graphs_cover_every_layer():
    graphs = map(make_random_graph, range(len(g.LAYERS)))
    assert {type(layer) for graph in graphs for layer in graph.layers.values()} == set(g.LAYERS.values())


@pytest.mark.parametrize("layer_type", [g.Add, g.Subtract, g.Multiply])
@pytest.mark.parametrize(
    "shapes",
    [(SHAPE, (18,)), ((18, 1, 1), SHAPE), (SHAPE, (1, 5, 4)), ((18, 5, 1), (1, 1, 4), (1,)), ((18,), (1,))],
    ids=str,
)
def test_broadcast(layer_type, shapes, strategy):
    x = g.Input((7,))
    operands = [g.Reshape(shape)(g.Dense(int(np.prod(shape)))(x)) for shape in shapes]
    check_graph(build_graph(layer_type()(operands)), 17, 19)


@pytest.mark.parametrize("shapes", [(SHAPE, (4,)), (SHAPE, (18, 5)), (SHAPE, (18, 2, 4))], ids=str)
def test_shapes_that_do_not_broadcast_are_rejected(shapes):
    with pytest.raises(ShapeError, match="equal, or broadcast"):
        g.Multiply()(list(map(g.Input, shapes)))


@pytest.mark.parametrize("activation_type", [g.SiLU, g.ReLU6, g.ELU])
@pytest.mark.parametrize("pooling_type", [g.MaxPool2D, g.AvgPool2D])
def test_activation_before_pooling(activation_type, pooling_type, strategy):
    x = g.Conv2D(5, 3)(g.Input((2, 8, 6)))
    check_graph(build_graph(pooling_type(2)(activation_type()(x))), 17, 19)


def test_tied_weight_of_a_convolution_and_its_transpose(strategy):
    encoder = g.Conv2D(5, 3, stride=2)
    decoder = g.ConvTranspose2D(3, 3, stride=2)
    output = decoder(g.Tanh()(encoder(g.Input((3, 7, 9)))))
    decoder.tie_parameter("weight", encoder.parameters["weight"])
    check_graph(build_graph(output), 17, 19)


@pytest.mark.parametrize("role", ["weight", "bias"])
@pytest.mark.parametrize("case", ["Conv2D-3x3", "ConvTranspose2D", "BatchNorm", "GroupNorm", "LayerNorm", "ScaleShift"])
def test_parameter_frozen_alone(case, role, strategy):
    graph = LAYER_CASES[case]()
    graph.parameters[f"1.{role}"].trainable = False
    assert f"1.{role}" not in graph.get_trainable_parameters()
    check_graph(graph, 17, 19)


@pytest.mark.parametrize(
    "case", ["ConvTranspose2D-large", "ConvTranspose2D-overlapping", "GroupNorm-wide", "Upsample2D-bilinear"]
)
def test_prediction_is_independent_of_the_batch(case):
    graph = LAYER_CASES[case]()
    x, _ = make_samples(graph, 64, False)
    predictor = Predictor(graph, g.Preprocessing())
    np.testing.assert_array_equal(predictor(x, 1)[:1], predictor(x[:1], 1))
