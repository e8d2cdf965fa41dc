"""Downloads, from a local server. The real addresses are never contacted."""

import dataclasses
import errno
import gzip
import hashlib
import http.server
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastconv.data import download, load_data, named_sets
from fastconv.data.named_sets import IDX_FILES, NAMED_SETS
from fastconv.errors import FastconvError
from tests.data.files import make_random_images, write_idx

FIRST_FILE = IDX_FILES[0]
PARTIAL_FILE = f".fastconv-{FIRST_FILE}.part"


class Handler(http.server.BaseHTTPRequestHandler):
    """Each request consumes one of `server.faults`: an HTTP status, "truncate" or "stall" after 20 bytes, or "slow"."""

    def do_GET(self):
        self.server.ranges.append(self.headers["Range"])
        fault = self.server.faults.pop(0) if self.server.faults else None
        content = (self.server.directory / self.path.rpartition("/")[2]).read_bytes()
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.supports_range else 0
        if isinstance(fault, int) or offset >= len(content):
            return self.send_error(fault or 416)
        self.send_response(206 if offset else 200)
        if offset:
            self.send_header("Content-Range", f"bytes {offset}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(content) - offset))
        self.send_header("Content-Encoding", "gzip")  # as some servers label .gz files
        self.end_headers()
        if fault == "slow":
            for chunk in np.array_split(np.frombuffer(content, np.uint8), 50):
                self.wfile.write(chunk.tobytes())
                time.sleep(0.02)
            return
        self.wfile.write(content[offset:][: 20 if fault else None])
        if fault == "stall":
            self.rfile.read(1)  # until the client disconnects

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCONV_DATA_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "BACKOFF_FACTOR", 0)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # bound but not listening, so connections are refused
        monkeypatch.setenv("FASTCONV_MIRROR", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        yield


@pytest.fixture
def cache_directory(tmp_path):
    (path := tmp_path / "cache/kmnist").mkdir(parents=True)
    return path


@pytest.fixture
def server(tmp_path, monkeypatch, offline):
    """A mirror that holds a tiny "kmnist"."""
    files = [
        write_idx(tmp_path / "mirror" / name, array)
        for name, array in zip(IDX_FILES, make_random_images() * 2, strict=True)
    ]
    checksums = tuple(hashlib.md5(file.read_bytes()).hexdigest() for file in files)
    monkeypatch.setitem(NAMED_SETS, "kmnist", dataclasses.replace(NAMED_SETS["kmnist"], checksums=checksums))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.directory = tmp_path / "mirror"
        server.ranges = []  # the Range header of each request
        server.faults = []
        server.supports_range = True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("FASTCONV_MIRROR", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def assert_kmnist_loads(**options):
    data = load_data("KMNIST", **options)
    assert np.array_equal(data.test.x[:, 0], make_random_images()[0]) and np.array_equal(
        data.train.y, make_random_images()[1]
    )


def test_set_is_downloaded_once(server, cache_directory):
    reports = []
    assert_kmnist_loads(progress=lambda *report: reports.append(report))
    assert_kmnist_loads()
    assert server.ranges == [None] * 4 and reports[-1][1] == reports[-1][2] > 0
    assert sorted(os.listdir(cache_directory)) == sorted(IDX_FILES)


def test_file_with_another_checksum_is_kept_and_not_used(server, cache_directory):
    assert_kmnist_loads()
    (cache_directory / FIRST_FILE).write_bytes(b"the user's own")
    assert_kmnist_loads()
    assert_kmnist_loads()
    assert (cache_directory / FIRST_FILE).read_bytes() == b"the user's own" and len(server.ranges) == 5


def test_download_with_wrong_checksum_is_deleted(server, cache_directory):
    (server.directory / FIRST_FILE).write_bytes(gzip.compress(b"wrong content"))
    with pytest.raises(FastconvError, match="wrong checksum"):
        load_data("kmnist")
    assert not os.listdir(cache_directory)


@pytest.mark.parametrize("supports_range", [True, False])
def test_transient_errors_are_retried(server, supports_range, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT", 0.5)
    server.supports_range = supports_range
    server.faults = [503, "truncate", 429, "stall"]
    assert_kmnist_loads()
    assert server.ranges[:5] == [None, None, "bytes=20-", "bytes=20-", "bytes=40-" if supports_range else "bytes=20-"]


def test_attempts_that_make_progress_are_not_limited(server):
    server.faults = ["truncate"] * 12
    assert_kmnist_loads()
    assert server.ranges[12] == "bytes=240-"


def test_next_invocation_resumes(server):
    server.faults = ["truncate", 404]
    with pytest.raises(FastconvError, match="404"):
        load_data("kmnist")
    assert_kmnist_loads()
    assert server.ranges[2:] == ["bytes=20-", None, None, None]


@pytest.mark.parametrize("edit", [bytes, lambda content: content + b"extra", lambda content: b"corrupt prefix"])
def test_complete_or_corrupt_partial_file_is_recovered(server, cache_directory, edit):
    (cache_directory / PARTIAL_FILE).write_bytes(edit((server.directory / FIRST_FILE).read_bytes()))
    assert_kmnist_loads()
    assert not (cache_directory / PARTIAL_FILE).exists()


@pytest.mark.parametrize(
    "fault, expected, request_count",
    [(404, "HTTP 404 Not Found", 1), (503, "HTTP 503 Service Unavailable", 5), ("truncate", "IncompleteRead", 6)],
)
def test_persistent_error_is_named(server, fault, expected, request_count):
    server.supports_range = False
    server.faults = [fault] * 99
    with pytest.raises(FastconvError, match=expected):
        load_data("kmnist")
    assert len(server.ranges) == request_count


def test_concurrent_loads_wait_for_one_slow_download(server, monkeypatch):
    monkeypatch.setattr(named_sets, "LOCK_TIMEOUT", 0.5)
    server.faults = ["slow"]
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda _: assert_kmnist_loads(), range(2)))
    assert len(server.ranges) == 4


def test_stale_lock_without_flock_is_named(server, cache_directory, monkeypatch):
    def fail_flock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", fail_flock)
    monkeypatch.setattr(named_sets, "LOCK_TIMEOUT", 0.1)
    (marker := cache_directory.with_name(".fastconv-kmnist-owner.lock")).write_text("4321\nnode17\n")
    with pytest.raises(FastconvError, match=f"{marker.name} .* on node17.*delete"):
        load_data("kmnist")
    marker.unlink()
    assert_kmnist_loads()


@pytest.mark.parametrize("name", NAMED_SETS)
def test_offline_message_names_the_error_the_files_and_their_directory(tmp_path, name):
    with pytest.raises(FastconvError, match="ConnectionRefusedError") as error:
        load_data(name)
    assert all(word in str(error.value) for word in (*NAMED_SETS[name].files, str(tmp_path / "cache" / name)))


def test_manually_copied_files_are_used(tmp_path, test_data_directory):
    (tmp_path / "cache/mnist").mkdir(parents=True)
    for name in IDX_FILES:
        (tmp_path / "cache/mnist" / name).write_bytes((test_data_directory / "mnist" / name).read_bytes())
    assert len(load_data("mnist").train) == 60_000
