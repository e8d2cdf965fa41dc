"""Signal handling during a training run."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class SignalHandler:
    """On one of STOP_SIGNALS, calls `interrupt_training` if it is set, and otherwise `before_exit` and exits at once.

    It raises no exception, since one that is raised inside a compiler or an import can be swallowed.
    """

    def __init__(self) -> None:
        self.interrupt_training: Callable[[], None] | None = None
        self.before_exit: Callable[[], None] = lambda: None
        self._signal_number: int | None = None

    @property
    def exit_status(self) -> int:
        """An MPI rank that another rank interrupted has received no signal, and reports SIGTERM."""
        return 128 + (self._signal_number or signal.SIGTERM)

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        previous_handlers = {
            number: signal.signal(number, self._on_signal)
            for number in STOP_SIGNALS
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN  # nohup ignores it
        }
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def exit_process(self) -> None:
        """Exit without the interpreter's shutdown."""
        try:
            self.before_exit()
            sys.stdout.flush()
        finally:
            os._exit(self.exit_status)

    def _on_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self._signal_number = signal_number
        if self.interrupt_training is None:
            self.exit_process()
        else:
            self.interrupt_training()
