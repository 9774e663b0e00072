"""Carries out a plan on a dataset's own rows, for those who read them instead of writing shards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import DROPPED, LINE, READ, SOURCE, Batch, Counts
from databundle.arrays.ids import Ids, Offsets, Tokens, offsets_of
from databundle.arrays.spill import spill
from databundle.layout.arrangement import DOCUMENT_LENGTHS, SIDE, Arrangement, Packing
from databundle.layout.plan import arranged
from databundle.layout.spans import PADDING, Opens, Spans, batch_sized, fetch, make_spans, row_starts, spans_of
from databundle.layout.token_file import gather
from databundle.recipe.partition import Chunk, HeldChunk, Partition
from databundle.tables.selection import gathered

if TYPE_CHECKING:
    from databundle.recipe.stream import Stream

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
    if arrangement.hands is not None and arrangement.side is not None:  # Dealing counts the rows of every side.
        batches = rearranged_batches(batches, Arrangement(hands=arrangement.hands))
        arrangement = replace(arrangement, hands=None)
    batches = map(partial(on_side, side=arrangement.side), batches)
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
        places = [Batch(batch.rows.select([SOURCE, LINE])) for batch in held]
        results = (_packed_rows(piece, places, tokens, packing) for piece in _planned(blocks, arrangement))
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


def _taken_rows(spans: Spans, held: Sequence[Batch]) -> Batch:
    starts = offsets_of(list(map(len, held)))
    fields = list(dict.fromkeys(name for number in np.unique(spans["file"]) for name in held[number].fields))
    return gathered(held, starts, starts[spans["file"]] + spans["line"], fields)


def _packed_rows(spans: Spans, places: Sequence[Batch], tokens: Sequence[Tokens], packing: Packing) -> Batch:
    def read(file: int, starts: Offsets, lengths: Offsets) -> Ids:
        return gather(tokens[file].ids, starts, lengths)

    starts = row_starts(spans)
    ids = fetch(spans, read, tokens[spans["file"][0]].ids.dtype, packing.pad_id)
    real = spans["file"] != PADDING
    edges = np.append(starts, len(spans))
    lengths = pa.LargeListArray.from_arrays(offsets_of(real)[edges], spans["length"][real])
    rows = pa.LargeListArray.from_arrays(offsets_of(spans["length"])[edges], ids)
    placed = _taken_rows(spans[starts], places)
    return placed.with_field(packing.field, rows).with_field(DOCUMENT_LENGTHS, lengths)
