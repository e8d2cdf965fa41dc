"""A callback that writes a run's history as TensorBoard events, through the optional tensorboardX."""

import numbers
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fastconv.errors import FastconvError
from fastconv.formats.atomic import PathLike
from fastconv.training.callbacks import Callback
from fastconv.training.history import Logs
from fastconv.training.run import Run

if TYPE_CHECKING:
    from tensorboardX.event_file_writer import EventsWriter


class TensorBoard(Callback):
    """Write each number of an epoch's logs to a new event file in `log_dir`, with the epoch as its step.

    Under MPI only rank 0 writes.
    """

    def __init__(self, log_dir: PathLike = "logs") -> None:
        if not isinstance(log_dir, str | os.PathLike) or "://" in str(log_dir):
            raise FastconvError(f"log_dir must be the path of a local directory, not {log_dir!r:.100}")
        _import_writer_type()  # a missing package is reported before any compiling, and on every rank
        self.log_dir = log_dir
        self._writer: EventsWriter | None = None

    def on_train_begin(self, run: Run) -> None:
        if run.rank == 0:
            directory = os.path.abspath(os.path.expanduser(self.log_dir))
            with self._translate_write_errors():
                os.makedirs(directory, exist_ok=True)
                # Without the suffix, two runs that start in the same second would share a file name.
                self._writer = _import_writer_type()(os.path.join(directory, "events"), f".{uuid.uuid4().hex}")

    def on_epoch_end(self, run: Run, logs: Logs) -> None:
        if self._writer is None:
            return
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=run.epoch)
        for name, value in logs.items():
            if name != "epoch" and isinstance(value, numbers.Real):
                event.summary.value.add(tag=name, simple_value=float(value))
        with self._translate_write_errors():
            self._writer.write_event(event)
            self._writer.flush()

    def on_train_end(self, run: Run) -> None:
        writer = self._writer
        self._writer = None
        if writer is not None:
            with self._translate_write_errors():
                writer.close()

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FastconvError(f"cannot write to log_dir={self.log_dir}: {error.strerror or error}") from error


def _import_writer_type() -> type[EventsWriter]:
    """The synchronous writer. SummaryWriter's background thread would hide a failed write."""
    try:
        from tensorboardX.event_file_writer import EventsWriter
    except ImportError as error:
        raise FastconvError(
            'fc.TensorBoard needs tensorboardX: run pip install ".[tensorboard]" in the fastconv clone'
        ) from error
    return EventsWriter
