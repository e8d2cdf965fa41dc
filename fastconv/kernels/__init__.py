"""Convolution, pooling and activations on NumPy arrays, from Python or inside your own `@njit` functions."""

from fastconv.kernels.activations import (
    rbf,
    rbf_backward,
    relu,
    relu_backward,
    scaled_tanh,
    scaled_tanh_backward,
    sigmoid,
    sigmoid_backward,
    softmax,
    softmax_backward,
    tanh,
    tanh_backward,
)
from fastconv.kernels.convolution import (
    conv1d,
    conv1d_bias,
    conv1d_input,
    conv1d_weight,
    conv2d,
    conv2d_bias,
    conv2d_input,
    conv2d_weight,
)
from fastconv.kernels.correlation import convolve2d, correlate2d
from fastconv.kernels.locally_connected import locally_connected2d, locally_connected2d_backward
from fastconv.kernels.pooling import (
    avg_pool1d,
    avg_pool1d_backward,
    avg_pool2d,
    avg_pool2d_backward,
    max_pool1d,
    max_pool1d_backward,
    max_pool2d,
    max_pool2d_backward,
    subsample2d,
    subsample2d_backward,
)
