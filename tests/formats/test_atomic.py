import errno
import os
import stat
import struct
from pathlib import Path

import pytest

from fastconv.errors import FastconvError
from fastconv.formats import atomic
from fastconv.formats.atomic import DeferredWrites, write_atomically

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and special files")


@pytest.fixture
def target(tmp_path):
    (path := tmp_path / "model.bin").write_bytes(b"old")
    return path


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def simulate_file_lock(monkeypatch, name, failure_count=10**9):
    """Make renames onto `name` fail, as Windows does while another program has the file open."""
    replace = os.replace
    failures = iter(range(failure_count))

    def replace_unless_locked(source, destination):
        if Path(destination).name == name and next(failures, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_unless_locked)
    monkeypatch.setattr(atomic, "RETRY_DELAYS", (0, 0))


@requires_posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755])
def test_mode_is_kept_and_temporary_file_is_never_more_readable(target, mode, monkeypatch):
    target.chmod(mode)
    initial_modes = []
    fchown = os.fchown
    monkeypatch.setattr(os, "fchown", lambda fd, *ids: initial_modes.append(get_mode(fd)) or fchown(fd, *ids))
    write_atomically(target, b"new")
    assert get_mode(target) == mode and set(initial_modes) == {0o600}
    assert read_directory(target.parent) == {"model.bin": b"new"}


@requires_posix
def test_new_file_follows_umask(target):
    write_atomically(target.with_name("new"), b"")
    assert get_mode(target.with_name("new")) == get_mode(target)


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can change a file's owner")
def test_owner_and_group_are_kept_or_group_access_is_dropped(target, monkeypatch):
    os.chown(target, 1234, 5678)
    target.chmod(0o660)
    write_atomically(target, b"new")
    assert (target.stat().st_uid, target.stat().st_gid, get_mode(target)) == (1234, 5678, 0o660)

    def deny_chown(*arguments):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "fchown", deny_chown)
    write_atomically(target, b"newer")
    assert get_mode(target) == 0o600


def test_acl_is_kept(target):
    # (tag, permissions, ID): the owner, user 1234, the group, the mask and all others
    entries = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(target, atomic.ACL_ATTRIBUTE, acl)
    except AttributeError, OSError:
        pytest.skip("the file system has no POSIX ACLs")
    write_atomically(target, b"new")
    assert os.getxattr(target, atomic.ACL_ATTRIBUTE) == acl


@requires_posix
def test_symlink_is_followed(target):
    (link := target.with_name("link")).symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"


@requires_posix
def test_fifo_is_not_replaced(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with pytest.raises(FastconvError, match="not a regular file"):
        write_atomically(fifo, b"new")
    assert fifo.is_fifo() and os.listdir(tmp_path) == ["fifo"]


def test_read_only_file_is_not_replaced(target):
    target.chmod(0o444)
    with pytest.raises(FastconvError, match="read-only"):
        write_atomically(target, b"new")
    assert read_directory(target.parent) == {"model.bin": b"old"}


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_only_unsupported_sync_is_ignored(target, code, monkeypatch):
    def fail_sync(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail_sync)
    if code == errno.EIO:
        with pytest.raises(FastconvError, match="cannot write"):
            write_atomically(target, b"new")
    else:
        write_atomically(target, b"new")
    assert read_directory(target.parent) == {"model.bin": b"old" if code == errno.EIO else b"new"}


def test_briefly_locked_file_is_retried(target, monkeypatch):
    simulate_file_lock(monkeypatch, target.name, failure_count=2)
    write_atomically(target, b"new")
    assert read_directory(target.parent) == {"model.bin": b"new"}


def test_locked_file_raises_and_content_goes_to_an_unused_path(target, monkeypatch):
    simulate_file_lock(monkeypatch, target.name)
    target.with_name("model-1.bin").write_bytes(b"user")
    with pytest.raises(FastconvError, match="model-2.bin"):
        write_atomically(target, b"new")
    assert read_directory(target.parent) == {"model.bin": b"old", "model-1.bin": b"user", "model-2.bin": b"new"}


@pytest.mark.parametrize(
    "failure_count, expected",
    [
        (3, {"model.bin": b"second"}),  # released before the second write
        (4, {"model.bin": b"second"}),  # released before close
        (99, {"model.bin": b"old", "model-1.bin": b"second"}),
    ],
)
def test_deferred_writes_store_the_newest_content(target, failure_count, expected, monkeypatch):
    simulate_file_lock(monkeypatch, target.name, failure_count)
    messages = []
    deferred_writes = DeferredWrites(target, messages.append)
    write_atomically(target, b"first")
    write_atomically(target, b"second")
    deferred_writes.close()
    assert read_directory(target.parent) == expected
    assert ["model-1.bin" in message for message in messages] == [True] * (len(expected) - 1)
