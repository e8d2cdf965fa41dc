"""Time the readers against pandas.read_csv and a Pillow loop on all cores.

    python bench/readers.py [--count 60000]

Each reader runs in a new process, after its imports, on files in the page cache. The fastest of five runs is reported.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

ROUND_COUNT = 5


def write_datasets(directory, sample_count):
    """Write the same digits as digits.csv and as png/LABEL/INDEX.png."""
    from fastconv.data import load_data

    digits = load_data().train
    indices = np.arange(sample_count) % len(digits)
    x = digits.x[indices, 0]
    y = digits.y[indices]
    header = "label," + ",".join(f"pixel{index}" for index in range(784))
    rows = np.column_stack([y, x.reshape(sample_count, -1)])
    np.savetxt(directory / "digits.csv", rows, "%d", ",", header=header, comments="")
    for label in np.unique(y):
        (directory / "png" / str(label)).mkdir(parents=True)
    for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
        Image.fromarray(pixels).save(directory / "png" / str(label) / f"{index}.png")


def read_image(path):
    with Image.open(path) as image:
        return np.asarray(image)


def read_with_pillow(directory):
    with multiprocessing.Pool() as pool:
        return np.stack(pool.map(read_image, sorted(map(str, directory.glob("*/*.png"))), chunksize=256))


def import_reader(library):
    """Import only `library`, and return its function from a path to the samples."""
    if library == "pandas":
        import pandas

        return pandas.read_csv
    if library == "pillow":
        return read_with_pillow
    from fastconv.data import load_data

    return lambda path: load_data(path, hold_out=False).train.x


def print_read_time(library, path):
    read_samples = import_reader(library)
    start_time = time.perf_counter()
    sample_count = len(read_samples(path))
    print(time.perf_counter() - start_time, sample_count)


def time_in_subprocess(library, path, expected_count):
    command = [sys.executable, __file__, "--worker", library, str(path)]
    seconds, sample_count = subprocess.check_output(command).split()
    assert int(sample_count) == expected_count
    return float(seconds)


def compare_readers(peer, path, sample_count):
    timings = [time_in_subprocess(library, path, sample_count) for library in ("fastconv", peer) * ROUND_COUNT]
    seconds = min(timings[::2])
    peer_seconds = min(timings[1::2])
    ratio = peer_seconds / seconds
    print(f"{sample_count:,} as {path.name}: fastconv {seconds:.2f} s, {peer} {peer_seconds:.2f} s, {ratio:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=60_000)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        library, path = arguments.worker
        print_read_time(library, Path(path))
        return
    with tempfile.TemporaryDirectory() as directory:
        write_datasets(Path(directory), arguments.count)
        compare_readers("pandas", Path(directory, "digits.csv"), arguments.count)
        compare_readers("pillow", Path(directory, "png"), arguments.count)


if __name__ == "__main__":
    main()
