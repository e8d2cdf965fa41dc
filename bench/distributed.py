"""The mpi suite: two ranks against one and against DistributedDataParallel, and the cost of an all-reduce."""

from dataclasses import replace

from bench.alternation import alternate_workers, compute_median, compute_median_ratio
from bench.cases import Case
from bench.tables import format_floor_columns, format_number, format_ratio, format_table

VGG_CASE = Case("vgg", 128, thread_count=1, rank_count=2)
TWO_RANK_CASES = VGG_CASE, replace(VGG_CASE, net="preset/vgg")
TWO_RANK_FLOOR = 1.7


def compare_with_one_rank(session, case):
    """Alternate `case` with the same case in a single process, and return a table row."""
    with (
        session.start_worker(replace(case, rank_count=1), "fastconv") as baseline,
        session.start_worker(case, "fastconv", baseline) as worker,
    ):
        rates = alternate_workers([baseline, worker], session.alternation_round_count)
    speedup = compute_median_ratio(rates[worker], rates[baseline])
    session.record_alternation(baseline, rates[baseline])
    session.record_alternation(worker, rates[worker], speedup=speedup)
    return {
        "Case": Case(case.net, case.batch_size),
        "One rank": format_number(compute_median(rates[baseline])),
        "Two ranks": format_number(compute_median(rates[worker])),
        "Speedup": format_ratio(speedup),
        **format_floor_columns(speedup, TWO_RANK_FLOOR),
    }


def _compare_with_torch(session):
    session.measure_cases([VGG_CASE], ["fastconv", *session.get_peer_modes(prefix="torch")])
    rate = session.get_result(VGG_CASE)
    peer_rate, peer_mode = session.get_fastest_peer(VGG_CASE)
    row = {
        "fastconv": format_number(rate),
        "DistributedDataParallel": format_number(peer_rate),
        "Mode": peer_mode,
        "Ratio": format_ratio(rate / peer_rate),
        **format_floor_columns(rate / peer_rate, 2),
    }
    session.report(format_table("vgg:128 on two one-thread ranks (samples per second)", [row]))


def _measure_all_reduce(session):
    small_message = Case("allreduce", 1, rank_count=2)
    large_message = Case("allreduce", 2**18, rank_count=2)
    session.measure_cases([small_message, large_message], ["allreduce"])
    latency = 1 / session.get_result(small_message, "allreduce")
    bandwidth = 4 * session.get_result(large_message, "allreduce")
    row = {
        "Latency, microseconds": format_number(1e6 * latency, ".1f"),
        "GB/s at 1 MiB": format_number(bandwidth / 1e9, ".1f"),
    }
    session.report(format_table("All-reduce between two ranks on this machine", [row]))


def run_mpi_suite(session):
    rows = [compare_with_one_rank(session, case) for case in session.select_cases(TWO_RANK_CASES)]
    session.report(format_table("Two one-thread ranks against one (samples per second, medians)", rows))
    _compare_with_torch(session)
    _measure_all_reduce(session)
