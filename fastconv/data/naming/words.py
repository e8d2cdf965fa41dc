"""Tokenising the names of files, arrays and columns, and matching their words to splits and roles."""

import re

WORDS_BY_SPLIT = {
    "train": {"train", "training"},
    "validation": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing", "t10k"},
}
WORDS_BY_ROLE = {
    "classes": {"classes", "names"},
    "y": {"y", "label", "labels", "target", "targets"},
    "x": {"x", "image", "images", "imgs", "data", "features", "inputs", "samples"},
}
SPLIT_WORDS = set.union(*WORDS_BY_SPLIT.values())
AFFIX_WORDS = WORDS_BY_ROLE["x"] | WORDS_BY_ROLE["y"] | {"set", "sets", "dataset", "split", "img", "files"}
AFFIXES = "|".join(sorted(AFFIX_WORDS))
SPLIT_COMPOUND = re.compile(rf"({AFFIXES})?({'|'.join(sorted(SPLIT_WORDS))})({AFFIXES})?([0-9]+)?")
DIMENSIONS = re.compile(r"idx.*|[0-9]+(x[0-9]+)+")
FILE_TYPE_WORDS = {"gz", "npy", "npz", "ubyte", "byte", "short", "int", "float", "double", "csv", "tsv", "txt", "dat"}


def split_words(name: str) -> list[str]:
    """The lower-case words of a name in snake case or camel case."""
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)]


def split_file_name(name: str) -> list[str]:
    """The lower-case words of a name. A compound is divided only if it names a split: CricketY is one word."""
    words: list[str] = []
    for token in re.findall(r"[A-Za-z0-9]+", name):
        if compound := SPLIT_COMPOUND.fullmatch(token.lower()):
            words += filter(None, compound.groups())
        elif SPLIT_WORDS.intersection(subwords := split_words(token)):
            words += subwords
        else:
            words.append(token.lower())
    return words


def match_split(name: str) -> str | None:
    """The key of WORDS_BY_SPLIT for the last word of `name` that refers to a split."""
    words = reversed(split_file_name(name))
    return next((split for word in words for split, synonyms in WORDS_BY_SPLIT.items() if word in synonyms), None)


def match_role(name: str) -> str | None:
    """The first key of WORDS_BY_ROLE that any word of `name` refers to: "classes", "y" or "x"."""
    words = split_file_name(name)
    return next((role for role, synonyms in WORDS_BY_ROLE.items() if not synonyms.isdisjoint(words)), None)


def list_subject_words(name: str) -> list[str]:
    """The words of a file name other than its type, its role and its dimensions (idx3, 100x784)."""
    excluded = FILE_TYPE_WORDS.union({"values"}, *WORDS_BY_ROLE.values())
    return [word for word in split_file_name(name) if word not in excluded and not DIMENSIONS.fullmatch(word)]


def is_label_file_of(label_name: str, sample_name: str) -> bool:
    """Whether two file names differ only in their type and in that the first names labels."""
    has_roles = match_role(label_name) == "y" and match_role(sample_name) != "y"
    return has_roles and list_subject_words(label_name) == list_subject_words(sample_name)
