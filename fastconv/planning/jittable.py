"""Importing this registers planning/ with Numba. It is separate because graph/ uses the geometry without Numba."""

from fastconv.planning import gemm, geometry, winograd
from fastconv.runtime.jit import register_jittable_functions

for module in geometry, gemm, winograd:
    register_jittable_functions(module)
