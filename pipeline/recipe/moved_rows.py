"""Carries out a plan on rows that are held, as a writer does on its token files."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import DOCUMENT_LENGTHS, DOCUMENTS, DROPPED, EMPTY, LINE, READ, SOURCE, Batch, Counts
from databundle.arrays.boxing import PICKLED
from databundle.arrays.cells import joined
from databundle.arrays.drops import Cause
from databundle.arrays.gathering import gathered, regrouped
from databundle.arrays.ids import Ids, Offsets, offsets_of
from databundle.arrays.labels import require_room
from databundle.arrays.per_token import extended, values_beside
from databundle.arrays.tokens import Tokens
from databundle.base.errors import RowError
from databundle.layout.pieces import pieces_of
from databundle.layout.spans import PADDING, Opens, Spans, batch_sized, fetch, make_spans, row_starts, spans_of
from databundle.layout.token_file import gather
from databundle.recipe.moves import Packing
from databundle.recipe.passes import raise_at

Plan = Callable[[Iterable[Spans]], Iterable[Spans]]


def moved_batches(batches: Sequence[Batch], plan: Plan, packing: Packing | None) -> Iterator[Batch]:
    sources = list(batches)
    held = [batch for batch in batches if len(batch)]
    results: Iterator[Batch]
    if packing:
        packer = _Packer(held, packing)
        for batch, block in zip(held, packer.blocks, strict=True):
            empty = block["opens"][row_starts(block)] > Opens.DOCUMENT
            lost = Batch(batch.rows).counted(EMPTY, empty.sum())
            sources.append(lost.listing(empty, Cause(EMPTY.removeprefix(DROPPED))))
        results = map(packer.rows, _planned(plan, packer.blocks))
    else:
        blocks = [_row_spans(number, batch) for number, batch in enumerate(held)]
        starts = offsets_of(list(map(len, held)))
        groups = [starts[piece["file"]] + piece["line"] for piece in _planned(plan, blocks)]
        results = regrouped(held, groups, list(dict.fromkeys(name for batch in held for name in batch.fields)))
    first = next(results, None)
    if first is None and batches:
        names = [packing.field, *packing.followers, DOCUMENT_LENGTHS] if packing else []
        first = Batch(batches[0].rows[:0]) if not packing else _nothing(names)
    if first is not None:
        yield from accounted(first, results, sources)


def accounted(first: Batch, others: Iterable[Batch], sources: Sequence[Batch]) -> Iterator[Batch]:
    """Batches that hold the rows of `sources` in a new order. The first answers for all that was lost before."""
    counts: Counts = Counter()
    for batch in sources:
        counts.update(batch.counts)
    counts["", READ] = first.records() + sum(n for (_, what), n in counts.items() if what.startswith(DROPPED))
    bad = tuple(record for batch in sources for record in batch.bad)
    yield replace(first, counts=+counts, bad=bad, drops=tuple(each for batch in sources for each in batch.drops))
    yield from (batch.counted(READ, batch.records()) for batch in others)


def _nothing(names: Sequence[str]) -> Batch:
    columns = dict.fromkeys(names, pa.array([], pa.large_list(pa.int64())))
    return Batch(pa.RecordBatch.from_pydict(columns)).with_places([], 0, [])


def _planned(plan: Plan, blocks: Sequence[Spans]) -> Iterator[Spans]:
    for block in plan(blocks):
        yield from batch_sized(block, row_starts(block))


def _row_spans(number: int, batch: Batch) -> Spans:
    """Spans that stand for whole rows: `line` is the row in its batch, and `length` its share of the bytes."""
    rows, share = len(batch), batch.rows.nbytes // len(batch) + 1
    return make_spans(rows, file=number, line=np.arange(rows), length=share, opens=Opens.DOCUMENT)


class _Packer:
    """In its spans, `file` is a batch and `line` a row of that."""

    def __init__(self, held: Sequence[Batch], packing: Packing) -> None:
        self._packing = packing
        self._places = [Batch(batch.rows.select([SOURCE, LINE])) for batch in held]
        self._starts = offsets_of(list(map(len, held)))
        self._ids: list[Ids] = []
        self._values: dict[str, list[pa.Array]] = {name: [] for name in packing.followers}
        self.blocks: list[Spans] = []
        for number, batch in enumerate(held):
            try:
                tokens = Tokens.read(batch, packing.field)
                if packing.of_conversations:
                    require_room(tokens, packing.seq_length)
                for name, values in self._values.items():
                    values.append(values_beside(batch, name, packing.field, tokens))
            except RowError as failure:
                raise_at(failure, batch, 0)
            columns, rows = spans_of(tokens)
            self._ids.append(tokens.ids)
            self.blocks.append(make_spans(len(rows), file=number, line=rows, **columns))

    def rows(self, spans: Spans) -> Batch:
        packing, real = self._packing, spans["file"] != PADDING
        edges = np.append(row_starts(spans), len(spans))
        offsets, firsts = offsets_of(spans["length"])[edges], offsets_of(real)[edges]
        places = gathered(self._places, self._starts, self._starts[spans["file"][real]] + spans["line"][real], ())
        pieces = pieces_of(spans[real], places, firsts)
        dtype = np.result_type(*(self._ids[file] for file in np.unique(spans["file"][real])))
        dtype = dtype if packing.pad_id <= np.iinfo(dtype).max else np.dtype(np.int64)
        ids = fetch(spans, lambda file, *runs: gather(self._ids[file], *runs), dtype, packing.pad_id)
        columns = {packing.field: ids} | {
            name: _fetch_values(spans, self._values[name], parallel.fill)
            for name, parallel in packing.followers.items()
        }
        batch = Batch(places.rows.take(firsts[:-1]))
        for name, values in columns.items():
            batch = batch.with_field(name, pa.LargeListArray.from_arrays(offsets, values), pieces=pieces)
        batch = batch.with_field(DOCUMENT_LENGTHS, pa.LargeListArray.from_arrays(firsts, spans["length"][real]))
        return batch.with_field(DOCUMENTS, pa.array(np.diff(offsets_of(spans["last"])[edges])))


def _fetch_values(spans: Spans, values: Sequence[pa.Array], fill: Any) -> pa.Array:
    """`fetch` for values of any type: it moves their numbers in a pool, which is filled on the way."""
    pool: list[pa.Array] = []

    def read(file: int, starts: Offsets, lengths: Offsets) -> Offsets:
        before, numbers = sum(map(len, pool)), np.arange(lengths.sum())
        pool.append(values[file].take(numbers + np.repeat(starts - offsets_of(lengths)[:-1], lengths)))
        return before + numbers

    total = int(spans["length"][spans["file"] != PADDING].sum())
    numbers = fetch(spans, read, np.dtype(np.int64), total)
    return extended(joined(pool, PICKLED), [fill]).take(numbers)
