"""Data and batches for tests of the executor."""

import math

import numpy as np

from fastconv.executor import Batches


def make_samples(graph, count, has_labels=False):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, *graph.input.shape)).astype(np.float32)
    output_count = math.prod(graph.output.shape)
    if has_labels:
        return x, rng.integers(0, max(2, output_count), count)
    return x, rng.random((count, output_count), np.float32)


def make_batches(sample_count, batch_size, step_count=1):
    """Every step takes samples 0..sample_count-1, in a batch of `batch_size` slots."""
    slots = np.tile(np.arange(batch_size), (step_count, 1))
    keys = np.arange(step_count * batch_size).reshape(step_count, batch_size)
    is_used = slots < sample_count
    return Batches(np.where(is_used, slots, -1), keys, is_used / np.float32(sample_count))


def assert_close(actual, expected, tolerance=1e-4, scale=0.0):
    """The tolerance is relative to the largest expected value, or to `scale`."""
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(scale, np.abs(expected).max()))
