"""Whether float32 can hold a set of values."""

import numpy as np
from numpy.typing import NDArray

MAX_RELATIVE_ERROR = 1e-3  # of a rounded value, in standard deviations of its column
MAX_VALUE_COUNT = 1 << 18  # of a larger array, evenly spaced rows are examined
MIN_ROW_COUNT = 16


def is_lossy_in_float32(values: NDArray[np.generic]) -> bool:
    """Whether rounding (N, ...) `values` to float32 changes a column by a noticeable fraction of its deviation."""
    if values.dtype.kind not in "iuf" or np.can_cast(values.dtype, np.float32) or len(values) < 2:
        return False
    step = max(1, min(values.size // MAX_VALUE_COUNT, len(values) // MIN_ROW_COUNT))
    exact = np.asarray(values[::step], np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        error = np.abs(exact.astype(np.float32) - exact).max(axis=0)
        deviation = (exact - exact[0]).std(axis=0)
    return bool(((deviation > 0) & (error > MAX_RELATIVE_ERROR * deviation)).any())
