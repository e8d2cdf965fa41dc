"""Image files keep their values, or are rejected by name."""

import json

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from fastconv.data import SampleFormat, load_data, read_inputs
from fastconv.errors import FastconvError
from tests.data.files import make_random_images, write_class_directories, write_image

SIZE = (8, 12)
GREY = SampleFormat((1, *SIZE))
COLOUR = SampleFormat((3, *SIZE))


def make_values(dtype, min_value, max_value, channel_count=1, count=4):
    """(count, H, W, C), with both limits in every image."""
    values = np.random.default_rng(0).uniform(min_value, max_value, (count, *SIZE, channel_count))
    values[:, 0, 0] = min_value
    values[:, 0, 1] = max_value
    return values.astype(dtype)


def write_values(path, values, **options):
    """Write (H, W, C) without Pillow, which has no mode for most of these types."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.ascontiguousarray(values[..., 0] if values.shape[2] == 1 else values)
    if path.suffix == ".tif":
        tifffile.imwrite(path, pixels, **{"photometric": "rgb" if values.shape[2] > 2 else "minisblack", **options})
    elif path.suffix == ".pnm":
        header = f"P{5 if values.shape[2] == 1 else 6} {SIZE[1]} {SIZE[0]} {options.get('max_value', 65535)}\n"
        path.write_bytes(header.encode() + pixels.astype(">u2").tobytes())
    else:
        imagecodecs.imwrite(path, pixels, **options)
    return path


def load_values(directory, values, suffix=".tif", shape=None, **options):
    for index, image in enumerate(values):
        write_values(directory / "ab"[2 * index // len(values)] / f"{index}{suffix}", image, **options)
    return load_data(directory, shape=shape, hold_out=False)


def to_nhwc(x):
    return np.moveaxis(x, 1, -1)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    "suffix, dtype, min_value, max_value, white_level, options",
    [
        (".png", "u2", 0, 65535, 65535, {}),
        (".png", "u2", 0, 4095, 4095, {}),
        (".png", "u2", 0, 1000, 1023, {}),
        (".png", "u2", 0, 255, 255, {}),
        (".pnm", "u2", 0, 16000, 16383, {}),
        (".tif", "u2", 0, 4095, 4095, {"compression": "lzw"}),
        (".tif", "u2", 0, 65535, 65535, {"byteorder": ">", "compression": "zlib"}),
        (".tif", "u2", 0, 4095, 4095, {"bitspersample": 12}),
        (".tif", "i1", -128, 127, 255, {}),
        (".tif", "i2", -1000, 3000, 4095, {"byteorder": ">", "compression": "zlib"}),
        (".tif", "i4", -5, 1e6, 2**20, {}),
        (".tif", "u4", 0, 4e9, 2**32, {}),
        (".tif", "f2", 0, 1, 1, {}),
        (".tif", "f4", 0, 200, 255, {"compression": "zlib", "predictor": True}),
        (".tif", "f4", -3, 3, 4, {"byteorder": ">", "compression": "zlib"}),
        (".tif", "f8", 0, 1e-3, 2**-9, {}),
        (".avif", "u2", 0, 1023, 1023, {"bitspersample": 10}),
    ],
)
def test_high_bit_depth_files_keep_their_values(
    tmp_path, channel_count, suffix, dtype, min_value, max_value, white_level, options
):
    values = make_values(dtype, min_value, max_value, channel_count)
    data = load_values(tmp_path, values, suffix, **options)
    assert data.train.x.dtype == np.float32
    assert np.allclose(to_nhwc(data.train.x), values.astype(float) * 255 / white_level, rtol=0, atol=2e-3)
    stored_format = SampleFormat.from_dict(json.loads(json.dumps(data.format.to_dict())))
    assert np.array_equal(read_inputs(data.train.names[-1], stored_format).x, data.train.x[-1:])
    raw_format = SampleFormat(data.format.shape, deep=True, white_level=255)
    assert np.array_equal(to_nhwc(read_inputs(tmp_path, raw_format).x), values.astype(np.float32))


def test_declared_max_value_is_white(tmp_path):
    values = make_values("u2", 0, 500, 3)
    data = load_values(tmp_path, values, ".pnm", max_value=4095)
    assert np.allclose(to_nhwc(data.train.x), values / 4095 * 255, atol=2e-3)


def test_planar_tiff_is_read(tmp_path):
    values = np.moveaxis(make_values("u2", 0, 65535, 3)[0], -1, 0)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", planarconfig="separate")
    assert np.array_equal(read_inputs(tmp_path, SampleFormat(COLOUR.shape, deep=True, white_level=255)).x[0], values)


def test_white_is_zero_tiff_is_inverted(tmp_path):
    values = make_values("u2", 0, 65535)
    data = load_values(tmp_path, values, photometric="miniswhite")
    assert np.allclose(to_nhwc(data.train.x), 255 - values / 257, atol=1e-3)


@pytest.mark.parametrize("dtype", ["i4", "f8"])
def test_large_offset_is_removed_before_rounding(tmp_path, dtype):
    values = make_values("u1", 0, 255)
    assert np.array_equal(to_nhwc(load_values(tmp_path, values.astype(dtype) + 10**9).train.x), values)


@pytest.mark.parametrize("shape", [(3, 8, 12), (3, 4, 6), (1, 4, 6), (4, 6)])
def test_explicit_shape_does_not_clip(tmp_path, shape):
    values = np.stack([np.full((*SIZE, 1), level, np.float32) for level in (40.25, 200.5)])
    x = load_values(tmp_path, values, shape=shape).train.x
    assert x.shape[-len(shape) :] == shape
    assert np.allclose(x[0], 40.25) and np.allclose(x[1], 200.5)


def test_mixed_depths_share_one_scale(tmp_path):
    x, y = make_random_images(200, SIZE)
    write_class_directories(tmp_path, x, y)
    for index, scale, dtype in (1, 4095 / 255, "u2"), (2, 1 / 255, "f4"):  # neither file is probed
        (tmp_path / f"0/{index:06}.png").unlink()
        write_values(tmp_path / f"0/{index:06}.tif", (x[index, ..., None] * scale).astype(dtype))
    assert np.allclose(load_data(tmp_path, hold_out=False).train.x[:, 0], x, atol=0.07)


def test_8_bit_file_is_unchanged_in_float32_format(tmp_path):
    pixels = make_random_images(1, (*SIZE, 3))[0]
    format = SampleFormat(COLOUR.shape, deep=True, white_level=255)
    assert np.array_equal(to_nhwc(read_inputs(write_image(tmp_path / "a.png", pixels[0]), format).x), pixels)


@pytest.mark.parametrize("format", [GREY, COLOUR])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    "dtype, min_value, max_value", [("u2", 0, 4095), ("f4", 0, 200), ("i2", -900, 30000), ("i4", 0, 1e6)]
)
def test_8_bit_format_rejects_clipping_and_quantisation(tmp_path, format, channel_count, dtype, min_value, max_value):
    path = write_values(tmp_path / "scan.tif", make_values(dtype, min_value, max_value, channel_count)[0])
    with pytest.raises(FastconvError, match="scan.tif has .* values in .* 8 bits"):
        read_inputs(path, format)


@pytest.mark.parametrize("dtype, scale", [("u2", 257), ("f4", 1 / 255)])
def test_8_bit_format_accepts_full_range_high_bit_depth_files(tmp_path, dtype, scale):
    pixels = make_values("u1", 0, 255, 3, count=1)
    path = write_values(tmp_path / "a.tif", (pixels[0] * float(scale)).astype(dtype))
    assert np.array_equal(to_nhwc(read_inputs(path, COLOUR).x), pixels)


def test_nan_is_rejected(tmp_path):
    with pytest.raises(FastconvError, match="a.tif.*NaN"):
        read_inputs(write_values(tmp_path / "a.tif", np.full((*SIZE, 1), np.nan, "f4")), GREY)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_colour_follows_exif_orientation(tmp_path, orientation):
    pixels = make_values("u1", 0, 255, 3)[0, :, :8]
    tags = [(274, "H", 1, orientation)]
    write_values(tmp_path / "8.tif", pixels, extratags=tags)
    write_values(tmp_path / "16.tif", pixels.astype("u2") * 257, extratags=tags)
    assert np.array_equal(*read_inputs(tmp_path, SampleFormat((3, 8, 8))).x)


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png", ".webp", ".avif"])
def test_several_frames_are_rejected(tmp_path, suffix):
    first, *others = map(Image.fromarray, make_random_images(3, SIZE)[0])
    path = write_image(tmp_path / f"stack{suffix}", first, save_all=True, append_images=others)
    with pytest.raises(FastconvError, match=f"stack{suffix} (has 3 pages|is an animation)"):
        read_inputs(path, GREY)


@pytest.mark.parametrize("options", [{}, {"imagej": True, "truncate": True}, {"truncate": True}, {"volumetric": True}])
def test_tiff_stacks_are_rejected(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", make_values("f4", 0, 1, count=5)[..., 0], **options)
    with pytest.raises(FastconvError, match="a.tif has 5 pages"):
        read_inputs(tmp_path, GREY)


def test_concatenated_pnm_is_rejected(tmp_path):
    path = write_image(tmp_path / "a.pgm", make_random_images()[0][0])
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(FastconvError, match="a.pgm has several pages"):
        read_inputs(path, GREY)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_extra_bands_are_rejected(tmp_path, dtype):
    path = write_values(tmp_path / "a.tif", make_values(dtype, 0, 255, 4)[0], extrasamples=["unspecified"])
    with pytest.raises(FastconvError, match="a.tif has 4 bands"):
        read_inputs(path, COLOUR)


@pytest.mark.parametrize("layout", ["flagged", "unflagged", "thumbnail_first", "subifd"])
def test_thumbnail_is_not_a_page(tmp_path, layout):
    pixels = make_random_images(1, SIZE)[0][0]
    pages = [
        (pixels, {"subifds": 1} if layout == "subifd" else {}),
        (pixels[::2, ::2], {"subfiletype": int(layout != "unflagged")}),
    ]
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for page, options in pages[:: -1 if layout == "thumbnail_first" else 1]:
            writer.write(page, metadata=None, **options)
    assert np.array_equal(read_inputs(tmp_path, GREY).x[0, 0], pixels)


def test_mpo_gives_its_primary_image(tmp_path):
    primary, preview = (Image.new("RGB", SIZE[::-1], (level,) * 3) for level in (200, 20))
    path = write_image(tmp_path / "a.jpg", primary, format="MPO", save_all=True, append_images=[preview])
    assert (read_inputs(path, GREY).x == 200).all()


def test_avif_is_read(tmp_path):
    pixels = make_random_images(1, (*SIZE, 3))[0]
    assert np.array_equal(to_nhwc(read_inputs(write_values(tmp_path / "a.avif", pixels[0]), COLOUR).x), pixels)


@pytest.mark.parametrize("shape", [None, SIZE])
def test_one_coloured_pixel_makes_the_set_colour(tmp_path, shape):
    x, y = make_random_images(200, SIZE)
    x = np.repeat(x[..., None], 3, axis=-1)
    assert load_data(write_class_directories(tmp_path, x, y), shape=shape).format.shape == GREY.shape
    x[101, 3, 3] = (255, 0, 0)
    data = load_data(write_class_directories(tmp_path, x, y), shape=shape, hold_out=False)
    assert np.array_equal(to_nhwc(data.train.x), x)


@pytest.mark.parametrize("foreground", [0, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "16-bit"])
def test_foreground_in_alpha_is_preserved(tmp_path, mode, foreground):
    alpha, labels = make_random_images(4, SIZE, class_count=2)
    for index, label in enumerate(labels):
        path = tmp_path / str(label) / f"{index}.png"
        bands = np.stack([np.full(SIZE, foreground, np.uint8), alpha[index]], axis=-1)
        if mode == "16-bit":
            write_values(path, bands.astype("u2") * 257)
        elif mode == "P":
            image = Image.fromarray(alpha[index])
            image.putpalette([foreground] * 768)
            write_image(path, image, transparency=bytes(range(256)))
        else:
            write_image(path, Image.fromarray(bands).convert(mode))
    data = load_data(tmp_path, hold_out=False)
    assert np.allclose(data.train.x[:, 0], alpha if foreground else 255 - alpha, atol=1e-3)
    assert np.array_equal(read_inputs(tmp_path, data.format).x, data.train.x)
    assert np.allclose(read_inputs(tmp_path, GREY).x, data.train.x, atol=1e-3)


@pytest.mark.parametrize("field", ["integer_white_level", "float_white_level", "value_offset"])
def test_invalid_stored_level_is_rejected(field):
    with pytest.raises(FastconvError, match="damaged"):
        SampleFormat.from_dict({"shape": [1, 8, 8], field: float("nan")})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".tif", ".png", ".pnm", ".avif"])
def test_corrupt_high_bit_depth_file_is_read_or_named(tmp_path, suffix):
    options = {"bitspersample": 10} if suffix == ".avif" else {}
    path = write_values(tmp_path / f"a{suffix}", make_values("u2", 0, 1023, 3)[0], **options)
    content = np.fromfile(path, np.uint8)
    rng = np.random.default_rng(0)
    format = SampleFormat(COLOUR.shape, deep=True)
    for _ in range(300):
        corrupt = content.copy()
        corrupt[rng.integers(256, size=2)] = rng.integers(128, size=2)
        corrupt.tofile(path)
        try:
            assert read_inputs(path, format).x.shape == (1, *format.shape)
        except FastconvError as error:
            assert path.name in str(error)
