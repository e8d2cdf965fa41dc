"""The cores and the memory that this process may use, within the limits of its container."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fastconv.errors import LimitError
from fastconv.runtime import affinity, topology

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
# Fields of memory.stat that the kernel reclaims before an OOM kill. Unlike `file` and `cache`, they exclude tmpfs.
RECLAIMABLE_FIELDS = "active_file", "inactive_file", "slab_reclaimable"
MAX_UNCHECKED_BYTES = 64 << 20  # reading the memory limit takes longer than a small allocation


def _read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _find_cgroups(controller: str) -> Iterator[Path]:
    """The directories of this process's control group and of every ancestor, in cgroup v1 and v2."""
    for line in _read_text(CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for path in Path(group), *Path(group).parents:
                yield CGROUP_ROOT / controllers / path.relative_to("/")


def _read_integers(cgroup: Path, *names: str) -> list[int]:
    """The values in those of the files `names` that exist. Empty for "max" and "-1", which mean no limit."""
    tokens = [token for name in names for token in _read_text(cgroup / name).split()]
    return [int(token) for token in tokens] if all(token.isdigit() for token in tokens) else []


def _get_cpu_quota() -> float:
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    limits = filter(None, (_read_integers(cgroup, *names) for cgroup in _find_cgroups("cpu")))
    return min((quota / period for quota, period in limits), default=math.inf)


def grow_numba_pool() -> None:
    """Numba sizes its pool from the affinity mask at import. Correct that while the pool has not started."""
    from numba import config
    from numba.np.ufunc import parallel

    cpu_count = len(affinity.acquire_cpus())
    if "NUMBA_NUM_THREADS" not in os.environ and not parallel._is_initialized and cpu_count > config.NUMBA_NUM_THREADS:
        config.NUMBA_NUM_THREADS = cpu_count
        parallel.NUM_THREADS = cpu_count


@functools.cache
def _count_threads() -> int:
    from numba import config

    grow_numba_pool()
    if "NUMBA_NUM_THREADS" in os.environ:
        return config.NUMBA_NUM_THREADS
    core_count = topology.count_compute_cores(affinity.acquire_cpus())
    return max(1, round(min(core_count, config.NUMBA_NUM_THREADS, _get_cpu_quota())))


def get_default_thread_count(comm: Intracomm | None = None) -> int:
    """One thread for each allocated compute core, within the container's quota. NUMBA_NUM_THREADS overrides it.

    Numba's pool still has a thread for every allocated CPU, so an explicit thread count can use SMT siblings.
    With `comm` the call is collective, and ranks that may run on the same CPUs divide them.
    """
    if comm is None:
        return _count_threads()
    sharing_rank_count = affinity.divide_cpus(comm)
    _count_threads.cache_clear()
    return max(1, _count_threads() // sharing_rank_count)


def _get_memory_usage(cgroup: Path) -> int:
    """The bytes that are charged to `cgroup` and cannot be reclaimed."""
    tokens = _read_text(cgroup / "memory.stat").split()
    statistics = dict(zip(tokens[::2], map(int, tokens[1::2]), strict=True))
    # In v1, only the total_ fields include descendants, as the usage does.
    reclaimable = sum(statistics.get(f"total_{name}", statistics.get(name, 0)) for name in RECLAIMABLE_FIELDS)
    return max(0, sum(_read_integers(cgroup, "memory.current", "memory.usage_in_bytes")) - reclaimable)


def get_memory_limit() -> int:
    """The bytes that this process can still allocate, within the machine, its control groups and RLIMIT_AS."""
    import psutil

    limits = [psutil.virtual_memory().available]
    for cgroup in _find_cgroups("memory"):
        for limit in _read_integers(cgroup, "memory.max", "memory.limit_in_bytes"):
            limits.append(limit - _get_memory_usage(cgroup))
    if hasattr(psutil, "RLIMIT_AS") and (address_space := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(address_space - psutil.Process().memory_info().vms)
    return max(0, min(limits))


def require_memory(byte_count: int, purpose: str, hint: str = "use a smaller batch, input or model") -> None:
    """Raise LimitError if this process cannot allocate `byte_count` bytes."""
    if byte_count > MAX_UNCHECKED_BYTES and byte_count > (limit := get_memory_limit()):
        raise LimitError(
            f"{purpose} would need {byte_count / 2**30:,.2f} GiB of memory, "
            f"and {limit / 2**30:,.2f} GiB are available; {hint}"
        )
