"""The pytest-benchmark module that times one engine in this process.

`python -m bench` passes a job file in BENCH_JOB. Without one, `pytest bench/timings.py` times the reference cases.
"""

import importlib
import json
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path

import pytest

from bench.alternation import grow_step_count
from bench.cases import REFERENCE_CASES, Case
from bench.session import RESULT_PREFIX

EARLY_STOP_SLOWDOWN = 3  # a peer mode this many times slower than the fastest so far is not timed in full

DEFAULT_JOB = {
    "engine": "fastconv",
    "mode": "",
    "thread_count": None,
    "round_count": 3,
    "window_seconds": 0.5,
    "cases": [asdict(case) for case in REFERENCE_CASES],
    "best_peer_rates": {},
}
JOB = json.loads(Path(os.environ["BENCH_JOB"]).read_text()) if "BENCH_JOB" in os.environ else DEFAULT_JOB


def get_peak_megabytes():
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def get_communicator():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def calibrate_window(run_steps, case):
    """Return the step count that fills a window, and None; or, on an early stop, the step count and its rate."""
    early_stop_rate = JOB["best_peer_rates"].get(str(case), 0) / EARLY_STOP_SLOWDOWN
    step_count = 1
    while True:
        start_time = time.perf_counter()
        sample_count = run_steps(step_count)
        seconds = time.perf_counter() - start_time
        if case.rank_count > 1:  # all ranks must choose the same step count
            seconds = get_communicator().bcast(seconds)
        if seconds > 0.1 and step_count > 1 and sample_count / seconds < early_stop_rate:
            return step_count, sample_count / seconds
        if seconds >= JOB["window_seconds"] and step_count > 1:
            return step_count, None
        step_count = grow_step_count(step_count, seconds, JOB["window_seconds"])


@pytest.mark.parametrize("case", [Case(**fields) for fields in JOB["cases"]], ids=str)
def test_throughput(benchmark, case):
    engine = importlib.import_module(f"bench.engines.{JOB['engine']}")
    run_steps = engine.make_runner(case, JOB["mode"], case.thread_count or JOB["thread_count"])
    run_steps(2)  # compiles
    if case.sample_count:
        step_count = case.sample_count // case.batch_size
        rate = None
    else:
        step_count, rate = calibrate_window(run_steps, case)
    stopped_early = rate is not None
    if not stopped_early:
        round_count = 1 if case.sample_count else JOB["round_count"]
        sample_count = benchmark.pedantic(run_steps, (step_count,), rounds=round_count)
        rate = sample_count / benchmark.stats["min"]

    result = {"case": str(case), "cut_short": stopped_early, "rate": rate, "peak_megabytes": get_peak_megabytes()}
    benchmark.extra_info.update(result)
    if case.rank_count == 1 or get_communicator().rank == 0:
        print(f"\n{RESULT_PREFIX}{json.dumps(result)}", flush=True)
