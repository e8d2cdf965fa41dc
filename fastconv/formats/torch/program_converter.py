"""Converts a program that `torch.export` captured, operator by operator."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.importing.builder import Constant, GraphBuilder, StateTensor
from fastconv.formats.importing.views import View
from fastconv.formats.torch import pointwise_operators, shape_operators, window_operators  # noqa: F401 (CONVERTERS)
from fastconv.formats.torch.call import CONVERTERS, Argument, Call
from fastconv.formats.torch.dependency import torch
from fastconv.formats.torch.random_masks import RANDOM_NUMBERS_MESSAGE, BernoulliMask, Uniform, transform_random
from fastconv.formats.torch.state import convert_to_array
from fastconv.graph import Input, Node

type FxNode = Any  # a torch.fx.Node of an ATen operator
type CallKey = tuple[str, str, int]  # the module's path, the operator, and the number of such calls before it

METADATA_OPERATORS = {"_assert_tensor_metadata"}
# They take only a tensor's shape, type or device.
ALLOCATION_OPERATORS = {
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
}
RESHAPE_OPERATORS = {
    "view",
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "contiguous",
    "alias",
    "slice",
    "to",
    "type_as",
}
MATRIX_TRANSPOSES = [("t", []), ("numpy_T", []), ("transpose", [0, 1]), ("transpose", [1, 0]), ("permute", [1, 0])]
HINTS = {
    "detach": "set requires_grad=False on the parameters before it instead",
    "wrap_with_set_grad_enabled": "in place of torch.no_grad() in forward, set requires_grad=False on the parameters",
}


def _get_operator_name(node: FxNode) -> str:
    """Without the overload, and without the underscore of an in-place form."""
    return node.target.__name__.split(".")[0].removesuffix("_")


def _get_module_path(node: FxNode) -> tuple[str, str]:
    """The path and the qualified class name of the innermost module that made the call."""
    stack = node.meta.get("nn_module_stack") or {"": ("", "")}
    return list(stack.values())[-1]


def _get_shape(node: FxNode) -> tuple[int, ...]:
    value = node.meta.get("val")
    return tuple(getattr(value[0] if isinstance(value, tuple | list) else value, "shape", ()))


def _get_call_keys(program: torch.export.ExportedProgram) -> dict[FxNode, CallKey]:
    """Keys that identify a call in every capture of a module."""
    counts: Counter[tuple[str, str]] = Counter()
    keys = {}
    for node in program.graph.nodes:
        if node.op == "call_function":
            name = _get_operator_name(node)
            # A slice of a whole axis leaves no node, so slices are counted by axis and start.
            kind = _get_module_path(node)[0], f"{name}{node.args[1:3] if name == 'slice' else ''}"
            keys[node] = (*kind, counts[kind])
            counts[kind] += 1
    return keys


def find_computed_calls(program: torch.export.ExportedProgram, other: torch.export.ExportedProgram) -> set[CallKey]:
    """The calls whose arguments differ between captures at two spatial sizes."""

    def get_settings(capture: torch.export.ExportedProgram) -> dict[CallKey, object]:
        keys = _get_call_keys(capture)
        return {key: torch.fx.node.map_arg((node.args, node.kwargs), lambda _: None) for node, key in keys.items()}

    other_settings = get_settings(other)
    return {key for key, settings in get_settings(program).items() if other_settings.get(key, settings) != settings}


def _flatten_arguments(arguments: dict[str, Argument]) -> list[Argument]:
    return [item for value in arguments.values() for item in (value if isinstance(value, list) else [value])]


class ProgramConverter:
    """Each tensor becomes a constant, a view of a graph node, or a description of random numbers."""

    def __init__(
        self,
        program: torch.export.ExportedProgram,
        module: torch.nn.Module,
        state: dict[str, StateTensor],
        get_computed_calls: Callable[[], set[CallKey]],
    ) -> None:
        self.get_computed_calls = get_computed_calls
        self.call_keys = _get_call_keys(program)
        self.program = program
        self.state = state
        self.is_module_training = module.training
        self.builder = GraphBuilder()
        self.batch_size = 0
        self.values: dict[FxNode, Argument] = {}
        self.positions = {node: index for index, node in enumerate(program.graph.nodes)}
        self.aliases: dict[FxNode, list[FxNode]] = {}  # the tensors so far that share each one's memory

    def convert_program(self) -> Node:
        """The output node."""
        *nodes, output_node = self.program.graph.nodes
        specs = {spec.arg.name: spec for spec in self.program.graph_signature.input_specs}
        for node in nodes:
            self.aliases[node] = [node]
            if node.op == "placeholder":
                self.values[node] = self._convert_placeholder(node, specs[node.name].target)
            elif node.op == "call_function":
                self.values[node] = self._convert_described_call(node)
        outputs = [self.values.get(node) for node in output_node.args[0] if node is not None]
        if len(outputs) != 1:
            raise FastconvError(f"it returns {len(outputs)} tensors, and a model must have one output")
        self.builder.scope = "output"
        if not isinstance(outputs[0], View) or (result := self.builder.materialize_view(outputs[0])).layer is None:
            raise FastconvError("it has no layer between its input and its output")
        return result

    def _convert_placeholder(self, node: FxNode, key: str | None) -> View | Constant:
        if key is None:
            self.batch_size, *shape = _get_shape(node)
            return View.from_node(Input(tuple(shape)))
        if key in self.state:
            return Constant(self.state[key].value, self.state[key])
        return Constant(convert_to_array(self.program.constants[key]))

    def _convert_described_call(self, node: FxNode) -> Argument:
        name = _get_operator_name(node)
        path, class_name = _get_module_path(node)
        description = f"{name} in {f'module {path!r}' if path else 'the forward method'}"
        description += f" ({class_name.rpartition('.')[2]})" if class_name else ""
        self.builder.scope = path if path and class_name.startswith("torch.nn.") else f"{path}.{name}".removeprefix(".")
        try:
            return self._convert_call(node, name, description)
        except FastconvError as error:
            raise type(error)(f"{description}: {error}") from None

    def _convert_call(self, node: FxNode, name: str, description: str) -> Argument:
        if node.target is operator.getitem:
            source, index = node.args
            self._add_alias(node, source)
            if index >= len(self.values[source]):
                raise FastconvError(f"output {index} of {_get_operator_name(source)} is not supported")
            return self.values[source][index]
        if not isinstance(node.target, torch._ops.OpOverload):
            raise FastconvError(f"it is not supported; {HINTS.get(name, 'it is not a plain tensor operator')}")
        if name in METADATA_OPERATORS:
            return None
        arguments = self._bind_arguments(node)
        self._track_aliases(node)
        operands = _flatten_arguments(arguments)
        if torch.Tag.nondeterministic_seeded in node.target.tags and name not in CONVERTERS:
            return _describe_random(name, arguments, _get_shape(node))
        if name in ALLOCATION_OPERATORS:
            return Constant(np.full(_get_shape(node), arguments.get("fill_value", "ones" in name), np.float32))
        if not any(isinstance(operand, View) for operand in operands) or name in ("to", "type_as", "expand_as"):
            first, second, *_ = *operands, None, None
            if isinstance(first, Uniform | BernoulliMask):
                return transform_random(name, first, second)
            if not isinstance(first, View):
                return self._fold_constants(node, name, operands)
        if name not in CONVERTERS:
            raise FastconvError("it has no equivalent layer" + (f"; {HINTS[name]}" if name in HINTS else ""))
        settings = _get_shape(node), self.batch_size, self.state, self.is_module_training
        call = Call(
            self.builder,
            name,
            description,
            arguments,
            *settings,
            lambda: self.call_keys[node] in self.get_computed_calls(),
        )
        return CONVERTERS[name](call)

    def _bind_arguments(self, node: FxNode) -> dict[str, Argument]:
        """All the operator's arguments by name, with the defaults."""
        parameters = node.target._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False)) | node.kwargs
        arguments = {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}
        return {
            name: [self._resolve_argument(item) for item in value]
            if isinstance(value, tuple | list)
            else self._resolve_argument(value)
            for name, value in arguments.items()
        }

    def _resolve_argument(self, value: object) -> Argument:
        return self.values[value] if isinstance(value, torch.fx.Node) else value

    def _add_alias(self, node: FxNode, source: FxNode) -> None:
        self.aliases[node] = self.aliases[source]
        self.aliases[node].append(node)

    def _track_aliases(self, node: FxNode) -> None:
        """Layers make new tensors, so an in-place result must be read only as that call's output."""
        schema = node.target._schema
        if not node.args or not isinstance(source := node.args[0], torch.fx.Node) or not schema.arguments[0].alias_info:
            return
        if schema.arguments[0].alias_info.is_write:
            users = (user for alias in self.aliases[source] for user in alias.users)
            if any(self.positions[user] > self.positions[node] for user in users):
                raise FastconvError("it changes a tensor in place that is also read through another view or slice")
        self._add_alias(node, source)

    def _fold_constants(self, node: FxNode, name: str, operands: list[Argument]) -> Constant | list[Constant] | None:
        first = operands[0] if operands else None
        if isinstance(first, Constant) and (state := first.state):
            array = first.array
            if node.target._schema.is_mutable:
                if state.keys[0].endswith("num_batches_tracked"):
                    return None
                raise FastconvError(f"it changes {state.keys[0]!r} in place, which is not supported")
            if array.ndim == 2 and (name, operands[1:]) in MATRIX_TRANSPOSES:
                return Constant(array.T, state)
            if name in RESHAPE_OPERATORS and array.flags.c_contiguous and array.size == np.prod(_get_shape(node)):
                return Constant(array.reshape(_get_shape(node)), state)
        states = [operand.state for operand in operands if isinstance(operand, Constant) and operand.state]
        if parameters := [state.keys[0] for state in states if state.is_trainable]:
            raise FastconvError(
                f"computing on the parameter {parameters[0]!r} is not supported: a layer must use it as it is"
            )
        if any(isinstance(operand, Uniform | BernoulliMask) for operand in operands):
            raise FastconvError(RANDOM_NUMBERS_MESSAGE)

        def convert_to_tensor(source: FxNode) -> torch.Tensor:
            value = self.values[source]
            dtype = source.meta["val"].dtype
            return (
                torch.tensor(value.array).to(dtype)
                if isinstance(value, Constant)
                else torch.empty(_get_shape(source), dtype=dtype)
            )

        arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), convert_to_tensor)
        result = node.target(*arguments, **keywords)
        if isinstance(result, tuple | list):
            return [Constant(convert_to_array(tensor)) for tensor in result]
        return Constant(convert_to_array(result))


def _describe_random(name: str, arguments: dict[str, Argument], shape: tuple[int, ...]) -> Uniform | BernoulliMask:
    if name == "rand":
        return Uniform(shape)
    if name == "bernoulli" and isinstance(arguments.get("p"), int | float):
        return BernoulliMask(shape, arguments["p"])
    raise FastconvError(RANDOM_NUMBERS_MESSAGE)
