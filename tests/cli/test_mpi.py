import os
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

import fastconv as fc
from fastconv.cli.mpi import join_world
from fastconv.runtime import affinity
from tests.cli.helpers import (
    invoke_cli,
    invoke_expecting_error,
    read_metrics,
    read_summary,
    start_cli,
    wait_until_exists,
)

OPTIONS = ["--model", "mlp", "--optimizer", "sgd", "--batch-size", "33", "--schedule", "constant"]


@pytest.fixture
def mpi_launcher():
    pytest.importorskip("mpi4py")
    if not (launcher := shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")):
        pytest.skip("there is no mpiexec")
    return launcher, "-n", "2"


def test_two_ranks_train_one_model(npz_path, mpi_launcher):
    with start_cli("train", npz_path, *OPTIONS, "--epochs", 1, launcher=mpi_launcher) as process:
        results, messages = process.communicate(timeout=300)
    assert process.returncode == 0 and results.count("test accuracy") == messages.count("epoch 1/1") == 1, messages
    (mpi_run,) = Path("runs").iterdir()
    invoke_cli("train", npz_path, *OPTIONS, "--epochs", 1, "--out", "single")
    expected_weights = fc.load("single/model.safetensors").state_dict()
    for key, value in fc.load(mpi_run / "model.safetensors").state_dict().items():
        np.testing.assert_allclose(value, expected_weights[key], atol=1e-5)
    assert read_summary(mpi_run)["test_loss"] == pytest.approx(read_summary(Path("single"))["test_loss"], rel=1e-3)


def test_user_error_is_printed_once(mpi_launcher):
    with start_cli("train", "nowhere", launcher=mpi_launcher) as process:
        messages = process.communicate(timeout=60)[1]
    assert process.returncode and messages.count("neither a file") == 1 and "Traceback" not in messages


@pytest.mark.parametrize("stop_method", ["kill", "terminate"])
def test_stopping_one_rank_stops_all_and_run_resumes_without_mpi(npz_path, mpi_launcher, stop_method):
    with start_cli("train", npz_path, *OPTIONS, "--epochs", 10**6, "--out", "run", launcher=mpi_launcher) as process:
        wait_until_exists(Path("run/model.safetensors"), process)
        ranks = [child for child in psutil.Process(process.pid).children(True) if "fastconv" in child.cmdline()]
        getattr(ranks[-1], stop_method)()
        messages = process.communicate(timeout=30)[1]
    assert process.returncode and not psutil.wait_procs(ranks, timeout=5)[1]
    assert stop_method == "kill" or messages.count("mpiexec -n 2 fastconv-train --resume run") == 1
    epochs = len(read_metrics(Path("run"))) + 2
    invoke_cli("train", "--resume", "run", "--epochs", epochs)
    assert len(read_metrics(Path("run"))) == epochs


def test_without_mpi4py_no_rank_trains(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("PMI_SIZE", "4")
    monkeypatch.setenv("PMI_RANK", "0")
    assert 'pip install ".[mpi]"' in invoke_cli("train", status=1).stderr
    monkeypatch.setenv("PMI_RANK", "1")
    assert not invoke_cli("train").output and not Path("runs").exists()


@pytest.mark.parametrize("has_mpi4py", [False, True])
@pytest.mark.parametrize(
    "variables, expected",
    [
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}, "unset SLURM_STEP_NUM_TASKS"),
        ({"SLURM_STEP_NUM_TASKS": "4", "PMIX_RANK": "3"}, "unset SLURM_STEP_NUM_TASKS and PMIX_RANK"),
        ({"PMIX_RANK": "0"}, "unset PMIX_RANK"),
        ({"PMIX_RANK": "1"}, "unset PMIX_RANK"),
    ],
)
def test_tasks_without_common_communicator_are_rejected(variables, expected, has_mpi4py, monkeypatch):
    mock_launch(monkeypatch, variables, world_size=1 if has_mpi4py else None)
    message = invoke_expecting_error("train")
    assert expected in message and ("only one rank" if has_mpi4py else "mpi extra") in message
    assert not Path("runs").exists()


@pytest.mark.parametrize("variables", [{"SLURM_STEP_NUM_TASKS": "4"}, {"PMIX_RANK": "0"}, {"PMI_RANK": "2"}])
def test_tasks_join_the_world_without_a_size_variable(variables, monkeypatch):
    mock_launch(monkeypatch, variables, world_size=4)
    assert join_world().Get_size() == 4


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"},
        {"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0"},
        {"SLURM_STEP_NUM_TASKS": "8", "PMI_SIZE": "1", "PMI_RANK": "0"},
    ],
)
def test_single_process_in_a_larger_allocation_needs_no_mpi(variables, monkeypatch):
    mock_launch(monkeypatch, variables, world_size=None)
    assert join_world() is None


def test_single_pmix_task_trains_with_open_mpi(monkeypatch):
    mock_launch(monkeypatch, {"PMIX_RANK": "0"}, world_size=1, vendor="Open MPI")
    assert join_world() is None


def mock_launch(monkeypatch, variables, world_size, vendor="MPICH"):
    """`world_size` is None if mpi4py is not installed."""
    mpi4py = Mock(**{"MPI.COMM_WORLD.Get_size.return_value": world_size, "MPI.get_vendor.return_value": (vendor, ())})
    monkeypatch.setitem(sys.modules, "mpi4py", mpi4py if world_size else None)
    monkeypatch.setattr(affinity, "divide_cpus", Mock())
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
