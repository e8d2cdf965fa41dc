"""Inverting images whose polarity (a dark or a light background) is opposite to that of a model's training data."""

import numpy as np

from fastconv.data import Dataset, Split
from fastconv.graph import Preprocessing
from fastconv.training.polarity import (
    MIN_TRAINING_FRACTION,
    OPPOSITE_BACKGROUND,
    compute_inversion_mask,
    get_inversion_sum,
)


def match_polarity(split: Split, preprocessing: Preprocessing) -> tuple[Split, list[str]]:
    """`split` with its samples of the opposite polarity inverted, and a note if there are any."""
    is_inverted = compute_inversion_mask(split.x, preprocessing)
    if not is_inverted.any():
        return split, []
    background = preprocessing.background
    assert preprocessing.raw_range is not None and background is not None
    x = np.array(split.x, np.float32)
    x[is_inverted] = get_inversion_sum(preprocessing.raw_range) - x[is_inverted]
    note = (
        f"inverted {is_inverted.sum():,} of {len(split):,} images, "
        f"which have a {OPPOSITE_BACKGROUND[background]} background; "
        f"the model was trained on a {background} one"
    )
    inverted_split = Split(x, split.y, split.names)
    inverted_split.hashes = split.hashes  # a sample is identified by its file's contents
    return inverted_split, [note]


def match_training_polarity(dataset: Dataset, preprocessing: Preprocessing) -> bool:
    """Invert fine-tuning data in place, and return whether it was inverted. Data of both polarities is unchanged."""
    if compute_inversion_mask(dataset.train.x, preprocessing).mean() < MIN_TRAINING_FRACTION:
        return False
    dataset.train, notes = match_polarity(dataset.train, preprocessing)
    dataset.notes += notes
    if dataset.validation:
        dataset.validation = match_polarity(dataset.validation, preprocessing)[0]
    return True
