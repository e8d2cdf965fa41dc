"""Array arguments: memory layouts, dtypes, sizes and error messages."""

import re
import tracemalloc

import numpy as np
import psutil
import pytest
from numba.core import event

from fastconv import FastconvError
from fastconv import kernels as K

rng = np.random.default_rng(0)
X = rng.normal(size=(2, 3, 12, 20)).astype(np.float32)
W = rng.normal(size=(4, 3, 3, 3)).astype(np.float32)
DY = rng.normal(size=(2, 4, 10, 18)).astype(np.float32)

LAYOUTS = {
    "sliced": lambda a: np.repeat(a, 3, axis=-1)[..., ::3],
    "flipped": lambda a: np.flip(np.flip(a).copy()),
    "fortran": np.asfortranarray,
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "memoryview": lambda a: memoryview(a.copy()),
}
CALLS = {
    "conv2d": lambda layout: K.conv2d(layout(X), layout(W), layout(W[:, 0, 0, 0])),
    "conv2d_input": lambda layout: K.conv2d_input(X.shape, layout(W), layout(DY)),
    "conv2d_weight": lambda layout: K.conv2d_weight(layout(X), W.shape, layout(DY)),
    "convolve2d": lambda layout: K.convolve2d(layout(X[0, 0]), layout(W[0, 0])),
    "max_pool2d": lambda layout: K.max_pool2d(layout(X), 2),
    "avg_pool2d": lambda layout: K.avg_pool2d(layout(X), 2),
    "max_pool2d_backward": lambda layout: K.max_pool2d_backward(layout(X), layout(X[:, :, ::2, ::2]), 2),
    "subsample2d": lambda layout: K.subsample2d(layout(X), layout(W[0, :, 0, 0]), layout(W[1, :, 0, 0])),
    "tanh_backward": lambda layout: K.tanh_backward(layout(X), layout(-X)),
    "softmax": lambda layout: K.softmax(layout(X), 1),
    "rbf": lambda layout: K.rbf(layout(X[0, 0]), layout(X[1, 1])),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("call", CALLS)
def test_result_is_bitwise_independent_of_memory_layout(call, layout):
    np.testing.assert_array_equal(CALLS[call](LAYOUTS[layout]), CALLS[call](np.ascontiguousarray), strict=True)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", ">i2", "u4", "i4", "u8", "i8"])
def test_integers_are_computed_in_float64(dtype):
    x = rng.integers(-100 if "i" in dtype else 0, 2 if dtype == "?" else 100, X.shape).astype(dtype)
    w = rng.integers(-9, 9, W.shape)
    for kernel in (lambda x: K.conv2d(x, w)), (lambda x: K.max_pool2d(x, 2)), K.sigmoid:
        np.testing.assert_array_equal(kernel(x), kernel(x.astype(np.float64)), strict=True)


def test_uint8_input_does_not_overflow():
    assert (K.correlate2d(np.full((5, 5), 255, np.uint8), np.ones((3, 3), np.uint8), "valid") == 2295).all()
    y = K.conv2d(np.full((4, 64, 16, 16), 255, np.uint8), np.ones((64, 64, 3, 3), np.float32))
    assert y.dtype == np.float32 and (y == 64 * 2295).all()  # Winograd's algorithm would round


def test_result_dtype_follows_the_arguments():
    assert K.conv2d(X.astype(np.float16), W).dtype == np.float32
    assert K.conv2d(X, W, np.zeros(4)).dtype == np.float64
    assert K.convolve2d([[1, 2]], [[1, 10]]).tolist() == [[1, 12, 20]]
    assert K.sigmoid(0).shape == () and K.sigmoid(0) == 0.5


def test_empty_arrays_are_accepted():
    assert K.tanh(np.empty((0, 3))).shape == K.softmax(np.empty((0, 3))).shape == (0, 3)
    assert K.conv2d(X[:0], W).shape == (0, 4, 10, 18)
    assert not K.conv2d_weight(X[:0], W.shape, DY[:0]).any()
    assert K.correlate2d(np.empty((0, 5)), np.ones((3, 3)), "same").shape == (0, 5)


def test_strided_out_is_written_in_place():
    buffer = np.zeros((2, 4, 10, 36), np.float32)
    out = buffer[..., ::2]
    assert K.conv2d(X, W, out=out) is out
    np.testing.assert_array_equal(out, K.conv2d(X, W))
    assert not buffer[..., 1::2].any()


@pytest.mark.parametrize(
    "invalid_call, phrases",
    [
        (lambda: K.conv2d(X[0], W), ["input", "4 dimensions", "(3, 12, 20)"]),
        (lambda: K.conv2d(X, W[:, :2]), ["weight", "(4, 2, 3, 3)", "(2, 3, 12, 20)"]),
        (lambda: K.conv2d(X, W, np.zeros(3)), ["bias", "(4,)", "(3,)"]),
        (lambda: K.conv2d(X[:, :, :2], W), ["weight", "(3, 3)", "(2, 3, 2, 20)"]),
        (lambda: K.conv2d_input(X.shape, W, DY[..., 1:]), ["grad_output", "(2, 4, 10, 18)", "(2, 4, 10, 17)"]),
        (lambda: K.conv2d(X, W, stride=0), ["stride=0"]),
        (lambda: K.conv2d(X, W, stride=1.5), ["stride", "1.5"]),
        (lambda: K.conv2d(X, W, padding=-1), ["padding", "-1"]),
        (lambda: K.conv2d(X, W, padding="full"), ["padding", "'full'"]),
        (lambda: K.conv2d(X, W, algorithm="fft"), ["algorithm", "'fft'"]),
        (lambda: K.conv2d(X, W, stride=2, algorithm="winograd"), ["Winograd", "3x3", "stride=(2, 2)"]),
        (lambda: K.conv2d(X, W, connections=[[0], [1], [2], [3]]), ["connections[3]", "0..2"]),
        (lambda: K.conv2d(X * 1j, W), ["input", "complex"]),
        (lambda: K.conv2d(X, W, out=DY[:1].copy()), ["out", "(2, 4, 10, 18)", "(1, 4, 10, 18)"]),
        (lambda: K.conv2d(X, W, out=DY.astype(float)), ["out", "float32", "float64"]),
        (lambda: K.tanh(X, out=LAYOUTS["read-only"](X)), ["out", "writable", "read-only"]),
        (lambda: K.tanh(X, out=X), ["out overlaps"]),
        (lambda: K.max_pool2d(X, 13), ["kernel_size", "(13, 13)", "(2, 3, 12, 20)"]),
        (lambda: K.convolve2d(X[0, 0], W[0, 0], "wrap"), ["mode", "'wrap'"]),
        (lambda: K.max_pool2d(X, 2, padding=2), ["padding (2, 2)", "(2, 3, 12, 20)"]),
        (lambda: K.tanh_backward(X * 1j, X), ["output", "complex"]),
        (lambda: K.scaled_tanh_backward(X, X, amplitude=0), ["amplitude", "0"]),
        (lambda: K.softmax(X, 4), ["axis 4", "(2, 3, 12, 20)"]),
    ],
)
def test_error_names_the_argument_and_its_value(invalid_call, phrases):
    with pytest.raises(FastconvError, match=".*".join(map(re.escape, phrases))):
        invalid_call()


def test_new_shape_does_not_recompile():
    K.conv2d(X, W)
    with event.install_recorder("numba:compile") as recorder:
        K.conv2d(np.ones((8, 32, 30, 30), np.float32), np.ones((40, 32, 3, 3), np.float32), padding="same")
        K.conv1d(np.ones((1, 6, 999), np.uint8)[..., ::-2], np.ones((6, 1, 7), np.float32), stride=3, groups=6)
    assert not recorder.buffer


def test_result_is_bitwise_independent_of_thread_count():
    x = rng.random((9, 24, 30, 30), np.float32)
    w = rng.random((40, 24, 3, 3), np.float32)
    y = K.conv2d(x, w)
    np.testing.assert_array_equal(y, K.conv2d(x, w, parallel=False))
    np.testing.assert_array_equal(K.conv2d_weight(x, w.shape, y), K.conv2d_weight(x, w.shape, y, parallel=False))


def test_workspace_does_not_grow_with_the_image():
    x = np.ones((1, 3, 2000, 2000), np.float32)
    w = np.ones((2, 3, 7, 7), np.float32)
    out = K.conv2d(x, w)
    tracemalloc.start()
    K.conv2d(x, w, out=out, parallel=False)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 10_000 < peak_bytes < x.nbytes / 10  # the lower bound shows that compiled code's allocations are traced


@pytest.mark.skipif(psutil.virtual_memory().total < 12 << 30, reason="needs 5 GiB of free memory")
def test_arrays_larger_than_two_gibibytes():
    x = np.zeros((1, 1, 24_000, 24_000), np.float32)
    x[0, 0, -2:, -2:] = [[1, 2], [3, 4]]
    y = K.conv2d(x, np.ones((1, 1, 2, 2), np.float32))
    assert y.nbytes > 2**31 and y[0, 0, -2:, -2:].tolist() == [[1, 3], [4, 10]] and not y[0, 0, ::1000, ::1000].any()
    del y
    assert K.max_pool2d(x, 2)[0, 0, -1, -2:].tolist() == [0, 4]
