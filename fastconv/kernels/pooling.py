"""Pooling and subsampling of (N, C, H, W) or (N, C, T), and their gradients.

`stride` defaults to `kernel_size`. Average pooling counts padding as zero, and max pooling ignores it.
"""

from numba.extending import register_jitable

from fastconv.kernels.arrays import (
    RANK_3,
    RANK_4,
    as_contiguous,
    as_real_array,
    get_address,
    get_compute_dtype,
    make_view,
    squeeze_to_rank,
    validate_rank,
    validate_shape,
)
from fastconv.kernels.convolution import conv2d, conv2d_bias, conv2d_input, conv2d_weight
from fastconv.kernels.drivers.packing import TensorView
from fastconv.kernels.drivers.pooling import MACS_PER_ELEMENT, PoolingJob, launch_pooling
from fastconv.kernels.errors import ArgumentShapeError
from fastconv.kernels.outputs import finalize_dst, prepare_dst
from fastconv.kernels.type_aliases import Array, DType, IntPerAxis, Padding, Rank, Shape
from fastconv.kernels.window import get_pool_stride, make_window_axes, parse_pair
from fastconv.planning.geometry import WindowAxis

type PoolOptions = tuple[IntPerAxis, IntPerAxis | None, Padding]  # kernel_size, stride, padding


@register_jitable
def avg_pool2d(
    input: Array,
    kernel_size: IntPerAxis,
    stride: IntPerAxis | None = None,
    padding: Padding = 0,
    out: Array | None = None,
    parallel: bool | None = None,
) -> Array:
    """The mean of each window."""
    return _run_forward(RANK_4, input, (kernel_size, stride, padding), False, out, parallel)


@register_jitable
def max_pool2d(
    input: Array,
    kernel_size: IntPerAxis,
    stride: IntPerAxis | None = None,
    padding: Padding = 0,
    out: Array | None = None,
    parallel: bool | None = None,
) -> Array:
    """The maximum of each window, which is NaN if the window holds one."""
    return _run_forward(RANK_4, input, (kernel_size, stride, padding), True, out, parallel)


@register_jitable
def avg_pool1d(
    input: Array,
    kernel_size: IntPerAxis,
    stride: IntPerAxis | None = None,
    padding: Padding = 0,
    out: Array | None = None,
    parallel: bool | None = None,
) -> Array:
    return _run_forward(RANK_3, input, (kernel_size, stride, padding), False, out, parallel)


@register_jitable
def max_pool1d(
    input: Array,
    kernel_size: IntPerAxis,
    stride: IntPerAxis | None = None,
    padding: Padding = 0,
    out: Array | None = None,
    parallel: bool | None = None,
) -> Array:
    return _run_forward(RANK_3, input, (kernel_size, stride, padding), True, out, parallel)


@register_jitable
def avg_pool2d_backward(
    input: Array,
    grad_output: Array,
    kernel_size: IntPerAxis,
    stride: IntPerAxis | None = None,
    padding: Padding = 0,
    out: Array | None = None,
    parallel: bool | None = None,
) -> Array:
    """The gradient of the input, of which only the shape is used."""
    return _run_backward(RANK_4, input, grad_output, (kernel_size, stride, padding), False, out, parallel)


@register_jitable
def max_pool2d_backward(
    input: Array,
    grad_output: Array,
    kernel_size: IntPerAxis,
    stride: IntPerAxis | None = None,
    padding: Padding = 0,
    out: Array | None = None,
    parallel: bool | None = None,
) -> Array:
    """The gradient of the input. Among tied maxima, the first receives a window's whole gradient."""
    return _run_backward(RANK_4, input, grad_output, (kernel_size, stride, padding), True, out, parallel)


@register_jitable
def avg_pool1d_backward(
    input: Array,
    grad_output: Array,
    kernel_size: IntPerAxis,
    stride: IntPerAxis | None = None,
    padding: Padding = 0,
    out: Array | None = None,
    parallel: bool | None = None,
) -> Array:
    return _run_backward(RANK_3, input, grad_output, (kernel_size, stride, padding), False, out, parallel)


@register_jitable
def max_pool1d_backward(
    input: Array,
    grad_output: Array,
    kernel_size: IntPerAxis,
    stride: IntPerAxis | None = None,
    padding: Padding = 0,
    out: Array | None = None,
    parallel: bool | None = None,
) -> Array:
    return _run_backward(RANK_3, input, grad_output, (kernel_size, stride, padding), True, out, parallel)


@register_jitable
def subsample2d(
    input: Array, coefficient: Array, bias: Array, out: Array | None = None, parallel: bool | None = None
) -> Array:
    """coefficient * (sum of each 2x2 block) + bias, with one coefficient and one bias for each channel."""
    src = as_real_array(input, "input")
    coefficients = as_real_array(coefficient, "coefficient")
    dtype = get_compute_dtype((src, coefficients, as_real_array(bias, "bias")))
    weight = _make_depthwise_weight(src, coefficients, dtype)
    return conv2d(src, weight, bias, 2, 0, 1, max(1, len(weight)), out, None, "direct", parallel)


@register_jitable
def subsample2d_backward(
    input: Array, coefficient: Array, grad_output: Array, parallel: bool | None = None
) -> tuple[Array, Array, Array]:
    """The gradients of the input, the coefficient and the bias."""
    arrays = (
        as_real_array(input, "input"),
        as_real_array(coefficient, "coefficient"),
        as_real_array(grad_output, "grad_output"),
    )
    dtype = get_compute_dtype(arrays)
    src = arrays[0]
    weight = _make_depthwise_weight(src, arrays[1], dtype)
    grad = as_contiguous(arrays[2], dtype)
    groups = max(1, len(weight))
    grad_input = conv2d_input(src.shape, weight, grad, 2, 0, 1, groups, None, None, "direct", parallel)
    grad_taps = conv2d_weight(src, weight.shape, grad, 2, 0, 1, groups, None, None, "direct", parallel)
    grad_coefficient = grad_taps[:, 0, 0, 0] + grad_taps[:, 0, 0, 1] + grad_taps[:, 0, 1, 0] + grad_taps[:, 0, 1, 1]
    return grad_input, grad_coefficient, conv2d_bias(grad, None, parallel)


@register_jitable
def _make_depthwise_weight(src: Array, coefficients: Array, dtype: DType) -> Array:
    """The weight of the depthwise convolution that equals subsampling."""
    channels = validate_rank(src.shape, RANK_4, "input")[1]
    validate_shape(coefficients, (channels,), "coefficient")
    return as_contiguous(coefficients, dtype).repeat(4).reshape((channels, 1, 2, 2))


@register_jitable
def _make_geometry(rank: Rank, src: TensorView, options: PoolOptions) -> tuple[WindowAxis, WindowAxis, Shape]:
    """The height and width axes, and the output's shape."""
    kernel_size, stride, padding = options
    window_shape = parse_pair(kernel_size, rank, "kernel_size")
    pool_stride = get_pool_stride(stride, kernel_size)
    height, width = make_window_axes(src.shape, window_shape, pool_stride, padding, 1, rank, "kernel_size")
    for axis in height, width:
        last_start = (axis.output_size - 1) * axis.stride - axis.pad_before
        if axis.output_size and (axis.pad_before >= axis.kernel_size or last_start >= axis.input_size):
            axis_padding = axis.pad_before, axis.pad_after
            message = "padding {} leaves a window of {} with no element of the input of shape {}"
            raise ArgumentShapeError(message, axis_padding, window_shape, squeeze_to_rank(src.shape, rank))
    return height, width, squeeze_to_rank((src.shape[0], src.shape[1], height.output_size, width.output_size), rank)


@register_jitable
def _run_forward(
    rank: Rank, input: Array, options: PoolOptions, is_max: bool, out: Array | None, parallel: bool | None
) -> Array:
    arrays = (as_real_array(input, "input"),)
    dtype = get_compute_dtype(arrays)
    src = make_view(arrays[0], rank, "input")
    height, width, output_shape = _make_geometry(rank, src, options)
    dst = prepare_dst(out, output_shape, dtype, arrays)
    scale = 1 / (height.kernel_size * width.kernel_size)
    job = PoolingJob(src, src, height, width, is_max, False, scale, get_address(dst))
    launch_pooling(job, dtype, MACS_PER_ELEMENT * arrays[0].size, parallel, arrays)
    return finalize_dst(dst, out)


@register_jitable
def _run_backward(
    rank: Rank,
    input: Array,
    grad_output: Array,
    options: PoolOptions,
    is_max: bool,
    out: Array | None,
    parallel: bool | None,
) -> Array:
    arrays = as_real_array(input, "input"), as_real_array(grad_output, "grad_output")
    dtype = get_compute_dtype(arrays)
    src = make_view(arrays[0], rank, "input")
    grad = make_view(arrays[1], rank, "grad_output")
    height, width, output_shape = _make_geometry(rank, src, options)
    validate_shape(arrays[1], output_shape, "grad_output")
    dst = prepare_dst(out, squeeze_to_rank(src.shape, rank), dtype, arrays)
    scale = 1 / (height.kernel_size * width.kernel_size)
    job = PoolingJob(src, grad, height, width, is_max, True, scale, get_address(dst))
    launch_pooling(job, dtype, 2 * MACS_PER_ELEMENT * dst.size, parallel, arrays)
    return finalize_dst(dst, out)
