"""The comparisons that several suites report: against the peers, and against another fastconv case."""

from bench import nets
from bench.cases import REFERENCE_PEAK_GFLOPS
from bench.tables import format_check, format_floor_columns, format_number, format_ratio, format_table


def compute_peak_fraction(session, graph, rate):
    """The FLOP rate of training on `rate` samples per second, as a fraction of the measured FMA peak."""
    return rate * nets.count_training_flops(graph) / 1e9 / session.machine["peak"]


def compare_with_peers(session, title, goals):
    """Time fastconv and every peer. `goals` maps cases, all of one task, to their SpeedupGoal."""
    modes = session.get_peer_modes(next(iter(goals)).task)
    peers = dict.fromkeys(mode.split("/")[0] for mode in modes)
    session.measure_cases(goals, ["fastconv", *modes])
    rows = []
    for case in session.select_cases(goals):
        goal = goals[case]
        rate = session.get_result(case)
        peer_rate, peer_mode = session.get_fastest_peer(case)
        row = {
            "Case": case,
            "fastconv": format_number(rate),
            **{peer: format_number(session.get_fastest_peer(case, peer).rate) for peer in peers},
            "Fastest peer": peer_mode,
            "Ratio": format_ratio(rate / peer_rate),
            "Floor": format_number(goal.floor, "g", "x"),
            "Target": format_number(goal.target, "g", "x"),
            "Floor met": format_check(rate / peer_rate, goal.floor),
        }
        if case.task == "train":
            graph = nets.build_graph(case.net)
            peak_fraction = compute_peak_fraction(session, graph, rate)
            row["Of peak"] = format_number(peak_fraction, ".0%")
            # The floor may be unreachable on a CPU with a much lower peak than the reference CPU's.
            is_peak_limited = session.machine["peak"] < 0.9 * REFERENCE_PEAK_GFLOPS and not nets.is_mostly_3x3(graph)
            if row["Floor met"] == "NO" and is_peak_limited and peak_fraction >= 0.75:
                row["Floor met"] = "by peak"
        rows.append(row)
    session.report(format_table(f"{title} (samples per second)", rows))


def compare_with_baselines(session, title, comparisons):
    """Time fastconv on each (case, baseline case, minimum ratio of their rates)."""
    comparisons = [(case, baseline, floor) for case, baseline, floor in comparisons if session.select_cases([case])]
    cases = [member for case, baseline, _ in comparisons for member in (case, baseline)]
    for _ in range(2):
        session.measure_cases(cases, remeasure=True)
    rows = []
    for case, baseline, floor in comparisons:
        rate = session.get_result(case)
        baseline_rate = session.get_result(baseline)
        row = {
            "Case": case,
            "Samples/s": format_number(rate),
            "Baseline": baseline,
            "Baseline samples/s": format_number(baseline_rate),
            "Ratio": format_ratio(rate / baseline_rate),
            **format_floor_columns(rate / baseline_rate, floor, ".2f"),
        }
        rows.append(row)
    session.report(format_table(title, rows))
