"""The work-stealing queue of the executor and the public kernels.

Each worker owns a list of ready items for each priority. A list is a bitmap of `capacity` bits, with a summary bit for
each of its words, so publishing a range of items or claiming one takes a constant number of atomic operations. An item
is the index of its bit: (worker * PRIORITY_COUNT + priority) * capacity + position.

A worker takes its own items from the front, which keeps their data in one core's cache from step to step, and steals
from the back of other lists. So any one worker can finish alone, however late the rest arrive. A worker without an
item spins briefly, and then sleeps until one is published.
"""

import sys

from fastconv.runtime.integers import ceil_div, round_up
from fastconv.runtime.intrinsics import (
    acquire_lock,
    allocate_lock,
    atomic_exchange,
    atomic_fetch_add,
    atomic_fetch_and,
    atomic_fetch_or,
    atomic_load,
    count_leading_zeros,
    count_trailing_zeros,
    free_lock,
    pause,
    release_lock,
    yield_thread,
)
from fastconv.runtime.jit import jit_inline, jit_internal, register_jittable_functions
from fastconv.runtime.pointers import WordPointer, offset_pointer

CACHE_LINE_STRIDE = 16  # words between values that different cores write; prefetchers pair 64-byte lines
NO_ITEM = -1
HIGH_PRIORITY, LOW_PRIORITY, PRIORITY_COUNT = range(3)
WORD_BITS = 64
GROUP_SIZE = 4  # a worker takes the high-priority items of its group before its own low-priority ones
PAUSE_SPIN_COUNT = 200
MAX_SPIN_COUNT = 1000  # about 0.2 ms; spins after PAUSE_SPIN_COUNT yield the core

# The header, and then a record for each worker: a cache line for sleeping, and its lists.
WORKER_COUNT, CAPACITY, SUMMARY_SIZE, LIST_SIZE, RECORD_SIZE, IS_CLOSED = range(6)
SLEEPER_COUNT = CACHE_LINE_STRIDE
FIRST_RECORD = 2 * CACHE_LINE_STRIDE
LOCK, IS_SLEEPING = range(2)


def get_queue_layout(worker_count: int, capacity: int) -> tuple[int, int, int, int]:
    """The words of a list's summary, of a list, of a worker's record and of the whole queue."""
    word_count = ceil_div(capacity, WORD_BITS)
    summary_size = ceil_div(word_count, WORD_BITS)
    list_size = summary_size + word_count
    record_size = CACHE_LINE_STRIDE + round_up(PRIORITY_COUNT * list_size, CACHE_LINE_STRIDE)
    return summary_size, list_size, record_size, FIRST_RECORD + worker_count * record_size


def get_share_start(item_count: int, worker: int, worker_count: int) -> int:
    """The start of `worker`'s contiguous share. Item i belongs to worker i * worker_count // item_count."""
    return ceil_div(item_count * worker, worker_count)


register_jittable_functions(sys.modules[__name__])  # the two above


@jit_inline
def _get_record(queue: WordPointer, worker: int) -> WordPointer:
    return offset_pointer(queue, FIRST_RECORD + worker * queue[RECORD_SIZE])


@jit_inline
def _get_list(queue: WordPointer, worker: int, priority: int) -> WordPointer:
    return offset_pointer(_get_record(queue, worker), CACHE_LINE_STRIDE + priority * queue[LIST_SIZE])


@jit_internal
def initialize_queue(queue: WordPointer, worker_count: int, capacity: int) -> None:
    """Make an empty queue in the memory that `get_queue_layout` asks for. `destroy_queue` must follow."""
    summary_size, list_size, record_size, queue_size = get_queue_layout(worker_count, capacity)
    for index in range(queue_size):
        queue[index] = 0
    queue[WORKER_COUNT] = worker_count
    queue[CAPACITY] = capacity
    queue[SUMMARY_SIZE] = summary_size
    queue[LIST_SIZE] = list_size
    queue[RECORD_SIZE] = record_size
    for worker in range(worker_count if worker_count > 1 else 0):
        lock = allocate_lock()
        if lock:  # a worker without one never sleeps
            acquire_lock(lock)
            _get_record(queue, worker)[LOCK] = lock


@jit_internal
def destroy_queue(queue: WordPointer) -> None:
    for worker in range(queue[WORKER_COUNT]):
        lock = _get_record(queue, worker)[LOCK]
        if lock:
            release_lock(lock)
            free_lock(lock)


@jit_inline
def _clear_sleeping_flag(queue: WordPointer, worker: int) -> bool:
    """Returns whether it was set. Of concurrent callers, only one finds it so."""
    flag = offset_pointer(_get_record(queue, worker), IS_SLEEPING)
    if not (atomic_load(flag) and atomic_exchange(flag, 0)):
        return False
    atomic_fetch_add(offset_pointer(queue, SLEEPER_COUNT), -1)
    return True


@jit_inline
def _wake_workers(queue: WordPointer, first_worker: int, count: int) -> None:
    worker_count = queue[WORKER_COUNT]
    for distance in range(worker_count):
        if count <= 0 or not atomic_load(offset_pointer(queue, SLEEPER_COUNT)):
            return
        worker = (first_worker + distance) % worker_count
        if _clear_sleeping_flag(queue, worker):
            release_lock(_get_record(queue, worker)[LOCK])
            count -= 1


@jit_internal
def publish_items(queue: WordPointer, first_item: int, item_count: int, publisher: int) -> None:
    """Make consecutive items of one list ready, and wake a sleeping worker for each that `publisher` cannot start."""
    list_index, position = divmod(first_item, queue[CAPACITY])
    owner, priority = divmod(list_index, PRIORITY_COUNT)
    summary = _get_list(queue, owner, priority)
    words = offset_pointer(summary, queue[SUMMARY_SIZE])
    stop = position + item_count
    was_empty = True
    while position < stop:
        index, bit = divmod(position, WORD_BITS)
        bit_count = min(stop - position, WORD_BITS - bit)
        mask = -1 if bit_count == WORD_BITS else (1 << bit_count) - 1 << bit
        was_empty &= not atomic_fetch_or(offset_pointer(words, index), mask)
        atomic_fetch_or(offset_pointer(summary, index // WORD_BITS), 1 << index % WORD_BITS)
        position += bit_count
    _wake_workers(queue, owner, item_count - (was_empty and owner == publisher))


@jit_internal
def close_queue(queue: WordPointer) -> None:
    """Declare that no more items will be published."""
    atomic_exchange(offset_pointer(queue, IS_CLOSED), 1)
    _wake_workers(queue, 0, queue[WORKER_COUNT])


@jit_internal
def _claim_from_list(queue: WordPointer, owner: int, priority: int, is_steal: bool) -> int:
    summary = _get_list(queue, owner, priority)
    words = offset_pointer(summary, queue[SUMMARY_SIZE])
    summary_index = 0
    while summary_index < queue[SUMMARY_SIZE]:
        summary_word = offset_pointer(summary, summary_index)
        summary_bits = atomic_load(summary_word)
        if not summary_bits:
            summary_index += 1
            continue
        index = summary_index * WORD_BITS + count_trailing_zeros(summary_bits)
        word = offset_pointer(words, index)
        bits = atomic_load(word)
        if bits:
            bit = WORD_BITS - 1 - count_leading_zeros(bits) if is_steal else count_trailing_zeros(bits)
            if atomic_fetch_and(word, ~(1 << bit)) & 1 << bit:
                return (owner * PRIORITY_COUNT + priority) * queue[CAPACITY] + index * WORD_BITS + bit
        else:
            summary_bit = summary_bits & -summary_bits
            atomic_fetch_and(summary_word, ~summary_bit)
            if atomic_load(word):  # published meanwhile
                atomic_fetch_or(summary_word, summary_bit)
    return NO_ITEM


@jit_internal
def _claim_from_workers(queue: WordPointer, worker: int, first_distance: int, stop_distance: int) -> int:
    """Search by priority and then by distance, which is the XOR of two workers' indices.

    That is symmetric, so a worker whose item was stolen finds the item that the thief left.
    """
    for priority in range(PRIORITY_COUNT):
        for distance in range(first_distance, stop_distance):
            if worker ^ distance < queue[WORKER_COUNT]:
                item = _claim_from_list(queue, worker ^ distance, priority, distance > 0)
                if item != NO_ITEM:
                    return item
    return NO_ITEM


@jit_inline
def claim_item(queue: WordPointer, worker: int) -> int:
    """An item of `worker`'s group, or NO_ITEM. It does not wait."""
    return _claim_from_workers(queue, worker, 0, GROUP_SIZE)


@jit_internal
def wait_for_item(queue: WordPointer, worker: int) -> int:
    """An item of any worker, or NO_ITEM once the queue is closed and empty."""
    stop_distance = 1 << WORD_BITS - count_leading_zeros(queue[WORKER_COUNT] - 1)
    record = _get_record(queue, worker)
    is_closed = offset_pointer(queue, IS_CLOSED)
    spin_count = 0
    while not atomic_load(is_closed):
        spin_count += 1
        if spin_count > MAX_SPIN_COUNT and record[LOCK]:
            # A publisher either sees the flag, or published before the last search.
            atomic_fetch_add(offset_pointer(queue, SLEEPER_COUNT), 1)
            atomic_exchange(offset_pointer(record, IS_SLEEPING), 1)
            item = _claim_from_workers(queue, worker, 0, stop_distance)
            must_sleep = item == NO_ITEM and not atomic_load(is_closed)
            if must_sleep or not _clear_sleeping_flag(queue, worker):
                acquire_lock(record[LOCK])
            spin_count = 0
        else:
            if spin_count > PAUSE_SPIN_COUNT:
                yield_thread()
            else:
                pause()
            item = _claim_from_workers(queue, worker, 0, 1)
            if item == NO_ITEM:  # each spin tries one more victim
                distance = spin_count & stop_distance - 1
                item = _claim_from_workers(queue, worker, distance, distance + 1)
        if item != NO_ITEM:
            return item
    return _claim_from_workers(queue, worker, 0, stop_distance)


@jit_inline
def record_arrival(counter: WordPointer, expected_count: int) -> bool:
    """Whether this is the last of `expected_count` arrivals. The counter is then zero again, and nobody polls it."""
    if expected_count == 1:
        return True
    if atomic_fetch_add(counter, 1) + 1 < expected_count:
        return False
    counter[0] = 0
    return True
