"""The layer base class, the registry of built-in layers, and the nodes that calling a layer creates."""

import copy
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastconv.errors import FastconvError, ShapeError
from fastconv.graph.keywords import ACTIVATIONS, translate_keywords
from fastconv.graph.mutation import ReadOnlyDict, Revision
from fastconv.graph.onnx_writer import OnnxOperands, OnnxWriter
from fastconv.graph.parameter import Parameter, Shape

type Setting = Any  # a layer's constructor argument: as the user gave it, or in the form that `check` gives it


class LayerSchema(NamedTuple):
    """The names under which a file stores a built-in layer. Once released, they never change."""

    type_tag: str
    attributes: dict[str, str]  # {stored key: attribute name}, in file order


BASE_SETTINGS = {"name": "name", "trainable": "trainable"}

LAYERS: dict[str, type[Layer]] = {}  # the built-in layers by class name, which `fastconv` exports
LAYER_SCHEMAS: dict[type[Layer], LayerSchema] = {}


def register_layer[L: Layer](type_tag: str, settings: Mapping[str, str] | None = None) -> Callable[[type[L]], type[L]]:
    """Register a built-in layer, which files store as `type_tag`.

    `settings` is {stored key: attribute name} for every field but those in BASE_SETTINGS. To rename a field, change
    the attribute name and keep the key.
    """
    schema = LayerSchema(type_tag, {**BASE_SETTINGS, **(settings or {})})

    def register(layer_class: type[L]) -> type[L]:
        field_names = sorted(field.name for field in dataclasses.fields(layer_class))
        attribute_names = sorted(schema.attributes.values())
        if attribute_names != field_names:
            raise TypeError(f"the settings of {type_tag!r} map to {attribute_names}, but its fields are {field_names}")
        if any(other.type_tag == type_tag for other in LAYER_SCHEMAS.values()):
            raise TypeError(f"type_tag {type_tag!r} is already registered")
        layer_class.__init__ = _wrap_constructor(layer_class.__init__)  # type: ignore[method-assign]
        LAYERS[layer_class.__name__] = layer_class
        LAYER_SCHEMAS[layer_class] = schema
        return layer_class

    return register


def _wrap_constructor(constructor: Callable[..., None]) -> Callable[..., None]:
    """Accept `activation` and the equivalent keywords of other libraries, and explain arguments that do not fit."""

    @functools.wraps(constructor)
    def initialize(layer: Layer, *arguments: object, activation: object = None, **keywords: object) -> None:
        constructor(
            layer, *arguments, **translate_keywords(type(layer).__name__, constructor, len(arguments), keywords)
        )
        if activation is not None and activation != "linear":
            vars(layer)["_activation"] = _make_activation(activation)

    return initialize


def _make_activation(activation: object) -> Layer:
    if isinstance(activation, Layer):
        layer = copy.deepcopy(activation)
    else:
        class_name, arguments = ACTIVATIONS[validate_choice("activation", activation, ["linear", *ACTIVATIONS])]
        layer = LAYERS[class_name](*arguments)
    vars(layer)["_is_attached"] = True
    return layer


def is_builtin_layer(layer: Layer) -> bool:
    """False for a user's class, even if it derives from a built-in layer."""
    return type(layer) in LAYER_SCHEMAS


def validate_int(name: str, value: object, minimum: int = 1) -> int:
    """Check that the argument `name` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise FastconvError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def validate_float(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Check that the argument `name` is a finite number in minimum..maximum."""
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or not minimum <= float(value) <= maximum:
        raise FastconvError(f"{name} must be a finite number in {minimum}..{maximum}, not {value!r}")
    return float(value)


def validate_bool(name: str, value: object) -> bool:
    """Check that the argument `name` is true or false, in any scalar type."""
    if not isinstance(value, numbers.Real | np.bool_) or value not in (0, 1):
        raise FastconvError(f"{name} must be True or False, not {value!r:.100}")
    return bool(value)


def check_groups(groups: int, channels: int) -> None:
    if channels % groups:
        raise ShapeError(f"groups={groups} does not divide its {channels} channels")


def validate_choice(name: str, value: object, choices: Sequence[str]) -> str:
    """Check that the argument `name` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise FastconvError(f"{name} must be one of {', '.join(choices)}, not {value!r:.100}")
    return value


@dataclass(eq=False, frozen=True, repr=False)
class Node:
    """One use of a layer, or the input. `shape` is that of one sample."""

    layer: Layer | None
    inputs: tuple[Node, ...]
    shape: Shape

    def __repr__(self) -> str:
        return f"<{type(self.layer).__name__ if self.layer else 'Input'} {self.shape}>"


def Input(shape: Shape) -> Node:
    """The input node of a graph: samples of (features,), (channels, time) or (channels, height, width)."""
    if not isinstance(shape, tuple | list) or not 1 <= len(shape) <= 3:
        raise ShapeError(f"the input shape must be (features,), (C, T) or (C, H, W), not {shape!r}")
    return Node(None, (), tuple(validate_int("each size of the input shape", size) for size in shape))


def is_channels_last_input(shape: Shape) -> bool:
    """Whether `shape` is much more likely (H, W, C) or (T, C) than a channels-first shape."""
    if len(shape) == 3:
        return shape[2] in (1, 3, 4) and min(shape[:2]) >= 8
    return len(shape) == 2 and shape[1] <= 3 and shape[0] >= 16


def check_channels_first(shape: Shape) -> None:
    if is_channels_last_input(shape):
        raise ShapeError(
            f"input_shape {tuple(shape)} would have {shape[0]} channels. Channels come first, so give "
            f"{(shape[-1], *shape[:-1])}; x may still have them last. "
            "If the shape is right, pass channels_first=True to the model"
        )


class WeightLayout(Enum):
    """How the executor stores a layer's parameters, as matrices whose rows are padded to whole vectors."""

    OUTPUT_INNERMOST = auto()  # (other axes, first axis): a column has one output channel's weights
    ROW_MAJOR = auto()  # (first axis, other axes)
    FLAT = auto()  # one row


class SpatialLocality(Enum):
    """The inputs that an output depends on."""

    ELEMENTWISE = auto()  # the same element alone
    LOCAL = auto()  # a bounded window of pixels, by the same rule at every position
    GLOBAL = auto()  # any pixel, or its own position


@dataclass(eq=False)
class Layer:
    """A layer's fields are its settings. Its parameters are declared when it is first called on a node.

    From then on, a setting may change only if the output's shape and the parameters stay as they are.
    """

    _: KW_ONLY
    name: str | None = None
    trainable: bool = True

    # Properties that other packages read in place of testing the type. Each default is the conservative one.
    has_multiple_inputs: ClassVar[bool] = False
    spatial_locality: ClassVar[SpatialLocality] = SpatialLocality.GLOBAL
    weight_layout: ClassVar[WeightLayout] = WeightLayout.OUTPUT_INNERMOST
    running_statistics: ClassVar[tuple[str, ...]] = ()  # the parameters that the forward pass may update
    step_counter_role: ClassVar[str | None] = None  # the parameter that counts those updates
    has_init_scheme: ClassVar[bool] = False  # an `init` setting selects its initializers
    outputs_distances: ClassVar[bool] = False  # the smallest output is the predicted class
    outputs_probabilities: ClassVar[bool] = False
    outputs_log_probabilities: ClassVar[bool] = False

    # `activation=` attaches a second layer, which each call of this one appends to the graph.
    _activation: ClassVar[Layer | None] = None
    _is_attached: ClassVar[bool] = False

    revision: ClassVar[int] = 0  # each instance has its own, which changes with its settings
    construction_settings: ClassVar[tuple[str, ...]] = ("name", "init", "centres")  # used once, as the layer is built

    def __post_init__(self) -> None:
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise FastconvError(f"a layer's name must be a non-empty string, not {self.name!r}")
        self.parameters: dict[str, Parameter] = {}
        self._validate_settings()

    def __setattr__(self, name: str, value: object) -> None:
        is_setting = any(field.name == name for field in dataclasses.fields(self))
        if "_input_shapes" not in vars(self):
            super().__setattr__(name, value)
            vars(self)["revision"] = Revision.increment()
        elif is_setting:
            self._change_setting(name, value)
        elif name == "parameters" or name in self.parameters or is_builtin_layer(self):
            raise FastconvError(
                f"{type(self).__name__}.{name} is not a setting; assign weights to layer.parameters[ROLE].value"
            )
        else:
            super().__setattr__(name, value)

    def _change_setting(self, name: str, value: object) -> None:
        """Validate the change on a copy, so that a rejected value leaves the layer as it was."""
        changed = copy.copy(self)
        input_shapes = vars(changed).pop("_input_shapes")
        setattr(changed, name, value)
        changed._validate_settings()
        old_value = getattr(self, name)
        new_value = getattr(changed, name)
        is_array = isinstance(old_value, np.ndarray) or isinstance(new_value, np.ndarray)
        if np.array_equal(old_value, new_value) if is_array else old_value == new_value:
            return
        if name in self.construction_settings or not all(
            changed._is_compatible_with(self, shapes) for shapes in input_shapes
        ):
            raise FastconvError(
                f"{type(self).__name__}.{name} cannot change to {value!r:.100} in a built model, whose names, shapes "
                "and parameters are fixed; build a new model, and copy the weights with load_state_dict"
            )
        vars(self).update(vars(changed), revision=Revision.increment())

    def _validate_settings(self) -> None:
        self.trainable = validate_bool("trainable", self.trainable)
        self.check()

    def _is_compatible_with(self, other: Layer, shapes: tuple[Shape, ...]) -> bool:
        """Whether this layer has the output shape and the parameters of `other`, on inputs of `shapes`."""
        declared = self.declare(shapes[0])
        return (
            self.output_shape(*shapes) == other.output_shape(*shapes)
            and declared.keys() == other.parameters.keys()
            and all(declared[role].has_structure_of(parameter) for role, parameter in other.parameters.items())
        )

    @property
    def updates_statistics(self) -> bool:
        """Whether a training step updates the `running_statistics`."""
        return self.trainable

    def check(self) -> None:
        """Validate the settings and convert them to their canonical form."""

    def output_shape(self, *shapes: Shape) -> Shape:
        """The shape of one output sample. Raises ShapeError where the inputs do not fit."""
        return shapes[0]

    def declare(self, shape: Shape) -> dict[str, Parameter]:
        """The parameters for input samples of `shape`."""
        return {}

    def connection_count(self, shape: Shape) -> int:
        """Weighted connections for one input sample of `shape`, biases included."""
        return 0

    def emit_onnx(self, writer: OnnxWriter, operands: OnnxOperands) -> str:
        """Add the nodes that compute this layer in inference, and return the name of their output."""
        raise FastconvError(f"cannot export {type(self).__name__}: it does not implement emit_onnx")

    def config(self) -> dict[str, Setting]:
        """The keyword arguments that recreate this layer."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __call__(self, *inputs: Node | list[Node] | tuple[Node, ...]) -> Node:
        nodes = tuple(node for item in inputs for node in (item if isinstance(item, list | tuple) else [item]))
        if self._is_attached and len(nodes) == 1 and getattr(nodes[0], "layer", None) is self:
            return nodes[0]  # as when a model's layers are called again in order
        node = self.connect(nodes)
        return self._activation(node) if self._activation else node

    def connect(self, nodes: Sequence[Node]) -> Node:
        """A node of this layer alone, without its attached activation."""
        description = type(self).__name__ + (f" {self.name!r}" if self.name else "")
        for node in nodes:
            if not isinstance(node, Node):
                raise FastconvError(
                    f"{description} is called on fc.Input or on another layer's result, not on {type(node).__name__}; "
                    "a model takes arrays"
                )
        if len(nodes) < 2 if self.has_multiple_inputs else len(nodes) != 1:
            expected = "two or more inputs" if self.has_multiple_inputs else "one input"
            raise ShapeError(f"{description} takes {expected}, not {len(nodes)}")
        shapes = tuple(node.shape for node in nodes)
        if "_input_shapes" not in vars(self):
            self._validate_settings()  # settings may have been assigned since construction
        try:
            shape = self.output_shape(*shapes)
            self._build_parameters(shapes[0])
        except ShapeError as error:
            raise ShapeError(
                f"{description} does not fit input of shape {' and '.join(map(str, shapes))}: {error}"
            ) from None
        self.register_use(shapes)
        return Node(self, tuple(nodes), shape)

    def tie_parameter(self, role: str, parameter: Parameter) -> None:
        """Use another layer's `parameter` as `role`: after this layer is called, and before it is in a graph."""
        if not parameter.has_structure_of(self.parameters[role]):
            raise ShapeError(f"{role} has shape {self.parameters[role].shape}, and cannot be tied to {parameter.shape}")
        vars(self)["parameters"] = ReadOnlyDict({**self.parameters, role: parameter})

    def register_use(self, shapes: tuple[Shape, ...]) -> None:
        """Later changes of a setting are validated on inputs of these shapes."""
        vars(self)["_input_shapes"] = {shapes, *vars(self).get("_input_shapes", ())}

    def _build_parameters(self, shape: Shape) -> None:
        declared = self.declare(shape)
        vars(self)["parameters"] = ReadOnlyDict(self.parameters or declared)
        for role, parameter in self.parameters.items():
            if parameter.shape != declared[role].shape:
                raise ShapeError(f"its {role} has shape {parameter.shape}, and this use needs {declared[role].shape}")
