import pytest

from fastconv.runtime import cpu
from tests.interpreter import start_python, wait_for_output
from tests.simd.test_vector_widths import TARGETS_BY_LANE_COUNT


@pytest.mark.skipif(not cpu.IS_X86, reason="the other tests run natively on this CPU")
def test_microkernels_cross_compile_for_aarch64(tmp_path):
    target = TARGETS_BY_LANE_COUNT[4]  # the vector width of NEON
    output = wait_for_output(
        start_python("-m", "tests.microkernels.cross_compile", FASTCONV_CACHE_DIR=tmp_path, **target)
    )
    assert output.splitlines()[-1] == "NEON multiply-adds in the GEMM: True"
