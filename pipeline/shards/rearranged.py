"""Carries out a plan on a dataset's own rows, for those who read them instead of writing shards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from databundle.arrangement import DOCUMENT_LENGTHS, SIDE, Arrangement, Packing
from databundle.batch import DROPPED, LINE, READ, SOURCE, Batch, Counts
from databundle.cells import to_cells, to_column
from databundle.ids import Ids, Offsets, Tokens, offsets_of
from databundle.partition import Chunk, HeldChunk, Partition
from databundle.shards.plan import arranged
from databundle.shards.spans import PADDING, Opens, Spans, batch_sized, fetch, make_spans, row_starts, spans_of
from databundle.shards.token_file import gather
from databundle.spill import spill

if TYPE_CHECKING:
    from databundle.stream import Stream

EMPTY = DROPPED + "empty document"


class RearrangedPartition(Partition):
    """A whole arranged stream, as the input of further steps."""

    slow_to_start = True

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.stored_bytes = stream.stored_bytes
        self.row_count = stream.known_length()

    def chunks(self) -> Iterator[Chunk]:
        return map(HeldChunk, self._stream.batches())


def on_side(batch: Batch, side: int | None) -> Batch:
    """The rows of one side of a split. What was counted on the way is told by the first side alone."""
    if side is None:
        return batch
    kept = replace(batch, rows=batch.rows.filter(batch[SIDE].to_numpy() == side)).without(SIDE)
    return kept.counted(READ, len(kept) - len(batch)) if side == 0 else Batch(kept.rows)


def rearranged_batches(batches: Iterable[Batch], arrangement: Arrangement) -> Iterator[Batch]:
    batches = (on_side(batch, arrangement.side) for batch in batches)
    arrangement = replace(arrangement, side=None)
    if not arrangement.moves_rows:
        yield from batches
        return
    held = spill(batches)
    counts: Counts = sum((batch.counts for batch in held), Counter())
    bad = tuple(record for batch in held for record in batch.bad)
    held = [batch for batch in held if len(batch)]
    if packing := arrangement.packing:
        tokens = [Tokens.read(batch, packing.field) for batch in held]
        blocks = [_token_spans(number, each) for number, each in enumerate(tokens)]
        counts["", EMPTY] += sum(int((block["opens"] > Opens.DOCUMENT).sum()) for block in blocks)
        results = (_packed_rows(piece, held, tokens, packing) for piece in _planned(blocks, arrangement))
    else:
        blocks = [_row_spans(number, batch) for number, batch in enumerate(held)]
        results = (_taken_rows(piece, held) for piece in _planned(blocks, arrangement))
    for batch in results:
        if counts:  # The first batch accounts for all the rows that were lost before the plan.
            counts["", READ] = len(batch) + sum(n for (_, what), n in counts.items() if what.startswith(DROPPED))
            batch, counts = replace(batch, counts=+counts, bad=bad), Counter()
        yield batch


def _planned(blocks: Sequence[Spans], arrangement: Arrangement) -> Iterator[Spans]:
    for block in arranged(blocks, arrangement):
        yield from batch_sized(block, row_starts(block))


def _row_spans(number: int, batch: Batch) -> Spans:
    """Spans that stand for whole rows: `line` is the row in its batch, and `length` its share of the bytes."""
    rows, share = len(batch), batch.rows.nbytes // len(batch) + 1
    return make_spans(rows, file=number, line=np.arange(rows), length=share, opens=Opens.DOCUMENT)


def _token_spans(number: int, tokens: Tokens) -> Spans:
    columns, rows = spans_of(tokens)
    return make_spans(len(rows), file=number, line=rows, **columns)


def _taken_rows(spans: Spans, held: Sequence[Batch], names: Sequence[str] | None = None) -> Batch:
    order = np.argsort(spans["file"], kind="stable")
    groups = np.split(spans[order], np.flatnonzero(np.diff(spans["file"][order])) + 1)
    sources = [held[group["file"][0]].rows for group in groups]
    names = names or [name for name in sources[0].schema.names if all(name in rows.schema.names for rows in sources)]
    taken = [rows.select(names).take(group["line"].copy()) for rows, group in zip(sources, groups, strict=True)]
    columns = {name: _joined([rows[name] for rows in taken]) for name in names}
    return Batch(pa.RecordBatch.from_pydict(columns).take(np.argsort(order)))


def _joined(columns: Sequence[pa.Array]) -> pa.Array:
    if all(column.type == columns[0].type for column in columns):
        return pa.concat_arrays(columns)
    return to_column([cell for column in columns for cell in to_cells(column)])


def _packed_rows(spans: Spans, held: Sequence[Batch], tokens: Sequence[Tokens], packing: Packing) -> Batch:
    def read(file: int, starts: Offsets, lengths: Offsets) -> Ids:
        return gather(tokens[file].ids, starts, lengths)

    starts = row_starts(spans)
    ids = fetch(spans, read, tokens[spans["file"][0]].ids.dtype, packing.pad_id)
    real = spans["file"] != PADDING
    edges = np.append(starts, len(spans))
    lengths = pa.LargeListArray.from_arrays(offsets_of(real)[edges], spans["length"][real])
    rows = pa.LargeListArray.from_arrays(offsets_of(spans["length"])[edges], ids)
    placed = _taken_rows(spans[starts], held, [SOURCE, LINE])
    return placed.with_field(packing.field, rows).with_field(DOCUMENT_LENGTHS, lengths)
