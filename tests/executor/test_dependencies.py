"""Tasks that the task graph lets run together share no written address, and the runner follows that graph."""

import numpy as np
import pytest

from fastconv.executor import dispatch, runner
from fastconv.executor.recording import Recorder
from tests.executor.batches import make_batches, make_samples
from tests.executor.test_scheduling import make_trainer
from tests.random_graphs import make_random_graph


def list_predecessors(graph):
    """The tasks that each task waits for directly."""

    def list_tasks(job_index, shard=None):
        tasks = np.arange(*graph.first_tasks[job_index : job_index + 2]).reshape(graph.jobs[job_index].shard_count, -1)
        return (tasks.ravel() if shard is None else tasks[shard]).tolist()

    predecessors = []
    for job, (whole_jobs, same_shard_jobs) in zip(graph.jobs, graph.dependencies[:-1], strict=True):
        common = {task for other in whole_jobs if other < len(graph.jobs) for task in list_tasks(other)}
        for shard in range(job.shard_count):
            predecessors += [common.union(*(list_tasks(other, shard) for other in same_shard_jobs))] * len(job.parts)
    return predecessors


def run_task(plan, graph, task):
    """Run one task alone, through a copy of the graph that has no other."""
    words = graph.words.copy()
    jobs = words[words[dispatch.JOBS] :][: (len(graph.jobs) + 1) * dispatch.JOB_SIZE].reshape(-1, dispatch.JOB_SIZE)
    jobs[:, dispatch.FIRST_TASK] -= task
    jobs[-1, dispatch.FIRST_TASK] = 1
    words[words[dispatch.TASK_JOBS]] = graph.task_jobs[task]
    plan.arena[plan.memory_plan.shared_bytes :].view(np.float32)[:] = np.nan  # the next task may have another worker
    plan.command_buffer[[runner.FIRST_STEP, runner.STOP_STEP]] = 0, 1
    runner.run_serial(1, plan.command_buffer, words)


def iterate_tasks(predecessors, priorities):
    """A topological order that always takes the ready task with the highest priority."""
    finished = set()
    pending = np.argsort(-priorities).tolist()
    while pending:
        task = next(task for task in pending if predecessors[task] <= finished)
        pending.remove(task)
        finished.add(task)
        yield task


@pytest.mark.parametrize("seed", range(12))
def test_concurrent_tasks_write_disjoint_addresses(seed, strategy, gemm_span, maximal_parallelism):
    """Any two tasks that change one word are ordered. Other legal orders give the same memory, which also shows that
    no task reads what a concurrent one writes."""
    graph = make_random_graph(seed)
    trainer = make_trainer(graph, 7, 2 + seed % 4, clip_norm=0.1 if seed % 3 == 2 else None)
    x, targets = make_samples(graph, 7)
    plan = trainer.prepare(x, targets)
    task_graph = plan.get_task_graph(range(len(plan.jobs)))
    predecessors = list_predecessors(task_graph)
    task_count = len(predecessors)
    is_ancestor = np.eye(task_count + 1, dtype=bool)  # [task, other]; the last column stands for no task
    is_ancestor[:, -1] = True
    for task, others in enumerate(predecessors):
        is_ancestor[task] |= is_ancestor[list(others)].any(axis=0)
    shared = [plan.arena[: plan.memory_plan.shared_bytes], trainer._store.values, *trainer._arrays.values()]
    shared = [array.view(np.uint32) for array in shared]
    rng = np.random.default_rng(seed)
    final_states = set()

    def execute_in_many_orders(*_):
        initial = [array.copy() for array in shared]
        state = np.concatenate(shared)
        last_writers = np.full(len(state), -1)
        for task in range(task_count):
            run_task(plan, task_graph, task)
            previous, state = state, np.concatenate(shared)
            is_changed = state != previous
            assert is_ancestor[task, last_writers[is_changed]].all()
            last_writers[is_changed] = task
        final_states.add(state.tobytes())

        is_deferrable = np.array([job.is_deferrable for job in task_graph.jobs])[task_graph.task_jobs]
        latest_first = np.arange(task_count)
        for priorities in latest_first, latest_first - task_count * is_deferrable, rng.permutation(task_count):
            for array, values in zip(shared, initial, strict=True):
                array[:] = values
            for task in iterate_tasks(predecessors, priorities):
                run_task(plan, task_graph, task)
            final_states.add(np.concatenate(shared).tobytes())

    plan.execute_range = execute_in_many_orders
    trainer.run_steps(x, targets, make_batches(7, 7), [0.01])
    assert len(final_states) == 1
    assert np.isfinite(trainer._store.values).all()
    are_in_other_jobs = task_graph.task_jobs[:, None] > task_graph.task_jobs
    is_concurrent = ~(is_ancestor | is_ancestor.T)[:-1, :-1]
    is_chain = plan.first_update_job == plan.first_step_job + 1  # prepacking, one job for all passes, the update
    assert (is_concurrent if is_chain else is_concurrent & are_in_other_jobs).any()


@pytest.mark.parametrize("threads", [2, 5, 16])
@pytest.mark.parametrize("seed", range(3))
def test_runner_starts_each_task_once_after_its_predecessors(seed, threads, strategy, maximal_parallelism):
    graph = make_random_graph(seed)
    trainer = make_trainer(graph, 21, threads)
    samples = make_samples(graph, 21)
    plan = trainer.prepare(*samples)
    predecessors = list_predecessors(plan.get_task_graph(range(len(plan.jobs))))
    for _ in range(3):  # the counters must return to zero
        recorder = Recorder(max_event_count=50_000)
        with recorder.activate():
            trainer.run_steps(*samples, make_batches(21, 21), [0.01])
        events = [(worker, event) for worker, events in recorder.events.items() for event in events]
        end_ticks = [[event.end for _, event in events if event.task == task] for task in range(len(predecessors))]
        workers = {(event.task, worker) for worker, event in events if event.task != runner.NO_TASK}
        assert sorted(task for task, _ in workers) == list(range(len(predecessors)))
        for task, others in enumerate(predecessors):
            assert all(max(end_ticks[other]) <= min(end_ticks[task]) for other in others)
