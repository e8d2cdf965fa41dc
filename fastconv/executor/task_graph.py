"""Jobs and their dependencies as the words that the runner follows from task to task."""

import numpy as np

from fastconv.compiler.dependencies import Dependencies, sort_by_urgency
from fastconv.compiler.scheduler import Job
from fastconv.executor import dispatch
from fastconv.executor.encoding import pack_sections
from fastconv.runtime.work_queue import CACHE_LINE_STRIDE, LOW_PRIORITY, PRIORITY_COUNT, get_queue_layout


class TaskGraph:
    """A range of a plan's jobs, the most urgent first. Tasks are numbered in that order, and within a job by shard.

    `order` has each job's index in the plan. A last record in `words` is the step boundary: it waits for every job
    without a successor, and every job without a dependency waits for it.
    """

    def __init__(
        self,
        jobs: list[Job],
        dependencies: list[Dependencies],
        first_parts: list[int],
        job_range: range,
        worker_count: int,
    ) -> None:
        """`first_parts` has the index of each job's first part in the command buffer."""
        first = job_range.start
        local_dependencies = [
            Dependencies(*([other - first for other in others if other >= first] for others in dependencies[index]))
            for index in job_range
        ]
        local_order = sort_by_urgency(jobs[first : job_range.stop], local_dependencies, worker_count)
        positions = {index: position for position, index in enumerate(local_order)}
        self.worker_count = worker_count
        self.order = [first + index for index in local_order]
        self.jobs = [jobs[index] for index in self.order]
        self.dependencies = [
            Dependencies(*([positions[other] for other in others] for others in local_dependencies[index]))
            for index in local_order
        ]
        self._link_step_boundary()
        self._assign_items()
        self.words = self._encode([first_parts[index] for index in self.order])

    def _link_step_boundary(self) -> None:
        """Set `successors`, which is `dependencies` inverted."""
        boundary = len(self.jobs)
        awaited = {other for dependencies in self.dependencies for others in dependencies for other in others}
        self.dependencies = [others if any(others) else Dependencies([boundary], []) for others in self.dependencies]
        self.dependencies.append(Dependencies([index for index in range(boundary) if index not in awaited], []))
        self.successors = [Dependencies([], []) for _ in self.dependencies]
        for index, dependencies in enumerate(self.dependencies):
            for kind, others in enumerate(dependencies):
                for other in others:
                    self.successors[other][kind].append(index)

    def _assign_items(self) -> None:
        """Give each worker a contiguous share of each job, so that a shard stays on one core from job to job."""
        worker_count = self.worker_count
        task_counts = np.array([job.task_count for job in self.jobs], np.int64)
        is_deferrable = np.array([job.is_deferrable for job in self.jobs], bool)
        self.first_tasks = np.cumsum([0, *task_counts])
        self.task_jobs = np.repeat(np.arange(len(self.jobs)), task_counts)
        task_indices = np.arange(len(self.task_jobs))
        workers = (task_indices - self.first_tasks[self.task_jobs]) * worker_count // task_counts[self.task_jobs]
        # Deferrable whole-batch jobs start at successive workers, since many have few tasks.
        is_rotated = is_deferrable & [job.shard_count == 1 for job in self.jobs] if self.jobs else is_deferrable
        workers = (workers + (np.cumsum(is_rotated) * is_rotated)[self.task_jobs]) % worker_count
        lists = workers * PRIORITY_COUNT + LOW_PRIORITY * is_deferrable[self.task_jobs]
        by_list = np.argsort(lists, kind="stable")
        positions = np.empty_like(lists)
        positions[by_list] = task_indices - np.searchsorted(lists[by_list], lists[by_list])
        self.capacity = int(positions.max(initial=0)) + 1
        self.task_items = lists * self.capacity + positions

    def _encode(self, first_parts: list[int]) -> dispatch.GraphWords:
        records = np.zeros((len(self.dependencies), dispatch.JOB_SIZE), np.int64)
        records[:, dispatch.FIRST_TASK] = self.first_tasks
        records[:-1, dispatch.FIRST_PART] = first_parts
        records[:-1, dispatch.PART_COUNT] = [len(job.parts) for job in self.jobs]
        records[:-1, dispatch.SHARD_COUNT] = [job.shard_count for job in self.jobs]
        records[:, dispatch.WHOLE_DEPENDENCY_COUNT] = [len(others.whole_jobs) for others in self.dependencies]
        records[:, dispatch.SHARD_DEPENDENCY_COUNT] = [len(others.same_shard_jobs) for others in self.dependencies]
        successor_lists = [others for successors in self.successors for others in successors]
        bounds = np.cumsum([0, *map(len, successor_lists)])
        records[:, dispatch.FIRST_WHOLE_SUCCESSOR] = bounds[:-1:2]
        records[:, dispatch.FIRST_SHARD_SUCCESSOR] = bounds[1::2]
        records[:, dispatch.STOP_SUCCESSOR] = bounds[2::2]
        has_shard_counters = (records[:, dispatch.PART_COUNT] > 1) | (records[:, dispatch.SHARD_DEPENDENCY_COUNT] > 0)
        line_counts = 1 + records[:, dispatch.SHARD_COUNT] * has_shard_counters
        records[:, dispatch.FIRST_COUNTER] = (np.cumsum(line_counts) - line_counts) * CACHE_LINE_STRIDE
        item_tasks = np.zeros(self.worker_count * PRIORITY_COUNT * self.capacity, np.int64)
        item_tasks[self.task_items] = np.arange(len(self.task_items))
        words = pack_sections(
            dispatch.HEADER_SIZE,
            {
                dispatch.JOBS: records.ravel(),
                dispatch.SUCCESSORS: [other for others in successor_lists for other in others],
                dispatch.TASK_JOBS: self.task_jobs,
                dispatch.TASK_ITEMS: self.task_items,
                dispatch.ITEM_TASKS: item_tasks,
                dispatch.STEP: np.zeros(1, np.int64),
                dispatch.COUNTERS: np.zeros(line_counts.sum() * CACHE_LINE_STRIDE, np.int64),
                dispatch.QUEUE: np.zeros(get_queue_layout(self.worker_count, self.capacity)[-1], np.int64),
            },
        )
        words[dispatch.JOB_COUNT] = len(self.jobs)
        words[dispatch.WORKER_COUNT] = self.worker_count
        words[dispatch.CAPACITY] = self.capacity
        return words
