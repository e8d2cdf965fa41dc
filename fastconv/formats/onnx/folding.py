"""Evaluates the ONNX operators with which exporters compute shapes and reorder weights."""

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.archive import NamedArrays
from fastconv.formats.importing.views import Array, check_size
from fastconv.formats.onnx.dependency import onnx
from fastconv.formats.onnx.node_context import AttributeValue

DYNAMIC_BATCH_SIZE = 1_000_003  # the placeholder; a prime, so that no product of sizes equals it
FOLDABLE_OPERATORS = {
    *("Cast", "CastLike", "Constant", "ConstantOfShape", "Identity", "Shape"),
    *("Concat", "Expand", "Gather", "GatherND", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
    *("Add", "Ceil", "Div", "Equal", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Sub", "Where"),
    *("Range", "ReduceMean", "ReduceProd"),
}


def fold_node(
    node: onnx.NodeProto, inputs: NamedArrays, attributes: dict[str, AttributeValue], opset: int
) -> list[Array]:
    if node.op_type not in FOLDABLE_OPERATORS:
        raise FastconvError(f"it is not supported when all its inputs, {list(node.input)!r:.200}, are constants")
    if node.op_type == "Constant":
        ((attribute_name, value),) = attributes.items()
        return [np.asarray(value, np.float32 if attribute_name.startswith("value_float") else None)]
    if node.op_type == "Range":
        start, stop, step = (inputs[name].item() for name in node.input)
        stop = 2 if stop == DYNAMIC_BATCH_SIZE else stop  # two samples show the stride between them
        check_size([int((stop - start) / step)])
        return [np.arange(start, stop, step, dtype=inputs[node.input[0]].dtype)]
    if node.op_type in ("ConstantOfShape", "Expand"):
        shape = inputs[node.input[-1]].tolist()
        check_size(shape)
        if node.op_type == "ConstantOfShape":
            return [np.full(shape, np.reshape(attributes.get("value", np.float32(0)), ()))]
    from onnx.reference import ReferenceEvaluator

    # In a graph, because the evaluator would run a bare node at the newest opset.
    input_infos = [onnx.ValueInfoProto(name=name) for name in inputs]
    output_infos = [onnx.ValueInfoProto(name=name) for name in node.output]
    graph = onnx.helper.make_graph([node], "fold", input_infos, output_infos)
    return [np.asarray(output) for output in ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs)]
