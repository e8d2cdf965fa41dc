"""The run directory with foreign files, files held open, and file systems without flock."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastconv as fc
from fastconv.cli.run_directory import CHECKPOINT_FILE, METRICS_FILE, MODEL_FILE, RunDirectory
from fastconv.errors import FastconvError
from tests.cli.helpers import invoke_cli, read_metrics, read_summary
from tests.formats.test_atomic import read_directory, simulate_file_lock

RUN_DIRECTORY = Path("run")
MARKER_PATH = RUN_DIRECTORY / ".fastconv-owner.lock"


def hold_metrics_open(monkeypatch):
    simulate_file_lock(monkeypatch, METRICS_FILE)
    open_path = Path.open

    def open_unless_held(path, mode="r", *arguments, **options):
        if path.name == METRICS_FILE and "r" not in mode:
            raise PermissionError(errno.EACCES, "Permission denied")
        return open_path(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_unless_held)


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def no_flock(request, monkeypatch):
    def fail_flock(*arguments):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_flock)


def test_only_fastconv_temporary_files_are_removed():
    RUN_DIRECTORY.mkdir()
    user_files = dict.fromkeys([".notes.tmp", ".probe.tmp", ".lock", f".{'a' * 32}.tmp", ".fastconv-notes.tmp"], b"x")
    for name in *user_files, f".fastconv-{'a' * 32}.tmp":
        (RUN_DIRECTORY / name).write_bytes(b"x")
    RunDirectory.create("run").close()
    assert read_directory(RUN_DIRECTORY) == user_files | {".fastconv.lock": b""}


def test_read_only_result_is_rejected_before_resuming():
    RUN_DIRECTORY.mkdir()
    (RUN_DIRECTORY / CHECKPOINT_FILE).touch()
    (RUN_DIRECTORY / MODEL_FILE).touch(0o444)
    with pytest.raises(FastconvError, match=f"{MODEL_FILE}: it is read-only"):
        RunDirectory.reopen(RUN_DIRECTORY)


def test_metrics_get_a_column_for_every_key():
    directory = RunDirectory.create("run")
    for row in {"epoch": 1}, {"a,b": np.float64(0.5), "epoch": 2}, {"epoch": 3}:
        directory.append_metrics([row])
    directory.close()
    assert (RUN_DIRECTORY / METRICS_FILE).read_text() == 'epoch,"a,b"\n1,\n2,0.5\n3,\n'


@pytest.mark.parametrize("last_epoch", [3, 4])
def test_deferred_metrics_are_written_once_file_is_released(last_epoch, monkeypatch):
    directory = RunDirectory.create("run")
    for epoch in range(1, last_epoch + 1):
        with monkeypatch.context() as patch:
            if epoch in (2, 3):
                hold_metrics_open(patch)
            directory.append_metrics([{"epoch": epoch}])
    directory.close()
    assert [int(row["epoch"]) for row in read_metrics(RUN_DIRECTORY)] == list(range(1, last_epoch + 1))


def test_run_finishes_while_its_files_are_held_open(npz_path, monkeypatch):
    hold_metrics_open(monkeypatch)
    simulate_file_lock(monkeypatch, MODEL_FILE)
    simulate_file_lock(monkeypatch, CHECKPOINT_FILE)
    messages = invoke_cli("train", npz_path, "--model", "mlp", "--epochs", 3, "--out", RUN_DIRECTORY).stderr
    assert all(name in messages for name in ("metrics-1.csv", "model-1.safetensors", "checkpoint-1.safetensors"))
    assert len((RUN_DIRECTORY / "metrics-1.csv").read_text().splitlines()) == 4
    assert read_summary(RUN_DIRECTORY)["epochs"] == 3
    assert fc.load(RUN_DIRECTORY / "model-1.safetensors").classes == [0, 1, 2]
    assert not list(RUN_DIRECTORY.glob(".*.tmp"))


def test_runs_exclude_each_other_without_flock(no_flock):
    directory = RunDirectory.create("run")
    with pytest.raises(FastconvError, match=f"another run .* process {os.getpid()}"):
        RunDirectory.create("run")
    directory.close()
    assert not RUN_DIRECTORY.exists()


def test_marker_of_a_dead_local_process_is_reclaimed(no_flock):
    RUN_DIRECTORY.mkdir()
    code = f"import filelock, os; lock = filelock.SoftFileLock({str(MARKER_PATH)!r}); lock.acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert MARKER_PATH.exists()
    RunDirectory.create("run").close()
    assert not MARKER_PATH.exists()


def test_stale_marker_of_another_host_is_named(no_flock):
    RUN_DIRECTORY.mkdir()
    MARKER_PATH.write_text("4321\nnode17\n")
    with pytest.raises(FastconvError, match=f"{MARKER_PATH} was created by process 4321 on node17.*delete"):
        RunDirectory.create("run")
