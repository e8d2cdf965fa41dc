"""A smoke test of bench/, without peers."""

import json
import subprocess
import sys

import pytest

from bench import nets
from bench.cases import EXTENDED_CASES, PREDICTION_CASES, REFERENCE_CASES, Case
from fastconv.graph import Loss
from tests.interpreter import ROOT


def test_flops_are_counted_for_direct_convolution():
    first_layer_macs = 6 * 25 * 28 * 28
    other_macs = 16 * 6 * 25 * 10 * 10 + 400 * 120 + 120 * 84 + 84 * 10
    assert nets.count_training_flops(nets.build_graph("lenet-tanh")) == 4 * first_layer_macs + 6 * other_macs


@pytest.mark.parametrize("net, expected", [("vgg", True), ("lenet-relu", False), ("separable", False)])
def test_winograd_dominated_nets_are_detected(net, expected):
    assert nets.is_mostly_3x3(nets.build_graph(net)) == expected


def test_every_net_builds():
    for case in *REFERENCE_CASES, *EXTENDED_CASES, *PREDICTION_CASES:
        assert nets.count_training_flops(nets.build_graph(case.net)) > 0


def test_backbone_is_named_by_image_size():
    case = Case("resnet18:64", 32)
    graph, loss = nets.build_graph_and_loss(case.net)
    assert str(case) == "resnet18:64:32"
    assert (graph.input.shape, graph.output.shape) == ((3, 64, 64), (10,))
    assert loss == Loss("cross_entropy")


def test_random_nets_are_determined_by_seed():
    first, same_seed, other_seed = (nets.describe_graph(nets.build_graph(f"random/{seed}")) for seed in (1, 1, 2))
    assert first == same_seed != other_seed


def test_case_keys_in_result_files_are_stable():
    assert str(Case("vgg", 8)) == "vgg:8"
    expected = "vgg:8 task=predict optimizer=adam threads=1 ranks=2 augmentation=affine profile=True samples=64"
    assert str(Case("vgg", 8, "predict", "adam", 1, 2, "affine", True, 64)) == expected


def test_command_times_fit_and_reports_ratio_to_reused_peer(tmp_path, monkeypatch):
    pytest.importorskip("pytest_benchmark")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # this variable disables pytest-benchmark
    peer_path = tmp_path / "peers.json"
    output_path = tmp_path / "output.json"
    peer_result = {"rate": 1000.0, "peak_megabytes": 1.0, "cut_short": False}
    peer_path.write_text(json.dumps({"results": {"mlp:128": {"torch/eager": peer_result, "fastconv": peer_result}}}))
    command = [sys.executable, "-m", "bench", "--case", "mlp:*", "--seconds", "0.02", "--rounds", "1"]
    command += ["--reuse-peers", peer_path, "--out", output_path]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

    record = json.loads(output_path.read_text())
    result = record["results"]["mlp:128"]["fastconv"]
    assert record.keys() == {"machine", "seconds", "rounds", "results", "failures", "peers_reused", "tables"}
    assert result.keys() == peer_result.keys()
    assert result["rate"] != peer_result["rate"]
    assert record["machine"]["peak"] > 0
    assert f"| torch/eager | {result['rate'] / 1000:.2f}x | 1.5x | 2x |" in process.stdout
    assert "reused" in process.stdout
