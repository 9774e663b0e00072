"""The verdicts of a Scan on disk, with a bucket for each stretch, and the Stage that carries them out."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import POSITION, Batch, read_rows, write_rows
from databundle.arrays.drops import Matches
from databundle.arrays.ids import Offsets
from databundle.recipe.buckets import BucketFile, dtype_from_json, grouped, noted
from databundle.recipe.keys import joined
from databundle.recipe.passes import PARTITION_SHIFT
from databundle.recipe.places import joined_matches
from databundle.recipe.steps import Records, Scan, Stage

DECIDED = "decided"  # The note with which a Scan's folder is complete.
_STRETCHES_HELD = 4


class Verdicts(NamedTuple):
    records: Records
    matches: Matches | None  # One for each record.

    def take(self, indexes: Offsets) -> Verdicts:
        matches = self.matches and Matches(self.matches.sources.take(indexes), self.matches.lines[indexes])
        return Verdicts(self.records.take(indexes), matches)

    def write(self, folder: str, name: str, stretches: Offsets) -> BucketFile:
        first, order, edges = grouped(stretches)
        buckets = [self.take(order[a:b])._encoded() if b > a else b"" for a, b in pairwise(edges.tolist())]
        return BucketFile.write(folder, name, self.records.dtype, first, buckets)

    def _encoded(self) -> bytes:
        buffers, sink = [None, pa.py_buffer(self.records.view(np.uint8))], pa.BufferOutputStream()
        columns = {"records": pa.Array.from_buffers(pa.binary(self.records.itemsize), len(self.records), buffers)}
        if self.matches:  # Each bucket brings just the names that it uses.
            used = self.matches.sources.indices.dictionary_encode()
            sources = pa.DictionaryArray.from_arrays(
                used.indices, self.matches.sources.dictionary.take(used.dictionary)
            )
            columns |= {"source": sources, "line": pa.array(self.matches.lines)}
        write_rows(sink, pa.RecordBatch.from_pydict(columns))
        return bytes(sink.getvalue())

    @classmethod
    def read(cls, folder: str, files: Sequence[BucketFile], stretch: int) -> Verdicts | None:
        """Those on one stretch, in the order of their positions."""
        pieces: list[Records] = []
        matches: list[Matches] = []
        for file in files:
            if data := file.read(folder, stretch, stretch + 1):
                rows = read_rows(pa.py_buffer(data))
                pieces.append(np.frombuffer(rows["records"].buffers()[1], dtype_from_json(file.kind), len(rows)))
                matches += [Matches(rows["source"], rows["line"].to_numpy())] if rows.num_columns > 1 else []
        if not pieces:
            return None
        records = joined(pieces)
        order = np.argsort(records["position"], kind="stable")
        return cls(records.take(order), joined_matches(matches, order) if matches else None)


class Whereabouts:
    """Where the verdicts lie, once they do. It holds those of the last few stretches that were asked for."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder
        self._index: tuple[Offsets, list[BucketFile]] | None = None
        self._held: dict[int, tuple[Offsets, Verdicts] | None] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Whereabouts, (self.folder,)

    def between(self, first: int, last: int) -> list[tuple[Offsets, Verdicts]]:
        """The verdicts of the stretches with these positions and all between them, each with its positions."""
        assert self.folder
        with self._lock:
            if self._index is None:
                decided = noted(f"{self.folder}/{DECIDED}")
                self._index = np.array(decided["starts"], np.int64), [BucketFile(*each) for each in decided["verdicts"]]
            low, high = np.searchsorted(self._index[0], [first, last], "right").tolist()
            found = []
            for stretch in range(low - 1, high):
                if stretch in self._held:
                    held = self._held.pop(stretch)
                else:
                    self._held.pop(stretch - 1, None)  # Rows come in order, so that one is most likely done.
                    verdicts = Verdicts.read(self.folder, self._index[1], stretch)
                    held = verdicts and (np.ascontiguousarray(verdicts.records["position"]), verdicts)
                self._held = dict([*self._held.items(), (stretch, held)][-_STRETCHES_HELD:])
                found += [held] if held else []
            return found


class Judge(Stage):
    needs_positions = True

    def __init__(self, scan: Scan, first_partition: int, whereabouts: Whereabouts) -> None:
        self._scan = scan
        self._first = first_partition << PARTITION_SHIFT
        self._whereabouts = whereabouts
        self.drops_rows, self.num_proc = scan.drops_rows, scan.num_proc

    def __call__(self, batch: Batch) -> Batch:
        if not len(batch):
            return batch
        positions = batch[POSITION].to_numpy() + self._first
        pieces = []
        for judged, verdicts in self._whereabouts.between(positions[0], positions[-1]):
            near = np.arange(*np.searchsorted(judged, [positions[0], positions[-1] + 1]))
            present = positions[np.searchsorted(positions, judged[near])] == judged[near]  # Not in a sample.
            pieces += [verdicts.take(near[present])] if present.any() else []
        if not pieces:
            return batch
        records, matches = joined([each.records for each in pieces]), [each.matches for each in pieces if each.matches]
        rows = np.searchsorted(positions, records["position"])
        return self._scan.apply(
            batch, rows, records, joined_matches(matches, np.arange(len(rows))) if matches else None
        )
