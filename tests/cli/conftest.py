import numpy as np
import pytest

from tests.cli.helpers import invoke_cli, make_stripes
from tests.data.files import write_class_directories


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for split, sample_count in ("train", 150), ("test", 30):
        x, y = make_stripes(sample_count, seed=sample_count)
        write_class_directories(directory / split, x, np.array(["top", "middle", "low"])[y])
    return directory


@pytest.fixture(scope="session")
def trained_run(image_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    invoke_cli("train", image_directory, "--model", "mlp", "--epochs", 8, "--out", directory)
    return directory


@pytest.fixture(scope="session")
def npz_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("arrays") / "stripes.npz"
    x, y = make_stripes(1001)
    np.savez(path, x=x, y=y)
    return path
