"""SciPy's correlate2d and convolve2d, on the convolution's forward driver."""

from numba.extending import register_jitable

from fastconv.kernels.arrays import (
    RANK_2,
    RANK_4,
    as_contiguous,
    as_real_array,
    get_address,
    get_compute_dtype,
    make_view,
    validate_rank,
)
from fastconv.kernels.drivers.conv_descriptor import DIRECT, ConvDescriptor, count_macs
from fastconv.kernels.drivers.conv_forward import ConvForwardJob, launch_conv_forward
from fastconv.kernels.drivers.packing import TensorView
from fastconv.kernels.errors import ArgumentError, ArgumentShapeError
from fastconv.kernels.outputs import finalize_dst, prepare_dst
from fastconv.kernels.type_aliases import Array
from fastconv.kernels.window import make_window_axes

SINGLE_FILTER_COST = 4  # of each multiply-add, since one filter reuses no loaded vector


@register_jitable
def correlate2d(
    image: Array, kernel: Array, mode: str = "full", out: Array | None = None, parallel: bool | None = None
) -> Array:
    """scipy.signal.correlate2d with zero fill. `mode` is "full", "same" or "valid"."""
    return _run_correlation(image, kernel, mode, False, out, parallel)


@register_jitable
def convolve2d(
    image: Array, kernel: Array, mode: str = "full", out: Array | None = None, parallel: bool | None = None
) -> Array:
    """scipy.signal.convolve2d with zero fill. `mode` is "full", "same" or "valid"."""
    return _run_correlation(image, kernel, mode, True, out, parallel)


@register_jitable
def _run_correlation(
    image: Array, kernel: Array, mode: str, is_convolution: bool, out: Array | None, parallel: bool | None
) -> Array:
    arrays = as_real_array(image, "image"), as_real_array(kernel, "kernel")
    dtype = get_compute_dtype(arrays)
    src = make_view(arrays[0], RANK_2, "image")
    kernel_size = validate_rank(arrays[1].shape, RANK_2, "kernel")
    if mode != "full" and mode != "same" and mode != "valid":
        raise ArgumentError('mode must be "full", "same" or "valid", got {!r}', mode)
    image_size = src.shape[2:]
    taps = as_contiguous(arrays[1], dtype).ravel()
    flips_taps = is_convolution
    if mode == "valid" and (kernel_size[0] > image_size[0] or kernel_size[1] > image_size[1]) and arrays[0].size:
        if kernel_size[0] < image_size[0] or kernel_size[1] < image_size[1]:
            message = 'with mode="valid", one of image of shape {} and kernel of shape {} must cover the other'
            raise ArgumentShapeError(message, image_size, kernel_size)
        # As in SciPy, the operands swap roles.
        kernel_view = make_view(arrays[1], RANK_2, "kernel")
        src = kernel_view if is_convolution else _flip_view(kernel_view)
        kernel_size = image_size
        taps = as_contiguous(arrays[0], dtype).ravel()
        flips_taps = True
    weights = as_contiguous(taps[::-1], dtype) if flips_taps else taps.copy()
    padding = _get_padding(kernel_size[0], mode, is_convolution), _get_padding(kernel_size[1], mode, is_convolution)
    height, width = make_window_axes(src.shape, kernel_size, 1, padding, 1, RANK_4, "kernel")
    conv = ConvDescriptor(height, width, 1, 1, 1, 0, DIRECT)
    dst = prepare_dst(out, (height.output_size, width.output_size), dtype, arrays)
    job = ConvForwardJob(src, conv, False, get_address(weights), 0, get_address(dst))
    launch_conv_forward(job, dtype, SINGLE_FILTER_COST * count_macs(conv, 1), parallel, (arrays, weights))
    return finalize_dst(dst, out)


@register_jitable
def _get_padding(kernel_size: int, mode: str, is_convolution: bool) -> tuple[int, int]:
    if mode == "valid" or kernel_size < 1:
        return 0, 0
    total = kernel_size - 1
    if mode == "full":
        return total, total
    before = kernel_size // 2 if is_convolution else total // 2
    return before, total - before


@register_jitable
def _flip_view(view: TensorView) -> TensorView:
    """view[..., ::-1, ::-1], for one plane."""
    _, _, row_stride, column_stride = view.strides
    last_address = view.address + (view.shape[2] - 1) * row_stride + (view.shape[3] - 1) * column_stride
    return TensorView(last_address, view.dtype_code, view.shape, (0, 0, -row_stride, -column_stride))
