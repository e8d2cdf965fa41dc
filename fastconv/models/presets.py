"""The preset models. Each takes the shape of one sample, the output count or the class labels, and a seed."""

import math
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import replace

from fastconv.errors import ShapeError
from fastconv.graph import (
    RBF,
    Add,
    BatchNorm,
    Conv1D,
    Conv2D,
    Dense,
    Dropout,
    Flatten,
    GlobalAvgPool1D,
    GlobalAvgPool2D,
    Input,
    Layer,
    Loss,
    MaxPool1D,
    MaxPool2D,
    Node,
    Preprocessing,
    ReLU,
    ScaledTanh,
    Shape,
    Sigmoid,
    Subsample2D,
    Tanh,
)
from fastconv.graph.layer import check_channels_first, validate_int
from fastconv.models.codes import make_label_codes
from fastconv.models.recipes import PRESET_LOSSES, RECIPES
from fastconv.training import Model, Sequential

type Classes = int | Sequence[object]  # an output count, or the class labels

# For each output channel of C3, its input channels in S2.
_C3_TABLE = "012 123 234 345 045 015 0123 1234 2345 0345 0145 0125 0134 1245 0235 012345"
C3_CONNECTIONS = tuple(tuple(map(int, channels)) for channels in _C3_TABLE.split())
IMAGE_PREPROCESSING = Preprocessing(2 / 255, -0.5, raw_range=(0, 255))
LENET5_PREPROCESSING = Preprocessing(1.275 / 255, -0.1, raw_range=(0, 255))  # background -0.1, foreground 1.175


def lenet5(
    input_shape: Shape = (1, 28, 28), classes: Classes = 10, seed: int | None = 0, *, init: str = "pytorch"
) -> Model:
    """LeNet-5 of LeCun, Bottou, Bengio and Haffner (1998). `init="paper"` draws weights within 2.4 / fan-in.

    Smaller samples are centred and padded to 32 x 32. For larger ones, C5's kernel grows to cover S4's output.
    """
    padded_shape = pad_image_shape("lenet5", input_shape, 32)
    c5_kernel_size = tuple(((size - 4) // 2 - 4) // 2 for size in padded_shape[1:])
    labels = list(classes if isinstance(classes, Iterable) else range(count_outputs(classes)))
    subsampling_init = "paper" if init == "paper" else "mean"
    backbone = [
        Conv2D(6, 5, init=init, name="C1"),
        Subsample2D(init=subsampling_init, name="S2"),
        Conv2D(16, 5, connections=C3_CONNECTIONS, init=init, name="C3"),
        Subsample2D(init=subsampling_init, name="S4"),
        Conv2D(120, c5_kernel_size, init=init, name="C5"),
    ]
    layers: list[Layer] = []
    for layer in backbone:
        layers += [layer, ScaledTanh(name=f"{layer.name}_tanh")]
    layers += [Flatten(name="flatten"), Dense(84, init=init, name="F6"), ScaledTanh(name="F6_tanh")]
    if len(labels) > 1:
        layers.append(RBF(len(labels), make_label_codes(labels), name="output"))
    else:
        layers.append(Dense(1, name="output"))
    model = Sequential(layers, padded_shape, seed)
    return configure_preset("lenet5", model, input_shape, classes, LENET5_PREPROCESSING)


def lenet_relu(input_shape: Shape = (1, 28, 28), classes: Classes = 10, seed: int | None = 0) -> Model:
    """LeNet with ReLU, max pooling and a dense output layer."""
    layers = [Conv2D(6, 5), ReLU(), MaxPool2D(2), Conv2D(16, 5), ReLU(), MaxPool2D(2), Flatten()]
    layers += [Dense(120), ReLU(), Dense(84), ReLU(), Dense(count_outputs(classes))]
    model = Sequential(layers, pad_image_shape("lenet-relu", input_shape, 16), seed)
    return configure_preset("lenet-relu", model, input_shape, classes)


def textbook(input_shape: Shape = (1, 28, 28), classes: Classes = 10, seed: int | None = 0) -> Model:
    """Two stages of a three-filter convolution, subsampling and a sigmoid, then a multilayer perceptron."""
    layers = [Conv2D(3, 5, init="he"), Subsample2D(), Sigmoid(), Conv2D(3, 5, init="he"), Subsample2D(), Sigmoid()]
    layers += [Flatten(), Dense(64, init="he"), Sigmoid(), Dense(count_outputs(classes))]
    model = Sequential(layers, pad_image_shape("textbook", input_shape, 16), seed)
    return configure_preset("textbook", model, input_shape, classes)


def mlp(input_shape: Shape = (1, 28, 28), classes: Classes = 10, seed: int | None = 0) -> Model:
    """A multilayer perceptron with 300 and 100 tanh units, for samples of any shape."""
    layers = [Flatten(), Dense(300), Tanh(), Dense(100), Tanh(), Dense(count_outputs(classes))]
    return configure_preset("mlp", Sequential(layers, input_shape, seed), input_shape, classes)


def convnet(input_shape: Shape = (1, 28, 28), classes: Classes = 10, seed: int | None = 0) -> Model:
    """Two 3 x 3 convolutions of 32 and 64 channels with max pooling, then dropout and a dense output layer."""
    layers = [Conv2D(32, 3), ReLU(), MaxPool2D(2), Conv2D(64, 3), ReLU(), MaxPool2D(2)]
    layers += [Flatten(), Dropout(0.5), Dense(count_outputs(classes))]
    model = Sequential(layers, pad_image_shape("convnet", input_shape, 10), seed)
    return configure_preset("convnet", model, input_shape, classes)


def vgg(input_shape: Shape = (3, 32, 32), classes: Classes = 10, seed: int | None = 0) -> Model:
    """Three stages of two 3 x 3 convolutions with batch norm, of 32, 64 and 128 channels.

    A stem of 16-channel stages first downsamples large images by 2, until the shorter side is under 48 pixels.
    """
    padded_shape = pad_image_shape("vgg", input_shape, 8)
    layers: list[Layer] = []
    for _ in range(_count_downsampling_stages(padded_shape)):
        layers += [*_make_conv_bn(16), ReLU(), MaxPool2D(2)]
    for filters in 32, 64, 128:
        layers += [*_make_conv_bn(filters), ReLU(), *_make_conv_bn(filters), ReLU(), MaxPool2D(2)]
    layers += [Flatten(), Dense(count_outputs(classes))]
    return configure_preset("vgg", Sequential(layers, padded_shape, seed), input_shape, classes)


def resnet8(input_shape: Shape = (3, 32, 32), classes: Classes = 10, seed: int | None = 0) -> Model:
    """A stem and three residual blocks of 16, 32 and 64 channels. The stem downsamples large images."""
    input_node = Input(pad_image_shape("resnet8", input_shape, 8))
    x = _apply_layers(input_node, *_make_conv_bn(16), ReLU())
    for _ in range(_count_downsampling_stages(input_node.shape)):
        x = MaxPool2D(2)(x)
    for filters, stride in (16, 1), (32, 2), (64, 2):
        residual = _apply_layers(x, *_make_conv_bn(filters, stride), ReLU(), *_make_conv_bn(filters))
        shortcut = x if stride == 1 else _apply_layers(x, *_make_conv_bn(filters, stride, kernel_size=1))
        x = ReLU()(Add()(residual, shortcut))
    output_node = _apply_layers(x, GlobalAvgPool2D(), Dense(count_outputs(classes)))
    return configure_preset("resnet8", Model(input_node, output_node, seed=seed), input_shape, classes)


def tdnn(input_shape: Shape = (1, 128), classes: Classes = 10, seed: int | None = 0) -> Model:
    """A time-delay network for series of (channels, time): three convolutions, then global average pooling."""
    if len(Input(input_shape).shape) != 2:
        raise ShapeError(f"tdnn takes series of (channels, time), not input_shape {input_shape}")
    layers: list[Layer] = []
    length = input_shape[1]
    for filters, kernel_size in (32, 9), (64, 7), (64, 5):
        layers += [Conv1D(filters, kernel_size, padding="same", bias=False), BatchNorm(), ReLU()]
        if length >= 32 and kernel_size > 5:
            layers.append(MaxPool1D(2))
            length //= 2
    layers += [GlobalAvgPool1D(), Dense(count_outputs(classes))]
    return configure_preset("tdnn", Sequential(layers, input_shape, seed), input_shape, classes)


# The keys are stored in model files and run directories.
PRESETS: dict[str, Callable[..., Model]] = {
    "lenet5": lenet5,
    "lenet-relu": lenet_relu,
    "textbook": textbook,
    "mlp": mlp,
    "convnet": convnet,
    "vgg": vgg,
    "resnet8": resnet8,
    "tdnn": tdnn,
}


def configure_preset(
    name: str, model: Model, input_shape: Shape, classes: Classes, preprocessing: Preprocessing = IMAGE_PREPROCESSING
) -> Model:
    """Set the model's preprocessing (for images), classes, loss and recipe, and return it."""
    if len(input_shape) == 3:
        raw_shape = None if tuple(input_shape) == model.input_shape else tuple(input_shape)
        model.preprocessing = replace(preprocessing, raw_shape=raw_shape)
    if isinstance(classes, Iterable):
        model.classes = list(classes)
    if count_outputs(classes) > 1:  # a single output may be for regression or for binary classification
        model.loss = PRESET_LOSSES.get(name, Loss("cross_entropy"))
    model.recipe = RECIPES.get(name)
    model.notes["preset"] = name
    return model


def count_outputs(classes: Classes) -> int:
    return len(classes) if isinstance(classes, Sized) else validate_int("classes", classes)


def pad_image_shape(preset_name: str, input_shape: Shape, min_size: int) -> Shape:
    """Validate `input_shape` as (C, H, W), and raise its height and width to at least `min_size`."""
    if len(Input(input_shape).shape) != 3:
        raise ShapeError(
            f"{preset_name} takes images of (channels, height, width), not input_shape {input_shape}; try mlp or tdnn"
        )
    check_channels_first(input_shape)
    return (input_shape[0], *(max(size, min_size) for size in input_shape[1:]))


def _count_downsampling_stages(input_shape: Shape) -> int:
    """The number of 2 x 2 poolings that bring the shorter side under 48 pixels."""
    return max(0, int(math.log2(min(input_shape[1:]) / 24)))


def _make_conv_bn(filters: int, stride: int = 1, kernel_size: int = 3) -> list[Layer]:
    return [Conv2D(filters, kernel_size, stride=stride, padding=kernel_size // 2, bias=False), BatchNorm()]


def _apply_layers(node: Node, *layers: Layer) -> Node:
    for layer in layers:
        node = layer(node)
    return node
