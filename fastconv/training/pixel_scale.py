"""The scale of a model's pixels: inference from the training data, and detection of input on another scale."""

import math
from dataclasses import replace

import numpy as np

from fastconv.errors import FastconvError
from fastconv.graph import Preprocessing, Shape
from fastconv.training.arrays import Array, ValueRange

MAX_SMALL_VALUE = 32  # pixels past this are on a scale such as 0..255, and not 0..1 or standardised
DEPTH_FACTOR = 4  # by which values must exceed the training data's to be of another bit depth
MIN_FLAT_PIXEL_COUNT = 64
MIN_EVIDENCE_COUNT = 8  # fewer samples may lie in any part of their scale by chance
PROBE_COUNT = 64
UNSTANDARDISED_HINT = "pass the pixels as they were before standardising"
SAME_SCALE_HINT = "scale x as the training data was scaled"


def get_pixel_range(preprocessing: Preprocessing, shape: Shape) -> ValueRange | None:
    """The model's `raw_range` if its samples are pixels. Features and series may have any range."""
    value_range = preprocessing.raw_range
    return value_range if value_range is not None and _is_pixel_range(value_range, shape) else None


def _is_pixel_range(value_range: ValueRange, shape: Shape) -> bool:
    size = math.prod(shape)
    if len(shape) == 3 or size < MIN_FLAT_PIXEL_COUNT:
        return len(shape) == 3
    is_square = any(channels * math.isqrt(size // channels) ** 2 == size for channels in (1, 3))
    return value_range == (0, 255) or (value_range == (0, 1) and is_square)


def is_unit_range(value_range: ValueRange) -> bool:
    return value_range[0] >= 0 and value_range[1] <= 1


def is_deep_range(value_range: ValueRange) -> bool:
    return value_range[1] > DEPTH_FACTOR * 255


def is_known_scale(x: Array, expected: ValueRange) -> bool:
    """Whether the dtype or the first sample of x shows that it is on the `expected` scale, which saves a pass."""
    if expected[1] <= MAX_SMALL_VALUE:
        return False
    if x.dtype == np.uint8:
        return not is_deep_range(expected) and (len(x) < MIN_EVIDENCE_COUNT or x[0].max() > 1)
    white_level = max(255, expected[1])
    return white_level / 15 <= np.maximum.reduce(x[0], None) <= white_level


def infer_pixel_range(x: Array, value_range: ValueRange) -> ValueRange | None:
    """The `raw_range` for a model that first trains on x, or None if x is not enough evidence for one."""
    is_typical = len(x) >= MIN_EVIDENCE_COUNT or (x.dtype.kind == "f" and value_range[0] <= 0)
    is_evident = value_range[1] > MAX_SMALL_VALUE or (is_typical and value_range[0] < value_range[1])
    return value_range if is_evident and _is_pixel_range(value_range, x.shape[1:]) else None


def diagnose_scale(x: Array, value_range: ValueRange, preprocessing: Preprocessing) -> str | None:
    """A hint if x, whose values lie in `value_range`, is clearly not on the scale of `raw_range`."""
    expected = preprocessing.raw_range
    assert expected is not None
    if expected[1] <= MAX_SMALL_VALUE:
        return _diagnose_small_values(x, value_range, expected)
    # Dark images are under a 15th of the range too, but not also flat once they are normalised.
    is_dark = x.dtype != np.uint8 and 1 < value_range[1] < expected[1] / 15
    if is_dark and value_range[1] * np.abs(preprocessing.scale).max() < 0.5:
        return (
            _diagnose_bit_depth(x, value_range, expected) or "it has fewer bits than the training data, so scale it up"
        )
    return _diagnose_bit_depth(x, value_range, expected)


def _subsample(x: Array) -> Array:
    return x[:: math.ceil(len(x) / PROBE_COUNT)]


def _has_values_above(x: Array, limit: float) -> bool:
    """Whether more than a few outliers of x are above `limit`."""
    return bool((_subsample(x) > limit).mean() > 0.02)


def _diagnose_bit_depth(x: Array, value_range: ValueRange, expected: ValueRange) -> str | None:
    """For a model of 8-bit or deeper pixels."""
    low, high = value_range
    white_level = max(255, expected[1])
    has_enough_samples = len(x) >= MIN_EVIDENCE_COUNT
    if is_unit_range(value_range) and high > 0 and (x.dtype.kind in "fb" or has_enough_samples):
        return f"multiply x by {white_level:g}"
    if x.dtype.kind == "f" and low < 0 and max(-low, high) < expected[1] / 16:
        return UNSTANDARDISED_HINT
    if high > DEPTH_FACTOR * white_level and _has_values_above(x, white_level):
        return f"it has more bits than the training data, so scale it to 0..{white_level:g}"
    if is_deep_range(expected) and 0 < high <= 255 and (x.dtype == np.uint8 or has_enough_samples or high == 255):
        return f"it has 8 bits and the training data had more, so multiply it by {white_level / 255:.4g}"
    return None


def _diagnose_small_values(x: Array, value_range: ValueRange, expected: ValueRange) -> str | None:
    """For a model of pixels in 0..1 or -1..1, or standardised ones. Added noise and a few outliers must pass."""
    low, high = value_range
    if expected[0] <= low and high <= expected[1] and is_unit_range(expected):
        return "it was divided by 255 twice" if 0.9 < 255 * high < 1.001 and expected[1] > 0.5 else None
    subsample = _subsample(x)
    if high > max(MAX_SMALL_VALUE, 2 * DEPTH_FACTOR * expected[1]) and _has_values_above(x, expected[1]):
        divisor = 255 if high <= 255 else "its white level"
        return f"divide x by {divisor}" if is_unit_range(expected) else SAME_SCALE_HINT
    if is_unit_range(expected):
        return UNSTANDARDISED_HINT if low < -0.25 and (subsample.mean() < 0.05 or subsample.std() > 0.75) else None
    has_enough_samples = len(x) >= MIN_EVIDENCE_COUNT
    is_unit = is_unit_range(value_range) and low < high and (has_enough_samples or (low == 0 and high > 0.9))
    if is_unit and (expected[0] < -0.25 or expected[1] > 2 * DEPTH_FACTOR):
        return SAME_SCALE_HINT
    if expected == (-1, 1):
        return SAME_SCALE_HINT if has_enough_samples and high > 2 and subsample.std() > 0.9 else None
    return SAME_SCALE_HINT if low == -1 and 0.9 < high <= 1 and expected[1] > 1.5 else None


def check_scale(x: Array, value_range: ValueRange, preprocessing: Preprocessing) -> None:
    if (hint := diagnose_scale(x, value_range, preprocessing)) and (expected := preprocessing.raw_range):
        low, high = value_range
        raise FastconvError(
            f"x lies in {low:.3g}..{high:.5g}, but the model expects {expected[0]:.3g}..{expected[1]:.5g}; "
            f"{hint} (or, if x is right, set the raw_range of model.preprocessing to None)"
        )


def rescale_preprocessing(preprocessing: Preprocessing, value_range: ValueRange) -> Preprocessing:
    """Preprocessing that maps pixels in `value_range` to the values to which `preprocessing` maps its raw_range."""
    assert preprocessing.raw_range is not None
    low, high = (0.0, 1.0) if is_unit_range(value_range) else value_range
    gain = (preprocessing.raw_range[1] - preprocessing.raw_range[0]) / ((high - low) or 1.0)
    return replace(prepend_affine(preprocessing, gain, preprocessing.raw_range[0] - low * gain), raw_range=(low, high))


def prepend_affine(preprocessing: Preprocessing, gain: float, shift: float) -> Preprocessing:
    """Preprocessing that does to x what `preprocessing` does to x * gain + shift."""
    scale = np.array(preprocessing.scale)
    raw_range = preprocessing.raw_range and np.sort((np.array(preprocessing.raw_range) - shift) / gain)
    changes = {"scale": scale * gain, "offset": preprocessing.offset + scale * shift, "raw_range": raw_range}
    background = preprocessing.background if gain > 0 else None
    return replace(preprocessing, **changes, background=background)  # type: ignore[arg-type]
