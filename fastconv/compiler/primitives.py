"""Calls of the elementwise, reduction and reorder microkernels that most lowerings need, with their costs."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fastconv.compiler.program import Program, Ref, count_vectors, round_up_to_lanes
from fastconv.compiler.tensor import Layout, TensorDescriptor
from fastconv.graph.window import Margins
from fastconv.microkernels import elementwise, reductions, reorder
from fastconv.microkernels.reorder import StridedRows
from fastconv.runtime.cpu import L2_BYTES, LANES

type Operand = Ref | NDArray[np.float32]  # a buffer or a constant


def estimate_streaming_cycles(size: int, pass_count: float = 1) -> float:
    """For passes over `size` floats, which depends on the cache that holds them."""
    return count_vectors(size) * pass_count * (1.2 if 4 * size <= L2_BYTES // 2 else 3.0)


def emit_fill(program: Program, dst: Ref, size: int, value: float = 0.0) -> None:
    program.emit(reorder.fill, dst, size, value, item_count=count_vectors(size), cycles=estimate_streaming_cycles(size))


def emit_binary(program: Program, kind: int, left: Ref, right: Operand, dst: Ref, size: int) -> None:
    cycles = estimate_streaming_cycles(size, 2)
    program.emit(elementwise.apply_binary, left, right, dst, size, kind, item_count=count_vectors(size), cycles=cycles)


def emit_column_sums(program: Program, src: StridedRows, dst: Ref, row_count: int, width: int, add: bool) -> None:
    cycles = estimate_streaming_cycles(row_count * width, 1.5)
    program.emit(
        reductions.sum_columns, src, dst, row_count, width, add, item_count=count_vectors(width), cycles=cycles
    )


def emit_affine(
    program: Program,
    src: Ref,
    scale: Operand,
    shift: Operand | None,
    dst: Ref,
    row_count: int,
    width: int,
    relu: bool = False,
) -> None:
    """dst = src * scale + shift, with one scale and shift for each column."""
    geometry = elementwise.AffineGeometry(width, row_count, 0)
    emit_affine_terms(program, [elementwise.AffineTerm(src, scale)], shift, dst, geometry, row_count, relu)


def emit_image_affine(
    program: Program,
    terms: list[elementwise.AffineTerm],
    shift: Ref | None,
    dst: Ref,
    descriptor: TensorDescriptor,
    relu: bool = False,
) -> None:
    """The factors and the shift are tensors of one pixel, so each sample has its own."""
    width = descriptor.padded_channels
    geometry = elementwise.AffineGeometry(width, descriptor.pixel_count, width)
    emit_affine_terms(program, terms, shift, dst, geometry, descriptor.row_count, relu)


def emit_affine_terms(
    program: Program,
    terms: list[elementwise.AffineTerm],
    shift: Operand | None,
    dst: Ref,
    geometry: elementwise.AffineGeometry,
    row_count: int,
    relu: bool = False,
) -> None:
    """dst = the sum of one or two terms, plus `shift`."""
    kernel = elementwise.make_affine(len(terms), shift is not None)
    arguments = terms[0], terms[-1], terms[0].factors if shift is None else shift, dst, geometry, relu
    cycles = estimate_streaming_cycles(row_count * geometry.width, 1 + len(terms))
    program.emit(kernel, *arguments, item_count=row_count, cycles=cycles)


def emit_strided_copy(
    program: Program,
    src: StridedRows,
    dst: StridedRows,
    row_count: int,
    width: int,
    *,
    group_count: int = 1,
    padded_width: int = 0,
    add: bool = False,
) -> None:
    """Copy or add `width` elements of each row, and zeros up to `padded_width`."""
    total_rows = group_count * row_count
    cycles = estimate_streaming_cycles(total_rows * round_up_to_lanes(width), 2) + 3 * total_rows
    program.emit(
        reorder.copy, src, dst, row_count, width, padded_width or width, add, item_count=total_rows, cycles=cycles
    )


def emit_copy(program: Program, src: Ref, dst: Ref, size: int, add: bool = False) -> None:
    emit_strided_copy(program, StridedRows(src, 0), StridedRows(dst, 0), 1, size, add=add)


def emit_transpose(
    program: Program,
    src: StridedRows,
    dst: StridedRows,
    group_count: int,
    row_count: int,
    column_count: int,
    padded_width: int,
    is_cached: bool = True,
) -> None:
    """Transpose each group, and fill the rows of dst with zeros up to `padded_width`."""
    item_count = group_count * reorder.count_transpose_blocks(column_count, padded_width)
    arguments = src, dst, row_count, column_count, padded_width
    program.emit(
        reorder.transpose, *arguments, item_count=item_count, cycles=item_count * LANES * (5 if is_cached else 20)
    )


def emit_reorder(program: Program, src: Ref, old: TensorDescriptor, layout: Layout, dst: Ref | None = None) -> Ref:
    """Change a tensor's layout, into `dst` or else a temporary if one is needed.

    Each layout has another of (sample, channel, pixel) innermost, so this is a transpose for each index of the third.
    """
    new = old.with_layout(layout)
    if new == old:
        if dst is not None:
            emit_copy(program, src, dst, old.size)
        return dst or src
    dst = dst or program.allocate_temporary(new.size)
    innermost_axes = {Layout.HWCN: 0, Layout.NHWC: 1, Layout.NCHW: 2 if old.pixel_count > 1 else 1}
    sizes = old.sample_count, old.channels, old.pixel_count
    src_strides = old.sample_stride, old.channel_stride, old.pixel_stride
    dst_strides = new.sample_stride, new.channel_stride, new.pixel_stride
    column_axis = innermost_axes[old.layout]
    row_axis = innermost_axes[layout]
    padded_width = new.padded_channels if layout is Layout.NHWC else sizes[row_axis]
    if column_axis == row_axis:
        src_rows = StridedRows(src, old.sample_stride)
        dst_rows = StridedRows(dst, new.sample_stride)
        emit_strided_copy(program, src_rows, dst_rows, old.sample_count, old.channels, padded_width=padded_width)
    else:
        group_axis = 3 - column_axis - row_axis
        src_rows = StridedRows(src, src_strides[row_axis], src_strides[group_axis])
        dst_rows = StridedRows(dst, dst_strides[column_axis], dst_strides[group_axis])
        emit_transpose(
            program, src_rows, dst_rows, sizes[group_axis], sizes[row_axis], sizes[column_axis], padded_width
        )
    return dst


def count_planes(descriptor: TensorDescriptor) -> int:
    """The number of consecutive (height, width * pixel_stride) matrices."""
    return descriptor.image_count * (descriptor.channels if descriptor.layout is Layout.NCHW else 1)


def emit_padding(
    program: Program, src: Ref, descriptor: TensorDescriptor, margins: Margins, value: float = 0.0
) -> tuple[Ref, TensorDescriptor]:
    """A padded copy, or `src` itself if all margins are zero."""
    (top, bottom), (left, right) = margins
    padded = replace(descriptor, height=top + descriptor.height + bottom, width=left + descriptor.width + right)
    if padded == descriptor:
        return src, descriptor
    stride = descriptor.pixel_stride
    geometry = reorder.PadGeometry(
        descriptor.height, descriptor.width * stride, top, left * stride, padded.height, padded.width * stride
    )
    dst = program.allocate_temporary(padded.size)
    row_count = count_planes(descriptor) * padded.height
    cycles = estimate_streaming_cycles(padded.size, 2) + 8 * row_count
    program.emit(reorder.pad, src, dst, geometry, value, item_count=row_count, cycles=cycles)
    return dst, padded


def emit_channel_broadcast(program: Program, src: Ref, descriptor: TensorDescriptor, row_count: int = 1) -> Ref:
    """Rows of one value for each channel, as rows of the tensor's `padded_channels`."""
    if descriptor.layout is not Layout.HWCN:
        return src
    channels = descriptor.channels
    dst = program.allocate_temporary(row_count * descriptor.padded_channels)
    for row in range(row_count):
        rows = src.advance(row * round_up_to_lanes(channels)), dst.advance(row * descriptor.padded_channels)
        program.emit(reorder.broadcast, *rows, item_count=channels, cycles=channels)
    return dst


def make_channel_constant(values: float | tuple[float, ...], descriptor: TensorDescriptor) -> NDArray[np.float32]:
    """One value, or one for each channel, as a row of the tensor's `padded_channels`."""
    row = np.repeat(np.broadcast_to(np.float32(values), descriptor.channels), descriptor.channel_stride)  # type: ignore[arg-type]
    return np.pad(row, (0, descriptor.padded_channels - len(row)))


def emit_channel_reduction(program: Program, src: Ref, dst: Ref, descriptor: TensorDescriptor, row_count: int) -> None:
    """The transpose of emit_channel_broadcast, added to `dst`."""
    channels = descriptor.channels
    stride = round_up_to_lanes(channels)
    if descriptor.layout is not Layout.HWCN:
        emit_binary(program, elementwise.ADD, dst, src, dst, row_count * stride)
        return
    for row in range(row_count):
        rows = src.advance(row * descriptor.padded_channels), dst.advance(row * stride)
        program.emit(reorder.reduce_lanes, *rows, True, item_count=channels, cycles=5 * channels)
