"""One column of a file of rows, read as a shard. Text is read as its bytes."""

import copy
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.ids import Ids, Offsets, is_list, unnest
from databundle.arrays.ragged import Ragged, texts_of
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError
from databundle.formats.flat_reader import TracedShard
from databundle.formats.shard import fault
from databundle.layout.token_file import gather
from databundle.store.manifest import Pair, file_records

_REMEDY = "Copy it again, or write the run again."


class RowFile(ABC):
    """It is read a group of rows at a time."""

    def __init__(self, address: str) -> None:
        self.address = address

    @property
    @abstractmethod
    def first_rows(self) -> Offsets:
        """Of each group, and then the number of rows."""

    @abstractmethod
    def cells(self, group: int, column: str | None) -> pa.Array:
        """By default, those of the first column."""


class RowShard(TracedShard):
    def __init__(self, path: str, file: RowFile, dtype: np.dtype[Any], record: Pair, provenance: str) -> None:
        super().__init__(path, dtype, record, provenance, None)
        self._file = file
        self._column: str | None = None
        self._latest: tuple[int, Ragged] | None = None
        expected = next(iter(file_records(record).values()))["size"]
        if (size := storage.size(file.address)) != expected:
            found = "is missing" if size is None else f"has {size:,} bytes, but its manifest describes {expected:,}"
            raise InputError(f"{redact(file.address)} {found}. {_REMEDY}")

    def column(self, name: str, dtype: np.dtype[Any]) -> "RowShard":
        """Another column. Unless it goes token by token with the first, only `row` can read it."""
        other = copy.copy(self)
        other._column, other.dtype, other._latest = name, dtype, None
        return other

    def row(self, number: int) -> Ids:
        group = self._group_of(number)
        return self._rows(group)[number - int(self._file.first_rows[group])]

    def tokens(self, start: int, stop: int) -> Ids:
        pieces = [np.zeros(0, self.dtype)]
        while start < stop:
            group = self._group_of(self.document_at(start))
            first, end = self._file.first_rows[group : group + 2].tolist()
            rows, edges = self._rows(group), self.document_starts(np.arange(first, end + 1))
            if len(wrong := np.flatnonzero(rows.lengths != np.diff(edges))):
                raise fault(self, first + int(wrong[0]), f"its length has changed. {_REMEDY}")
            pieces.append(rows.values[start - edges[0] : stop - edges[0]])
            start = int(edges[-1])
        return np.concatenate(pieces)

    def gather(self, starts: Offsets, lengths: Offsets) -> Ids:
        origin = int(starts.min(initial=self.num_tokens))
        return gather(self.tokens(origin, int((starts + lengths).max(initial=0))), starts - origin, lengths)

    def _group_of(self, row: int) -> int:
        with storage.explained(self._file.address, "read"):
            try:
                first_rows = self._file.first_rows
            except (pa.ArrowException, ValueError) as error:
                raise InputError(redact(f"{self._file.address} is damaged ({error}). {_REMEDY}")) from None
        if first_rows[-1] != self.num_documents:
            counts = f"{first_rows[-1]:,} rows, but its manifest describes {self.num_documents:,}"
            raise InputError(f"{redact(self._file.address)} has {counts}. {_REMEDY}")
        return int(np.searchsorted(first_rows, row, side="right")) - 1

    def _rows(self, group: int) -> Ragged:
        if not (latest := self._latest) or latest[0] != group:
            first, end = self._file.first_rows[group : group + 2].tolist()
            try:
                rows = _ragged(self._file.cells(group, self._column)).astype(self.dtype)
                if len(rows) != end - first:
                    raise ValueError("some are missing")
            except (pa.ArrowException, OSError, ValueError, LookupError) as error:
                problem = f"cannot be read in the rows {first:,} to {end - 1:,} ({str(error).strip()})"
                raise InputError(redact(f"{self._file.address} {problem}. {_REMEDY}")) from None
            latest = self._latest = group, rows
        return latest[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}


def _ragged(cells: pa.Array) -> Ragged:
    if is_list(cells.type) and pa.types.is_integer(cells.type.value_type):
        ids, offsets = unnest(cells)
        return Ragged(ids.to_numpy(), offsets)
    texts, documents = texts_of(cells, "")
    data = Ragged.of_arrow(texts)
    return data if documents is None else Ragged(data.values, data.offsets[documents])
