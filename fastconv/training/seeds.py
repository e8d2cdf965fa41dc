"""The random streams of training. Each is a function of the seed and the step, so no generator state is stored."""

from functools import lru_cache

import numpy as np

from fastconv.data.hashing import mix_bits
from fastconv.training.arrays import Array

# Independent streams of one seed.
SHUFFLE_STREAM = 0
CURVATURE_STREAM = 1
SAMPLE_KEY_STREAM = 2  # dropout and augmentation

SPLITMIX64_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def derive_seed(seed: int, prior_steps: int) -> int:
    """The seed of a call's random streams, for a model that has taken `prior_steps` steps before it."""
    return int(np.random.SeedSequence([seed, prior_steps]).generate_state(1, np.uint64)[0]) if prior_steps else seed


def make_sample_keys(seed: int, first_step: int, step_count: int, batch_size: int) -> Array:
    """Non-negative int64 (step_count, batch_size): the SplitMix64 hash of the seed, the step and the batch index."""
    steps = np.arange(first_step, first_step + step_count, dtype=np.uint64)
    counters = (steps[:, None] << np.uint64(32)) + np.arange(batch_size, dtype=np.uint64)
    keys = mix_bits(counters * SPLITMIX64_INCREMENT + _derive_key_offset(seed))
    return (keys >> np.uint64(1)).view(np.int64)


@lru_cache(maxsize=16)
def _derive_key_offset(seed: int) -> np.uint64:
    return np.random.SeedSequence([seed, SAMPLE_KEY_STREAM]).generate_state(1, np.uint64)[0]
