"""Stratified splitting of samples, by content hash or by position."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastconv.data.hashing import Hashes, mix_bits
from fastconv.data.splitting.record import SampleRecord
from fastconv.errors import FastconvError

type Indices = NDArray[np.int64]
type SplitIndices = tuple[Indices, Indices]  # the training and the held-out indices, each ascending

TEST_FRACTION = 0.2
MAX_TEST_COUNT = 20_000
TEST_STREAM = 0
VALIDATION_STREAM = 1


class SeenSamplesError(FastconvError):
    """The model has seen every sample that could be held out."""


def get_test_fraction(sample_count: int) -> float:
    return min(TEST_FRACTION, MAX_TEST_COUNT / sample_count)


def split_test(hashes: Hashes, labels: ArrayLike | None, seed: int | None, record: SampleRecord) -> SplitIndices:
    """Hold out test samples that the model of `record` has neither trained nor been validated on."""
    seed = seed if record.seed is None else record.seed
    seed_sequence = np.random.SeedSequence(seed, spawn_key=[TEST_STREAM])
    fraction = get_test_fraction(len(hashes))
    hint = "give new test data with --test, or train a new model"
    return _split_by_content(hashes, labels, fraction, seed_sequence, record.match_seen(hashes), record, hint)


def split_validation(
    hashes: Hashes,
    labels: ArrayLike | None,
    fraction: float,
    record: SampleRecord,
    is_trained: NDArray[np.bool_] | bool = False,
) -> SplitIndices:
    """Hold out samples that neither `record` nor `is_trained` marks as trained on. The result depends on no seed."""
    seed_sequence = np.random.SeedSequence(0, spawn_key=[VALIDATION_STREAM])
    hint = "validate on separate data, or give a validation split from the model's first training on"
    is_seen = record.match_trained(hashes) | is_trained
    return _split_by_content(hashes, labels, fraction, seed_sequence, is_seen, record, hint)


def _split_by_content(
    hashes: Hashes,
    labels: ArrayLike | None,
    fraction: float,
    seed_sequence: np.random.SeedSequence,
    is_seen: NDArray[np.bool_],
    record: SampleRecord,
    hint: str,
) -> SplitIndices:
    """Hold out the unseen samples of each class with the smallest keyed hashes. Identical samples form one group."""
    classes = _get_class_indices(labels, len(hashes), fraction)
    distinct, group_indices, group_sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    rng = np.random.default_rng(seed_sequence)
    if len(distinct) == 1:  # nothing can be memorised about constant input
        return split_by_position(len(hashes), labels, fraction, 0)
    class_count = int(classes.max()) + 1
    group_classes = np.full(len(distinct), class_count)
    np.minimum.at(group_classes, group_indices, classes)
    class_sizes = np.bincount(group_classes, group_sizes, class_count).astype(np.int64)
    ranks = mix_bits(distinct ^ rng.integers(2**64, dtype=np.uint64))
    quotas = _allocate_quotas(np.maximum(class_sizes, 1), fraction, rng)

    # A group that is all of its class must be trained on.
    is_eligible = group_sizes < class_sizes[group_classes]
    if not is_eligible.any():
        raise FastconvError(f"cannot split {len(hashes):,} samples: every class has only one sample, or copies of one")
    is_eligible[group_indices[is_seen]] = False
    candidates = np.flatnonzero(is_eligible & (group_sizes <= quotas[group_classes]))
    candidates = candidates[np.lexsort((ranks[candidates], group_classes[candidates]))]
    sizes = group_sizes[candidates]
    candidate_classes = group_classes[candidates]
    preceding = np.cumsum(sizes) - sizes
    preceding -= preceding[np.searchsorted(candidate_classes, candidate_classes)]  # within the class
    is_near_quota = preceding + sizes / 2 <= quotas[candidate_classes]
    held_groups = candidates[is_near_quota & (preceding + sizes < class_sizes[candidate_classes])]
    if not len(held_groups):  # every group is larger than its quota
        eligible = np.flatnonzero(is_eligible)
        held_groups = eligible[np.lexsort((ranks[eligible], group_sizes[eligible]))[:1]]
    # A probe represents a set that is not listed. Only a repeat of a recorded split can be known to avoid that set.
    is_repeat = record.seed is not None or record.last_split is not None
    if not len(held_groups) or record.match_probes(distinct[held_groups] if is_repeat else distinct).any():
        raise SeenSamplesError(f"the model has already trained on the samples that could be held out; {hint}")
    is_held = np.isin(group_indices, held_groups)
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def split_by_position(sample_count: int, labels: ArrayLike | None, fraction: float, seed: int | None) -> SplitIndices:
    """Hold out `fraction` of each class by position. Stored runs without a SampleRecord were split this way."""
    classes = _get_class_indices(labels, sample_count, fraction)
    rng = np.random.default_rng(seed)
    sizes = np.bincount(classes)
    quotas = _allocate_quotas(sizes, fraction, rng)
    if not quotas.any():
        raise FastconvError(f"cannot split {sample_count:,} samples: every class has only one sample")
    order = np.lexsort((rng.random(sample_count), classes))  # class by class, shuffled within each
    rank_in_class = np.arange(sample_count) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    is_held = rank_in_class < np.repeat(quotas, sizes)
    return np.sort(order[~is_held]), np.sort(order[is_held])


def _get_class_indices(labels: ArrayLike | None, sample_count: int, fraction: float) -> Indices:
    """Also validates the arguments of a split. Without labels there is one class."""
    if not 0 < fraction < 1:
        raise FastconvError(f"the fraction to hold out must lie between 0 and 1, not {fraction!r}")
    if sample_count < 2:
        raise FastconvError(f"cannot split {sample_count} sample{'s' * (sample_count != 1)}; at least 2 are needed")
    return np.zeros(sample_count, np.int64) if labels is None else np.unique(np.ravel(labels), return_inverse=True)[1]


def _allocate_quotas(sizes: Indices, fraction: float, rng: np.random.Generator) -> Indices:
    """The held-out count of each class, by the largest remainder method. Each class keeps at least one sample."""
    exact_quotas = sizes * fraction
    quotas = np.minimum(exact_quotas.astype(np.int64), sizes - 1)
    by_remainder = np.lexsort((rng.random(len(sizes)), quotas - exact_quotas))
    eligible_classes = by_remainder[(quotas < sizes - 1)[by_remainder]]
    quotas[eligible_classes[: max(1, round(exact_quotas.sum())) - quotas.sum()]] += 1
    return quotas
