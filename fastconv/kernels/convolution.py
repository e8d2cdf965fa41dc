"""Convolution in one and two dimensions, and its gradients, on arrays in PyTorch's layouts."""

import numpy as np
from numba.extending import register_jitable

import fastconv.planning.jittable  # noqa: F401
from fastconv.kernels.arrays import (
    RANK_2,
    RANK_3,
    RANK_4,
    as_contiguous,
    as_real_array,
    expand_to_nchw,
    get_address,
    get_compute_dtype,
    make_view,
    squeeze_to_rank,
    validate_rank,
    validate_shape,
)
from fastconv.kernels.connections import parse_connections
from fastconv.kernels.drivers.conv_backward_weights import ConvBackwardWeightsJob, launch_conv_backward_weights
from fastconv.kernels.drivers.conv_descriptor import (
    AUTO,
    DIRECT,
    WINOGRAD,
    ConvDescriptor,
    count_macs,
    is_winograd_supported,
)
from fastconv.kernels.drivers.conv_forward import ConvForwardJob, launch_conv_forward
from fastconv.kernels.drivers.packing import FLOAT64_CODE, TensorView
from fastconv.kernels.errors import ArgumentError, ArgumentShapeError
from fastconv.kernels.outputs import finalize_dst, prepare_dst
from fastconv.kernels.type_aliases import Array, Connections, IntPerAxis, Padding, Rank, Shape
from fastconv.kernels.window import make_window_axes
from fastconv.planning.geometry import make_axis

type ConvOptions = tuple[IntPerAxis, Padding, IntPerAxis, int, str]  # stride, padding, dilation, groups, algorithm

_SINGLE_PIXEL_AXIS = make_axis(1)


@register_jitable
def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: IntPerAxis = 1,
    padding: Padding = 0,
    dilation: IntPerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
    connections: Connections = None,
    algorithm: str = "auto",
    parallel: bool | None = None,
) -> Array:
    """Correlate (N, C, H, W) with a weight of (F, C / groups, kh, kw), and add a bias of (F,): (N, F, H', W').

    `padding` is an integer, an integer or (before, after) for each axis, "same" or "valid". `connections` is an
    (F, C / groups) array of booleans, or each filter's list of input channels; other weights are not read.
    `algorithm` is "auto", "direct" or "winograd".
    """
    options = stride, padding, dilation, groups, algorithm
    return _run_forward(RANK_4, input, weight, bias, options, out, connections, parallel)


@register_jitable
def conv1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: IntPerAxis = 1,
    padding: Padding = 0,
    dilation: IntPerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
    connections: Connections = None,
    algorithm: str = "auto",
    parallel: bool | None = None,
) -> Array:
    """conv2d for (N, C, T) and a weight of (F, C / groups, k). A pair of paddings is (before, after)."""
    options = stride, padding, dilation, groups, algorithm
    return _run_forward(RANK_3, input, weight, bias, options, out, connections, parallel)


@register_jitable
def conv2d_input(
    input_size: Shape,
    weight: Array,
    grad_output: Array,
    stride: IntPerAxis = 1,
    padding: Padding = 0,
    dilation: IntPerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
    connections: Connections = None,
    algorithm: str = "auto",
    parallel: bool | None = None,
) -> Array:
    """The gradient of conv2d's input, whose shape is `input_size`."""
    options = stride, padding, dilation, groups, algorithm
    return _run_backward_data(RANK_4, input_size, weight, grad_output, options, out, connections, parallel)


@register_jitable
def conv1d_input(
    input_size: Shape,
    weight: Array,
    grad_output: Array,
    stride: IntPerAxis = 1,
    padding: Padding = 0,
    dilation: IntPerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
    connections: Connections = None,
    algorithm: str = "auto",
    parallel: bool | None = None,
) -> Array:
    """The gradient of conv1d's input, whose shape is `input_size`."""
    options = stride, padding, dilation, groups, algorithm
    return _run_backward_data(RANK_3, input_size, weight, grad_output, options, out, connections, parallel)


@register_jitable
def conv2d_weight(
    input: Array,
    weight_size: Shape,
    grad_output: Array,
    stride: IntPerAxis = 1,
    padding: Padding = 0,
    dilation: IntPerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
    connections: Connections = None,
    algorithm: str = "auto",
    parallel: bool | None = None,
) -> Array:
    """The gradient of conv2d's weight, whose shape is `weight_size`. It is zero for absent connections."""
    options = stride, padding, dilation, groups, algorithm
    return _run_backward_weights(RANK_4, input, weight_size, grad_output, options, out, connections, parallel)


@register_jitable
def conv1d_weight(
    input: Array,
    weight_size: Shape,
    grad_output: Array,
    stride: IntPerAxis = 1,
    padding: Padding = 0,
    dilation: IntPerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
    connections: Connections = None,
    algorithm: str = "auto",
    parallel: bool | None = None,
) -> Array:
    """The gradient of conv1d's weight, whose shape is `weight_size`."""
    options = stride, padding, dilation, groups, algorithm
    return _run_backward_weights(RANK_3, input, weight_size, grad_output, options, out, connections, parallel)


@register_jitable
def conv2d_bias(grad_output: Array, out: Array | None = None, parallel: bool | None = None) -> Array:
    """The gradient of conv2d's bias: (N, F, H, W) -> (F,)."""
    return _run_backward_bias(RANK_4, grad_output, out, parallel)


@register_jitable
def conv1d_bias(grad_output: Array, out: Array | None = None, parallel: bool | None = None) -> Array:
    """The gradient of conv1d's bias: (N, F, T) -> (F,)."""
    return _run_backward_bias(RANK_3, grad_output, out, parallel)


@register_jitable
def _make_descriptor(
    rank: Rank,
    input_shape: Shape,
    weight_shape: Shape,
    options: ConvOptions,
    mask: Array | None,
    dtype_codes: tuple[int, int],
) -> ConvDescriptor:
    """Validate the arguments. Both shapes have rank 4, and `dtype_codes` are those of the pass's two operands."""
    stride, padding, dilation, groups, algorithm_name = options
    out_channels = weight_shape[0]
    in_channels = weight_shape[1]
    if min(min(input_shape), min(weight_shape)) < 0:
        message = "input_size and weight_size must not be negative, got {} and {}"
        raise ArgumentShapeError(message, squeeze_to_rank(input_shape, rank), squeeze_to_rank(weight_shape, rank))
    if groups < 1 or groups % 1 or out_channels % groups or in_channels * groups != input_shape[1]:
        message = "weight of shape {} does not fit input of shape {} with groups={}"
        raise ArgumentShapeError(
            message, squeeze_to_rank(weight_shape, rank), squeeze_to_rank(input_shape, rank), groups
        )
    height, width = make_window_axes(input_shape, weight_shape[2:], stride, padding, dilation, rank, "weight")
    algorithm = AUTO if algorithm_name == "auto" else DIRECT if algorithm_name == "direct" else WINOGRAD
    if algorithm == WINOGRAD:
        if algorithm_name != "winograd":
            raise ArgumentError('algorithm must be "auto", "direct" or "winograd", got {!r}', algorithm_name)
        if not is_winograd_supported(height, width):
            raise ArgumentError(
                "Winograd's algorithm needs a 3x3 or 5x5 weight with stride=1 and dilation=1, "
                "got {}x{} with stride=({}, {}) and dilation=({}, {})",
                height.kernel_size,
                width.kernel_size,
                height.stride,
                width.stride,
                height.dilation,
                width.dilation,
            )
    connections = 0
    if mask is not None:
        validate_shape(mask, (out_channels, in_channels), "connections")
        connections = get_address(mask)
    if connections or max(dtype_codes) > FLOAT64_CODE:  # integer operands get exact sums
        algorithm = DIRECT
    return ConvDescriptor(height, width, int(groups), in_channels, out_channels // int(groups), connections, algorithm)


@register_jitable
def _validate_grad_shape(rank: Rank, grad: TensorView, batch_size: int, conv: ConvDescriptor) -> None:
    expected = batch_size, conv.groups * conv.out_channels, conv.height.output_size, conv.width.output_size
    if grad.shape != expected:
        message = "grad_output must have shape {}, got {}"
        raise ArgumentShapeError(message, squeeze_to_rank(expected, rank), squeeze_to_rank(grad.shape, rank))


@register_jitable
def _flatten_if_dense(conv: ConvDescriptor) -> ConvDescriptor:
    """A kernel that covers its whole input is a 1x1 convolution of one pixel, whose backward_data sums no padding."""
    for axis in conv.height, conv.width:
        covers_input = axis.kernel_size == axis.input_size and axis.output_size == 1
        if not covers_input or axis.pad_before or axis.dilation > 1 or conv.connections:
            return conv
    in_features = conv.in_channels * conv.height.input_size * conv.width.input_size
    return ConvDescriptor(
        _SINGLE_PIXEL_AXIS, _SINGLE_PIXEL_AXIS, conv.groups, in_features, conv.out_channels, 0, DIRECT
    )


@register_jitable
def _run_forward(
    rank: Rank,
    input: Array,
    weight: Array,
    bias: Array | None,
    options: ConvOptions,
    out: Array | None,
    connections: Connections,
    parallel: bool | None,
) -> Array:
    arrays = as_real_array(input, "input"), as_real_array(weight, "weight"), as_real_array(bias, "bias")
    dtype = get_compute_dtype(arrays)
    src = make_view(arrays[0], rank, "input")
    _, weight_dtype_code, weight_shape, _ = make_view(arrays[1], rank, "weight")
    mask = parse_connections(connections, weight_shape[0], weight_shape[1])
    weights = as_contiguous(arrays[1], dtype)
    biases = as_contiguous(arrays[2], dtype)
    conv = _make_descriptor(rank, src.shape, weight_shape, options, mask, (src.dtype_code, weight_dtype_code))
    output_shape = src.shape[0], weight_shape[0], conv.height.output_size, conv.width.output_size
    dst = prepare_dst(out, squeeze_to_rank(output_shape, rank), dtype, arrays)
    validate_shape(biases, weight_shape[:1], "bias")
    job = ConvForwardJob(src, conv, False, get_address(weights), get_address(biases), get_address(dst))
    launch_conv_forward(job, dtype, count_macs(conv, src.shape[0]), parallel, (arrays, weights, biases, mask))
    return finalize_dst(dst, out)


@register_jitable
def _run_backward_data(
    rank: Rank,
    input_size: Shape,
    weight: Array,
    grad_output: Array,
    options: ConvOptions,
    out: Array | None,
    connections: Connections,
    parallel: bool | None,
) -> Array:
    arrays = as_real_array(weight, "weight"), as_real_array(grad_output, "grad_output")
    dtype = get_compute_dtype(arrays)
    input_shape = validate_rank(input_size, rank, "input_size")
    _, weight_dtype_code, weight_shape, _ = make_view(arrays[0], rank, "weight")
    grad = make_view(arrays[1], rank, "grad_output")
    mask = parse_connections(connections, weight_shape[0], weight_shape[1])
    weights = as_contiguous(arrays[0], dtype)
    dtype_codes = grad.dtype_code, weight_dtype_code
    conv = _make_descriptor(rank, expand_to_nchw(input_shape, 1), weight_shape, options, mask, dtype_codes)
    _validate_grad_shape(rank, grad, input_shape[0], conv)
    dst = prepare_dst(out, input_shape, dtype, arrays)
    job = ConvForwardJob(grad, _flatten_if_dense(conv), True, get_address(weights), 0, get_address(dst))
    launch_conv_forward(job, dtype, count_macs(conv, input_shape[0]), parallel, (arrays, weights, mask))
    return finalize_dst(dst, out)


@register_jitable
def _run_backward_weights(
    rank: Rank,
    input: Array,
    weight_size: Shape,
    grad_output: Array,
    options: ConvOptions,
    out: Array | None,
    connections: Connections,
    parallel: bool | None,
) -> Array:
    arrays = as_real_array(input, "input"), as_real_array(grad_output, "grad_output")
    dtype = get_compute_dtype(arrays)
    weight_shape = validate_rank(weight_size, rank, "weight_size")
    src = make_view(arrays[0], rank, "input")
    grad = make_view(arrays[1], rank, "grad_output")
    mask = parse_connections(connections, weight_shape[0], weight_shape[1])
    dtype_codes = src.dtype_code, grad.dtype_code
    conv = _make_descriptor(rank, src.shape, expand_to_nchw(weight_shape, 1), options, mask, dtype_codes)
    _validate_grad_shape(rank, grad, src.shape[0], conv)
    dst = prepare_dst(out, weight_shape, dtype, arrays)
    job = ConvBackwardWeightsJob(src, grad, conv, get_address(dst))
    launch_conv_backward_weights(job, dtype, count_macs(conv, src.shape[0]), parallel, (arrays, mask))
    return finalize_dst(dst, out)


@register_jitable
def _run_backward_bias(rank: Rank, grad_output: Array, out: Array | None, parallel: bool | None) -> Array:
    """The weight gradient of a depthwise 1x1 convolution whose input is all ones."""
    arrays = (as_real_array(grad_output, "grad_output"),)
    dtype = get_compute_dtype(arrays)
    grad = make_view(arrays[0], rank, "grad_output")
    batch_size, channels, height, width = grad.shape
    one = np.ones((1, 1), dtype)
    address, dtype_code, _, _ = make_view(one, RANK_2, "one")
    ones = TensorView(address, dtype_code, grad.shape, (0, 0, 0, 0))
    conv = ConvDescriptor(make_axis(height), make_axis(width), channels, 1, 1, 0, DIRECT)
    dst = prepare_dst(out, (channels,), dtype, arrays)
    job = ConvBackwardWeightsJob(ones, grad, conv, get_address(dst))
    launch_conv_backward_weights(job, dtype, count_macs(conv, batch_size), parallel, (arrays, one))
    return finalize_dst(dst, out)
