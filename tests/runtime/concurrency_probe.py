"""Uses fastconv from threads and child processes. Prints the threading layer and each distinct result digest."""

import hashlib
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

import fastconv as fc
from fastconv import kernels as K

rng = np.random.default_rng(0)
IMAGES = rng.integers(0, 256, (256, 1, 28, 28), np.uint8)
LABELS = rng.integers(0, 10, 256)
WEIGHTS = rng.random((8, 1, 5, 5), np.float32)
SHARED_MODEL = fc.models.lenet_relu()


def run_workload(_=None):
    """Train, predict and convolve, and return a digest of the results."""
    model = fc.models.lenet_relu()
    model.fit(IMAGES, LABELS, epochs=2, batch_size=64, augmentation=fc.Augmentation(shift=2))
    outputs = model(IMAGES), SHARED_MODEL(IMAGES), SHARED_MODEL(IMAGES[:1]), K.conv2d(IMAGES, WEIGHTS)
    results = [*model.state_dict().values(), *outputs]
    return hashlib.sha256(b"".join(array.tobytes() for array in results)).hexdigest()


if __name__ == "__main__":
    digests = {run_workload()}
    with ThreadPoolExecutor(6) as thread_pool:
        digests.update(thread_pool.map(run_workload, range(24)))
    for start_method in {"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}:
        with multiprocessing.get_context(start_method).Pool(2) as process_pool:
            digests.update(process_pool.map_async(run_workload, range(4)).get(timeout=300))
    digests.add(run_workload())
    print(numba.threading_layer(), *digests)
