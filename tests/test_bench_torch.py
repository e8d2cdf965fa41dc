"""The PyTorch engine of bench/ runs the same nets as fastconv."""

import numpy as np
import pytest

import fastconv as fc
from bench import nets
from bench.engines import make_random_samples
from fastconv import graph as g

torch = pytest.importorskip("torch")

from bench.engines.torch import convert_graph  # noqa: E402


def copy_parameters(graph, module):
    """Copy the parameters of `graph` into `module`, its conversion."""
    for index, node in enumerate(graph.nodes[1:]):
        state = {role: torch.tensor(parameter.value) for role, parameter in node.layer.parameters.items()}
        module.get_submodule(f"layer{index}").load_state_dict(state)


@pytest.mark.parametrize(
    "net", ["resnet18:32", "mobilenet_v2:32", "mobilenet-v3-small:32", "efficientnet_b0:32", "preset/convnet"]
)
def test_outputs_match_fastconv_and_backward_pass_runs(net):
    graph = nets.build_graph(net)
    rng = np.random.default_rng(0)
    for layer in graph.layers.values():
        if isinstance(layer, g.BatchNorm):  # a zero weight would hide a residual branch, and a small bias ReLU6's limit
            layer.parameters["weight"].value = rng.uniform(0.5, 1, layer.parameters["weight"].shape)
            layer.parameters["bias"].value = rng.normal(0, 2, layer.parameters["bias"].shape)
    module = convert_graph(graph)
    copy_parameters(graph, module)
    x, _ = make_random_samples(graph, 2)

    expected = fc.Model(graph.input, graph.output)(x)
    actual = module.eval()(torch.from_numpy(x)).detach().numpy()
    assert actual.shape == (2, 10)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())

    module.train()(torch.from_numpy(x)).sum().backward()  # raises if an in-place operation overwrote a saved tensor
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
