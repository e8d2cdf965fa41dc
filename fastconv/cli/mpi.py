"""Joining the tasks that mpiexec, srun or another launcher started into one MPI world."""

import os
import sys
from typing import TYPE_CHECKING

from fastconv.errors import FastconvError
from fastconv.runtime import affinity

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

type Communicator = Intracomm

MPI_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
# Only srun sets this one. SLURM_NTASKS describes the allocation, and is also set for a batch script's one process.
SLURM_SIZE_VARIABLE = "SLURM_STEP_NUM_TASKS"
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK")


def _find_variable(*names: str) -> str | None:
    """The first of the environment variables `names` that holds an integer."""
    return next((name for name in names if os.environ.get(name, "").isdecimal()), None)


def join_world() -> Communicator | None:
    """Return COMM_WORLD if a launcher started several tasks, and None for a single process.

    Tasks that cannot form one world are rejected, since each would train its own model.
    """
    size_variable = _find_variable(*MPI_SIZE_VARIABLES, SLURM_SIZE_VARIABLE)
    rank_variable = _find_variable(*RANK_VARIABLES)
    variable = size_variable or rank_variable  # PMIx gives a rank but no size
    if variable is None or (size_variable and int(os.environ[size_variable]) <= 1):
        affinity.acquire_cpus()  # before the readers start their worker processes
        return None
    rank = int(os.environ[rank_variable]) if rank_variable else 0
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = f'MPI needs the mpi extra: run pip install ".[mpi]" in the fastconv clone ({error})'
    else:
        if MPI.COMM_WORLD.Get_size() > 1:
            affinity.divide_cpus(MPI.COMM_WORLD)
            return MPI.COMM_WORLD
        if not size_variable and not rank and MPI.get_vendor()[0] == "Open MPI":
            return None  # Open MPI always supports PMIx, so the launcher did start one task
        cause = "mpi4py sees only one rank: it uses another MPI library than this launcher's"
        if variable == SLURM_SIZE_VARIABLE:
            cause = "mpi4py sees only one rank: give srun --mpi=pmix or --mpi=pmi2, whichever its MPI library supports"
    hint = ""
    if variable not in MPI_SIZE_VARIABLES:
        names = dict.fromkeys(filter(None, (size_variable, rank_variable)))
        hint = f". To train an independent model in each task, unset {' and '.join(names)}"
    elif rank:
        sys.exit(0)  # on a failure, mpiexec could kill rank 0 before it prints the cause; its status is the job's
    raise FastconvError(f"this is a task of a parallel job ({variable}={os.environ[variable]}), but {cause}{hint}")
