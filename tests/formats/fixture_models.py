"""The models of fixtures/layers-1, which commit 646a0f9 built from these definitions. Their weights are in the files.

Between them, every setting of every released layer type has a value other than its default.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit

import fastconv as fc


def make_frozen(layer_class, *arguments, **settings):
    return layer_class(*arguments, name=f"frozen_{layer_class.__name__}", trainable=False, **settings)


def apply_layers(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


def build_image_model():
    source = fc.Input((4, 13, 12))
    window = {"stride": (1, 2), "padding": ((0, 2), (1, 0)), "dilation": (2, 1)}
    stem = apply_layers(
        source,
        make_frozen(fc.Pad, ((1, 0), (2, 3)), value=-0.5),
        make_frozen(fc.Conv2D, 6, (3, 2), groups=2, bias=False, init="he", **window),
        make_frozen(fc.BatchNorm, eps=1e-3, momentum=0.25),
        make_frozen(fc.LeakyReLU, 0.2),
        fc.Conv2D(4, 3, padding="same", connections=[[0], [1, 5], [2, 3, 4], [0, 5]], init="paper"),
        make_frozen(fc.ScaledTanh, 1.5, 0.75),
    )
    shared = fc.Conv2D(4, 1, padding="valid", name="shared")
    residual = apply_layers(stem, shared, make_frozen(fc.ReLU), shared, fc.BatchNorm())
    x = make_frozen(fc.Add)(stem, residual, stem)
    local = apply_layers(
        x,
        make_frozen(fc.Subsample2D, init="paper"),
        make_frozen(fc.LocallyConnected2D, 2, (3, 2), bias=False, init="lecun", **window),
        fc.LocallyConnected2D(2, 2),
        make_frozen(fc.Flatten),
    )
    maximum = make_frozen(fc.MaxPool2D, (3, 2), (2, 1), padding=((2, 1), (0, 1)))(x)
    mean = make_frozen(fc.AvgPool2D, (2, 3), (1, 2), padding=((0, 1), (2, 1)))(x)
    features = make_frozen(fc.Concat)(
        local, make_frozen(fc.GlobalAvgPool2D)(maximum), make_frozen(fc.GlobalMaxPool2D)(mean)
    )
    model = fc.Model(
        source,
        apply_layers(features, make_frozen(fc.Dropout, 0.3), fc.Dense(3)),
        preprocessing=fc.Preprocessing((0.01, 0.02, 0.03, 0.04), (-1, -2, -3, -4), (4, 10, 10), (0, 200)),
        loss=fc.Loss("cross_entropy", label_smoothing=0.1),
        recipe=fc.Recipe(epochs=3, batch_size=8, optimizer=fc.AdamW(0.01), augmentation=fc.Augmentation(shift=1)),
        task="multiclass",
        classes=["cat", "猫", 'a "quoted" label'],
    )
    model.notes["experiment"] = {"values": [1, 2.5, None, True], "text": "é"}
    return model


def build_series_model():
    source = fc.Input((4, 24))
    x = apply_layers(
        source,
        fc.Pad((2, 1), value=0.25),
        make_frozen(fc.Conv1D, 6, 3, stride=2, padding=(3, 1), dilation=2, groups=2, bias=False, init="lecun"),
        make_frozen(fc.Tanh),
        fc.Conv1D(3, 2, padding="same", connections=[[4], [0, 2], [1, 3, 5]]),
    )
    maximum = apply_layers(x, make_frozen(fc.MaxPool1D, 3, 2, padding=(0, 2)), make_frozen(fc.GlobalAvgPool1D))
    mean = apply_layers(x, make_frozen(fc.AvgPool1D, 4, 3, padding=(1, 0)), make_frozen(fc.GlobalMaxPool1D))
    return fc.Model(
        source,
        fc.Dense(4)(fc.Concat()(maximum, mean)),
        preprocessing=fc.Preprocessing(0.5, 0.125, raw_shape=(4, 21)),
        loss=fc.Loss("binary_cross_entropy", label_smoothing=0.05),
        task="multilabel",
    )


def build_mlp(*layers, **settings):
    return fc.Sequential([fc.Dense(4), fc.Tanh(), *layers], (5,), **settings)


def build_binary_model():
    head = make_frozen(fc.Dense, 1, bias=False, init="he")
    return build_mlp(head, make_frozen(fc.Sigmoid), loss="binary_cross_entropy", task="binary", classes=[-1, 1])


def build_softmax_model():
    return build_mlp(fc.Dense(3), make_frozen(fc.Softmax), loss="half_squared", task="multiclass", classes=[0.5, 2, 7])


def build_regression_model():
    return build_mlp(fc.Dense(2), loss="mse", task="regression")


def build_fixed_rbf_model():
    return build_mlp(fc.RBF(3, np.eye(3, 4)), loss="rbf_mse", task="multiclass", classes=[0, 1, 2])


def build_trainable_rbf_model():
    head = fc.RBF(2, name="distances", trainable=True)
    return build_mlp(head, loss=fc.Loss("rbf_map", j=0.5), task="multiclass", classes=["no", "yes"])


def build_untrained_model():
    return build_mlp(fc.Dense(2))


# The files name these three classes and their fields.
@dataclass(eq=False)
class ChannelScale(fc.CustomLayer):
    initial_values: tuple[float, ...] = (1.0,)

    def declare(self, shape):
        return {"weight": fc.Parameter(shape, lambda rng, shape: np.resize(self.initial_values, shape))}

    @staticmethod
    @njit
    def forward(x, y, weight):
        for sample, channel in np.ndindex(x.shape):
            y[sample, channel] = x[sample, channel] * weight[channel]

    @staticmethod
    @njit
    def backward(x, y, dy, dx, weight, weight_grad):
        for sample, channel in np.ndindex(x.shape):
            dx[sample, channel] = dy[sample, channel] * weight[channel]
            weight_grad[channel] += dy[sample, channel] * x[sample, channel]


@dataclass(eq=False)
class TaggedDense(fc.Dense):
    tag: str = ""


class LinearLoss(fc.CustomLoss):
    @staticmethod
    @njit
    def function(output, target, gradient):
        gradient[0] = 1.0
        return output[0] - target[0]


def build_custom_model():
    layers = ChannelScale((2.0, 3.0), name="scale"), TaggedDense(1, "head", bias=False)
    return build_mlp(*layers, loss=LinearLoss(), task="regression")


CUSTOM_CLASSES = ChannelScale, TaggedDense, LinearLoss
BUILTIN_MODELS = {
    "image": build_image_model,
    "series": build_series_model,
    "binary": build_binary_model,
    "softmax": build_softmax_model,
    "regression": build_regression_model,
    "fixed-rbf": build_fixed_rbf_model,
    "trainable-rbf": build_trainable_rbf_model,
    "untrained": build_untrained_model,
}
MODELS = BUILTIN_MODELS | {"custom": build_custom_model}
