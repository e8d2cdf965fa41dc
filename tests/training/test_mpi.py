import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import fastconv as fc
from tests.training.helpers import ActionCallback, assert_weights_equal, make_images, make_stochastic_model
from tests.training.mpi_job import RUNS

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
pytestmark = pytest.mark.skipif(not MPIEXEC, reason="mpiexec is not installed")


def launch_job(rank_count, case, directory):
    command = [MPIEXEC, "-n", str(rank_count), sys.executable, "-m", "tests.training.mpi_job", case, str(directory)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)


def assert_close(a, b):
    for key, value in a.state_dict().items():
        np.testing.assert_allclose(b.state_dict()[key], value, atol=2e-5, err_msg=key)


@pytest.mark.parametrize("rank_count", [2, 3])
def test_distributed_training_matches_single_process(rank_count, tmp_path):
    x, y = make_images()  # 162 to train on in batches of 11, which neither 2 nor 3 ranks divide
    make_stochastic_model().fit(
        x, y, **RUNS["sgd"], checkpoint=tmp_path / "single process", callbacks=[ActionCallback(fc.Run.interrupt)]
    )
    job = launch_job(rank_count, "train", tmp_path)
    assert job.returncode == 0, job.stderr
    assert job.stderr.count("epoch 2/2") == 1 and not (tmp_path / "not rank 0").exists()

    single_process = {name: make_stochastic_model(0, settings["optimizer"]) for name, settings in RUNS.items()}
    for name, model in single_process.items():
        history = model.fit(x, y, **RUNS[name])
        distributed = [fc.load(tmp_path / f"{name}{rank}") for rank in range(rank_count)]
        assert_close(model, distributed[0])
        for key, value in {"val_loss": history["val_loss"], **model.evaluate(x, y)}.items():
            assert distributed[0].notes[key] == pytest.approx(value, rel=1e-4)
        for other in distributed[1:]:
            assert_weights_equal(other, distributed[0])
            assert other.notes == distributed[0].notes

    assert_close(single_process["sgd"], fc.load(tmp_path / "resumed1"))
    resumed = make_stochastic_model()
    resumed.fit(x, y, class_weight=[1, 2, 3], checkpoint=tmp_path / "interrupted", resume=True)
    assert_close(single_process["sgd"], resumed)

    causes = ["sample 59999 of x", "different data", "different settings", "cannot write", "diverged at step"]
    for rank in range(rank_count):
        for cause, error in zip(causes, (tmp_path / f"errors{rank}").read_text().splitlines(), strict=True):
            assert cause in error


def test_repeated_fit_reuses_the_plan(tmp_path):
    job = launch_job(2, "repeat", tmp_path)
    assert job.returncode == 0, job.stderr


def test_error_on_one_rank_aborts_job_and_keeps_checkpoint(tmp_path):
    job = launch_job(2, "fail", tmp_path)
    assert job.returncode != 0 and "rank 1 failed" in job.stderr and "ZeroDivisionError" in job.stderr
    history = make_stochastic_model().fit(*make_images(), epochs=3, checkpoint=tmp_path / "c", resume=True)
    assert history["epoch"] == [1, 2, 3]
