"""A foreign tensor as a view of a graph node.

Other libraries reshape and transpose freely, and mostly undo it again. So each tensor records the index of each of its
elements in a node. A reshape, transpose or repeat changes only the indices, and costs a layer only if it remains.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastconv.errors import FastconvError, LimitError
from fastconv.graph import Node, Shape

type Array = NDArray[Any]

MAX_VALUES = 2**26  # in one sample of a tensor


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_VALUES:
        raise LimitError(f"a tensor of shape {tuple(shape)} has more than {MAX_VALUES:,} values")


def make_flat_indices(shape: Shape) -> Array:
    check_size(shape)
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def get_sample_axis(axis: int, rank: int) -> int:
    """Convert an axis of a batch to an axis of one sample, which has `rank` dimensions."""
    if not 0 < axis <= rank and not -rank <= axis < 0:
        raise FastconvError(f"axis={axis} is not supported: it must lie within a sample")
    return axis % (rank + 1) - 1


def collapse_uniform_axes(array: Array) -> Array:
    """`array` with size 1 along each axis that it does not vary on."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array


@dataclass(frozen=True)
class View:
    """`index` has the shape of one sample of the tensor, and gives each element's flat index in `node`.

    The methods' axes and shapes are those of the batch, as the other libraries give them.
    """

    node: Node
    index: Array

    @staticmethod
    def from_node(node: Node, channel_axis: int = 0) -> View:
        """The node with its channels at `channel_axis` of a sample."""
        return View(node, np.moveaxis(make_flat_indices(node.shape), 0, channel_axis))

    @property
    def shape(self) -> Shape:
        return self.index.shape

    @property
    def rank(self) -> int:
        return self.index.ndim

    @property
    def has_repeats(self) -> bool:
        return self.index.size != math.prod(self.node.shape)

    def is_ordered(self, channel_axis: int = 0) -> bool:
        """Whether the elements are the node's, in its order, once `channel_axis` of a sample is moved to the front."""
        index = np.moveaxis(self.index, channel_axis, 0) if channel_axis else self.index
        return not self.has_repeats and bool((np.diff(index.ravel()) == 1).all())

    def has_channels_at(self, axis: int) -> bool:
        """Whether `axis` of a sample runs over the node's channels, and the other axes over its pixels in order."""
        return self.shape[axis] == self.node.shape[0] and self.is_ordered(axis)

    def find_channel_axis(self) -> int:
        """The last axis of a sample if the channels are there, and otherwise the first."""
        last_axis = max(0, self.rank - 1)
        if not last_axis or self.has_channels_at(0):
            return 0
        channels = self.index[(0,) * last_axis] // math.prod(self.node.shape[1:])
        return last_axis if np.array_equal(channels, np.arange(self.node.shape[0])) else 0

    def reindex(self, index: Array) -> Self:
        return replace(self, index=np.asarray(index))

    def reshape(self, shape: Sequence[int], batch_size: int) -> Self:
        keeps_batch_axis = bool(shape) and (
            shape[0] == batch_size or (shape[0] == -1 and math.prod(shape[1:]) == self.index.size)
        )
        if not keeps_batch_axis:
            raise FastconvError(f"shape={list(shape)} is not supported: the first axis must stay the batch")
        return self.reindex(self.index.reshape(shape[1:]))

    def transpose(self, permutation: Sequence[int]) -> Self:
        if permutation[0] % (self.rank + 1):
            raise FastconvError(f"the permutation {list(permutation)} is not supported: the batch must stay first")
        return self.reindex(self.index.transpose([get_sample_axis(axis, self.rank) for axis in permutation[1:]]))

    def squeeze(self, axes: Sequence[int]) -> Self:
        return self.reindex(self.index.squeeze(tuple(get_sample_axis(axis, self.rank) for axis in axes)))

    def unsqueeze(self, axes: Sequence[int]) -> Self:
        rank = self.rank + len(axes)
        return self.reindex(np.expand_dims(self.index, tuple(get_sample_axis(axis, rank) for axis in axes)))

    def tile(self, repeats: Sequence[int]) -> Self:
        if len(repeats) != self.rank + 1 or repeats[0] != 1:
            raise FastconvError(f"repeats={list(repeats)} is not supported: the batch must stay as it is")
        check_size([size * count for size, count in zip(self.shape, repeats[1:], strict=True)])
        return self.reindex(np.tile(self.index, repeats[1:]))

    def expand(self, shape: Sequence[int], batch_size: int) -> Self:
        """Broadcast to `shape`, in which 1 or -1 keeps a size."""
        sizes = [1] * (self.rank + 1 - len(shape)) + list(shape)
        old_sizes = (batch_size, *self.shape, *[1] * len(sizes))
        return self.tile([1 if new in (-1, old) else new for new, old in zip(sizes, old_sizes, strict=False)])
