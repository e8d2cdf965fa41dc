"""Text that marks a missing value, in a table's cell or as a label."""

from collections.abc import Collection

MISSING_MARKERS = {"", "na", "n/a", "#n/a", "<na>", "n.a.", "nan", "null", "?", "\\n", "#value!", "#ref!", "#div/0!"}
REGION_CODES = {"EU", "AS", "AF", "SA", "OC", "AN", "EMEA", "APAC", "LATAM"}


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING_MARKERS


def find_missing_label(names: Collection[str]) -> str | None:
    """The first of these distinct text labels that marks a missing value, such as NA or ?."""
    others = [name for name in names if not is_missing(name)]
    for name in filter(is_missing, names):
        is_region = name == "NA" and len(REGION_CODES.intersection(others)) >= min(2, max(1, len(others)))
        is_symbol = name in ("na", "Na") and len(others) > 2 and max(map(len, others)) <= 3  # a syllable, or sodium
        if not (is_region or is_symbol):
            return name
    return None
