import pytest

from fastconv import graph as g
from fastconv.errors import FastconvError, LimitError


def test_nodes_are_in_topological_order_and_a_shared_layer_is_listed_once():
    source = g.Input((3,))
    shared = g.Dense(3, name="shared")
    first = shared(source)
    second = shared(first)
    total = g.Add()(second, source)
    graph = g.Graph(total)
    assert graph.nodes == [source, first, second, total]
    assert list(graph.layers) == ["shared", "1"]
    assert list(graph.parameters) == ["shared.weight", "shared.bias"]


def test_several_inputs_must_be_listed():
    left = g.Input((3,))
    right = g.Input((3,))
    total = g.Add()(left, right)
    assert g.Graph(total, inputs=[right, left]).inputs == (right, left)
    with pytest.raises(FastconvError, match="exactly one Input"):
        g.Graph(total)


def test_trainable_parameters_exclude_frozen_layers_and_running_statistics():
    graph = g.Graph(g.BatchNorm()(g.Dense(2, trainable=False)(g.Input((3,)))))
    assert list(graph.get_trainable_parameters()) == ["1.weight", "1.bias"]


def test_duplicate_layer_name_is_rejected():
    with pytest.raises(FastconvError, match="two layers are named 'x'"):
        g.Graph(g.Tanh(name="x")(g.ReLU(name="x")(g.Input((3,)))))


def test_node_limit_counts_each_use_of_a_layer():
    layer = g.ReLU()
    x = g.Input((3,))
    for _ in range(g.MAX_NODES):
        x = layer(x)
    assert len(g.Graph(x).nodes) == g.MAX_NODES + 1
    with pytest.raises(LimitError, match="at most"):
        g.Graph(layer(x))
