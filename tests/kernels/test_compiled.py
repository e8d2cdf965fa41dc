"""The kernels called from a user's `@njit` function."""

import re

import numpy as np
import pytest
from numba import njit, prange

from fastconv import FastconvError
from fastconv import kernels as K
from tests.interpreter import start_python, wait_for_output

rng = np.random.default_rng(0)
X = rng.normal(size=(4, 4, 12, 20)).astype(np.float32)
W = rng.normal(size=(4, 4, 3, 3)).astype(np.float32)


def run_convolutions(x, w):
    y = K.conv2d(x, w, w[0, :, 0, 0], stride=(1, 2), padding=((1, 0), 2), connections=w[:, :, 0, 0] > 0)
    dx = K.conv2d_input(x.shape, w, x, padding="same", algorithm="winograd")
    return y, dx, K.conv2d_weight(x, w.shape, x, 1, 1), K.conv2d_bias(y)


def run_1d_and_correlation(x, w):
    y = K.conv1d(x[0], w[0, :, :, :1].copy().reshape(12, 1, 1), padding=(1, 2), groups=12)
    return y, K.max_pool1d(y, 3), K.convolve2d(x[0, 0], w[0, 0], mode="same")


def run_pooling(x, w):
    y = K.max_pool2d(x, 3, stride=2, padding=1)
    subsampled = K.subsample2d(x, w[0, :, 0, 0], w[1, :, 0, 0])
    return y, K.max_pool2d_backward(x, y, 3, 2, 1), K.avg_pool2d(x, (2, 3)), subsampled


def run_activations(x, w):
    y = K.tanh(x)
    strided = np.zeros_like(x)[:, :, ::2]
    K.relu(x[:, :, 1::2], out=strided)
    return strided, K.sigmoid_backward(y, x), K.softmax(x, axis=1), K.rbf(x[0, 0], x[1, 1])


def run_locally_connected(x, w):
    weight = np.ones((2, 10, 18, 4, 3, 3), np.float32) * w[0]
    y = K.locally_connected2d(x, weight, weight[:, :, :, 0, 0, 0])
    return (y, *K.locally_connected2d_backward(x, weight, y)[:2])


@pytest.mark.parametrize(
    "function", [run_convolutions, run_1d_and_correlation, run_pooling, run_activations, run_locally_connected]
)
def test_compiled_result_is_bitwise_equal_to_interpreted(function):
    for compiled, interpreted in zip(njit(function)(X, W), function(X, W), strict=True):
        np.testing.assert_array_equal(compiled, interpreted, strict=True)


def test_prange_fastmath_and_parallel_do_not_change_the_result():
    @njit(parallel=True, fastmath=True)
    def correlate_images(images, kernel):
        out = np.empty_like(images)
        for i in prange(len(images)):
            K.correlate2d(images[i], kernel, "same", out=out[i])
        return out

    images = rng.random((6, 300, 200), np.float32)
    images[0, 5, 5] = np.nan
    expected = np.stack([K.correlate2d(image, W[0, 0], "same") for image in images])
    np.testing.assert_array_equal(correlate_images(images, W[0, 0]), expected)
    correlate_in_parallel = njit(lambda image, kernel: K.correlate2d(image, kernel, "same", parallel=True))
    np.testing.assert_array_equal(correlate_in_parallel(images[0], W[0, 0]), expected[0])


@pytest.mark.parametrize(
    "invalid_call, phrases",
    [
        (lambda x, w: K.conv2d(x, w[:, :2]), ["weight", "(4, 2, 3, 3)", "(4, 4, 12, 20)"]),
        (lambda x, w: K.conv2d(x[0], w), ["input", "4 dimensions", "(4, 12, 20)"]),
        (lambda x, w: K.tanh(x, out=w), ["out", "(4, 4, 12, 20)", "(4, 4, 3, 3)"]),
        (lambda x, w: K.tanh(x, out=np.empty(x.shape)), ["out", "float32"]),
        (lambda x, w: K.tanh(x, out=x), ["out overlaps"]),
        (lambda x, w: K.tanh(x * 1j), ["x", "complex"]),
        (lambda x, w: K.conv2d(x, w, stride=1.5), ["stride", "float64"]),
        (lambda x, w: K.conv2d(x, w, connections=w), ["connections", "(4, 4)", "float32"]),
    ],
)
def test_invalid_argument_raises_fastconv_error_not_typing_error(invalid_call, phrases):
    with pytest.raises(FastconvError, match=".*".join(map(re.escape, phrases))):
        njit(invalid_call)(X, W)


CACHED_FUNCTION_SOURCE = """
import numpy as np
from numba import njit
from fastconv import kernels as K

@njit(cache=True)
def blur(image, parallel):
    return K.correlate2d(image, np.ones((3, 3), np.float32), "same", parallel=parallel)

print(blur(np.ones((400, 400), np.float32), True)[9, 9], len(blur.stats.cache_hits))
"""


def test_cached_user_function_loads_in_a_new_process(tmp_path):
    (tmp_path / "user.py").write_text(CACHED_FUNCTION_SOURCE)
    assert [wait_for_output(start_python("-W", "error", "user.py", cwd=tmp_path)) for _ in range(2)] == [
        "9.0 0\n",
        "9.0 1\n",
    ]
