"""MPI all-reduce of `case.batch_size` float32 values. Each value counts as one sample."""

import numpy as np
from mpi4py import MPI

from bench.engines import make_step_loop


def make_runner(case, mode, thread_count):
    buffer = np.zeros(case.batch_size, np.float32)
    return make_step_loop(lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, buffer), case.batch_size)
