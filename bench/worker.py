"""python -m bench.worker PORT: keeps one engine warm, and runs a window of steps for each request.

Messages are lines of JSON on a loopback connection to `alternation.Worker`. Every MPI rank has its own connection, so
that an idle rank blocks in a read and does not spin in an MPI call. The process exits when the connection closes.
"""

import importlib
import json
import socket
import sys
import time

from bench.cases import Case

IDLE_POLL_SECONDS = 0.02
IDLE_POLL_COUNT = 25


def wait_until_idle():
    """OpenMP threads spin for up to 0.2 s after their last task, which would slow the next worker's window."""
    for _ in range(IDLE_POLL_COUNT):
        start_cpu_seconds = time.process_time()
        time.sleep(IDLE_POLL_SECONDS)
        if time.process_time() - start_cpu_seconds < IDLE_POLL_SECONDS / 10:
            return


def time_steps(run_steps, step_count):
    start_time = time.perf_counter()
    sample_count = run_steps(step_count)
    return {"seconds": time.perf_counter() - start_time, "sample_count": sample_count}


def serve_requests(connection):
    requests = map(json.loads, connection.makefile())
    job = next(requests)
    case = Case(**job["case"])
    engine = importlib.import_module(f"bench.engines.{job['engine']}")
    run_steps = engine.make_runner(case, job["mode"], case.thread_count)
    for request in requests:
        if request["action"] == "profile":
            response = engine.profile_steps(run_steps, request["step_count"])
        else:
            response = time_steps(run_steps, request["step_count"])
        wait_until_idle()
        connection.sendall(f"{json.dumps(response)}\n".encode())


if __name__ == "__main__":
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
        serve_requests(connection)
