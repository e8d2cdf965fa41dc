"""python -m bench.overheads: the cost of augmentation and of the profiler.

The differences are smaller than a machine's drift, so a case and its baseline alternate in one process.
"""

import statistics
import time
from dataclasses import replace

from bench.cases import Case
from bench.engines.fastconv import make_runner
from bench.tables import format_check, format_number, format_table

ROUND_COUNT = 25
WINDOW_SECONDS = 0.5
CONVNET = Case("convnet", 128)
LENET5 = Case("preset/lenet5", 128)
# (baseline, changed fields, maximum relative overhead)
COMPARISONS = [
    (CONVNET, {"augmentation": "shifts+flips"}, 0.1),
    (LENET5, {"augmentation": "affine"}, 0.25),
    (LENET5, {"augmentation": "elastic"}, None),
    (CONVNET, {"profile": True}, 0.02),
    (LENET5, {"profile": True}, 0.02),
]


def measure_seconds_per_sample(run_steps, step_count):
    start_time = time.perf_counter()
    sample_count = run_steps(step_count)
    return (time.perf_counter() - start_time) / sample_count


def measure_overhead(baseline, changes, max_overhead):
    """Time `baseline` with and without `changes`, and return a table row."""
    case = replace(baseline, **changes)
    run_baseline = make_runner(baseline, "", None)
    run_case = make_runner(case, "", None)
    run_baseline(2)  # compiles
    run_case(2)
    step_count = round(WINDOW_SECONDS / measure_seconds_per_sample(run_baseline, 20) / baseline.batch_size)
    overheads = [
        measure_seconds_per_sample(run_case, step_count) / measure_seconds_per_sample(run_baseline, step_count) - 1
        for _ in range(ROUND_COUNT)
    ]
    lower_quartile, median, upper_quartile = statistics.quantiles(overheads)
    return {
        "Case": case,
        "Extra time, median": f"{median:+.1%}",
        "Quartiles": f"{lower_quartile:+.1%} to {upper_quartile:+.1%}",
        "Limit": format_number(max_overhead, ".0%"),
        "Met": format_check(median, -1, max_overhead) if max_overhead else "-",
    }


if __name__ == "__main__":
    rows = [measure_overhead(*comparison) for comparison in COMPARISONS]
    print(format_table("The cost of augmentation and of the profiler", rows))
