"""Collects the runner's timestamps for the profiler."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastconv.compiler.program import Label
from fastconv.executor import runner
from fastconv.runtime.work_queue import CACHE_LINE_STRIDE

MAX_TRACE_EVENTS = 5_000  # the trace keeps the first events of each thread
active_recorders: dict[int, list[Recorder]] = {}  # by thread, the innermost last


class Event(NamedTuple):
    """Times are in ticks. `task` is the index in the task graph, or NO_TASK for a wait."""

    label: Label
    start: int
    end: int
    task: int


class Timestamp(NamedTuple):
    ticks: int
    seconds: float


def _read_timestamp() -> Timestamp:
    return Timestamp(runner.read_ticks(), time.perf_counter())


def get_recorder() -> Recorder | None:
    recorders = active_recorders.get(threading.get_ident())
    return recorders[-1] if recorders else None


class Recorder:
    """`totals` has (work, waits, FLOPs, work of all threads) for each label. Times are in ticks, a thread's average."""

    def __init__(self, max_event_count: int = MAX_TRACE_EVENTS) -> None:
        self._max_event_count = max_event_count
        self.totals: dict[Label, NDArray[np.float64]] = defaultdict(lambda: np.zeros(4))
        self.events: dict[int, list[Event]] = defaultdict(list)  # by worker
        self.start = self._end = _read_timestamp()

    @property
    def seconds_per_tick(self) -> float:
        return (self._end.seconds - self.start.seconds) / max(1, self._end.ticks - self.start.ticks)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Receive all the plans that this thread executes."""
        thread = threading.get_ident()
        active_recorders.setdefault(thread, []).append(self)
        try:
            yield
        finally:
            active_recorders[thread].remove(self)
            if not active_recorders[thread]:
                del active_recorders[thread]

    @contextmanager
    def record(self, words: runner.CommandBuffer, labels: list[Label], flops: NDArray[np.float64]) -> Iterator[None]:
        """Have the runner timestamp the calls of the command buffer `words`."""
        label_count = len(labels)
        event_capacity = max(0, self._max_event_count - max(map(len, self.events.values()), default=0))
        stride = 2 * label_count + 1 + runner.EVENT_SIZE * event_capacity + CACHE_LINE_STRIDE
        profiles = np.zeros((words[runner.WORKER_COUNT], stride), np.int64)
        words[runner.PROFILE] = (profiles.ctypes.data - words.ctypes.data) // 8
        words[runner.PROFILE_STRIDE] = stride
        try:
            yield
        finally:
            words[runner.PROFILE_STRIDE] = 0
        self._end = _read_timestamp()
        ticks = profiles[:, : 2 * label_count]
        sums = ticks.sum(axis=0).reshape(2, label_count)
        work, waits = sums / max(1, int(ticks.any(axis=1).sum()))
        for label, values in zip(labels, np.stack([work, waits, flops, sums[0]], 1), strict=True):
            self.totals[label] += values
        event_labels = labels + [Label("wait", "wait")] * label_count
        for worker, row in enumerate(profiles[:, 2 * label_count :] if event_capacity else []):
            events = row[1:][: runner.EVENT_SIZE * row[0]].reshape(-1, runner.EVENT_SIZE).tolist()
            self.events[worker] += [Event(event_labels[index], *fields) for index, *fields in events]
