"""The kernels against PyTorch and SciPy, called with the same arguments."""

import numpy as np
import pytest
from scipy import signal

from fastconv import kernels as K
from tests.kernels.reference import assert_close

rng = np.random.default_rng(0)


@pytest.mark.parametrize("name", ["correlate2d", "convolve2d"])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("image_shape", [(1, 1), (4, 4), (9, 20), (37, 50)])
@pytest.mark.parametrize("kernel_shape", [(1, 1), (2, 2), (3, 4), (4, 3), (5, 5), (10, 21)])
def test_correlation_matches_scipy(name, mode, image_shape, kernel_shape):
    image = rng.normal(size=image_shape)
    kernel = rng.normal(size=kernel_shape)
    assert_close(getattr(K, name)(image, kernel, mode), getattr(signal, name)(image, kernel, mode), np.float64)


def test_valid_mode_rejects_operands_that_do_not_cover_each_other():
    with pytest.raises(ValueError, match=r"\(3, 9\).*\(5, 5\)"):
        K.correlate2d(np.ones((3, 9)), np.ones((5, 5)), "valid")


@pytest.mark.parametrize(
    "shape, weight_shape, options",
    [
        ((3, 6, 14, 14), (16, 6, 5, 5), {}),
        ((2, 4, 17, 20), (6, 2, 3, 2), {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1), "groups": 2}),
        ((2, 8, 9, 9), (8, 1, 3, 3), {"padding": 1, "groups": 8}),
        ((4, 32, 12, 12), (48, 32, 3, 3), {"padding": 1}),
        ((2, 5, 301), (7, 5, 9), {"stride": 2, "padding": 4}),
        ((3, 6, 40), (6, 2, 4), {"dilation": 3, "groups": 3}),
    ],
)
def test_convolution_matches_pytorch(shape, weight_shape, options):
    torch = pytest.importorskip("torch")
    name = f"conv{len(shape) - 2}d"
    x, w, bias = (rng.normal(size=size) for size in (shape, weight_shape, weight_shape[0]))
    y = getattr(torch.nn.functional, name)(*map(torch.tensor, (x, w, bias)), **options).numpy()
    dy = rng.normal(size=y.shape)
    assert_close(getattr(K, name)(x, w, bias, **options), y, np.float64)
    for suffix, arguments in ("_input", (shape, w, dy)), ("_weight", (x, weight_shape, dy)):
        tensors = (value if isinstance(value, tuple) else torch.tensor(value) for value in arguments)
        expected = getattr(torch.nn.grad, name + suffix)(*tensors, **options).numpy()
        assert_close(getattr(K, name + suffix)(*arguments, **options), expected, np.float64)
    assert_close(getattr(K, name + "_bias")(dy), dy.reshape(*dy.shape[:2], -1).sum(axis=(0, 2)), np.float64)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kernel_size", [(3, 3), (2, 4), (4,)])
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_same_and_valid_padding_match_pytorch(kernel_size, padding):
    torch = pytest.importorskip("torch")
    name = f"conv{len(kernel_size)}d"
    x = rng.normal(size=(2, 3, 11, 12)[: 2 + len(kernel_size)])
    w = rng.random((4, 3, *kernel_size))
    expected = getattr(torch.nn.functional, name)(torch.tensor(x), torch.tensor(w), padding=padding).numpy()
    assert_close(getattr(K, name)(x, w, padding=padding), expected, np.float64)


@pytest.mark.parametrize("name", ["avg_pool1d", "max_pool1d", "avg_pool2d", "max_pool2d"])
@pytest.mark.parametrize("window", [(2,), (3,), (3, 2, 1), (2, 1), (5, 3, 2)])
def test_pooling_with_ties_matches_pytorch(name, window):
    torch = pytest.importorskip("torch")
    x = torch.tensor(rng.normal(size=(2, 3, 35, 18)[: 2 + int(name[-2])]).round(), requires_grad=True)
    y = getattr(torch.nn.functional, name)(x, *window)
    y.backward(dy := torch.tensor(rng.normal(size=y.shape)))
    assert_close(getattr(K, name)(x.detach(), *window), y.detach().numpy(), np.float64)
    assert_close(getattr(K, name + "_backward")(x.detach(), dy, *window), x.grad.numpy(), np.float64)
