import numpy as np
import pytest
from numba import njit

from fastconv.runtime.pointers import get_data_pointer
from fastconv.simd import transcendental
from fastconv.simd.memory import masked_load, masked_store
from fastconv.simd.offsets import get_lane_count


@njit
def compute_exp(x):
    y = np.empty_like(x)
    src = get_data_pointer(x)
    dst = get_data_pointer(y)
    for i in range(0, len(x), get_lane_count(src)):
        masked_store(dst, i, transcendental.exp(masked_load(src, i, len(x) - i)), len(x) - i)
    return y


@pytest.mark.parametrize("dtype, limit", [(np.float32, 88), (np.float64, 709)])
def test_exp_is_within_four_ulp(dtype, limit):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-1.2, 1, 30_001) * scale for scale in (1e-20, 1, limit)]).astype(dtype)
    expected = np.exp(x.astype(np.longdouble))
    assert (np.abs(compute_exp(x) - expected) <= 4 * np.spacing(expected.astype(dtype))).all()
    special_values = np.array([np.nan, np.inf, -np.inf, 1e4, 0], dtype)
    np.testing.assert_array_equal(compute_exp(special_values), [np.nan, np.inf, 0, np.inf, 1])
