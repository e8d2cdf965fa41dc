"""From a call to the words that the runner reads."""

import functools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np
from numba import types
from numpy.typing import NDArray

from fastconv.compiler.memory_planner import Placement
from fastconv.compiler.program import SPACE_COUNT, Argument, Buffer, Call, MemorySpace, Ref
from fastconv.microkernels.definition import Microkernel, compile_microkernel, get_argument_types
from fastconv.runtime.calls import ADAPTER_ARGUMENT_TYPES, make_decoder
from fastconv.runtime.cpu import CACHE_LINE_BYTES
from fastconv.runtime.integers import round_up
from fastconv.runtime.jit import get_function_address, jit_internal
from fastconv.runtime.memory import allocate_aligned_zeros
from fastconv.runtime.pointers import WordPointer
from fastconv.runtime.type_aliases import NumbaType
from fastconv.runtime.work_queue import CACHE_LINE_STRIDE


def _mangle_type(numba_type: NumbaType) -> str:
    if isinstance(numba_type, types.BaseTuple):
        return f"T{''.join(map(_mangle_type, numba_type))}E"
    if isinstance(numba_type, types.CPointer):
        return f"P{_mangle_type(numba_type.dtype)}"
    return f"{numba_type.name[0]}{numba_type.bitwidth // 8}"


@functools.cache
def _compile_adapter(argument_types: tuple[NumbaType, ...]) -> int:
    """The address of the function that decodes these arguments and calls a microkernel with them."""
    decode_and_call = make_decoder(argument_types)

    def adapt_call(
        kernel: int, words: WordPointer, bases: WordPointer, micro_batch: int, shard: int, start: int, stop: int
    ) -> None:
        decode_and_call(kernel, words, bases, micro_batch, shard, start, stop)

    adapter = jit_internal(adapt_call, "_".join(map(_mangle_type, argument_types)))
    return get_function_address(adapter, ADAPTER_ARGUMENT_TYPES)


@functools.cache
def get_entry_points(kernel: Microkernel) -> tuple[int, int]:
    """The addresses of a microkernel's adapter and of the microkernel, which are compiled or loaded now."""
    return _compile_adapter(get_argument_types(kernel)), compile_microkernel(kernel)


def pack_sections(header_size: int, sections: Mapping[int, Sequence[int] | NDArray[np.int64]]) -> NDArray[np.int64]:
    """A header and then `sections`, each on cache lines of its own. A key is the header's field for the offset."""
    sizes = header_size, *map(len, sections.values())
    *starts, total_size = np.cumsum([round_up(size, CACHE_LINE_STRIDE) for size in sizes])
    words = allocate_aligned_zeros(total_size, np.int64)
    for (field, section), start in zip(sections.items(), starts, strict=True):
        words[field] = start
        words[start : start + len(section)] = section
    return words


class ArgumentEncoder:
    """Collects the arguments of calls as words, and the constant arrays that they point to, each once.

    A pointer is four words: the index of its binding, its offset, and its micro-batch and shard strides.
    """

    def __init__(self, placements: dict[Buffer, Placement]) -> None:
        self.placements = placements
        self.words: list[int] = []
        self.constants = bytearray()
        self._constant_offsets: dict[bytes, int] = {}

    def encode_call(self, call: Call) -> int:
        """Returns the index of the call's first word."""
        start = len(self.words)
        self._encode_arguments(get_argument_types(call.kernel), call.arguments)
        return start

    def _encode_arguments(self, argument_types: tuple[NumbaType, ...], arguments: Iterable[Argument]) -> None:
        for numba_type, argument in zip(argument_types, arguments, strict=True):
            if isinstance(argument, Ref):
                buffer, element_offset = argument
                space, offset, *strides = self.placements[buffer]
                self.words += space + buffer.port * SPACE_COUNT, offset + element_offset * buffer.itemsize, *strides
            elif isinstance(argument, tuple):
                self._encode_arguments(numba_type.types, cast(Iterable[Argument], argument))
            elif isinstance(argument, np.ndarray):
                data = argument.astype(numba_type.dtype.name, copy=False).tobytes()
                self.words += MemorySpace.CONSTANTS, self._intern_constant(data), 0, 0
            elif numba_type is types.float64:
                self.words += struct.unpack("q", struct.pack("d", argument))
            else:
                self.words.append(int(argument))

    def _intern_constant(self, data: bytes) -> int:
        if data not in self._constant_offsets:
            self._constant_offsets[data] = len(self.constants)
            self.constants += data + bytes(-len(data) % CACHE_LINE_BYTES)
        return self._constant_offsets[data]
