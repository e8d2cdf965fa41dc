"""Locks between processes, also on file systems without flock."""

import contextlib
import errno
from pathlib import Path

import filelock

FLOCK_UNSUPPORTED_ERRNOS = errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL


class ProcessLock:
    """A kernel lock on `path`, which is released when its process exits.

    Where the file system has none, the lock is the existence of a marker file that names its owner. The marker
    outlives a killed owner, and only a process on the same host can tell that it is stale and reclaim it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._marker_path = path.with_stem(f"{path.stem}-owner")
        self._lock: filelock.BaseFileLock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)

    def try_acquire(self, timeout: float) -> bool:
        try:
            self._lock.acquire(timeout)
        except filelock.Timeout:
            return False
        except OSError as error:
            if self._is_soft_lock() or error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
                raise
            self._lock = filelock.SoftFileLock(self._marker_path, thread_local=False)
            return self.try_acquire(timeout)
        return True

    def release(self) -> None:
        self._lock.release()

    def describe_holder(self) -> str:
        """A clause for an error message, after `try_acquire` has failed."""
        if not self._is_soft_lock():
            return f"a running process holds the lock {self.path}"
        owner = ""
        with contextlib.suppress(OSError, ValueError):
            pid, host = self._marker_path.read_text().split()[:2]
            owner = f" by process {int(pid)} on {host}"
        return f"{self._marker_path} was created{owner or ' earlier'}; if its process has ended, delete this stale lock"

    def _is_soft_lock(self) -> bool:
        return isinstance(self._lock, filelock.SoftFileLock)
