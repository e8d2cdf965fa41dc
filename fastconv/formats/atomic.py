"""Atomic file writes: after a crash or an error, the path has either the old content or the new."""

import contextlib
import errno
import functools
import itertools
import os
import stat
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fastconv.errors import FastconvError

type PathLike = str | os.PathLike[str]

TEMPORARY_FILE_PATTERN = f".fastconv-{'[0-9a-f]' * 32}.tmp"
ACL_ATTRIBUTE = "system.posix_acl_access"
RETRY_DELAYS = 0.02, 0.05, 0.1, 0.3  # seconds; virus scanners and indexers lock a file only briefly
SYNC_UNSUPPORTED_ERRNOS = (
    errno.EINVAL,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.ENOSYS,
    errno.EBADF,
    errno.EROFS,
    errno.EACCES,
    errno.EPERM,
)


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace `path` with `content`, keeping its permissions. The content is on the disk when this returns.

    If another program has `path` open, an enclosing `DeferredWrites` defers the write. Without one, this raises.
    """
    with translate_write_errors(path):
        old_status = require_replaceable(path)
        target = Path(path).resolve()
        temporary_path = _write_temporary_file(target, content, old_status)
        if scope := next((scope for scope in _deferral_scopes if scope.root in (target, target.parent)), None):
            scope.commit(temporary_path, target)
        elif not _try_replace(temporary_path, target, RETRY_DELAYS):
            raise FastconvError(_rename_to_unused_path(temporary_path, target))


@contextlib.contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FastconvError(f"cannot write {path}: {error.strerror or error}") from error


def is_in_use_error(error: OSError) -> bool:
    """Whether `error` is what Windows and SMB mounts report for a file that another program holds open."""
    return isinstance(error, PermissionError) or error.errno in (errno.EBUSY, errno.ETXTBSY)


def require_replaceable(path: PathLike) -> os.stat_result | None:
    """Return the status of `path`, or None if it does not exist. A rename would ignore its type and its mode."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a device, pipe or socket"
        raise FastconvError(f"cannot write {path}: it is {kind}, not a regular file")
    if not status.st_mode & 0o222 or not os.access(path, os.W_OK):
        raise FastconvError(f"cannot write {path}: it is read-only; make it writable, or choose another path")
    return status


def check_writable(directory: Path) -> None:
    """Raise OSError unless a block of data can be stored in `directory`."""
    _remove_file(_write_temporary_file(directory / "probe", bytes(4096), None))


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files that a killed process left. The caller must be the directory's only writer."""
    for temporary_path in directory.glob(TEMPORARY_FILE_PATTERN):
        _remove_file(temporary_path)


class DeferredWrites:
    """Until it is closed, a write to `root` or to a file in it succeeds even if another program holds the file open.

    The newest content is kept in a temporary file. `close` renames it, if necessary to another name, which it reports
    through `report`.
    """

    def __init__(self, root: PathLike, report: Callable[[str], object] = warnings.warn) -> None:
        self.root = Path(root).resolve()
        self._report = report
        self._pending_paths: dict[Path, Path] = {}  # by target
        _deferral_scopes.append(self)

    def is_pending(self, path: Path) -> bool:
        return path.resolve() in self._pending_paths

    def commit(self, temporary_path: Path, target: Path) -> None:
        superseded_path = self._pending_paths.get(target)
        # A file that is known to be in use gets one attempt, so that it does not slow every epoch.
        if _try_replace(temporary_path, target, () if superseded_path else RETRY_DELAYS):
            self._pending_paths.pop(target, None)
        else:
            self._pending_paths[target] = temporary_path
        if superseded_path:
            _remove_file(superseded_path)

    def close(self) -> None:
        if self in _deferral_scopes:
            _deferral_scopes.remove(self)
        while self._pending_paths:
            target, temporary_path = self._pending_paths.popitem()
            with translate_write_errors(target):
                if not _try_replace(temporary_path, target, RETRY_DELAYS):
                    self._report(_rename_to_unused_path(temporary_path, target))


_deferral_scopes: list[DeferredWrites] = []  # outermost first


def _write_temporary_file(target: Path, content: bytes, old_status: os.stat_result | None) -> Path:
    temporary_path = target.with_name(f".fastconv-{uuid.uuid4().hex}.tmp")
    # Private from its creation: a later chmod would not revoke a descriptor that is already open.
    mode = old_status.st_mode & 0o600 if old_status else 0o666
    opener = functools.partial(os.open, mode=mode)
    with _remove_on_error(temporary_path), open(temporary_path, "xb", opener=opener) as file:
        if old_status:
            _copy_permissions(target, old_status, file.fileno())
        file.write(content)
        file.flush()
        with _ignore_unsupported_sync():
            os.fsync(file.fileno())
    return temporary_path


def _copy_permissions(source: Path, status: os.stat_result, descriptor: int) -> None:
    """Copy the owner, group, ACL and mode, as far as this user and the file system allow."""
    if sys.platform == "win32":
        return
    for owner, group in (-1, status.st_gid), (status.st_uid, -1):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    has_same_group = os.fstat(descriptor).st_gid == status.st_gid
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.removexattr(descriptor, ACL_ATTRIBUTE)  # inherited from the directory
        if has_same_group:
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, ACL_ATTRIBUTE, os.getxattr(source, ACL_ATTRIBUTE))
    mode = stat.S_IMODE(status.st_mode)
    if not has_same_group:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # the new group gets no more than all other users
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, mode)


def _try_replace(temporary_path: Path, target: Path, retry_delays: Sequence[float]) -> bool:
    """Rename `temporary_path` to `target`. Return False, and keep `temporary_path`, if `target` stays in use."""
    with _remove_on_error(temporary_path):
        for delay in 0, *retry_delays:
            time.sleep(delay)
            try:
                temporary_path.replace(target)
            except OSError as error:
                if not is_in_use_error(error):
                    raise
            else:
                _sync_directory(target.parent)
                return True
    return False


def _rename_to_unused_path(temporary_path: Path, target: Path) -> str:
    """Rename `temporary_path` to an unused name beside `target`, and return a message that reports it."""
    candidates = (target.with_stem(f"{target.stem}-{number}") for number in itertools.count(1))
    fallback_path = next(path for path in candidates if not os.path.lexists(path))
    with _remove_on_error(temporary_path):
        temporary_path.rename(fallback_path)
    _sync_directory(target.parent)
    return f"cannot replace {target}, which is in use or protected; its new content is in {fallback_path}"


def _sync_directory(directory: Path) -> None:
    """On POSIX, a rename is durable only once its directory is synced."""
    if os.name == "posix":
        with _ignore_unsupported_sync():
            descriptor = os.open(directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextlib.contextmanager
def _ignore_unsupported_sync() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in SYNC_UNSUPPORTED_ERRNOS:
            raise


@contextlib.contextmanager
def _remove_on_error(temporary_path: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _remove_file(temporary_path)
        raise


def _remove_file(temporary_path: Path) -> None:
    with contextlib.suppress(OSError):
        temporary_path.unlink()
