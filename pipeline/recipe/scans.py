"""A Scan in a recipe, and its decision: keys go to disk in buckets, and come back as verdicts."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import xxhash

from databundle.arrays.ids import offsets_of
from databundle.arrays.schema import Schema
from databundle.base import storage
from databundle.base.settings import batch_bytes
from databundle.base.storage import FileRecord
from databundle.execution.choice import Needs, choose
from databundle.execution.executor import Executor
from databundle.execution.ray_cluster import Cluster
from databundle.recipe.buckets import note, noted, once
from databundle.recipe.deciding import Deciding
from databundle.recipe.key_pass import Advance, KeyPass
from databundle.recipe.key_sets import KeySet, check_file, files_of, key_sets, stem_of
from databundle.recipe.recipe import Recipe
from databundle.recipe.routes import Route
from databundle.recipe.steps import Description, Scan, Step
from databundle.recipe.verdicts import DECIDED, Judge, Whereabouts

_FEWEST_BUCKET_BITS, _MOST_BUCKET_BITS = 10, 16
_BUCKETS_PER_BATCH = 32  # The keys of short texts may be many times the size of their compressed file.

Earlier = Mapping[str, Sequence[KeySet]]  # The keys of finished runs, by their prefixes.


@dataclass(eq=False)
class Survey:
    """One Scan over several recipes, as if the rows of each followed those of the one before."""

    scan: Scan
    inputs: Sequence[Recipe]
    earlier: Earlier = field(default_factory=dict)
    decision: Decision | None = None  # A cache, for those who read rows.

    @property
    def key_sets(self) -> list[KeySet]:
        return [each for sets in self.earlier.values() for each in sets]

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
        if described is not None and self.survey.earlier:
            arguments = {**described["arguments"], "against": list(self.survey.earlier)}
            described = {
                **described,
                "arguments": arguments,
                "against_keys": [each.checksum for each in self.survey.key_sets],
            }
        if described is None or len(inputs) == 1:
            return described
        others = [each for number, each in enumerate(inputs) if number != self.index]
        if inputs[self.index].is_repeatable and not all(each.is_repeatable for each in others):
            return None
        return {**described, "over": self.survey.fingerprint(), "inputs": len(inputs), "index": self.index}


def scanned(scan: Scan, recipes: Sequence[Recipe], earlier: Earlier | None = None) -> list[Recipe]:
    survey = Survey(scan, tuple(recipes), earlier or {})
    return [recipe.then(Scanning(survey, index)) for index, recipe in enumerate(recipes)]


class Decision:
    """The verdicts of a Scan on some routes. A row's position counts the partitions of all the routes before it."""

    def __init__(self, scan: Scan, routes: Sequence[Route], earlier: Sequence[KeySet] = ()) -> None:
        self._scan = scan
        self._routes = routes
        self._earlier = list(earlier)
        self._firsts = offsets_of([len(route.partitions) for route in routes]).tolist()
        self._verdicts = Whereabouts()

    @property
    def is_taken(self) -> bool:
        return self._verdicts.folder is not None

    @property
    def owner(self) -> object:
        """Its folder is needed for as long as this lives."""
        return self._verdicts

    @property
    def stored_bytes(self) -> int:
        return sum(partition.stored_bytes for route in self._routes for partition in route.partitions)

    def route(self, index: int) -> Route:
        return self._routes[index].then(Judge(self._scan, self._firsts[index], self._verdicts))

    def against(self, files: Mapping[str, FileRecord], number: int) -> None:
        """Also meet the keys that the decision of this number left among the files of a run that is to grow."""
        if self._scan.stored:
            self._earlier += key_sets(files, self._scan, "the finished run", number)

    def check_earlier(self, folder: str, workers: int | None, cluster: Cluster | None = None) -> None:
        if files := [file for each in self._earlier for file in each.files.items()]:
            once(f"{folder}/checked.done", lambda: len([*self._executor(workers, cluster).map(check_file, files)]))

    def take(
        self,
        folder: str,
        workers: int | None,
        cluster: Cluster | None = None,
        progress: Advance = lambda _: None,
        *,
        store: bool = True,
    ) -> None:
        """Do what `folder` does not show to be done. `progress` is called with stored bytes."""
        if not storage.exists(f"{folder}/{DECIDED}"):
            self.check_earlier(folder, workers, cluster)
            wanted = _BUCKETS_PER_BATCH * self.stored_bytes // batch_bytes()
            bits = min(max(wanted.bit_length(), _FEWEST_BUCKET_BITS), _MOST_BUCKET_BITS)
            written = [
                each
                for route, first in zip(self._routes, self._firsts, strict=False)
                for each in KeyPass(folder, first, bits).run(self._scan, route, workers, cluster, progress)
            ]
            stretches, keys = [stretch for stretch, _ in written], [file for _, file in written if file]
            deciding = Deciding(self._scan, folder, stretches, self._earlier, self._scan.stored if store else None)
            decided = deciding.decide(self._executor(workers, cluster), keys, 1 << bits, self._firsts[-1])
            note(f"{folder}/{DECIDED}", decided)
        self._verdicts.folder = folder

    def stored_keys(self, growth: int, number: int) -> dict[str, tuple[str, FileRecord]]:
        """The files that a run keeps, by their names in its .meta folder: where each is now, and its record."""
        if not self._scan.stored:
            return {}
        stored, stem = noted(f"{self._verdicts.folder}/{DECIDED}")["stored"], stem_of(growth, number, self._scan.stored)
        records = {f"{stem}.json": stored["record"], **files_of(stem, stored["index"])}
        addresses = (f"{self._verdicts.folder}/{name}" for name in stored["names"])
        return dict(zip(records, zip(addresses, records.values(), strict=True), strict=True))

    def _executor(self, workers: int | None, cluster: Cluster | None) -> Executor:
        return choose(self._scan.num_proc if workers is None else workers, Needs(self._scan.holds_gil), cluster)
