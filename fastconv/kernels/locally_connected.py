"""The locally connected layer: a convolution in which every output pixel has its own weights."""

import numpy as np
from numba.extending import register_jitable

from fastconv.kernels.arrays import (
    RANK_4,
    RANK_6,
    as_contiguous,
    as_real_array,
    get_address,
    get_compute_dtype,
    make_view,
    validate_rank,
    validate_shape,
)
from fastconv.kernels.drivers.locally_connected import (
    BACKWARD_DATA,
    BACKWARD_WEIGHTS,
    FORWARD,
    MACS_PER_WEIGHT_LOAD,
    LocallyConnectedJob,
    launch_locally_connected,
)
from fastconv.kernels.drivers.packing import TensorView
from fastconv.kernels.errors import ArgumentShapeError
from fastconv.kernels.outputs import finalize_dst, prepare_dst
from fastconv.kernels.type_aliases import Array, IntPerAxis, Padding, Shape
from fastconv.kernels.window import make_window_axes
from fastconv.planning.geometry import WindowAxis


@register_jitable
def locally_connected2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: IntPerAxis = 1,
    padding: Padding = 0,
    dilation: IntPerAxis = 1,
    out: Array | None = None,
    parallel: bool | None = None,
) -> Array:
    """(N, C, H, W), a weight of (F, H', W', C, kh, kw) and a bias of (F, H', W') give (N, F, H', W')."""
    arrays = as_real_array(input, "input"), as_real_array(weight, "weight"), as_real_array(bias, "bias")
    dtype = get_compute_dtype(arrays)
    src = make_view(arrays[0], RANK_4, "input")
    height, width, output_shape = _make_geometry(src, arrays[1], stride, padding, dilation)
    weights = as_contiguous(arrays[1], dtype)
    biases = as_contiguous(arrays[2], dtype)
    validate_shape(biases, output_shape[1:], "bias")
    dst = prepare_dst(out, output_shape, dtype, arrays)
    _fill_with_bias(dst, biases)
    job = LocallyConnectedJob(FORWARD, src, height, width, output_shape[1], get_address(weights), get_address(dst), 0)
    mac_count = (output_shape[0] + MACS_PER_WEIGHT_LOAD) * weights.size
    launch_locally_connected(job, dtype, mac_count, parallel, (arrays, weights))
    return finalize_dst(dst, out)


@register_jitable
def locally_connected2d_backward(
    input: Array,
    weight: Array,
    grad_output: Array,
    stride: IntPerAxis = 1,
    padding: Padding = 0,
    dilation: IntPerAxis = 1,
    parallel: bool | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of the input, the weight and the bias."""
    arrays = as_real_array(input, "input"), as_real_array(weight, "weight"), as_real_array(grad_output, "grad_output")
    dtype = get_compute_dtype(arrays)
    src = make_view(arrays[0], RANK_4, "input")
    height, width, output_shape = _make_geometry(src, arrays[1], stride, padding, dilation)
    weights = as_contiguous(arrays[1], dtype)
    grad = as_contiguous(arrays[2], dtype)
    validate_shape(grad, output_shape, "grad_output")
    grad_input = np.empty(src.shape, dtype)
    grad_weight = np.empty(weights.shape, dtype)
    operands = get_address(weights), get_address(grad)
    mac_count = (output_shape[0] + MACS_PER_WEIGHT_LOAD) * weights.size
    for direction, dst in (BACKWARD_DATA, get_address(grad_input)), (BACKWARD_WEIGHTS, get_address(grad_weight)):
        job = LocallyConnectedJob(direction, src, height, width, output_shape[1], *operands, dst)
        launch_locally_connected(job, dtype, mac_count, parallel, (arrays, weights, grad))
    return grad_input, grad_weight, grad.sum(axis=0)


@register_jitable
def _make_geometry(
    src: TensorView, weight: Array, stride: IntPerAxis, padding: Padding, dilation: IntPerAxis
) -> tuple[WindowAxis, WindowAxis, Shape]:
    """The height and width axes, and the output's shape."""
    shape = validate_rank(weight.shape, RANK_6, "weight")
    height, width = make_window_axes(src.shape, shape[4:], stride, padding, dilation, RANK_4, "weight")
    expected = shape[0], height.output_size, width.output_size, src.shape[1], shape[4], shape[5]
    if shape != expected:
        raise ArgumentShapeError("weight must have shape {} for input of shape {}, got {}", expected, src.shape, shape)
    return height, width, (src.shape[0], shape[0], height.output_size, width.output_size)


@register_jitable
def _fill_with_bias(dst: Array, bias: Array | None) -> None:
    if bias is None:
        dst.fill(0)
    else:
        np.add(np.zeros(1, dst.dtype), bias.ravel(), dst.reshape((len(dst), bias.size)))
