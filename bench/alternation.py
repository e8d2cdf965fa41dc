"""Compares configurations on a machine whose speed drifts: warm processes run short windows in turn."""

import contextlib
import json
import math
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
MIN_STEP_COUNT = 4  # a window amortises the fixed cost of a fit call over at least this many steps
TIMEOUT_SECONDS = 180
EXIT_TIMEOUT_SECONDS = 5


def parse_mode(mode):
    """The engine's module name and its own mode: "torch/eager+keep" -> ("torch", "eager")."""
    engine, _, engine_mode = mode.removesuffix("+keep").partition("/")
    return engine, engine_mode


def add_mpi_launcher(command, rank_count):
    return ["mpiexec", "-n", str(rank_count), *command] if rank_count > 1 else command


def grow_step_count(step_count, seconds, window_seconds):
    """The next step count to try, after `step_count` steps took `seconds`."""
    growth_factor = min(10, 1.15 * window_seconds / seconds)
    return max(step_count + 1, math.ceil(step_count * growth_factor))


class Worker:
    """A context manager for a process, or an MPI job, of `bench.worker` that runs `case` in `mode`.

    After a crash or a timeout, `failure` has the end of its output and its rates are NaN, so that others can continue.
    """

    def __init__(self, case, mode, environment=None, timeout_seconds=TIMEOUT_SECONDS):
        self.case = case
        self.mode = mode
        self.step_count = MIN_STEP_COUNT
        self.window_seconds = 0.0  # as measured by `calibrate`
        self.failure = None
        self.process = None
        self._environment = environment
        self._timeout_seconds = timeout_seconds
        self._connections = []  # (socket, its reader) for each rank

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            stack.callback(self.stop)
            with self._catch_failure():
                self._start()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception_info):
        self._exit_stack.close()

    def calibrate(self, window_seconds):
        """Warm up, and choose a `step_count` that takes at least `window_seconds`."""
        self._request("time", 2)  # compiles
        while window := self._request("time", self.step_count):
            self.window_seconds = window["seconds"]
            if self.window_seconds >= window_seconds:
                return
            self.step_count = grow_step_count(self.step_count, self.window_seconds, window_seconds)

    def measure_rate(self):
        """Run one window, and return its samples per second."""
        window = self._request("time", self.step_count)
        return window["sample_count"] / window["seconds"] if window else math.nan

    def profile_window(self):
        """Run one window, and return the result of the engine's `profile_steps`."""
        return self._request("profile", self.step_count)

    def stop(self):
        """Close the connections, which ends an idle process. One that does not exit is killed, with its ranks."""
        while self._connections:
            connection, reader = self._connections.pop()
            reader.close()
            connection.close()
        if self.process is None:
            return
        try:
            self.process.wait(EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            self.process.kill()
            self.process.wait()

    @contextlib.contextmanager
    def _catch_failure(self):
        try:
            yield
        except OSError as error:
            self.stop()
            self._output.seek(0)
            self.failure = "".join([*self._output.readlines()[-8:], f"{type(error).__name__}: {error}\n"])

    def _start(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            server.settimeout(0.1)
            command = [sys.executable, "-m", "bench.worker", str(server.getsockname()[1])]
            command = add_mpi_launcher(command, self.case.rank_count)
            streams = {"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": subprocess.STDOUT}
            self.process = subprocess.Popen(command, cwd=ROOT, env=self._environment, **streams)
            deadline = time.monotonic() + self._timeout_seconds
            while len(self._connections) < self.case.rank_count:
                if self.process.poll() is not None:
                    raise ConnectionError(f"the worker exited with status {self.process.returncode}")
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the worker did not connect within {self._timeout_seconds} s")
                with contextlib.suppress(TimeoutError):
                    connection, _ = server.accept()
                    connection.settimeout(self._timeout_seconds)
                    self._connections.append((connection, connection.makefile()))
        engine, engine_mode = parse_mode(self.mode)
        self._send({"case": asdict(self.case), "engine": engine, "mode": engine_mode})

    def _send(self, message):
        for connection, _ in self._connections:
            connection.sendall(f"{json.dumps(message)}\n".encode())

    def _request(self, action, step_count):
        """The response of the slowest rank, or {} after a failure."""
        if self.failure:
            return {}
        with self._catch_failure():
            self._send({"action": action, "step_count": step_count})
            lines = [reader.readline() for _, reader in self._connections]
            if not all(lines):
                raise ConnectionError("the worker closed its connection")
            return max(map(json.loads, lines), key=lambda response: response.get("seconds", 0))
        return {}


def alternate_workers(workers, round_count):
    """Each worker's rate in each round. Odd rounds run in reverse order, so that a steady drift favours no worker."""
    rates = {worker: [] for worker in workers}
    for round_index in range(round_count):
        for worker in reversed(rates) if round_index % 2 else rates:
            rates[worker].append(worker.measure_rate())
    return rates


def compute_median(values):
    """The median of the values that are not NaN, or NaN if there are none."""
    return statistics.median([value for value in values if not math.isnan(value)] or [math.nan])


def compute_median_ratio(rates, baseline_rates):
    """The median of the ratios within each round."""
    return compute_median(rate / baseline_rate for rate, baseline_rate in zip(rates, baseline_rates, strict=True))
