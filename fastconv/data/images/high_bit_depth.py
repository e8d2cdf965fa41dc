"""Images with more than 8 bits a channel, or signed values, and the white level that scales them to 0..255."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastconv.data.sample_format import PixelFormat

STANDARD_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
MAX_HEADROOM = 8  # a standard white level is used if it is less than this many times the largest value


class HighBitDepthImage(NamedTuple):
    """A decoded image with the values that its file stores.

    values            (H, W, 1) or (H, W, 3)
    alpha             (H, W, 1)
    max_value         the white level, if the header declares one
    is_inverted       0 is white
    is_premultiplied  `values` are already multiplied by alpha
    """

    values: NDArray[np.number]
    alpha: NDArray[np.number] | None = None
    max_value: int | None = None
    is_inverted: bool = False
    is_premultiplied: bool = False

    @classmethod
    def from_bands(cls, bands: NDArray[np.generic], max_value: int | None = None) -> HighBitDepthImage:
        """`bands` is (H, W), or (H, W, B) in the order L, LA, RGB or RGBA."""
        array = np.atleast_3d(bands.astype(np.uint8) if bands.dtype == np.bool_ else bands)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"it holds {np.count_nonzero(~np.isfinite(array)):,} values that are NaN or infinity")
        if array.shape[2] in (2, 4):
            return cls(array[..., :-1], array[..., -1:], max_value)
        return cls(array, None, max_value)

    @property
    def size(self) -> tuple[int, int]:
        """(W, H), as in Pillow."""
        return self.values.shape[1], self.values.shape[0]

    @property
    def is_float(self) -> bool:
        return self.values.dtype.kind == "f"


def apply_orientation(bands: NDArray[np.generic], orientation: int) -> NDArray[np.generic]:
    """An upright view of (H, W, ...) pixels that have this EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        bands = bands.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return bands[::row_step, ::column_step]


def fit_white_level(max_magnitude: float) -> float:
    """The standard level that the values fill, such as 4095 for 12 bits in a 16-bit file, or else a power of 2."""
    for level in STANDARD_WHITE_LEVELS:
        if level / MAX_HEADROOM < max_magnitude <= level:
            return float(level)
    return math.ldexp(1, min(math.frexp(max_magnitude)[1], 1023))


def get_white_level(image: HighBitDepthImage, format: PixelFormat) -> float:
    if level := format.white_level or image.max_value:
        return level
    if not image.is_float:
        return format.integer_white_level or 65535
    if format.float_white_level is None and format.integer_white_level and image.values.max() > 2:
        return format.integer_white_level  # a floating-point copy of the training set's integers
    return format.float_white_level or 1


def scale_values(image: HighBitDepthImage, format: PixelFormat) -> NDArray[np.float32]:
    """(H, W, 1 or 3), with black at 0 and white at 255, and not clipped."""
    values = image.values
    white_level = get_white_level(image, format)
    if image.max_value and not format.white_level:
        values = np.round(values / image.max_value * 65535)  # as Pillow widens a PGM, which stored runs depend on
        white_level = 65535
    elif format.value_offset:
        values = values.astype(np.float64) - format.value_offset
    with np.errstate(over="ignore"):  # the caller rejects infinity
        if white_level in (1, 65535):  # stored runs depend on this order of rounding
            scaled = values.astype(np.float32) * np.float32(255) / np.float32(white_level)
        else:
            scaled = (values * np.float64(255 / white_level)).astype(np.float32)
    uses_stored_values = format.deep and format.integer_white_level is None
    return 255 - scaled if image.is_inverted and not uses_stored_values else scaled


def scale_alpha(alpha: NDArray[np.number]) -> NDArray[np.float32]:
    """Opacity in 0..1. Like the values, alpha may use only the low bits of its type."""
    max_alpha = float(alpha.max())
    opaque_level = next((level for level in STANDARD_WHITE_LEVELS if max_alpha <= level), max_alpha)
    return (alpha.astype(np.float32) / np.float32(opaque_level)).clip(0, 1)
