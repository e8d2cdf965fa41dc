"""CIFAR's binary batches: records of a label byte and 3 x 32 x 32 pixels. CIFAR-100 has a coarse label first."""

import tarfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from fastconv.data.arrays.reader import apply_class_names
from fastconv.data.context import ReadContext
from fastconv.data.dataset import Split, Splits
from fastconv.data.limits import require_data_memory
from fastconv.data.shapes import reshape_samples
from fastconv.errors import FastconvError

IMAGE_BYTES = 3 * 32 * 32
CIFAR100_BATCH_FILES = ("train.bin", "test.bin")
CLASS_NAME_FILES = ("batches.meta.txt", "fine_label_names.txt")


def is_batch_name(name: str) -> bool:
    name = name.lower()
    return name in CIFAR100_BATCH_FILES or (name.endswith(".bin") and name.startswith(("data_batch", "test_batch")))


def read_batches(paths: list[Path], context: ReadContext) -> Splits:
    directory = paths[0].parent
    require_data_memory(2 * sum(file.stat().st_size for file in paths), str(directory))
    files = paths + [directory / name for name in CLASS_NAME_FILES if (directory / name).is_file()]
    return _parse_batches({file.name.lower(): file.read_bytes() for file in files}, context, directory)


def read_archive(path: Path, context: ReadContext) -> Splits:
    """Read the batches from a tar archive, without extracting them to disk."""
    contents = {}
    total_size = 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                total_size += member.size
                require_data_memory(2 * total_size, str(path))
                name = PurePosixPath(member.name).name.lower()
                is_data_file = is_batch_name(name) or name in CLASS_NAME_FILES
                if member.isfile() and is_data_file and (file := archive.extractfile(member)):
                    contents[name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise FastconvError(f"{path} is truncated or damaged ({error}); download it again") from None
    if not any(map(is_batch_name, contents)):
        raise FastconvError(f"{path} holds none of CIFAR's binary batches. If it holds other data, extract it first")
    return _parse_batches(contents, context, path)


def _parse_batches(contents: dict[str, bytes], context: ReadContext, path: Path) -> Splits:
    classes = next((np.array(contents[name].split()) for name in CLASS_NAME_FILES if name in contents), None)
    records: dict[str, list[NDArray[np.uint8]]] = {}
    for name in sorted(filter(is_batch_name, contents)):
        record_size = IMAGE_BYTES + 1 + (name in CIFAR100_BATCH_FILES)
        if not contents[name] or len(contents[name]) % record_size:
            raise FastconvError(f"{name} in {path} is truncated: its size is not a multiple of {record_size} bytes")
        batch = np.frombuffer(contents[name], np.uint8).reshape(-1, record_size)
        split = "test" if name.startswith("test") else "train"
        records.setdefault(split, []).append(batch[:, -IMAGE_BYTES - 1 :])
    splits = {}
    for split, batches in records.items():
        x = np.concatenate([batch[:, 1:] for batch in batches]).reshape(-1, 3, 32, 32)
        y = np.concatenate([batch[:, 0] for batch in batches])
        splits[split] = Split(reshape_samples(x, context, str(path)), apply_class_names(y, classes))
    return splits
