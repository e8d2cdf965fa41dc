"""The same source is correct for every vector width."""

import pytest

from fastconv.runtime import cpu
from tests.interpreter import run_python_code, start_python, wait_for_output

TARGETS_BY_LANE_COUNT = {
    4: {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+sse4.2"},
    8: {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"},
}
TEST_PATHS = "tests/simd/test_transcendental.py", "tests/kernels/test_reference.py", "tests/executor/test_gradients.py"


@pytest.mark.parametrize("lane_count, target", TARGETS_BY_LANE_COUNT.items(), ids=["sse", "avx2"])
def test_kernels_and_gradients_with_fewer_lanes(lane_count, target):
    if not cpu.IS_X86 or lane_count >= cpu.LANES:
        pytest.skip("the other tests cover this CPU's native vector width")
    assert run_python_code("from fastconv.runtime import cpu; print(cpu.LANES)", **target) == f"{lane_count}\n"
    wait_for_output(
        start_python("-m", "pytest", "-qx", "-p", "no:cacheprovider", *TEST_PATHS, "-k", "not random_graphs", **target)
    )
