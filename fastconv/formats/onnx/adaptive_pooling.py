"""Recognises adaptive average pooling, which ONNX lacks.

Where the windows differ in size or overlap, PyTorch exports a transpose, a GatherND, and a masked sum of the taps.
Those operators are evaluated on random images, until their result is the images' adaptive means.
"""

from typing import NamedTuple

import numpy as np

from fastconv.formats.importing.builder import GraphBuilder
from fastconv.formats.importing.spatial import apply_adaptive_pooling
from fastconv.formats.importing.views import Array, View
from fastconv.graph import AdaptiveAvgPool2D

PROBE_SHAPE = (2, 3)  # samples and channels


class Probe(NamedTuple):
    """A tensor that is computed from `source`. It is `array` where `source` is `images`."""

    source: View
    images: Array
    array: Array


def make_probe(source: View) -> Probe:
    images = np.random.default_rng(0).random((*PROBE_SHAPE, *source.shape[1:]), np.float32)
    return Probe(source, images, images)


def match_adaptive_pooling(builder: GraphBuilder, probe: Probe) -> View | Probe:
    """The pooled view, or else `probe` itself."""
    if probe.array.ndim != 4 or probe.array.shape[:2] != PROBE_SHAPE:
        return probe
    output_size = probe.array.shape[2:]
    means = probe.images
    for axis_map in AdaptiveAvgPool2D(output_size).get_axis_maps(probe.source.shape):
        means = (np.moveaxis(means, 2, -1)[..., axis_map.indices] * axis_map.weights).sum(-1)
    if not np.allclose(probe.array, means, 1e-5, 0):
        return probe
    return apply_adaptive_pooling(builder, probe.source, False, output_size)
