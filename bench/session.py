"""Runs each engine mode in a subprocess, and collects the results."""

import fnmatch
import json
import math
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from collections import deque
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

from bench.alternation import ROOT, Worker, add_mpi_launcher, compute_median, parse_mode

SCRIPTS_DIRECTORY = sysconfig.get_path("scripts")
RESULT_PREFIX = "RESULT "  # starts each line of JSON that timings.py prints

# In order of expected speed, so that slow modes can stop early.
PEER_MODES = {
    "train": [
        "torch/channels-last",
        "tensorflow/function",
        "jax/jit",
        "torch/compiled",
        "torch/eager",
        "tensorflow/xla",
    ],
    "predict": ["onnxruntime/parallel", "onnxruntime/serial", "torch/channels-last", "torch/compiled", "torch/eager"],
}
PEERS = ("torch", "jax", "tensorflow", "onnxruntime")
# The "+keep" modes: glibc's malloc does not return freed memory to the operating system.
KEEP_MEMORY_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**28),
}
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+sse4.2,+popcnt",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


class PeerResult(NamedTuple):
    rate: float
    mode: str


def _matches_any(text, patterns):
    """An empty list of patterns matches everything."""
    return not patterns or any(fnmatch.fnmatchcase(text, pattern) for pattern in patterns)


def _make_environment(avx2):
    # The OpenBLAS variables would pin a peer to another CPU's kernels.
    excluded_names = {*KEEP_MEMORY_ENVIRONMENT, "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}
    environment = {name: value for name, value in os.environ.items() if name not in excluded_names}
    environment["PATH"] = SCRIPTS_DIRECTORY + os.pathsep + os.environ["PATH"]
    return environment | AVX2_ENVIRONMENT if avx2 else environment


def _load_peer_results(path):
    return {
        case: {mode: result for mode, result in mode_results.items() if mode.startswith(PEERS)}
        for case, mode_results in json.loads(path.read_text())["results"].items()
    }


def _make_worker_command(rank_count):
    command = [sys.executable, "-m", "pytest", "bench/timings.py", "-qs", "--tb=line", "--disable-warnings"]
    command += ["-p", "no:cacheprovider", "-p", "no:hypothesispytest", "--benchmark-quiet"]
    command += ["-o", "faulthandler_timeout=180", "-o", "faulthandler_exit_on_timeout=true"]
    return add_mpi_launcher(command, rank_count)


def _print_progress(mode, case, rate, suffix=""):
    print(f"{mode:26}{case!s:44}{rate:14,.0f}/s{suffix}", file=sys.stderr)


class Session:
    """One invocation of `python -m bench`. `results[str(case)][mode]["rate"]` is in samples per second."""

    def __init__(
        self,
        *,
        output_path,
        case_patterns=(),
        peer_patterns=(),
        mode_patterns=(),
        window_seconds=None,
        round_count=None,
        avx2=False,
        peer_results_path=None,
    ):
        self.output_path = output_path
        self.case_patterns = case_patterns
        self.mode_patterns = mode_patterns
        self.window_seconds = window_seconds or 0.5
        self.round_count = round_count or 3
        self.alternation_window_seconds = window_seconds or 1.0
        self.alternation_round_count = round_count or 5
        self.peer_results_path = peer_results_path
        self.peers = [peer for peer in PEERS if _matches_any(peer, peer_patterns) and util.find_spec(peer)]
        self.environment = _make_environment(avx2)
        self.results = _load_peer_results(peer_results_path) if peer_results_path else {}
        self.failures = []
        self.tables = []

        # A subprocess keeps this process small: on Linux a child's peak memory starts at its parent's.
        output = subprocess.check_output([sys.executable, "-m", "bench.machine"], cwd=ROOT, env=self.environment)
        distributions = metadata.packages_distributions()
        versions = {module: metadata.version(distributions[module][0]) for module in ("numba", *self.peers)}
        self.machine = json.loads(output) | {"avx2": avx2, "versions": versions}

    def get_peer_modes(self, task="train", prefix=""):
        """The selected modes of the selected peers that start with `prefix`; with glibc, also their +keep variants."""
        suffixes = ("+keep", "") if platform.libc_ver()[0] == "glibc" else ("",)
        modes = [mode + suffix for suffix in suffixes for mode in PEER_MODES[task] if mode.startswith(prefix)]
        return [mode for mode in modes if mode.startswith(tuple(self.peers)) and _matches_any(mode, self.mode_patterns)]

    def select_cases(self, cases):
        return [case for case in cases if _matches_any(str(case), self.case_patterns)]

    def measure_cases(self, cases, modes=("fastconv",), remeasure=False):
        """Time the selected cases in each mode. Cases that have a result are skipped, unless `remeasure` is set.

        Each peer is timed in several modes, at different times, so fastconv is also timed up to three times.
        """
        for mode_index, mode in enumerate(modes):
            if self.peer_results_path and mode.startswith(PEERS):
                continue
            process_cases = {}  # cases with the same rank_count share a process, unless they set sample_count
            for case in dict.fromkeys(self.select_cases(cases)):
                if remeasure or math.isnan(self.get_result(case, mode)):
                    process_cases.setdefault(case if case.sample_count else case.rank_count, []).append(case)
            for group in process_cases.values():
                self._run_worker(mode, group)
            if mode_index > 0 and modes[0] == "fastconv" and mode_index in (len(modes) // 2, len(modes) - 1):
                self.measure_cases(cases, remeasure=True)

    @contextmanager
    def start_worker(self, case, mode, baseline=None):
        """A warm, calibrated Worker. If it fails, that is recorded on exit.

        Its windows are no shorter than those of the Worker `baseline`, so that a fit call's fixed cost is no larger
        a fraction of them.
        """
        with Worker(case, mode, self._get_mode_environment(mode)) as worker:
            worker.calibrate(baseline.window_seconds if baseline else self.alternation_window_seconds)
            yield worker
        if worker.failure:
            self._record_failure(mode, case, worker.failure)

    def record_alternation(self, worker, rates, **metrics):
        """Store the `rates` of the rounds and their median. The mode's prefix separates them from fastest windows."""
        if worker.failure:
            return
        result = {"rate": compute_median(rates), "rates": rates, "step_count": worker.step_count}
        result |= {name: value for name, value in metrics.items() if not math.isnan(value)}
        self.results.setdefault(str(worker.case), {})[f"alternated/{worker.mode}"] = result
        _print_progress(worker.mode, worker.case, result["rate"])
        self._save_results()

    def get_result(self, case, mode="fastconv", metric="rate"):
        """The value of `metric`, or NaN if the case was not measured in this mode."""
        return self.results.get(str(case), {}).get(mode, {}).get(metric, math.nan)

    def get_fastest_peer(self, case, peer=PEERS):
        """The fastest mode of `peer`, by default of all peers."""
        mode_results = self.results.get(str(case), {})
        candidates = [PeerResult(row["rate"], mode) for mode, row in mode_results.items() if mode.startswith(peer)]
        return max(candidates, default=PeerResult(math.nan, "-"))

    def report(self, text):
        """Print Markdown text and add it to the output file."""
        print(text + "\n", flush=True)
        self.tables.append(text)
        self._save_results()

    def _save_results(self):
        record = {
            "machine": self.machine,
            "seconds": self.window_seconds,
            "rounds": self.round_count,
            "results": self.results,
            "failures": self.failures,
            "peers_reused": bool(self.peer_results_path),
            "tables": self.tables,
        }
        self.output_path.parent.mkdir(parents=True, exist_ok=True)
        self.output_path.write_text(json.dumps(record, indent=1))

    def _get_mode_environment(self, mode):
        return self.environment | KEEP_MEMORY_ENVIRONMENT if "+keep" in mode else self.environment

    def _make_job(self, mode, cases):
        """The input of timings.py. It exists only while that subprocess runs."""
        engine, engine_mode = parse_mode(mode)
        job = {
            "engine": engine,
            "mode": engine_mode,
            "thread_count": self.machine["threads"],
            "round_count": self.round_count,
            "window_seconds": self.window_seconds,
            "cases": [asdict(case) for case in cases],
            "best_peer_rates": {},
        }
        if engine in PEERS:
            job["window_seconds"] /= 2  # a peer's window has no set-up cost to amortise
            job["best_peer_rates"] = {str(case): self.get_fastest_peer(case).rate for case in cases}
        return job

    def _run_worker(self, mode, cases):
        command = _make_worker_command(cases[0].rank_count)
        output_tail = deque(maxlen=8)
        with tempfile.TemporaryDirectory() as directory:
            job_path = Path(directory, "job.json")
            job_path.write_text(json.dumps(self._make_job(mode, cases)))
            environment = self._get_mode_environment(mode) | {"BENCH_JOB": str(job_path)}
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            with subprocess.Popen(command, cwd=ROOT, env=environment, **streams) as process:
                for line in process.stdout:
                    if line.startswith(RESULT_PREFIX):
                        result, _ = json.JSONDecoder().raw_decode(line, len(RESULT_PREFIX))
                        self._record_result(mode, result)
                    else:
                        output_tail.append(line)

        if unmeasured_cases := [case for case in cases if math.isnan(self.get_result(case, mode))]:
            failed_case, *remaining_cases = unmeasured_cases
            self._record_failure(mode, failed_case, "".join(output_tail))
            if remaining_cases:  # a crash or a timeout ends the process before it reaches them
                self._run_worker(mode, remaining_cases)

    def _record_failure(self, mode, case, output):
        self.failures.append({"mode": mode, "case": str(case), "output": output})
        print(f"{mode} failed on {case}:\n{output}", file=sys.stderr)

    def _record_result(self, mode, result):
        case = result.pop("case")
        previous_rate = self.get_result(case, mode)
        if math.isnan(previous_rate) or result["rate"] >= previous_rate:
            self.results.setdefault(case, {})[mode] = result
        _print_progress(mode, case, result["rate"], "  stopped early" if result["cut_short"] else "")
        self._save_results()
