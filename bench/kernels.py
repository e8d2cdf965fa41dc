"""python -m bench.kernels: the kernel library against PyTorch, SciPy, NumPy and OpenCV, from Python, in float32.

Each library runs in a process of its own, and allocates its results, with glibc told to keep freed memory: otherwise
page faults dominate the large cases. Each case reports its minimum time over all of the library's runs.
"""

import fnmatch
import json
import math
import os
import statistics
import subprocess
import sys
import timeit
from functools import partial

import click
import numpy as np

from bench.session import KEEP_MEMORY_ENVIRONMENT
from bench.tables import format_number, format_ratio, format_table

# name: (input_shape, weight_shape, stride, padding, groups)
CONVOLUTIONS = {
    "LeNet C1": ((128, 1, 32, 32), (6, 1, 5, 5), 1, 0, 1),
    "LeNet C3": ((128, 6, 14, 14), (16, 6, 5, 5), 1, 0, 1),
    "LeNet C5": ((128, 16, 5, 5), (120, 16, 5, 5), 1, 0, 1),
    "3x3, 3 to 32": ((64, 3, 32, 32), (32, 3, 3, 3), 1, 1, 1),
    "3x3, 16": ((64, 16, 32, 32), (16, 16, 3, 3), 1, 1, 1),
    "3x3, 32": ((32, 32, 32, 32), (32, 32, 3, 3), 1, 1, 1),
    "3x3, 64": ((32, 64, 16, 16), (64, 64, 3, 3), 1, 1, 1),
    "3x3, 128": ((32, 128, 14, 14), (128, 128, 3, 3), 1, 1, 1),
    "3x3, 256": ((32, 256, 8, 8), (256, 256, 3, 3), 1, 1, 1),
    "3x3, 23 to 41": ((20, 23, 27, 19), (41, 23, 3, 3), 1, 0, 1),
    "5x5, 32 to 64": ((32, 32, 14, 14), (64, 32, 5, 5), 1, 2, 1),
    "1x1, 64 to 128": ((32, 64, 16, 16), (128, 64, 1, 1), 1, 0, 1),
    "1x1, 256 to 64": ((16, 256, 14, 14), (64, 256, 1, 1), 1, 0, 1),
    "depthwise 3x3": ((32, 64, 32, 32), (64, 1, 3, 3), 1, 1, 64),
    "depthwise 5x5 / 2": ((32, 96, 28, 28), (96, 1, 5, 5), 2, 2, 96),
    "3x3 / 2": ((32, 32, 32, 32), (64, 32, 3, 3), 2, 1, 1),
    "7x7 / 2": ((8, 3, 128, 128), (32, 3, 7, 7), 2, 3, 1),
    "series, 1 to 16": ((8, 1, 100_000), (16, 1, 9), 1, 4, 1),
    "series, 32": ((8, 32, 10_000), (32, 32, 5), 1, 2, 1),
    "batch 1, LeNet C3": ((1, 6, 14, 14), (16, 6, 5, 5), 1, 0, 1),
    "batch 1, 3 to 16": ((1, 3, 224, 224), (16, 3, 3, 3), 1, 1, 1),
    "batch 1, 64": ((1, 64, 56, 56), (64, 64, 3, 3), 1, 1, 1),
    "image, 3x3": ((1, 1, 1000, 1000), (1, 1, 3, 3), 1, 0, 1),
    "image, 10x10": ((1, 1, 1000, 1000), (1, 1, 10, 10), 1, 0, 1),
    "image, 100 at 10": ((1, 1, 1000, 1000), (100, 1, 10, 10), 10, 0, 1),
    "image, 100 at 8": ((1, 1, 1000, 1000), (100, 1, 10, 10), 8, 0, 1),
}
PASSES = {"forward": "", "input": "_input", "weight": "_weight"}
SIZES = {"30,000": (5, 6, 32, 32), "10^6": (16, 16, 64, 64), "10^8": (24, 64, 256, 256)}
ELEMENTWISE = "tanh", "sigmoid", "relu", "softmax", "avg_pool2d", "max_pool2d", "max_pool2d_backward"
RUN_ORDER = "fastconv", "torch", "scipy", "fastconv", "torch", "opencv", "numpy", "fastconv", "torch"


def make_random_array(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def make_convolution_calls(library, shape, weight_shape, stride, padding, groups):
    """Yield (pass name, callable), once for each implementation that `library` has."""
    x = make_random_array(shape)
    w = make_random_array(weight_shape)
    name = f"conv{len(shape) - 2}d"
    sizes = ((size + 2 * padding - k) // stride + 1 for size, k in zip(shape[2:], weight_shape[2:], strict=True))
    dy = make_random_array((shape[0], weight_shape[0], *sizes))
    options = {"stride": stride, "padding": padding, "groups": groups}
    is_single_plane = shape[:2] == weight_shape[:2] == (1, 1)
    if library == "fastconv":
        from fastconv import kernels

        functions = [getattr(kernels, name + suffix) for suffix in PASSES.values()]
    elif library == "torch":
        import torch

        x, w, dy = map(torch.from_numpy, (x, w, dy))
        functions = getattr(torch, name), *(getattr(torch.nn.grad, name + suffix) for suffix in ("_input", "_weight"))
    elif library == "scipy" and is_single_plane:
        from scipy import fft, signal

        x, w, dy = (array[0, 0] for array in (x, w, dy))
        methods = signal.fftconvolve, signal.oaconvolve, signal.convolve2d
        with fft.set_workers(-1):
            for pass_name, operands in zip(PASSES, ((x, w, "valid"), (dy, w, "full"), (x, dy, "valid")), strict=True):
                yield from ((pass_name, partial(method, *operands)) for method in methods)
        return
    elif library == "opencv" and is_single_plane:
        import cv2

        yield "forward", partial(cv2.filter2D, x[0, 0], -1, w[0, 0], borderType=cv2.BORDER_CONSTANT)
        return
    else:
        return
    operands_by_pass = (x, w), (shape, w, dy), (x, weight_shape, dy)
    for pass_name, function, operands in zip(PASSES, functions, operands_by_pass, strict=True):
        yield pass_name, partial(function, *operands, **options)


def make_elementwise_calls(library, shape):
    """Yield (kernel name, callable), in the order of ELEMENTWISE."""
    x = make_random_array(shape)
    dy = x[:, :, ::2, ::2].copy()
    if library == "fastconv":
        from fastconv import kernels as K

        functions = K.tanh, K.sigmoid, K.relu, K.softmax, partial(K.avg_pool2d, kernel_size=2)
        functions += partial(K.max_pool2d, kernel_size=2), lambda x: K.max_pool2d_backward(x, dy, 2)
    elif library == "torch":
        import torch
        from torch.nn import functional as F

        x, dy = map(torch.from_numpy, (x, dy))
        _, indices = F.max_pool2d(x, 2, return_indices=True)
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        functions = torch.tanh, torch.sigmoid, torch.relu, lambda x: x.softmax(-1), lambda x: F.avg_pool2d(x, 2)
        functions += lambda x: F.max_pool2d(x, 2), lambda x: backward(dy, x, 2, 2, 0, 1, False, indices)
    elif library == "numpy":

        def compute_softmax(x):
            exponentials = np.exp(x - x.max(-1, keepdims=True))
            return exponentials / exponentials.sum(-1, keepdims=True)

        def pool_2x2(reduce, x):
            return reduce((rows := reduce(x[:, :, ::2], x[:, :, 1::2]))[..., ::2], rows[..., 1::2])

        functions = np.tanh, lambda x: 1 / (1 + np.exp(-x)), lambda x: np.maximum(x, 0), compute_softmax
        functions += lambda x: pool_2x2(np.add, x) / 4, partial(pool_2x2, np.maximum)
    else:
        return
    yield from zip(ELEMENTWISE, (partial(function, x) for function in functions), strict=False)


def measure_seconds(call):
    call()
    call_count = math.ceil(0.02 / timeit.timeit(call, number=1))
    return min(timeit.repeat(call, number=call_count, repeat=5 if call_count > 1 else 3)) / call_count


def measure_library(library, pattern):
    """{case: {call: seconds}}, in this process."""
    cases = {name: partial(make_convolution_calls, library, *case) for name, case in CONVOLUTIONS.items()}
    cases |= {name: partial(make_elementwise_calls, library, shape) for name, shape in SIZES.items()}
    cases["tiny"] = partial(make_convolution_calls, library, (1, 1, 8, 8), (2, 1, 3, 3), 1, 0, 1)
    results = {name: {} for name in fnmatch.filter(cases, pattern)}
    for name, timings in results.items():
        for key, call in cases[name]():
            timings[key] = min(timings.get(key, math.inf), measure_seconds(call))
    return results


def print_report(results):
    def get_peer_seconds(case, key, *peers):
        return min(filter(None, (results[peer][case].get(key) for peer in peers)), default=math.nan)

    fastconv_seconds = results["fastconv"]
    rows = []
    speedups = []
    for case in (name for name in CONVOLUTIONS if name in fastconv_seconds):
        row = {"Case": case, "Input": CONVOLUTIONS[case][0], "Weight": CONVOLUTIONS[case][1]}
        for key in PASSES:
            speedups.append(get_peer_seconds(case, key, "torch", "scipy") / fastconv_seconds[case][key])
            row[f"{key.title()} ms"] = (
                f"{format_number(1e3 * fastconv_seconds[case][key], '.3g')} ({format_ratio(speedups[-1])})"
            )
        peer_seconds = sum(get_peer_seconds(case, key, "torch", "scipy") for key in PASSES)
        row["All three"] = format_ratio(peer_seconds / sum(fastconv_seconds[case].values()))
        rows.append(row | {"filter2D ms": format_number(1e3 * get_peer_seconds(case, "forward", "opencv"), ".3g")})
    print(format_table("Convolution: fastconv's time, and its speedup over the faster of PyTorch and SciPy", rows))
    if speedups:
        mean = math.exp(statistics.fmean(map(math.log, speedups)))
        print(f"\nGeometric mean: {format_ratio(mean)}. Minimum: {format_ratio(min(speedups))}.\n")
    rows = [{"Kernel": key} for key in ELEMENTWISE]
    for size in (name for name in SIZES if name in fastconv_seconds):
        for row, (key, seconds) in zip(rows, fastconv_seconds[size].items(), strict=True):
            speedup = get_peer_seconds(size, key, "torch", "numpy") / seconds
            row[f"{size} elements, ms"] = f"{format_number(1e3 * seconds, '.3g')} ({format_ratio(speedup)})"
    print(format_table("Pooling and activations, over the faster of PyTorch and NumPy", rows))
    if "tiny" in fastconv_seconds:
        print(f"\nA tiny conv2d call: {1e6 * fastconv_seconds['tiny']['forward']:.1f} microseconds.")


@click.command()
@click.option("--case", "pattern", default="*", help="Only the cases that match, e.g. '3x3*'.")
@click.option("--library", hidden=True)
def main(pattern, library):
    """Time the kernels, and print the tables."""
    if library:
        print(json.dumps(measure_library(library, pattern)))
        return
    results = {}
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")
    } | KEEP_MEMORY_ENVIRONMENT
    for name in RUN_ORDER:
        command = [sys.executable, "-m", "bench.kernels", "--case", pattern, "--library", name]
        for case, calls in json.loads(subprocess.check_output(command, env=environment)).items():
            minima = results.setdefault(name, {}).setdefault(case, {})
            minima.update({key: min(seconds, minima.get(key, math.inf)) for key, seconds in calls.items()})
    print_report(results)


if __name__ == "__main__":
    main()
