"""Every kernel against its NumPy reference implementation, on random shapes, with every array between guard pages."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastconv import kernels as K
from tests.kernels import reference
from tests.kernels.guard_pages import copy_with_guard_pages
from tests.kernels.reference import assert_close

WINOGRAD_TOLERANCE_FACTOR = 13  # 1e-4 in float32
seeds = st.integers(0, 2**32)


class CaseGenerator:
    """Draws a test case's dtype, shapes and arrays from one seed."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.choose(np.float32, np.float32, np.float64)
        self.aligns_end = self.choose(True, True, False)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def choose_pair(self, *options):
        return self.choose(*options), self.choose(*options)

    def make_array(self, shape, nan_count=0):
        values = self.rng.normal(size=shape).astype(self.dtype)
        values.flat[self.rng.integers(max(1, values.size), size=nan_count * (values.size > 0))] = np.nan
        return copy_with_guard_pages(values, self.aligns_end)

    def make_out(self, like):
        return copy_with_guard_pages(np.full(like.shape, 1e30, self.dtype), self.aligns_end)

    def choose_input_size(self, kernel_size, dilation=(1, 1)):
        return [
            (k - 1) * d + self.choose(1, 2, 5, 14, 16, 17, 35, 70) for k, d in zip(kernel_size, dilation, strict=True)
        ]


def check_convolution(case, x, w, nan_count=0, tolerance_factor=WINOGRAD_TOLERANCE_FACTOR, algorithm="auto", **window):
    y, dx, dw, dy = reference.compute_convolution(x, w, lambda shape: case.make_array(shape, nan_count), **window)
    bias = case.make_array(len(w))
    options = window | {"algorithm": algorithm}
    actual_y = K.conv2d(x, w, bias, out=case.make_out(y), **options)
    actual_dx = K.conv2d_input(x.shape, w, dy, out=case.make_out(dx), **options)
    actual_dw = K.conv2d_weight(x, w.shape, dy, out=case.make_out(dw), **options)
    for actual, expected in (actual_y, y + bias[:, None, None]), (actual_dx, dx), (actual_dw, dw):
        assert_close(actual, expected, case.dtype, tolerance_factor)
    assert_close(K.conv2d_bias(dy), dy.sum(axis=(0, 2, 3), dtype=np.float64), case.dtype, 16)


@settings(max_examples=250)
@given(seeds)
def test_direct_convolution_matches_reference(seed):
    case = CaseGenerator(seed)
    groups, in_channels, out_channels = case.choose(
        (1, 1, 1), (1, 3, 6), (1, 6, 16), (1, 17, 33), (1, 2, 70), (2, 5, 18), (19, 1, 1), (3, 1, 2)
    )
    kernel_size = case.choose_pair(1, 2, 3, 5)
    dilation = case.choose_pair(1, 1, 1, 2, 3)
    nan_count = case.choose(0, 0, 2)
    batch_size = case.choose(0, 1, 1, 2, 3, 5)
    x = case.make_array((batch_size, groups * in_channels, *case.choose_input_size(kernel_size, dilation)), nan_count)
    check_convolution(
        case,
        x,
        case.make_array((groups * out_channels, in_channels, *kernel_size)),
        nan_count,
        tolerance_factor=1,
        algorithm="direct",
        stride=case.choose_pair(1, 1, 2, 3, 4),
        padding=(case.choose_pair(0, 0, 1, 4), case.choose_pair(0, 0, 1, 2)),
        dilation=dilation,
        groups=groups,
        connections=case.choose(None, None, None, case.rng.random((groups * out_channels, in_channels)) < 0.6),
    )


@settings(max_examples=60)
@given(seeds)
def test_winograd_convolution_matches_reference(seed):
    case = CaseGenerator(seed)
    groups, in_channels, out_channels = case.choose((1, 1, 3), (1, 17, 33), (2, 16, 16), (1, 5, 70))
    kernel_size = (case.choose(3, 5),) * 2
    nan_count = case.choose(0, 0, 0, 1)
    batch_size = case.choose(1, 2, 5)
    x = case.make_array((batch_size, groups * in_channels, *case.choose_input_size(kernel_size)), nan_count)
    w = case.make_array((groups * out_channels, in_channels, *kernel_size))
    padding = case.choose_pair(0, 1, 3), case.choose_pair(0, 1, 2)
    window = {"stride": (1, 1), "padding": padding, "dilation": (1, 1), "groups": groups}
    check_convolution(case, x, w, nan_count, algorithm="winograd", **window)


@pytest.mark.parametrize("kernel_size", range(2, 8))
def test_auto_algorithm_matches_reference_for_each_square_kernel(kernel_size):
    case = CaseGenerator(kernel_size)
    case.dtype = np.float32
    x = case.make_array((4, 64, 20, 20))
    w = case.make_array((64, 64, kernel_size, kernel_size))
    check_convolution(case, x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1)


@pytest.mark.parametrize(
    "shape, weight, stride, groups",
    [
        ((1, 1, 700, 650), (1, 1, 4, 5), 1, 1),
        ((1, 1, 300, 310), (40, 1, 10, 10), 8, 1),
        ((2, 20, 1, 30_011), (24, 20, 1, 3), 1, 1),
        ((1, 32, 9, 1100), (32, 32, 3, 3), 1, 1),
        ((150, 16, 5, 5), (120, 16, 5, 5), 1, 1),
        ((3, 400, 9, 9), (150, 200, 3, 3), 1, 2),
        ((2, 130, 12, 12), (135, 130, 7, 7), 2, 1),
        ((7, 64, 21, 19), (96, 64, 3, 3), 1, 1),
        ((9, 50, 33, 31), (50, 1, 3, 3), 2, 50),
        ((2, 0, 4, 4), (3, 0, 2, 2), 1, 1),
        ((2, 3, 4, 4), (0, 3, 2, 2), 1, 1),
    ],
)
def test_convolution_with_many_or_no_cache_blocks(shape, weight, stride, groups):
    case = CaseGenerator(0)
    case.dtype = np.float32
    window = {"stride": (stride, stride), "padding": reference.NO_PADDING, "dilation": (1, 1), "groups": groups}
    check_convolution(case, case.make_array(shape), case.make_array(weight), **window)


@pytest.mark.parametrize(
    "shape, weight, stride, groups, algorithm",
    [
        pytest.param((1, 20, 16, 32), (200, 20, 1, 1), 1, 1, "direct", id="NCHW forward and backward_weights"),
        pytest.param((1, 140, 8, 63), (5, 140, 2, 3), 2, 1, "direct", id="NCHW strided backward_data"),
        pytest.param((3, 300, 5, 5), (280, 150, 3, 3), 2, 2, "direct", id="NHWC"),
        pytest.param((2, 270, 5, 5), (140, 270, 1, 1), 1, 1, "direct", id="NHWC 1x1"),
        pytest.param((1, 150, 10, 10), (70, 150, 3, 3), 1, 1, "winograd", id="Winograd input channels"),
        pytest.param((2, 20, 9, 30), (200, 20, 5, 5), 1, 1, "winograd", id="Winograd output channels"),
    ],
)
def test_convolution_in_channel_chunks_matches_reference(shape, weight, stride, groups, algorithm):
    case = CaseGenerator(0)
    case.dtype = np.float32
    window = {"stride": (stride, stride), "padding": reference.NO_PADDING, "dilation": (1, 1), "groups": groups}
    x = case.make_array(shape)
    w = case.make_array(weight)
    if algorithm == "direct":
        check_convolution(case, x, w, 0, 1, algorithm, **window)
        check_convolution(case, x, w, 0, 1, algorithm, connections=case.rng.random(weight[:2]) < 0.2, **window)
    else:
        check_convolution(case, x, w, algorithm=algorithm, **window)


@settings(max_examples=150)
@given(seeds, st.booleans())
def test_pooling_matches_reference(seed, is_max):
    case = CaseGenerator(seed)
    kernel_size = case.choose_pair(1, 2, 2, 3, 5)
    stride = case.choose_pair(1, 2, 2, 3, 7)
    padding = tuple(case.choose_pair(0, 0, size - 1, size // 2) for size in kernel_size)
    small_shape = case.choose(0, 1, 3), case.choose(1, 5, 40), *case.choose_input_size(kernel_size)
    shape = case.choose((1, 1, 200, 900), *[small_shape] * 5)
    x = case.make_array(shape, nan_count=case.choose(0, 1))
    np.round(x, out=x)  # to create ties
    y, dx, dy = reference.compute_pooling(x, case.make_array, kernel_size, stride, padding, is_max)
    forward = K.max_pool2d if is_max else K.avg_pool2d
    backward = K.max_pool2d_backward if is_max else K.avg_pool2d_backward
    assert_close(forward(x, kernel_size, stride, padding, case.make_out(y)), y, case.dtype)
    assert_close(backward(x, dy, kernel_size, stride, padding, case.make_out(dx)), dx, case.dtype)


@pytest.mark.parametrize("is_max", [False, True])
@pytest.mark.parametrize(
    "shape, kernel_size, stride, padding",
    [
        ((1, 2, 301, 90), (3, 3), (2, 2), ((1, 1), (1, 1))),
        ((1, 1, 200, 150), (7, 2), (1, 1), ((6, 3), (0, 1))),
        ((1, 1, 403, 200), (2, 3), (5, 2), reference.NO_PADDING),
        ((2, 1, 1, 30_001), (1, 5), (1, 2), ((0, 0), (4, 2))),
        ((1, 1, 3, 9000), (2, 40), (1, 1), reference.NO_PADDING),
    ],
)
def test_pooling_gradient_in_bands_matches_reference(shape, kernel_size, stride, padding, is_max):
    case = CaseGenerator(0)
    x = case.make_array(shape)
    _, dx, dy = reference.compute_pooling(x, case.make_array, kernel_size, stride, padding, is_max)
    backward = K.max_pool2d_backward if is_max else K.avg_pool2d_backward
    assert_close(backward(x, dy, kernel_size, stride, padding, case.make_out(dx)), dx, case.dtype)


@settings(max_examples=60)
@given(seeds)
def test_locally_connected_matches_reference(seed):
    case = CaseGenerator(seed)
    kernel_size = case.choose_pair(1, 2, 5)
    nan_count = case.choose(0, 1)
    window = {
        "stride": case.choose_pair(1, 2, 3),
        "padding": (case.choose_pair(0, 1), case.choose_pair(0, 3)),
        "dilation": case.choose_pair(1, 2),
    }
    shape = case.choose(0, 1, 2, 7), case.choose(1, 3), *case.choose_input_size(kernel_size, window["dilation"])
    check_locally_connected(case, shape, kernel_size, nan_count, **window)


@pytest.mark.parametrize("shape", [(70, 19, 9, 5), (3, 37, 3, 4), (131, 2, 3, 3), (0, 20, 5, 5), (2, 0, 5, 5)])
def test_locally_connected_in_chunks_matches_reference(shape):
    window = {"stride": (1, 1), "padding": reference.NO_PADDING, "dilation": (1, 1)}
    check_locally_connected(CaseGenerator(0), shape, (3, 3), 0, **window)


def check_locally_connected(case, shape, kernel_size, nan_count, **window):
    x = case.make_array(shape, nan_count)
    _, tap_views = reference.make_tap_views(x, kernel_size, **window)
    output_shape = case.choose(1, 4, 11), *tap_views[0, 0].shape[2:]
    w = case.make_array((*output_shape, x.shape[1], *kernel_size))
    bias = case.make_array(output_shape)
    dy = case.make_array((len(x), *output_shape), nan_count)
    y, dx, dw = reference.compute_locally_connected(x, w, dy, **window)
    assert_close(K.locally_connected2d(x, w, bias, out=case.make_out(y), **window), y + bias, case.dtype)
    assert_close(K.locally_connected2d(x, w, **window), y, case.dtype)
    for actual, expected in zip(K.locally_connected2d_backward(x, w, dy, **window), (dx, dw, dy.sum(0)), strict=True):
        assert_close(actual, expected, case.dtype)


@settings(max_examples=30)
@given(seeds)
def test_subsampling_matches_reference(seed):
    case = CaseGenerator(seed)
    x = case.make_array((2, case.choose(1, 6, 17), *case.choose_input_size((2, 2))))
    scale = case.make_array(x.shape[1])
    bias = case.make_array(x.shape[1])
    mean, dx, dy = reference.compute_pooling(x, case.make_array, (2, 2), (2, 2), reference.NO_PADDING, False)
    assert_close(K.subsample2d(x, scale, bias), 4 * mean * scale[:, None, None] + bias[:, None, None], case.dtype)
    expected_grads = (
        4 * dx * scale[:, None, None],
        (4 * mean * dy).sum(axis=(0, 2, 3)),
        dy.sum(axis=(0, 2, 3), dtype=float),
    )
    for actual, expected in zip(K.subsample2d_backward(x, scale, dy), expected_grads, strict=True):
        assert_close(actual, expected, case.dtype, 4)


ACTIVATIONS = {
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "scaled_tanh": lambda x: 1.7159 * np.tanh(2 * x / 3),
    "relu": lambda x: np.maximum(x, 0),
    "softmax": reference.compute_softmax,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@settings(max_examples=25)
@given(seeds)
def test_activation_matches_reference(name, seed):
    case = CaseGenerator(seed)
    function = ACTIVATIONS[name]
    shape = case.choose((1,), (15,), (3, 16), (2, 3, 17), (65,), (700, 131))
    axis = {"axis": case.choose(0, -1, len(shape) // 2)} if name == "softmax" else {}
    x = case.make_array(shape, nan_count=case.choose(0, 1))
    dy = case.make_array(shape)
    assert_close(getattr(K, name)(x, out=case.make_out(x), **axis), function(x.astype(float), **axis), case.dtype)
    x = np.where(np.abs(x) > 1e-3, x, 1).astype(float)  # no NaN, and away from ReLU's discontinuous derivative
    # Softmax's Jacobian is symmetric, like the others', so a central difference along dy is the gradient.
    step = 1e-5 * dy.astype(float)
    expected_dx = (function(x + step, **axis) - function(x - step, **axis)) / 2e-5
    dx = getattr(K, name + "_backward")(function(x, **axis).astype(case.dtype), dy, out=case.make_out(x), **axis)
    np.testing.assert_allclose(dx, expected_dx, atol=2e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_activation_is_within_four_ulp(name, dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(size=20_000) * scale for scale in (1e-30, 1e-4, 0.3, 2, 30, 200)]).astype(dtype)
    x = np.append(x, np.array([0, np.inf, -np.inf], dtype))
    with np.errstate(over="ignore"):
        exact = ACTIVATIONS[name](x.astype(np.longdouble))
    assert (np.abs(getattr(K, name)(x) - exact) <= 4 * np.spacing(np.abs(exact).astype(dtype))).all()


@settings(max_examples=30)
@given(seeds)
def test_rbf_matches_reference(seed):
    case = CaseGenerator(seed)
    row_count = case.choose(0, 1, 9, 300)
    centre_count = case.choose(1, 10, 17)
    width = case.choose(1, 16, 84)
    x = case.make_array((row_count, width), nan_count=case.choose(0, 1))
    centres = case.make_array((centre_count, width))
    dy = case.make_array((row_count, centre_count))
    differences = x[:, None].astype(float) - centres
    assert_close(K.rbf(x, centres, case.make_out(dy)), (differences**2).sum(axis=2), case.dtype)
    dx, grad_centres = K.rbf_backward(x, centres, dy)
    assert_close(dx, 2 * (differences * dy[..., None]).sum(axis=1), case.dtype)
    assert_close(grad_centres, -2 * (differences * dy[..., None]).sum(axis=0), case.dtype)
