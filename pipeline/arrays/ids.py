"""A field of token ids as flat buffers, and what is recorded about such a field."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.arrays.batch import Batch, companion
from databundle.base.errors import InputError, RowError

Ids = npt.NDArray[Any]
Offsets = npt.NDArray[np.int64]

# The counts of the pipes that change the number of tokens.
TRUNCATED = "tokens removed by truncation"
PADDED = "padding tokens"

_UINT16_VOCABULARY_LIMIT = 65500  # Megatron's and GPT-NeoX's rule, which is not 65536.


def id_dtype(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size < _UINT16_VOCABULARY_LIMIT else "<i4")


def offsets_of(lengths: npt.ArrayLike) -> Offsets:
    """Where each of several consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths := np.asarray(lengths)) + 1, np.int64)
    lengths.cumsum(dtype=np.int64, out=offsets[1:])
    return offsets


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def unnest(column: pa.Array) -> tuple[pa.Array, Offsets]:
    """The items of a list column, and each row's offsets into them. A null row has no items."""
    if pa.types.is_fixed_size_list(column.type) or column.null_count:
        return column.flatten(), offsets_of(column.value_lengths().fill_null(0).to_numpy())
    if not len(column):
        return column.values[:0], offsets_of([])
    offsets = column.offsets.to_numpy().astype(np.int64)
    return column.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0]


def evened(column: pa.Array, is_sequence: Callable[[Any], bool]) -> pa.Array:
    """A column that mixes single sequences with lists of them, or lists with arrays, as one plain Arrow type."""
    from databundle.arrays.cells import has_boxes, to_cells

    if has_boxes(column.type):
        with contextlib.suppress(pa.ArrowException, TypeError, ValueError, OverflowError):  # The caller says why.
            return pa.array([[cell] if is_sequence(cell) else cell for cell in to_cells(column)])
    return column


@dataclass(frozen=True)
class Marks:
    """What the pipes have done to a field of ids. A function that rewrites the field voids it."""

    key: str | None = None  # The text field that it was made from, which names the output files.
    head: tuple[int, ...] = ()  # Special ids at the start of every sequence.
    tail: tuple[int, ...] = ()  # Special ids at the end of every sequence.
    eod: int | None = None  # The id that ends every document, before any padding.
    eod_appended: bool = False  # True if the EOD follows `tail` in a document's last sequence; false if it is in it.
    pad: int | None = None  # The id that the rows were padded with.
    pad_side: str = "right"


class Fate(IntEnum):
    """What the writer does with a row. Pipes keep every row, so that the fields of a dataset stay aligned."""

    WRITE = 0
    DROP = 1  # An empty document: counted, and left out whatever special ids it has gained.
    HOLLOW = 2  # An entry in the document index with no sequence, which is what the Megatron scripts write.


@dataclass(frozen=True)
class Tokens:
    """One batch's ids. Sequence `s` is `ids[offsets[s]:offsets[s + 1]]`."""

    ids: Ids
    offsets: Offsets
    # Row `r` is the sequences from `documents[r]` to `documents[r + 1]`; None where each row is one sequence.
    documents: Offsets | None
    fates: npt.NDArray[np.int8]  # For each row.
    text_bytes: Offsets  # For each row: the size of its text, or 0 if unknown.

    @classmethod
    def read(cls, batch: Batch, field: str) -> Tokens:
        column = evened(batch[field], lambda cell: bool(cell is not None and len(cell) and np.isscalar(cell[0])))
        levels: list[Offsets] = []
        while is_list(column.type) and len(levels) < 2:
            column, offsets = unnest(column)
            levels.append(offsets)
        if not levels and column.null_count == len(column):
            column, levels = column[:0], [np.zeros(len(batch) + 1, np.int64)]
        if not levels or (len(column) and not pa.types.is_integer(column.type)) or column.null_count:
            raise RowError(0, InputError(f"{field!r} must hold lists of integer ids from here on. Tokenize it first."))
        ids = column.to_numpy() if pa.types.is_integer(column.type) else np.zeros(0, np.int32)
        unknown = np.zeros(len(batch), np.int64)
        tokens = cls(ids, levels[-1], levels[0] if len(levels) == 2 else None, unknown.astype(np.int8), unknown)
        if companion(field, "fate") not in batch:
            return replace(tokens, fates=(np.diff(tokens.row_offsets) == 0).astype(np.int8))
        fates, text_bytes = (batch[companion(field, kind)].to_numpy() for kind in ("fate", "text_bytes"))
        return replace(tokens, fates=fates, text_bytes=text_bytes)

    def store(self, batch: Batch, field: str) -> Batch:
        column = pa.LargeListArray.from_arrays(self.offsets, self.ids)
        if self.documents is not None:
            column = pa.LargeListArray.from_arrays(self.documents, column)
        return batch.with_field(field, column, fate=pa.array(self.fates), text_bytes=pa.array(self.text_bytes))

    @property
    def row_offsets(self) -> Offsets:
        """Where each row's ids start and end, however many sequences it has."""
        return self.offsets if self.documents is None else self.offsets[self.documents]

    def row_at(self, position: int) -> int:
        return int(np.searchsorted(self.row_offsets, position, side="right")) - 1
