"""A run uses the CPUs that it was allocated, whatever OpenMP or Open MPI pinned by default."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fastconv.runtime import affinity, topology
from tests.interpreter import ROOT
from tests.runtime.sysfs import make_smt_cores, mock_sysfs

CORES = topology.read_cores(frozenset(os.sched_getaffinity(0))) if affinity.HAS_AFFINITY else []
CPUS = [min(core.cpus) for core in CORES if not core.is_efficiency][:2]
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs affinity masks and two performance cores")

# Like Open MPI's mpiexec, it keeps its own mask and binds its one rank to the first CPU.
MOCK_MPIEXEC = """
import os, subprocess, sys
variables = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
command = sys.argv[sys.argv.index("--") + 1 :]
bind = lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
sys.exit(subprocess.call(command, env=os.environ | variables, preexec_fn=bind))
"""


def run_probe(*modules, launcher=(), cpus=CPUS, **variables):
    """The [thread count, CPUs] of each rank."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_NUM_THREADS"} | variables
    output = subprocess.check_output(
        [*launcher, sys.executable, "-m", "tests.runtime.affinity_probe", *modules],
        cwd=ROOT,
        env=environment,
        preexec_fn=lambda: os.sched_setaffinity(0, cpus),
        timeout=300,
    )
    return sorted(map(json.loads, output.splitlines()))


@pytest.mark.parametrize(
    "variables",
    [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads", "NUMBA_THREADING_LAYER": "workqueue"}],
    ids=["default layer", "workqueue"],
)
def test_openmp_binding_after_torch_import_uses_all_cpus(variables):
    pytest.importorskip("torch")
    assert run_probe("torch", **variables) == [[2, CPUS]]


def test_openmp_binding_keeps_taskset():
    assert run_probe("numba.np.ufunc.omppool", cpus=CPUS[1:], OMP_PROC_BIND="true") == [[1, CPUS[1:]]]


def test_explicit_openmp_place_is_kept():
    assert run_probe("numba.np.ufunc.omppool", OMP_PLACES=f"{{{CPUS[1]}}}") == [[1, CPUS[1:]]]


def test_ranks_with_openmp_binding_get_disjoint_cpus():
    pytest.importorskip("mpi4py")
    if not (mpiexec := shutil.which("mpiexec", path=Path(sys.executable).parent)):
        pytest.skip("mpiexec is not installed")
    results = run_probe("numba.np.ufunc.omppool", "mpi4py.MPI", launcher=(mpiexec, "-n", "2"), OMP_PROC_BIND="true")
    assert results == [[1, CPUS[:1]], [1, CPUS[1:]]]


@pytest.mark.parametrize(
    "options, variables, expected",
    [
        ([], {}, CPUS),
        (["--map-by", "ppr:1:node"], {"OMP_PROC_BIND": "true"}, CPUS),
        (["--bind-to", "core"], {}, CPUS[:1]),
        (["--map-by", "slot:PE=1"], {}, CPUS[:1]),
        ([], {"OMPI_MCA_hwloc_base_binding_policy": "core"}, CPUS[:1]),
        ([], {"OMPI_COMMAND": "taskset"}, CPUS[:1]),
    ],
)
def test_only_the_default_open_mpi_binding_is_replaced(options, variables, expected):
    launcher = sys.executable, "-c", MOCK_MPIEXEC, *options, "--"
    assert run_probe("numba.np.ufunc.omppool", launcher=launcher, **variables) == [[len(expected), expected]]


def test_ranks_are_bound_to_complete_cores(tmp_path, monkeypatch):
    mock_sysfs(tmp_path, monkeypatch, make_smt_cores(6))
    masks = []
    monkeypatch.setattr(affinity, "_assigned_cpus", None)
    monkeypatch.setattr(os, "sched_setaffinity", lambda thread_id, cpus: thread_id or masks.append(sorted(cpus)))
    for index in range(4):
        affinity._bind_to_partition(frozenset(range(12)), index, 4)
    assert masks == [[0, 6], [1, 2, 7, 8], [3, 9], [4, 5, 10, 11]]
