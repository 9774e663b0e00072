"""Takes rows out of many batches."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import HIDDEN, SOURCE, Batch
from databundle.arrays.boxing import PICKLED, Shelf
from databundle.arrays.cells import joined
from databundle.arrays.drops import sizes_of
from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.spill import spill
from databundle.base.settings import batch_bytes

_FAN_IN = 32


def regrouped(
    batches: Sequence[Batch], groups: Sequence[Offsets], fields: Sequence[str], shelf: Shelf = PICKLED
) -> Iterator[Batch]:
    """`gathered` for each group of positions, by a merge sort on disk where the groups would draw on many batches.

    Otherwise a shuffle would take a little from every batch for every batch, in time that is quadratic.
    """
    starts = offsets_of(list(map(len, batches)))
    draws = sum(len(np.unique(np.searchsorted(starts, group, side="right"))) for group in groups)
    if draws > _FAN_IN * 2 * len(groups):
        positions, edges = np.concatenate(groups), offsets_of(list(map(len, groups)))
        runs = np.searchsorted(starts, positions, side="right") - 1
        while runs.max() >= _FAN_IN:
            runs //= _FAN_IN
            order = np.argsort(runs, kind="stable")
            parts = _cut_runs(positions[order], runs[order], batches)
            batches = spill(gathered(batches, starts, part, fields, shelf) for part in parts)
            starts = offsets_of(list(map(len, batches)))
            positions[order] = np.arange(len(order))
        groups = np.split(positions, edges[1:-1])
    return (gathered(batches, starts, group, fields, shelf) for group in groups)


def _cut_runs(positions: Offsets, runs: Offsets, batches: Sequence[Batch]) -> list[Offsets]:
    numbers = row_bytes(batches)[positions].cumsum() // batch_bytes()
    return np.split(positions, np.flatnonzero(np.diff(numbers) | np.diff(runs)) + 1)


def row_bytes(batches: Sequence[Batch]) -> Offsets:
    """About each row's share of its batch."""
    return np.concatenate([_shares(batch) for batch in batches if len(batch)])


def _shares(batch: Batch) -> Offsets:
    weights: Offsets = sum((sizes_of(batch[name]) for name in batch.fields), np.ones(len(batch), np.int64))
    shares: Offsets = (weights * (batch.rows.nbytes / weights.sum())).astype(np.int64) + 1
    return shares


def gathered(
    batches: Sequence[Batch], starts: Offsets, positions: Offsets, fields: Sequence[str], shelf: Shelf = PICKLED
) -> Batch:
    """Some rows of many batches, with their hidden columns. `starts` has the position of each batch's first row."""
    ascending, order = np.unique(positions, return_inverse=True)
    numbers, firsts = np.unique(np.searchsorted(starts, ascending, side="right") - 1, return_index=True)
    wanted = zip(numbers.tolist(), np.split(ascending, firsts[1:]), strict=True)
    parts = [Batch(batches[number].rows.take(places - starts[number])) for number, places in wanted]
    columns = {name: joined([part.column(name) for part in parts], shelf) for name in fields}
    for name in parts[0].rows.schema.names:
        if name.startswith(HIDDEN) and all(name in part for part in parts):
            if name == SOURCE:  # Every part would bring the whole dictionary of its batch.
                columns[name] = pa.concat_arrays([part[name].dictionary_decode() for part in parts]).dictionary_encode()
            else:
                columns[name] = joined([part[name] for part in parts], shelf)
    return Batch(pa.RecordBatch.from_pydict(columns).take(order))
