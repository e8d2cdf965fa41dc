"""The CPUs that are allocated to this process, which can be more than its affinity mask shows.

An OpenMP runtime with OMP_PROC_BIND pins the main thread to its first place, and Open MPI by default binds a rank as
if it had one thread. Both are corrected here. A taskset, a cpuset and an explicit binding are kept.
"""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fastconv.runtime.topology import CpuSet, get_partition

if TYPE_CHECKING:
    import psutil
    from mpi4py.MPI import Intracomm

HAS_AFFINITY = hasattr(os, "sched_setaffinity")
OPENMP_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
OPENMP_LIBRARY = re.compile(r"/.*/lib[gi]?omp5?(?:-\w+)?\.so[.\d]*$", re.MULTILINE)
OMP_PROC_BIND_PRIMARY = 2
# Options, MCA parameters and wrapper programs that choose CPUs. --map-by alone chooses only the order of the ranks.
EXPLICIT_BINDING = re.compile(
    r"(?:^|[\s/])(?:--?(?:bind-to|cpu-set|cpu-list|cpus-per-|slot-list|rf\b)|(?:taskset|numactl|hwloc-bind)\s)"
    r"|binding_policy|hwloc_\w+_(?:cpu_set|cpu_list|slot_list)|cpus_per_|rank_?file|:pe(?:-list)?=",
    re.IGNORECASE,
)

_assigned_cpus: CpuSet | None = None  # set once this module has bound the process


def _get_thread_mask() -> CpuSet:
    return frozenset(os.sched_getaffinity(0) if HAS_AFFINITY else range(os.cpu_count() or 1))


def _is_openmp_binding_requested() -> bool:
    return HAS_AFFINITY and any(os.environ.get(name, "false").lower() != "false" for name in OPENMP_BINDING_VARIABLES)


def get_openmp_places() -> list[CpuSet]:
    """The places that the loaded OpenMP runtimes bind their threads to."""
    if not _is_openmp_binding_requested():
        return []
    places = []
    with contextlib.suppress(OSError, AttributeError):
        for path in set(OPENMP_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace"))):
            runtime = ctypes.CDLL(path)
            place_count = runtime.omp_get_num_places()
            if runtime.omp_get_proc_bind() == OMP_PROC_BIND_PRIMARY:
                place_count = min(place_count, 1)
            for index in range(place_count):
                cpu_ids = (ctypes.c_int * runtime.omp_get_place_num_procs(index))()
                runtime.omp_get_place_proc_ids(index, cpu_ids)
                places.append(frozenset(cpu_ids))
    return places


def _get_process_mask() -> CpuSet:
    """The calling thread's mask, or all OpenMP places if the thread is pinned to one of them."""
    mask = _get_thread_mask()
    places = get_openmp_places()
    return mask.union(*places) if mask in places else mask


@functools.cache
def _find_open_mpi_launcher() -> psutil.Process | None:
    """The mpiexec or daemon that started this rank. None also if a wrapper in between changed the mask."""
    if not HAS_AFFINITY or "OMPI_COMM_WORLD_RANK" not in os.environ:
        return None
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        for ancestor in psutil.Process().parents():
            if "OMPI_COMM_WORLD_RANK" not in ancestor.environ():
                return ancestor
            if os.sched_getaffinity(ancestor.pid) != _get_process_mask():
                break
    return None


@functools.cache
def _has_default_binding() -> bool | None:
    """Whether Open MPI chose this rank's mask itself. None on a node that cannot see mpiexec's command line."""
    if (launcher := _find_open_mpi_launcher()) is None:
        return False
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(("OMPI_MCA_", "PRTE_MCA_"))]
    settings += [os.environ.get("OMPI_COMMAND", ""), *launcher.cmdline()]
    with contextlib.suppress(OSError):
        parameters = Path(os.path.expanduser("~/.openmpi/mca-params.conf")).read_text(errors="replace")
        settings += [line.partition("#")[0] for line in parameters.splitlines()]
    if EXPLICIT_BINDING.search(" ".join(settings)):
        return False
    return None if launcher.name() == "prted" else True  # Open MPI 5 does not export its options


def _bind_to_partition(cpus: CpuSet, index: int, count: int) -> None:
    """Bind every thread of this process to partition `index` of `count` partitions of `cpus`."""
    global _assigned_cpus
    with contextlib.suppress(OSError):  # a cpuset or a seccomp filter can forbid it
        os.sched_setaffinity(0, get_partition(cpus, index, count))
        _assigned_cpus = _get_thread_mask()
        for thread_id in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread_id), _assigned_cpus)


def _replace_default_binding() -> None:
    """Divide the launcher's CPUs among the ranks of this node."""
    if _assigned_cpus is not None or (launcher := _find_open_mpi_launcher()) is None:
        return
    with contextlib.suppress(ProcessLookupError):
        allocation = frozenset(os.sched_getaffinity(launcher.pid))
        if allocation != _get_process_mask():
            local_rank = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))
            local_size = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))
            _bind_to_partition(allocation, local_rank, local_size)


def acquire_cpus() -> CpuSet:
    """Return the CPUs that this process may run on, after replacing Open MPI's default binding."""
    if _has_default_binding():
        _replace_default_binding()
    return _assigned_cpus or _get_process_mask()


def divide_cpus(comm: Intracomm) -> int:
    """Collective. Assign each rank's CPUs, and return the number of ranks that share this rank's, itself included."""
    from mpi4py import MPI

    if True in comm.allgather(_has_default_binding()) and _has_default_binding() is None:
        _replace_default_binding()
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    assert isinstance(node, MPI.Intracomm)
    cpus = acquire_cpus()
    peers = [rank for rank, peer_cpus in enumerate(node.allgather(cpus)) if peer_cpus == cpus]
    if (
        len(peers) > 1 and _is_openmp_binding_requested()
    ):  # otherwise all ranks would pin its threads to the same places
        _bind_to_partition(cpus, peers.index(node.Get_rank()), len(peers))
        cpus = acquire_cpus()
    sharing_rank_count = sum(bool(cpus & peer_cpus) for peer_cpus in node.allgather(cpus))
    node.Free()
    return sharing_rank_count


@contextlib.contextmanager
def unpin_thread() -> Iterator[None]:
    """Let the threads that the `with` block creates inherit all of the process's CPUs."""
    cpus = acquire_cpus()
    mask = _get_thread_mask()
    if mask == cpus:
        yield
        return
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, mask)
