"""Mock sysfs trees. A core is the list of its CPUs."""

import sys

from fastconv.runtime import topology


def make_smt_cores(core_count):
    """As Linux numbers a server: the siblings of a core are `core_count` apart."""
    return [[core, core + core_count] for core in range(core_count)]


def make_single_cores(start, stop):
    return [[cpu] for cpu in range(start, stop)]


def mock_sysfs(root, monkeypatch, cores, files=(), sibling_file="core_cpus_list"):
    """`files` maps further paths under /sys/devices to their contents."""
    contents = {}
    for core in cores:
        is_range = len(core) > 1 and core[-1] - core[0] == len(core) - 1
        cpu_list = f"{core[0]}-{core[-1]}" if is_range else ",".join(map(str, core))
        contents |= {f"system/cpu/cpu{cpu}/topology/{sibling_file}": cpu_list for cpu in core}
    for name, text in (contents | dict(files)).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    monkeypatch.setattr(topology, "SYSFS_DEVICES", str(root))
    monkeypatch.setattr(sys, "platform", "linux")
