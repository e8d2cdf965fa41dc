"""The benchmarked nets. Each is defined once as a fastconv graph, which every peer's engine translates."""

import math
import random

from fastconv import graph as g
from fastconv.errors import ShapeError
from fastconv.graph.weighted import Conv


def _build_sequential(input_shape, *layers):
    node = g.Input(input_shape)
    for layer in layers:
        node = layer(node)
    return g.Graph(node)


def _make_head(activation, *hidden_sizes):
    hidden_layers = [layer for size in hidden_sizes for layer in (g.Dense(size), activation())]
    return [g.Flatten(), *hidden_layers, g.Dense(10)]


def _make_conv_relu(filters, kernel_size=3, **conv_options):
    return [g.Conv2D(filters, kernel_size, **conv_options), g.ReLU()]


def _build_lenet(image_size, activation, pooling):
    features = [layer for filters in (6, 16) for layer in (g.Conv2D(filters, 5), activation(), pooling(2))]
    return _build_sequential((1, image_size, image_size), *features, *_make_head(activation, 120, 84))


def _build_convnet():
    features = [*_make_conv_relu(32), g.MaxPool2D(2), *_make_conv_relu(64), g.MaxPool2D(2)]
    return _build_sequential((1, 28, 28), *features, *_make_head(g.ReLU))


def _build_wide():
    features = [*_make_conv_relu(32), *_make_conv_relu(64), g.MaxPool2D(2)]
    return _build_sequential((1, 28, 28), *features, *_make_head(g.ReLU, 128))


def _build_vgg():
    features = []
    for filters in 32, 64, 128:
        features += [*_make_conv_relu(filters, padding=1), *_make_conv_relu(filters, padding=1), g.MaxPool2D(2)]
    return _build_sequential((3, 32, 32), *features, *_make_head(g.ReLU))


def _build_separable():
    features = _make_conv_relu(32, padding=1)
    for channels, filters, stride in (32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2):
        features += _make_conv_relu(channels, padding=1, stride=stride, groups=channels)
        features += _make_conv_relu(filters, 1)
    return _build_sequential((3, 32, 32), *features, g.GlobalAvgPool2D(), g.Dense(10))


def _build_photos():
    features = []
    for filters in 16, 32, 64, 64:
        features += [*_make_conv_relu(filters, padding=1), g.MaxPool2D(2)]
    return _build_sequential((3, 128, 128), *features, *_make_head(g.ReLU, 128))


def _build_random(seed):
    rng = random.Random(seed)
    while True:
        activation = rng.choice((g.ReLU, g.ReLU, g.Tanh))
        features = []
        for depth in range(rng.randint(2, 5)):
            kernel_size = rng.randint(1, 7)
            stride = rng.choice((1, 1, 2))
            filters = rng.randrange(5, 24 * (depth + 1), 2)
            padding = rng.choice((0, kernel_size // 2))
            features += [g.Conv2D(filters, kernel_size, stride=stride, padding=padding), activation()]
            if stride == 1 and rng.random() < 0.6:
                features.append(rng.choice((g.MaxPool2D, g.AvgPool2D))(2))
        input_shape = rng.choice((1, 3)), rng.randint(20, 64), rng.randint(20, 64)
        hidden_sizes = [rng.randrange(33, 200, 2)] * rng.randint(0, 1)
        try:
            return _build_sequential(input_shape, *features, *_make_head(activation, *hidden_sizes))
        except ShapeError:  # a window is larger than its input
            continue


GRAPH_BUILDERS = {
    "mlp": lambda: _build_sequential((1, 28, 28), *_make_head(g.Tanh, 300, 100)),
    "lenet-tanh": lambda: _build_lenet(32, g.Tanh, g.AvgPool2D),
    "lenet-relu": lambda: _build_lenet(28, g.ReLU, g.MaxPool2D),
    "convnet": _build_convnet,
    "wide": _build_wide,
    "vgg": _build_vgg,
    "separable": _build_separable,
    "photos": _build_photos,
}


def _build_backbone(name, image_size):
    from fastconv.models import BACKBONES

    backbone = BACKBONES[name.replace("_", "-")]
    return backbone((3, image_size, image_size), classes=10, pretrained=False).graph


def build_graph_and_loss(net):
    """`net` is a key of GRAPH_BUILDERS, "preset/NAME", "random/SEED" or "BACKBONE:IMAGE_SIZE".

    BACKBONE is a key of BACKBONES, with hyphens or underscores.
    """
    prefix, _, suffix = net.partition("/")
    if prefix == "preset":
        from fastconv.models import PRESETS

        model = PRESETS[suffix]()
        return model.graph, model.loss
    if prefix == "random":
        graph = _build_random(suffix)
    elif ":" in net:
        name, image_size = net.split(":")
        graph = _build_backbone(name, int(image_size))
    else:
        graph = GRAPH_BUILDERS[net]()
    graph.seed_parameters(0)
    return graph, g.Loss("cross_entropy")


def build_graph(net):
    return build_graph_and_loss(net)[0]


def _count_macs(graph):
    """The forward multiply-accumulates per sample of each node that is a GEMM, in graph order."""
    mac_counts = {}
    for node in graph.nodes:
        if isinstance(node.layer, Conv | g.Dense | g.RBF):
            weight = next(iter(node.layer.parameters.values()))
            mac_counts[node] = weight.weight_count * math.prod(node.shape[1:])
    return mac_counts


def count_training_flops(graph):
    """Direct-convolution FLOPs per sample: forward, weight gradient and, after the first layer, input gradient."""
    mac_counts = _count_macs(graph)
    first_layer_macs = next(iter(mac_counts.values()))
    total_macs = sum(count * (2 + node.layer.trainable) for node, count in mac_counts.items())
    return 2 * (total_macs - first_layer_macs)


def _is_unit_stride_3x3(layer):
    return isinstance(layer, g.Conv2D) and (layer.kernel_size, layer.stride, layer.groups) == ((3, 3), (1, 1), 1)


def is_mostly_3x3(graph):
    """Whether Winograd convolution applies to more than half of the arithmetic."""
    mac_counts = _count_macs(graph)
    winograd_macs = sum(count for node, count in mac_counts.items() if _is_unit_stride_3x3(node.layer))
    return 2 * winograd_macs > sum(mac_counts.values())


def describe_graph(graph):
    """The input shape, then each convolution as filters x kernel size / stride."""
    convolutions = [layer for layer in graph.layers.values() if isinstance(layer, Conv)]
    descriptions = [f"{layer.filters}x{layer.kernel_size[0]}/{layer.stride[0]}" for layer in convolutions]
    return f"{graph.input.shape} {' '.join(descriptions)}"
