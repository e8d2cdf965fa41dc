"""Time the command's start-up and its response to signals, and kill it at random times. Requires POSIX.

    python bench/resilience.py [DATA] [--kills 50] [--signals 5] [--files 100000]

DATA is a directory of MNIST's IDX files; the default is the bundled sample. The compile cache is warmed first.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Measurement(NamedTuple):
    startup_seconds: float  # until the first training step, for the train command
    total_seconds: float
    peak_megabytes: float


def start_command(*arguments):
    command = [sys.executable, "-m", "fastconv", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_until_training(process):
    """The line that names the run directory is the last one before the first step."""
    has_started = any(line.startswith("run ") for line in process.stderr)
    assert has_started, f"{process.args} exited before training"


def measure_command(*arguments):
    start_time = time.perf_counter()
    with start_command(*arguments) as process:
        if arguments[0] == "train":
            wait_until_training(process)
        startup_seconds = time.perf_counter() - start_time
        stderr = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, stderr
    peak_megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Measurement(startup_seconds, time.perf_counter() - start_time, peak_megabytes)


def time_commands(train_arguments, directory, file_count):
    measure_command(*train_arguments, "--epochs", 1, "--out", directory / "warm")
    help_seconds = min(measure_command("--help").total_seconds for _ in range(3))
    print(f"--help: {help_seconds:.2f} s")

    run_directory = directory / "default"
    startup_seconds, total_seconds, peak_megabytes = measure_command(*train_arguments, "--out", run_directory)
    summary = json.loads((run_directory / "summary.json").read_text())
    overhead_seconds = total_seconds - summary["train_seconds"]
    print(f"train: first step at {startup_seconds:.2f} s; {total_seconds:.2f} s total, peak {peak_megabytes:.0f} MB")
    print(f"       {overhead_seconds:.2f} s excluding training; accuracy {summary['test_accuracy']:.2%}")

    from PIL import Image

    image_directory = directory / "images"
    image_directory.mkdir()
    for index in range(file_count):
        Image.effect_noise((28, 28), 50).save(image_directory / f"{index}.png")
    for count, path in (1, image_directory / "0.png"), (file_count, image_directory):
        _, total_seconds, peak_megabytes = measure_command("predict", run_directory, path)
        print(f"predict on {count:,} files: {total_seconds:.2f} s, peak {peak_megabytes:.0f} MB")


def time_signals(train_arguments, directory, trial_count, rng):
    for stop_signal in signal.SIGINT, signal.SIGTERM:
        delays = []
        for trial in range(trial_count):
            run_directory = directory / f"{stop_signal.name}{trial}"
            with start_command(*train_arguments, "--epochs", 1000, "--out", run_directory) as process:
                wait_until_training(process)
                time.sleep(rng.uniform(0.1, 1))
                process.send_signal(stop_signal)
                signal_time = time.perf_counter()
                _, stderr = process.communicate()
                delays.append(time.perf_counter() - signal_time)
            assert "--resume" in stderr, stderr
        print(f"{stop_signal.name}: the slowest of {trial_count} stops took {max(delays):.2f} s")


def check_kill_recovery(train_arguments, directory, trial_count, rng):
    """Kill each run at a random time between its first step and its exit, then resume it."""
    import fastconv as fc

    arguments = (*train_arguments, "--epochs", 3)
    reference_directory = directory / "uninterrupted"
    run_directory = directory / "killed"
    reference = measure_command(*arguments, "--out", reference_directory)
    expected_bytes = (reference_directory / "model.safetensors").read_bytes()
    unfinished_count = 0
    for _ in range(trial_count):
        with start_command(*arguments, "--out", run_directory) as process:
            wait_until_training(process)
            time.sleep(rng.uniform(0, reference.total_seconds - reference.startup_seconds))
            process.kill()
        for path in run_directory.glob("*.safetensors"):
            fc.load(path)
        unfinished_count += not (run_directory / "summary.json").exists()
        if (run_directory / "checkpoint.safetensors").exists():
            measure_command("train", "--resume", run_directory)
        else:
            measure_command(*arguments, "--out", run_directory)
        assert (run_directory / "model.safetensors").read_bytes() == expected_bytes
        shutil.rmtree(run_directory)
    print(f"SIGKILL: all {trial_count} runs ({unfinished_count} unfinished) loaded, and resumed to identical bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--signals", type=int, default=5)
    parser.add_argument("--files", type=int, default=100_000)
    arguments = parser.parse_args()
    train_arguments = ["train", arguments.data] if arguments.data else ["train"]
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        time_commands(train_arguments, Path(directory), arguments.files)
        time_signals(train_arguments, Path(directory), arguments.signals, rng)
        check_kill_recovery(train_arguments, Path(directory), arguments.kills, rng)


if __name__ == "__main__":
    main()
