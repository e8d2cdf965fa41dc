"""TensorFlow: Keras layers in one tf.function, in NHWC, with or without XLA."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from bench import nets
from bench.engines import evaluate_graph, get_padding, make_random_samples, make_step_loop
from fastconv import graph as g


def _get_keras_name(layer):
    return type(layer).__name__.replace("Avg", "Average").replace("Pool", "Pooling")


def _get_padding_mode(node):
    """The mode "same" needs no padded copy. With a stride it may pad the opposite edge, at equal cost."""
    return "same" if np.any(get_padding(node)) else "valid"


def _apply_conv(node, x):
    layer = node.layer
    name = _get_keras_name(layer)
    options = {
        "strides": layer.stride,
        "padding": _get_padding_mode(node),
        "dilation_rate": layer.dilation,
        "use_bias": layer.bias,
    }
    if layer.groups == layer.filters == x.shape[-1] > 1:
        conv = getattr(layers, "Depthwise" + name)(layer.kernel_size, **options)
    else:
        conv = getattr(layers, name)(layer.filters, layer.kernel_size, groups=layer.groups, **options)
    y = conv(x)
    # Symmetric padding of an even kernel can give one more output position than "same".
    extra_padding = [(0, expected - actual) for expected, actual in zip(node.shape[1:], y.shape[1:-1], strict=True)]
    return keras.ops.pad(y, [(0, 0), *extra_padding, (0, 0)]) if np.any(extra_padding) else y


def _apply_layer(node, inputs):
    layer = node.layer
    name = _get_keras_name(layer)
    x = inputs[0]
    match layer:
        case g.Conv1D() | g.Conv2D():
            return _apply_conv(node, x)
        case g.Dense():
            return layers.Dense(layer.units, use_bias=layer.bias)(x)
        case g.pooling.WindowPooling():
            return getattr(layers, name)(layer.kernel_size, layer.stride, _get_padding_mode(node))(x)
        case g.pooling.GlobalPooling() | g.Flatten():
            return getattr(layers, name)()(x)
        case g.BatchNorm():
            return layers.BatchNormalization()(x)
        case g.Dropout():
            return layers.Dropout(layer.rate)(x)
        case g.Add():
            return layers.Add()(inputs)
    return layers.Activation(name.lower())(x)


def make_runner(case, mode, thread_count):
    graph = nets.build_graph(case.net)
    x, y = make_random_samples(graph, case.batch_size)
    x = tf.constant(np.moveaxis(x, 1, -1))
    y = tf.constant(y)
    inputs = keras.Input(x.shape[1:])
    model = keras.Model(inputs, evaluate_graph(graph, inputs, _apply_layer))
    optimizer = keras.optimizers.Adam(1e-3) if case.optimizer == "adam" else keras.optimizers.SGD(1e-3, momentum=0.9)
    optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=mode == "xla")
    def run_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    return make_step_loop(lambda: run_step(x, y), case.batch_size)
