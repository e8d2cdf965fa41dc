"""The default thread count and the ranks' partitions, on mock machines."""

import os
import sys

import psutil
import pytest

from fastconv.runtime import topology
from tests.runtime.sysfs import make_single_cores, make_smt_cores, mock_sysfs


def make_intel_hybrid(performance_count, efficiency_count):
    """The performance cores come first, with adjacent siblings."""
    start = 2 * performance_count
    stop = start + efficiency_count
    cores = [[cpu, cpu + 1] for cpu in range(0, start, 2)] + make_single_cores(start, stop)
    return cores, {"cpu_atom/cpus": f"{start}-{stop - 1}"}


def make_arm_machine(*capacities):
    files = {f"system/cpu/cpu{cpu}/cpu_capacity": capacity for cpu, capacity in enumerate(capacities)}
    return make_single_cores(0, len(capacities)), files


def get_partitions(cpus, count):
    return [sorted(topology.get_partition(frozenset(cpus), index, count)) for index in range(count)]


@pytest.mark.parametrize(
    "machine, cpus, expected",
    [
        pytest.param((make_smt_cores(16), {}), range(32), 16, id="SMT server"),
        pytest.param((make_smt_cores(16), {}), [2, 3, 18, 19], 2, id="mask of sibling pairs"),
        pytest.param((make_smt_cores(16), {}), range(14, 20), 6, id="mask without siblings"),
        pytest.param(([[0, 1, 2, 3], [4, 5, 6, 7]], {}), range(8), 2, id="SMT4"),
        pytest.param(make_intel_hybrid(8, 8), range(24), 8, id="8P+8E"),
        pytest.param(make_intel_hybrid(2, 8), range(12), 10, id="2P+8E"),
        pytest.param(make_intel_hybrid(8, 8), range(14, 20), 5, id="mask of 1P+4E"),
        pytest.param(make_intel_hybrid(8, 8), range(16, 20), 4, id="mask of efficiency cores"),
        pytest.param(
            (make_single_cores(0, 8), {"cpu_atom/cpus": "4-5", "cpu_lowpower/cpus": "6-7"}), range(8), 4, id="low power"
        ),
        pytest.param(make_arm_machine(*[414] * 4, *[1024] * 4), range(8), 4, id="big.LITTLE 4+4"),
        pytest.param(make_arm_machine(*[381] * 4, 1024, 1024), range(6), 6, id="big.LITTLE 2+4"),
        pytest.param(make_arm_machine(*[280] * 3, *[855] * 4, 1024), range(8), 5, id="prime, big and little"),
        pytest.param(make_arm_machine(*[1024] * 4, 1002, 980, 940, 901), range(8), 8, id="favoured cores"),
        pytest.param(make_arm_machine(1024, 1024), range(4), 4, id="some files missing"),
        pytest.param(([], {}), range(6), 6, id="no sysfs"),
        pytest.param(
            ([], {"system/cpu/cpu0/topology/core_cpus_list": "0-x", "cpu_atom/cpus": ""}), range(2), 2, id="malformed"
        ),
    ],
)
def test_compute_core_count_on_linux(machine, cpus, expected, tmp_path, monkeypatch):
    mock_sysfs(tmp_path, monkeypatch, *machine)
    assert topology.count_compute_cores(frozenset(cpus)) == expected


def test_old_kernel_lists_thread_siblings(tmp_path, monkeypatch):
    mock_sysfs(tmp_path, monkeypatch, make_smt_cores(4), sibling_file="thread_siblings_list")
    assert topology.count_compute_cores(frozenset(range(8))) == 4


def test_counting_opens_two_files_for_each_core(tmp_path, monkeypatch):
    mock_sysfs(tmp_path, monkeypatch, make_smt_cores(128))
    paths = []
    open_file = os.open
    monkeypatch.setattr(os, "open", lambda path, flags: paths.append(path) or open_file(path, flags))
    assert topology.count_compute_cores(frozenset(range(256))) == 128
    assert len(paths) <= 2 * 128 + len(topology.INTEL_EFFICIENCY_PMUS)


@pytest.mark.parametrize(
    "platform, level_counts, physical_count, expected",
    [
        ("darwin", [12, 4], 16, 12),
        ("darwin", [4, 6], 10, 10),
        ("darwin", [], 8, 8),
        ("win32", [], 8, 8),
        ("win32", [], None, 16),
        ("freebsd14", [], 32, 16),
    ],
)
def test_compute_core_count_on_other_platforms(platform, level_counts, physical_count, expected, monkeypatch):
    values = {f"hw.perflevel{level}.physicalcpu": count for level, count in enumerate(level_counts)}
    values["hw.nperflevels"] = len(level_counts)
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(topology, "_read_sysctl", values.__getitem__)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16 if logical else physical_count)
    assert topology.count_compute_cores(frozenset(range(16))) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs sysfs")
def test_host_core_count_matches_psutil():
    assert len(topology.read_cores(topology._read_cpu_list("system/cpu/online"))) == psutil.cpu_count(logical=False)


def test_partitions_keep_packages_and_siblings_together(tmp_path, monkeypatch):
    packages = {f"system/cpu/cpu{cpu}/topology/physical_package_id": cpu % 2 for cpu in range(8)}
    mock_sysfs(tmp_path, monkeypatch, make_smt_cores(4), packages)
    assert get_partitions(range(8), 2) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert get_partitions(range(8), 3) == [[0, 4], [2, 6], [1, 3, 5, 7]]


def test_more_ranks_than_cores_share_them(tmp_path, monkeypatch):
    mock_sysfs(tmp_path, monkeypatch, make_smt_cores(2))
    assert get_partitions(range(4), 4) == [[0], [2], [1], [3]]
    assert get_partitions([0, 1], 4) == [[0], [0], [1], [1]]


def test_ranks_share_both_core_classes(tmp_path, monkeypatch):
    mock_sysfs(tmp_path, monkeypatch, *make_intel_hybrid(2, 4))
    assert get_partitions(range(8), 2) == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert get_partitions(range(8), 3) == [[0, 1, 2, 3], [4, 5], [6, 7]]
