"""Encodes a sample of the source again, with no fast path, and compares it with what was written."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from databundle.arrays.batch import LINE, Batch, Source
from databundle.arrays.ids import Ids, Tokens
from databundle.formats.shard import fault
from databundle.layout.arrangement import Arrangement
from databundle.recipe.partition import HeldChunk
from databundle.recipe.stage import Stage, process
from databundle.recipe.stream import Stream
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import stream_of
from databundle.tools.pair_checks import locate_provenance
from databundle.tools.stored_run import StoredPair, StoredRun

_SAMPLES = 200

Place = tuple[Source, int]


class _Sample(NamedTuple):
    pair: StoredPair
    field: str
    document: int
    offset: int
    last: bool
    ids: Ids

    def matches(self, encoded: Ids) -> bool:
        if not len(encoded) and self.pair.record:  # It was kept for the sake of another key.
            return bool(self.ids.tolist() == [self.pair.record["promises"]["eod_id"]])
        end = self.offset + len(self.ids)
        return (len(encoded) == end) == self.last and np.array_equal(encoded[self.offset : end], self.ids)


class _KeepDamaged(Stage):
    """Lets rows with a lone surrogate through, to be repaired after the sample is drawn."""

    def __init__(self, field: str) -> None:
        self.repairs = field

    def __call__(self, batch: Batch) -> Batch:
        return batch


def check_source(run: StoredRun, source: DataBundle) -> int:
    """Returns the size of the sample."""
    wanted: dict[Place, list[_Sample]] = defaultdict(list)
    assert run.manifest
    inputs = {Source(name).key for reading in run.manifest["run"]["readings"] for name in reading["inputs"]}
    for place, sample in _draw(run):
        # A pair from elsewhere that was merged in has no source but itself.
        if not place[0].file.endswith(".bin") or Source(place[0].file).key in inputs:
            wanted[place].append(sample)
    count, seen = sum(map(len, wanted.values())), set()
    streams = {(id(s.partitions), *map(id, s.stages)): s for s in map(stream_of, source.datasets.values())}
    for batch in (batch for stream in streams.values() for batch in _encode(stream, list(wanted))):
        for row in range(len(batch)):
            seen.add(place := batch.place(row))
            wanted[place] = [sample for sample in wanted[place] if not sample.matches(_ids(batch, sample.field, row))]
    for (origin, line), samples in wanted.items():
        for sample in samples:
            problem = "gives other ids" if (origin, line) in seen else "was not found in the source"
            remedy = "The source or the tokenizer has changed since, or the shards are wrong."
            raise fault(sample.pair.dataset, sample.document, f"{origin.place(line)} {problem}. {remedy}")
    return count


def _ids(batch: Batch, field: str, row: int) -> Ids:
    return Tokens.read(replace(batch, rows=batch.rows.slice(row, 1)), field).ids if field in batch else np.zeros(0)


def _draw(run: StoredRun) -> Iterator[tuple[Place, _Sample]]:
    """The spans that hold evenly spaced tokens, the first and the last among them."""
    total = sum(pair.dataset.num_tokens for pair in run.pairs)
    for pair in run.pairs:
        described, size = run.described(pair.key), pair.dataset.num_tokens
        assert described
        targets = np.linspace(0, size - 1, -(-_SAMPLES * size // total) + 1).astype(np.int64)
        for located in locate_provenance(pair):
            ends = located.starts + located.column("tokens")
            inside = targets[(targets >= located.starts[0]) & (targets < ends[-1])]
            for number in np.unique(np.searchsorted(ends, inside, side="right")).tolist():
                row = located.rows.slice(number, 1).to_pylist()[0]
                ids = pair.dataset.tokens(int(located.starts[number]), int(ends[number]))
                sample = _Sample(pair, described["field"], row["document"], row["offset"], row["last"], ids)
                yield (Source(row["file"], row["member"], row["unit"]), row["line"]), sample


def _encode(stream: Stream, places: Sequence[Place]) -> Iterator[Batch]:
    keepers = tuple(_KeepDamaged(stage.repairs) for stage in stream.stages if stage.repairs)
    plain, chosen = [stage.plain() for stage in stream.stages], set(places)
    lines = [line for _, line in places]
    for batch in replace(stream, stages=keepers, arrangement=Arrangement()).unarranged():
        near = np.flatnonzero(np.isin(batch[LINE].to_numpy(), lines)).tolist()
        if rows := [row for row in near if batch.place(row) in chosen]:
            yield process(HeldChunk(replace(batch, rows=batch.rows.take(rows), bad=())), plain, skip_bad=True)
