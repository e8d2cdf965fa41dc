"""Long native calls that can be cancelled. Python runs no signal handler while the main thread is in one."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

POLL_SECONDS = 0.02
ABORT_TIMEOUT_SECONDS = 0.2
SLOW_STEP_SECONDS = 0.4  # a longer step is run cancellably

type CancelCheck = Callable[[], bool]


class Cancelled(Exception):
    """A step was abandoned. Its plan cannot be executed again, and what the plan writes is undefined."""


def call_cancellably(function: Callable[[], None], is_cancelled: CancelCheck, abort: Callable[[], None]) -> None:
    """Call `function` on another thread, and poll `is_cancelled` on this one.

    On cancellation or KeyboardInterrupt, `abort` asks the function to return early. One that does not is left
    running, so it must own references to all the memory that it uses.
    """
    outcome: Future[None] = Future()

    def run_function() -> None:
        try:
            function()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run_function, daemon=True)
    try:
        thread.start()
        thread.join(POLL_SECONDS)
        while not outcome.done() and not is_cancelled():
            thread.join(POLL_SECONDS)
    finally:
        is_finished = outcome.done()
        if not is_finished:
            abort()
            if thread.is_alive():
                thread.join(ABORT_TIMEOUT_SECONDS)
    if not is_finished:
        raise Cancelled
    outcome.result()
