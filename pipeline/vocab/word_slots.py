"""Finds most words of a large table in bulk. A dict is slow at that size, and Arrow rebuilds its table on each call."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
_FIRST_BYTES = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)


class WordSlots:
    """A hash table with one word to a slot. Every hit is compared in full, so a collision only costs a miss."""

    def __init__(self, table: Mapping[Any, int]) -> None:
        self._words = pa.array(list(table), pa.large_string())
        self._indexes = np.fromiter(table.values(), np.int64, len(table))
        self._bits = len(table).bit_length() + 2
        self._slots = np.zeros(1 << self._bits, np.int32)
        # Backwards, so that the more frequent word keeps a contested slot.
        self._slots[self._slot_of(self._words)[::-1]] = np.arange(len(table))[::-1]

    def find(self, words: pa.Array) -> npt.NDArray[np.int64]:
        """The index of each word, or -1 where only the table itself can tell."""
        words = words.cast(pa.large_string())
        guesses = self._slots[self._slot_of(words)]
        return np.where(np.asarray(pc.equal(self._words.take(guesses), words)), self._indexes[guesses], -1)

    def _slot_of(self, words: pa.Array) -> npt.NDArray[np.int64]:
        """A hash of each word's length and its first and last eight bytes."""
        _, offset_buffer, data = words.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(words) + 1, 8 * words.offset)
        text = data[int(offsets[0]) : int(offsets[-1])].to_pybytes() + bytes(8)
        starts, lengths = offsets[:-1] - offsets[0], np.diff(offsets)
        eight_at: npt.NDArray[np.uint64] = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
        sizes = np.minimum(lengths, 8)
        head, tail = (eight_at[place] & _FIRST_BYTES[sizes] for place in (starts, starts + lengths - sizes))
        mixed = ((head * _MIXERS[0] >> np.uint64(29)) + tail + lengths.view(np.uint64)) * _MIXERS[1]
        return np.asarray(mixed >> np.uint64(64 - self._bits)).view(np.int64)
