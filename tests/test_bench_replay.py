"""The simulation against step times that follow from a graph's shape, and the replay command."""

import pytest
from click.testing import CliRunner

from bench import replay
from bench.simulation import Costs, Simulation, Traffic
from fastconv.compiler.dependencies import Dependencies
from fastconv.compiler.scheduler import Job
from fastconv.executor.task_graph import TaskGraph

NO_COSTS = Costs(atomic_seconds=0, spin_seconds=100, wake_call_seconds=0, wake_up_seconds=0)
NO_TRAFFIC = Traffic(0, 0)
ROOT = Dependencies([], [])


def simulate(job_specs, worker_count, costs=NO_COSTS, traffic=NO_TRAFFIC):
    """A spec is the seconds of each shard's task, and the job's dependencies."""
    jobs = [Job(len(seconds), [[]], sum(seconds), is_deferrable=False) for seconds, _ in job_specs]
    dependencies = [dependencies for _, dependencies in job_specs]
    graph = TaskGraph(jobs, dependencies, [0] * len(jobs), range(len(jobs)), worker_count)
    task_seconds = [seconds for index in graph.order for seconds in job_specs[index][0]]
    return Simulation(graph, task_seconds, [traffic] * len(jobs), costs).run()


@pytest.mark.parametrize("worker_count, expected", [(1, 16), (5, 4), (16, 1), (64, 1)])
def test_equal_tasks_take_whole_rounds(worker_count, expected):
    assert simulate([([1] * 16, ROOT)], worker_count) == pytest.approx(expected)


@pytest.mark.parametrize("dependencies, expected", [(Dependencies([0], []), 6), (Dependencies([], [0]), 4), (ROOT, 4)])
def test_task_waits_for_its_shard_or_for_the_whole_job(dependencies, expected):
    assert simulate([([1, 3], ROOT), ([3, 1], dependencies)], 2) == pytest.approx(expected)


def test_shared_bandwidth_and_transfers_lengthen_a_step():
    costs = NO_COSTS._replace(bytes_per_second=40, transfer_bytes_per_second=5)
    assert simulate([([1] * 16, ROOT)], 16, costs, Traffic(10, 0)) == pytest.approx(4)
    assert simulate([([1] * 16, ROOT)], 16, costs, Traffic(0, 10)) == pytest.approx(3)


def test_worker_that_slept_through_a_serial_job_starts_the_next_step_late():
    costs = NO_COSTS._replace(spin_seconds=1, wake_up_seconds=0.5)
    assert simulate([([1, 1], ROOT), ([2], Dependencies([0], []))], 2, costs) == pytest.approx(3.5)


def test_command_prints_both_tables(monkeypatch):
    monkeypatch.setattr(replay, "MIN_TOTAL_SECONDS", 0)
    monkeypatch.setattr(replay, "get_default_thread_count", lambda: 2)
    result = CliRunner().invoke(replay.main, ["convnet:64", "--workers", "8", "--rounds", "1"])
    assert "| convnet:64 | 8 | 8 |" in result.stdout and "| convnet:64 | 2 |" in result.stdout


@pytest.mark.parametrize("name", ["vgg", "preset/vgg:x", "nonsense:4", "preset/lenet5:0", "resnet18:x:4"])
def test_invalid_case_is_rejected(name):
    result = CliRunner().invoke(replay.main, [name])
    assert result.exit_code == 2 and repr(name) in result.stderr
