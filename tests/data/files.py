"""Writers of the input formats, implemented independently of the readers."""

import gzip
import struct

import numpy as np
from PIL import Image

IDX_CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}


def encode_idx(array):
    header = bytes([0, 0, IDX_CODES[array.dtype.name], array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_idx(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(encode_idx(array)) if path.suffix == ".gz" else encode_idx(array))
    return path


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_class_directories(directory, x, y):
    for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
        write_image(directory / str(label) / f"{index:06}.png", pixels)
    return directory


def write_pixel_csv(path, x, y=None):
    rows = x.reshape(len(x), -1)
    header = ",".join(f"pixel{index}" for index in range(rows.shape[1]))
    if y is not None:
        rows = np.column_stack([y, rows])
        header = "label," + header
    np.savetxt(path, rows, "%d", ",", header=header, comments="")
    return path


def make_random_images(count=12, shape=(8, 8), class_count=3, seed=0):
    """Random pixels, with sorted labels."""
    x = np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)
    return x, (np.arange(count) * class_count // count).astype(np.uint8)
