"""Objects as JSON records, through explicit mappings of {stored key: attribute name}."""

from collections.abc import Mapping

from fastconv.formats.archive import JsonObject


def encode_record(source: object, keys: Mapping[str, str], **overrides: object) -> JsonObject:
    """The attributes of `source` under their stored keys. `overrides` replaces values, by attribute name."""
    return {key: overrides[name] if name in overrides else getattr(source, name) for key, name in keys.items()}


def decode_record(record: JsonObject, keys: Mapping[str, str]) -> JsonObject:
    """The values of `record` by attribute name. Raises KeyError for a key that is not in `keys`."""
    return {keys[key]: value for key, value in record.items()}
