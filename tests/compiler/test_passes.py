"""What each pass does to the IR. The executor's tests check the numbers."""

import pytest

from fastconv import graph as g
from fastconv.compiler.parameter_layout import ParameterLayout
from fastconv.compiler.pipeline import run_passes
from fastconv.compiler.program import iterate_calls
from fastconv.compiler.request import CompileRequest, ExecutionMode, InputConfig, InputSpec, LossConfig
from fastconv.compiler.tensor import Layout
from fastconv.errors import FastconvError
from fastconv.runtime.cpu import LANES

SHAPE = 2, 6, 6


def apply_layers(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


def compile_output(output, mode=ExecutionMode.TRAIN, layout=Layout.HWCN):
    """Returns the operations, and the (layer, stage) of each call of the step."""
    graph = g.Graph(output)
    inputs = (InputConfig(InputSpec("float32", SHAPE, (72, 36, 6, 1))),)
    losses = () if mode is ExecutionMode.PREDICT else (LossConfig(g.Loss("mse"), output.layer, False),)
    function, program = run_passes(
        CompileRequest(graph, ParameterLayout(graph), inputs, LANES, mode, losses), layout, LANES
    )
    return function.operations, {call.label for call in iterate_calls(program.step)}


def test_inference_fuses_batch_norm_and_relu_and_drops_dropout():
    output = apply_layers(g.Input(SHAPE), g.Conv2D(3, 3), g.BatchNorm(), g.ReLU(), g.Dropout())
    _, labels = compile_output(output, ExecutionMode.PREDICT)
    assert {layer for layer, _ in labels} == {"input", "0 Conv2D", "output"}


def test_training_fuses_relu_into_both_neighbours():
    _, labels = compile_output(apply_layers(g.Input(SHAPE), g.Conv2D(3, 3), g.BatchNorm(), g.ReLU(), g.MaxPool2D()))
    assert {layer for layer, _ in labels} == {"input", "0 Conv2D", "1 BatchNorm", "3 MaxPool2D", "loss"}


def test_value_with_two_uses_is_neither_fused_nor_overwritten():
    x = g.Conv2D(3, 3)(g.Input(SHAPE))
    operations, labels = compile_output(g.Add()(g.ReLU()(x), x))
    (relu,) = (operation for operation in operations if operation.title == "1 ReLU")
    assert ("1 ReLU", "forward") in labels
    assert relu.dst.ref.buffer is not relu.src.ref.buffer


def test_frozen_prefix_has_no_backward_pass():
    layers = g.Conv2D(3, 3, trainable=False), g.Tanh(), g.Conv2D(3, 1)
    _, labels = compile_output(apply_layers(g.Input(SHAPE), *layers))
    assert {label for label in labels if label.stage not in ("forward", "update")} == {
        ("2 Conv2D", "weight gradient"),
        ("loss", "backward"),
    }


@pytest.mark.parametrize("layout, expected", [(Layout.NHWC, []), (Layout.HWCN, [Layout.HWCN, Layout.NHWC])])
def test_reorders_are_inserted_only_where_layouts_differ(layout, expected):
    output = apply_layers(g.Input(SHAPE), g.Conv2D(3, 1), g.Softmax())
    operations, _ = compile_output(output, ExecutionMode.PREDICT, layout)
    assert [operation.dst.layout for operation in operations if type(operation).__name__ == "Reorder"] == expected


def test_layer_without_a_lowering_is_rejected():
    class Unknown(g.Layer):
        pass

    with pytest.raises(FastconvError, match="Unknown cannot run"):
        compile_output(Unknown()(g.Input(SHAPE)), ExecutionMode.PREDICT)
