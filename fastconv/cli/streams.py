"""Standard streams whose failure does not end a training run."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO, cast


class _TolerantStream:
    """Forwards to `stream`, and discards all output once that fails: a closed pipe, a hung-up terminal, a full disk."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # None if the descriptor was closed at start-up

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discard_on_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discard_on_error():
            self._stream.flush()

    @contextlib.contextmanager
    def _discard_on_error(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            pass  # a full non-blocking pipe accepts output again later
        except OSError:
            # Redirecting the descriptor also covers buffered text, child processes and the flush at exit.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())


@contextlib.contextmanager
def ignore_output_errors() -> Iterator[None]:
    stdout = cast(TextIO, _TolerantStream(sys.stdout))
    stderr = cast(TextIO, _TolerantStream(sys.stderr))
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            yield
        finally:
            stdout.flush()
            stderr.flush()
