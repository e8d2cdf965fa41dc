"""Standard streams that are closed, hung up or full."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.cli.helpers import COMMAND, read_summary, start_cli, wait_until_exists

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes and terminals")


def open_closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    return write_end


def assert_run_is_complete(process):
    assert process.wait(timeout=300) == 0
    assert read_summary(Path("run"))["epochs"] == 3 and Path("run/curves.png").exists()


@pytest.fixture
def train_command(npz_path):
    return [*COMMAND, "train", npz_path, "--model", "mlp", "--epochs", "3", "--profile", "--out", "run"]


def test_closed_pipe_does_not_end_training(train_command):
    with open(open_closed_pipe(), "wb") as pipe:
        assert_run_is_complete(subprocess.Popen(train_command, stdout=pipe, stderr=pipe))


def test_closed_descriptors_do_not_end_training(train_command):
    assert_run_is_complete(subprocess.Popen(["sh", "-c", '"$@" >&- 2>&-', "sh", *train_command]))


def test_hung_up_terminal_does_not_end_training(train_command):
    controller, terminal = os.openpty()
    process = subprocess.Popen(train_command, stdout=terminal, stderr=terminal)
    os.close(terminal)
    assert os.read(controller, 1)
    os.close(controller)
    assert_run_is_complete(process)


@pytest.mark.parametrize("launcher, expected", [((), signal.SIGHUP), (("nohup",), signal.SIGTERM)])
def test_sighup_stops_with_a_checkpoint_except_under_nohup(npz_path, launcher, expected):
    options = "--model", "mlp", "--epochs", 10**6, "--out", "run"
    with start_cli("train", npz_path, *options, launcher=launcher) as process:
        wait_until_exists(Path("run/metrics.csv"), process)
        if launcher:
            process.send_signal(signal.SIGHUP)
            assert any(line.split()[:2] == ["epoch", "20/1000000"] for line in process.stderr)
        process.send_signal(expected)
        messages = process.communicate(timeout=30)[1]
    assert process.returncode == 128 + expected and "--resume run" in messages


def test_predict_exits_silently_on_closed_pipe(trained_run, image_directory):
    command = [*COMMAND, "predict", trained_run, image_directory]
    with open(open_closed_pipe(), "wb") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert result.stderr == b""
