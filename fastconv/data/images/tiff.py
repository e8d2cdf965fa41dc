"""TIFF files with several pages, or with a pixel type that Pillow does not decode exactly."""

import contextlib
from collections.abc import Iterator

import numpy as np
import tifffile
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage

from fastconv.data.images.high_bit_depth import HighBitDepthImage, apply_orientation
from fastconv.data.limits import require_data_memory
from fastconv.errors import FastconvError

ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
GREY_TYPES = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)


@contextlib.contextmanager
def open_main_page(path: str) -> Iterator[TiffPage]:
    """The largest page. Every other page must be a thumbnail, a pyramid level or a mask."""
    with tifffile.TiffFile(path) as file:
        pages = [page.aspage() for page in file.pages]
        pages += [child.aspage() for page in pages for child in page.pages or ()]
        if not pages:
            raise ValueError("it has no pages")
        main_page = max(pages, key=lambda page: (not page.is_mask, page.imagelength * page.imagewidth))
        page_count = sum(page is main_page or not _is_derived(page, main_page) for page in pages)
        if page_count == 1:
            page_count = max(main_page.imagedepth, file.series[0].size // max(1, main_page.size))
        if page_count > 1:
            raise FastconvError(f"the image {path} has {page_count:,} pages; save one page in each file, or remove it")
        yield main_page


def _is_derived(page: TiffPage, main_page: TiffPage) -> bool:
    """Not every writer flags a reduced page, so one of at most half the size and the same aspect ratio counts too."""
    if page.is_mask or (page.is_reduced and page.shape != main_page.shape):
        return True
    scale = max(page.imagewidth, page.imagelength) / max(main_page.imagewidth, main_page.imagelength, 1)
    sides = (page.imagewidth, main_page.imagewidth), (page.imagelength, main_page.imagelength)
    return scale < 1 and all(side <= (full + 1) // 2 and abs(side - scale * full) <= 1 for side, full in sides)


def decode_page(page: TiffPage, path: str) -> Image.Image | HighBitDepthImage:
    if Image.MAX_IMAGE_PIXELS and page.imagelength * page.imagewidth > 2 * Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    require_data_memory(page.nbytes + 12 * page.size, f"the image {path}")
    if page.dtype is None or page.dtype.kind not in "buif" or not page.size:
        raise ValueError(f"its pixels have the unsupported type {page.dtype} or the empty shape {page.shape}")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (separate bands, H, W, interleaved bands)
    bands = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG  # decodes to RGB
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        bands = page.colormap.T[bands[..., 0]]
    elif page.photometric not in (*GREY_TYPES, PHOTOMETRIC.RGB) and not is_jpeg:
        raise ValueError(f"it has {page.bitspersample}-bit pixels that are neither grey nor RGB")
    has_alpha = bool(page.extrasamples) and page.extrasamples[0] in ALPHA_TYPES
    band_count = (1 if page.photometric in GREY_TYPES and (has_alpha or bands.shape[2] != 3) else 3) + has_alpha
    if (bands[..., band_count:] != bands[:1, :1, band_count:]).any():  # a constant band is padding
        raise FastconvError(
            f"the image {path} has {bands.shape[2]} bands, but only grey or RGB and alpha are read; "
            "save the samples as an npy array of shape (N, C, H, W)"
        )
    bands = apply_orientation(bands[..., :band_count], page.tags.valueof(ExifTags.Base.Orientation, 1))
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    is_premultiplied = has_alpha and page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA
    if bands.dtype == np.uint8 and page.bitspersample == 8 and not is_inverted and not is_premultiplied:
        return Image.fromarray(bands[..., 0] if band_count == 1 else bands)
    max_value = 2**page.bitspersample - 1 if bands.dtype in (np.uint8, np.bool_) else None
    image = HighBitDepthImage.from_bands(bands, max_value)
    return image._replace(is_inverted=is_inverted, is_premultiplied=is_premultiplied)
