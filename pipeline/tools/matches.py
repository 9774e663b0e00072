"""What a finished run's dropped documents matched: the largest clusters, the copies that stayed, benchmarks' items."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from databundle.arrays.batch import Source
from databundle.arrays.drops import CONTAMINATED
from databundle.arrays.ids import Ids, Offsets
from databundle.base.errors import DataBundleError
from databundle.store.benchmarks import steps_named
from databundle.store.dropped import DROPPED_LIST, MATCH, count_hits, read_list
from databundle.tools.dropped import losses_in
from databundle.tools.inspection import decode
from databundle.tools.pair_checks import locate_provenance
from databundle.tools.stored_run import StoredRun

Place = tuple[Source, int]

_COUNTERS = 1 << 18


class Cluster(NamedTuple):
    kept: Place
    dropped: int


class Clusters(NamedTuple):
    largest: list[Cluster]
    unseen: int  # One that lost at most this many documents may have been overlooked.


def listed(run: StoredRun, columns: Sequence[str], first_group: int = 0) -> Iterator[pa.Table]:
    if run.manifest and DROPPED_LIST in run.manifest["sidecars"]:
        yield from read_list(run.places.sidecar(DROPPED_LIST), first_group, columns)


def item_hits(run: StoredRun) -> Counter[Place]:
    hits: Counter[Place] = Counter()
    if loss := losses_in(run).get(CONTAMINATED):
        for rows in listed(run, ["reason", *MATCH, "also_matched"], loss.get("first_group", 0)):
            hits.update(count_hits(rows))
    return hits


def largest_clusters(run: StoredRun, count: int, counters: int = _COUNTERS) -> Clusters:
    """In bounded memory: Misra and Gries's summary finds the candidates, and a second reading counts them exactly."""
    keys, sizes, unseen = np.zeros(0, np.uint64), np.zeros(0, np.int64), 0
    for _, found in _kept_copies(run):
        keys, indexes = np.unique(np.concatenate([keys, found]), return_inverse=True)
        sizes = np.bincount(indexes, np.concatenate([sizes, np.ones_like(found, np.int64)])).astype(np.int64)
        if len(keys) > counters:
            cut = int(np.partition(sizes, -counters - 1)[-counters - 1])
            keys, sizes, unseen = keys[sizes > cut], sizes[sizes > cut] - cut, unseen + cut
    if unseen and len(keys):
        sizes = sum((_occurrences(keys, found) for _, found in _kept_copies(run)), np.zeros_like(sizes))
    top = np.argsort(-sizes, kind="stable")[:count]
    wanted, clusters = dict(zip(keys[top].tolist(), sizes[top].tolist(), strict=True)), []
    for rows, found in _kept_copies(run) if wanted else ():
        for key in keys[top][np.isin(keys[top], found)].tolist():
            if key in wanted:
                file, member, unit, line = (rows[name][int(np.argmax(found == key))].as_py() for name in MATCH)
                clusters.append(Cluster((Source(file, member, unit), line), wanted.pop(key)))
        if not wanted:
            break
    return Clusters(sorted(clusters, key=lambda each: (-each.dropped, each.kept)), unseen)


def _occurrences(keys: Ids, found: Ids) -> Offsets:
    indexes = np.searchsorted(keys, found).clip(max=len(keys) - 1)
    return np.bincount(indexes[keys[indexes] == found], minlength=len(keys))


def _kept_copies(run: StoredRun) -> Iterator[tuple[pa.Table, Ids]]:
    """The rows that name a kept copy, and a 64-bit key for its place."""
    for rows in listed(run, ["reason", *MATCH]):
        rows = rows.filter(pc.and_(pc.is_valid(rows["match_line"]), pc.not_equal(rows["reason"], CONTAMINATED)))
        if len(rows):
            keys = rows["match_line"].to_numpy().astype(np.uint64)
            for seed, name in enumerate(("match_file", "match_member")):
                column = rows[name].unify_dictionaries().combine_chunks()
                hashes = [xxhash.xxh3_64_intdigest(each.encode(), seed) for each in column.dictionary.to_pylist()]
                keys += np.array(hashes, np.uint64)[column.indices.to_numpy()]
            yield rows, keys


def with_earlier(run: StoredRun) -> list[StoredRun]:
    """The run, and those that it was deduplicated against, as far as they are still there."""
    assert run.manifest
    steps = steps_named(run.manifest, "Deduplicate")
    runs = [run]
    for prefix in dict.fromkeys(each for step in steps for each in step["arguments"].get("against") or ()):
        with contextlib.suppress(DataBundleError):
            runs.append(StoredRun.open(prefix))
    return [each for each in runs if each.manifest]


def written_texts(
    runs: Sequence[StoredRun], places: Collection[Place], tokens: int, seconds: float = math.inf
) -> dict[Place, str]:
    """How the documents from these places begin, decoded from the shards. They need no source."""
    found: dict[Place, str] = {}
    deadline, lines = time.monotonic() + seconds, [line for _, line in places]
    for run in runs:
        for pair in (pair for pair in run.pairs if pair.key == run.pairs[0].key):
            with contextlib.suppress(DataBundleError):  # The place alone is still worth showing.
                for located in locate_provenance(pair):
                    if len(found) == len(places) or time.monotonic() > deadline:
                        return found
                    near = np.flatnonzero(np.isin(located.column("line"), lines) & (located.column("offset") == 0))
                    for row, start in zip(located.rows.take(near).to_pylist(), located.starts[near], strict=True):
                        place = Source(row["file"], row["member"], row["unit"]), row["line"]
                        if place in places and place not in found and (vocabulary := run.vocabulary(pair.key)):
                            ids = pair.dataset.tokens(int(start), int(start) + min(row["tokens"], tokens))
                            promises = pair.record["promises"] if pair.record else None
                            added = [promises["eod_id"], promises["pad_id"]] if promises else []
                            found[place] = decode(vocabulary, ids[~np.isin(ids, [i for i in added if i is not None])])
    return found
