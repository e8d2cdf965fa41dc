"""Runs Python in a subprocess."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start_python(*arguments, cwd=ROOT, **environment_overrides):
    """Start `python ARGUMENTS`. An override of None removes that environment variable."""
    variables = os.environ | environment_overrides
    environment = {name: str(value) for name, value in variables.items() if value is not None}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, env=environment, **streams)


def wait_for_output(process):
    """Wait for `process`, assert that it succeeded, and return its stdout."""
    try:
        stdout, stderr = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, f"status {process.returncode}\n{stdout[-3000:]}\n{stderr[-3000:]}"
    return stdout


def run_python_code(code, **process_options):
    return wait_for_output(start_python("-c", textwrap.dedent(code), **process_options))
