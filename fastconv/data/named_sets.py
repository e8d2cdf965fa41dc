"""Data sets that are downloaded by name."""

import contextlib
import gzip
import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fastconv.data.context import ReadContext
from fastconv.data.limits import get_data_directory
from fastconv.errors import FastconvError

LOCK_TIMEOUT = 30  # seconds; longer than a download's own timeout, after which it retries
MAX_UNCOMPRESSED_BYTES = 1 << 26
IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


@dataclass(frozen=True)
class NamedSet:
    """Checksums are MD5 or SHA-256, one for each file. `uncompressed_checksums` also accept a recompressed copy."""

    base_url: str
    files: tuple[str, ...]
    checksums: tuple[str, ...]
    uncompressed_checksums: tuple[str, ...] = ()


NAMED_SETS = {
    "mnist": NamedSet(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        IDX_FILES,
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        (
            "6bbc9ace898e44ae57da46a324031adb",
            "a25bea736e30d166cdddb491f175f624",
            "2646ac647ad5339dbf082846283269ea",
            "27ae3e4e09519cfbb04c329615203637",
        ),
    ),
    "fashion-mnist": NamedSet(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        IDX_FILES,
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "kmnist": NamedSet(
        "http://codh.rois.ac.jp/kmnist/dataset/kmnist/",
        IDX_FILES,
        (
            "bdb82020997e1d708af4cf47b453dcf7",
            "e144d726b3acfaa3e44228e80efcd344",
            "5c965bf0a639b31b8f53240b1b52f4d7",
            "7320c461ea6c1c855c0b718fb2a4b134",
        ),
    ),
    "cifar10": NamedSet(
        "https://www.cs.toronto.edu/~kriz/",
        ("cifar-10-binary.tar.gz",),
        ("c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",),
    ),
}


def resolve_set_name(source: str) -> str | None:
    """The key of NAMED_SETS for a spelling such as "MNIST", "fashion_mnist" or "CIFAR-10"."""
    normalised = source.lower().replace("-", "").replace("_", "")
    return next((name for name in NAMED_SETS if name.replace("-", "") == normalised), None)


def fetch_named_set(name: str, context: ReadContext) -> Path:
    """The verified local copy of a named set: its directory, or its one file."""
    named_set = NAMED_SETS[name]
    cache_directory = get_data_directory() / name
    missing = _find_missing_files(named_set, cache_directory)
    # A file with another checksum may be the user's own. It is kept, and the set goes to a separate directory.
    conflicts = [file for file in missing if os.path.lexists(cache_directory / file)]
    # Another process may have completed a download since the first check.
    conflicts = [file for file in conflicts if not _has_valid_checksum(cache_directory / file, named_set, file)]
    directory = cache_directory.with_name(f"{name}.fastconv") if conflicts else cache_directory
    if conflicts:
        missing = _find_missing_files(named_set, directory)
    if missing:
        try:
            _add_missing_files(name, directory, cache_directory, context)
        except (OSError, FastconvError) as error:
            mismatches = "".join(f"{cache_directory / file} has the wrong checksum. " for file in conflicts)
            raise FastconvError(
                f"cannot download {name}: {error}. {mismatches}To work offline, put "
                f"{', '.join(named_set.files)} from {named_set.base_url} into {cache_directory}, or set FASTCONV_MIRROR"
            ) from None
    return directory if len(named_set.files) > 1 else directory / named_set.files[0]


def _find_missing_files(named_set: NamedSet, directory: Path) -> list[str]:
    return [file for file in named_set.files if not _has_valid_checksum(directory / file, named_set, file)]


def _has_checksum(content: bytes, checksum: str) -> bool:
    algorithm = "md5" if len(checksum) == 32 else "sha256"
    return hashlib.new(algorithm, content, usedforsecurity=False).hexdigest() == checksum


def _has_valid_checksum(path: Path, named_set: NamedSet, file_name: str) -> bool:
    if not path.is_file():
        return False
    index = named_set.files.index(file_name)
    if _has_checksum(path.read_bytes(), named_set.checksums[index]):
        return True
    try:
        with gzip.open(path) as file:
            checksums = named_set.uncompressed_checksums
            return bool(checksums) and _has_checksum(file.read(MAX_UNCOMPRESSED_BYTES), checksums[index])
    except OSError, EOFError, zlib.error:
        return False


def _add_missing_files(name: str, directory: Path, cache_directory: Path, context: ReadContext) -> None:
    """Add the files that `directory` lacks, from `cache_directory` if it has them, and else from the network."""
    from fastconv.data.download import download_file

    named_set = NAMED_SETS[name]
    mirror = os.environ.get("FASTCONV_MIRROR")
    base_url = f"{mirror.rstrip('/')}/{name}/" if mirror else named_set.base_url
    directory.mkdir(parents=True, exist_ok=True)
    with _lock_directory(directory):
        for file in _find_missing_files(named_set, directory):
            if _has_valid_checksum(cache_directory / file, named_set, file):
                shutil.copyfile(cache_directory / file, directory / file)
                continue
            is_valid = partial(_has_valid_checksum, named_set=named_set, file_name=file)
            callback = partial(context.report_progress, f"downloading {file}")
            try:
                download_file(base_url + file, directory / file, is_valid, callback)
            except FastconvError as error:
                raise FastconvError(f"{base_url}{file} ({error})") from None


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Of several processes, one downloads. The others wait for as long as it keeps writing to `directory`."""
    from fastconv.locks import ProcessLock

    lock = ProcessLock(directory.with_name(f".fastconv-{directory.name}.lock"))
    size = _sum_file_sizes(directory)
    while not lock.try_acquire(LOCK_TIMEOUT):
        previous_size = size
        size = _sum_file_sizes(directory)
        if size == previous_size:
            raise FastconvError(f"another download made no progress in {LOCK_TIMEOUT} s: {lock.describe_holder()}")
    try:
        yield
    finally:
        lock.release()


def _sum_file_sizes(directory: Path) -> int:
    size = 0
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # a finished download is renamed
            size += path.stat().st_size
    return size
