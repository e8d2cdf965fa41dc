"""The batch script of docs/scaling.md, with mock srun and scontrol commands."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fastconv.cli.run_directory import CHECKPOINT_FILE, RunDirectory
from tests.interpreter import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="needs bash")
RUN_DIRECTORY = Path("runs/77")
START_ARGUMENTS = f"data/ --model vgg --batch-size 2048 --out {RUN_DIRECTORY}"
RESUME_ARGUMENTS = f"--resume {RUN_DIRECTORY}"


def run_attempt(srun_status, restart_count=0):
    """Return the script's exit status, the arguments of fastconv-train, and whether the job was requeued."""
    script = re.search(r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/scaling.md").read_text(), re.DOTALL)[1]
    mocks = f'srun() {{ echo "$*"; return {srun_status}; }}\nscontrol() {{ echo "scontrol $*"; }}\n'
    variables = {"SLURM_JOB_ID": "77"} | ({"SLURM_RESTART_COUNT": str(restart_count)} if restart_count else {})
    result = subprocess.run(["bash", "-c", mocks + script], env=os.environ | variables, capture_output=True, text=True)
    srun_line, *other_lines = result.stdout.splitlines()
    return result.returncode, srun_line.partition("fastconv-train ")[2], other_lines == ["scontrol requeue 77"]


def test_job_requeues_at_its_time_limit_and_resumes():
    assert run_attempt(143) == (143, START_ARGUMENTS, True)
    RUN_DIRECTORY.mkdir(parents=True)
    (RUN_DIRECTORY / CHECKPOINT_FILE).touch()
    assert run_attempt(143, restart_count=1) == (143, RESUME_ARGUMENTS, True)
    assert run_attempt(0, restart_count=2) == (0, RESUME_ARGUMENTS, False)


def test_job_killed_before_its_first_checkpoint_starts_again():
    RUN_DIRECTORY.mkdir(parents=True)
    for name in ".fastconv.lock", ".fastconv-owner.lock", f".fastconv-{'0' * 32}.tmp":
        (RUN_DIRECTORY / name).touch()
    assert run_attempt(137) == (137, START_ARGUMENTS, True)
    assert run_attempt(0, restart_count=1) == (0, START_ARGUMENTS, False)
    RunDirectory.create(str(RUN_DIRECTORY)).close()
    assert os.listdir(RUN_DIRECTORY) == [".fastconv.lock"]


@pytest.mark.parametrize("status, restart_count", [(1, 0), (2, 0), (139, 0), (137, 20), (143, 20)])
def test_failing_job_is_not_requeued_indefinitely(status, restart_count):
    assert run_attempt(status, restart_count) == (status, START_ARGUMENTS, False)
