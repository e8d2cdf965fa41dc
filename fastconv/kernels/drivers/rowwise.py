"""The driver of softmax and the RBF distances, and their gradients, on the rows of contiguous matrices."""

from typing import NamedTuple

from fastconv.kernels.drivers.launch import make_launcher
from fastconv.kernels.drivers.ranges import RangePlan, make_range_plan
from fastconv.microkernels.definition import FloatPointer
from fastconv.microkernels.rowwise import (
    RbfOperands,
    RowLayout,
    compute_distance_grads,
    compute_distances,
    softmax,
    softmax_backward,
)
from fastconv.runtime.jit import always_inline, jit_internal
from fastconv.runtime.pointers import make_pointer

SOFTMAX, SOFTMAX_BACKWARD, RBF, RBF_BACKWARD_DATA, RBF_BACKWARD_CENTRES = range(5)


class RowwiseJob(NamedTuple):
    """The last four fields are addresses. `src` is (row_count, width), and `centres` is (centre_count, width)."""

    operation: int
    row_count: int
    width: int
    centre_count: int
    src: int
    centres: int
    grad: int
    dst: int


@jit_internal
def _make_plan(job: RowwiseJob, like: FloatPointer, nan_safe: int, worker_count: int) -> RangePlan:
    if job.operation == RBF_BACKWARD_CENTRES:
        return make_range_plan(job.centre_count, job.width * job.row_count)
    return make_range_plan(job.row_count, job.width * max(1, job.centre_count))


@always_inline
def _run_item(
    job: RowwiseJob, plan: RangePlan, stage: int, item: int, shared: FloatPointer, private: FloatPointer
) -> bool:
    src = make_pointer(job.src, shared)
    centres = make_pointer(job.centres, shared)
    grad = make_pointer(job.grad, shared)
    dst = make_pointer(job.dst, shared)
    src_layout = RowLayout(job.width, job.width)
    distance_layout = RowLayout(job.centre_count, job.centre_count)
    start = item * plan.item_size
    stop = min(plan.size, start + plan.item_size)
    if job.operation == RBF:
        compute_distances(RbfOperands(src, centres, src_layout, dst, distance_layout), start, stop)
    elif job.operation > RBF:
        operands = RbfOperands(src, centres, src_layout, grad, distance_layout)
        compute_distance_grads(operands, dst, job.row_count, int(job.operation == RBF_BACKWARD_CENTRES), start, stop)
    elif job.operation == SOFTMAX and job.width:
        softmax(src, dst, src_layout, start, stop)
    elif job.width:
        softmax_backward(src, grad, dst, src_layout, start, stop)
    return False


launch_rowwise = make_launcher(RowwiseJob, _make_plan, _run_item)
