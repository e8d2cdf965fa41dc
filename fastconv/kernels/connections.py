"""Parsing a convolution's `connections` argument."""

import numpy as np
from numba import types
from numba.extending import overload

from fastconv.kernels.arrays import as_contiguous, is_none_type
from fastconv.kernels.errors import ArgumentError
from fastconv.kernels.type_aliases import Array, Connections, Implementation
from fastconv.runtime.type_aliases import NumbaType


def parse_connections(connections: Connections, out_channels: int, in_channels: int) -> Array:
    """The connection table as contiguous booleans, or None for None. The caller validates its shape."""
    if connections is None:
        return None
    if getattr(connections, "dtype", None) == np.bool_:
        return as_contiguous(connections, np.bool_)
    rows = [np.asarray(list(row)) for row in connections]
    if all(row.dtype == np.bool_ and row.shape == (in_channels,) for row in rows):
        return np.array(rows, np.bool_)
    mask = np.zeros((len(rows), in_channels), np.bool_)
    for index, row in enumerate(rows):
        if len(row) and not _is_index_set(row, in_channels):
            message = "connections[{}] must list distinct input channels in 0..{}, got {}"
            raise ArgumentError(message, index, in_channels - 1, row)
        mask[index, row.astype(int)] = True
    return mask


def _is_index_set(indices: Array, size: int) -> bool:
    """Whether `indices` are distinct integers in range(size)."""
    is_in_range = indices.dtype.kind in "iu" and indices.min() >= 0 and indices.max() < size
    return is_in_range and len({*indices}) == len(indices)


@overload(parse_connections, strict=False)
def _overload_parse_connections(
    connections: NumbaType, out_channels: NumbaType, in_channels: NumbaType
) -> Implementation:
    if is_none_type(connections) or getattr(connections, "dtype", None) == types.boolean:
        return lambda connections, out_channels, in_channels: as_contiguous(connections, np.bool_)
    type_name = str(connections)

    def raise_error(connections: Connections, out_channels: int, in_channels: int) -> Array:
        if out_channels >= 0:
            message = "in compiled code, connections must be a boolean array of shape {}, got type {}"
            raise ArgumentError(message, (out_channels, in_channels), type_name)
        return np.zeros((out_channels, in_channels), np.bool_)

    return raise_error
