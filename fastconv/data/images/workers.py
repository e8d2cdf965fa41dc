"""Decoding chunks of files on all cores."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

MIN_FILES_FOR_PROCESSES = 8000  # fewer do not amortise the start-up of the worker processes
MIN_BYTES_FOR_THREADS = 1 << 13  # decoding a smaller file mostly holds the GIL, so threads only contend for it
THREAD_CHUNK_SIZE = 8
PROCESS_CHUNK_SIZE = 200


def count_cores() -> int:
    import loky

    return loky.cpu_count()


def map_chunks[Result](function: Callable[[list[str]], Result], paths: list[str]) -> Iterator[tuple[int, Result]]:
    """The index of each chunk's first path, with the result of `function` for the chunk, in any order."""
    is_small_set = len(paths) < MIN_FILES_FOR_PROCESSES
    if len(paths) == 1 or (is_small_set and _has_small_files(paths)):
        for start, chunk in _split_paths(paths, PROCESS_CHUNK_SIZE).items():
            yield start, function(chunk)
    elif is_small_set or count_cores() == 1:
        chunks = _split_paths(paths, THREAD_CHUNK_SIZE)
        pool = ThreadPoolExecutor(count_cores())
        try:
            yield from zip(chunks, pool.map(function, chunks.values()), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        yield from _map_in_processes(function, _split_paths(paths, PROCESS_CHUNK_SIZE))


def _has_small_files(paths: list[str]) -> bool:
    try:
        return all(os.path.getsize(path) < MIN_BYTES_FOR_THREADS for path in paths[:: 1 + len(paths) // 16])
    except OSError:
        return True  # decoding reports it


def _split_paths(paths: list[str], chunk_size: int) -> dict[int, list[str]]:
    return {start: paths[start : start + chunk_size] for start in range(0, len(paths), chunk_size)}


def _initialize_worker(parent_pid: int) -> None:
    """A worker leaves SIGINT to its parent, and exits with it: it would otherwise block on its result pipe."""

    def monitor_parent() -> None:
        import psutil

        try:
            while psutil.Process(parent_pid).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)
        except psutil.NoSuchProcess:
            pass
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=monitor_parent, daemon=True).start()


def _map_in_processes[Result](
    function: Callable[[list[str]], Result], chunks: dict[int, list[str]]
) -> Iterator[tuple[int, Result]]:
    """Decoding small images holds the GIL. Workers start at the first chunk, and this process at the last."""
    import multiprocessing

    import loky

    futures = {}
    if not multiprocessing.current_process().daemon:  # a daemon may have no children
        pool = loky.get_reusable_executor(
            count_cores() - 1, timeout=3, initializer=_initialize_worker, initargs=(os.getpid(),)
        )
        futures = {start: pool.submit(function, chunk) for start, chunk in chunks.items()}
    try:
        while chunks:
            first = next(iter(chunks))
            last = next(reversed(chunks))
            if not futures or (not futures[first].done() and futures[last].cancel()):
                yield last, function(chunks.pop(last))
            else:
                del chunks[first]
                yield first, futures.pop(first).result()
    finally:
        for future in futures.values():
            future.cancel()
