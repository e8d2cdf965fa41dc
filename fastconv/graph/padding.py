"""Padding that copies the image's own pixels, in PyTorch's modes."""

from collections.abc import Sequence

import numpy as np

from fastconv.errors import ShapeError
from fastconv.graph.axis_map import AxisMap, emit_onnx_axis_maps, make_selection
from fastconv.graph.onnx_writer import OnnxOperands, OnnxWriter
from fastconv.graph.window import Margins

COPYING_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # with NumPy's and ONNX's names


def check_margins(mode: str, sizes: Sequence[int], margins: Margins) -> None:
    for size, margin in zip(sizes, margins, strict=True):
        max_margin = {"reflect": size - 1, "circular": size}.get(mode, max(margin))
        if max(margin) > max_margin:
            raise ShapeError(f"{mode} padding of {size} positions can add at most {max_margin}, not {max(margin)}")


def make_padding_maps(mode: str, sizes: Sequence[int], margins: Margins) -> tuple[AxisMap, ...]:
    return tuple(
        make_selection(size, np.pad(np.arange(size), margin, COPYING_MODES[mode]))  # type: ignore[call-overload]
        for size, margin in zip(sizes, margins, strict=True)
    )


def emit_onnx_padding(writer: OnnxWriter, operands: OnnxOperands, mode: str, margins: Margins) -> str:
    if mode == "circular":  # Pad has it only from opset 19
        return emit_onnx_axis_maps(writer, operands.input, make_padding_maps(mode, operands.input_shape[1:], margins))
    return writer.add_pad(operands.input, margins, mode=COPYING_MODES[mode])
