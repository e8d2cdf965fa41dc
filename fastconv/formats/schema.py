"""The JSON document that describes a model (docs/file-format.md).

Every stored key is a literal: here, or in a built-in layer's `register_layer`. Key order is part of the format, since
equal models give equal bytes. Only a user's own classes and fields are stored under their Python names.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from fastconv.errors import FastconvError, LimitError
from fastconv.formats.archive import JsonObject, JsonValue
from fastconv.formats.loss_schema import decode_builtin_loss, encode_builtin_loss
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.records import decode_record, encode_record
from fastconv.graph import MAX_NODES, CustomLoss, Graph, Input, Layer, Loss, Node, Parameter, Preprocessing
from fastconv.graph.layer import BASE_SETTINGS, LAYER_SCHEMAS, Setting, is_builtin_layer

type CustomObject = Any  # a user's layer class or loss class, or an instance of one
type CustomClasses = Mapping[str, type]  # by class name

MAX_SAMPLE_VALUES = 2**31 - 1  # in one sample at any layer; also the bound on a layer's integer settings

# {stored key: attribute name}
PREPROCESSING_ATTRIBUTES = {
    "scale": "scale",
    "offset": "offset",
    "raw_shape": "raw_shape",
    "raw_range": "raw_range",
    "background": "background",
}


def encode_model(spec: ModelSpec) -> JsonObject:
    return {
        "graph": encode_graph(spec.graph),
        "preprocessing": encode_record(spec.preprocessing, PREPROCESSING_ATTRIBUTES),
        "loss": encode_loss(spec.loss),
        "classes": spec.classes,
        "task": spec.task,
        "notes": spec.notes,
    }


def decode_model(document: JsonObject, custom: Iterable[CustomObject] = ()) -> ModelSpec:
    """The model without its weights. The caller validates it with `ModelSpec.validate`."""
    classes = [item if isinstance(item, type) else type(item) for item in custom]
    custom_classes = {custom_class.__name__: custom_class for custom_class in classes}
    return ModelSpec(
        graph=_decode_graph(document["graph"], custom_classes),
        preprocessing=Preprocessing(**decode_record(document["preprocessing"], PREPROCESSING_ATTRIBUTES)),
        loss=_decode_loss(document["loss"], custom_classes),
        classes=document["classes"],
        task=document["task"],
        notes=document["notes"],
    )


def encode_graph(graph: Graph) -> JsonObject:
    """Node 0 is the input. Each later node has the indices of its layer and of its input nodes."""
    layer_indices = {layer: index for index, layer in enumerate(graph.layers.values())}
    node_indices = {node: index for index, node in enumerate(graph.nodes)}
    return {
        "input": graph.input.shape,
        "layers": [_encode_layer(layer) for layer in layer_indices],
        "nodes": [
            {"layer": layer_indices[node.layer], "inputs": [node_indices[source] for source in node.inputs]}
            for node in graph.nodes
            if node.layer
        ],
        "parameters": _encode_parameters(graph),
    }


def _encode_parameters(graph: Graph) -> list[JsonObject]:
    """A record for each parameter that is tied, is frozen on its own, or has keys other than LAYER.ROLE."""
    uses: dict[Parameter, list[tuple[int, str]]] = defaultdict(list)
    for index, layer in enumerate(graph.layers.values()):
        for role, parameter in layer.parameters.items():
            uses[parameter].append((index, role))
    return [
        {"uses": roles, "keys": parameter.keys, "trainable": parameter.trainable}
        for parameter, roles in uses.items()
        if len(roles) > 1 or parameter.keys or not parameter.trainable
    ]


def _decode_parameters(records: list[JsonObject], layers: Mapping[int, Layer]) -> None:
    for record in records:
        (first_index, first_role), *other_uses = record["uses"]
        parameter = layers[first_index].parameters[first_role]
        parameter.keys = tuple(record["keys"])
        parameter.trainable = record["trainable"]
        for index, role in other_uses:
            layers[index].tie_parameter(role, parameter)


def _decode_graph(record: JsonObject, custom_classes: CustomClasses) -> Graph:
    layer_count = max(len(record["layers"]), len(record["nodes"]))
    if layer_count > MAX_NODES:
        raise LimitError(f"a graph may have at most {MAX_NODES} layers, not {layer_count}")
    # Dicts, so that a negative index is an error.
    layers = dict(enumerate(_decode_layer(layer_record, custom_classes) for layer_record in record["layers"]))
    nodes = {0: Input(record["input"])}
    for index, node_record in enumerate(record["nodes"], 1):
        inputs = [nodes[source_index] for source_index in node_record["inputs"]]
        _check_sample_sizes(inputs)
        nodes[index] = layers[node_record["layer"]](inputs)
    _check_sample_sizes(nodes.values())
    _decode_parameters(record.get("parameters", []), layers)
    return Graph(nodes[len(nodes) - 1])


def _check_sample_sizes(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if math.prod(node.shape) > MAX_SAMPLE_VALUES:
            raise LimitError(
                f"one sample may have at most {MAX_SAMPLE_VALUES:,} values at any layer, but one has shape {node.shape}"
            )


def _encode_layer(layer: Layer) -> JsonObject:
    config = layer.config()
    if is_builtin_layer(layer):
        type_tag, attributes = LAYER_SCHEMAS[type(layer)]
        return {"type": type_tag, "config": {key: config[attribute] for key, attribute in attributes.items()}}
    keys = {attribute: key for key, attribute in _get_inherited_attributes(type(layer)).items()}
    return {"custom": type(layer).__name__, "config": {keys.get(name, name): value for name, value in config.items()}}


def _decode_layer(record: JsonObject, custom_classes: CustomClasses) -> Layer:
    if "custom" in record:
        layer = _decode_custom_object(record, custom_classes)
        if not isinstance(layer, Layer):
            raise FastconvError(f"{type(layer).__name__} is not a layer")
        return layer
    for layer_class, schema in LAYER_SCHEMAS.items():
        if schema.type_tag == record["type"]:
            return layer_class(**decode_record(_decode_settings(record), schema.attributes))
    raise FastconvError(f"it has an unknown layer type, {record['type']!r:.60}; a newer fastconv may support it")


def encode_loss(loss: Loss | CustomLoss | None) -> JsonObject | None:
    if isinstance(loss, CustomLoss):
        return {"custom": type(loss).__name__, "config": {}}
    return None if loss is None else encode_builtin_loss(loss)


def _decode_loss(record: JsonObject | None, custom_classes: CustomClasses) -> Loss | CustomLoss | None:
    if record is None:
        return None
    if "custom" in record:
        return _decode_custom_object(record, custom_classes)
    return decode_builtin_loss(record)


def _decode_custom_object(record: JsonObject, custom_classes: CustomClasses) -> CustomObject:
    if (custom_class := custom_classes.get(record["custom"])) is None:
        raise FastconvError(
            f"it uses the custom class {record['custom']!r:.60}, and a file never names code to import; "
            "pass the class, as in fc.load(path, custom=[...]), or give --model again"
        )
    attributes = _get_inherited_attributes(custom_class)
    return custom_class(**{attributes.get(key, key): value for key, value in _decode_settings(record).items()})


def _get_inherited_attributes(custom_class: type) -> dict[str, str]:
    """{stored key: attribute name} of the settings that a user's class inherits from fastconv's classes."""
    return next(
        (LAYER_SCHEMAS[base].attributes for base in custom_class.__mro__ if base in LAYER_SCHEMAS), BASE_SETTINGS
    )


def _decode_settings(record: JsonObject) -> dict[str, Setting]:
    return {key: _decode_setting(key, value) for key, value in record["config"].items()}


def _decode_setting(key: str, value: JsonValue) -> Setting:
    """JSON arrays become tuples."""
    if isinstance(value, int) and abs(value) > MAX_SAMPLE_VALUES:
        raise LimitError(f"the layer setting {key!r:.60} may be at most {MAX_SAMPLE_VALUES:,}, not {value!r:.60}")
    return tuple(_decode_setting(key, item) for item in value) if isinstance(value, list) else value
