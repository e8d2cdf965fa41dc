"""Converting image files to the channels, size and value type of a sample format."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fastconv.data.images.decoding import DecodedImage, open_image
from fastconv.data.images.high_bit_depth import HighBitDepthImage, get_white_level, scale_alpha, scale_values
from fastconv.data.images.statistics import PixelStatistics
from fastconv.data.sample_format import SampleFormat
from fastconv.errors import FastconvError

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R 601, as in Pillow
MIN_LEVEL_COUNT = 16  # of 255: a smaller range is too coarse to train on


def decode_images(
    paths: list[str], format: SampleFormat, initial_statistics: PixelStatistics | None
) -> tuple[bytes, PixelStatistics | None]:
    """The images in `format`, each (H, W, C), concatenated, and their statistics if `initial_statistics` are given.

    With statistics the format is provisional: a high-bit-depth file that it cannot hold is left black.
    """
    statistics = initial_statistics and initial_statistics.start_chunk()
    channel_count, height, width = format.shape
    mode = "L" if channel_count == 1 else "RGB"
    samples = []
    for path in paths:
        image = inspect_image(path, max(height, width), statistics)
        if format.deep:
            samples.append(_convert_to_float32(image, format, path, is_provisional=statistics is not None).tobytes())
            continue
        if isinstance(image, HighBitDepthImage):
            image = Image.new(mode, (width, height)) if statistics else _convert_to_8_bits(image, format, path)
        samples.append(_resize_image(image if image.mode == mode else image.convert(mode), width, height).tobytes())
    return b"".join(samples), statistics


def inspect_image(path: str, min_side: int, statistics: PixelStatistics | None) -> DecodedImage:
    """Open a file and add it to `statistics`. An 8-bit image is returned opaque, in the mode L or RGB."""
    image = open_image(path, min_side)
    if isinstance(image, HighBitDepthImage):
        if statistics:
            statistics.add_high_bit_depth_image(image)
        return image
    try:
        image = _flatten_image(image)
    except ValueError as error:
        raise FastconvError(f"cannot read the image {path}: {error}; convert it to RGB") from None
    if statistics:
        statistics.add_image(image)
    return image


def _flatten_image(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        rgba = image.convert("LA").convert("RGBA") if image.mode == "La" else image.convert("RGBA")
        on_white = _composite_image(rgba, "white")
        if (white_contrast := _measure_contrast(on_white)) >= MIN_LEVEL_COUNT:
            return on_white
        on_black = _composite_image(rgba, "black")
        return on_black if _is_visible_only_on_black(white_contrast, _measure_contrast(on_black)) else on_white
    return image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")


def _composite_image(rgba: Image.Image, background: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", rgba.size, background), rgba).convert("RGB")


def _measure_contrast(image: Image.Image) -> float:
    """The largest range of one channel of an RGB image."""
    extrema: tuple[tuple[int, int], ...] = image.getextrema()  # type: ignore[assignment]
    return max(max_value - min_value for min_value, max_value in extrema)


def _is_visible_only_on_black(white_contrast: float, black_contrast: float) -> bool:
    """Whether the foreground has contrast on black but almost none on white."""
    return white_contrast < MIN_LEVEL_COUNT and black_contrast > 4 * white_contrast


def _flatten_high_bit_depth(image: HighBitDepthImage, format: SampleFormat) -> NDArray[np.float32]:
    """(H, W, 1 or 3), scaled and opaque."""
    values = scale_values(image, format)
    if image.alpha is None:
        return values
    alpha = scale_alpha(image.alpha)
    on_black = values if image.is_premultiplied else values * alpha
    on_white = on_black + 255 * (1 - alpha)
    white_contrast, black_contrast = (np.ptp(result, axis=(0, 1)).max() for result in (on_white, on_black))
    return on_black if _is_visible_only_on_black(white_contrast, black_contrast) else on_white


def _resize_image(image: Image.Image, width: int, height: int) -> Image.Image:
    if image.size == (width, height):
        return image
    return image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3.0)


def _convert_to_float32(
    image: DecodedImage, format: SampleFormat, path: str, is_provisional: bool
) -> NDArray[np.float32]:
    """(H, W, C). Pillow resizes floating-point images one channel at a time."""
    channel_count, height, width = format.shape
    if isinstance(image, HighBitDepthImage):
        values = _flatten_high_bit_depth(image, format)
        if not is_provisional and not np.isfinite(values).all():
            raise FastconvError(f"the image {path} has values beyond the range of float32; rescale or remove it")
        if values.shape[2] > channel_count:
            values = (values @ LUMA_WEIGHTS).astype(np.float32)[..., None]
        if values.shape == (height, width, channel_count):
            return values
        channels = [Image.fromarray(values[..., index]) for index in range(values.shape[2])]
    else:
        channels = [band.convert("F") for band in (image.split() if channel_count == 3 else [image])]
    resized = [np.asarray(_resize_image(channel, width, height)) for channel in channels]
    return np.stack(resized * (channel_count // len(resized)), axis=-1)


def _convert_to_8_bits(image: HighBitDepthImage, format: SampleFormat, path: str) -> Image.Image:
    """For a format that was fitted to 8-bit files. Clipping, or rounding to a few levels, is an error."""
    values = _flatten_high_bit_depth(image, format)
    rounded = values.round()
    white_level = get_white_level(image, format)
    is_clipped = rounded.min() < 0 or rounded.max() > 255
    is_lossy = np.abs(values - rounded).max() > 1e-3
    has_few_levels = rounded.max() <= MIN_LEVEL_COUNT or 0 < np.ptp(values) <= MIN_LEVEL_COUNT
    if is_clipped or (is_lossy and has_few_levels):
        raise FastconvError(
            f"the image {path} has {image.values.dtype.name} values in {image.values.min():g}..{image.values.max():g}, "
            f"but the training images have 8 bits; rescale it to 0..{white_level:g} or convert it to 8 bits"
        )
    if values.shape[2] == 3 and white_level == 65535 and not image.is_premultiplied:
        # Stored runs depend on Pillow's reduction of 16-bit colour to its high bytes.
        bands = image.values if image.alpha is None else np.dstack([image.values, image.alpha])
        return _flatten_image(Image.fromarray((bands // 256).astype(np.uint8)))
    pixels = rounded.astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
