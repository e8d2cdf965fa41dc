"""Reading a directory of images, which class directories or a table label."""

from pathlib import Path

import numpy as np

from fastconv.data.context import ReadContext
from fastconv.data.dataset import Split, Splits
from fastconv.data.directory_tree import Directory
from fastconv.data.images.label_table_search import (
    is_label_table_allowed,
    list_sibling_tables,
    list_tables,
    read_label_tables,
)
from fastconv.data.images.layout import ImageGroup, Layout, LayoutError, resolve_layout
from fastconv.data.images.reader import read_images
from fastconv.data.naming.paths import (
    SPLIT_NAMES,
    get_split,
    has_shard_names,
    is_auxiliary_name,
    is_container_name,
    list_words,
)
from fastconv.data.sample_format import SampleFormat
from fastconv.data.tables.files import is_table
from fastconv.errors import FastconvError

MAX_ILLUSTRATION_COUNT = 2
LABEL_WORDS = {"label", "labels"}
NAMES_ONLY_FORMAT = SampleFormat((1, 0, 0))  # reads names and labels, and decodes nothing


def read_image_directory(root: Directory, context: ReadContext, with_labels: bool, data_files: list[Path]) -> Splits:
    """Empty if the images only illustrate `data_files`, the tables and arrays beside them."""
    try:
        layout = resolve_layout(root)
    except LayoutError:
        if splits := _read_with_tables(list(list_tables(root)), root, context, with_labels):
            return splits
        raise
    training_groups = _group_by_split(layout).get("train") or layout.groups
    class_names = {group.label for group in training_groups if group.label and not is_auxiliary_name(group.label)}
    if len(class_names) > 1:
        splits = _read_overriding_table(root, layout, context, with_labels)
        return splits or _read_layout(root, layout, context, with_labels)
    splits = _read_with_tables(list(list_tables(root)), root, context, with_labels)
    if "train" in splits or (splits and training_groups[0].split != "train"):  # test.csv does not replace train/
        return splits
    if not layout.labels and (splits := _read_with_tables(list_sibling_tables(root), root, context, with_labels)):
        return splits
    if _has_only_illustrations(root, layout, data_files):
        return {}
    if not layout.labels and context.format is not None:
        layout = _find_single_class(root) or layout
    return _read_layout(root, layout, context, with_labels)


def _read_with_tables(tables: list[Path], root: Directory, context: ReadContext, with_labels: bool) -> Splits:
    if not tables or not is_label_table_allowed(context):
        return {}
    return read_label_tables(tables, root, context, with_labels)


def _has_label_word(path: Path) -> bool:
    return not LABEL_WORDS.isdisjoint(list_words(path.stem))


def _group_by_split(layout: Layout) -> dict[str, list[ImageGroup]]:
    by_split: dict[str, list[ImageGroup]] = {split: [] for split in SPLIT_NAMES}
    for group in layout.groups:
        by_split[group.split or "train"].append(group)
    return {split: groups for split, groups in by_split.items() if groups}


def _read_overriding_table(root: Directory, layout: Layout, context: ReadContext, with_labels: bool) -> Splits:
    """A table overrides class directories only if a label column is given or they have names such as images_part_1."""
    while len(root.children) == 1 and not any(map(is_table, root.other_files)):
        root = root.children[0]
    tables = list(filter(is_table, root.other_files))
    if context.table_options.label_columns or (context.format and context.format.label_column):
        return _read_with_tables(tables, root, context, with_labels)
    for table in tables:
        is_train_table = get_split(table.stem) == "train"
        has_container = has_shard_names(layout.labels) or any(
            is_container_name(label) or (is_train_table and get_split(label) == "train") for label in layout.labels
        )
        if has_container:
            if _has_label_conflict(table, root, layout) is not False:
                return _read_with_tables(tables, root, context, with_labels)
        elif (is_train_table or _has_label_word(table)) and _has_label_conflict(table, root, layout):
            raise FastconvError(
                f"{table} and the directories in {root.path} give different labels. "
                "Name the table to use it, or move it away to use the directories"
            )
    return {}


def _has_label_conflict(table: Path, root: Directory, layout: Layout) -> bool | None:
    """Whether the table's labels are more than other names for the class directories. None if it has an error."""
    try:
        splits = read_label_tables([table], root, ReadContext(NAMES_ONLY_FORMAT), with_labels=True)
    except FastconvError:
        return None
    directory_labels = {path: group.label for group in layout.groups for path in group.paths}
    pairs = {
        (directory_labels[path], str(label))
        for samples in splits.values()
        if samples.y is not None
        for path, label in zip(samples.names or (), samples.y, strict=True)
        if directory_labels.get(path)
    }
    return any(len(set(column)) < len(pairs) for column in zip(*pairs, strict=True))


def _has_only_illustrations(root: Directory, layout: Layout, data_files: list[Path]) -> bool:
    """Whether images of at most one class are less likely to be the data set than `data_files`."""
    if not data_files or len(_group_by_split(layout)) > 1:
        return False
    if not root.image_children and not any(map(_has_label_word, data_files)):
        return True
    image_count = sum(len(group.paths) for group in layout.groups if not is_auxiliary_name(group.label or ""))
    return image_count <= MAX_ILLUSTRATION_COUNT or any(get_split(path.name) == "train" for path in data_files)


def _find_single_class(root: Directory) -> Layout | None:
    """Data to evaluate on may hold only the class "train" or "photos", which would otherwise be taken for a wrapper."""
    if len(root.image_children) != 1:
        return None
    [child] = root.image_children
    if child.image_children or not (child.name.casefold() == "train" or get_split(child.name) is None):
        return None
    return Layout([ImageGroup(None, child.name, child.images)])


def _read_layout(root: Directory, layout: Layout, context: ReadContext, with_labels: bool) -> Splits:
    by_split = _group_by_split(layout)
    if with_labels and not any(group.label for group in next(iter(by_split.values()))):
        example = Path(next(iter(by_split.values()))[0].paths[0])
        raise FastconvError(
            f"the labels of the images in {example.parent} are missing. Move the images into a directory for each "
            f"class, or add a table of file names and labels, such as {root.path / 'labels.csv'}"
        )
    for reason, paths in layout.skipped.items():
        context.add_note(f"skipped {reason}: {len(paths):,}, such as {paths[0]}")
    splits = {}
    for split, groups in by_split.items():
        if labelled_groups := [group for group in groups if group.label is not None]:
            paths = [path for group in labelled_groups for path in group.paths]
            y = np.repeat([group.label for group in labelled_groups], [len(group.paths) for group in labelled_groups])
            splits[split] = Split(read_images(paths, context), y, paths)
        else:
            paths = [] if with_labels else [path for group in groups for path in group.paths]  # only for prediction
            splits[split] = Split(read_images(paths, context), None, paths)
    return splits
