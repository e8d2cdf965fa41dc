"""The physical cores behind logical CPUs: which CPUs are SMT siblings, and which cores are efficiency cores."""

import ctypes
import os
import sys
from typing import NamedTuple

type CpuSet = frozenset[int]

SYSFS_DEVICES = "/sys/devices"
INTEL_EFFICIENCY_PMUS = "cpu_atom", "cpu_lowpower"
# Of the fastest core's cpu_capacity. Favoured cores, and the prime and big cores of one Arm chip, differ by less.
MIN_PERFORMANCE_CAPACITY = 0.75


class Core(NamedTuple):
    cpus: CpuSet  # its allocated hardware threads
    is_efficiency: bool


def _read_attribute(path: str) -> str:
    """A sysfs attribute, or "" if it is missing. File objects would make this several times slower."""
    try:
        descriptor = os.open(f"{SYSFS_DEVICES}/{path}", os.O_RDONLY)
        try:
            return os.read(descriptor, 4096).decode().strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def _read_cpu_list(path: str) -> CpuSet:
    """A list such as "0-3,8". Empty if it is missing or malformed."""
    ranges = (part.split("-") for part in _read_attribute(path).split(","))
    try:
        return frozenset(cpu for bounds in ranges for cpu in range(int(bounds[0]), int(bounds[-1]) + 1))
    except ValueError:
        return frozenset()


def _read_cpu_integer(cpu: int, name: str) -> int:
    """0 if the attribute is missing or negative, which means unknown."""
    text = _read_attribute(f"system/cpu/cpu{cpu}/{name}")
    return int(text) if text.isdigit() else 0


def _group_siblings(cpus: CpuSet) -> list[CpuSet]:
    groups = []
    remaining = set(cpus)
    for cpu in sorted(cpus):
        if cpu in remaining:
            directory = f"system/cpu/cpu{cpu}/topology"
            siblings = _read_cpu_list(f"{directory}/core_cpus_list")
            siblings = siblings or _read_cpu_list(f"{directory}/thread_siblings_list")  # before Linux 5.3
            groups.append(siblings & remaining | {cpu})
            remaining -= groups[-1]
    return groups


def _find_efficiency_cpus(cpus: list[int]) -> CpuSet:
    if intel_cpus := frozenset().union(*(_read_cpu_list(f"{pmu}/cpus") for pmu in INTEL_EFFICIENCY_PMUS)):
        return intel_cpus
    capacities = {cpu: _read_cpu_integer(cpu, "cpu_capacity") for cpu in cpus}
    min_capacity = MIN_PERFORMANCE_CAPACITY * max(capacities.values())
    return frozenset(cpu for cpu, capacity in capacities.items() if 0 < capacity < min_capacity)


def read_cores(cpus: CpuSet) -> list[Core]:
    """The cores of `cpus`, from Linux's sysfs. A CPU that it does not describe is a performance core."""
    groups = _group_siblings(cpus)
    efficiency_cpus = _find_efficiency_cpus([min(group) for group in groups])
    return [Core(group, min(group) in efficiency_cpus) for group in groups]


def _read_sysctl(name: str) -> int:
    """An integer from macOS's sysctl, or 0 if there is none."""
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    sysctlbyname = ctypes.CDLL(None).sysctlbyname
    status = sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return 0 if status else value.value


def _count_cores_by_class(cpus: CpuSet) -> tuple[int, int]:
    """The numbers of performance cores and of efficiency cores."""
    if sys.platform == "linux":
        cores = read_cores(cpus)
        efficiency_count = sum(core.is_efficiency for core in cores)
        return len(cores) - efficiency_count, efficiency_count
    if sys.platform == "darwin":  # level 0 is the fastest
        counts = [_read_sysctl(f"hw.perflevel{level}.physicalcpu") for level in range(_read_sysctl("hw.nperflevels"))]
        if any(counts):
            return counts[0], sum(counts[1:])
    import psutil

    return psutil.cpu_count(logical=False) or len(cpus), 0


def count_compute_cores(cpus: CpuSet) -> int:
    """The cores of `cpus` that should each run one thread.

    SMT siblings share a core's FMA units and L2 cache. Efficiency cores count only if they outnumber the performance
    cores: otherwise a slow core's task delays each step by more than the core adds.
    """
    performance_count, efficiency_count = _count_cores_by_class(cpus)
    return min(len(cpus), performance_count + (efficiency_count if efficiency_count > performance_count else 0))


def _get_part[Item](items: list[Item], index: int, count: int) -> list[Item]:
    return items[len(items) * index // count : len(items) * (index + 1) // count]


def get_partition(cpus: CpuSet, index: int, count: int) -> CpuSet:
    """Part `index` of `count` parts of `cpus`. Each has complete, adjacent cores, if there are `count` or more."""
    cores = sorted(read_cores(cpus), key=lambda core: _read_cpu_integer(min(core.cpus), "topology/physical_package_id"))
    if len(cores) < count:
        ordered = [cpu for core in cores for cpu in sorted(core.cpus)]
        return frozenset(_get_part(ordered, index, count) or [ordered[len(ordered) * index // count]])
    performance_cores = [core for core in cores if not core.is_efficiency]
    efficiency_cores = [core for core in cores if core.is_efficiency]
    # Ranks wait for the slowest one, so each gets its share of both classes.
    classes = [performance_cores, efficiency_cores] if len(performance_cores) >= count else [cores]
    return frozenset(cpu for members in classes for core in _get_part(members, index, count) for cpu in core.cpus)
