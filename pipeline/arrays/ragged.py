"""Rows of different lengths in one flat buffer: the bytes of texts, or their ids.

Arrow sees either as binary strings, so its kernels move whole rows at the speed of memcpy and without the GIL.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.cells import evened
from databundle.arrays.ids import Ids, Offsets, is_list, offsets_of, unnest
from databundle.base.errors import InputError, RowError

Indexes = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]


@dataclass(frozen=True)
class Ragged:
    """Row `r` is `values[offsets[r]:offsets[r + 1]]`, and the rows cover all the values."""

    values: Ids
    offsets: Offsets

    @classmethod
    def of_arrow(cls, array: pa.Array, dtype: npt.DTypeLike = np.uint8) -> Ragged:
        """A view of a large_string or large_binary array that has no nulls."""
        if not len(array):
            return cls(np.zeros(0, dtype), offsets_of([]))
        _, offset_buffer, data = array.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, 8 * array.offset)
        values = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]].view(dtype)
        return cls(values, (offsets - offsets[0]) // values.itemsize)

    @classmethod
    def of_texts(cls, texts: Iterable[str], errors: str = "strict") -> Ragged:
        encoded = [text.encode(errors=errors) for text in texts]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets_of(list(map(len, encoded))))

    @classmethod
    def of_lists(cls, rows: Sequence[Sequence[int]], dtype: npt.DTypeLike) -> Ragged:
        offsets = offsets_of(list(map(len, rows)))
        return cls(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)

    @classmethod
    def repeated(cls, value: int, counts: npt.ArrayLike, dtype: npt.DTypeLike) -> Ragged:
        offsets = offsets_of(counts)
        return cls(np.full(offsets[-1], value, dtype), offsets)

    @classmethod
    def joined(cls, *parts: Ragged) -> Ragged:
        """Each row of the first part, continued by the same row of the others."""
        dtype = np.result_type(*(part.values for part in parts))
        if len(parts[0]) == 1:  # Arrow would allocate twice the size of a huge document.
            values = np.concatenate([part.values for part in parts])
            return cls(values, offsets_of([len(values)]))
        nothing = cls(np.zeros(0, dtype), np.zeros_like(parts[0].offsets))
        arrays = [part.astype(dtype).arrow() for part in (*parts, nothing)]
        return cls.of_arrow(pc.binary_join_element_wise(*arrays), dtype)

    @classmethod
    def chained(cls, parts: Sequence[Ragged]) -> Ragged:
        """The rows of the first part, and then those of the others."""
        return cls.of_arrow(pa.concat_arrays([part.arrow() for part in parts]), parts[0].values.dtype)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Ids:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> Offsets:
        return np.diff(self.offsets)

    def astype(self, dtype: npt.DTypeLike) -> Ragged:
        return Ragged(self.values.astype(dtype, copy=False), self.offsets)

    def arrow(self, kind: pa.DataType | None = None) -> pa.Array:
        buffers = [None, pa.py_buffer(self.offsets * self.values.itemsize), pa.py_buffer(self.values)]
        return pa.Array.from_buffers(kind or pa.large_binary(), len(self), buffers)

    def strings(self) -> pa.Array:
        return self.arrow(pa.large_string())

    def texts(self, errors: str = "strict") -> list[str]:
        return [text.decode(errors=errors) for text in self.arrow().to_pylist()]

    def rows_at(self, positions: Any) -> Any:
        return np.searchsorted(self.offsets, positions, side="right") - 1

    def part(self, first: int, stop: int) -> Ragged:
        offsets = self.offsets[first : stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, rows: Indexes) -> Ragged:
        indexes = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(np.array(rows, np.int64))])
        return Ragged.of_arrow(self.arrow().take(indexes), self.values.dtype)

    def between(self, starts: Indexes, stops: Indexes) -> Ragged:
        """Stretches of the values, in rising order and not overlapping, as rows."""
        edges = np.concatenate([[0], np.stack([starts, stops], axis=1).ravel(), [len(self.values)]])
        return Ragged(self.values, edges).take(np.arange(len(starts)) * 2 + 1)

    def replaced(self, rows: Indexes, others: Ragged) -> Ragged:
        """With other contents for a few rows, given in rising order."""
        if not len(rows):
            return self
        kept = zip([0, *self.offsets[rows + 1]], [*self.offsets[rows], len(self.values)], strict=True)
        parts = [self.values[start:stop] for start, stop in kept]
        lengths = self.lengths
        lengths[rows] = others.lengths
        mixed = chain.from_iterable((others[number], part) for number, part in enumerate(parts[1:]))
        return Ragged(np.concatenate([parts[0], *mixed]), offsets_of(lengths))

    def spliced(self, starts: Indexes, stops: Indexes, inserts: Ragged) -> Ragged:
        """With other contents for many stretches. They rise, and each lies within one row and is not empty."""
        if not len(starts):
            return self
        edges = np.concatenate([[0], np.column_stack([starts, stops]).ravel(), [len(self.values)]])
        order = np.arange(2 * len(starts) + 1)
        order[1::2] = np.arange(len(starts)) + len(order)
        values = Ragged.chained([Ragged(self.values, edges), inserts]).take(order).values
        growth = inserts.offsets - offsets_of(stops - starts)
        return Ragged(values, self.offsets + growth[np.searchsorted(starts, self.offsets)])

    def search(self, pattern: str, among: Mask) -> Mask:
        """Which of the chosen texts hold a match of an RE2 pattern."""
        found = np.zeros(len(self), bool)
        if among.any():
            chosen = self if among.all() else self.take(np.flatnonzero(among))
            found[among] = np.asarray(pc.match_substring_regex(chosen.strings(), pattern))
        return found

    def differing(self, other: Ragged) -> list[int]:
        """The rows that are not the same in both."""
        if np.array_equal(self.offsets, other.offsets) and np.array_equal(self.values, other.values):
            return []
        return [row for row in range(len(self)) if not np.array_equal(self[row], other[row])]

    def surrounded(self, head: Sequence[int], tail: Sequence[int]) -> Ragged:
        if not head and not tail:
            return self
        steps = np.arange(len(self) + 1)
        before, after = (
            Ragged(np.tile(np.array(ids, self.values.dtype), len(self)), steps * len(ids)) for ids in (head, tail)
        )
        return Ragged.joined(before, self, after)


def texts_of(column: pa.Array, field: str) -> tuple[pa.Array, Offsets | None]:
    """Every sequence's text as large_string, a null as "", and if rows are lists, where each starts among them."""
    column = evened(column, lambda cell: isinstance(cell, str))
    texts, documents = unnest(column) if is_list(column.type) else (column, None)
    texts = texts.dictionary_decode() if pa.types.is_dictionary(texts.type) else texts
    if texts.type not in (pa.large_string(), pa.string(), pa.string_view(), pa.null()):
        raise RowError(0, InputError(f"{field!r} must hold text or lists of text, not {column.type}."))
    texts = texts.cast(pa.large_string())
    return texts.fill_null("") if texts.null_count else texts, documents


def shaped_like(column: pa.Array, strings: pa.Array, documents: Offsets | None) -> pa.Array:
    """Edited texts, with the lists and the nulls that `texts_of` took away."""
    if (before := column if documents is None else column.flatten()).null_count:
        strings = pc.if_else(before.is_valid(), strings, None)
    return strings if documents is None else pa.LargeListArray.from_arrays(documents, strings, mask=column.is_null())
