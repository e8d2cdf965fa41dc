"""The polarity of grey figures on a plain background: light on dark as in MNIST, or dark on light as in a scan."""

import math

import numpy as np

from fastconv.data.shapes import MIN_IMAGE_SIDE
from fastconv.errors import FastconvError
from fastconv.graph import Preprocessing
from fastconv.training.arrays import Array, ValueRange
from fastconv.training.pixel_scale import MAX_SMALL_VALUE, is_deep_range, is_unit_range

OPPOSITE_BACKGROUND = {"dark": "light", "light": "dark"}
MIN_TRAINING_COUNT = 16
MIN_TRAINING_FRACTION = 0.75  # of samples with a plain background, for a model to have a polarity
MIN_INVERTED_FRACTION = 0.25  # of input, for it to be rejected; a few outliers are accepted
PROBE_COUNT = 128
QUICK_PROBE_COUNT = 16
CHUNK_SIZE = 1024
MIN_FLAT_SIDE = 16  # shorter rows may be features


def _view_grey_images(x: Array, value_range: ValueRange | None) -> Array | None:
    """x as (N, 1, H, W) if it holds grey images, which may be flat rows of a square number of pixels."""
    if x.ndim == 2 and value_range in ((0, 1), (0, 255)) and (side := math.isqrt(x.shape[1])) ** 2 == x.shape[1]:
        return x.reshape(len(x), 1, side, side) if side >= MIN_FLAT_SIDE else None
    is_grey_image = x.ndim == 4 and x.shape[1] == 1 and min(x.shape[2:]) >= MIN_IMAGE_SIDE
    return x if value_range is not None and is_grey_image else None


def match_background(x: Array, background: str, value_range: ValueRange) -> Array:
    """Whether each of x (N, 1, H, W), in `value_range`, is a figure on a plain "dark" or "light" background."""
    is_match = np.zeros(len(x), bool)
    midpoint = (value_range[0] + value_range[1]) / 2
    corners = x[:, 0, :: x.shape[2] - 1, :: x.shape[3] - 1]
    is_background = corners < midpoint if background == "dark" else corners > midpoint
    candidates = np.flatnonzero(is_background.sum((1, 2)) >= 3) if is_background.any() else is_match[:0]
    for start in range(0, len(candidates), CHUNK_SIZE):
        indices = candidates[start : start + CHUNK_SIZE]
        images = x[indices, 0].astype(np.float32) * (1 if background == "dark" else -1)
        border = np.concatenate([images[:, 0], images[:, -1], images[:, :, 0], images[:, :, -1]], axis=1)
        low = images.min((1, 2))[:, None]
        contrast = images.max((1, 2))[:, None] - low
        is_plain = (border - low <= 0.25 * contrast).mean(1) >= 0.75
        is_match[indices] = is_plain & (contrast[:, 0] >= 0.25 * (value_range[1] - value_range[0]))
    return is_match


def infer_background(x: Array, preprocessing: Preprocessing, is_first_training: bool) -> str | None:
    """The `background` of a model that trains on x. It has one until it trains on a sample of the opposite kind."""
    value_range = preprocessing.raw_range
    background = preprocessing.background
    if value_range is None or (images := _view_grey_images(x, value_range)) is None:
        return background
    if background is None and is_first_training and len(x) >= MIN_TRAINING_COUNT:
        probe = images[:: math.ceil(len(x) / PROBE_COUNT)]
        fractions = {kind: match_background(probe, kind, value_range).mean() for kind in OPPOSITE_BACKGROUND}
        background = next((kind for kind, fraction in fractions.items() if fraction >= MIN_TRAINING_FRACTION), None)
    if background is None or match_background(images, OPPOSITE_BACKGROUND[background], value_range).any():
        return None
    return background


def compute_inversion_mask(x: Array, preprocessing: Preprocessing) -> Array:
    """Whether each sample has the opposite polarity to the model's training data."""
    value_range = preprocessing.raw_range
    background = preprocessing.background
    if background is None or value_range is None or (images := _view_grey_images(x, value_range)) is None:
        return np.zeros(len(x), bool)
    return match_background(images, OPPOSITE_BACKGROUND[background], value_range)


def check_polarity(x: Array, preprocessing: Preprocessing) -> None:
    background = preprocessing.background
    value_range = preprocessing.raw_range
    if background is None or value_range is None or not len(x):
        return
    stride = 1 + (len(x) - 1) // QUICK_PROBE_COUNT
    midpoint = (value_range[0] + value_range[1]) / 2
    size = x.size // len(x)
    for index in range(0, len(x), stride):  # an inverted sample shows in one of any two corners
        corners = x.item(index * size), x.item(index * size + size - 1)
        if max(corners) > midpoint if background == "dark" else min(corners) < midpoint:
            break
    else:
        return
    if compute_inversion_mask(x[::stride], preprocessing).mean() >= MIN_INVERTED_FRACTION:
        opposite = OPPOSITE_BACKGROUND[background]
        raise FastconvError(
            f"x has figures on a {opposite} background, but the model was trained on a {background} one; "
            f"pass {get_inversion_sum(value_range):g} - x "
            "(or, if x is right, set the background of model.preprocessing to None)"
        )


def get_inversion_sum(value_range: ValueRange) -> float:
    """The sum of a pixel and its inverse, for training data in `value_range`."""
    if value_range[0] >= 0 and value_range[1] > MAX_SMALL_VALUE and not is_deep_range(value_range):
        return max(255, value_range[1])
    return 1 if is_unit_range(value_range) else value_range[0] + value_range[1]
