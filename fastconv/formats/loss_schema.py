"""The stored form of a built-in loss."""

from fastconv.formats.archive import JsonObject
from fastconv.formats.records import decode_record, encode_record
from fastconv.graph import Loss

LOSS_ATTRIBUTES = {"name": "name", "label_smoothing": "label_smoothing", "j": "j"}  # {stored key: attribute name}

# The further keys of each loss that has options of its own.
OPTION_ATTRIBUTES = {
    "huber": {"delta": "delta"},
    "focal": {"gamma": "gamma", "alpha": "alpha"},
    "dice": {"smooth": "smooth"},
    "contrastive": {"margin": "margin"},
}


def _get_attributes(loss_name: str) -> dict[str, str]:
    return LOSS_ATTRIBUTES | OPTION_ATTRIBUTES.get(loss_name, {})


def encode_builtin_loss(loss: Loss) -> JsonObject:
    return encode_record(loss, _get_attributes(loss.name))


def decode_builtin_loss(record: JsonObject) -> Loss:
    return Loss(**decode_record(record, _get_attributes(record["name"])))
