"""Opening one image file. Pillow decodes 8-bit files; what it would truncate is decoded to an array."""

import contextlib
import io
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence

from fastconv.data.images.high_bit_depth import HighBitDepthImage, apply_orientation
from fastconv.data.limits import require_data_memory
from fastconv.errors import FastconvError, LimitError

if TYPE_CHECKING:
    from PIL.TiffImagePlugin import TiffImageFile

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")  # not EPS, which starts another program
HIGH_BIT_DEPTH_MODES = {"I", "I;16", "I;16L", "I;16B", "I;16N", "F"}
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_BIT_DEPTH_OFFSET = 24
# Sides below 256, 8-bit grey, RGB or RGBA or 16-bit grey, and no chunk between the header and the pixels.
PLAIN_PNG = re.compile(rb"\x89PNG.{8}IHDR(\0\0\0.){2}(\x08[\0\x02\x06]|\x10\0)\0\0\0.{8}IDAT", re.DOTALL)
PNG_ORIENTATION_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")  # they may follow the pixels
ORIENTATION_KEYS = {"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"}  # of Image.info
SMALL_FILE_SIZE = 1 << 16
TIFF_IMAGE_DEPTH_TAG = 32997
DECODER_ERRORS = (
    *(OSError, EOFError, SyntaxError, struct.error, RuntimeError),
    *(ValueError, TypeError, LookupError, ArithmeticError),
)

type DecodedImage = Image.Image | HighBitDepthImage


def open_image(path: str, min_side: int) -> DecodedImage:
    """Decode a file and apply its EXIF orientation. A JPEG is decoded no larger than `min_side` needs."""
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(SMALL_FILE_SIZE)  # one system call for a small image, where Pillow would make many
        if len(head) < SMALL_FILE_SIZE and (plain_image := _decode_plain_png(head)):
            return plain_image
        source = io.BytesIO(head) if len(head) < SMALL_FILE_SIZE else path
        if head.startswith(TIFF_SIGNATURES):
            return _open_tiff(source, path)
        with Image.open(source, formats=FORMATS) as image:
            image.draft(None, (2 * min_side, 2 * min_side))
            _require_image_memory(image, path)
            if image.format != "MPO" and getattr(image, "is_animated", False):  # MPO: a photo and its previews
                _require_identical_frames(image, path)
            if image.format == "PNG":
                if head[PNG_BIT_DEPTH_OFFSET] == 16 and image.mode not in HIGH_BIT_DEPTH_MODES:
                    return _decode_16_bit_png(image, path)
            elif image.format == "PPM":
                return _decode_pnm(image, head if source is not path else Path(path).read_bytes(), path)
            elif image.format == "AVIF":
                return _decode_avif(image, path)
            return _load_with_pillow(image)
    except FastconvError:
        raise
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise LimitError(f"the image {path} has more than {limit:,} pixels; shrink or remove it") from None
    except Image.UnidentifiedImageError:
        raise FastconvError(
            f"cannot read the image {path}: it is not a supported {', '.join(FORMATS)} file; convert or remove it"
        ) from None
    except (FileNotFoundError, PermissionError) as error:
        raise FastconvError(f"cannot read the image {path}: {error.strerror}") from None
    except DECODER_ERRORS as error:
        raise FastconvError(f"cannot read the image {path}: {error}; repair or remove it") from None


def _decode_plain_png(content: bytes) -> DecodedImage | None:
    """Fast path for small files: Pillow parses chunks in Python, which costs more than decoding them."""
    if not PLAIN_PNG.match(content) or any(chunk in content for chunk in PNG_ORIENTATION_CHUNKS):
        return None
    import imagecodecs

    try:
        pixels = imagecodecs.png_decode(content)
    except imagecodecs.PngError:
        return None  # Pillow tolerates more, and reports the cause
    return Image.fromarray(pixels) if pixels.dtype == np.uint8 else HighBitDepthImage.from_bands(pixels)


def _require_image_memory(image: Image.Image, path: str) -> None:
    require_data_memory(12 * image.width * image.height, f"the image {path}")


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _load_with_pillow(image: Image.Image) -> DecodedImage:
    image.load()
    may_have_orientation = image.format == "TIFF" or not ORIENTATION_KEYS.isdisjoint(image.info)
    if may_have_orientation and _get_orientation(image) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    return HighBitDepthImage.from_bands(np.asarray(image)) if image.mode in HIGH_BIT_DEPTH_MODES else image


def _require_identical_frames(image: ImageFile.ImageFile, path: str) -> None:
    frames = (frame.convert("RGBA").tobytes() for frame in ImageSequence.Iterator(image))
    first_frame = next(frames)
    if any(frame != first_frame for frame in frames):
        raise FastconvError(f"the image {path} is an animation; save one frame in each file, or remove it")
    image.seek(0)


def _make_oriented_image(
    bands: NDArray[np.generic], image: Image.Image, max_value: int | None = None
) -> HighBitDepthImage:
    return HighBitDepthImage.from_bands(apply_orientation(bands, _get_orientation(image)), max_value)


def _decode_16_bit_png(image: Image.Image, path: str) -> HighBitDepthImage:
    import imagecodecs

    return _make_oriented_image(imagecodecs.png_decode(Path(path).read_bytes()), image)


def _decode_avif(image: Image.Image, path: str) -> DecodedImage:
    import imagecodecs

    content = Path(path).read_bytes()
    bit_depth = imagecodecs.avif_info(content)["bitspersample"]
    if bit_depth == 8:
        return _load_with_pillow(image)
    return _make_oriented_image(imagecodecs.avif_decode(content, index=0), image, 2**bit_depth - 1)


def _decode_pnm(image: ImageFile.ImageFile, content: bytes, path: str) -> DecodedImage:
    """Pillow parses the header. It would round 16-bit colour to 8 bits, and ignore any further images."""
    decoder, _, offset, arguments = image.tile[0]
    if image.mode in ("1", "F"):
        return _load_with_pillow(image)
    max_value = cast(int, arguments[1]) if isinstance(arguments, tuple) else 65535 if image.mode == "I" else 255
    shape = (image.height, image.width, len(image.getbands()))
    value_count = shape[0] * shape[1] * shape[2]
    is_plain = decoder == "ppm_plain"
    end = offset + value_count * (1 if max_value < 256 else 2)
    if not is_plain and re.match(rb"\s*P[1-7]\s", content[end : end + 8]):
        raise FastconvError(f"the image {path} has several pages; save one page in each file, or remove it")
    if max_value < 256:
        return _load_with_pillow(image)
    if is_plain:
        values = np.array(re.sub(rb"#.*", b"", content[offset:]).split()[:value_count]).astype(np.int64)
    else:
        values = np.frombuffer(content, ">u2", value_count, offset)
    return HighBitDepthImage.from_bands(values.reshape(shape), max_value if max_value < 65535 else None)


def _open_tiff(source: io.BytesIO | str, path: str) -> DecodedImage:
    with _open_tiff_with_pillow(source) as image:
        if image is not None and _is_exact_in_pillow(image):
            _require_image_memory(image, path)
            if not _is_possibly_multipage(image):
                return _load_with_pillow(image)
        else:
            image = None
        from fastconv.data.images import tiff

        with tiff.open_main_page(path) as page:
            return _load_with_pillow(image) if image and page.treeindex == (0,) else tiff.decode_page(page, path)


@contextlib.contextmanager
def _open_tiff_with_pillow(source: io.BytesIO | str) -> Iterator[TiffImageFile | None]:
    """Yields None for a pixel type that Pillow has no mode for."""
    try:
        image = Image.open(source, formats=["TIFF"])
    except Image.UnidentifiedImageError:
        yield None
    else:
        with image:
            yield cast("TiffImageFile", image)


def _is_exact_in_pillow(image: TiffImageFile) -> bool:
    """Pillow truncates 16-bit colour, drops extra bands, and misreads some signed, 32-bit and big-endian types."""
    tags = image.tag_v2
    if image.mode.startswith("I;16") or (image.mode == "F" and tags.prefix == b"II"):
        return tags.get(ExifTags.Base.PhotometricInterpretation) == 1
    return (
        max(tags.get(ExifTags.Base.BitsPerSample, (1,))) <= 8
        and set(tags.get(ExifTags.Base.SampleFormat, (1,))) == {1}
        and 0 not in tags.get(ExifTags.Base.ExtraSamples, ())
    )


def _is_possibly_multipage(image: TiffImageFile) -> bool:
    """ImageJ and tifffile can store a stack behind a single directory entry, and say so in the description."""
    description = str(image.tag_v2.get(ExifTags.Base.ImageDescription, ""))
    return (
        image.is_animated
        or ExifTags.Base.SubIFDs in image.tag_v2
        or TIFF_IMAGE_DEPTH_TAG in image.tag_v2
        or "images=" in description
        or '"truncated"' in description
    )
