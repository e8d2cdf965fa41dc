"""python -m bench.accuracy: run the training command on real data, and print its test accuracy beside each goal."""

import fnmatch
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import util
from pathlib import Path

import click

from bench.alternation import ROOT
from bench.session import KEEP_MEMORY_ENVIRONMENT
from bench.tables import format_check, format_floor_columns, format_number, format_ratio, format_table

TORCH_MODES = ("eager", "channels-last", "compiled")
MIN_SPEEDUP_OVER_TORCH = 5
DIRECTORY = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@dataclass(frozen=True)
class AccuracyGoal:
    arguments: str  # of fastconv-train; DATA and FASHION are placeholders for the data directories
    min_accuracy: float
    max_train_seconds: float | None = None  # on two fast cores


GOALS = {
    "sample": AccuracyGoal("", 0.975),
    "mnist": AccuracyGoal("DATA/mnist", 0.9905),
    "mnist-quick": AccuracyGoal("DATA/mnist --model lenet-relu", 0.99, 1),
    "mnist-sdlm": AccuracyGoal("DATA/mnist --optimizer sdlm", 0.989, 120),
    "mnist-sdlm-distorted": AccuracyGoal("DATA/mnist --optimizer sdlm --augment paper", 0.991, 120),
    "mnist-distorted": AccuracyGoal("DATA/mnist --model vgg --epochs 5 --batch-size 128 --augment paper", 0.995),
    "fashion": AccuracyGoal("FASHION --model vgg --epochs 6 --batch-size 128 --augment shift=1,flip", 0.93),
    "faces": AccuracyGoal("DATA/faces", 0.943, 9),
    "gunpoint": AccuracyGoal("DATA/gunpoint/GunPoint_TRAIN.txt --test DATA/gunpoint/GunPoint_TEST.txt", 0.973, 2),
    "cifar-subset": AccuracyGoal("DATA/cifar10-subset.npz", 0.721, 86),
}


def run_module(*arguments, extra_environment=None):
    """Run `python -m ARGUMENTS` and return its stdout."""
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = os.environ | (extra_environment or {})
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    if process.returncode:
        raise click.ClickException(f"{' '.join(command)} failed:\n{process.stderr[-2000:]}")
    return process.stdout


def expand_placeholder(argument, data_directories):
    placeholder, _, relative_path = argument.partition("/")
    return data_directories[placeholder] / relative_path if placeholder in data_directories else argument


def run_training(goal, data_directories, seed, run_directory):
    """Run the goal's training command and return the contents of summary.json."""
    arguments = [expand_placeholder(argument, data_directories) for argument in goal.arguments.split()]
    run_module("fastconv", "train", *arguments, "--seed", seed, "--out", run_directory)
    return json.loads((run_directory / "summary.json").read_text())


def make_goal_row(name, summaries):
    """Every seed must reach min_accuracy. The time is the minimum over seeds, which all do the same work."""
    goal = GOALS[name]
    accuracies = [summary["test_accuracy"] for summary in summaries]
    seconds = min(summary["train_seconds"] for summary in summaries)
    command = f"fastconv-train {goal.arguments}".strip()
    return {
        "Case": name,
        "Command": f"`{command}`",
        "Test accuracy": ", ".join(format_number(accuracy, ".2%") for accuracy in accuracies),
        "Goal": format_number(goal.min_accuracy, ".2%"),
        "Met": format_check(round(min(accuracies), 6), goal.min_accuracy),
        "Training seconds": format_number(seconds, ".2f"),
        "Limit": format_number(goal.max_train_seconds, "g"),
        "In time": format_check(seconds, 0, goal.max_train_seconds) if goal.max_train_seconds else "-",
    }


def compare_with_torch(run_directory, summary, mnist_directory):
    """Reproduce the run in each of TORCH_MODES, and return one table row per mode."""
    rows = []
    for mode in TORCH_MODES:
        click.echo(f"PyTorch, {mode}", err=True)
        arguments = "bench.accuracy_torch", run_directory, mnist_directory, mode
        try:
            torch_summary = json.loads(run_module(*arguments, extra_environment=KEEP_MEMORY_ENVIRONMENT))
        except click.ClickException as error:  # torch.compile requires a C++ compiler
            error.show()
            continue
        ratio = torch_summary["train_seconds"] / summary["train_seconds"]
        row = {
            "Mode": mode,
            "Test accuracy": format_number(torch_summary["test_accuracy"], ".2%"),
            "Training seconds": format_number(torch_summary["train_seconds"], ".2f"),
            "Ratio to fastconv": format_ratio(ratio),
            **format_floor_columns(ratio, MIN_SPEEDUP_OVER_TORCH),
        }
        rows.append(row)
    return rows


@click.command(context_settings={"show_default": True})
@click.argument("data", type=DIRECTORY)
@click.option("--fashion", type=DIRECTORY, help="A directory of Fashion-MNIST's IDX files, for the fashion case.")
@click.option("--case", "patterns", multiple=True, help=f"Only those that match, of {', '.join(GOALS)}. Repeatable.")
@click.option("--seeds", default="0", help="Comma-separated seeds, such as 0,1,2.")
@click.option("--torch/--no-torch", default=True, help="Reproduce mnist-quick in PyTorch, if it is installed.")
def main(data, fashion, patterns, seeds, torch):
    """DATA contains mnist/, faces/, gunpoint/ and cifar10-subset.npz."""
    if not all(seed.isdecimal() for seed in seeds.split(",")):
        raise click.UsageError(f"--seeds must be comma-separated non-negative integers, not {seeds!r}")
    names = [name for name in GOALS if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"])]
    data_directories = {"DATA": data, "FASHION": fashion}
    goal_rows = []
    torch_rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in names:
            if name == "fashion" and not fashion:
                click.echo("skipping the case 'fashion', which requires --fashion DIRECTORY", err=True)
                continue
            summaries = {}  # by run directory
            for seed in dict.fromkeys(seeds.split(",")):
                run_directory = Path(temporary_directory, f"{name}-{seed}")
                summary = run_training(GOALS[name], data_directories, seed, run_directory)
                summaries[run_directory] = summary
                click.echo(f"{name}, seed {seed}: {summary['test_accuracy']:.2%}", err=True)
            goal_rows.append(make_goal_row(name, list(summaries.values())))
            if name == "mnist-quick" and torch and util.find_spec("torch"):
                fastest_run = min(summaries, key=lambda directory: summaries[directory]["train_seconds"])
                torch_rows = compare_with_torch(fastest_run, summaries[fastest_run], data / "mnist")
    click.echo(format_table(f"Test accuracy (seeds: {seeds})", goal_rows))
    if torch_rows:
        click.echo("\n" + format_table("mnist-quick in PyTorch", torch_rows))


if __name__ == "__main__":
    main()
