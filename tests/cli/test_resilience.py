"""Runs that are interrupted or killed, run out of disk space, or diverge."""

import os
import shlex
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import fastconv as fc
from fastconv.cli.run_directory import RunDirectory
from tests.cli.helpers import (
    invoke_cli,
    invoke_expecting_error,
    make_stripes,
    read_metrics,
    read_summary,
    start_cli,
    wait_until_exists,
)

OPTIONS = shlex.split(
    "--model convnet --epochs 40 --batch-size 4 --augment shift=1 --early-stopping 50 --balance-classes"
)
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture(scope="module")
def reference_run(npz_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    invoke_cli("train", npz_path, *OPTIONS, "--out", directory)
    return directory


def assert_same_run(directory, reference_run):
    assert (directory / "model.safetensors").read_bytes() == (reference_run / "model.safetensors").read_bytes()
    assert read_metrics(directory) == read_metrics(reference_run)
    assert read_summary(directory)["test_loss"] == read_summary(reference_run)["test_loss"]


@requires_posix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_run_resumes_bitwise_after_signal(npz_path, reference_run, signal_number):
    directory = Path("my run")
    with start_cli("train", npz_path, *OPTIONS, "--out", directory) as process:
        wait_until_exists(directory / "metrics.csv", process)
        process.send_signal(signal_number)
        output = process.communicate(timeout=30)[1]
    assert process.returncode == 128 + signal_number and "Traceback" not in output and len(read_metrics(directory)) < 40
    program, *arguments = shlex.split(output.splitlines()[-1].partition("continue with: ")[2])
    assert program == "fastconv-train"
    invoke_cli("train", *arguments, "--threads", 1)
    assert_same_run(directory, reference_run)


def test_run_resumes_bitwise_after_sigkill(npz_path, reference_run):
    directory = Path("run")
    for attempt, delay in enumerate(np.random.default_rng(0).uniform(0, 0.03, 3)):
        arguments = ("--resume", directory) if attempt else (npz_path, *OPTIONS, "--out", directory)
        with start_cli("train", *arguments) as process:
            assert any(line.startswith("epoch") for line in process.stderr)
            time.sleep(delay)
        assert all(fc.load(directory / f"{name}.safetensors").classes == [0, 1, 2] for name in ("model", "checkpoint"))
    invoke_cli("train", "--resume", directory)
    assert_same_run(directory, reference_run)


@requires_posix
def test_full_disk_preserves_previous_files(reference_run):
    import resource

    directory = Path(shutil.copytree(reference_run, "run"))

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    with start_cli("train", "--resume", directory, "--epochs", 41, preexec_fn=limit_file_size) as process:
        output = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and "cannot write" in output and "Traceback" not in output
    assert not list(directory.glob(".*.tmp"))
    invoke_cli("train", "--resume", directory)
    assert_same_run(directory, reference_run)


def test_two_runs_never_share_a_directory(npz_path, reference_run):
    with start_cli("train", npz_path, "--epochs", 10**6, "--out", "run") as process:
        wait_until_exists(Path("run/checkpoint.safetensors"), process)
        assert "another run" in invoke_expecting_error("train", "--resume", "run")
        assert "--out" in invoke_expecting_error("train", npz_path, "--out", "run")
    before = (reference_run / "model.safetensors").read_bytes()
    assert "not empty" in invoke_expecting_error("train", npz_path, "--out", reference_run)
    assert (reference_run / "model.safetensors").read_bytes() == before


def test_default_directories_differ_within_one_second():
    directories = [RunDirectory.create(None) for _ in range(3)]
    assert len({directory.path for directory in directories}) == 3
    for directory in directories:
        directory.close()


def test_unwritable_directory_fails_before_data_is_read():
    Path("file").touch()
    assert "cannot write to file/run" in invoke_expecting_error("train", "nowhere", "--out", "file/run")


@pytest.mark.parametrize("changed", ["x_train", "y_train", "x_test"])
def test_resuming_with_changed_data_or_settings_is_rejected(changed):
    data = dict(zip(["x_train", "y_train", "x_test", "y_test"], make_stripes(60) + make_stripes(9), strict=True))
    np.savez("data.npz", **data)
    invoke_cli("train", "data.npz", "--model", "mlp", "--epochs", 1, "--out", "run")
    assert "--lr cannot change" in invoke_expecting_error("train", "--resume", "run", "--lr", 0.5)
    data[changed].flat[0] ^= 1
    np.savez("data.npz", **data)
    assert "data has changed" in invoke_expecting_error("train", "--resume", "run")


def test_diverging_run_fails_and_keeps_finite_weights(npz_path):
    options = "--model", "mlp", "--optimizer", "sgd", "--lr", 1e9
    message = invoke_expecting_error("train", npz_path, *options, "--out", "run")
    assert "diverged at step" in message and "learning rate" in message
    assert all(np.isfinite(value).all() for value in fc.load("run/checkpoint.safetensors").state_dict().values())
