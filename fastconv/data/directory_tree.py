"""Scanning a directory tree once, without hidden files and the output of training runs."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fastconv.errors import FastconvError

# Formats that cannot be decoded are listed too, so that they are reported and not skipped.
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".pgm", ".ppm", ".pbm", ".pnm", ".heic", ".heif", ".avif"),
)
SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "icon\r"}
RUN_MODELS = {"model.safetensors", "checkpoint.safetensors"}
RUN_MARKERS = RUN_MODELS | {"summary.json", "metrics.csv", ".lock"}
RUN_PLOTS = {"curves.png", "filters.png", "confusion.png", "mistakes.png", "predictions.png"}


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


@dataclass(eq=False)
class Directory:
    """`entries` are file paths and non-empty subdirectories, sorted by name."""

    path: Path
    entries: list[str | Directory]

    @cached_property
    def name(self) -> str:
        """In NFC, because macOS and Windows encode accents differently."""
        return unicodedata.normalize("NFC", os.path.basename(os.path.abspath(self.path)))

    @cached_property
    def children(self) -> list[Directory]:
        return [entry for entry in self.entries if isinstance(entry, Directory)]

    @cached_property
    def image_children(self) -> list[Directory]:
        """The subdirectories with an image at any depth."""
        return [child for child in self.children if child.images or child.image_children]

    @cached_property
    def images(self) -> list[str]:
        return [entry for entry in self.entries if isinstance(entry, str) and is_image(entry)]

    @cached_property
    def other_files(self) -> list[Path]:
        if len(self.images) == len(self.entries):
            return []
        return [Path(entry) for entry in self.entries if isinstance(entry, str) and not is_image(entry)]

    def walk_files(self) -> Iterator[str]:
        for entry in self.entries:
            if isinstance(entry, str):
                yield entry
            else:
                yield from entry.walk_files()

    def walk_other_files(self) -> Iterator[Path]:
        yield from self.other_files
        for child in self.children:
            yield from child.walk_other_files()

    def list_images(self) -> list[str]:
        """The images at any depth, in order."""
        return list(filter(is_image, self.walk_files())) if self.image_children else self.images


def scan_directory(path: str | Path, max_depth: int | None = None) -> Directory:
    """The tree at `path`, to `max_depth` levels of subdirectories. Symbolic links are followed, except in a cycle."""
    try:
        return _scan_directory(os.fspath(path), max_depth, frozenset())
    except OSError as error:
        raise FastconvError(f"cannot read {error.filename or path}: {error.strerror or error}") from None


def walk_files(path: str | Path) -> Iterator[str]:
    """Every file below `path`, sorted by name."""
    return scan_directory(path).walk_files()


def _scan_directory(path: str, max_depth: int | None, ancestors: frozenset[str]) -> Directory:
    directory = Directory(Path(path), [])
    real_path = os.path.realpath(path)
    if real_path in ancestors:
        return directory
    with os.scandir(path) as iterator:
        entries = {entry.name: entry for entry in iterator}
    run_output = _find_run_output(entries, is_root=not ancestors)
    for name in sorted(entries):
        if name[0] == "." or name in run_output or name.lower() in SYSTEM_NAMES:
            continue
        entry = entries[name]
        if not entry.is_dir():
            directory.entries.append(entry.path)
        elif max_depth != 0:
            child = _scan_directory(entry.path, max_depth and max_depth - 1, ancestors | {real_path})
            if child.entries:
                directory.entries.append(child)
    return directory


def _find_run_output(entries: dict[str, os.DirEntry[str]], is_root: bool) -> set[str]:
    """All entries of a run directory. Of a directory that also holds data, only the files that a run writes."""
    markers = RUN_MARKERS & entries.keys()
    if not markers or markers == {".lock"}:
        return set()
    others = entries.keys() - markers
    has_model = bool(markers & RUN_MODELS)
    has_only_plots = len(others) <= len(RUN_PLOTS) and all(name.endswith(".png") for name in others)
    is_run = (has_model and len(markers) > 1) or (has_only_plots and (has_model or len(markers) > 1))
    if is_run and not is_root:
        return set(entries)
    return markers | RUN_PLOTS if has_model or len(markers) > 1 or others & RUN_PLOTS else set()
