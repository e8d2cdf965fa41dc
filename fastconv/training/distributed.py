"""The MPI processes of a data-parallel run. Without a communicator there is one, and collectives are no-ops."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from numpy.typing import NDArray

from fastconv.errors import FastconvError

type Communicator = Any  # an mpi4py Intracomm, or None; mpi4py is optional


class ProcessGroup:
    def __init__(self, comm: Communicator = None) -> None:
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._comm = comm
        self._shared_error: BaseException | None = None
        if self.size > 1:
            from mpi4py import MPI

            self._mpi = MPI

    def all_reduce(self, array: NDArray[Any]) -> None:
        """Sum `array` over the ranks, in place. The result is bitwise identical on every rank."""
        if self.size > 1:
            self._comm.Allreduce(self._mpi.IN_PLACE, array)

    def broadcast(self, array: NDArray[Any]) -> None:
        """Overwrite `array` with that of rank 0."""
        if self.size > 1:
            self._comm.Bcast(array.reshape(-1))

    def all_gather[T](self, value: T) -> list[T]:
        """Every rank's `value`, in rank order."""
        return self._comm.allgather(value) if self.size > 1 else [value]

    def get_shard(self, count: int) -> range:
        """This rank's part of range(count)."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def resolve_thread_count(self, requested: int | None) -> int | None:
        """Collective. `requested`, or by default this rank's part of the CPUs of its node."""
        if self.size == 1:
            return requested
        from fastconv.runtime.resources import get_default_thread_count

        default = get_default_thread_count(self._comm)  # every rank must call this, whatever it requested
        return requested or default

    @contextmanager
    def share_errors(self) -> Iterator[None]:
        """Raise on every rank a FastconvError that the block raises on any. The block must not communicate."""
        local_error = None
        try:
            yield
        except FastconvError as error:
            local_error = error
        if first_error := next(filter(None, self.all_gather(local_error)), None):
            self.raise_on_all(first_error)

    def raise_on_all(self, error: BaseException) -> NoReturn:
        """Raise an error that every rank is known to be raising."""
        if self.size > 1:
            self._shared_error = error
        raise error

    @contextmanager
    def abort_on_local_error(self) -> Iterator[None]:
        """Abort the MPI job on an error that only this rank raises, since the other ranks would deadlock."""
        try:
            yield
        except BaseException as error:
            if self.size > 1 and error is not self._shared_error:
                cause = error if isinstance(error, FastconvError) else traceback.format_exc()
                print(f"rank {self.rank} failed, so all {self.size} ranks stop: {cause}", file=sys.stderr, flush=True)
                self._comm.Abort(1)
            raise
        finally:
            self._shared_error = None  # its traceback references the whole run


SINGLE_PROCESS = ProcessGroup()
