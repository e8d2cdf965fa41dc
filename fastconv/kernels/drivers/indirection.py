"""Indirection buffers: the tables of offsets through which the microkernels address their operands.

Each function writes a table at `cursor`, and returns the table and the cursor after it.
"""

from fastconv.microkernels.definition import IndexPointer
from fastconv.runtime.jit import jit_internal
from fastconv.runtime.pointers import offset_pointer

OFFSET_BYTES = 8


@jit_internal
def append_offsets(cursor: IndexPointer, count: int, stride: int) -> tuple[IndexPointer, IndexPointer]:
    for i in range(count):
        cursor[i] = i * stride
    return cursor, offset_pointer(cursor, count)


@jit_internal
def append_offsets_3d(
    cursor: IndexPointer, shape: tuple[int, int, int], strides: tuple[int, int, int]
) -> tuple[IndexPointer, IndexPointer]:
    """The offset of every element of `shape`, in row-major order."""
    index = 0
    for i in range(shape[0]):
        for j in range(shape[1]):
            for k in range(shape[2]):
                cursor[index + k] = i * strides[0] + j * strides[1] + k * strides[2]
            index += shape[2]
    return cursor, offset_pointer(cursor, index)


@jit_internal
def append_lane_counts(
    cursor: IndexPointer, row_count: int, vectors_per_row: int, width: int, lanes: int
) -> tuple[IndexPointer, IndexPointer]:
    """For each vector of each row of `width` elements, the elements left in the row: the mask of a GEMM's store."""
    for row in range(row_count):
        for vector in range(vectors_per_row):
            cursor[row * vectors_per_row + vector] = width - vector * lanes
    return cursor, offset_pointer(cursor, row_count * vectors_per_row)
