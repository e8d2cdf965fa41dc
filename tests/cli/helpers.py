"""Running the commands, in this process or in a subprocess, and reading their results."""

import contextlib
import csv
import io
import json
import subprocess
import sys
import time

import numpy as np
from click.testing import CliRunner

from fastconv.cli import main

COMMAND = [sys.executable, "-m", "fastconv"]


def invoke_cli(*arguments, status=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def invoke_expecting_error(*arguments):
    """Return the error message, which is the last line of stderr."""
    last_line = invoke_cli(*arguments, status=1).stderr.splitlines()[-1]
    assert last_line.startswith("Error: ")
    return last_line


def run_predict(*arguments):
    return list(csv.DictReader(io.StringIO(invoke_cli("predict", *arguments).stdout)))


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def read_metrics(directory):
    """The rows of metrics.csv, without the timing columns."""
    rows = csv.DictReader((directory / "metrics.csv").read_text().splitlines())
    return [{name: value for name, value in row.items() if "second" not in name} for row in rows]


@contextlib.contextmanager
def start_cli(*arguments, launcher=(), **options):
    command = [*launcher, *COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until_exists(path, process):
    deadline = time.monotonic() + 300
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def make_stripes(sample_count, side=12, class_count=3, seed=0):
    """Noisy images in which the class is the index of a bright row."""
    y = np.arange(sample_count) % class_count
    x = np.random.default_rng(seed).integers(0, 120, (sample_count, side, side), np.uint8)
    x[np.arange(sample_count), y * side // class_count] = 255
    return x, y
