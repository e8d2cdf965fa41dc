"""Iterators over the batches of an epoch, for arrays and for a user's iterable."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import chain, islice
from typing import NamedTuple, Protocol

import numpy as np

from fastconv.errors import FastconvError
from fastconv.runtime.integers import ceil_div, round_up
from fastconv.training.arrays import Array
from fastconv.training.data_encoder import RawBatch
from fastconv.training.sample_set import SampleSet
from fastconv.training.seeds import CURVATURE_STREAM, SHUFFLE_STREAM


class StepBatches(NamedTuple):
    """The batches of consecutive steps."""

    samples: SampleSet
    indices: Array  # int64 (steps, batch size): rows of samples.x, padded with -1 where the last batch is short

    @classmethod
    def from_batch(cls, samples: SampleSet) -> StepBatches:
        """One step on all of `samples`."""
        return cls(samples, np.arange(len(samples.x), dtype=np.int64)[None])


class BatchIterator(Protocol):
    first_samples: SampleSet  # the plan is compiled for their dtype and layout
    batch_size: int
    steps_per_epoch: int | None

    def start_epoch(self, epoch: int, start_step: int) -> None:
        """Seek to the step after the first `start_step` steps of `epoch`."""

    def take_batches(self, max_step_count: int) -> StepBatches | None:
        """The batches of up to `max_step_count` further steps; None at the end of the epoch."""


class ArrayBatchIterator:
    """The sample order of an epoch depends only on the seed and the epoch's index."""

    def __init__(self, samples: SampleSet, batch_size: int, shuffle: bool, seed: int) -> None:
        self.first_samples = samples
        self.batch_size = min(batch_size, samples.size)
        self.steps_per_epoch: int | None = ceil_div(samples.size, self.batch_size)
        self._shuffle = shuffle
        self._seed = seed

    def start_epoch(self, epoch: int, start_step: int) -> None:
        sample_count = self.first_samples.size
        if self._shuffle:
            order = np.random.default_rng([self._seed, SHUFFLE_STREAM, epoch]).permutation(sample_count)
        else:
            order = np.arange(sample_count)
        self._remaining_indices = self._make_batch_indices(order)[start_step:]

    def take_batches(self, max_step_count: int) -> StepBatches | None:
        indices = self._remaining_indices[:max_step_count]
        self._remaining_indices = self._remaining_indices[max_step_count:]
        return StepBatches(self.first_samples, indices) if len(indices) else None

    def draw_curvature_batches(self, epoch: int, max_sample_count: int) -> StepBatches:
        """A random subset of the samples, for SDLM's curvature estimate."""
        rng = np.random.default_rng([self._seed, CURVATURE_STREAM, epoch])
        sample_count = self.first_samples.size
        order = rng.choice(sample_count, min(max_sample_count, sample_count), replace=False)
        return StepBatches(self.first_samples, self._make_batch_indices(order))

    def _make_batch_indices(self, order: Array) -> Array:
        subset = self.first_samples.indices
        indices = np.full(round_up(len(order), self.batch_size), -1, np.int64)
        indices[: len(order)] = order if subset is None else subset[order]
        return indices.reshape(-1, self.batch_size)


class StreamBatchIterator:
    """One step for each batch of an iterable. `encode_first` reads the first batch ahead of training.

    With `steps_per_epoch`, each epoch continues where the last one ended, and a list or a loader restarts at its end.
    A list then starts at the batch after the model's `prior_steps`, so that repeated calls of `fit` cover all of it.
    A stored run without `prior_steps` restarts the list in each epoch.
    """

    def __init__(
        self,
        batches: Iterable[RawBatch],
        encode_first: Callable[[RawBatch], SampleSet],
        encode_next: Callable[[RawBatch], SampleSet],
        steps_per_epoch: int | None,
        prior_steps: int | None,
    ) -> None:
        self._batches = batches
        self._encode_next = encode_next
        self._length = len(batches) if isinstance(batches, Sized) else None
        self.steps_per_epoch = steps_per_epoch or self._length
        self._stream = iter(batches)
        self.is_single_pass = self._stream is batches
        self._is_continuous = self.is_single_pass or None not in (steps_per_epoch, prior_steps)
        self._offset = (prior_steps or 0) if steps_per_epoch and isinstance(batches, Sequence) else 0
        if (first_batch := next(self._stream, None)) is None:
            raise FastconvError(f"there are no batches: x is an empty {type(batches).__name__}")
        self.first_samples = encode_first(first_batch)
        self.batch_size = self.first_samples.size
        self._stream = chain([first_batch], self._stream)
        if self._is_continuous and not self.is_single_pass:
            self._stream = chain(self._stream, _cycle_batches(batches))
        self._has_started = False

    def start_epoch(self, epoch: int, start_step: int) -> None:
        start = start_step
        if self._is_continuous and not self._has_started:
            start += self._offset + epoch * (self.steps_per_epoch or 0)
            if self._length and not self.is_single_pass:
                start %= self._length
        elif not self._is_continuous and self._has_started:
            self._stream = iter(self._batches)
        self._has_started = True
        stop = None if self.steps_per_epoch is None else start + self.steps_per_epoch - start_step
        self._epoch_batches = islice(self._stream, start, stop)

    def take_batches(self, max_step_count: int) -> StepBatches | None:
        batch = next(self._epoch_batches, None)
        return None if batch is None else StepBatches.from_batch(self._encode_next(batch))


def _cycle_batches(batches: Iterable[RawBatch]) -> Iterator[RawBatch]:
    """Iterate over `batches` repeatedly, until a pass is empty. Unlike itertools.cycle, this stores no batch."""
    while (first_batch := next(stream := iter(batches), None)) is not None:
        yield first_batch
        yield from stream
