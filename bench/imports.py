"""Compare imported torchvision classifiers with PyTorch: python -m bench.imports [NAME ...].

For each net: the outputs through `from_torch` and through a default ONNX export, and one step of SGD that is copied
back. Errors are relative to the largest output, and to the largest change that the step makes to any parameter.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torchvision

import fastconv as fc

NETS = (
    *("resnet18", "resnet50", "resnext50_32x4d", "regnet_x_400mf", "regnet_y_400mf", "densenet121"),
    *("squeezenet1_0", "squeezenet1_1", "shufflenet_v2_x1_0", "mnasnet1_0", "mobilenet_v2"),
    *("mobilenet_v3_small", "mobilenet_v3_large", "efficientnet_b0", "efficientnet_v2_s"),
    *("vgg11", "vgg11_bn", "alexnet", "convnext_tiny"),
)
CLASS_COUNT = 10
BATCH_SIZE = 8
LEARNING_RATE = 0.1


class StepErrors(NamedTuple):
    """Against the same step in float64, in PyTorch. Running statistics are relative to their own largest value."""

    parameters: float
    torch_parameters: float  # of PyTorch's own float32 step
    statistics: float


def make_module(name: str, shape: tuple[int, ...]) -> torch.nn.Module:
    """With running statistics that fit its activations, and batch-norm weights that are not constant."""
    torch.manual_seed(0)
    module = torchvision.models.get_model(name, num_classes=CLASS_COUNT)
    norms = {child: child.momentum for child in module.modules() if isinstance(child, torch.nn.BatchNorm2d)}
    with torch.no_grad():
        for norm in norms:
            norm.weight.uniform_(0.5, 1.0)
            norm.bias.uniform_(-0.2, 0.2)
            norm.momentum = 1.0
        module(torch.randn(BATCH_SIZE, *shape))
    for norm, momentum in norms.items():
        norm.momentum = momentum
    return module


def compute_output_error(model: fc.Model, module: torch.nn.Module) -> float:
    x = torch.randn(BATCH_SIZE, *model.input_shape)
    with torch.no_grad():
        expected = module.eval()(x).numpy()
    return float(np.abs(model(x.numpy()) - expected).max() / np.abs(expected).max())


def import_through_onnx(module: torch.nn.Module, shape: tuple[int, ...]) -> fc.Model:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.onnx"
        torch.onnx.export(module.eval(), (torch.zeros(1, *shape),), path, verbose=False)
        return fc.load(path)


def _take_torch_step(module: torch.nn.Module, x: torch.Tensor, labels: torch.Tensor) -> torch.nn.Module:
    module = copy.deepcopy(module).to(x.dtype).train()
    for child in module.modules():
        if isinstance(child, torch.nn.Dropout | torchvision.ops.StochasticDepth):
            child.p = 0.0
    torch.nn.functional.cross_entropy(module(x), labels).backward()
    torch.optim.SGD(module.parameters(), LEARNING_RATE).step()
    return module


def _find_max_difference(tensors: list[torch.Tensor], others: list[torch.Tensor]) -> float:
    differences = ((tensor - other).abs().max().item() for tensor, other in zip(tensors, others, strict=True))
    return max(differences, default=0.0)


def compute_step_errors(model: fc.Model, module: torch.nn.Module) -> StepErrors:
    """Dropout and stochastic depth are off on both sides, since their random numbers differ."""
    x = torch.randn(BATCH_SIZE, *model.input_shape)
    labels = torch.arange(BATCH_SIZE) % CLASS_COUNT
    reference = _take_torch_step(module, x.double(), labels)
    expected = list(reference.parameters())
    max_change = _find_max_difference(list(module.parameters()), expected)
    torch_error = _find_max_difference(list(_take_torch_step(module, x, labels).parameters()), expected)
    for layer in model.layers:
        if isinstance(layer, fc.Dropout | fc.DropPath):
            layer.rate = 0.0
    model.train_on_batch(x.numpy(), labels.numpy(), optimizer=fc.SGD(LEARNING_RATE), loss="cross_entropy")
    model.copy_to(module)
    buffers = zip(module.buffers(), reference.buffers(), strict=True)
    statistics_error = max((((a - b).abs().max() / max(1, b.abs().max())).item() for a, b in buffers), default=0.0)
    error = _find_max_difference(list(module.parameters()), expected)
    return StepErrors(error / max_change, torch_error / max_change, statistics_error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NETS, metavar="NAME")
    parser.add_argument("--size", type=int, default=128, help="the height and width of the samples")
    arguments = parser.parse_args()
    shape = (3, arguments.size, arguments.size)
    print("| Net | `from_torch` | ONNX | One step | PyTorch's own step | Running statistics |\n|" + "---|" * 6)
    for name in arguments.names:
        module = make_module(name, shape)
        model = fc.from_torch(module, shape)
        assert model.state_dict().keys() == module.state_dict().keys()
        errors = [compute_output_error(imported, module) for imported in (model, import_through_onnx(module, shape))]
        errors += compute_step_errors(model, module)
        print(f"| {name} | {' | '.join(f'{error:.0e}' for error in errors)} |", flush=True)


if __name__ == "__main__":
    main()
