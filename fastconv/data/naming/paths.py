"""The role of a file or directory in a data set, inferred from its name."""

import re
from collections.abc import Collection
from typing import NamedTuple

from fastconv.data.naming.words import SPLIT_WORDS, WORDS_BY_SPLIT, match_split, split_file_name

SPLIT_NAMES = tuple(WORDS_BY_SPLIT)  # train, validation, test
CONTAINER_WORDS = {
    *("image", "images", "img", "imgs", "photos", "pictures", "pics", "jpg", "jpeg", "png", "tif", "tiff"),
    *("data", "dataset", "set", "split", "files", "all", "part", "batch", "v"),
}
HELD_OUT_WORDS = {
    *("pred", "predict", "prediction", "predictions", "inference", "eval", "holdout", "unlabeled", "unlabelled"),
}
AUXILIARY_WORDS = HELD_OUT_WORDS | {
    *("doc", "docs", "documentation", "readme", "assets", "figures", "figs", "plots", "preview", "previews"),
    *("examples", "samples"),
}
MASK_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "segmentation", "segmentations"),
    *("gt", "ground", "truth", "groundtruth"),
}
SPLIT_MODIFIERS = CONTAINER_WORDS | AUXILIARY_WORDS | {"final", "public", "private", "labeled", "labelled"}
DOCUMENT_WORDS = {"readme", "license", "licence", "copying", "citation", "changelog", "requirements"}


class ParsedSplitName(NamedTuple):
    """`qualifiers` are the words that could make it a class's name: ("seg",) for seg_train, () for test1."""

    split: str | None
    qualifiers: tuple[str, ...]


def list_words(name: str) -> list[str]:
    """Lower-case words without their numbers: trainLabels2 gives train, labels. Non-ASCII letters come first."""
    words = (word if word in SPLIT_WORDS else word.strip("0123456789") for word in split_file_name(name))  # keeps t10k
    return re.findall(r"[^\x00-\x7f]+", name) + [word for word in words if word]


def parse_split_name(name: str) -> ParsedSplitName:
    words = list_words(name)
    splits = [match_split(word) for word in words]
    qualifiers = (word for word, split in zip(words, splits, strict=True) if not split and word not in SPLIT_MODIFIERS)
    named_splits = [split for split in splits if split]
    if set(named_splits) == {"train", "validation"}:  # train_val is trained on
        named_splits = ["train"]
    return ParsedSplitName(named_splits[-1] if named_splits else None, tuple(qualifiers))


def get_split(name: str) -> str | None:
    """The split that any word of `name` refers to."""
    return parse_split_name(name).split


def is_plain_split_name(name: str) -> bool:
    """True for Training, test1 and train_images. False for seg_train and test_tube, which need context."""
    split, qualifiers = parse_split_name(name)
    return split is not None and not qualifiers


def is_container_name(name: str) -> bool:
    words = set(list_words(name))
    return bool(words - {"v"}) and words <= CONTAINER_WORDS


def _has_only_words(name: str, vocabulary: set[str]) -> bool:
    """Whether `name` has words of `vocabulary`, and otherwise only such words as "images"."""
    words = set(list_words(name)) - CONTAINER_WORDS
    return bool(words) and words <= vocabulary


def is_held_out_name(name: str) -> bool:
    """True for pred and images_evaluation, which name a use of images that is not in SPLIT_NAMES."""
    return _has_only_words(name, HELD_OUT_WORDS | {"evaluation"})


def is_mask_name(name: str) -> bool:
    return _has_only_words(name, MASK_WORDS)


def has_shard_names(names: Collection[str]) -> bool:
    """Whether the names differ only in numbers and have a word such as "part": skin_part_1, skin_part_2."""
    word_lists = {tuple(list_words(name)) for name in names}
    return len(names) > 1 and len(word_lists) == 1 and not (CONTAINER_WORDS - {"v"}).isdisjoint(*word_lists)


def is_auxiliary_name(name: str) -> bool:
    """Whether a directory of this name may hold illustrations, or images to predict on."""
    return not AUXILIARY_WORDS.isdisjoint(list_words(name))


def is_document_name(name: str) -> bool:
    """Whether a file with a table's suffix is a README, a licence or a competition's sample submission."""
    words = list_words(name)
    is_submission = any(word in ("submission", "samplesubmission") for word in words)
    return is_submission or (words[-1:] == ["txt"] and words[0] in DOCUMENT_WORDS)


def combine_splits(outer: str | None, inner: str | None) -> str | None:
    """The later of two nested splits, so that no file below a test directory is trained on."""
    return max(filter(None, (outer, inner)), key=SPLIT_NAMES.index, default=None)
