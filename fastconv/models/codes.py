"""Codewords of +1 and -1, for the centres of an RBF layer."""

from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from fastconv.errors import FastconvError
from fastconv.graph.layer import validate_int

type Codes = NDArray[np.float32]

GLYPH_HEIGHT = 12
GLYPH_WIDTH = 7
MAX_MESSAGE_BITS = 12  # error_correcting_codes builds a matrix of 4**bits elements


def character_codes(characters: Iterable[str] = "0123456789") -> Codes:
    """(characters, 12, 7) bitmaps of printable ASCII characters: +1 for foreground, -1 for background."""
    characters = list(characters)
    glyphs = _load_glyphs()
    if unknown := [character for character in characters if character not in glyphs]:
        raise FastconvError(f"characters must be among the 95 printable ASCII characters, not {unknown[0]!r}")
    return np.array([glyphs[character] for character in characters], np.float32)


def random_codes(count: int, length: int = GLYPH_HEIGHT * GLYPH_WIDTH, seed: int | None = 0) -> Codes:
    """(count, length) distinct random codewords."""
    if (validate_int("count", count) - 1).bit_length() > validate_int("length", length):
        raise FastconvError(f"count must be at most {2**length} for distinct codes of length {length}, not {count}")
    rng = np.random.default_rng(seed)
    bits = rng.integers(0, 2, (count, length))
    prefix_length = min(length, 62)
    prefixes = rng.choice(2**prefix_length, count, replace=False)  # makes the codewords distinct
    bits[:, :prefix_length] = prefixes[:, None] >> np.arange(prefix_length) & 1
    return (2 * bits - 1).astype(np.float32)


def error_correcting_codes(count: int, length: int = GLYPH_HEIGHT * GLYPH_WIDTH) -> Codes:
    """(count, length) codewords of a linear code, with pairwise Hamming distances of about length / 2.

    Each bit is the parity of the class index under a mask, chosen greedily to separate the closest codewords.
    """
    message_bits = max(1, (validate_int("count", count) - 1).bit_length())
    max_message_bits = min(validate_int("length", length), MAX_MESSAGE_BITS)
    if message_bits > max_message_bits:
        raise FastconvError(f"count must be at most {2**max_message_bits} for codes of length {length}, not {count}")
    messages = np.arange(2**message_bits)
    parities = (np.bitwise_count(messages[:, None] & messages) & 1).astype(np.float32)  # (mask, message)
    # In a linear code, every pairwise distance equals some codeword's distance from codeword 0.
    distances = np.zeros(len(messages), np.float32)
    masks = []
    for _ in range(length):
        priorities = np.exp2(distances[1:].min() - distances[1:]).astype(np.float64)
        mask = int((parities[:, 1:] @ priorities).argmax())
        masks.append(mask)
        distances += parities[mask]
    return 2 * parities[masks, :count].T - 1


def make_label_codes(labels: Sequence[object]) -> Codes:
    """Bitmaps if every label is one character or digit; otherwise error-correcting codes or, for many, random ones."""
    names = [str(int(label) if isinstance(label, float) and label.is_integer() else label) for label in labels]
    if all(name in _load_glyphs() for name in names):
        return character_codes(names)
    return error_correcting_codes(len(labels)) if len(labels) <= 2**MAX_MESSAGE_BITS else random_codes(len(labels))


@cache
def _load_glyphs() -> dict[str, list[list[int]]]:
    """characters.txt has groups of 13 lines: a header with each glyph's character, then 12 rows of pixels."""
    lines = files(__package__).joinpath("characters.txt").read_text("ascii").splitlines()
    glyphs = {}
    for top in range(0, len(lines), GLYPH_HEIGHT + 1):
        header, *rows = lines[top : top + GLYPH_HEIGHT + 1]
        for left in range(0, len(rows[0]), GLYPH_WIDTH + 1):
            glyph_rows = [row[left : left + GLYPH_WIDTH] for row in rows]
            glyphs[header[left]] = [[1 if pixel == "#" else -1 for pixel in row] for row in glyph_rows]
    return glyphs
