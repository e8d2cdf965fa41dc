"""Medium and large calls have enough work items for many cores, and no result depends on who runs them."""

from functools import partial

import numpy as np
import pytest

from bench.kernels import CONVOLUTIONS
from fastconv import kernels as K
from fastconv.kernels.drivers.conv_backward_weights import MAX_PARTIAL_SUM_BYTES
from fastconv.kernels.drivers.conv_descriptor import WINOGRAD_NHWC
from fastconv.runtime.cpu import NOMINAL_CORE_COUNT
from tests.interpreter import run_python_code
from tests.kernels import plans

MEDIUM_CORE_COUNT = 16
# The cases with too little work, or too few Winograd tiles, for that many items: each pass's minimum on any CPU.
SMALL_CONVOLUTIONS = {
    "LeNet C5": (3, 3, 2),
    "batch 1, LeNet C3": (1, 1, 1),
    "batch 1, 3 to 16": (14, 14, 14),
    "batch 1, 64": (5, 5, 2),
    "3x3, 64": (11, 11, 4),
    "3x3, 256": (12, 12, 8),
}
LARGE_CONVOLUTIONS = {
    "7x7 / 2": ((16, 3, 224, 224), (64, 3, 7, 7), 2, 3, 1),
    "3x3, 64": ((32, 64, 56, 56), (64, 64, 3, 3), 1, 1, 1),
    "3x3, 256": ((256, 256, 14, 14), (256, 256, 3, 3), 1, 1, 1),
    "3x3 / 2": ((64, 128, 28, 28), (256, 128, 3, 3), 2, 1, 1),
    "1x1": ((128, 512, 7, 7), (2048, 512, 1, 1), 1, 0, 1),
    "depthwise": ((64, 144, 56, 56), (144, 1, 3, 3), 1, 1, 144),
}


def count_gemm_items(forward, backward_data, backward_weights):
    return forward.item_counts[1], backward_data.item_counts[1], backward_weights.item_counts[0]


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_medium_convolution_fills_a_laptop(name):
    pass_plans = plans.make_convolution_plans(*CONVOLUTIONS[name])
    # Each Winograd partial sum needs an inverse transform, so its items must be larger.
    min_weight_items = MEDIUM_CORE_COUNT // (2 if pass_plans[2].implementation == WINOGRAD_NHWC else 1)
    expected = SMALL_CONVOLUTIONS.get(name, (MEDIUM_CORE_COUNT, MEDIUM_CORE_COUNT, min_weight_items))
    item_counts = count_gemm_items(*pass_plans)
    assert np.greater_equal(item_counts, expected).all(), item_counts


@pytest.mark.parametrize("name", LARGE_CONVOLUTIONS)
def test_large_convolution_fills_a_server(name):
    pass_plans = plans.make_convolution_plans(*LARGE_CONVOLUTIONS[name])
    assert min(count_gemm_items(*pass_plans)) >= NOMINAL_CORE_COUNT
    assert pass_plans[2].workspace.shared_bytes <= MAX_PARTIAL_SUM_BYTES


def test_large_weights_are_prepacked_and_reduced_in_parallel():
    forward, backward_data, backward_weights = plans.make_convolution_plans((64, 512, 7, 7), (512, 512, 3, 3), 1, 1, 1)
    item_counts = forward.item_counts[0], backward_data.item_counts[0], backward_weights.item_counts[1]
    assert min(item_counts) >= NOMINAL_CORE_COUNT


@pytest.mark.parametrize(
    "shape, kernel_size, expected",
    [
        ((16, 16, 64, 64), 2, NOMINAL_CORE_COUNT),
        ((32, 64, 56, 56), 3, NOMINAL_CORE_COUNT),
        ((1, 3, 1000, 1000), 3, MEDIUM_CORE_COUNT),
        ((1, 1, 4000, 4000), 3, NOMINAL_CORE_COUNT),
        ((2, 1, 1_000_000), 4, MEDIUM_CORE_COUNT),
    ],
)
def test_pooling_has_enough_items(shape, kernel_size, expected):
    forward, backward = plans.make_pooling_plans(shape, kernel_size, 2)
    assert min(forward.item_counts[0], *filter(None, backward.item_counts)) >= expected


@pytest.mark.parametrize(
    "shape, out_channels, kernel_size, expected",
    [
        ((128, 1, 32, 32), 6, 5, 12),
        ((8, 32, 24, 24), 32, 3, MEDIUM_CORE_COUNT),
        ((64, 16, 32, 32), 16, 3, MEDIUM_CORE_COUNT),
        ((256, 64, 8, 8), 32, 3, NOMINAL_CORE_COUNT),
    ],
)
def test_locally_connected_has_enough_items(shape, out_channels, kernel_size, expected):
    forward, backward_data, backward_weights = plans.make_locally_connected_plans(shape, out_channels, kernel_size)
    assert min(forward.item_counts[0], *backward_data.item_counts, backward_weights.item_counts[0]) >= expected


def test_activation_items_grow_with_the_array():
    sizes = 10**3, 10**5, 10**7, 10**8
    counts = [plans.record_plans(partial(K.tanh, plans.make_zeros(size)))[0].item_counts[0] for size in sizes]
    assert counts[0] == 1 and counts == sorted(set(counts)) and counts[2] >= 2 * NOMINAL_CORE_COUNT


THREAD_COUNT_SOURCE = """
import numpy as np
from fastconv import kernels as K

rng = np.random.default_rng(0)
x, w, image, local_x, local_w = (
    rng.standard_normal(shape, np.float32)
    for shape in [(8, 160, 12, 12), (200, 160, 3, 3), (1, 2, 700, 600), (70, 20, 12, 12), (8, 10, 10, 20, 3, 3)]
)

def run_kernels(parallel):
    for algorithm in "direct", "winograd":
        options = {"algorithm": algorithm, "parallel": parallel}
        yield (y := K.conv2d(x, w, **options))
        yield K.conv2d_input(x.shape, w, y, **options)
        yield K.conv2d_weight(x, w.shape, y, **options)
    shape_rng = np.random.default_rng(1)
    for _ in range(40):  # the blocks of these two passes depend on the thread count
        kernel_size, stride, groups = (int(shape_rng.choice(c)) for c in ((1, 3, 3, 5), (1, 1, 2), (1, 1, 2)))
        batch_size, channels, filters, *sizes = shape_rng.integers([1, 1, 1, 9, 9], [9, 40, 150, 70, 150]).tolist()
        src = shape_rng.standard_normal((batch_size, groups * channels, *sizes), np.float32)
        weights = shape_rng.standard_normal((groups * filters, channels, kernel_size, kernel_size), np.float32)
        options = {"stride": stride, "padding": int(shape_rng.integers(3)), "groups": groups, "parallel": parallel}
        yield (y := K.conv2d(src, weights, **options))
        yield K.conv2d_input(src.shape, weights, y, **options)
    yield (y := K.avg_pool2d(image, 5, 1, parallel=parallel))
    yield K.avg_pool2d_backward(image, y, 5, 1, parallel=parallel)
    yield (y := K.locally_connected2d(local_x, local_w, parallel=parallel))
    yield from K.locally_connected2d_backward(local_x, local_w, y, parallel=parallel)

print(all(map(np.array_equal, run_kernels(True), run_kernels(False))))
"""


def test_sixteen_threads_are_bitwise_equal_to_one():
    assert run_python_code(THREAD_COUNT_SOURCE, NUMBA_NUM_THREADS=16) == "True\n"
