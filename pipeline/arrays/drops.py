"""Dropped documents on their way to a run's list: their places and sizes, packed by the worker that dropped them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.ids import Offsets, is_list, unnest

_SOURCES = pa.dictionary(pa.int32(), pa.string())
PLACES = pa.schema(
    [
        ("source", _SOURCES),
        ("line", pa.int64()),
        ("text_bytes", pa.int64()),
        ("tokens", pa.int64()),
    ]
)
_MATCHES = pa.list_(pa.struct([("source", _SOURCES), ("line", pa.int64())]))
CONTAMINATED = "contaminated"  # The reason whose matches are the items of a benchmark. Any other's are kept copies.
_AFTER_ALL_STAGES = 1 << 30
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class Cause(NamedTuple):
    reason: str
    field: str = ""  # The one that was measured.
    filter: str = ""  # Its name, if a filter gave the verdict.
    hint: str = ""  # Why that filter might drop most of a file.
    # These three give the order of the steps.
    reading: int = 0  # It falls by one whenever the rows are read again, from a scratch copy or a cache.
    stage: int = _AFTER_ALL_STAGES
    rule: int = 0

    @property
    def order(self) -> tuple[int, int, int]:
        return self.reading, self.stage, self.rule


class Matches(NamedTuple):
    """What documents were dropped for: the copy that stays, or items of a benchmark. The places are final."""

    sources: pa.DictionaryArray  # Of Source keys, with no nulls.
    lines: Offsets
    offsets: Offsets | None = None  # Where each document's matches begin, unless each has exactly one.

    def as_lists(self) -> pa.ListArray:
        offsets = np.arange(len(self.lines) + 1) if self.offsets is None else self.offsets
        columns = [_trimmed(self.sources), pa.array(self.lines, pa.int64())]
        places = pa.StructArray.from_arrays(columns, fields=list(_MATCHES.value_type))
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), places)


def _trimmed(sources: pa.DictionaryArray) -> pa.DictionaryArray:
    used, indexes = np.unique(sources.indices.to_numpy(), return_inverse=True)
    return pa.DictionaryArray.from_arrays(indexes.astype(np.int32), sources.dictionary.take(used).cast(pa.string()))


class Drops(NamedTuple):
    """The documents that one batch lost for one reason."""

    cause: Cause
    packed: bytes
    lines_before: int = 0

    @classmethod
    def of(
        cls,
        cause: Cause,
        sources: pa.Array,
        lines: Offsets,
        text_bytes: Offsets,
        tokens: Offsets,
        matches: Matches | None = None,
    ) -> Drops:
        steps = np.diff(lines, prepend=0)  # They compress far better than the lines.
        rows = pa.RecordBatch.from_arrays([_trimmed(sources), steps, text_bytes, tokens], schema=PLACES)
        if matches is not None:
            rows = rows.append_column("matches", matches.as_lists())
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema, options=_COMPRESSED) as writer:
            writer.write_batch(rows)
        return cls(cause, sink.getvalue().to_pybytes())

    def places(self) -> pa.RecordBatch:
        """The columns of PLACES, and `matches` if there are any."""
        rows = pa.ipc.open_stream(self.packed, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
        return rows.set_column(1, "line", pa.array(rows["line"].to_numpy().cumsum() + self.lines_before))

    def renumbered(self, lines_before: int) -> Drops:
        return self._replace(lines_before=self.lines_before + lines_before)

    def at_stage(self, stage: int) -> Drops:
        return self._replace(cause=self.cause._replace(stage=stage))

    def read_again(self) -> Drops:
        return self._replace(cause=self.cause._replace(reading=self.cause.reading - 1))


def encode_drops(drops: Sequence[Drops]) -> bytes:
    """A JSON line, and then the Arrow streams that it describes."""
    index = [[each.cause._asdict(), each.lines_before, len(each.packed)] for each in drops]
    return b"".join([json.dumps(index).encode(), b"\n", *(each.packed for each in drops)])


def decode_drops(data: bytes) -> Iterator[Drops]:
    start = data.index(b"\n") + 1
    for cause, lines_before, size in json.loads(data[:start]):
        yield Drops(Cause(**cause), data[start : start + size], lines_before)
        start += size


def holds_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if is_list(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def holds_ids(kind: pa.DataType) -> bool:
    return is_list(kind) and (pa.types.is_integer(kind.value_type) or holds_ids(kind.value_type))


def sizes_of(column: pa.Array) -> Offsets:
    """For each row, its bytes of text or its number of ids."""
    edges = np.arange(len(column) + 1)
    while is_list(column.type):
        column, offsets = unnest(column)
        edges = offsets[edges]
    if holds_text(column.type):
        edges = np.append(0, pc.binary_length(column).fill_null(0).to_numpy().cumsum(dtype=np.int64))[edges]
    return np.diff(edges)
