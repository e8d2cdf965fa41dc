"""The run directory."""

import contextlib
import itertools
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastconv.cli.metrics_file import MetricsFile, Row
from fastconv.cli.metrics_json import format_metrics_json
from fastconv.cli.terminal import print_message
from fastconv.errors import FastconvError
from fastconv.formats.atomic import (
    DeferredWrites,
    check_writable,
    remove_temporary_files,
    require_replaceable,
    write_atomically,
)
from fastconv.locks import ProcessLock

MODEL_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
METRICS_FILE = "metrics.csv"
SUMMARY_FILE = "summary.json"
TRACE_FILE = "trace.json"
LOCK_FILE = ".fastconv.lock"
DEFAULT_PARENT = "runs"
LOCK_TIMEOUT = 0.2  # seconds; reclaiming the marker of a dead process takes a second attempt


class RunDirectory:
    """A directory that this process has locked for writing. Until `close`, writes to files in use are deferred."""

    def __init__(self, path: Path, is_new: bool) -> None:
        self.path = path
        self._is_new = is_new
        self._lock = ProcessLock(path / LOCK_FILE)
        if not self._lock.try_acquire(LOCK_TIMEOUT):
            raise FastconvError(
                f"another run is using {path}: {self._lock.describe_holder()}. Wait for that run, or give another --out"
            )
        self._deferred_writes = DeferredWrites(path, print_message)
        self._metrics = MetricsFile(path / METRICS_FILE, self._deferred_writes)
        try:
            remove_temporary_files(path)
            check_writable(path)
        except OSError:
            self.close()
            raise

    @classmethod
    def create(cls, output_directory: str | None) -> RunDirectory:
        """Open `output_directory` if it is new or empty, or by default a new directory under runs/."""
        try:
            if output_directory is None:
                return cls(_create_default_directory(), is_new=True)
            path = Path(output_directory).expanduser()
            is_new = not path.exists()
            path.mkdir(parents=True, exist_ok=True)
            _require_empty(path)
            directory = cls(path, is_new)
            try:
                _require_empty(path)  # another run may have started and ended before the lock was acquired
            except FastconvError:
                directory.close()
                raise
            return directory
        except OSError as error:
            location = output_directory or DEFAULT_PARENT
            raise FastconvError(f"cannot write to {location}: {error.strerror}; give another --out") from None

    @classmethod
    def reopen(cls, path: Path) -> RunDirectory:
        if not (path / CHECKPOINT_FILE).is_file():
            raise FastconvError(f"there is no {path / CHECKPOINT_FILE} to resume from; start a new run")
        try:
            for name in MODEL_FILE, CHECKPOINT_FILE, METRICS_FILE, SUMMARY_FILE:
                require_replaceable(path / name)  # fail before training, not after it
            return cls(path, is_new=False)
        except OSError as error:
            raise FastconvError(f"cannot write to {path}: {error.strerror}") from None

    def close(self) -> None:
        """Finish deferred writes and release the lock. A new directory that received no file is removed."""
        try:
            self._deferred_writes.close()
        finally:
            self._lock.release()
        with contextlib.suppress(OSError):
            if self._is_new and all(file.name == LOCK_FILE for file in self.path.iterdir()):
                (self.path / LOCK_FILE).unlink(missing_ok=True)
                self.path.rmdir()

    def reset_metrics(self, rows: Sequence[Row]) -> None:
        """Replace the rows of metrics.csv: a killed run may have logged an epoch that its checkpoint lacks."""
        self._metrics.reset(rows)

    def append_metrics(self, rows: Sequence[Row]) -> None:
        self._metrics.append(rows)

    def write_summary(self, summary: Mapping[str, object]) -> None:
        write_atomically(self.path / SUMMARY_FILE, format_metrics_json(summary).encode() + b"\n")


def _require_empty(path: Path) -> None:
    """Hidden files do not count."""
    if any(not file.name.startswith(".") for file in path.iterdir()):
        hint = f", or continue its run with --resume {path}" if (path / CHECKPOINT_FILE).exists() else ""
        raise FastconvError(f"{path} is not empty, and nothing is ever overwritten; give another --out{hint}")


def _create_default_directory() -> Path:
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    Path(DEFAULT_PARENT).mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path(DEFAULT_PARENT, timestamp if number == 1 else f"{timestamp}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
