"""PyTorch: eager, channels-last or compiled. Several ranks use DistributedDataParallel over gloo."""

import os
import socket
from collections import Counter

import torch
from torch import nn

from bench import nets
from bench.engines import evaluate_graph, get_padding, make_random_samples, make_step_loop
from fastconv import graph as g

IN_PLACE_ACTIVATIONS = {
    g.ReLU: nn.ReLU,
    g.ReLU6: nn.ReLU6,
    g.Hardsigmoid: nn.Hardsigmoid,
    g.Hardswish: nn.Hardswish,
    g.SiLU: nn.SiLU,
}


class Lambda(nn.Module):
    """A module that computes function(*inputs, *weights)."""

    def __init__(self, function, *weights, trainable=True):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(nn.Parameter(torch.tensor(weight), trainable) for weight in weights)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


def _convert_conv(node):
    layer = node.layer
    padding = get_padding(node)
    is_symmetric = all(before == after for before, after in padding)
    conv_class = nn.Conv1d if layer.rank == 1 else nn.Conv2d
    conv = conv_class(
        in_channels=node.inputs[0].shape[0],
        out_channels=layer.filters,
        kernel_size=layer.kernel_size,
        stride=layer.stride,
        padding=[before for before, _ in padding] if is_symmetric else 0,
        dilation=layer.dilation,
        groups=layer.groups,
        bias=layer.bias,
    )
    if (mask := layer.parameters["weight"].mask) is not None:
        nn.utils.parametrize.register_parametrization(conv, "weight", Lambda(torch.mul, mask, trainable=False))
    if is_symmetric:
        return conv
    flat_padding = [size for pair in reversed(padding) for size in pair]
    return nn.Sequential(Lambda(lambda x: nn.functional.pad(x, flat_padding)), conv)


def _apply_subsampling(x, weight, bias):
    return torch.addcmul(bias[:, None, None], nn.functional.avg_pool2d(x, 2), 4 * weight[:, None, None])


def _compute_rbf_logits(x, centres):
    """Negated squared distances to the centres, for cross-entropy."""
    return 2 * x @ centres.T - x.square().sum(1, keepdim=True) - centres.square().sum(1)


def _convert_node(node, is_only_consumer):
    """`is_only_consumer` is whether no other node reads the first input, which may then be overwritten."""
    layer = node.layer
    input_shape = node.inputs[0].shape
    if activation_class := IN_PLACE_ACTIVATIONS.get(type(layer)):
        return activation_class(inplace=is_only_consumer)
    match layer:
        case g.Conv1D() | g.Conv2D():
            return _convert_conv(node)
        case g.Dense():
            return nn.Linear(input_shape[0], layer.units, layer.bias)
        case g.pooling.WindowPooling():
            pooling_class = getattr(nn, type(layer).__name__.replace("D", "d"))
            return pooling_class(layer.kernel_size, layer.stride, [before for before, _ in get_padding(node)])
        case g.pooling.GlobalPooling():
            reduce = torch.amax if layer.is_max else torch.mean
            return Lambda(lambda x: reduce(x, (2, 3)[: layer.rank]))
        case g.AdaptiveAvgPool2D():
            return nn.AdaptiveAvgPool2d(node.shape[1:])
        case g.Subsample2D():
            return Lambda(_apply_subsampling, *(parameter.value for parameter in layer.parameters.values()))
        case g.RBF():
            return Lambda(_compute_rbf_logits, layer.parameters["centres"].value, trainable=False)
        case g.BatchNorm():
            return (nn.BatchNorm2d if len(input_shape) == 3 else nn.BatchNorm1d)(input_shape[0])
        case g.ScaledTanh():
            return Lambda(lambda x: layer.amplitude * torch.tanh(layer.slope * x))
        case g.Dropout():
            return nn.Dropout(layer.rate)
        case g.Add():
            # As in torchvision's ResNet. Batch norm's backward pass does not read its output.
            is_in_place = is_only_consumer and isinstance(node.inputs[0].layer, g.BatchNorm)
            return Lambda(torch.Tensor.add_ if is_in_place else torch.add)
        case g.Multiply():
            return Lambda(torch.mul)
    return {g.Tanh: nn.Tanh, g.Sigmoid: nn.Sigmoid, g.Flatten: nn.Flatten}[type(layer)]()


def convert_graph(graph):
    """Generate straight-line code with torch.fx, so that graph traversal adds nothing to PyTorch's time."""
    fx_graph = torch.fx.Graph()
    modules = {}
    consumer_counts = Counter(source for node in graph.nodes for source in node.inputs)

    def add_module_call(node, inputs):
        name = f"layer{len(modules)}"
        modules[name] = _convert_node(node, consumer_counts[node.inputs[0]] == 1)
        return fx_graph.call_module(name, tuple(inputs))

    fx_graph.output(evaluate_graph(graph, fx_graph.placeholder("x"), add_module_call))
    return torch.fx.GraphModule(modules, fx_graph)


def _wrap_distributed(model):
    from mpi4py import MPI

    if not torch.distributed.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
        store = torch.distributed.FileStore(os.environ["BENCH_JOB"] + ".store")
        comm = MPI.COMM_WORLD
        torch.distributed.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.size)
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def make_runner(case, mode, thread_count):
    torch.set_num_threads(thread_count)
    torch.compiler.reset()
    graph = nets.build_graph(case.net)
    model = convert_graph(graph)
    x, y = map(torch.from_numpy, make_random_samples(graph, case.batch_size // case.rank_count))
    if mode != "eager" and x.ndim == 4:
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    maybe_compile = torch.compile if mode == "compiled" else lambda function: function
    if case.task == "predict":
        forward = maybe_compile(model.eval())
        return torch.inference_mode()(make_step_loop(lambda: forward(x), case.batch_size))

    if case.rank_count > 1:
        model = _wrap_distributed(model)
    if case.optimizer == "adam":
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)
    compute_loss = maybe_compile(lambda x, y: nn.functional.cross_entropy(model(x), y))

    def run_step():
        optimizer.zero_grad()
        compute_loss(x, y).backward()
        optimizer.step()

    return make_step_loop(run_step, case.batch_size)
