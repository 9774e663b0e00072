"""From a row's position to its file and line.

Rows are divided into stretches, each small enough to hold. The places of a stretch are a table of runs, in which
position and line rise together, so a file of lines takes one entry for each batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import LINE, SOURCE, Batch, read_rows
from databundle.arrays.drops import Matches
from databundle.arrays.ids import Offsets
from databundle.base.storage import FileRecord
from databundle.recipe.buckets import grouped, put_sealed, read_sealed

_RUNS = pa.schema([("position", pa.int64()), ("source", pa.large_string()), ("line", pa.int64())])
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


def runs_of(batch: Batch, positions: Offsets) -> pa.RecordBatch:
    sources, lines = batch[SOURCE], batch[LINE].to_numpy()
    starts = np.ones(len(batch), bool)
    starts[1:] = (np.diff(sources.indices.to_numpy()) != 0) | (np.diff(lines - positions) != 0)
    return _runs(positions[starts], Matches(sources.filter(starts), lines[starts]))


def _runs(positions: Offsets, places: Matches) -> pa.RecordBatch:
    sources = places.sources.dictionary.cast(pa.large_string()).take(places.sources.indices)
    return pa.RecordBatch.from_arrays([positions, sources, places.lines], schema=_RUNS)


def write_runs(address: str, runs: pa.RecordBatch) -> FileRecord:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, _RUNS, options=_COMPRESSED) as writer:
        writer.write_batch(runs)
    return put_sealed(address, sink.getvalue().to_pybytes())


def redirected(runs: pa.RecordBatch, positions: Offsets, places: Matches) -> pa.RecordBatch:
    """The runs with other places for some rows. Of the entries for one position, the last counts."""
    runs = pa.concat_batches([runs, _runs(positions + 1, _find(runs, positions + 1)), _runs(positions, places)])
    return runs.take(np.argsort(runs["position"].to_numpy(), kind="stable"))


def _find(runs: pa.RecordBatch, positions: Offsets) -> Matches:
    starts = runs["position"].to_numpy()
    found = np.searchsorted(starts, positions, "right") - 1
    used, indexes = np.unique(found, return_inverse=True)
    sources = runs["source"].take(used).cast(pa.string()).dictionary_encode().take(indexes)
    return Matches(sources, runs["line"].to_numpy()[found] + (positions - starts[found]))


def joined_matches(pieces: Sequence[Matches], order: Offsets) -> Matches:
    sources = pa.chunked_array([each.sources for each in pieces]).unify_dictionaries().combine_chunks()
    return Matches(sources.take(order), np.concatenate([each.lines for each in pieces])[order])


class Stretch(NamedTuple):
    start: int  # The position of its first row.
    address: str  # Of its runs.
    lines_before: int = 0  # The lines of its file in earlier partitions.
    shift: int = 0  # What makes the positions of an earlier run negative.

    def runs(self) -> pa.RecordBatch:
        positions, sources, lines = read_rows(pa.py_buffer(read_sealed(self.address))).columns
        columns = [positions.to_numpy() + self.shift, sources, lines.to_numpy() + self.lines_before]
        return pa.RecordBatch.from_arrays(columns, schema=_RUNS)


class Stretches:
    def __init__(self, stretches: Sequence[Stretch]) -> None:
        self.all = stretches
        self.starts = np.array([each.start for each in stretches], np.int64)

    def numbers(self, positions: Offsets) -> Offsets:
        return np.searchsorted(self.starts, positions, "right") - 1

    def places(self, positions: Offsets) -> Matches:
        """Only one stretch is in memory at a time."""
        first, order, edges = grouped(self.numbers(positions))
        found = [
            _find(self.all[number].runs(), positions[order[start:stop]])
            for number, (start, stop) in enumerate(pairwise(edges.tolist()), first)
            if stop > start
        ]
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return joined_matches(found, back)
