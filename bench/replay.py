"""python -m bench.replay: a training step's speedup on more workers than this machine has cores.

It measures every task of the plan for N workers, and replays the plan's task graph on N simulated workers.
"""

import math
import statistics
import time

import click
import numpy as np

from bench import nets
from bench.cases import REPLAY_CASES, Case
from bench.engines import make_random_samples
from bench.simulation import Costs, Simulation, estimate_traffic
from bench.tables import format_check, format_number, format_ratio, format_table
from fastconv.errors import FastconvError
from fastconv.executor import Batches, OptimizerConfig, Trainer
from fastconv.executor.recording import Recorder
from fastconv.executor.runner import NO_TASK
from fastconv.graph import Preprocessing
from fastconv.runtime.resources import get_default_thread_count

WINDOW_SECONDS = 0.1
MIN_TOTAL_SECONDS = 1.5  # a short window gets more rounds
MAX_WINDOW_STEPS = 60
MAX_EVENT_COUNT = 400_000
LAPTOP_COSTS = Costs(bytes_per_second=80e9)  # two DDR5 channels


class StepTimer:
    """AdamW steps of a case, with the plan for up to `worker_count` workers."""

    def __init__(self, case, worker_count):
        graph, loss = nets.build_graph_and_loss(case.net)
        self._samples = make_random_samples(graph, case.batch_size)
        optimizer = OptimizerConfig("adamw")
        self._trainer = Trainer(graph, Preprocessing(), loss, optimizer, case.batch_size, threads=worker_count)
        self.plan = self._trainer.prepare(*self._samples)
        self.graph = self.plan.get_task_graph(range(len(self.plan.jobs)))
        self._step_count = 1
        self.measure_step(1)  # touches the memory
        step_seconds = self.measure_step(1)
        self._step_count = min(MAX_WINDOW_STEPS, math.ceil(WINDOW_SECONDS / step_seconds))
        self.min_round_count = int(MIN_TOTAL_SECONDS / max(step_seconds, WINDOW_SECONDS))

    def measure_step(self, thread_count):
        self.plan.thread_count = thread_count
        batch_size = self._trainer.batch_size
        indices = np.tile(np.arange(batch_size), (self._step_count, 1))
        batches = Batches(indices, indices, np.full(indices.shape, 1 / batch_size, np.float32))
        start_time = time.perf_counter()
        self._trainer.run_steps(*self._samples, batches, np.full(self._step_count, 1e-4))
        return (time.perf_counter() - start_time) / self._step_count

    def measure_tasks(self, thread_count):
        """The mean seconds of each task."""
        recorder = Recorder(MAX_EVENT_COUNT)
        with recorder.activate():
            self.measure_step(thread_count)
        ticks = np.zeros(len(self.graph.task_jobs))
        for events in recorder.events.values():
            if len(events) >= MAX_EVENT_COUNT:
                raise click.ClickException(f"a window has more than {MAX_EVENT_COUNT:,} events")
            for _, start, end, task in events:
                if task != NO_TASK:
                    ticks[task] += end - start
        return ticks * recorder.seconds_per_tick / self._step_count

    def replay_step(self, task_seconds, costs):
        job_traffic = [estimate_traffic(self.plan, index) for index in self.graph.order]
        return Simulation(self.graph, task_seconds, job_traffic, costs).run()


def _replay_case(case, worker_count, floor, baseline, round_count):
    """Speedups over the one-thread plan, which is timed in the same round."""
    timer = StepTimer(case, worker_count)
    rounds = []
    for _ in range(max(round_count, timer.min_round_count)):
        serial_tasks = timer.measure_tasks(1)
        seconds = baseline.measure_tasks(1).sum()
        variants = (serial_tasks, Costs()), (timer.measure_tasks(2), Costs()), (serial_tasks, LAPTOP_COSTS)
        rounds.append([seconds / timer.replay_step(*variant) for variant in variants])
    speedup, contended_speedup, laptop_speedup = np.median(rounds, axis=0)
    return {
        "Case": case,
        "Workers": worker_count,
        "Used": timer.graph.worker_count,
        "Tasks": format_number(len(serial_tasks)),
        "Speedup": format_ratio(speedup),
        "Floor": format_number(floor, "g", "x"),
        "Floor met": format_check(speedup, floor) if floor else "-",
        "Tasks timed on two threads": format_ratio(contended_speedup),
        f"At {LAPTOP_COSTS.bytes_per_second / 1e9:g} GB/s": format_ratio(laptop_speedup),
    }


def _check_two_threads(case, round_count):
    """The replay of tasks that were timed on one thread, against the real step on two."""
    timer = StepTimer(case, 2)
    round_count = max(round_count, timer.min_round_count)
    rounds = [(timer.replay_step(timer.measure_tasks(1), Costs()), timer.measure_step(2)) for _ in range(round_count)]
    ratio = statistics.median(replayed / measured for replayed, measured in rounds)
    replayed_ms, measured_ms = 1e3 * np.median(rounds, axis=0)
    return {
        "Case": case,
        "Used": timer.graph.worker_count,
        "Replayed ms": format_number(replayed_ms, ".2f"),
        "Measured ms": format_number(measured_ms, ".2f"),
        "Error": format_number(ratio - 1, "+.1%"),
        "Within 10%": format_check(ratio, 0.9, 1.1),
    }


def _parse_case(name):
    net, _, batch_size = name.rpartition(":")
    try:
        nets.build_graph(net)
        return Case(net, click.IntRange(1).convert(batch_size, None, None))
    except (KeyError, ValueError, FastconvError, click.BadParameter) as error:
        raise click.BadParameter(f"{name!r} is not NET:BATCH_SIZE, such as preset/vgg:64") from error


@click.command(context_settings={"show_default": True})
@click.argument("case_names", nargs=-1, metavar="[NET:BATCH_SIZE]...")
@click.option("--workers", "worker_counts", type=click.IntRange(1), multiple=True, default=(16, 64), help="Repeatable.")
@click.option("--rounds", "round_count", type=click.IntRange(1), default=5, help="At least; the median is reported.")
def main(case_names, worker_counts, round_count):
    """Replay a training step of each case, such as preset/vgg:64 or resnet18:224:32."""
    cases = list(map(_parse_case, case_names))
    if get_default_thread_count() < 2:
        raise click.ClickException("the replay is checked on two threads, and this process has one")
    replay_rows = []
    check_rows = []
    for case in cases or REPLAY_CASES:
        click.echo(case, err=True)
        check_rows.append(_check_two_threads(case, round_count))
        baseline = StepTimer(case, 1)
        floors = REPLAY_CASES.get(case, {})
        replay_rows += [_replay_case(case, count, floors.get(count), baseline, round_count) for count in worker_counts]
    click.echo(f"Assumed: {', '.join(f'{name}={value:g}' for name, value in Costs()._asdict().items())}\n")
    click.echo(format_table("Speedup over one thread (replayed)", replay_rows) + "\n")
    click.echo(format_table("A step on two threads", check_rows))


if __name__ == "__main__":
    main()
