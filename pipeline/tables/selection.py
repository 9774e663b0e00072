"""Choosing, removing and joining rows, such that records read still equals records kept plus records dropped."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.arrays.batch import HIDDEN, READ, SOURCE, Batch
from databundle.arrays.boxing import PICKLED, Shelf
from databundle.arrays.cells import joined
from databundle.arrays.ids import Marks, Offsets
from databundle.arrays.spill import spill
from databundle.base.settings import batch_bytes
from databundle.recipe.stream import USER_FUNCTION, Stream
from databundle.tables.field_stages import renamed
from databundle.tables.table import Rows, column_of, holding, shelves_of


def noted(stream: Stream) -> Stream:
    """Record that the user's own code had a hand in the rows."""
    return replace(stream, origin=replace(stream.origin, applied=(*stream.origin.applied, USER_FUNCTION)))


def sliced(rows: Rows, start: int, stop: int) -> Stream:
    batches = [
        Batch(batch.rows[max(start - first, 0) : stop - first])
        for batch, (first, end) in zip(rows.batches, pairwise(rows.starts), strict=True)
        if max(start, first) < min(stop, end)
    ]
    return noted(holding(rows.stream, batches, rows.fields))


def taken(rows: Rows, positions: npt.NDArray[np.int64]) -> Stream:
    shelf, step = Shelf(), max(1, len(rows) * batch_bytes() // max(rows.stream.stored_bytes, 1))
    groups = (positions[start : start + step] for start in range(0, len(positions), step))
    batches = spill(gathered(rows.batches, np.array(rows.starts), group, rows.fields, shelf) for group in groups)
    return noted(holding(rows.stream, batches, rows.fields, shelf))


def gathered(
    batches: Sequence[Batch], starts: Offsets, positions: Offsets, fields: Sequence[str], shelf: Shelf = PICKLED
) -> Batch:
    """Some rows of many batches, with their hidden columns. `starts` has the position of each batch's first row."""
    ascending, order = np.unique(positions, return_inverse=True)
    numbers, firsts = np.unique(np.searchsorted(starts, ascending, side="right") - 1, return_index=True)
    wanted = zip(numbers.tolist(), np.split(ascending, firsts[1:]), strict=True)
    parts = [Batch(batches[number].rows.take(places - starts[number])) for number, places in wanted]
    columns = {name: joined([column_of(part, name) for part in parts], shelf) for name in fields}
    for name in parts[0].rows.schema.names:
        if name.startswith(HIDDEN) and all(name in part for part in parts):
            if name == SOURCE:  # Every part would bring the whole dictionary of its batch.
                columns[name] = pa.concat_arrays([part[name].dictionary_decode() for part in parts]).dictionary_encode()
            else:
                columns[name] = joined([part[name] for part in parts], shelf)
    return Batch(pa.RecordBatch.from_pydict(columns).take(order))


def dropped(rows: Rows, mask: npt.NDArray[np.bool_], reason: str) -> Stream:
    masks = [mask[start:stop] for start, stop in pairwise(rows.starts)]
    thinned = iter(
        spill(
            (batch if ("", READ) in batch.counts else batch.counted(READ, len(batch))).dropping(part, reason)
            for batch, part in zip(rows.batches, masks, strict=True)
            if part.any()
        )
    )
    batches = [next(thinned) if part.any() else batch for batch, part in zip(rows.batches, masks, strict=True)]
    return noted(holding(rows.stream, batches, rows.fields))


def divided(batch: Batch, lengths: Sequence[int]) -> list[Batch]:
    """Consecutive parts of a batch. The first answers for the records that the whole had lost."""
    if len(lengths) <= 1:
        return [batch]
    starts = np.cumsum(lengths).tolist()
    rest = [Batch(batch.rows[start:stop]) for start, stop in pairwise(starts)]
    first = replace(batch, rows=batch.rows[: starts[0]])
    if ("", READ) in batch.counts:
        first, rest = first.counted(READ, len(first) - len(batch)), [part.counted(READ, len(part)) for part in rest]
    return [first, *rest]


def concatenated(ours: Rows, theirs: Rows, their_names: dict[str, str]) -> Stream:
    """`their_names` gives, for each of our fields, its name among theirs."""
    first, second = ours.stream, theirs.stream
    marks = {}
    for name, their_name in their_names.items():
        mark, other = first.marks.get(name, Marks()), second.marks.get(their_name, Marks())
        if not len(ours) or not len(theirs):
            marks[name] = mark if len(ours) else other
        else:
            marks[name] = mark if replace(other, key=mark.key) == mark else Marks(key=mark.key)
    origin = replace(
        first.origin,
        files=tuple(dict.fromkeys(first.origin.files + second.origin.files)),
        max_errors=first.origin.max_errors + second.origin.max_errors,
    )
    both = replace(first, origin=origin, marks={name: mark for name, mark in marks.items() if mark != Marks()})
    batches = [*ours.batches, *(renamed(batch, their_names) for batch in theirs.batches)]
    return noted(holding(both, batches, their_names, *shelves_of(second)))
