"""python -m bench.startup: start-up time, model operations other than training steps, and CPU contention."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import fastconv as fc
from bench.tables import format_table

FIRST_STEP_SCRIPT = """
import numpy as np
import fastconv as fc
x = np.random.default_rng(0).integers(0, 256, {shape}, np.uint8)
y = np.arange(len(x)) % 10
_, model = fc.models.for_data({name!r}, x, y)
model.fit(x[: model.recipe.batch_size], y[: model.recipe.batch_size], epochs=1)
"""
# It prints the time until the first step has ended, less that of a later step.
BACKBONE_SCRIPT = """
import time
start_time = time.perf_counter()
import numpy as np
import fastconv as fc
x = np.random.default_rng(0).integers(0, 256, (32, 3, 224, 224), np.uint8)
y = np.arange(len(x)) % 10
model = fc.models.BACKBONES[{name!r}](x.shape[1:], 10)
model.fit(x, y, epochs=1, batch_size=len(x))
seconds = time.perf_counter() - start_time
print(seconds - model.fit(x, y, epochs=1, batch_size=len(x)).train_seconds)
"""
FIRST_KERNEL_SCRIPT = """
import numpy as np
import numba
from fastconv import kernels as K
x = np.ones((1, 1, 8, 8), np.float32)
{call}
"""
KERNEL_CALLS = (
    "K.conv2d(x, x)",
    "K.conv2d_weight(x, x.shape, x[..., :1, :1])",
    "K.max_pool2d(x, 2)",
    "K.tanh(x)",
    "numba.njit(lambda x: K.conv2d(x, x))(x)",
)
# After warm-up it prints a line and waits for one, so that several processes can start at the same time.
TRAINING_SCRIPT = """
import fastconv as fc
data = fc.load_data()
model = fc.models.lenet5()
model.fit(data.train.x, data.train.y, epochs=1, batch_size=32)
print(flush=True)
input()
print(model.fit(data.train.x, data.train.y, epochs=25, batch_size=32).train_seconds)
"""
# name: (process count, Numba threading layer)
CONTENTION_CASES = {
    "One process, OpenMP": (1, "omp"),
    "One process, workqueue": (1, "workqueue"),
    "Two processes, OpenMP": (2, "omp"),
}


def time_call(function, *args, **kwargs):
    start_time = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start_time


def time_cold_and_warm_start(name, script):
    """Run `script` twice with one initially empty compile cache, and return a table row."""
    command = [sys.executable, "-c", script]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"FASTCONV_CACHE_DIR": cache_directory}
        cold_seconds = time_call(subprocess.run, command, env=environment, check=True)
        warm_seconds = time_call(subprocess.run, command, env=environment, check=True)
    return {"A new process": name, "Empty cache": f"{cold_seconds:.1f}", "Warm cache": f"{warm_seconds:.2f}"}


def benchmark_startup():
    scripts = {"import fastconv": "import fastconv"}
    for name, build_preset in fc.models.PRESETS.items():
        model = build_preset()
        shape = (640, *(model.preprocessing.raw_shape or model.input_shape))
        scripts[f"One step of {name}"] = FIRST_STEP_SCRIPT.format(name=name, shape=shape)
    scripts |= {call: FIRST_KERNEL_SCRIPT.format(call=call) for call in KERNEL_CALLS}
    rows = [time_cold_and_warm_start(name, script) for name, script in scripts.items()]
    return format_table("Start-up (seconds)", rows)


def benchmark_backbone_startup():
    rows = []
    for name, backbone in fc.models.BACKBONES.items():
        backbone()  # downloads the weights
        command = [sys.executable, "-c", BACKBONE_SCRIPT.format(name=name)]
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = os.environ | {"FASTCONV_CACHE_DIR": cache_directory}
            cold, *warm = (float(subprocess.check_output(command, env=environment)) for _ in range(6))
        warm_text = f"{np.median(warm):.1f} ({min(warm):.1f} to {max(warm):.1f})"
        rows.append({"Backbone": name, "Empty cache": f"{cold:.1f}", "Warm cache, median of five": warm_text})
    return format_table("Start-up besides the first step itself (seconds)", rows)


def time_concurrent_training(process_count, threading_layer):
    """The training time of the slowest of `process_count` processes that start at the same time."""
    command = [sys.executable, "-c", TRAINING_SCRIPT]
    environment = os.environ | {"NUMBA_THREADING_LAYER": threading_layer}
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, env=environment, **streams) for _ in range(process_count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return max(float(process.communicate()[0]) for process in processes)


def benchmark_contention():
    timings = [[time_concurrent_training(*case) for case in CONTENTION_CASES.values()] for _ in range(3)]
    min_seconds = np.min(timings, axis=0)
    rows = [
        {"": name, "Seconds": f"{seconds:.2f}", "Ratio": f"{seconds / min_seconds[0]:.2f}"}
        for name, seconds in zip(CONTENTION_CASES, min_seconds, strict=True)
    ]
    return format_table("LeNet-5 at batch 32", rows)


def train_deep_net(x, y):
    layers = [layer for _ in range(100) for layer in (fc.Conv2D(32, 3, padding=1), fc.BatchNorm(), fc.ReLU())]
    model = fc.Sequential([*layers, fc.GlobalAvgPool2D(), fc.Dense(10)], x.shape[1:])
    model.train_on_batch(x, y)


def benchmark_model_operations(directory):
    x = np.random.default_rng(0).integers(0, 256, (2000, 3, 32, 32), np.uint8)
    y = np.arange(2000) % 10
    vgg = fc.models.vgg()
    vgg.fit(x[:64], y[:64], epochs=1)
    operations = {
        "Plan 300 layers and run one step": lambda: train_deep_net(x[:16, :, :8, :8], y[:16]),
        "Evaluate vgg on 2,000 images": lambda: vgg.evaluate(x, y),
        "Save vgg": lambda: vgg.save(directory / "vgg.safetensors"),
        "Load it and predict one image": lambda: fc.load(directory / "vgg.safetensors").predict(x[:1]),
        "Export it": lambda: vgg.export(directory / "vgg.onnx"),
    }
    rows = [
        {"": name, "Seconds": f"{min(time_call(operation), time_call(operation)):.3f}"}
        for name, operation in operations.items()
    ]
    return format_table("With a warm cache", rows)


def measure_denormal_slowdown():
    """The time of Adam's last epochs over its first.

    Half of the pixels are zero in all samples but one, so their moments decay toward denormal values.
    """
    digits = fc.load_data().train
    x = digits.x.copy()
    x[1:, :, ::2] = 0
    model = fc.Sequential([fc.Flatten(), fc.Dense(64), fc.ReLU(), fc.Dense(10)], (1, 28, 28))
    epoch_seconds = model.fit(x / np.float32(255), digits.y, epochs=60, batch_size=16)["seconds"]
    return np.median(epoch_seconds[-5:]) / np.median(epoch_seconds[:5])


def main():
    print(benchmark_startup(), end="\n\n", flush=True)
    print(benchmark_backbone_startup(), end="\n\n", flush=True)
    print(benchmark_contention(), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        print(benchmark_model_operations(Path(directory)), end="\n\n", flush=True)
    print(f"Late epochs of Adam over early ones: {measure_denormal_slowdown():.2f}")


if __name__ == "__main__":
    main()
