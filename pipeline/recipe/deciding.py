"""From the keys of a Scan to its verdicts, in four phases: reduce, conclude, find places, and store.

Each task leaves files that depend on the input alone, and then a note, so any of them may be repeated or skipped.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from databundle.base import storage
from databundle.execution.executor import Executor
from databundle.recipe.buckets import BucketFile, bucket_ranges, bytes_at_once, each_once, once
from databundle.recipe.key_sets import VERSION, Index, KeyFile, KeySet, PlaceFile, shifts
from databundle.recipe.keys import by_hash, firsts, joined
from databundle.recipe.passes import PARTITION_SHIFT
from databundle.recipe.places import Stretch, Stretches, redirected, write_runs
from databundle.recipe.steps import Records, Scan, StoredAs
from databundle.recipe.verdicts import Verdicts

_LOOKUPS_PER_SORT = 8  # Looking through stored keys is about so many times as quick as reducing new ones.
_INDEX = "stored/index.json"
_UNPLACED = ".unplaced"


class Deciding:
    """Its methods are the tasks. With `stored`, the keys are also put in the form that a run keeps."""

    def __init__(
        self, scan: Scan, folder: str, own: Sequence[Stretch], earlier: Sequence[KeySet], stored: StoredAs | None
    ) -> None:
        self._scan, self._folder, self._stored = scan, folder, stored
        self._concludes = type(scan).conclude is not Scan.conclude
        self._earlier = [(each, shift << PARTITION_SHIFT) for each, shift in zip(earlier, shifts(earlier), strict=True)]
        old = [Stretch(start + shift, at, 0, shift) for each, shift in self._earlier for start, at in each.places()]
        self._stretches = Stretches([*old, *own])
        self._own = range(len(old), len(old) + len(own))

    def decide(self, executor: Executor, keys: Sequence[BucketFile], buckets: int, partitions: int) -> dict[str, Any]:
        """What is needed to find the verdicts and the keys to keep, as JSON."""
        folder, stretches = self._folder, self._stretches
        earlier_bytes = sum(file["file"]["size"] for each, _ in self._earlier for file in each.index["keys"])
        ranges = bucket_ranges(folder, keys, buckets, earlier_bytes // _LOOKUPS_PER_SORT)
        reduced = list(each_once(executor, f"{folder}/reduced", partial(self._reduce, keys), ranges))
        files = [BucketFile(*file) for several, _ in reduced for file in several]
        if self._concludes and files:
            files = [BucketFile(*file) for file in once(f"{folder}/concluded.done", partial(self._conclude, files))]
        if files and files[0].name.endswith(_UNPLACED):
            ranges = bucket_ranges(folder, files, len(stretches.all))
            placed = each_once(executor, f"{folder}/placed", partial(self._find_places, files), ranges)
            files = [BucketFile(*file) for several in placed for file in several]
        decided: dict[str, Any] = {"starts": stretches.starts.tolist(), "verdicts": files}
        if self._stored:
            kept = dict(stored for _, stored in reduced if stored)
            places = dict(each_once(executor, f"{folder}/stored", partial(self._store_places, files), self._own))
            index = Index(
                version=VERSION,
                settings=self._stored.settings,
                fields=list(self._scan.reads),
                kind=keys[0].kind if keys else None,
                partitions=partitions,
                keys=list(kept.values()),
                places=list(places.values()),
            )
            record = storage.put(f"{folder}/{_INDEX}", json.dumps(index).encode())
            decided["stored"] = {"index": index, "record": record, "names": [_INDEX, *kept, *places]}
        return decided

    def _reduce(self, files: Sequence[BucketFile], buckets: tuple[int, int]) -> tuple[list[BucketFile], Any]:
        """One hash may have any number of keys. Where only the first of equal keys counts, they come in portions."""
        written: list[BucketFile | None] = []
        pending: list[Records] = []
        stored, held, room = self._scan.stored, 0, 2 * bytes_at_once()
        for file in files:
            pending.append(file.records(self._folder, *buckets))
            held += pending[-1].nbytes
            if held and (file is files[-1] or (stored and held > room)):
                keys, pending, held = joined(pending), [], 0
                keys = self._with_earlier(by_hash(keys))
                written.append(self._write_findings(f"reduced/{buckets[0]}-{len(written)}", self._scan.reduce(keys)))
                if stored:
                    is_first = firsts(keys, stored.identity) == np.arange(len(keys))
                    pending = [keys.compress(is_first & (keys["position"] >= 0))]
                    room = max(room, pending[0].nbytes)
                del keys
        return list(filter(None, written)), self._stored and self._store_keys(f"stored/{buckets[0]}.keys", pending[0])

    def _with_earlier(self, keys: Records) -> Records:
        old = [found for each, shift in self._earlier for found in each.meeting(keys, shift) if len(found)]
        return by_hash(joined([*old, keys])) if old else keys

    def _write_findings(self, name: str, found: Records) -> BucketFile | None:
        if not len(found):
            return None
        if not self._concludes:
            return self._write(name, found)
        return BucketFile.write(self._folder, name, found.dtype, 0, [np.ascontiguousarray(found).view(np.uint8).data])

    def _conclude(self, files: Sequence[BucketFile]) -> list[BucketFile]:
        verdicts = self._scan.conclude(file.records(self._folder, 0, 1) for file in files)
        return list(filter(None, (self._write(f"concluded/{number}", each) for number, each in enumerate(verdicts))))

    def _write(self, name: str, verdicts: Records) -> BucketFile | None:
        """Verdicts that name a copy go to the stretch of that copy first, to learn its place."""
        if not len(verdicts := verdicts.compress(verdicts["position"] >= 0)):
            return None
        if "kept" in (verdicts.dtype.names or ()):
            numbers = self._stretches.numbers(verdicts["kept"])
            return BucketFile.of_records(self._folder, name + _UNPLACED, verdicts, numbers)
        return Verdicts(verdicts, None).write(self._folder, name, self._stretches.numbers(verdicts["position"]))

    def _find_places(self, files: Sequence[BucketFile], stretches: tuple[int, int]) -> list[BucketFile]:
        """A single row may be the copy that stays for any number of others, so they are taken in portions."""
        written: list[BucketFile] = []
        pending: list[Records] = []
        held = 0
        for file in files:
            pending.append(file.records(self._folder, *stretches))
            held += pending[-1].nbytes
            if held > bytes_at_once() // 2 or (held and file is files[-1]):
                records, pending, held = joined(pending), [], 0
                verdicts = Verdicts(records, self._stretches.places(records["kept"]))
                name = f"placed/{stretches[0]}-{len(written)}"
                written.append(verdicts.write(self._folder, name, self._stretches.numbers(records["position"])))
        return written

    def _store_keys(self, name: str, keys: Records) -> tuple[str, KeyFile] | None:
        if not len(keys):
            return None
        lowest, highest = keys["hash"][[0, -1]].tolist()
        return name, KeyFile(file=storage.put(f"{self._folder}/{name}", keys.tobytes()), lowest=lowest, highest=highest)

    def _store_places(self, files: Sequence[BucketFile], number: int) -> tuple[str, PlaceFile]:
        """A row that gave way to a cluster still has keys of its own, which must lead to the copy that stayed."""
        stretch, name = self._stretches.all[number], f"stored/{number}.places"
        runs = stretch.runs()
        if self._concludes and (verdicts := Verdicts.read(self._folder, files, number)) and verdicts.matches:
            runs = redirected(runs, verdicts.records["position"], verdicts.matches)
        return name, PlaceFile(file=write_runs(f"{self._folder}/{name}", runs), start=stretch.start)
