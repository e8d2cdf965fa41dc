"""The role of a table's column, inferred from its name."""

import re
import unicodedata

from fastconv.data.naming.words import split_words

LABEL_NAMES = {"label", "labels", "class", "target", "y", "category", "species", "digit", "outcome"}
SECONDARY_LABEL_NAME = re.compile(r"(class|label|category|target)[ _.-]?(id|name|label|class|index)|emotion|tags")
ROW_NUMBER_NAMES = {"id", "index", "imageid", "image_id", "unnamed: 0"}
HEADER_NAMES = LABEL_NAMES | ROW_NUMBER_NAMES
CLASS_WORDS = {"class", "classes", "classid", "category", "species", "digit", "emotion", "type", "code", "id", "breed"}
TARGET_AMOUNT_WORDS = {"price", "cost", "charges", "salary", "income", "sales", "revenue", "profit", "amount", "rent"}
AMOUNT_WORDS = TARGET_AMOUNT_WORDS | {
    *("age", "count", "weight", "mass", "height", "length", "distance", "duration", "temperature", "speed"),
    *("quantity", "area", "volume", "angle", "years", "months", "days", "hours", "minutes", "seconds"),
}
QUANTITY_WORDS = AMOUNT_WORDS | {
    *("dose", "dosage", "concentration", "pressure", "voltage", "current", "power", "energy", "force", "load"),
    *("frequency", "wavelength", "rpm", "velocity", "temp", "width", "depth", "diameter", "radius", "thickness"),
    *("size", "sqft", "altitude", "elevation", "mileage", "population", "rate", "score", "year"),
}
OUTCOME_WORDS = {
    *("label", "target", "outcome", "class", "result", "response", "diagnosis", "disease", "survived", "survival"),
    *("died", "death", "churn", "exited", "default", "fraud", "spam", "purchased", "approved", "price"),
}


def normalise_name(name: str) -> str:
    """The form in which names are compared: without letter case, surrounding spaces or a comment mark."""
    return unicodedata.normalize("NFC", name).strip().casefold().removeprefix("# ")


def is_label_name(name: str) -> bool:
    name = normalise_name(name)
    return name in LABEL_NAMES or bool(SECONDARY_LABEL_NAME.fullmatch(name))


def has_word(name: str, vocabulary: set[str]) -> bool:
    return not vocabulary.isdisjoint(split_words(name))


def is_quantity_name(name: str) -> bool:
    return has_word(name, QUANTITY_WORDS)


def is_target_amount_name(name: str) -> bool:
    """Whether this names an amount that is commonly predicted, such as charges or house_value."""
    return has_word(name, TARGET_AMOUNT_WORDS) or split_words(name)[1:][-1:] == ["value"]
