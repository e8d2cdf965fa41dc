"""A corrupt file loads or raises FastconvError, and a file over a size limit is rejected."""

import gzip
import io
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest

from fastconv.data import SampleFormat, load_data, read_inputs
from fastconv.errors import FastconvError, LimitError
from tests.data.files import encode_idx, make_random_images, write_idx, write_image, write_pixel_csv

X, Y = make_random_images()
WRITERS = {
    "a-idx3-ubyte": lambda path: write_idx(path, X),
    "a-idx3-ubyte.gz": lambda path: write_idx(path, X),
    "a.npy": lambda path: np.save(path, X),
    "a.npz": lambda path: np.savez_compressed(path, x=X, y=Y),
    "a.csv": lambda path: write_pixel_csv(path, X[:3], Y[:3]),
    **{f"a.{suffix}": lambda path: write_image(path, X[0]) for suffix in ("png", "jpg", "gif", "bmp", "webp")},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITERS)
def test_fuzzed_file_is_read_or_named_in_the_error(tmp_path, name):
    path = tmp_path / name
    rng = np.random.default_rng(0)
    rejected_count = 0
    WRITERS[name](path)
    original = np.fromfile(path, np.uint8)
    for trial in range(40 if name == "a.csv" else 150):
        corrupt = original[: rng.integers(len(original))] if trial % 3 == 0 else original.copy()
        if trial % 3:
            values = rng.integers(128, size=2)
            end = min(len(original), 128) if trial % 3 == 1 else len(original)
            corrupt[rng.integers(end, size=2)] = values
        corrupt.tofile(path)
        try:
            assert read_inputs(path, SampleFormat((1, 8, 8))).x.shape[1:] == (1, 8, 8)
        except FastconvError as error:
            assert tmp_path.name in str(error)
            rejected_count += 1
    assert rejected_count


def make_npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return file.getvalue()


def make_png_header(side):
    def encode_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    return (
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0))
        + encode_chunk(b"IDAT")
    )


def test_header_shape_larger_than_file_is_rejected(tmp_path):
    oversized_idx = b"\0\0\x08\x03" + struct.pack(">3I", 2**31, 2**31, 28) + bytes(100)
    files = {
        "a-idx3": oversized_idx,
        "b-idx3.gz": gzip.compress(oversized_idx),
        "c-idx3": encode_idx(X)[:-1],
        "d.npy": make_npy_header((2**40, 9)),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with zipfile.ZipFile(tmp_path / "e.npz", "w") as archive:
        archive.writestr("x.npy", make_npy_header((2**40, 9)))
    for name in *files, "e.npz":
        with pytest.raises(FastconvError, match=f"{name}.* truncated"):
            load_data(tmp_path / name)


def test_pixel_and_column_limits_are_enforced(tmp_path):
    (tmp_path / "a.png").write_bytes(make_png_header(20_000))
    with pytest.raises(LimitError, match="a.png has more than 178,956,970 pixels"):
        read_inputs(tmp_path / "a.png", SampleFormat((1, 8, 8)))
    (tmp_path / "a.csv").write_text("1," * 60_000 + "1\n")
    with pytest.raises(LimitError, match="60,001 columns"):
        load_data(tmp_path / "a.csv")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_input_over_address_space_limit_is_rejected(tmp_path):
    block = gzip.compress(bytes(1 << 24))
    (tmp_path / "a-idx3.gz").write_bytes(
        gzip.compress(b"\0\0\x08\x03" + struct.pack(">3I", 4096, 1024, 1024)) + block * 300
    )
    (tmp_path / "b/cat").mkdir(parents=True)
    (tmp_path / "b/cat/a.png").write_bytes(make_png_header(13_000))
    script = """if True:
        import resource, sys, psutil
        from fastconv.data import load_data
        from fastconv.errors import LimitError
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30),) * 2)
        for path in sys.argv[1:]:
            try:
                load_data(path)
            except LimitError as error:
                print(error)"""
    command = [sys.executable, "-c", script, tmp_path / "a-idx3.gz", tmp_path / "b"]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.count("GiB of memory") == 2
