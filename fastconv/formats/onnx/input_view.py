"""The input of an ONNX model before its first layer."""

from dataclasses import dataclass, replace

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.importing.pointwise import align_constant
from fastconv.formats.importing.views import Array, View, make_flat_indices
from fastconv.graph import Input, Preprocessing, Shape


def is_single_row_series(view: View) -> bool:
    """TensorFlow runs its 1-D layers as 2-D ones on (C, 1, T)."""
    return len(view.node.shape) == 2 and view.rank == 3 and view.shape[1] == 1


@dataclass(frozen=True)
class InputView(View):
    """Arithmetic becomes preprocessing, and a reshape or a transpose sets the input shape.

    `scale` and `offset` have a value for each element of the node.
    """

    scale: Array
    offset: Array

    @classmethod
    def from_shape(cls, shape: Shape) -> InputView:
        index = make_flat_indices(shape)
        return cls(Input(shape), index, np.ones(index.size), np.zeros(index.size))

    def apply_affine(self, scale: Array, shift: Array) -> InputView:
        scale = self._flatten_constant(scale)
        return replace(self, scale=self.scale * scale, offset=self.offset * scale + self._flatten_constant(shift))

    def _flatten_constant(self, constant: Array) -> Array:
        """Broadcast `constant` against the tensor, in the node's element order."""
        values = np.empty(self.index.size)
        values[self.index] = align_constant(constant, self)
        return values

    def finalize(self, is_channels_last: bool) -> tuple[View, Preprocessing]:
        """Fix the graph's input node and its preprocessing.

        `is_channels_last` says that the tensor as it stands has its channels last, and is transposed further on.
        """
        index = self.index[:, 0] if is_single_row_series(self) else self.index
        if is_channels_last:
            index = np.moveaxis(self.index, -1, 0)
        image = View(self.node, index)
        # With equal sizes, samples would not show their order, so the input keeps the file's.
        is_transposed = (
            index.ndim > 1 and index.shape != self.node.shape and image.reindex(np.moveaxis(index, 0, -1)).is_ordered()
        )
        if 1 < index.ndim <= 3 and (image.is_ordered() or is_transposed):
            source = View.from_node(Input(index.shape), -1 if is_channels_last else 0)
            view = source.reindex(source.index.reshape(self.shape))
            order = index
        else:
            view = View(self.node, self.index)
            order = make_flat_indices(self.node.shape)
        channel_count = view.node.shape[0]
        scale = _collapse_values(self.scale[order], channel_count)
        return view, Preprocessing(scale, _collapse_values(self.offset[order], channel_count))


def _collapse_values(values: Array, channel_count: int) -> float | tuple[float, ...]:
    """One value for each channel, or a scalar if all are equal."""
    rows = values.reshape(channel_count, -1)
    is_uniform = (rows == rows[:, :1]).all(axis=1)
    if not is_uniform.all():
        raise FastconvError(f"a constant that varies within a channel (index {is_uniform.argmin()}) is not supported")
    channel_values = tuple(rows[:, 0].tolist())
    return channel_values[0] if len(set(channel_values)) == 1 else channel_values
