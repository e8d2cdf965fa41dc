import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from PIL import ExifTags, Image

from fastconv.data import SampleFormat, load_data, read_inputs
from fastconv.data.images import workers
from fastconv.errors import FastconvError
from tests.data.files import make_random_images, write_class_directories, write_image

GREY = SampleFormat((1, 8, 8))


def test_every_image_mode_gives_identical_pixels(tmp_path):
    grey = make_random_images()[0][0]
    image = Image.fromarray(grey)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotated by 90 degrees
    for mode in "RGB", "RGBA", "LA", "P":
        write_image(tmp_path / f"{mode}.PNG", image.convert(mode))
    write_image(tmp_path / "cmyk.tif", image.convert("CMYK"))
    write_image(tmp_path / "16-bit.png", grey.astype(np.uint16) * 257)
    write_image(tmp_path / "日本.bmp", image)
    for name in "rotated.png", "rotated.tiff":
        write_image(tmp_path / name, np.rot90(grey), exif=exif)
    split = read_inputs(tmp_path, GREY)
    assert len(split) == 9
    assert [name for name, x in zip(split.names, split.x, strict=True) if (x[0] != grey).any()] == []


def test_jpeg_exif_orientation_is_applied(tmp_path):
    upright = np.zeros((400, 300, 3), np.uint8)
    upright[:200] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    x = read_inputs(write_image(tmp_path / "a.JPG", np.rot90(upright), exif=exif), GREY).x[0, 0]
    assert x[:3].min() > 245 and x[5:].max() < 10


def test_trailing_exif_orientation_of_small_png_is_applied(tmp_path):
    pixels = make_random_images()[0][0]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3  # rotated by 180 degrees
    path = write_image(tmp_path / "a.png", pixels[::-1, ::-1], exif=exif)
    content = path.read_bytes()
    exif_start, pixels_start, end_start = (content.index(name) - 4 for name in (b"eXIf", b"IDAT", b"IEND"))
    chunks = content[pixels_start:end_start] + content[exif_start:pixels_start]
    path.write_bytes(content[:exif_start] + chunks + content[end_start:])
    assert np.array_equal(read_inputs(path, GREY).x[0, 0], pixels)


def test_transparent_pixels_are_white(tmp_path):
    assert (read_inputs(write_image(tmp_path / "a.png", np.zeros((8, 8, 4), np.uint8)), GREY).x == 255).all()


def test_system_files_are_skipped_and_classes_match_by_name(tmp_path):
    x = make_random_images()[0]
    write_class_directories(tmp_path / "set/Train", x[:6], ["café", "owl", "猫"] * 2)
    write_class_directories(tmp_path / "set/val", x[6:7], ["猫"])
    write_class_directories(tmp_path / "set/test", x[7:9], [unicodedata.normalize("NFD", "café"), "猫"])
    write_image(tmp_path / "set/Train/.ipynb_checkpoints/a.png", x[0])
    for name in ".DS_Store", "owl/Thumbs.db", "owl/._000001.png", "owl/notes.txt":
        (tmp_path / "set/Train" / name).write_bytes(b"not an image")
    data = load_data(tmp_path)
    assert list(data.train.y) == ["café", "café", "owl", "owl", "猫", "猫"]
    assert list(data.validation.y) == ["猫"] and list(data.test.y) == ["café", "猫"]
    assert len(data.notes) == 1 and "notes.txt" in data.notes[0]


def test_class_may_be_named_train(tmp_path):
    data = load_data(write_class_directories(tmp_path, make_random_images()[0], ["car", "train"] * 6))
    assert set(data.train.y) == set(data.test.y) == {"car", "train"} and "held out" in data.notes[0]


def test_mixed_sizes_are_resized_to_one_shape(tmp_path):
    for index, size in enumerate([(300, 400), (240, 320), (600, 800), (30, 20)]):
        write_image(tmp_path / str(index % 2) / f"{index}.png", make_random_images(1, (*size, 3))[0][0])
    assert load_data(tmp_path).format.shape == (3, 56, 72)
    assert load_data(tmp_path, shape="1,20,30").train.x.shape[1:] == (1, 20, 30)


@pytest.mark.parametrize("kept_byte_count", [0, 10, 70])
def test_unreadable_image_is_named(tmp_path, kept_byte_count):
    truncated_path = write_class_directories(tmp_path, *make_random_images()) / "1/000005.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:kept_byte_count])
    with pytest.raises(FastconvError, match="000005.png"):
        load_data(tmp_path)


def test_worker_processes_decode_images_and_report_errors(tmp_path, monkeypatch):
    x, y = make_random_images(1500)
    write_class_directories(tmp_path, x, y)
    monkeypatch.setattr(workers, "MIN_FILES_FOR_PROCESSES", 10)
    monkeypatch.setattr(workers, "count_cores", lambda: 2)
    reports = []
    data = load_data(tmp_path, hold_out=False, progress=lambda *report: reports.append(report))
    assert np.array_equal(data.train.x[:, 0], x) and reports[-1] == ("reading images", 1500, 1500)
    (tmp_path / "0/000001.png").write_bytes(b"")
    with pytest.raises(FastconvError, match="000001.png"):
        load_data(tmp_path)


def test_workers_exit_with_their_parent(tmp_path):
    script = """if True:
        import os, sys
        from fastconv.data import load_data
        from fastconv.data.images import workers
        workers.MIN_FILES_FOR_PROCESSES = 10
        workers.count_cores = lambda: 2
        load_data(sys.argv[1], progress=lambda *report: os._exit(7))"""
    command = [sys.executable, "-c", script, write_class_directories(tmp_path, *make_random_images(1500, (28, 28)))]
    assert subprocess.run(command, capture_output=True, timeout=20).returncode == 7  # a worker would hold the pipes


def test_faces_data_set_is_read(test_data_directory):
    data = load_data(test_data_directory / "faces")
    assert (data.train.x.shape, len(data.test), len(set(data.train.y))) == ((320, 1, 64, 64), 80, 40)
