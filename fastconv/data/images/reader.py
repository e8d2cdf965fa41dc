"""Reading image files into one array, and choosing its sample format."""

import copy
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fastconv.data.context import ReadContext
from fastconv.data.dataset import describe_shape
from fastconv.data.images.workers import count_cores, map_chunks
from fastconv.data.limits import require_data_memory
from fastconv.data.sample_format import SampleFormat
from fastconv.data.shapes import is_channels_last
from fastconv.errors import ShapeError
from fastconv.graph import Shape
from fastconv.runtime.affinity import unpin_thread

if TYPE_CHECKING:
    from fastconv.data.images.statistics import PixelStatistics

MAX_UNSCALED_SIDE = 96
PROBE_COUNT = 64
MAX_PIXEL_COUNT = 180_000_000  # of a split that is read with `image_side`: 540 MB in colour


@unpin_thread()  # worker threads and processes inherit the mask
def read_images(paths: list[str], context: ReadContext) -> NDArray[np.uint8 | np.float32]:
    """(N, C, H, W), in the data set's format, which is fitted to these files if they are its first split."""
    if context.format is not None:
        return _decode_to_array(paths, context.format, context, None)
    # A few files give a provisional format. Decoding inspects every file, and is repeated only if one contradicts it.
    sizes, statistics = _probe_images(paths)
    shape = _choose_shape(sizes, len(paths), context)
    statistics.has_colour |= len(shape) == 3  # the channels are given, so the test for colour is skipped
    provisional_format = statistics.fit_format(shape)
    x = _decode_to_array(paths, provisional_format, context, statistics)
    context.format = statistics.fit_format(shape)
    if not context.shape and set(sizes) != {shape}:
        context.add_note(f"resized to {describe_shape(context.format.shape)}; --shape overrides that")
    if context.format == provisional_format:
        return x
    del x
    return _decode_to_array(paths, context.format, context, None)


def _decode_to_array(
    paths: list[str], format: SampleFormat, context: ReadContext, statistics: PixelStatistics | None
) -> NDArray[np.uint8 | np.float32]:
    """Also adds every image to `statistics`."""
    from fastconv.data.images.conversion import decode_images

    if len(format.shape) != 3 or format.shape[0] not in (1, 3):
        raise ShapeError(f"{paths[0]} is an image, but the samples must be {describe_shape(format.shape)}")
    dtype = np.dtype(np.float32 if format.deep else np.uint8)
    require_data_memory(len(paths) * math.prod(format.shape) * dtype.itemsize, f"reading {len(paths):,} images")
    x = np.empty((len(paths), *format.shape), dtype)
    if not x.size:
        return x
    decode = partial(decode_images, format=format, initial_statistics=copy.deepcopy(statistics))
    decoded_count = 0
    for start, (pixels, chunk_statistics) in map_chunks(decode, paths):
        chunk = np.frombuffer(pixels, dtype).reshape(-1, *format.shape[1:], format.shape[0])
        x[start : start + len(chunk)] = np.moveaxis(chunk, -1, 1)
        if statistics and chunk_statistics:
            statistics.add_statistics(chunk_statistics)
        decoded_count += len(chunk)
        context.report_progress("reading images", decoded_count, len(paths))
    return x


def _probe_images(paths: list[str]) -> tuple[list[Shape], PixelStatistics]:
    """The (H, W) and the statistics of evenly spaced files."""
    from fastconv.data.images.conversion import inspect_image
    from fastconv.data.images.statistics import PixelStatistics

    total = PixelStatistics()

    def probe_image(path: str) -> tuple[Shape, PixelStatistics]:
        statistics = total.start_chunk()
        return inspect_image(path, MAX_UNSCALED_SIDE, statistics).size[::-1], statistics

    sizes = []
    with ThreadPoolExecutor(count_cores()) as pool:
        for size, statistics in pool.map(probe_image, paths[:: math.ceil(len(paths) / PROBE_COUNT)]):
            sizes.append(size)
            total.add_statistics(statistics)
    return sizes, total


def _choose_shape(sizes: list[Shape], image_count: int, context: ReadContext) -> Shape:
    """(C, H, W) if the channels are given, else (H, W)."""
    shape = context.shape or _choose_size(sizes, image_count, context.image_side)
    if len(shape) == 1:
        raise ShapeError(f"for images the shape is H,W or C,H,W, not {shape[0]}")
    return (shape[2], *shape[:2]) if len(shape) == 3 and is_channels_last(shape) else shape


def _choose_size(sizes: list[Shape], image_count: int, preferred_side: int | None) -> Shape:
    """The majority size if it is small. Otherwise about 64 x 64 pixels, 48 x 48 for a large set, or as preferred."""
    common_size, common_count = Counter(sizes).most_common(1)[0]
    is_majority = 2 * common_count > len(sizes)
    height, width = common_size if is_majority else np.median(sizes, axis=0)
    default_side = 64 if image_count <= 20_000 else 48
    target_side = min(preferred_side or default_side, max(default_side, math.sqrt(MAX_PIXEL_COUNT / image_count)))
    if is_majority and height * width <= max(MAX_UNSCALED_SIDE, target_side) ** 2:
        return common_size
    scale = min(1, target_side / math.sqrt(height * width))
    return tuple(max(8, 8 * round(side * scale / 8)) for side in (height, width))
