"""HTTP downloads that retry and resume."""

import re
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import requests
import urllib3
from requests.adapters import HTTPAdapter

from fastconv.errors import FastconvError

type TransferCallback = Callable[[int, int], None]  # bytes received, and the total size or 0

TIMEOUT = 20  # seconds without a response or without data
MAX_RETRIES = 4
BACKOFF_FACTOR = 0.25  # seconds; the delay doubles with each retry
MAX_RETRY_AFTER = 30  # seconds
TRANSIENT_STATUSES = 408, 429, 500, 502, 503, 504
CHUNK_SIZE = 1 << 16


def download_file(url: str, target: Path, is_valid: Callable[[Path], bool], callback: TransferCallback) -> None:
    """Store `url` as `target` once it is complete and valid. After a failure, the next call resumes the transfer."""
    partial_path = target.with_name(f".fastconv-{target.name}.part")
    retry = urllib3.Retry(
        MAX_RETRIES,
        backoff_factor=BACKOFF_FACTOR,
        status_forcelist=TRANSIENT_STATUSES,
        retry_after_max=MAX_RETRY_AFTER,
        raise_on_status=False,
    )
    with requests.Session() as session:
        for scheme in "http://", "https://":
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        for _ in range(2):  # the first transfer may have resumed a corrupt prefix
            try:
                _transfer_file(session, url, partial_path, callback)
            except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
                raise FastconvError(_describe_network_error(error)) from error
            if is_valid(partial_path):
                partial_path.replace(target)
                return
            partial_path.unlink(missing_ok=True)
    raise FastconvError(f"{target.name} has the wrong checksum")


def _transfer_file(session: requests.Session, url: str, partial_path: Path, callback: TransferCallback) -> None:
    """The session retries a request until its headers arrive. This retries a body that is truncated."""
    max_size = _get_size(partial_path)
    retry_count = 0
    while True:
        try:
            return _request_remainder(session, url, partial_path, callback)
        except urllib3.exceptions.HTTPError:
            if (size := _get_size(partial_path)) > max_size:  # only attempts without progress count
                max_size = size
                retry_count = 0
                continue
            if retry_count == MAX_RETRIES:
                raise
        time.sleep(BACKOFF_FACTOR * 2**retry_count)
        retry_count += 1


def _request_remainder(session: requests.Session, url: str, partial_path: Path, callback: TransferCallback) -> None:
    offset = _get_size(partial_path)
    headers = {"Accept-Encoding": "identity"}  # offsets and checksums refer to the stored bytes
    if offset:
        headers["Range"] = f"bytes={offset}-"
    with session.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # complete or too long; the checksum tells which
        if not response.ok:
            raise FastconvError(f"HTTP {response.status_code} {response.reason}")
        # A server that ignores Range sends the whole file, with no Content-Range.
        content_range = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        offset = min(offset, int(content_range[1])) if content_range else 0
        total_size = offset + response.raw.length_remaining if response.raw.length_remaining else 0
        with partial_path.open("ab") as file:
            file.truncate(offset)
            while chunk := response.raw.read1(CHUNK_SIZE, decode_content=False):
                file.write(chunk)
                file.flush()  # a killed process keeps what it received, and waiting processes see progress
                offset += len(chunk)
                callback(offset, total_size)


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _describe_network_error(error: BaseException) -> str:
    """The innermost cause, such as "ConnectionRefusedError: [Errno 111] Connection refused"."""
    while cause := error.__cause__ or (not error.__suppress_context__ and error.__context__):
        error = cause
    return f"{type(error).__name__}: {error}"
