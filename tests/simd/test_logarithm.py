import numpy as np
import pytest
from numba import njit

from fastconv.runtime.pointers import get_data_pointer
from fastconv.simd.logarithm import log, log1p
from fastconv.simd.memory import masked_load, masked_store
from fastconv.simd.offsets import get_lane_count


@njit
def compute_logarithms(x):
    """log(x) and log1p(x)."""
    y = np.empty((2, len(x)), x.dtype)
    for i in range(0, len(x), get_lane_count(get_data_pointer(x))):
        values = masked_load(get_data_pointer(x), i, len(x) - i)
        masked_store(get_data_pointer(y), i, log(values), len(x) - i)
        masked_store(get_data_pointer(y), len(x) + i, log1p(values), len(x) - i)
    return y


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logarithms_are_within_four_ulp(dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([10 ** rng.uniform(-limit, limit, 10_001) for limit in (1e-4, 1, 37)]).astype(dtype)
    expected = np.array([np.log(x.astype(np.longdouble)), np.log1p(x.astype(np.longdouble))])
    assert (np.abs(compute_logarithms(x) - expected) <= 4 * np.spacing(np.abs(expected).astype(dtype))).all()
    assert np.isnan(compute_logarithms(np.array([np.nan], dtype))).all()
