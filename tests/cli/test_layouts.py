"""Train, resume, evaluate and predict read a directory by the same rule."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.cli.helpers import invoke_cli, make_stripes, read_summary, run_predict
from tests.data.files import write_image

CLASSES = ["low", "middle", "top"]
SAMPLE_COUNT = 60
TEST_COUNT = 15


def write_data(pattern, dtype=np.uint8, scale=1):
    """`pattern` gives the directory of each image from its split and label. Returns the (path, label) pairs."""
    x, y = make_stripes(SAMPLE_COUNT)
    rows = []
    for index, label in enumerate(np.array(CLASSES)[y]):
        directory = pattern.format(split="test" if index < TEST_COUNT else "train", label=label)
        rows.append((write_image(Path(directory, f"{index}.png"), x[index].astype(dtype) * scale), label))
    return rows


def check_commands(source, run):
    """Continue the run in `run`, which has trained for one epoch on `source`."""
    invoke_cli("train", "--resume", run, "--epochs", 2)
    result = read_summary(Path(run))
    assert result["classes"] == CLASSES
    evaluation = json.loads(invoke_cli("evaluate", run, source, "--json").stdout)
    assert evaluation["samples"] == TEST_COUNT
    assert evaluation["accuracy"] == result["test_accuracy"]
    assert len(run_predict(run, source)) == SAMPLE_COUNT


@pytest.mark.parametrize(
    "pattern",
    ["data/download/photos/{split}set/{label}", "data/seg_{split}/seg_{split}/{label}", "data/{label}/{split}"],
)
def test_commands_agree_on_layout(pattern):
    write_data(pattern)
    invoke_cli("train", "data", "--model", "mlp", "--epochs", 1, "--out", "run")
    check_commands("data", "run")


def test_commands_agree_on_label_table():
    rows = write_data("data/{split}")
    Path("data/labels.csv").write_text("file,label\n" + "".join(f"{path.name},{label}\n" for path, label in rows))
    invoke_cli("train", "data", "--model", "mlp", "--epochs", 1, "--out", "run")
    check_commands("data", "run")


def test_commands_agree_on_12_bit_files():
    write_data("data/{split}/{label}", np.uint16, 16)
    invoke_cli("train", "data", "--model", "mlp", "--epochs", 1, "--out", "run")
    check_commands("data", "run")


def test_run_directories_inside_data_are_ignored():
    write_data("{label}/{split}")
    invoke_cli("train", ".", "--model", "mlp", "--epochs", 1)
    invoke_cli("train", ".", "--model", "mlp", "--epochs", 1, "--out", "second")
    assert list(Path("runs").glob("*/*.png"))
    check_commands(".", "second")
