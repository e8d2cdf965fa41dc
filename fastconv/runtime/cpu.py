"""The CPU that code is compiled for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the host's."""

import platform
from pathlib import Path

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

from fastconv.runtime.resources import get_default_thread_count

NAME = config.CPU_NAME or binding.get_host_cpu_name()
FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURE_SET = set(FEATURES.split(","))
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

VECTOR_BYTES = 64 if "+avx512f" in _FEATURE_SET else 32 if "+avx" in _FEATURE_SET or "+avx2" in _FEATURE_SET else 16
LANES = VECTOR_BYTES // 4  # of float32
CACHE_LINE_BYTES = 64
REGISTER_COUNT = 16 if IS_X86 and VECTOR_BYTES < 64 else 32
NOMINAL_CORE_COUNT = 64  # work is divided for this many cores, so that no sum's order depends on the thread count


def _read_cache_size(level: int, default: int) -> int:
    """The bytes of one core's data cache at `level`, or `default` if sysfs does not list it."""
    for size_path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        cache_type = size_path.with_name("type").read_text().strip()
        cache_level = size_path.with_name("level").read_text().strip()
        if cache_level == str(level) and cache_type != "Instruction":
            return int(size_path.read_text().strip().rstrip("K")) * 1024
    return default


L1_BYTES = _read_cache_size(1, default=32 << 10)
L2_BYTES = _read_cache_size(2, default=1 << 20)


def describe_cpu() -> dict[str, str]:
    return {
        "CPU": f"{NAME} ({platform.machine()})",
        "vectors": f"{REGISTER_COUNT} registers of {LANES} float32 lanes",
        "caches": f"{L1_BYTES >> 10} KiB L1, {L2_BYTES >> 10} KiB L2",
        "threads": str(get_default_thread_count()),
    }
