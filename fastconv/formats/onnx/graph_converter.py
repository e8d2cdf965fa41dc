"""Converts a third-party ONNX graph, operator by operator."""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.checkpoint_schema import DYNAMIC_SIZE_NOTE
from fastconv.formats.importing.builder import Constant, GraphBuilder
from fastconv.formats.importing.views import Array, View
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.onnx import pointwise_operators, shape_operators, window_operators  # noqa: F401 (CONVERTERS)
from fastconv.formats.onnx.adaptive_pooling import Probe, make_probe, match_adaptive_pooling
from fastconv.formats.onnx.dependency import onnx
from fastconv.formats.onnx.folding import DYNAMIC_BATCH_SIZE, FOLDABLE_OPERATORS, fold_node
from fastconv.formats.onnx.input_view import InputView
from fastconv.formats.onnx.node_context import CONVERTERS, AttributeValue, BatchForm, NodeContext
from fastconv.graph import Preprocessing, Shape
from fastconv.graph.layer import is_channels_last_input

type Value = View | Constant | Probe

STANDARD_DOMAINS = ("", "ai.onnx")
SHAPE_OPERATORS = {"Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
ARITHMETIC_OPERATORS = {"Add", "Div", "Mul", "Neg", "Sub"}
SIZE_OPERATORS = {
    "Expand",
    "Gather",
    "Pad",
    "Reshape",
    "Resize",
    "Slice",
    "Split",
    "Tile",
    "Upsample",
}  # may take computed sizes
DEFAULT_SPATIAL_SIZE = 224  # of a dynamic height, width or length; a multiple of the usual total stride, 32


def check_operators(graph: onnx.GraphProto) -> None:
    used = {node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}" for node in graph.node}
    if unsupported := sorted(map(repr, used - FOLDABLE_OPERATORS - CONVERTERS.keys())):
        raise FastconvError(f"it uses operators that are not supported: {', '.join(unsupported)}")


def _sort_nodes(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """In topological order, and otherwise in the file's."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    dependencies = {
        index: [producers[name] for name in node.input if name in producers] for index, node in enumerate(nodes)
    }
    sorter = graphlib.TopologicalSorter(dependencies)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        raise FastconvError("it is damaged: its nodes form a cycle") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(index := heapq.heappop(ready))
        ordered.append(nodes[index])
    return ordered


class GraphConverter:
    """Each ONNX tensor becomes a constant, or a view of a graph node."""

    def __init__(self, graph: onnx.GraphProto, opset: int, read_tensor: Callable[[onnx.TensorProto], Array]) -> None:
        self.graph = graph
        self.nodes = _sort_nodes(list(graph.node))
        self.opset = opset
        self.read_tensor = read_tensor
        self.builder = GraphBuilder()
        self.batch_size = DYNAMIC_BATCH_SIZE
        self.preprocessing = Preprocessing()
        self.is_channels_last = False
        self.has_default_size = False
        self.values: dict[str, Value] = {
            tensor.name: Constant(read_tensor(tensor), tensor.name) for tensor in graph.initializer
        }
        self.shape_derived_names: set[str] = set()  # of constants that may hold the batch size: valid only as sizes
        self.batch_forms: dict[str, BatchForm] = {}
        self.consumers: dict[str, list[str]] = defaultdict(list)  # the operators that read each tensor's values
        for node in graph.node:
            for name in node.input if node.op_type != "Shape" else ():
                self.consumers[name].append(node.op_type)
        for output in graph.output:
            self.consumers[output.name].append("output")

    def convert_graph(self, input_shape: Shape | None) -> ModelSpec:
        """`input_shape`, channels first, gives the sizes that the file leaves dynamic."""
        inputs = [value_info for value_info in self.graph.input if value_info.name not in self.values]
        if len(inputs) != 1:
            names = [value_info.name for value_info in inputs]
            raise FastconvError(f"it has {len(inputs)} inputs, {names!r:.200}, and a model must have one")
        self._convert_input(inputs[0], input_shape)
        for node in self.nodes:
            self._convert_described_node(node)
        if len(self.graph.output) != 1:
            raise FastconvError(f"it has {len(self.graph.output)} outputs, and a model must have one")
        output = self._get_value(self.graph.output[0].name)
        if isinstance(output, Probe):
            raise FastconvError("GatherND is supported only as part of adaptive average pooling")
        if not isinstance(output, View) or output.node.layer is None:
            operator_names = ", ".join(sorted({node.op_type for node in self.nodes}))
            raise FastconvError(f"it has no layer between its input and its output, only {operator_names}")
        is_image = self.is_channels_last and output.rank > 1 and output.has_channels_at(output.rank - 1)
        result = self.builder.materialize_view(output, output.rank - 1 if is_image else 0)
        notes = {DYNAMIC_SIZE_NOTE: True} if self.has_default_size else {}
        return ModelSpec(self.builder.build_graph(result), self.preprocessing, notes=notes)

    def _convert_input(self, value_info: onnx.ValueInfoProto, input_shape: Shape | None) -> None:
        tensor = value_info.type.tensor_type
        if tensor.elem_type != onnx.TensorProto.FLOAT and set(self.consumers[value_info.name]) != {"Cast"}:
            raise FastconvError(f"its input type {onnx.TensorProto.DataType.Name(tensor.elem_type)} is not supported")
        batch_size, *sizes = [max(0, dimension.dim_value) for dimension in tensor.shape.dim] or [0]  # 0 where dynamic
        is_empty = any(
            dimension.HasField("dim_value") and not dimension.dim_value for dimension in tensor.shape.dim[1:]
        )
        if is_empty or not 1 <= len(sizes) <= 3 or not (sizes[0] or sizes[-1] or input_shape):
            shape = [dimension.dim_value or dimension.dim_param or "?" for dimension in tensor.shape.dim]
            raise FastconvError(
                f"its input shape {shape} is not supported: a sample needs one to three axes, and fixed channels"
            )
        if batch_size:
            self.batch_size = batch_size
        if not all(sizes):
            given = input_shape or (DEFAULT_SPATIAL_SIZE,) * len(sizes)
            if len(given) != len(sizes):
                raise FastconvError(f"input_shape={input_shape} must have {len(sizes)} sizes, as its samples do")
            self.is_channels_last = not sizes[0] and bool(sizes[-1])
            given = (*given[1:], given[0]) if self.is_channels_last else given
            self.has_default_size = input_shape is None
            sizes = [size or given_size for size, given_size in zip(sizes, given, strict=True)]
        self.values[value_info.name] = InputView.from_shape(tuple(sizes))

    def _get_value(self, name: str) -> Value:
        if name not in self.values:
            raise FastconvError(f"it is damaged: the tensor {name!r:.80} is never defined")
        return self.values[name]

    def _convert_described_node(self, node: onnx.NodeProto) -> None:
        description = f"{node.op_type} {node.name or ', '.join(node.output)!r:.80}"
        try:
            outputs = self._convert_node(node, description)
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            hint = f"; its dynamic sizes were taken as {DEFAULT_SPATIAL_SIZE}, and input_shape= or --shape gives others"
            message = str(error) if isinstance(error, FastconvError) else f"it is malformed ({error!r:.200})"
            error_type = type(error) if isinstance(error, FastconvError) else FastconvError
            raise error_type(f"{description}: {message}{hint * self.has_default_size}") from None
        self.values.update(zip(node.output, outputs, strict=False))
        if extra_outputs := [name for name in node.output[len(outputs) :] if name and self.consumers[name]]:
            raise FastconvError(f"{node.op_type}: its additional output {extra_outputs[0]!r:.80} is not supported")

    def _finalize_input(self, name: str, view: InputView, operator: str) -> None:
        # Keras pads, or normalises, before it transposes.
        is_untransposed = view.rank == len(view.node.shape) > 1 and view.is_ordered() and view.shape == view.node.shape
        has_transpose = any(node.op_type == "Transpose" for node in self.nodes)
        looks_channels_last = self.is_channels_last or (has_transpose and is_channels_last_input(view.shape))
        reads_channels_first = operator.startswith(("Conv", "Global", "BatchNorm")) or operator.endswith("Pool")
        finalized, self.preprocessing = view.finalize(
            is_untransposed and looks_channels_last and not reads_channels_first
        )
        self.values[name] = finalized
        old_shape = view.node.shape
        self.is_channels_last = finalized.node.shape == (old_shape[-1], *old_shape[:-1]) != old_shape

    def _convert_node(self, node: onnx.NodeProto, description: str) -> Sequence[Value]:
        operator = node.op_type
        for name in filter(None, node.input):
            value = self._get_value(name)
            is_preprocessing = operator in SHAPE_OPERATORS | ARITHMETIC_OPERATORS and len(self.consumers[name]) == 1
            if isinstance(value, InputView) and not is_preprocessing and operator != "Shape":
                self._finalize_input(name, value, operator)
        attributes = {attribute.name: self._read_attribute(attribute) for attribute in node.attribute}
        if operator == "Shape":
            return [self._fold_shape(node, attributes)]
        values = [self.values[name] if name else None for name in node.input]
        first = values[0] if values else None
        if (
            operator == "Transpose"
            and "GatherND" in self.consumers[node.output[0]]
            and isinstance(first, View)
            and first.rank == 3
        ):
            values[0] = make_probe(first)
        inputs = [value for value in values if not isinstance(value, Probe)]
        if len(inputs) < len(values):
            return self._fold_probes(node, values, attributes)
        if not any(isinstance(value, View) for value in inputs):
            return self._fold_constants(node, attributes)
        if operator not in CONVERTERS:
            raise FastconvError(f"it is supported only on constants, not on the inputs {list(node.input)!r:.200}")
        if operator not in SIZE_OPERATORS and (names := sorted(self.shape_derived_names.intersection(node.input))):
            raise FastconvError(f"its input {names[0]!r:.80} is computed from a tensor's shape, which is not supported")
        view_names = [name for name in node.input if isinstance(self.values.get(name), View)]
        context = NodeContext(
            builder=self.builder,
            operator=operator,
            description=description,
            inputs=inputs,
            output_count=len(node.output),
            attributes=attributes,
            opset=self.opset,
            batch_size=self.batch_size,
            consumers=self.consumers[node.output[0]],
            has_computed_sizes=not self.shape_derived_names.isdisjoint(node.input),
            input_form=self.batch_forms.get(node.input[0], BatchForm.FIRST_AXIS),
            is_sole_consumer=all(len(self.consumers[name]) == 1 for name in view_names),
        )
        outputs = CONVERTERS[operator](context)
        self.batch_forms[node.output[0]] = context.output_form
        if context.attributes:
            raise FastconvError(f"its attributes {sorted(context.attributes)} are not supported")
        return outputs if isinstance(outputs, list) else [outputs]

    def _read_attribute(self, attribute: onnx.AttributeProto) -> AttributeValue:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self.read_tensor(value)
        return value.decode() if isinstance(value, bytes) else value

    def _fold_shape(self, node: onnx.NodeProto, attributes: dict[str, AttributeValue]) -> Constant:
        self.shape_derived_names.add(node.output[0])
        value = self.values[node.input[0]]
        shape = (self.batch_size, *value.shape) if isinstance(value, View) else value.array.shape
        return Constant(np.array(shape, np.int64)[attributes.get("start") : attributes.get("end")])

    def _fold_probes(
        self, node: onnx.NodeProto, values: list[Value | None], attributes: dict[str, AttributeValue]
    ) -> list[Value]:
        probe, *others = (value for value in values if isinstance(value, Probe))
        has_other_source = any(isinstance(value, View) for value in values) or any(
            other.source is not probe.source for other in others
        )
        if node.op_type not in FOLDABLE_OPERATORS or has_other_source:
            raise FastconvError("it follows a GatherND, which is supported only as part of adaptive average pooling")
        inputs = {
            name: value.array
            for name, value in zip(node.input, values, strict=True)
            if isinstance(value, Constant | Probe)
        }
        arrays = fold_node(node, inputs, attributes, self.opset)
        return [match_adaptive_pooling(self.builder, probe._replace(array=array)) for array in arrays]

    def _fold_constants(self, node: onnx.NodeProto, attributes: dict[str, AttributeValue]) -> list[Constant]:
        inputs = {name: value.array for name in node.input if isinstance(value := self.values.get(name), Constant)}
        if self.shape_derived_names.intersection(inputs):
            self.shape_derived_names.update(node.output)
        arrays = fold_node(node, inputs, attributes, self.opset)
        return [Constant(array, name) for array, name in zip(arrays, node.output, strict=True)]
