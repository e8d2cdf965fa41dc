import subprocess
import sys
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest

from fastconv import graph as g
from fastconv.errors import FastconvError, ShapeError
from fastconv.graph.layer import LAYER_SCHEMAS, register_layer


@pytest.fixture
def restore_registry():
    with patch.dict(g.LAYERS), patch.dict(LAYER_SCHEMAS):
        yield


def test_graph_package_imports_neither_numba_nor_onnx():
    code = "import sys, fastconv.graph; assert not {'numba', 'onnx'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", g.LAYERS)
def test_registered_layer_is_exported(name):
    assert getattr(g, name) is g.LAYERS[name]


@pytest.mark.parametrize("settings", [{}, {"size": "old_size"}, {"size": "size", "alias": "size"}])
def test_registration_requires_one_stored_key_for_each_field(settings, restore_registry):
    @dataclass(eq=False)
    class Trial(g.Layer):
        size: int

    with pytest.raises(TypeError, match=r"'Trial'.*fields are \['name', 'size', 'trainable'\]"):
        register_layer("Trial", settings)(Trial)


def test_registration_rejects_a_duplicate_type_tag(restore_registry):
    class Trial(g.Layer):
        pass

    with pytest.raises(TypeError, match="'ReLU' is already registered"):
        register_layer("ReLU")(Trial)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: g.Dense(0), "units .* not 0"),
        (lambda: g.Dense(2, name=""), "name .* not ''"),
        (lambda: g.Dense(2, bias="no"), "bias .* not 'no'"),
        (lambda: g.Dense(2, init="glorot"), "init .* not 'glorot'"),
        (lambda: g.Dropout(1.5), "rate .* not 1.5"),
        (lambda: g.Conv2D(4, (3, 3, 3)), r"kernel_size .* not \(3, 3, 3\)"),
        (lambda: g.Conv2D(4, 3, padding="full"), "padding .* not 'full'"),
        (lambda: g.Conv2D(4, 3, groups=3), "groups=3 must divide filters=4"),
        (lambda: g.Conv2D(2, 3, groups=2, connections=[[0], [1]]), "groups=2 or connections"),
        (lambda: g.Conv2D(2, 3, connections=[[0, 0], [1]]), r"connections .* not \[\[0, 0\], \[1\]\]"),
        (lambda: g.Conv2D(2, 3, connections=[[0], [-1]]), "connections .* not -1"),
        (lambda: g.Loss("mse", label_smoothing=0.1), "label_smoothing=0.1 .* not mse"),
        (lambda: g.Augmentation(scale=2), "scale .* not 2"),
        (lambda: g.ReLU()(np.zeros(3)), "ReLU .* not on ndarray"),
    ],
)
def test_invalid_argument_error_names_the_parameter_and_its_value(construct, message):
    with pytest.raises(FastconvError, match=message):
        construct()


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (g.Dense(2), [(3, 4)], r"\(3, 4\): .* put Flatten\(\) before it"),
        (g.Conv2D(2, 3), [(3, 4)], r"expected samples of \(channels, height, width\)"),
        (g.Conv1D(2, 3, dilation=2), [(3, 4)], "spans 5 positions, and the padded input has only 4"),
        (g.Conv1D(1, 1, connections=[[3]]), [(3, 4)], "channel index 3, but there are only 3"),
        (g.MaxPool1D(2, padding=2), [(3, 4)], r"padding=\(\(2, 2\),\) must be smaller than kernel_size=\(2,\)"),
        (g.Pad(1), [(3,)], "padding=1 needs samples of"),
        (g.RBF(2, np.zeros((2, 5))), [(3,)], "5 features, not 3"),
        (g.Add(), [(3,), (4,)], r"\(3,\) and \(4,\): the shapes must be equal"),
        (g.Add(), [(3,)], "two or more inputs, not 1"),
        (g.Concat(), [(3, 4), (3, 5)], "only in their first axis"),
    ],
)
def test_incompatible_input_raises_shape_error(layer, shapes, message):
    with pytest.raises(ShapeError, match=message):
        layer([g.Input(shape) for shape in shapes])


def test_boolean_connection_table_equals_index_lists():
    table = np.array([[True, False, True], [False, True, False]])
    assert g.Conv2D(2, 3, connections=table).connections == ((0, 2), (1,))
    assert g.Conv2D(2, 3, connections=[[2, 0], [1]]).connections == ((0, 2), (1,))
