"""The threads suite: the speedup over one thread, for fastconv and for PyTorch."""

import math
import os
from contextlib import ExitStack
from dataclasses import replace

from bench.alternation import alternate_workers, compute_median, compute_median_ratio, parse_mode
from bench.cases import THREAD_CASES
from bench.tables import format_number, format_ratio, format_table

TORCH_MODES = "torch/channels-last", "torch/eager"


def list_thread_counts(default_count, logical_cpu_count):
    """The powers of two below `default_count`, that count, and `logical_cpu_count` if it is larger."""
    powers_of_two = (2**exponent for exponent in range(default_count.bit_length()))
    return sorted({*powers_of_two, default_count, max(default_count, logical_cpu_count)})


def _select_torch_modes(session):
    """One variant of each of TORCH_MODES: +keep, unless it is unavailable or deselected."""
    return [variant for mode in TORCH_MODES for variant in session.get_peer_modes(prefix=mode)[:1]]


def _find_fastest_worker(workers, rates):
    candidates = [worker for worker in workers if not worker.failure]
    return max(candidates, key=lambda worker: compute_median(rates[worker]), default=None)


def _report_fastconv(session, worker, rates, baseline_rates):
    """Record fastconv's result at one thread count, and return its columns."""
    profile = worker.profile_window()
    speedup = compute_median_ratio(rates, baseline_rates)
    session.record_alternation(worker, rates, speedup=speedup, **profile)
    return {
        "fastconv": format_number(compute_median(rates)),
        "Speedup": format_ratio(speedup),
        "Threads used": format_number(profile.get("threads_used")),
        "Waiting": format_number(profile.get("wait_fraction"), ".1%"),
    }


def _report_torch(session, workers, rates, baseline_rates, fastconv_rates):
    """Record each PyTorch mode's result at one thread count, and return the columns of the fastest."""
    results = {}
    for worker in workers:
        results[worker] = {
            "speedup": compute_median_ratio(rates[worker], baseline_rates),
            "fastconv_ratio": compute_median_ratio(fastconv_rates, rates[worker]),
        }
        session.record_alternation(worker, rates[worker], **results[worker])
    fastest_worker = _find_fastest_worker(workers, rates)
    result = results.get(fastest_worker, {})
    return {
        "PyTorch": format_number(compute_median(rates.get(fastest_worker, []))),
        "PyTorch speedup": format_ratio(result.get("speedup")),
        "PyTorch mode": parse_mode(fastest_worker.mode)[1] if fastest_worker else "-",
        "Ratio": format_ratio(result.get("fastconv_ratio")),
    }


def _measure_case(session, case, thread_counts):
    """Yield a row for each thread count. Each alternates with one thread, so at most five processes are alive."""
    torch_modes = _select_torch_modes(session)
    round_count = session.alternation_round_count
    fastconv_baseline = None
    torch_baseline = None
    with ExitStack() as baseline_stack:
        for thread_count in thread_counts:
            with ExitStack() as row_stack:
                stack = baseline_stack if thread_count == 1 else row_stack
                threaded_case = replace(case, thread_count=thread_count)
                fastconv = stack.enter_context(session.start_worker(threaded_case, "fastconv", fastconv_baseline))
                torch_workers = [stack.enter_context(session.start_worker(threaded_case, mode)) for mode in torch_modes]
                workers = filter(None, [fastconv_baseline, fastconv, *torch_workers, torch_baseline])
                rates = alternate_workers(workers, round_count)
                if thread_count == 1:
                    fastconv_baseline = fastconv
                    torch_baseline = _find_fastest_worker(torch_workers, rates)
                    for worker in set(torch_workers) - {torch_baseline}:
                        worker.stop()

                row = {"Case": case, "Threads": thread_count}
                row |= _report_fastconv(session, fastconv, rates[fastconv], rates[fastconv_baseline])
                if torch_modes:
                    baseline_rates = rates.get(torch_baseline, [math.nan] * round_count)
                    row |= _report_torch(session, torch_workers, rates, baseline_rates, rates[fastconv])
                yield row


def run_threads_suite(session):
    default_count = session.machine["threads"]
    # NUMBA_NUM_THREADS sets the default count, and also limits the pool to it.
    logical_cpu_count = default_count if "NUMBA_NUM_THREADS" in session.environment else os.process_cpu_count()
    thread_counts = list_thread_counts(default_count, logical_cpu_count)
    rows = [row for case in session.select_cases(THREAD_CASES) for row in _measure_case(session, case, thread_counts)]
    session.report(format_table("Training on each thread count (samples per second, medians)", rows))
