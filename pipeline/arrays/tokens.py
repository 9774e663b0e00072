"""A field of token ids, with what the writer needs to know of each row."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.arrays.batch import Batch, companion
from databundle.arrays.cells import evened, to_cells
from databundle.arrays.ids import Ids, Offsets, is_list, unnest
from databundle.base.errors import InputError, RowError

_OPTIONAL_FACTS = ("truncated", "first_lengths", "first_was_longer", "word_counts")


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
    truncated: npt.NDArray[np.bool_] | None = None  # For each row: whether it has been counted as truncated.
    first_lengths: Offsets | None = None  # For each row that is a pair: how many ids its first text has.
    first_was_longer: npt.NDArray[np.bool_] | None = None  # Before any cut, so that two cuts give what one does.
    word_counts: Offsets | None = None  # For each row that was a list of words: how many, with or without tokens.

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
        empty = (np.diff(tokens.row_offsets) == 0).astype(np.int8)  # Such a row is dropped, whatever its text was.
        if companion(field, "fate") not in batch:
            return replace(tokens, fates=empty)
        fates, text_bytes = (batch[companion(field, kind)].to_numpy() for kind in ("fate", "text_bytes"))
        columns = {kind: batch[name] for kind in _OPTIONAL_FACTS if (name := companion(field, kind)) in batch}
        facts: dict[str, Any] = {kind: np.asarray(each) for kind, each in columns.items() if not each.null_count}
        return replace(tokens, fates=np.maximum(fates, empty), text_bytes=text_bytes, **facts)

    def store(self, batch: Batch, field: str, values: pa.Array | None = None) -> Batch:
        """`values` stands in for the ids, for a field that runs parallel to them."""
        column = pa.LargeListArray.from_arrays(self.offsets, self.ids if values is None else values)
        if self.documents is not None:
            column = pa.LargeListArray.from_arrays(self.documents, column)
        facts = {"fate": self.fates, "text_bytes": self.text_bytes} | {
            kind: getattr(self, kind) for kind in _OPTIONAL_FACTS
        }
        return batch.with_field(field, column, **{kind: pa.array(v) for kind, v in facts.items() if v is not None})

    @property
    def row_offsets(self) -> Offsets:
        """Where each row's ids start and end, however many sequences it has."""
        return self.offsets if self.documents is None else self.offsets[self.documents]

    def row_at(self, position: int) -> int:
        return int(np.searchsorted(self.row_offsets, position, side="right")) - 1


def with_new_cells(batch: Batch, field: str, column: pa.Array) -> Batch:
    """Replace a field by a user's cells. An empty document that is left as it was is still an empty document."""
    fate, text_bytes = (companion(field, kind) for kind in ("fate", "text_bytes"))
    if fate not in batch:
        return batch.with_field(field, column)
    fates = np.array(batch[fate])
    empty = np.flatnonzero(fates != Fate.WRITE)
    cells = zip(empty, to_cells(batch[field].take(empty)), to_cells(column.take(empty)), strict=True)
    for row, old, new in cells:
        fates[row] = fates[row] if _are_same_ids(old, new) else Fate.WRITE
    return batch.with_field(field, column, fate=pa.array(fates), text_bytes=batch[text_bytes])


def _are_same_ids(old: object, new: object) -> bool:
    with contextlib.suppress(ValueError):  # Lists of unequal sequences.
        return np.array_equal(np.asarray(old), np.asarray(new))
    return False
