"""The reader of a stream of ids. Where its documents end is taken from the provenance, when first needed."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.arrays.ids import Ids, Offsets, offsets_of
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError
from databundle.layout.token_file import TokenFile
from databundle.store.manifest import Pair
from databundle.store.provenance import read_provenance

_REMEDY = "Copy it again, or write the run again."


class TracedShard:
    """The documents of a shard with no index. With a `row_length`, all are that long."""

    def __init__(self, path: str, dtype: np.dtype[Any], record: Pair, provenance: str, row_length: int | None) -> None:
        self.path, self.dtype, self.num_documents, self.num_tokens = path, dtype, record["documents"], record["tokens"]
        self._row_length, self._provenance = row_length, provenance

    @cached_property
    def _edges(self) -> Offsets:
        count = self.num_documents
        misfit = InputError(redact(f"{self._provenance} does not describe {self.path}. {_REMEDY}"))
        lengths = np.full(count, self._row_length or 0, np.int64)
        for rows in () if self._row_length else read_provenance(self._provenance):
            documents = rows["document"].to_numpy()
            if not 0 <= documents.min() <= documents.max() < count:
                raise misfit
            np.add.at(lengths, documents, rows["tokens"].to_numpy())
        if lengths.sum() != self.num_tokens or lengths.min(initial=0) < 0:
            raise misfit
        return offsets_of(lengths)

    def document_starts(self, numbers: npt.ArrayLike) -> Offsets:
        starts: Offsets = self._edges[np.asarray(numbers)]
        return starts

    def document_at(self, token_offset: int) -> int:
        return int(np.searchsorted(self._edges, token_offset, side="right")) - 1


class FlatShard(TracedShard):
    """`header` is what the file must hold before its ids."""

    def __init__(
        self, path: str, extension: str, header: bytes, dtype: np.dtype[Any], record: Pair, provenance: str
    ) -> None:
        self._arguments = (path, extension, header, dtype, record, provenance)
        super().__init__(path, dtype, record, provenance, record["promises"]["packed_length"])
        file, expected = path + extension, len(header) + self.num_tokens * dtype.itemsize
        if (size := storage.size(file)) != expected:
            found = "is missing" if size is None else f"has {size:,} bytes, but its manifest describes {expected:,}"
            raise InputError(f"{redact(file)} {found}. {_REMEDY}")
        if header and storage.read(file, 0, len(header)) != header:
            raise InputError(f"The header of {redact(file)} is damaged. {_REMEDY}")
        self._file = TokenFile(file, dtype, len(header))

    def tokens(self, start: int, stop: int) -> Ids:
        return self._file.read(start, stop)

    def gather(self, starts: Offsets, lengths: Offsets) -> Ids:
        return self._file.gather(starts, lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments


class Stretches(NamedTuple):
    """Some source documents, or their pieces in packed rows: the places of their ids, and a provenance row for each."""

    starts: Offsets
    ends: Offsets
    rows: pa.RecordBatch


def stretches(provenance: str, row_length: int | None) -> Iterator[Stretches]:
    """Those that have ids, in order. What lies between two of them is padding."""
    previous, done, start = -1, 0, 0
    for rows in read_provenance(provenance):
        documents, sums = rows["document"].to_numpy(), offsets_of(rows["tokens"].to_numpy())
        if row_length:
            before = np.where(documents == previous, done, documents * row_length)
            ends = before + sums[1:] - sums[np.searchsorted(documents, documents)]
            starts, closes = ends - np.diff(sums), np.ones(len(rows), bool)
        else:  # A document may have a row for each sentence.
            ends, closes = done + sums[1:], np.asarray(rows["last"])
            borders = np.append(start, ends[closes])
            starts, start = np.zeros_like(ends), int(borders[-1])
            starts[closes] = borders[:-1]
        previous, done = documents[-1], int(ends[-1])
        if (chosen := closes & (ends > starts)).any():
            yield Stretches(starts[chosen], ends[chosen], rows.filter(chosen))
