"""Carries out a Scan: keys go to disk partition by partition, and come back as verdicts bucket by bucket.

Each task leaves files that appear whole and depend on the input alone, so any of them may be repeated or skipped.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from databundle.arrays.batch import POSITION, Batch
from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.schema import Schema
from databundle.base import storage
from databundle.base.settings import batch_bytes
from databundle.execution.choice import Needs, choose
from databundle.execution.executor import Executor
from databundle.execution.ray_cluster import Cluster
from databundle.recipe.buckets import BucketFile, dtype_from_json, dtype_to_json, read_buckets, write_buckets
from databundle.recipe.keys import by_hash
from databundle.recipe.passes import PARTITION_SHIFT, Pass
from databundle.recipe.recipe import Recipe
from databundle.recipe.routes import Route
from databundle.recipe.steps import Description, Records, Scan, Stage, Step

_BUCKET_BITS = 12
_BATCHES_OF_KEYS = 8  # How much of keys is held before it is written, and how much is reduced at a time.


@dataclass(eq=False)
class Survey:
    """One Scan over several recipes, as if the rows of each followed those of the one before."""

    scan: Scan
    inputs: Sequence[Recipe]
    decision: Decision | None = None  # A cache, for those who read rows.

    def fingerprint(self) -> str:
        described = [[each.origin.files, each.origin.arguments, each.history()] for each in self.inputs]
        return xxhash.xxh3_128_hexdigest(json.dumps(described, sort_keys=True).encode())


class Scanning(Step):
    """A Scan as a step of one of the recipes that it goes over."""

    def __init__(self, survey: Survey, index: int) -> None:
        self.survey = survey
        self.index = index
        self.reads = survey.scan.reads

    def schema_after(self, schema: Schema) -> Schema:
        return self.survey.scan.schema_after(schema)

    def describe(self) -> Description | None:
        described, inputs = self.survey.scan.describe(), self.survey.inputs
        if described is None or len(inputs) == 1:
            return described
        others = [each for number, each in enumerate(inputs) if number != self.index]
        if inputs[self.index].is_repeatable and not all(each.is_repeatable for each in others):
            return None
        return {**described, "over": self.survey.fingerprint(), "inputs": len(inputs), "index": self.index}


def scanned(scan: Scan, recipes: Sequence[Recipe]) -> list[Recipe]:
    survey = Survey(scan, tuple(recipes))
    return [recipe.then(Scanning(survey, index)) for index, recipe in enumerate(recipes)]


class Decision:
    """The verdicts of a Scan on some routes. A row's position counts the partitions of all the routes before it."""

    def __init__(self, scan: Scan, routes: Sequence[Route]) -> None:
        self._scan = scan
        self._routes = routes
        self._firsts = offsets_of([len(route.partitions) for route in routes]).tolist()
        self._verdicts = _Verdicts()

    @property
    def is_taken(self) -> bool:
        return self._verdicts.folder is not None

    @property
    def owner(self) -> object:
        """Its folder is needed for as long as this lives."""
        return self._verdicts

    def route(self, index: int) -> Route:
        return self._routes[index].then(_Judge(self._scan, self._firsts[index], self._verdicts))

    def take(self, folder: str, workers: int | None, cluster: Cluster | None = None, progress: Any = None) -> None:
        """Do what `folder` does not show to be done. `progress` is called with stored bytes."""
        if not storage.exists(f"{folder}/decided"):
            for route, first in zip(self._routes, self._firsts, strict=False):
                keyed = route.then(_Keys(self._scan, first)).as_pass()
                _write_all_keys(keyed, first, f"{folder}/keys", workers, cluster, progress or (lambda _: None))
            self._reduce(folder, choose(workers, Needs(holds_gil=self._scan.holds_gil), cluster))
            storage.put(f"{folder}/decided", b"")
        self._verdicts.folder = f"{folder}/verdicts"

    @property
    def stored_bytes(self) -> int:
        return sum(partition.stored_bytes for route in self._routes for partition in route.partitions)

    def _reduce(self, folder: str, executor: Executor) -> None:
        concludes = type(self._scan).conclude is not Scan.conclude
        target = f"{folder}/{'findings' if concludes else 'verdicts'}"
        files, done = _open_all(f"{folder}/keys"), set(storage.names_in(target))
        ranges = [each for each in _bucket_ranges(files) if _name(each[0]) not in done]
        for _ in executor.map(partial(_reduce, self._scan, files, target), ranges):
            pass
        if concludes:
            findings = (file.read(0, 1 << 62) for file in _open_all(target))
            for number, verdicts in enumerate(self._scan.conclude(findings)):
                _write_verdicts(f"{folder}/verdicts/{_name(number)}", verdicts)


def _name(*numbers: int) -> str:
    return "-".join(f"{number:08d}" for number in numbers) + ".records"


def _open_all(folder: str) -> list[BucketFile]:
    return [BucketFile.open(f"{folder}/{name}") for name in storage.names_in(folder) if name.endswith(".records")]


class _Keys(Stage):
    """Reduces a batch to one row with its keys."""

    needs_positions = True

    def __init__(self, scan: Scan, first_partition: int) -> None:
        self._scan = scan
        self._first = first_partition << PARTITION_SHIFT
        self.holds_gil, self.num_proc = scan.holds_gil, scan.num_proc

    def __call__(self, batch: Batch) -> Batch:
        keys = self._scan.keys(batch, batch[POSITION].to_numpy() + self._first)
        columns = {"keys": pa.array([keys.tobytes()], pa.large_binary()), "dtype": [dtype_to_json(keys.dtype)]}
        return Batch(pa.RecordBatch.from_pydict(columns))


def _keys_in(batch: Batch) -> Records:
    dtype = dtype_from_json(batch["dtype"][0].as_py())
    return np.frombuffer(batch["keys"][0].as_py(), dtype)


def _write_all_keys(
    keyed: Pass, first: int, folder: str, workers: int | None, cluster: Cluster | None, advance: Callable[[int], Any]
) -> None:
    done = set(storage.names_in(folder))
    starts = {number: 0 for number in range(len(keyed.partitions)) if f"{first + number}.done" not in done}
    if cluster is None:
        _write_keys(first, folder, keyed, starts, workers, advance)
        return
    for number, _ in keyed.on_cluster(cluster, partial(_write_keys, first, folder), starts):
        advance(keyed.partitions[number].stored_bytes)


def _write_keys(
    first: int,
    folder: str,
    keyed: Pass,
    starts: Mapping[int, int],
    workers: int | None,
    advance: Callable[[int], Any] = lambda _: None,
) -> None:
    pending: list[Records] = []
    files = skipped = 0
    for done in keyed.run(starts, workers, small_results=True):
        skipped = keyed.tolerate(done, skipped)
        advance(done.stored_bytes)
        if done.batch is not None:
            pending.append(_keys_in(done.batch))
        if pending and (done.batch is None or sum(keys.nbytes for keys in pending) > _keys_at_once()):
            keys, pending = np.concatenate(pending), []
            buckets = (keys["hash"] >> np.uint64(64 - _BUCKET_BITS)).astype(np.int64)
            write_buckets(f"{folder}/{_name(first + done.partition, files)}", keys, buckets)
            files += 1
        if done.batch is None:
            storage.put(f"{folder}/{first + done.partition}.done", b"")
            files = 0


def _keys_at_once() -> int:
    return _BATCHES_OF_KEYS * batch_bytes()


def _bucket_ranges(files: Sequence[BucketFile]) -> Iterator[tuple[int, int]]:
    sizes = np.zeros(1 << _BUCKET_BITS, np.int64)
    for file in files:
        sizes[file.entries["bucket"]] += file.entries["records"] * file.dtype.itemsize
    used = np.flatnonzero(sizes)
    starts = used[np.unique(offsets_of(sizes[used])[:-1] // _keys_at_once(), return_index=True)[1]].tolist()
    return zip(starts, [*starts[1:], len(sizes)], strict=False)


def _reduce(scan: Scan, files: Sequence[BucketFile], folder: str, buckets: tuple[int, int]) -> None:
    _write_verdicts(f"{folder}/{_name(buckets[0])}", scan.reduce(by_hash(read_buckets(files, *buckets))))


def _write_verdicts(address: str, verdicts: Records) -> None:
    write_buckets(address, verdicts, verdicts["position"] >> PARTITION_SHIFT)


class _Verdicts:
    """Where the verdicts lie, once they do."""

    folder: str | None = None

    def __init__(self) -> None:
        self.token = uuid.uuid4().hex  # Another attempt may put other verdicts in the same folder.


@lru_cache(1)
def _verdict_files(folder: str, token: str) -> list[BucketFile]:
    return _open_all(folder)


@lru_cache(4)
def _verdicts_on(folder: str, token: str, partition: int) -> tuple[Offsets, Records] | None:
    if not (files := _verdict_files(folder, token)):
        return None
    verdicts = read_buckets(files, partition, partition + 1)
    verdicts = verdicts[np.argsort(verdicts["position"], kind="stable")]
    return np.ascontiguousarray(verdicts["position"]), verdicts


class _Judge(Stage):
    needs_positions = True

    def __init__(self, scan: Scan, first_partition: int, verdicts: _Verdicts) -> None:
        self._scan = scan
        self._first = first_partition << PARTITION_SHIFT
        self._verdicts = verdicts
        self.drops_rows, self.num_proc = scan.drops_rows, scan.num_proc

    def __call__(self, batch: Batch) -> Batch:
        assert self._verdicts.folder
        positions = batch[POSITION].to_numpy() + self._first
        if not len(batch):
            return batch
        found = _verdicts_on(self._verdicts.folder, self._verdicts.token, int(positions[0]) >> PARTITION_SHIFT)
        if found is None:
            return batch
        verdicts = found[1][slice(*np.searchsorted(found[0], [positions[0], positions[-1] + 1]))]
        rows = np.searchsorted(positions, verdicts["position"])
        present = positions[rows] == verdicts["position"]  # Not in a sample.
        return self._scan.apply(batch, rows[present], verdicts[present], None)
