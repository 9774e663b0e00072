"""A batch of rows on its way through the stages, with where each came from and what happened to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.arrays.drops import Cause, Drops, Matches, holds_ids, holds_text, sizes_of

# Columns whose names start with this mark travel with their rows and are never shown.
HIDDEN = "\x1f"
SOURCE = HIDDEN + "source"  # A dictionary of Source keys.
LINE = HIDDEN + "line"  # int64: the line or row, from 1; 0 for a whole file or member.
SIDE = HIDDEN + "side"  # int8: which of a Split's sides a row belongs to.
POSITION = HIDDEN + "position"  # int64: the row's number for a Scan. It lasts for one pass.
DOCUMENTS = HIDDEN + "documents"  # int64: how many source documents end in a packed row.

JSON_TEXT = HIDDEN + "json text"  # The only member of a column of structs whose cells are kept as JSON.

DOCUMENT_LENGTHS = "document_lengths"  # The field in which packed rows carry their boundaries.

READ = "records read"
DROPPED = "dropped: "
EMPTY = DROPPED + "empty document"

# Keyed by (field, what); the field is "" for what concerns whole records.
Counts = Counter[tuple[str, str]]


def companion(field_name: str, kind: str) -> str:
    """The name of a hidden column that describes a field, and goes when the field is replaced."""
    return f"{HIDDEN}{field_name}{HIDDEN}{kind}"


def owner(column_name: str) -> str:
    """The field that a companion describes; any other column is its own owner."""
    return column_name[1:].rpartition(HIDDEN)[0] or column_name if column_name.startswith(HIDDEN) else column_name


def unrepaired(field_name: str) -> str:
    """The companion for text with a lone surrogate, which Arrow cannot hold.

    It has the field's shape, with binary for string: "surrogatepass" UTF-8 in such rows, and null in all others.
    """
    return companion(field_name, "unrepaired")


class Source(NamedTuple):
    """A file, or a member of one. `file` holds no credentials, and is empty for data made in memory."""

    file: str
    member: str = ""
    unit: str = "line"  # What LINE counts: "line", "row" or "document".

    @property
    def key(self) -> str:
        # Names that are not UTF-8 reach Python as surrogates, which Arrow refuses.
        return "\0".join(self).encode(errors="backslashreplace").decode()

    @classmethod
    def from_key(cls, key: str) -> Source:
        file, _, rest = key.partition("\0")
        member, _, unit = rest.rpartition("\0")
        return cls(file, member, unit)

    def place(self, line: int = 0) -> str:
        parts = [self.file, self.member and f"member {self.member}", f"{self.unit} {line}" if line else ""]
        return ", ".join(filter(None, parts))


class BadRecord(NamedTuple):
    source: Source
    line: int
    reason: str  # One of a few fixed phrases, to count by: "bad JSON".
    detail: str  # A sentence on what is wrong here, and the remedy.

    def to_json(self) -> list[Any]:
        return [[self.source.file, self.source.member, self.source.unit], self.line, self.reason, self.detail]

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> BadRecord:
        (file, member, unit), line, reason, detail = stored
        return cls(Source(file, member, unit), line, reason, detail)


@dataclass(frozen=True)
class Batch:
    """Never changed in place: each method returns a new batch that shares the buffers."""

    rows: pa.RecordBatch
    counts: Counts = field(default_factory=Counter)
    bad: tuple[BadRecord, ...] = ()
    # Lines from the start of the partition to the end of this batch, if the next partition continues the file.
    lines_read: int = 0
    drops: tuple[Drops, ...] = ()  # They go wherever the counts go.

    def __len__(self) -> int:
        return int(self.rows.num_rows)

    def __contains__(self, name: str) -> bool:
        return name in self.rows.schema.names

    def __getitem__(self, name: str) -> pa.Array:
        return self.rows.column(name)

    @property
    def fields(self) -> list[str]:
        return [name for name in self.rows.schema.names if not name.startswith(HIDDEN)]

    def with_field(self, name: str, column: pa.Array, **companions: pa.Array) -> Batch:
        """Add or replace a column. Its old companions go, and the given ones come."""
        names = self.rows.schema.names
        kept = {old: self[old] for old in names if old == name or owner(old) != name}
        added = {companion(name, kind): values for kind, values in companions.items()}
        return replace(self, rows=pa.RecordBatch.from_pydict({**kept, name: column, **added}))

    def without(self, name: str) -> Batch:
        kept = [old for old in self.rows.schema.names if name not in (old, owner(old))]
        return replace(self, rows=self.rows.select(kept))

    def with_places(self, sources: Sequence[Source], source_of_row: npt.ArrayLike, lines: npt.ArrayLike) -> Batch:
        """Record where each row came from: an index into `sources`, and a line."""
        keys = pa.array([source.key for source in sources], pa.string())
        indexes = np.broadcast_to(np.asarray(source_of_row, np.int32), len(self)).copy()
        placed = self.with_field(SOURCE, pa.DictionaryArray.from_arrays(indexes, keys))
        return placed.with_field(LINE, pa.array(np.asarray(lines, np.int64)))

    def place(self, row: int) -> tuple[Source, int]:
        return Source.from_key(self[SOURCE][row].as_py()), self[LINE][row].as_py()

    def counted(self, what: str, amount: int, field_name: str = "") -> Batch:
        return replace(self, counts=self.counts + Counter({(field_name, what): int(amount)}))

    def records(self, among: npt.NDArray[np.bool_] | None = None) -> int:
        """How many records of the source the rows stand for, or those where `among` is true."""
        if DOCUMENTS in self:
            return int(self[DOCUMENTS].to_numpy().sum(where=True if among is None else among))
        return len(self) if among is None else int(among.sum())

    def dropping(
        self, mask: npt.NDArray[np.bool_], reason: str, field_name: str = "text", matches: Matches | None = None
    ) -> Batch:
        """Remove the rows where `mask` is true, count them, and record their places and the size of a field.

        `matches` has an entry for each of those rows.
        """
        return self.dropping_for(mask, [Cause(reason, field_name)], matches)

    def dropping_for(self, codes: npt.NDArray[Any], causes: Sequence[Cause], matches: Matches | None = None) -> Batch:
        """`dropping` for several reasons at once. A row's code is 0 to keep it, or n for `causes[n - 1]`."""
        assert matches is None or len(causes) == 1
        if not codes.any():
            return self
        batch = self
        for code in np.unique(codes[codes != 0]).tolist():
            mask, cause = codes == code, causes[code - 1]
            batch = batch.counted(DROPPED + cause.reason, self.records(mask)).listing(mask, cause, matches)
            if DOCUMENTS in self:
                batch = batch.counted(f"packed rows dropped {cause.reason}", mask.sum())
        return replace(batch, rows=self.rows.filter(pa.array(codes == 0)))

    def rejecting(self, bad: Mapping[int, BadRecord]) -> Batch:
        """Remove the rows that a stage finds to be bad records, which fail the run unless those are skipped."""
        if not bad:
            return self
        counts = self.counts + Counter(("", DROPPED + record.reason) for record in bad.values())
        rows = self.rows.filter(~np.isin(np.arange(len(self)), list(bad)))
        return replace(self, rows=rows, counts=counts, bad=(*self.bad, *bad.values()))

    def listing(self, mask: npt.NDArray[np.bool_], cause: Cause, matches: Matches | None = None) -> Batch:
        """Only record the documents of some rows as dropped. Those whose place is unknown are left out."""
        if not mask.any() or SOURCE not in self:
            return self
        if DOCUMENTS in self:
            return self._listing_packed(mask, cause)
        text_bytes = tokens = np.zeros(len(self), np.int64)
        if cause.field in self and holds_ids(self[cause.field].type):
            tokens = sizes_of(self[cause.field])
            if (name := companion(cause.field, "text_bytes")) in self:
                text_bytes = self[name].to_numpy()
        elif cause.field in self and JSON_TEXT in str(self[cause.field].type):
            text_bytes = sizes_of(self[cause.field].field(0))
        else:
            texts = (name for name in [cause.field, *self.fields] if name in self and holds_text(self[name].type))
            cause = cause._replace(field=next(texts, ""))
            text_bytes = sizes_of(self[cause.field]) if cause.field else text_bytes
        lines = self[LINE].to_numpy()[mask]
        drops = Drops.of(cause, self[SOURCE].filter(mask), lines, text_bytes[mask], tokens[mask], matches)
        return replace(self, drops=(*self.drops, drops))

    def _listing_packed(self, mask: npt.NDArray[np.bool_], cause: Cause) -> Batch:
        """A document counts in the row where it ends."""
        names = [name for field_name in self.fields if (name := companion(field_name, "pieces")) in self]
        if not (names and self.records(mask)):
            return self
        pieces = self[names[0]].filter(mask).flatten()
        ends = pieces.filter(pieces.field("last"))
        lines, offsets, lengths = (ends.field(name).to_numpy() for name in ("line", "offset", "length"))
        drops = Drops.of(cause, ends.field("source").dictionary_encode(), lines, lines * 0, offsets + lengths)
        return replace(self, drops=(*self.drops, drops))

    def divided(self, lengths: Sequence[int]) -> list[Batch]:
        """Consecutive parts. The first answers for all that was counted, but for the rows of the others."""
        if len(lengths) <= 1:
            return [self]
        starts = np.cumsum(lengths).tolist()
        rest = [Batch(self.rows[start:stop], lines_read=self.lines_read) for start, stop in pairwise(starts)]
        first = replace(self, rows=self.rows[: starts[0]])
        if ("", READ) in self.counts:
            first = first.counted(READ, first.records() - self.records())
            rest = [part.counted(READ, part.records()) for part in rest]
        return [first, *rest]

    def column(self, name: str) -> pa.Array:
        """A field may be absent from some of a dataset's batches."""
        return self[name] if name in self else pa.nulls(len(self))

    def renumbered(self, lines_before: int) -> Batch:
        """Turn lines counted from the start of a partition into lines of the file."""
        if not lines_before:
            return self
        bad = tuple(record._replace(line=record.line + lines_before) for record in self.bad)
        drops = tuple(each.renumbered(lines_before) for each in self.drops)
        return replace(self.with_field(LINE, pa.array(self[LINE].to_numpy() + lines_before)), bad=bad, drops=drops)

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrow pickles the whole buffer behind a slice; its IPC format sends only the slice.
        sink = pa.BufferOutputStream()
        write_rows(sink, self.rows)
        return _unpickle, (sink.getvalue(), self.counts, self.bad, self.lines_read, self.drops)


def write_rows(sink: Any, rows: pa.RecordBatch) -> None:
    """Write rows with a schema of their own, as types may differ from batch to batch."""
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)


def read_rows(buffer: pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(buffer, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()


def _unpickle(buffer: pa.Buffer, *rest: Any) -> Batch:
    return Batch(read_rows(buffer), *rest)
