import threading
import time

import numpy as np
import psutil
import pytest
from numba import njit

from fastconv.runtime import work_queue
from fastconv.runtime.intrinsics import atomic_fetch_add
from fastconv.runtime.pointers import get_data_pointer, offset_pointer
from fastconv.runtime.work_queue import HIGH_PRIORITY, LOW_PRIORITY, NO_ITEM, PRIORITY_COUNT

INITIALIZE, PUBLISH, CLAIM, WAIT, CLOSE, DESTROY = range(6)


@njit(nogil=True)
def apply_operation(words, operation, first, second):
    queue = get_data_pointer(words)
    if operation == INITIALIZE:
        work_queue.initialize_queue(queue, first, second)
    elif operation == PUBLISH:
        work_queue.publish_items(queue, first, second, -1)
    elif operation == CLAIM:
        return work_queue.claim_item(queue, first)
    elif operation == WAIT:
        return work_queue.wait_for_item(queue, first)
    elif operation == CLOSE:
        work_queue.close_queue(queue)
    else:
        work_queue.destroy_queue(queue)
    return NO_ITEM


@njit(nogil=True)
def run_rounds(words, claim_counts, state, worker):
    """The worker that finishes a round's last item publishes the next round, to another worker's list each time."""
    queue = get_data_pointer(words)
    round_count, item_count = claim_counts.shape
    while True:
        item = work_queue.wait_for_item(queue, worker)
        if item == NO_ITEM:
            return
        atomic_fetch_add(offset_pointer(get_data_pointer(claim_counts), state[1] * item_count + item % item_count), 1)
        if work_queue.record_arrival(get_data_pointer(state), item_count):
            state[1] += 1
            if state[1] == round_count:
                work_queue.close_queue(queue)
            else:
                list_index = state[1] % (queue[work_queue.WORKER_COUNT] * PRIORITY_COUNT)
                work_queue.publish_items(queue, list_index * item_count, item_count, worker)


@pytest.fixture
def make_queue():
    queues = []

    def make_queue(worker_count, capacity):
        queues.append(words := np.full(work_queue.get_queue_layout(worker_count, capacity)[-1], -1))
        apply_operation(words, INITIALIZE, worker_count, capacity)
        return words

    yield make_queue
    for words in queues:
        apply_operation(words, DESTROY, 0, 0)


def start_threads(function, argument_lists):
    threads = [threading.Thread(target=function, args=arguments, daemon=True) for arguments in argument_lists]
    for thread in threads:
        thread.start()
    return threads


def join_threads(threads):
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def test_owner_takes_the_front_and_thieves_the_back(make_queue):
    queue = make_queue(2, 10)
    apply_operation(queue, PUBLISH, 3, 4)
    assert [apply_operation(queue, CLAIM, worker, 0) for worker in (0, 1, 1, 0, 0, 1)] == [3, 6, 5, 4, NO_ITEM, NO_ITEM]


def test_stolen_high_priority_item_comes_before_own_low_priority_item(make_queue):
    queue = make_queue(2, 10)
    items = [10 * (PRIORITY_COUNT + HIGH_PRIORITY), 10 * LOW_PRIORITY]
    for item in reversed(items):
        apply_operation(queue, PUBLISH, item, 1)
    assert [apply_operation(queue, CLAIM, 0, 0) for _ in items] == items


@pytest.mark.parametrize("first_item, item_count", [(0, 64), (63, 2), (1, 63), (60, 200), (4000, 5000)])
def test_range_across_words_is_claimed_in_order(make_queue, first_item, item_count):
    queue = make_queue(1, 9000)
    apply_operation(queue, PUBLISH, first_item, item_count)
    items = [apply_operation(queue, CLAIM, 0, 0) for _ in range(item_count + 1)]
    assert items == [*range(first_item, first_item + item_count), NO_ITEM]


@pytest.mark.parametrize("item_count", [1, 5, 1000])
@pytest.mark.parametrize("worker_count, thread_count", [(1, 1), (3, 3), (64, 64), (64, 1)])
def test_every_item_is_claimed_once_in_each_round(make_queue, worker_count, thread_count, item_count):
    queue = make_queue(worker_count, item_count)
    claim_counts = np.zeros((300, item_count), np.int64)
    state = np.zeros(2, np.int64)
    apply_operation(queue, PUBLISH, 0, item_count)
    join_threads(start_threads(run_rounds, [(queue, claim_counts, state, worker) for worker in range(thread_count)]))
    assert (claim_counts == 1).all()


def test_waiting_workers_sleep_until_an_item_arrives_or_the_queue_closes(make_queue):
    queue = make_queue(4, 10)
    items = []
    threads = start_threads(lambda worker: items.append(apply_operation(queue, WAIT, worker, 0)), [(1,), (2,), (3,)])

    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    wait_until(lambda: queue[work_queue.SLEEPER_COUNT] == 3)
    start_seconds = sum(psutil.Process().cpu_times()[:2])
    time.sleep(0.3)
    assert sum(psutil.Process().cpu_times()[:2]) - start_seconds < 0.1
    apply_operation(queue, PUBLISH, 7, 1)  # to worker 0, which never arrives
    wait_until(lambda: items)
    apply_operation(queue, CLOSE, 0, 0)
    join_threads(threads)
    assert items == [7, NO_ITEM, NO_ITEM]
