import functools
import os
import types

import numba
import psutil
import pytest
from numba.np.ufunc import parallel

from fastconv.data import limits
from fastconv.errors import LimitError
from fastconv.runtime import affinity, resources
from tests.runtime.sysfs import make_smt_cores, mock_sysfs

MB = 1 << 20


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    def write_files(membership, files):
        for name, text in {**files, "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=8000 * MB))
    return write_files


@pytest.fixture
def mock_smt_server(tmp_path, monkeypatch):
    """48 cores of two hardware threads, all allocated."""
    mock_sysfs(tmp_path, monkeypatch, make_smt_cores(48))
    monkeypatch.setattr(resources, "_count_threads", functools.cache(resources._count_threads.__wrapped__))
    monkeypatch.setattr(affinity, "acquire_cpus", lambda: frozenset(range(96)))
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 96)
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000"}, 48),
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "30000 100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 48),
    ],
)
def test_default_threads_respect_cores_and_quota(membership, files, expected, mock_cgroups, mock_smt_server):
    mock_cgroups(membership, files)
    assert resources.get_default_thread_count() == expected


def test_numba_num_threads_overrides_cores_and_quota(mock_cgroups, mock_smt_server):
    mock_cgroups("0::/", {"cpu.max": "200000 100000"})
    os.environ["NUMBA_NUM_THREADS"] = "96"
    assert resources.get_default_thread_count() == 96


def test_unbound_ranks_divide_the_physical_cores(mock_cgroups, mock_smt_server, monkeypatch):
    monkeypatch.setattr(affinity, "divide_cpus", lambda comm: 4)
    assert resources.get_default_thread_count(comm=object()) == 12


def test_pool_has_a_thread_for_every_smt_sibling(mock_cgroups, mock_smt_server, monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 1)
    monkeypatch.setattr(parallel, "NUM_THREADS", 1)
    monkeypatch.setattr(parallel, "_is_initialized", False)
    assert resources.get_default_thread_count() == 48
    assert numba.config.NUMBA_NUM_THREADS == 96


@pytest.mark.parametrize(
    "membership, files, expected_mb",
    [
        pytest.param("0::/job", {"job/memory.max": "max", "job/memory.current": 900 * MB}, 8000, id="unlimited"),
        pytest.param("0::/job", {"job/memory.max": 1000 * MB, "job/memory.current": 900 * MB}, 100, id="usage"),
        pytest.param("0::/job", {"job/memory.max": 1000 * MB, "job/memory.current": 1001 * MB}, 0, id="exceeded"),
        pytest.param(
            "0::/",
            {
                "memory.max": 1000 * MB,
                "memory.current": 900 * MB,
                "memory.stat": f"file {800 * MB}\nshmem {300 * MB}\nactive_file {200 * MB}\ninactive_file {300 * MB}",
            },
            600,
            id="page cache but not tmpfs",
        ),
        pytest.param(
            "0::/pod/job",
            {
                "pod/job/memory.max": 1000 * MB,
                "pod/job/memory.current": 100 * MB,
                "pod/memory.max": 4000 * MB,
                "pod/memory.current": 3800 * MB,
            },
            200,
            id="usage of a sibling",
        ),
        pytest.param(
            "4:memory:/docker/absent\n0::/",
            {
                "memory/memory.limit_in_bytes": 1000 * MB,
                "memory/memory.usage_in_bytes": 900 * MB,
                "memory/memory.stat": f"inactive_file {10 * MB}\ntotal_inactive_file {300 * MB}",
            },
            400,
            id="v1",
        ),
    ],
)
def test_memory_limit_subtracts_usage(membership, files, expected_mb, mock_cgroups):
    mock_cgroups(membership, files)
    assert resources.get_memory_limit() == expected_mb * MB


@pytest.mark.parametrize("require_memory", [limits.require_data_memory, resources.require_memory])
def test_readers_and_executor_count_container_usage(require_memory, mock_cgroups):
    mock_cgroups("0::/", {"memory.max": 1000 * MB, "memory.current": 800 * MB})
    require_memory(150 * MB, "the array")
    with pytest.raises(LimitError, match="the array"):
        require_memory(250 * MB, "the array")
