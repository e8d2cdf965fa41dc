"""The compiler's output: the microkernel calls of one step, in order, on buffers that have no addresses yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastconv.microkernels.definition import Microkernel
from fastconv.runtime.cpu import LANES, NOMINAL_CORE_COUNT
from fastconv.runtime.integers import ceil_div, round_up

type Offsets = NDArray[np.int64]  # an indirection buffer, in elements
type Argument = Ref | NDArray[np.generic] | float | tuple[Argument, ...]  # an array is a constant of the plan
CALL_CYCLES = 60
DEFERRABLE_STAGES = {"prepare", "weight gradient", "update"}  # off the path from the samples to the loss and back


class MemorySpace(IntEnum):
    """The execution plan owns the first three; its caller binds the others to arrays."""

    ARENA = 0
    WORKER = 1
    CONSTANTS = 2
    WEIGHTS = 3
    FIRST_MOMENT = 4
    SECOND_MOMENT = 5
    GRADIENT = 6
    SAMPLES = 7
    TARGETS = 8
    SAMPLE_INDICES = 9
    RANDOM_KEYS = 10
    SAMPLE_WEIGHTS = 11
    SCHEDULE = 12
    RESULTS = 13


SPACE_COUNT = len(MemorySpace)


@dataclass(eq=False)
class Buffer:
    """`size` elements, or that many for each micro-batch or shard. Unless it is persistent, others reuse its memory.

    `port` is the index of the graph's input (SAMPLES) or output (TARGETS, RESULTS) that an external buffer belongs to.
    """

    size: int
    space: MemorySpace = MemorySpace.ARENA
    is_per_micro_batch: bool = False
    is_persistent: bool = False
    itemsize: int = 4
    port: int = 0
    is_per_shard: bool = False


class Ref(NamedTuple):
    """A pointer into a buffer. In a call for the whole batch, it points into the first copy."""

    buffer: Buffer
    offset: int = 0

    def advance(self, element_count: int) -> Ref:
        return Ref(self.buffer, self.offset + int(element_count))


class Label(NamedTuple):
    """A row of the profile."""

    layer: str
    stage: str


class Link(Enum):
    """How a call relates to those just before it, with which the scheduler then splits it."""

    SAME_ITEMS = auto()  # each work item needs only the same item of those calls
    INDEPENDENT = auto()  # it needs none of them, and writes other elements


@dataclass(eq=False)
class Call:
    """`cycles` (an estimate) and `flops` cover all `item_count` work items of one micro-batch."""

    kernel: Microkernel
    arguments: tuple[Argument, ...]
    item_count: int
    cycles: float
    flops: float
    label: Label
    is_per_micro_batch: bool
    is_splittable: bool
    link: Link | None

    @property
    def is_deferrable(self) -> bool:
        return self.label.stage in DEFERRABLE_STAGES


@dataclass
class ParallelTasks:
    """Independent sequences of calls for the whole batch. If `is_linked`, also independent of those just before."""

    tasks: list[list[Call]] = field(default_factory=list)
    is_linked: bool = False


class AllReduce(NamedTuple):
    """A return to Python, which sums a whole buffer over the processes of a run."""

    ref: Ref


type Instruction = Call | ParallelTasks | AllReduce


def make_offsets(*axes: Offsets | tuple[int, int]) -> Offsets:
    """Every sum of one offset from each axis, the last axis fastest. An axis is an array or (count, stride)."""
    offsets = np.zeros(1, np.int64)
    for axis in axes:
        steps = np.arange(axis[0]) * axis[1] if isinstance(axis, tuple) else axis
        offsets = (offsets[:, None] + steps).ravel()
    return offsets


def count_vectors(size: int) -> int:
    return ceil_div(size, LANES)


def round_up_to_lanes(size: int) -> int:
    return round_up(size, LANES)


class Program:
    """A batch is `micro_batch_count` micro-batches of `micro_batch_size` slots, each with one sample or none.

    A shard is a range of micro-batches that one task runs in order, and that share their partial gradients.
    `prepack` derives buffers from the weights, and runs before `step` whenever they have changed.
    """

    def __init__(self, micro_batch_count: int, micro_batch_size: int) -> None:
        self.micro_batch_count = micro_batch_count
        self.micro_batch_size = micro_batch_size
        self.shard_count = min(micro_batch_count, NOMINAL_CORE_COUNT)
        self.prepack: list[Instruction] = []
        self.step: list[Instruction] = []
        self.postponed: list[Instruction] = []  # joins `step` at its next whole-batch call, so as not to end a task
        self.label = Label("", "")
        self._destination: list[Instruction] | list[Call] = self.step
        self._is_per_micro_batch = True

    @property
    def slot_count(self) -> int:
        return self.micro_batch_count * self.micro_batch_size

    def emit(
        self,
        kernel: Microkernel,
        *arguments: Argument,
        item_count: int,
        cycles: float,
        flops: float = 0,
        is_splittable: bool = True,
        link: Link | None = None,
    ) -> None:
        if item_count:
            flags = self._is_per_micro_batch, is_splittable, link
            self._destination.append(
                Call(kernel, arguments, item_count, cycles + CALL_CYCLES, flops, self.label, *flags)
            )

    def set_stage(self, stage: str) -> None:
        """Name the pass that the next calls belong to in the profile."""
        self.label = Label(self.label.layer, stage)

    def allocate_temporary(self, size: int) -> Ref:
        """Uninitialised memory, for each micro-batch or within `whole_batch` once. A vector may reach past its end."""
        return Ref(Buffer(round_up_to_lanes(size) + LANES, is_per_micro_batch=self._is_per_micro_batch))

    def allocate_per_shard(self, size: int) -> Ref:
        """Uninitialised memory that a shard's micro-batches share."""
        return Ref(Buffer(round_up_to_lanes(size) + LANES, is_per_shard=True))

    def allocate_scratch(self, size: int) -> Ref:
        """Memory private to the worker, for one call or one of the ParallelTasks."""
        return Ref(Buffer(round_up_to_lanes(size) + LANES, MemorySpace.WORKER))

    def allocate_persistent(self, size: int, itemsize: int = 4) -> Ref:
        """Memory for the whole batch that starts at zero and keeps its values between steps."""
        return Ref(Buffer(round_up_to_lanes(size) + LANES, is_persistent=True, itemsize=itemsize))

    @contextmanager
    def whole_batch(self, destination: list[Instruction] | list[Call] | None = None) -> Iterator[None]:
        """Emit calls that run once for the whole batch, here or at the end of `destination`."""
        previous = self._destination, self._is_per_micro_batch
        if destination is not None:
            self._destination = destination
        elif self._destination is self.step:
            self.flush_postponed()
        self._is_per_micro_batch = False
        yield
        self._destination, self._is_per_micro_batch = previous

    @contextmanager
    def independent_calls(self) -> Iterator[None]:
        """The calls of this block can run in any order. They are all for a micro-batch, or all for the whole batch."""
        destination = self._destination
        start = len(destination)
        postponed = list(self.postponed)
        yield
        for call in [call for call in destination[start:] if call not in postponed][1:]:
            assert isinstance(call, Call)
            call.link = Link.INDEPENDENT

    def flush_postponed(self) -> None:
        self.step += self.postponed
        self.postponed.clear()

    @contextmanager
    def prepacking(self) -> Iterator[None]:
        """Emit calls into `prepack`."""
        label = self.label
        self.set_stage("prepare")
        with self.whole_batch(self.prepack):
            yield
        self.label = label

    def count_copies(self, buffer: Buffer) -> int:
        return self.micro_batch_count if buffer.is_per_micro_batch else self.shard_count if buffer.is_per_shard else 1

    def count_repeats(self, call: Call) -> int:
        return self.micro_batch_count if call.is_per_micro_batch else 1

    def estimate_cycles(self, with_prepack: bool) -> float:
        """For one step on one core."""
        instructions = self.prepack + self.step if with_prepack else self.step
        return sum(call.cycles * self.count_repeats(call) for call in iterate_calls(instructions))


def iterate_calls(instructions: list[Instruction]) -> Iterator[Call]:
    for instruction in instructions:
        if isinstance(instruction, Call):
            yield instruction
        elif isinstance(instruction, ParallelTasks):
            yield from (call for task in instruction.tasks for call in task)
