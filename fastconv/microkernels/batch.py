"""The slots of a batch, each of which holds one sample or is empty, and their random keys."""

from typing import NamedTuple

import numpy as np

from fastconv.microkernels.definition import AccessRange, FloatPointer, IndexPointer, get_access_range, microkernel
from fastconv.runtime.jit import jit_inline
from fastconv.runtime.pointers import cast_pointer

EMPTY_SLOT = -1  # the sample index of a slot without a sample


class SlotOffsets(NamedTuple):
    """Pixel p of channel c of slot n is at samples[n] + c * channel_stride + p * pixel_stride."""

    samples: IndexPointer
    channel_stride: int
    pixel_stride: int

    def get_access_ranges(
        self, pointer: FloatPointer, slot_count: int, channels: int, pixel_count: int, is_write: bool = False
    ) -> list[AccessRange]:
        axes = self.samples[:slot_count], (channels, self.channel_stride), (pixel_count, self.pixel_stride)
        return [get_access_range(self.samples, slot_count), get_access_range(pointer, 1, *axes).mark_written(is_write)]


@jit_inline
def hash_to_bits(key: int, counter: int) -> np.int64:
    """64 random bits for each (key, counter), by SplitMix64's mixer. It is stateless, so threads share nothing."""
    bits = np.uint64(key) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))


@jit_inline
def hash_to_signed_uniform(key: int, counter: int) -> float:
    """Uniform in [-1, 1]."""
    return hash_to_bits(key, counter) * 2.0**-63


def _get_channel_key_ranges(
    slot_keys: IndexPointer,
    dst: FloatPointer,
    offsets: SlotOffsets,
    channels: int,
    salt: int,
    is_shared: int,
    item_count: int,
) -> list[AccessRange]:
    dst_ranges = offsets.get_access_ranges(dst, item_count, channels, 1, is_write=True)
    return [get_access_range(slot_keys, item_count), *dst_ranges]


@microkernel(_get_channel_key_ranges)
def derive_channel_keys(
    slot_keys: IndexPointer,
    dst: FloatPointer,
    offsets: SlotOffsets,
    channels: int,
    salt: int,
    is_shared: int,
    start: int,
    stop: int,
) -> None:
    """Write 32 random bits for each channel, from the slot's key and a layer's `salt`. A work item is a slot.

    If `is_shared`, all of a slot's channels get the same bits.
    """
    channel_keys = cast_pointer(dst, np.int32)
    for slot in range(start, stop):
        key = hash_to_bits(slot_keys[slot], salt)
        for c in range(channels):
            channel_keys[offsets.samples[slot] + c * offsets.channel_stride] = hash_to_bits(key, 0 if is_shared else c)


def _get_empty_slot_ranges(
    sample_indices: IndexPointer,
    dst: FloatPointer,
    offsets: SlotOffsets,
    channels: int,
    pixel_count: int,
    item_count: int,
) -> list[AccessRange]:
    dst_ranges = offsets.get_access_ranges(dst, item_count, channels, pixel_count, is_write=True)
    return [get_access_range(sample_indices, item_count), *dst_ranges]


@microkernel(_get_empty_slot_ranges)
def zero_empty_slots(
    sample_indices: IndexPointer,
    dst: FloatPointer,
    offsets: SlotOffsets,
    channels: int,
    pixel_count: int,
    start: int,
    stop: int,
) -> None:
    """A work item is a slot."""
    for slot in range(start, stop):
        if sample_indices[slot] == EMPTY_SLOT:
            for pixel in range(pixel_count):
                for c in range(channels):
                    dst[offsets.samples[slot] + pixel * offsets.pixel_stride + c * offsets.channel_stride] = 0
