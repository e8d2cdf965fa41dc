"""Statistics of a set of images, and the pixel format that holds them without loss."""

from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image, ImageChops

from fastconv.data.images.high_bit_depth import HighBitDepthImage, fit_white_level
from fastconv.data.sample_format import SampleFormat

COLOUR_TOLERANCE = 2  # of 255: compression noise between the channels of a grey image
MAX_OFFSET_RATIO = 4096  # of the values' magnitude to their range; float32 then resolves 4,096 levels


@dataclass
class PixelStatistics:
    """`value_ranges` maps `is_float` to (min, max), over the high-bit-depth files that declare no white level."""

    has_colour: bool = False
    has_high_bit_depth_files: bool = False
    has_8_bit_files: bool = False
    value_ranges: dict[bool, tuple[float, float]] = field(default_factory=dict)

    def start_chunk(self) -> PixelStatistics:
        """Statistics for one worker to fill and to merge later. Once colour is found, the test is skipped."""
        return PixelStatistics(has_colour=self.has_colour)

    def add_image(self, image: Image.Image) -> None:
        """`image` has the mode L or RGB."""
        self.has_8_bit_files = True
        if not self.has_colour and image.mode == "RGB":
            self.has_colour = _has_colour(image)

    def add_high_bit_depth_image(self, image: HighBitDepthImage) -> None:
        self.has_high_bit_depth_files = True
        min_value = float(image.values.min())
        max_value = float(image.values.max())
        if image.max_value is None:
            self._extend_range(image.is_float, min_value, max_value)
        if not self.has_colour and image.values.shape[2] == 3:
            difference = np.abs(np.diff(image.values.astype(np.float64), axis=2)).max()
            self.has_colour = bool(difference > COLOUR_TOLERANCE / 255 * (max_value - min_value))

    def add_statistics(self, other: PixelStatistics) -> None:
        self.has_colour |= other.has_colour
        self.has_high_bit_depth_files |= other.has_high_bit_depth_files
        self.has_8_bit_files |= other.has_8_bit_files
        for is_float, value_range in other.value_ranges.items():
            self._extend_range(is_float, *value_range)

    def _extend_range(self, is_float: bool, min_value: float, max_value: float) -> None:
        old_min, old_max = self.value_ranges.get(is_float, (min_value, max_value))
        self.value_ranges[is_float] = min(old_min, min_value), max(old_max, max_value)

    def fit_format(self, shape: tuple[int, ...]) -> SampleFormat:
        """`shape` is (C, H, W), or (H, W) to have the channels chosen."""
        format = SampleFormat(shape if len(shape) == 3 else (3 if self.has_colour else 1, *shape))
        if not self.has_high_bit_depth_files:
            return format
        offset = self._fit_offset()
        levels = {
            is_float: fit_white_level(magnitude)
            for is_float, (min_value, max_value) in self.value_ranges.items()
            if (magnitude := max(abs(min_value - offset), abs(max_value - offset)))
        }
        float_level = levels.get(True)
        integer_level = levels.get(False, float_level if float_level and float_level >= 255 else 65535.0)
        return replace(
            format, deep=True, integer_white_level=integer_level, float_white_level=float_level, value_offset=offset
        )

    def _fit_offset(self) -> float:
        if self.has_8_bit_files or not self.value_ranges:
            return 0.0
        min_value = min(low for low, _ in self.value_ranges.values())
        max_value = max(high for _, high in self.value_ranges.values())
        return min_value if 0 < MAX_OFFSET_RATIO * (max_value - min_value) < abs(min_value) else 0.0


def _has_colour(image: Image.Image) -> bool:
    pixels = image.tobytes()
    if pixels[0::3] == pixels[1::3] == pixels[2::3]:
        return False
    red, green, blue = image.split()
    pairs = (red, green), (green, blue), (red, blue)
    return any(any(ImageChops.difference(*pair).histogram()[COLOUR_TOLERANCE + 1 :]) for pair in pairs)
