"""The split and the class of each image in a directory tree, from the names of the directories alone."""

import filecmp
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fastconv.data.directory_tree import Directory, is_image
from fastconv.data.naming.paths import (
    SPLIT_NAMES,
    combine_splits,
    get_split,
    has_shard_names,
    is_auxiliary_name,
    is_container_name,
    is_held_out_name,
    is_mask_name,
    is_plain_split_name,
    list_words,
    parse_split_name,
)
from fastconv.errors import FastconvError

LAYOUT_HINT = "arrange the images as train/CLASS/ and test/CLASS/, or name the directory that holds the classes"
WRAPPER_NAMES = {"data", "dataset", "images"}


class LayoutError(FastconvError):
    """A directory tree has no valid interpretation, or more than one."""


class ImageGroup(NamedTuple):
    """`split` is None in data without splits, and `label` is None for images outside any class directory."""

    split: str | None
    label: str | None
    paths: list[str]


@dataclass
class Layout:
    """The groups in reading order, and what was skipped: paths by the reason."""

    groups: list[ImageGroup] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=dict)

    @property
    def labels(self) -> set[str]:
        return {group.label for group in self.groups if group.label is not None}

    def skip_paths(self, reason: str, paths: list[str]) -> None:
        if paths:
            self.skipped.setdefault(reason, []).extend(paths)

    def skip_directories(self, reason: str, directories: list[Directory]) -> None:
        self.skip_paths(f"directories {reason}", [str(directory.path) for directory in directories])


def resolve_layout(root: Directory) -> Layout:
    layout = Layout()
    _add_directory(layout, root, None, set())
    return layout


def _add_directory(layout: Layout, directory: Directory, split: str | None, class_names: set[str]) -> None:
    """Add a directory that is not a class. `class_names` are known to be classes, from another split."""
    if not directory.image_children:
        layout.groups.append(ImageGroup(split, None, directory.images))
        return
    layout.skip_paths("files outside the class directories", directory.images)
    children = _drop_copies(layout, directory)
    data_children = [child for child in children if not is_auxiliary_name(child.name) or child.name in class_names]
    if len(data_children) == 1 and len(_list_subdirectory_names(data_children[0])) > 1:
        layout.skip_directories("beside the data set", [child for child in children if child not in data_children])
        children = data_children
    _add_children(layout, directory, children, split, class_names)


def _add_children(
    layout: Layout, parent: Directory, children: list[Directory], split: str | None, class_names: set[str]
) -> None:
    if len(children) == 1:
        _add_single_child(layout, parent, children[0], split, class_names)
    elif split_directories := _find_split_directories(parent, children, split, class_names):
        _add_splits(layout, parent, children, split_directories, split)
    else:
        _reject_masks(children)
        for child in children if split else _select_classes(layout, children):
            _add_class(layout, child, split)


def _reject_masks(children: list[Directory]) -> None:
    images = [child for child in children if is_container_name(child.name)]
    masks = [child for child in children if is_mask_name(child.name)]
    if images and masks:
        raise LayoutError(
            f"{masks[0].path} holds masks for {images[0].name}, and segmentation is not supported yet. "
            "Move them away, or rename them if they are classes"
        )


def _select_classes(layout: Layout, children: list[Directory]) -> list[Directory]:
    """The children without unlabelled images such as pred/. Raises if one may hold classes and not be one."""
    has_shards = has_shard_names([child.name for child in children])
    held_out = [child for child in children if is_held_out_name(child.name)]
    for child in children:
        is_wrapper_name = has_shards or child in held_out or child.name.casefold() in WRAPPER_NAMES
        if is_wrapper_name and len(_list_subdirectory_names(child)) > 1:
            raise LayoutError(f"{child.path} may be a class or may hold the classes; {LAYOUT_HINT}")
    if len(children) - len(held_out) < 2:
        return children
    layout.skip_directories("of unlabelled images", held_out)
    return [child for child in children if child not in held_out]


def _add_single_child(
    layout: Layout, parent: Directory, child: Directory, split: str | None, class_names: set[str]
) -> None:
    """A single child is a wrapper, as from extracting an archive, unless it holds the images of one class."""
    inner = _unwrap_directory(child)
    is_leaf = len(inner.image_children) < 2 and 2 * len(inner.images) >= len(inner.list_images())
    is_wrapper_name = (
        is_container_name(child.name)
        or is_plain_split_name(child.name)
        or (split is not None and (child.name in (parent.name, "unknown") or is_auxiliary_name(child.name)))
    )
    if child.name in class_names or (is_leaf and not is_wrapper_name):
        _add_class(layout, child, split)
        return
    child_split = get_split(child.name) if is_plain_split_name(child.name) else None
    if child_split == "train" or not any(get_split(entry.name) for entry in child.image_children):  # not test/train/
        split = combine_splits(split, child_split)
    _add_directory(layout, child, split, class_names)


def _add_class(layout: Layout, directory: Directory, split: str | None) -> None:
    _reject_masks(directory.image_children)
    for file_split, paths in assign_splits(directory, split, is_class=True):
        layout.groups.append(ImageGroup(file_split, directory.name, paths))
    layout.skip_paths("files that are not images", list(map(str, directory.walk_other_files())))


def assign_splits(directory: Directory, split: str | None, is_class: bool) -> Iterator[tuple[str | None, list[str]]]:
    """Runs of image paths in order, each with the split that the directories above it name, as in CLASS/test/."""
    split_directories = _find_unambiguous_splits(directory, directory.image_children)
    if not split_directories:
        if not any(child.image_children for child in directory.image_children):
            yield split, directory.list_images()
            return
    elif (
        is_class
        and split_directories == directory.image_children
        and any(len(_list_subdirectory_names(child)) > 1 for child in split_directories)
    ):
        raise LayoutError(f"{directory.path} may be a class or a data set of its own; {LAYOUT_HINT}")
    for entry in directory.entries:
        if isinstance(entry, str):
            if is_image(entry):
                yield split, [entry]
        elif entry.images or entry.image_children:
            inner_split = get_split(entry.name) if entry in split_directories else None
            yield from assign_splits(entry, combine_splits(split, inner_split), is_class)


def _add_splits(
    layout: Layout, parent: Directory, children: list[Directory], split_directories: list[Directory], split: str | None
) -> None:
    """The children that are not splits are the training classes, if no split directory holds those."""
    labelled = [child for child in split_directories if _list_subdirectory_names(child)]
    by_split = index_by_split(labelled, parent)
    name_counts = Counter(name for child in labelled for name in _list_subdirectory_names(child))
    class_names = {name for name, count in name_counts.items() if count > 1 and get_split(name)}
    others = [child for child in children if child not in split_directories]
    classes = [] if "train" in by_split else [child for child in others if not is_auxiliary_name(child.name)]
    if classes:
        _add_children(layout, parent, classes, split, set())
        if labelled and layout.labels.isdisjoint(name_counts):
            raise LayoutError(f"{labelled[0].path} shares no class with {classes[0].path}; {LAYOUT_HINT}")
    for child in sorted(split_directories, key=lambda child: SPLIT_NAMES.index(get_split(child.name) or "train")):
        child_split = get_split(child.name)
        if by_split.get(child_split or "train", child) is child:
            _add_directory(layout, child, combine_splits(split, child_split), class_names | layout.labels)
        else:
            others.append(child)
    layout.skip_directories("that are not train, val or test", [child for child in others if child not in classes])


def index_by_split(directories: list[Directory], parent: Directory) -> dict[str, Directory]:
    by_split: dict[str, Directory] = {}
    for directory in directories:
        if (split := get_split(directory.name)) and by_split.setdefault(split, directory) is not directory:
            raise LayoutError(
                f"{parent.path} has both {by_split[split].name} and {directory.name}; name one, and use --test"
            )
    return by_split


def _find_split_directories(
    parent: Directory, children: list[Directory], split: str | None, class_names: set[str]
) -> list[Directory]:
    """Those of two or more `children` that are splits and not classes."""
    named = [child for child in children if get_split(child.name) and child.name not in class_names]
    # CLASS/train, where one class is itself named train.
    if any(_has_only_split_subdirectories(child) for child in children if child not in named):
        named = [child for child in named if not _has_only_split_subdirectories(child) and child.image_children]
    others = [child for child in children if child not in named and not is_auxiliary_name(child.name)]
    nested = [child for child in named if _list_subdirectory_names(child)]
    if nested and not others:
        return named
    unambiguous = _find_unambiguous_splits(parent, named)
    ambiguous = [child for child in nested if child not in unambiguous]
    unambiguous += [child for child in ambiguous if _has_class_subdirectories(child, nested, others)]
    if not any(child in nested for child in unambiguous):
        return _find_unlabelled_splits(children, unambiguous, split)
    unambiguous_splits = {get_split(child.name) for child in unambiguous}
    if not any(get_split(child.name) == "train" for child in unambiguous if child in nested):
        # The training classes are beside the held-out splits, and a flat train/ is one of them.
        return [child for child in unambiguous if get_split(child.name) != "train"]
    if unambiguous_splits == {"train"} and not _is_only_split(unambiguous[0], others):
        if split is not None:
            return []
        raise LayoutError(
            f"{unambiguous[0].path} may be the training split or a class like {others[0].name}; {LAYOUT_HINT}"
        )
    return [child for child in named if child in unambiguous or get_split(child.name) not in unambiguous_splits]


def _find_unambiguous_splits(parent: Directory, children: list[Directory]) -> list[Directory]:
    """Plain split names, pairs such as seg_train and seg_test, and names such as cat/cat_test."""
    names = {child: name for child in children if (name := parse_split_name(child.name)).split}
    return [
        child
        for child, (split, qualifiers) in names.items()
        if qualifiers in ((), tuple(list_words(parent.name)))
        or any(other.qualifiers == qualifiers and other.split != split for other in names.values())
    ]


def _find_unlabelled_splits(
    children: list[Directory], candidates: list[Directory], split: str | None
) -> list[Directory]:
    """`candidates` have a split's name but no class directories, so each is an unlabelled split or a class."""
    classes = [child for child in children if child not in candidates and not is_auxiliary_name(child.name)]
    if not candidates or not classes:
        return candidates
    held_out = [child for child in candidates if child.name.casefold() not in ("train", "training")]
    if split is not None:  # inside a split, only test images must be kept out of the classes
        held_out = [child for child in held_out if get_split(child.name) == "test"]
    if not held_out:
        return []
    has_train_name = any(get_split(child.name) == "train" for child in held_out)
    if len(held_out) == 1 and held_out[0].name.casefold() in ("valid", "dev"):  # also ordinary class names
        if len(children) == 2 or any("valid" in child.name.casefold() for child in classes):
            return []
    elif not has_train_name and (len(classes) > 1 or _is_class_container(classes[0])):
        return held_out
    raise LayoutError(
        f"{held_out[0].path} may be a class or an unlabelled split. Rename it if it is a class; otherwise {LAYOUT_HINT}"
    )


def _is_class_container(directory: Directory) -> bool:
    """Whether `directory` wraps classes, by its name or because it has a training split of them."""
    if is_container_name(directory.name) and len(_list_subdirectory_names(directory)) > 1:
        return True
    inner = _unwrap_directory(directory)
    splits = _find_unambiguous_splits(inner, inner.image_children)
    return any(get_split(child.name) == "train" and len(_list_subdirectory_names(child)) > 1 for child in splits)


def _has_class_subdirectories(directory: Directory, nested: list[Directory], others: list[Directory]) -> bool:
    """Whether a directory such as my_test has the subdirectories of a split, and not those of a class."""
    names = _list_subdirectory_names(directory)
    if any(names & _list_subdirectory_names(other) for other in others):
        return False
    return (
        any(other.name in names for other in others)
        or any(names & _list_subdirectory_names(other) for other in nested if other is not directory)
        or (get_split(directory.name) == "train" and _is_only_split(directory, others))
    )


def _is_only_split(train: Directory, others: list[Directory]) -> bool:
    """Whether `others` are the originals of the classes in `train`, or one directory of leftover images."""
    names = _list_subdirectory_names(train)
    unrelated = [_list_subdirectory_names(other) for other in others if other.name not in names]
    return not unrelated or (len(unrelated) == 1 and (not unrelated[0] or bool(unrelated[0] & names)))


def _has_only_split_subdirectories(directory: Directory) -> bool:
    """Whether all subdirectories are splits, which hold images and no classes."""
    children = directory.image_children
    return (
        bool(children)
        and _find_unambiguous_splits(directory, children) == children
        and not any(map(_list_subdirectory_names, children))
    )


def _unwrap_directory(directory: Directory) -> Directory:
    """Descend through single children that add no information, as in seg_train/seg_train and CLASS/images."""
    while len(directory.image_children) == 1:
        child = directory.image_children[0]
        if child.name != directory.name and not is_container_name(child.name):
            break
        directory = child
    return directory


def _list_subdirectory_names(directory: Directory) -> set[str]:
    return {child.name for child in _unwrap_directory(directory).image_children}


def _drop_copies(layout: Layout, directory: Directory) -> list[Directory]:
    """The children without a copy of `directory`, as in chest_xray/chest_xray, or of another child."""
    children = directory.image_children
    child_names = {child.name for child in children}
    nested = {child: frozenset(names) for child in children if (names := _list_subdirectory_names(child))}
    repeating = [child for child, names in nested.items() if (names & child_names) - {child.name}]
    copies = []
    for child in repeating:
        sibling_names = child_names - {child.name}
        has_parent_name = child.name.casefold() == directory.name.casefold()
        if not has_parent_name and (get_split(child.name) or len(repeating) > 1):
            continue
        if nested[child] <= sibling_names and (has_parent_name or len(nested[child]) > 1):
            copies.append(child)
        elif nested[child] > sibling_names and has_parent_name:  # the outer copy is incomplete
            copies += [sibling for sibling in children if sibling is not child]
    originals: dict[frozenset[str], Directory] = {}
    for child, key in nested.items():
        if len(key) > 1 and child not in copies and _is_copy(child, originals.setdefault(key, child)):
            copies.append(child)
    layout.skip_directories("that repeat the data set", copies)
    return [child for child in children if child not in copies] or children


def _is_copy(directory: Directory, original: Directory) -> bool:
    """Compares the first and the last image. Splits are never copies: their overlap is reported instead."""
    if directory is original or get_split(directory.name) or get_split(original.name):
        return False
    paths = directory.list_images()
    original_paths = original.list_images()
    return len(paths) == len(original_paths) and all(
        filecmp.cmp(paths[index], original_paths[index], shallow=False) for index in (0, -1)
    )
