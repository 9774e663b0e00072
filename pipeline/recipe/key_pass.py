"""The first reading of a Scan: each stretch of rows leaves a file of keys and a file of places."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import POSITION, Batch, read_rows, write_rows
from databundle.base import storage
from databundle.execution.ray_cluster import Cluster
from databundle.recipe.buckets import BucketFile, bytes_at_once, dtype_from_json, dtype_to_json, note, noted
from databundle.recipe.keys import joined
from databundle.recipe.passes import PARTITION_SHIFT, Pass
from databundle.recipe.places import Stretch, runs_of, write_runs
from databundle.recipe.routes import Route
from databundle.recipe.steps import Records, Scan, Stage

Advance = Callable[[int], Any]


class _Keys(Stage):
    """Reduces a batch to one row with its keys and places."""

    needs_positions = True

    def __init__(self, scan: Scan, first_partition: int) -> None:
        self._scan = scan
        self._first = first_partition << PARTITION_SHIFT
        self.holds_gil, self.num_proc = scan.holds_gil, scan.num_proc

    def __call__(self, batch: Batch) -> Batch:
        if not len(batch):
            return Batch(batch.rows.select([]), lines_read=batch.lines_read)
        positions, runs = batch[POSITION].to_numpy() + self._first, pa.BufferOutputStream()
        keys = np.ascontiguousarray(self._scan.keys(batch, positions))
        write_rows(runs, runs_of(batch, positions))
        columns = {
            "keys": _cell(pa.py_buffer(keys.view(np.uint8))),
            "kind": [dtype_to_json(keys.dtype)],
            "runs": _cell(runs.getvalue()),
        }
        return Batch(pa.RecordBatch.from_pydict(columns), lines_read=batch.lines_read)


def _cell(data: pa.Buffer) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(np.array([0, data.size], np.int64)), data])


@dataclass(frozen=True)
class KeyPass:
    """For one route, whose partitions are numbered from `first`."""

    folder: str
    first: int
    bucket_bits: int

    def run(
        self, scan: Scan, route: Route, workers: int | None, cluster: Cluster | None, advance: Advance
    ) -> Iterator[tuple[Stretch, BucketFile | None]]:
        keyed, done = route.then(_Keys(scan, self.first)).as_pass(), set(storage.names_in(f"{self.folder}/keys"))
        starts = {number: 0 for number in range(len(keyed.partitions)) if f"{self.first + number}.done" not in done}
        advance(keyed.stored_bytes - sum(keyed.partitions[number].stored_bytes for number in starts))
        if cluster:
            for number, _ in keyed.on_cluster(cluster, self._write, starts):
                advance(keyed.partitions[number].stored_bytes)
        elif starts:
            self._write(keyed, starts, workers, advance)
        lines = 0
        for number, partition in enumerate(keyed.partitions):
            lines_read, stretches = noted(self._note(number))
            lines *= partition.continues
            for start, file in stretches:
                yield Stretch(start, self._places(start), lines), BucketFile(*file) if file else None
            lines += lines_read

    def _note(self, partition: int) -> str:
        return f"{self.folder}/keys/{self.first + partition}.done"

    def _places(self, start: int) -> str:
        return f"{self.folder}/keys/{start:x}.places"

    def _write(
        self, keyed: Pass, starts: Mapping[int, int], workers: int | None, advance: Advance = lambda _: None
    ) -> None:
        keys: list[Records] = []
        runs: list[pa.RecordBatch] = []
        stretches: list[tuple[int, BucketFile | None]] = []
        held = lines_read = skipped = 0
        for done in keyed.run(starts, workers, small_results=True):
            skipped = keyed.tolerate(done, skipped)
            advance(done.stored_bytes)
            if (batch := done.batch) is not None:
                lines_read = max(lines_read, batch.lines_read)
            if batch is not None and "keys" in batch:
                keys.append(np.frombuffer(batch["keys"][0].as_py(), dtype_from_json(batch["kind"][0].as_py())))
                runs.append(read_rows(pa.py_buffer(batch["runs"][0].as_py())))
                held += keys[-1].nbytes + runs[-1].nbytes
            if runs and (batch is None or held > bytes_at_once()):
                whole, keys = joined(keys), []
                stretches.append(self._write_stretch(whole, pa.concat_batches(runs)))
                del whole
                runs, held = [], 0
            if batch is None:
                note(self._note(done.partition), [lines_read, stretches])
                stretches, lines_read = [], 0

    def _write_stretch(self, keys: Records, runs: pa.RecordBatch) -> tuple[int, BucketFile | None]:
        start = runs["position"][0].as_py()
        write_runs(self._places(start), runs)
        buckets = (keys["hash"] >> np.uint64(64 - self.bucket_bits)).view(np.int64)
        return start, BucketFile.of_records(self.folder, f"keys/{start:x}.keys", keys, buckets) if len(keys) else None
