"""Dispatching a file or a directory to the reader of its format."""

from pathlib import Path

from fastconv.data.arrays import cifar
from fastconv.data.arrays.files import is_array_file, make_file_loaders, make_npz_loaders, make_paired_loaders
from fastconv.data.arrays.reader import read_arrays
from fastconv.data.context import ReadContext
from fastconv.data.dataset import Split, Splits
from fastconv.data.directory_tree import Directory, is_image, scan_directory
from fastconv.data.images.directories import read_image_directory
from fastconv.data.images.label_table_search import read_table_with_images
from fastconv.data.images.layout import index_by_split
from fastconv.data.naming.paths import SPLIT_NAMES, combine_splits, get_split, is_auxiliary_name
from fastconv.data.naming.words import match_role
from fastconv.data.tables.files import get_suffix_split, is_prose, is_table, select_data_files
from fastconv.data.tables.reader import read_table
from fastconv.errors import FastconvError

SUPPORTED_FORMATS = (
    "directories of images by class, IDX, npy or npz arrays, CIFAR's binary batches, or a CSV or other text table"
)
HINTS_BY_SUFFIX = {
    (".zip", ".7z", ".rar", ".gz", ".bz2", ".xz"): "extract it first",
    (".xlsx", ".xls", ".ods", ".numbers"): 'save it as "CSV UTF-8"',
    (".pkl", ".pickle", ".pt", ".pth"): "a pickle could run code, so save the arrays as npz",
    (".parquet", ".h5", ".hdf5", ".mat", ".json", ".arff"): "save it as CSV or npz",
}


def read_splits(path: Path, context: ReadContext, with_labels: bool = True) -> Splits:
    """The "train", "validation" and "test" splits of a file or directory. Data without splits is "train"."""
    try:
        path.stat()
        if path.is_dir():
            return _read_directory(scan_directory(path), context, with_labels)
        return _read_file(path, context, with_labels)
    except OSError as error:
        raise FastconvError(f"cannot read {error.filename or path}: {error.strerror or error}") from None


def select_test_split(splits: Splits) -> Split:
    """The test split if there is one, else the validation split, else the training split."""
    return next(splits[split] for split in reversed(SPLIT_NAMES) if split in splits)


def _list_siblings(path: Path) -> list[Path]:
    return scan_directory(path.parent, max_depth=0).other_files


def _read_file(path: Path, context: ReadContext, with_labels: bool) -> Splits:
    name = path.name.lower()
    if is_array_file(path):
        loaders = make_paired_loaders(path, _list_siblings(path) if with_labels else [])
        return read_arrays(loaders, context, path.parent)
    if name.endswith(".npz"):
        return read_arrays(make_npz_loaders(path), context, path)
    if name.endswith((".tar.gz", ".tgz", ".tar")):
        return cifar.read_archive(path, context)
    if cifar.is_batch_name(name):
        return cifar.read_batches([path], context)
    if is_image(name):
        raise FastconvError(f"{path} is one image; name the directory that has a directory of images for each class")
    for suffixes, hint in HINTS_BY_SUFFIX.items():
        if name.endswith(suffixes):
            raise FastconvError(f"cannot read {path}: {hint}")
    if path.is_file() and (splits := read_table_with_images(path, context, with_labels)):  # a pipe is read only once
        return splits
    return {"train": read_table(path, context, with_labels)}


def _read_data_file(path: Path, context: ReadContext, with_labels: bool) -> Splits:
    if path.suffix.lower() == ".npz":
        return _read_file(path, context, with_labels)
    return {"train": read_table(path, context, with_labels)}


def _read_directory(directory: Directory, context: ReadContext, with_labels: bool) -> Splits:
    """Arrays with their labels come first, then images, then tables."""
    inner = directory
    while not _has_labelled_arrays(inner) and len(inner.children) == 1 and not _list_data_files(inner):
        inner = inner.children[0]
    if not _has_labelled_arrays(inner) and (directory.images or directory.image_children):
        data_files = _list_data_files(_skip_wrappers(directory))
        if splits := read_image_directory(directory, context, with_labels, data_files):
            return splits
    return _read_data_directory(directory, context, with_labels)


def _has_labelled_arrays(directory: Directory) -> bool:
    has_labels = {match_role(path.name) == "y" for path in filter(is_array_file, directory.other_files)}
    return len(has_labels) == 2 or any(cifar.is_batch_name(path.name) for path in directory.other_files)


def _is_data_file(path: Path) -> bool:
    if is_table(path) or get_suffix_split(path):
        return True
    return path.suffix.lower() == ".npz" or is_array_file(path) or cifar.is_batch_name(path.name)


def _list_data_files(directory: Directory) -> list[Path]:
    """The tables and arrays directly in `directory`, without text files of documentation."""
    return [path for path in filter(_is_data_file, directory.other_files) if get_split(path.name) or not is_prose(path)]


def _has_data(directory: Directory) -> bool:
    return any(map(_is_data_file, directory.other_files)) or any(map(_has_data, directory.children))


def _list_data_children(directory: Directory) -> list[Directory]:
    children = list(filter(_has_data, directory.children))
    return [child for child in children if not is_auxiliary_name(child.name)] or children


def _skip_wrappers(directory: Directory) -> Directory:
    while not _list_data_files(directory) and len(children := _list_data_children(directory)) == 1:
        directory = children[0]
    return directory


def _read_data_directory(directory: Directory, context: ReadContext, with_labels: bool) -> Splits:
    """A directory of tables or arrays."""
    directory = _skip_wrappers(directory)
    paths = list(filter(_is_data_file, directory.other_files))
    array_paths = list(filter(is_array_file, paths))
    batch_paths = [path for path in paths if cifar.is_batch_name(path.name)]
    table_paths = [path for path in paths if path not in array_paths]
    has_train_table = any(get_split(path.name) == "train" for path in table_paths)
    if array_paths and (_has_labelled_arrays(directory) or not has_train_table):
        return read_arrays(make_file_loaders(array_paths), context, directory.path)
    if batch_paths:
        return cifar.read_batches(batch_paths, context)
    split_directories = {} if has_train_table else index_by_split(_list_data_children(directory), directory)
    if "train" in split_directories and not _is_unsplit_copy(table_paths, split_directories["train"]):
        splits = {}
        for split in sorted(split_directories, key=SPLIT_NAMES.index):
            for inner_split, samples in _read_data_directory(split_directories[split], context, with_labels).items():
                splits[combine_splits(split, inner_split) or split] = samples
        return splits
    if not table_paths:
        if len(children := _list_data_children(directory)) > 1:
            raise FastconvError(
                f"{directory.path} has data in both {children[0].name} and {children[1].name}; name one"
            )
        raise FastconvError(f"found no data in {directory.path}; fastconv reads {SUPPORTED_FORMATS}")
    files = select_data_files(table_paths, directory.path)
    if len(files) == 1:
        [(split, file)] = files.items()
        splits = _read_data_file(file, context, with_labels)
        return splits if len(splits) > 1 else {split: select_test_split(splits)}
    files = {split: files[split] for split in SPLIT_NAMES if split in files}
    return {split: select_test_split(_read_data_file(file, context, with_labels)) for split, file in files.items()}


def _is_unsplit_copy(table_paths: list[Path], train_directory: Directory) -> bool:
    """Whether the one table beside train/ is large enough to be the data set, and not a list of columns or classes."""
    train_size = sum(Path(path).stat().st_size for path in train_directory.walk_files())
    return len(table_paths) == 1 and not is_prose(table_paths[0]) and table_paths[0].stat().st_size >= train_size
