"""Where the time goes, by layer and pass."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from fastconv.executor.peak import measure_fma_peak
from fastconv.executor.recording import Recorder

ProfileRow = TypedDict(
    "ProfileRow",
    {
        "layer": str,
        "pass": str,
        "seconds": float,
        "share": float,
        "gflops": float,
        "peak_share": float,
        "wait_seconds": float,
    },
)


@contextmanager
def profile() -> Iterator[Profile]:
    """Record all training and prediction that this thread starts within the block."""
    recorder = Recorder()
    with recorder.activate():
        yield Profile(recorder)


class Profile:
    """Times are a thread's average, so that work and waits add up to the wall-clock time."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def rows(self) -> list[ProfileRow]:
        """A row for each layer and pass. FLOPs are the direct algorithm's, so Winograd can pass 100% of the peak."""
        totals = self._recorder.totals
        tick = self._recorder.seconds_per_tick
        total_ticks = sum(work + waits for work, waits, _, _ in totals.values())
        return [
            {
                "layer": layer,
                "pass": stage,
                "seconds": float(work * tick),
                "share": float(work / total_ticks),
                "gflops": float(flops / (work * tick) / 1e9),
                "peak_share": float(flops / (work_of_all_threads * tick) / 1e9 / measure_fma_peak(1)),
                "wait_seconds": float(waits * tick),
            }
            for (layer, stage), (work, waits, flops, work_of_all_threads) in totals.items()
            if work
        ]

    def table(self) -> str:
        rows = self.rows()
        names = ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in row["layer"]) for row in rows]
        width = max(map(len, [*names, "layer"]))
        lines = [f"{'layer':{width}}  {'pass':16}{'ms':>10}{'share':>8}{'GFLOP/s':>9}{'of peak':>9}{'wait ms':>10}"]
        for name, row in zip(names, rows, strict=True):
            speed = f"{row['gflops']:9.0f}{row['peak_share']:9.0%}" if row["gflops"] else " " * 18
            times = f"{row['seconds'] * 1e3:10.2f}{row['share']:8.1%}"
            lines.append(f"{name:{width}}  {row['pass']:16}{times}{speed}{row['wait_seconds'] * 1e3:10.2f}")
        seconds = sum(row["seconds"] for row in rows)
        wait_seconds = sum(row["wait_seconds"] for row in rows)
        share = sum(row["share"] for row in rows)
        lines.append(f"{'total':{width}}  {'':16}{seconds * 1e3:10.2f}{share:8.1%}{'':18}{wait_seconds * 1e3:10.2f}")
        return "\n".join(lines)

    __str__ = table

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, with a row for each thread."""
        Path(path).write_text(self.format_trace())

    def format_trace(self) -> str:
        microseconds_per_tick = self._recorder.seconds_per_tick * 1e6
        trace = []
        for worker, events in self._recorder.events.items():
            thread = {"pid": 0, "tid": worker}
            trace.append({"ph": "M", "name": "thread_name", "args": {"name": f"thread {worker}"}, **thread})
            for (layer, stage), start, end, _ in events:
                name = layer if layer == stage else f"{layer} {stage}"
                timestamp = (start - self._recorder.start.ticks) * microseconds_per_tick
                duration = (end - start) * microseconds_per_tick
                trace.append({"ph": "X", "name": name, "cat": stage, "ts": timestamp, "dur": duration, **thread})
        return json.dumps({"traceEvents": trace})
