"""Two-dimensional heat diffusion, with a fastconv kernel inside your own @njit loop.

python examples/filter_in_njit.py [IMAGE]    starts from IMAGE, or from random hot spots; writes diffusion.png
"""

import sys

import numpy as np
from numba import njit
from PIL import Image

from fastconv import kernels

# One explicit Euler step: the identity plus 0.2 times the nine-point Laplacian.
STENCIL = (np.pad([[1]], 1) + 0.2 * np.array([[1, 4, 1], [4, -20, 4], [1, 4, 1]]) / 6).astype(np.float32)


@njit
def simulate_diffusion(initial, stencil, step_count):
    """The boundary is fixed at zero. Double buffering avoids an allocation in each step."""
    src = initial.copy()
    dst = np.empty_like(initial)
    for _ in range(step_count):
        kernels.correlate2d(src, stencil, "same", out=dst)
        src, dst = dst, src
    return src


def generate_hot_spots(size=1024, spot_size=16):
    is_hot = np.random.default_rng(0).random((size // spot_size, size // spot_size)) < 0.05
    return np.kron(is_hot, np.full((spot_size, spot_size), 255)).astype(np.float32)


def main(path=None, step_count=200):
    initial = np.array(Image.open(path).convert("L"), np.float32) if path else generate_hot_spots()
    final = simulate_diffusion(initial, STENCIL, step_count)
    print(f"after {step_count} steps on {initial.shape} points, {final.sum() / initial.sum():.1%} of the heat is left")
    Image.fromarray(np.hstack([initial, final]).round().astype(np.uint8)).save("diffusion.png")
    return initial, final


if __name__ == "__main__":
    main(*sys.argv[1:])
