"""python -m bench.machine: print the CPU's description, thread count and FMA peak in GFLOP/s, as JSON."""

import json

from fastconv.executor import measure_fma_peak
from fastconv.runtime.cpu import describe_cpu
from fastconv.runtime.resources import get_default_thread_count

if __name__ == "__main__":
    thread_count = get_default_thread_count()
    print(json.dumps({"cpu": describe_cpu(), "threads": thread_count, "peak": measure_fma_peak(thread_count)}))
