"""Strings laid end to end in one buffer, which NumPy and Arrow both work on with no copy and without the GIL.

Arrays cross over as buffers, because `pa.array` imports pandas.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

Indexes = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]


def as_mask(booleans: pa.Array) -> Mask:
    return np.from_dlpack(booleans.cast(pa.uint8())).astype(bool)


@dataclass(frozen=True)
class ByteStrings:
    """UTF-8 that may hold surrogates. String i is `data[bounds[i] : bounds[i + 1]]`, and they cover all of `data`."""

    data: npt.NDArray[np.uint8]
    bounds: Indexes

    @classmethod
    def from_arrow(cls, array: pa.Array) -> ByteStrings:
        """A view of large_binary values, none of them null."""
        _, offsets, data = array.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
        return cls(np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0])

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> ByteStrings:
        encoded = [text.encode(errors="surrogatepass") for text in texts]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)]))

    @classmethod
    def chain(cls, parts: Sequence[ByteStrings]) -> ByteStrings:
        return cls.from_arrow(pa.concat_arrays([part.arrow() for part in parts]))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def arrow(self) -> pa.Array:
        buffers = [None, pa.py_buffer(self.bounds), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_string(), len(self), buffers)

    def texts(self) -> list[str]:
        return [text.decode(errors="surrogatepass") for text in self.arrow().view(pa.large_binary()).to_pylist()]

    def take(self, indexes: Indexes) -> ByteStrings:
        chosen = pa.Array.from_buffers(pa.int64(), len(indexes), [None, pa.py_buffer(indexes)])
        return self.from_arrow(self.arrow().take(chosen))

    def replacing(self, indexes: Indexes, others: ByteStrings) -> ByteStrings:
        """Put `others` in the place of the strings at `indexes`, which ascend."""
        return self.spliced(self.bounds[indexes], self.bounds[indexes + 1], others)

    def spliced(self, starts: Indexes, ends: Indexes, inserts: ByteStrings) -> ByteStrings:
        """Replace ranges of bytes. They ascend, and each lies within one string and is not empty."""
        count = len(starts)
        if not count:
            return self
        cuts = np.concatenate([[0], np.column_stack([starts, ends]).ravel(), [len(self.data)]])
        order = np.arange(2 * count + 1)
        order[1::2] = np.arange(count) + len(order)
        data = self.chain([ByteStrings(self.data, cuts), inserts]).take(order).data
        growth = inserts.bounds - np.concatenate([[0], np.cumsum(ends - starts)])
        return ByteStrings(data, self.bounds + growth[np.searchsorted(starts, self.bounds)])

    def search(self, pattern: str, among: Mask) -> Mask:
        """Which of the chosen strings hold a match of an RE2 pattern."""
        found = np.zeros(len(self), bool)
        if among.any():
            chosen = self if among.all() else self.take(np.flatnonzero(among))
            found[among] = as_mask(pc.match_substring_regex(chosen.arrow(), pattern))
        return found
