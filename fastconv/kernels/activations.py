"""Activations, softmax and RBF distances. Except for `rbf_backward`, a gradient takes the forward output."""

import numpy as np
from numba.extending import register_jitable

from fastconv.kernels.arrays import (
    RANK_2,
    as_contiguous,
    as_real_array,
    get_address,
    get_compute_dtype,
    validate_rank,
    validate_shape,
)
from fastconv.kernels.drivers.elementwise import ActivationJob, launch_activation
from fastconv.kernels.drivers.rowwise import (
    RBF,
    RBF_BACKWARD_CENTRES,
    RBF_BACKWARD_DATA,
    SOFTMAX,
    SOFTMAX_BACKWARD,
    RowwiseJob,
    launch_rowwise,
)
from fastconv.kernels.errors import ArgumentError, ArgumentShapeError
from fastconv.kernels.outputs import finalize_dst, prepare_dst
from fastconv.kernels.type_aliases import Array, DType
from fastconv.microkernels.activations import RELU, SIGMOID, TANH

# LeNet-5's scaled tanh.
AMPLITUDE = 1.7159
SLOPE = 2 / 3

# Costs in multiply-adds, for one element or one term of a distance.
RELU_MACS = 4
EXP_MACS = 12
SOFTMAX_MACS = 24
RBF_MACS = 4


@register_jitable
def tanh(x: Array, out: Array | None = None, parallel: bool | None = None) -> Array:
    """The hyperbolic tangent, within 4 ulp."""
    return _run_activation(TANH, 1.0, 1.0, x, None, out, parallel)


@register_jitable
def sigmoid(x: Array, out: Array | None = None, parallel: bool | None = None) -> Array:
    """1 / (1 + exp(-x)), within 4 ulp."""
    return _run_activation(SIGMOID, 1.0, 1.0, x, None, out, parallel)


@register_jitable
def scaled_tanh(
    x: Array, amplitude: float = AMPLITUDE, slope: float = SLOPE, out: Array | None = None, parallel: bool | None = None
) -> Array:
    """amplitude * tanh(slope * x)."""
    return _run_activation(TANH, float(amplitude), float(slope), x, None, out, parallel)


@register_jitable
def relu(x: Array, out: Array | None = None, parallel: bool | None = None) -> Array:
    """max(x, 0), and NaN for NaN."""
    return _run_activation(RELU, 1.0, 1.0, x, None, out, parallel)


@register_jitable
def tanh_backward(output: Array, grad_output: Array, out: Array | None = None, parallel: bool | None = None) -> Array:
    return _run_activation(TANH, 1.0, 1.0, output, grad_output, out, parallel)


@register_jitable
def sigmoid_backward(
    output: Array, grad_output: Array, out: Array | None = None, parallel: bool | None = None
) -> Array:
    return _run_activation(SIGMOID, 1.0, 1.0, output, grad_output, out, parallel)


@register_jitable
def scaled_tanh_backward(
    output: Array,
    grad_output: Array,
    amplitude: float = AMPLITUDE,
    slope: float = SLOPE,
    out: Array | None = None,
    parallel: bool | None = None,
) -> Array:
    if amplitude == 0:
        raise ArgumentError("amplitude must not be zero, got {}", amplitude)
    return _run_activation(TANH, float(amplitude), float(slope), output, grad_output, out, parallel)


@register_jitable
def relu_backward(output: Array, grad_output: Array, out: Array | None = None, parallel: bool | None = None) -> Array:
    return _run_activation(RELU, 1.0, 1.0, output, grad_output, out, parallel)


@register_jitable
def softmax(x: Array, axis: int = -1, out: Array | None = None, parallel: bool | None = None) -> Array:
    src = as_real_array(x, "x")
    return _run_softmax(SOFTMAX, src, src, axis, out, parallel)


@register_jitable
def softmax_backward(
    output: Array, grad_output: Array, axis: int = -1, out: Array | None = None, parallel: bool | None = None
) -> Array:
    src = as_real_array(output, "output")
    grad = as_real_array(grad_output, "grad_output")
    return _run_softmax(SOFTMAX_BACKWARD, src, grad, axis, out, parallel)


@register_jitable
def rbf(input: Array, centres: Array, out: Array | None = None, parallel: bool | None = None) -> Array:
    """The squared distance of each row of (N, features) to each row of (units, features): (N, units)."""
    arrays = as_real_array(input, "input"), as_real_array(centres, "centres")
    dtype = get_compute_dtype(arrays)
    dst = prepare_dst(out, _get_rbf_shape(arrays[0], arrays[1]), dtype, arrays)
    _launch_rbf(RBF, as_contiguous(arrays[0], dtype), as_contiguous(arrays[1], dtype), None, dst, dtype, parallel)
    return finalize_dst(dst, out)


@register_jitable
def rbf_backward(input: Array, centres: Array, grad_output: Array, parallel: bool | None = None) -> tuple[Array, Array]:
    """The gradients of the input and of the centres."""
    arrays = as_real_array(input, "input"), as_real_array(centres, "centres"), as_real_array(grad_output, "grad_output")
    dtype = get_compute_dtype(arrays)
    validate_shape(arrays[2], _get_rbf_shape(arrays[0], arrays[1]), "grad_output")
    src = as_contiguous(arrays[0], dtype)
    centre_rows = as_contiguous(arrays[1], dtype)
    grad = as_contiguous(arrays[2], dtype)
    grad_input = np.empty(src.shape, dtype)
    grad_centres = np.empty(centre_rows.shape, dtype)
    _launch_rbf(RBF_BACKWARD_DATA, src, centre_rows, grad, grad_input, dtype, parallel)
    _launch_rbf(RBF_BACKWARD_CENTRES, src, centre_rows, grad, grad_centres, dtype, parallel)
    return grad_input, grad_centres


@register_jitable
def _run_activation(
    activation: int,
    amplitude: float,
    slope: float,
    x: Array,
    grad_output: Array | None,
    out: Array | None,
    parallel: bool | None,
) -> Array:
    """With a `grad_output` it runs the backward pass, and `x` is the forward output."""
    arrays = as_real_array(x, "x" if grad_output is None else "output"), as_real_array(grad_output, "grad_output")
    dtype = get_compute_dtype(arrays)
    src = as_contiguous(arrays[0], dtype)
    grad = as_contiguous(arrays[1], dtype)
    dst = prepare_dst(out, src.shape, dtype, arrays)
    validate_shape(grad, src.shape, "grad_output")
    job = ActivationJob(activation, amplitude, slope, src.size, get_address(src), get_address(grad), get_address(dst))
    launch_activation(job, dtype, (RELU_MACS if activation == RELU else EXP_MACS) * src.size, parallel, (src, grad))
    return finalize_dst(dst, out)


@register_jitable
def _run_softmax(operation: int, src: Array, grad: Array, axis: int, out: Array | None, parallel: bool | None) -> Array:
    """For SOFTMAX, `grad` is `src` again."""
    dtype = get_compute_dtype((src, grad))
    shape = src.shape
    validate_shape(grad, shape, "grad_output")
    if not -len(shape) <= axis < len(shape):
        raise ArgumentShapeError("axis {} is out of range for shape {}", axis, shape)
    dst = prepare_dst(out, shape, dtype, (src, grad))
    if not dst.size:
        return finalize_dst(dst, out)
    width = shape[axis]
    inner_size = 1
    for inner_axis in range(axis % len(shape) + 1, len(shape)):
        inner_size *= shape[inner_axis]
    outer_size = dst.size // (width * inner_size)
    shape_3d = outer_size, width, inner_size
    src_rows = as_contiguous(src, dtype).reshape(shape_3d)
    grad_rows = as_contiguous(grad, dtype).reshape(shape_3d)
    dst_rows = dst.reshape(shape_3d)
    if inner_size > 1:  # the microkernel reduces over the last axis
        src_rows = src_rows.transpose((0, 2, 1)).copy()
        grad_rows = src_rows if operation == SOFTMAX else grad_rows.transpose((0, 2, 1)).copy()
        dst_rows = np.empty((outer_size, inner_size, width), dtype)
    addresses = get_address(src_rows), 0, get_address(grad_rows), get_address(dst_rows)
    job = RowwiseJob(operation, outer_size * inner_size, width, 0, *addresses)
    launch_rowwise(job, dtype, SOFTMAX_MACS * dst.size, parallel, (src_rows, grad_rows))
    if inner_size > 1:
        finalize_dst(dst_rows, dst.reshape(shape_3d).transpose((0, 2, 1)))
    return finalize_dst(dst, out)


@register_jitable
def _get_rbf_shape(src: Array, centres: Array) -> tuple[int, int]:
    """Validate the operands, and return the output's shape."""
    row_count, width = validate_rank(src.shape, RANK_2, "input")
    centre_count, centre_width = validate_rank(centres.shape, RANK_2, "centres")
    if width != centre_width:
        raise ArgumentShapeError("centres of shape {} do not fit input of shape {}", centres.shape, src.shape)
    return row_count, centre_count


@register_jitable
def _launch_rbf(
    operation: int, src: Array, centres: Array, grad: Array | None, dst: Array, dtype: DType, parallel: bool | None
) -> None:
    row_count, width = validate_rank(src.shape, RANK_2, "input")
    centre_count, _ = validate_rank(centres.shape, RANK_2, "centres")
    addresses = get_address(src), get_address(centres), get_address(grad), get_address(dst)
    job = RowwiseJob(operation, row_count, width, centre_count, *addresses)
    launch_rowwise(job, dtype, RBF_MACS * row_count * centre_count * width, parallel, (src, centres, grad))
