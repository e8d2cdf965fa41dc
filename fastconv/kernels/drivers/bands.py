"""Parallel scatter-add into an input gradient, whose windows overlap.

The outputs of one axis are divided into bands, such that only adjacent bands add to the same inputs. Stage 0 runs the
even bands and stage 1 the odd ones, so that no two concurrent items write one address and each sum has one order.
"""

import fastconv.planning.jittable  # noqa: F401
from fastconv.planning.geometry import WindowAxis, get_span
from fastconv.runtime.integers import ceil_div
from fastconv.runtime.jit import jit_inline


@jit_inline
def get_overlap(axis: WindowAxis) -> int:
    """The inputs that adjacent windows share."""
    return max(0, get_span(axis.kernel_size, axis.dilation) - axis.stride)


@jit_inline
def get_min_band_size(axis: WindowAxis) -> int:
    """The fewest outputs in a band that keep the bands on either side of it disjoint."""
    return max(1, ceil_div(get_overlap(axis), axis.stride))


@jit_inline
def count_stage_bands(band_count: int, stage: int) -> int:
    return (band_count + 1 - stage) // 2


@jit_inline
def locate_band(band_count: int, stage: int, item: int) -> tuple[int, int]:
    """The index on the item's other axes, and its band."""
    outer_index, index = divmod(item, count_stage_bands(band_count, stage))
    return outer_index, 2 * index + stage


@jit_inline
def _get_boundary(axis: WindowAxis, band_size: int, band: int) -> int:
    """The first input that `band` initialises. An even band initialises all the inputs that it shares."""
    if band == 0:
        return 0
    if band * band_size >= axis.output_size:
        return axis.input_size
    index = band * band_size * axis.stride - axis.pad_before + band % 2 * get_overlap(axis)
    return max(0, min(axis.input_size, index))


@jit_inline
def get_initialised_range(axis: WindowAxis, band_size: int, band: int) -> tuple[int, int]:
    """The start and stop of the inputs that `band` must zero first. The bands' ranges partition the axis."""
    return _get_boundary(axis, band_size, band), _get_boundary(axis, band_size, band + 1)
