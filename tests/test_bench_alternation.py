"""The alternation of warm workers in bench/, and the suites that use it."""

import json
import math
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from bench import alternation
from bench.alternation import Worker, alternate_workers, compute_median_ratio
from bench.cases import Case
from bench.session import SCRIPTS_DIRECTORY
from bench.threads import list_thread_counts
from tests.interpreter import ROOT


class DriftingWorker:
    """Its rate is `speed` times the number of windows that all workers with the same `log` have run."""

    def __init__(self, speed, log):
        self.speed = speed
        self.log = log

    def measure_rate(self):
        self.log.append(self)
        return self.speed * len(self.log)


@pytest.mark.parametrize(
    "default_count, logical_cpu_count, expected",
    [(1, 1, [1]), (2, 2, [1, 2]), (6, 12, [1, 2, 4, 6, 12]), (8, 32, [1, 2, 4, 8, 32]), (4, 2, [1, 2, 4])],
)
def test_thread_counts(default_count, logical_cpu_count, expected):
    assert list_thread_counts(default_count, logical_cpu_count) == expected


def test_odd_rounds_run_in_reverse_order():
    log = []
    first = DriftingWorker(1, log)
    second = DriftingWorker(10, log)
    assert alternate_workers([first, second], 3) == {first: [1, 4, 5], second: [20, 30, 60]}


def test_ratio_is_median_within_rounds_and_ignores_failed_windows():
    assert compute_median_ratio([2, 8, 3, math.nan], [1, 4, 3, 1]) == 2  # the ratio of the medians is 1.5
    assert math.isnan(compute_median_ratio([math.nan], [1]))


def test_worker_crash_is_reported_with_its_output():
    with Worker(Case("mlp", 8), "missing_engine") as worker:
        worker.calibrate(0.01)
        assert math.isnan(worker.measure_rate())
    assert "No module named 'bench.engines.missing_engine'" in worker.failure


def test_worker_is_killed_after_timeout(monkeypatch):
    monkeypatch.setattr(alternation, "EXIT_TIMEOUT_SECONDS", 0)
    with Worker(Case("mlp", 8), "fastconv", timeout_seconds=0.2) as worker:
        worker.calibrate(60)
    assert "TimeoutError" in worker.failure
    assert worker.process.poll() is not None


def test_idle_ranks_use_no_cpu_time():
    pytest.importorskip("mpi4py")
    search_path = SCRIPTS_DIRECTORY + os.pathsep + os.environ["PATH"]
    if not shutil.which("mpiexec", path=search_path):
        pytest.skip("mpiexec is not installed")
    with Worker(Case("allreduce", 1, rank_count=2), "allreduce", os.environ | {"PATH": search_path}) as worker:
        assert worker.measure_rate() > 0, worker.failure
        processes = psutil.Process(worker.process.pid).children(recursive=True)
        start_cpu_seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(0.5)
        assert sum(sum(process.cpu_times()[:2]) for process in processes) - start_cpu_seconds < 0.05
    assert len(processes) >= 2
    assert worker.process.returncode == 0


def test_threads_command_reports_speedup_and_profile(tmp_path):
    output_path = tmp_path / "output.json"
    command = [sys.executable, "-m", "bench", "threads", "--case", "*lenet5*", "--peer", "none"]
    command += ["--seconds", "0.02", "--rounds", "1", "--out", output_path]
    environment = os.environ | {"NUMBA_NUM_THREADS": "2"}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

    results = json.loads(output_path.read_text())["results"]
    assert list(results) == ["preset/lenet5:64 threads=1", "preset/lenet5:64 threads=2"]
    serial, parallel = (mode_results["alternated/fastconv"] for mode_results in results.values())
    assert (serial["speedup"], serial["threads_used"], parallel["threads_used"]) == (1, 1, 2)
    assert 0 < parallel["wait_fraction"] < 1
    columns = f"{parallel['rate']:,.0f} | {parallel['speedup']:.2f}x | 2 | {parallel['wait_fraction']:.1%}"
    assert f"| preset/lenet5:64 | 2 | {columns} |\n" in process.stdout
