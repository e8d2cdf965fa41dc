"""The plans that the public kernels make for a call on NOMINAL_CORE_COUNT workers, without running it."""

import contextlib
import functools
from unittest import mock

import numpy as np
from numba import njit

from fastconv import kernels as K
from fastconv.kernels import activations, convolution, locally_connected, pooling
from fastconv.kernels.drivers import conv_backward_weights, conv_forward, elementwise
from fastconv.kernels.drivers import locally_connected as locally_connected_driver
from fastconv.kernels.drivers import pooling as pooling_driver
from fastconv.runtime.cpu import NOMINAL_CORE_COUNT
from fastconv.runtime.pointers import make_pointer

LAUNCHERS = [
    (convolution, "launch_conv_forward", conv_forward),
    (convolution, "launch_conv_backward_weights", conv_backward_weights),
    (pooling, "launch_pooling", pooling_driver),
    (locally_connected, "launch_locally_connected", locally_connected_driver),
    (activations, "launch_activation", elementwise),
]


@functools.cache
def compile_planner(driver):
    make_plan = driver._make_plan
    return njit(lambda job: make_plan(job, make_pointer(0, np.float32), 0, NOMINAL_CORE_COUNT))


def record_plans(call):
    """The plan of each job that `call()` launches."""
    plans = []

    def record_plan(driver, job, *_):
        plans.append(compile_planner(driver)(job))

    with contextlib.ExitStack() as stack:
        for module, name, driver in LAUNCHERS:
            stack.enter_context(mock.patch.object(module, name, functools.partial(record_plan, driver)))
        call()
    return plans


def make_zeros(*shape):
    return np.zeros(shape, np.float32)


def make_convolution_plans(shape, weight_shape, stride, padding, groups):
    """The plans of the forward, backward_data and backward_weights passes."""
    name = f"conv{len(shape) - 2}d"
    sizes = ((size + 2 * padding - k) // stride + 1 for size, k in zip(shape[2:], weight_shape[2:], strict=True))
    x = make_zeros(*shape)
    w = make_zeros(*weight_shape)
    dy = make_zeros(shape[0], weight_shape[0], *sizes)
    options = {"stride": stride, "padding": padding, "groups": groups}

    def run_passes():
        getattr(K, name)(x, w, **options)
        getattr(K, name + "_input")(shape, w, dy, **options)
        getattr(K, name + "_weight")(x, weight_shape, dy, **options)

    return record_plans(run_passes)


def make_pooling_plans(shape, kernel_size, stride):
    """The plans of max pooling's forward and backward passes."""
    name = f"max_pool{len(shape) - 2}d"
    x = make_zeros(*shape)
    return record_plans(
        lambda: getattr(K, name + "_backward")(x, getattr(K, name)(x, kernel_size, stride), kernel_size, stride)
    )


def make_locally_connected_plans(shape, out_channels, kernel_size):
    """The plans of the forward, backward_data and backward_weights passes."""
    x = make_zeros(*shape)
    w = make_zeros(out_channels, *(size - kernel_size + 1 for size in shape[2:]), shape[1], kernel_size, kernel_size)
    return record_plans(lambda: K.locally_connected2d_backward(x, w, K.locally_connected2d(x, w)))
