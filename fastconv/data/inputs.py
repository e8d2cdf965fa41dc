"""Reading unlabelled inputs for prediction, in the format of a model's training data."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fastconv.data.arrays.files import is_array_file, read_array
from fastconv.data.arrays.reader import require_real_dtype
from fastconv.data.context import ReadContext, TableOptions
from fastconv.data.dataset import ProgressCallback, Split
from fastconv.data.directory_tree import is_image, walk_files
from fastconv.data.images.reader import read_images
from fastconv.data.images.workers import MIN_FILES_FOR_PROCESSES
from fastconv.data.load import require_finite
from fastconv.data.sample_format import SampleFormat
from fastconv.data.shapes import reshape_samples
from fastconv.data.sources import read_splits, select_test_split
from fastconv.errors import FastconvError

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
MAX_BATCH_VALUES = 1 << 25


def read_inputs(
    paths: Paths,
    format: SampleFormat,
    progress: ProgressCallback | None = None,
    *,
    header: bool | None = None,
    decimal: str | None = None,
) -> Split:
    """All samples in these images, directories, tables and arrays. A row is named "FILE:N", counting from 1."""
    batches = list(stream_inputs(paths, format, progress, header=header, decimal=decimal))
    if not batches:
        raise FastconvError(f"there are no inputs to read in paths={paths!r}")
    names = [name for batch in batches for name in batch.names or ()]
    return Split(np.concatenate([batch.x for batch in batches]), None, names)


def stream_inputs(
    paths: Paths,
    format: SampleFormat,
    progress: ProgressCallback | None = None,
    *,
    header: bool | None = None,
    decimal: str | None = None,
    image_format: SampleFormat | None = None,
) -> Iterator[Split]:
    """As read_inputs, in batches of bounded size. `image_format` replaces `format` for image files."""
    image_format = image_format or format
    image_context = ReadContext(image_format, progress=progress)
    context = ReadContext(format, progress=progress, table_options=TableOptions(header=header, decimal=decimal))
    batch_size = max(1, min(2 * MIN_FILES_FOR_PROCESSES, MAX_BATCH_VALUES // math.prod(format.shape)))
    files = _expand_directories([paths] if isinstance(paths, str | os.PathLike) else paths, image_format)
    for is_image_group, group in itertools.groupby(files, lambda file: is_image(file) and not os.path.isdir(file)):
        if is_image_group:
            while names := list(itertools.islice(group, batch_size)):
                yield Split(read_images(names, image_context), None, names)
            continue
        for file in group:
            samples = _read_rows(Path(file), context)
            require_finite(samples, file)
            for start in range(0, len(samples), batch_size):
                end = min(start + batch_size, len(samples))
                if samples.names:
                    names = samples.names[start:end]
                else:
                    names = [f"{file}:{row + 1}" for row in range(start, end)]
                yield Split(samples.x[start:end], None, names)


def _expand_directories(paths: Iterable[str | os.PathLike[str]], format: SampleFormat) -> Iterator[str]:
    """Replace a directory with the images below it, if there are any and `format` describes images."""
    for path in (os.fspath(item) for item in paths):
        is_scanned = len(format.shape) == 3 and os.path.isdir(path)
        image_paths = filter(is_image, walk_files(path) if is_scanned else ())
        yield next(image_paths, path)
        yield from image_paths


def _read_rows(path: Path, context: ReadContext) -> Split:
    if not is_array_file(path) or not path.is_file():
        return select_test_split(read_splits(path, context, with_labels=False))
    x = read_array(path)
    require_real_dtype(x, str(path))
    assert context.format is not None
    is_single_sample = x.size == math.prod(context.format.shape) and x.shape[:1] != (1,)
    return Split(reshape_samples(x[None] if is_single_sample else x, context, str(path)))
