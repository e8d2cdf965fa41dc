"""The driver of the elementwise activations and their gradients, on contiguous arrays."""

from typing import NamedTuple

from fastconv.kernels.drivers.launch import make_launcher
from fastconv.kernels.drivers.ranges import RangePlan, make_range_plan
from fastconv.microkernels.activations import (
    RELU,
    SIGMOID,
    TANH,
    ActivationParameters,
    make_activation,
    make_activation_backward,
)
from fastconv.microkernels.definition import FloatPointer
from fastconv.runtime.integers import ceil_div
from fastconv.runtime.jit import always_inline, jit_internal
from fastconv.runtime.pointers import make_pointer
from fastconv.simd.offsets import get_lane_count

_relu, _sigmoid, _tanh = map(make_activation, (RELU, SIGMOID, TANH))
_relu_backward, _sigmoid_backward, _tanh_backward = map(make_activation_backward, (RELU, SIGMOID, TANH))


class ActivationJob(NamedTuple):
    """The last three fields are addresses. A nonzero `grad` selects the backward pass, whose `src` is the output."""

    activation: int
    amplitude: float
    slope: float
    size: int
    src: int
    grad: int
    dst: int


@jit_internal
def _make_plan(job: ActivationJob, like: FloatPointer, nan_safe: int, worker_count: int) -> RangePlan:
    lanes = get_lane_count(like)
    return make_range_plan(ceil_div(job.size, lanes), lanes)


@always_inline
def _run_item(
    job: ActivationJob, plan: RangePlan, stage: int, item: int, shared: FloatPointer, private: FloatPointer
) -> bool:
    src = make_pointer(job.src, shared)
    grad = make_pointer(job.grad, shared)
    dst = make_pointer(job.dst, shared)
    parameters = ActivationParameters(job.amplitude, job.slope)
    start = item * plan.item_size
    stop = min(plan.size, start + plan.item_size)
    if job.activation == RELU and job.grad:
        _relu_backward(src, grad, dst, job.size, parameters, start, stop)
    elif job.activation == RELU:
        _relu(src, dst, job.size, parameters, start, stop)
    elif job.activation == SIGMOID and job.grad:
        _sigmoid_backward(src, grad, dst, job.size, parameters, start, stop)
    elif job.activation == SIGMOID:
        _sigmoid(src, dst, job.size, parameters, start, stop)
    elif job.grad:
        _tanh_backward(src, grad, dst, job.size, parameters, start, stop)
    else:
        _tanh(src, dst, job.size, parameters, start, stop)
    return False


launch_activation = make_launcher(ActivationJob, _make_plan, _run_item)
