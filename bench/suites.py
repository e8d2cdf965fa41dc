"""The single-process suites. Each times its cases and reports its tables."""

import json
import math
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from bench import nets
from bench.cases import EXTENDED_CASES, LATENCY_CASES, PREDICTION_CASES, REFERENCE_CASES, Case
from bench.comparisons import compare_with_baselines, compare_with_peers, compute_peak_fraction
from bench.session import SCRIPTS_DIRECTORY
from bench.tables import format_check, format_floor_columns, format_number, format_ratio, format_table


def run_reference_suite(session):
    compare_with_peers(session, "Training the reference nets", REFERENCE_CASES)

    comparisons = [(Case("preset/lenet5", size), Case("lenet-tanh", size), 0.8) for size in (128, 32)]
    compare_with_baselines(session, "LeNet-5 against lenet-tanh", comparisons)

    peak_megabytes = {}
    for case in session.select_cases(REFERENCE_CASES):
        for mode, result in session.results.get(str(case), {}).items():
            peak_megabytes[mode] = max(peak_megabytes.get(mode, 0), result["peak_megabytes"])
    rows = [{"Mode": mode, "MB": format_number(megabytes)} for mode, megabytes in peak_megabytes.items()]
    session.report(format_table("Peak memory of each process over all of its cases", rows))


def run_extended_suite(session):
    compare_with_peers(session, "Training other nets, optimizers and batch sizes", EXTENDED_CASES)


def run_random_suite(session, seed):
    rng = random.Random(seed)
    cases = session.select_cases(Case(f"random/{seed}.{index}", round(2 ** rng.uniform(3, 9))) for index in range(10))
    session.measure_cases(cases, ["fastconv", *session.get_peer_modes()])
    rows = []
    ratios = []
    for case in cases:
        graph = nets.build_graph(case.net)
        rate = session.get_result(case)
        peer_rate, peer_mode = session.get_fastest_peer(case)
        peer_peak_fraction = compute_peak_fraction(session, graph, peer_rate)
        floor = 1 if peer_peak_fraction > 0.6 and not nets.is_mostly_3x3(graph) else 1.5
        ratio = rate / peer_rate
        row = {
            "Case": case,
            "Input, filters x kernel / stride": nets.describe_graph(graph),
            "fastconv": format_number(rate),
            "Peer": format_number(peer_rate),
            "Fastest peer": peer_mode,
            "Peer's fraction of peak": format_number(peer_peak_fraction, ".0%"),
            "Ratio": format_ratio(ratio),
            **format_floor_columns(ratio, floor, ".2f"),
        }
        rows.append(row)
        ratios.append(ratio)
    session.report(format_table("Training random nets (samples per second)", rows))
    if ratios:
        mean = math.exp(statistics.fmean(map(math.log, ratios)))
        session.report(f"Geometric mean: {format_ratio(mean)}. Floor of 2.5x met: {format_check(mean, 2.5)}")


def run_prediction_suite(session):
    session.measure_cases([*PREDICTION_CASES, *LATENCY_CASES], ["fastconv", *session.get_peer_modes("predict")])
    compare_with_peers(session, "Prediction", PREDICTION_CASES)
    rows = []
    for case in session.select_cases(LATENCY_CASES):
        rates = {"fastconv": session.get_result(case)}
        rates |= {peer: session.get_fastest_peer(case, peer).rate for peer in ("onnxruntime", "torch")}
        row = {
            "Net": case.net,
            **{engine: format_number(1e6 / rate, ".1f") for engine, rate in rates.items()},
            "Faster than onnxruntime": format_check(rates["fastconv"] / rates["onnxruntime"], 1),
        }
        rows.append(row)
    session.report(format_table("Predicting one image (microseconds)", rows))


def run_scaling_suite(session):
    epoch_cases = session.select_cases(Case("convnet", 128, sample_count=count) for count in (12_800, 128_000))
    memory_cases = session.select_cases(
        replace(case, sample_count=4 * case.batch_size) for case in [*REFERENCE_CASES, *EXTENDED_CASES]
    )
    cases = [*epoch_cases, *memory_cases]
    # Fill the compile cache first, so that the compiler's memory is not measured.
    session.measure_cases([replace(case, sample_count=None) for case in cases])
    session.measure_cases(cases)
    session.measure_cases(memory_cases, [mode for mode in session.get_peer_modes() if mode == "torch/eager"])

    rows = []
    for case in epoch_cases:
        data_megabytes = case.sample_count * 4 * 28 * 28 / 1e6
        peak_megabytes = session.get_result(case, metric="peak_megabytes")
        row = {
            "Samples": format_number(case.sample_count),
            "Seconds": format_number(case.sample_count / session.get_result(case), ".2f"),
            "Data MB": format_number(data_megabytes),
            "Peak MB": format_number(peak_megabytes),
            "Peak minus data": format_number(peak_megabytes - data_megabytes),
        }
        rows.append(row)
    session.report(format_table("One epoch of convnet:128 on ten times the samples", rows))

    rows = []
    for case in memory_cases:
        peak_megabytes = session.get_result(case, "fastconv", "peak_megabytes")
        torch_megabytes = session.get_result(case, "torch/eager", "peak_megabytes")
        row = {
            "Case": replace(case, sample_count=None),
            "fastconv": format_number(peak_megabytes),
            "torch/eager": format_number(torch_megabytes),
            "Lower": format_check(torch_megabytes / peak_megabytes, 1),
        }
        rows.append(row)
    session.report(format_table("Peak memory of a new process (MB)", rows))


def _time_train_command(session, mnist, *options):
    """The wall time of fastconv-train, and the contents of its summary.json."""
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        command = [shutil.which("fastconv-train", path=SCRIPTS_DIRECTORY), mnist, "--out", run_directory, *options]
        start_time = time.perf_counter()
        subprocess.run(command, env=session.environment, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start_time
        return seconds, json.loads((run_directory / "summary.json").read_text())


def run_end_to_end_suite(session, mnist):
    """The complete training command against PyTorch's training steps, in PyTorch's fastest mode."""
    _time_train_command(session, mnist, "--epochs", "1")  # fills the compile cache
    seconds, summary = _time_train_command(session, mnist)

    optimizer = "adam" if summary["optimizer"].startswith("adam") else "sgd"
    short_case = Case("preset/lenet5", summary["batch_size"], optimizer=optimizer)
    session.measure_cases([short_case], session.get_peer_modes(prefix="torch"))
    torch_mode = session.get_fastest_peer(short_case).mode
    full_case = replace(short_case, sample_count=summary["epochs"] * summary["train_samples"])
    if torch_mode != "-":
        session.measure_cases([full_case], [torch_mode])
    torch_seconds = full_case.sample_count / session.get_result(full_case, torch_mode)

    row = {
        "Epochs": summary["epochs"],
        "Batch": full_case.batch_size,
        "fastconv-train, complete command": format_number(seconds, ".1f"),
        "Test accuracy": format_number(summary["test_accuracy"], ".2%"),
        "PyTorch, steps only": format_number(torch_seconds, ".1f"),
        "Mode": torch_mode,
        "Ratio": format_ratio(torch_seconds / seconds),
        **format_floor_columns(torch_seconds / seconds, 3),
    }
    session.report(format_table("LeNet-5 on MNIST (seconds)", [row]))
