"""Encodes a sample of the source again, with no fast path, and compares it with what was written."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from databundle.arrays.batch import HIDDEN, LINE, POSITION, Batch, Source
from databundle.arrays.ids import Ids
from databundle.arrays.ragged import Ragged, texts_of
from databundle.arrays.tokens import Tokens
from databundle.base.errors import UsageError
from databundle.formats.row_reader import RowShard
from databundle.formats.shard import fault
from databundle.recipe import reading
from databundle.recipe.moves import Packing, Side
from databundle.recipe.partition import hold
from databundle.recipe.recipe import Cache, Recipe, recipe_of
from databundle.recipe.scans import Scanning
from databundle.recipe.steps import Stage
from databundle.run.continuing import continued
from databundle.store.manifest import VALUES, Column, Key, as_stored
from databundle.tables.bundle import DataBundle
from databundle.tables.field_stages import CopyField
from databundle.tools.pair_checks import locate_provenance
from databundle.tools.source_growths import as_scanned
from databundle.tools.stored_run import StoredPair, StoredRun

_SAMPLES = 200

Place = tuple[Source, int]


class _Sample(NamedTuple):
    pair: StoredPair
    key: Key
    document: int
    offset: int
    last: bool
    ids: Ids

    def matches(self, encoded: Ids) -> bool:
        if not len(encoded) and self.pair.record:  # It was kept for the sake of another key.
            return self.ids.tolist() in ([], [self.pair.record["promises"]["eod_id"]])
        end = self.offset + len(self.ids)
        expected = as_stored(self.key, encoded[self.offset : end])
        return (len(encoded) == end) == self.last and np.array_equal(expected, self.ids)


_POSITION_IN_INPUT = HIDDEN + "position in input"


class _KeepPositions(Stage):
    """A Scan's verdicts go by a row's position in the whole input, which its position in a sample is not."""

    needs_positions = True

    def __call__(self, batch: Batch) -> Batch:
        return batch.with_field(_POSITION_IN_INPUT, batch[POSITION])


class _RestorePositions(Stage):
    def __call__(self, batch: Batch) -> Batch:
        return batch.with_field(POSITION, batch[_POSITION_IN_INPUT])


def check_source(run: StoredRun, source: DataBundle) -> int:
    """Returns the size of the sample."""
    wanted: dict[Place, list[_Sample]] = defaultdict(list)
    assert run.manifest
    inputs = {Source(name).key for each in run.manifest["run"]["readings"] for name in each["inputs"]}
    for place, sample in _draw(run):
        # A pair from elsewhere that was merged in has no source but itself.
        if not place[0].file.endswith(".bin") or Source(place[0].file).key in inputs:
            wanted[place].append(sample)
    keys = [run.described(key) for key in {pair.key for pair in run.without_labels().pairs}]
    count = sum(sample.key is key for samples in wanted.values() for sample in samples for key in keys)
    seen, source = set(), continued(source, [run.manifest["run"]])
    for recipe in as_scanned([*map(recipe_of, source.datasets.values())], run.manifest["run"]["readings"]):
        fields = {sample.key["field"] for samples in wanted.values() for sample in samples}
        documents, names = _unmoved(recipe, fields & recipe.schema.keys())
        for batch in _encode(documents, list(wanted)):
            for row in range(len(batch)):
                seen.add(place := batch.place(row))
                wanted[place] = [s for s in wanted[place] if not s.matches(_ids(batch, s.key, names, row))]
    for (origin, line), samples in wanted.items():
        for sample in samples:
            other = "other ids" if "holds" not in sample.key else "another text"
            problem = f"gives {other}" if (origin, line) in seen else "was not found in the source"
            remedy = "The source or the tokenizer has changed since, or the shards are wrong."
            raise fault(sample.pair.dataset, sample.document, f"{origin.place(line)} {problem}. {remedy}")
    return count


def _ids(batch: Batch, key: Key, names: Mapping[str, str], row: int) -> Ids:
    if not (field := names.get(key["field"])) or field not in batch:
        return np.zeros(0)
    if "holds" in key:
        return Ragged.of_arrow(texts_of(batch[field].slice(row, 1), field)[0]).values
    return Tokens.read(replace(batch, rows=batch.rows.slice(row, 1)), field).ids


def _draw(run: StoredRun) -> Iterator[tuple[Place, _Sample]]:
    """The spans that hold evenly spaced tokens, the first and the last among them."""
    total = sum(pair.dataset.num_tokens for pair in run.pairs)
    for pair in run.pairs:
        described, size = run.described(pair.key), pair.dataset.num_tokens
        assert described
        targets = np.linspace(0, size - 1, -(-_SAMPLES * size // total) + 1).astype(np.int64)
        others = _other_columns(run, pair)
        for located in locate_provenance(pair):
            ends = located.starts + located.column("tokens")
            inside = targets[(targets >= located.starts[0]) & (targets < ends[-1])]
            for number in np.unique(np.searchsorted(ends, inside, side="right")).tolist():
                row = located.rows.slice(number, 1).to_pylist()[0]
                place = Source(row["file"], row["member"], row["unit"]), row["line"]
                span, document = (int(located.starts[number]), int(ends[number])), row["document"]
                sample = _Sample(pair, described, document, row["offset"], row["last"], pair.dataset.tokens(*span))
                yield place, sample
                for column, shard in others:
                    if column.get("follows") == described["field"]:
                        yield place, sample._replace(key=column, ids=shard.tokens(*span))
                    else:
                        yield place, _Sample(pair, column, document, 0, True, shard.row(document).copy())


def _other_columns(run: StoredRun, pair: StoredPair) -> list[tuple[Column, RowShard]]:
    """Those of ids or text. Source values may have been widened to one type."""
    if not (run.manifest and isinstance(rows := pair.dataset, RowShard)):
        return []
    columns = [column for column in run.manifest["run"]["columns"][1:] if column.get("holds") != VALUES]
    return [(column, rows.column(column["name"], np.dtype(column["dtype"]))) for column in columns]


def _unmoved(recipe: Recipe, fields: Iterable[str]) -> tuple[Recipe, dict[str, str]]:
    """The recipe up to any Pack, without the reordering that no Scan has seen, and what it calls the fields."""
    names = {name: name for name in fields}
    steps = list(recipe.steps)
    if packs := [number for number, step in enumerate(steps) if isinstance(step, Packing)]:
        if len(packs) > 1 or not all(recipe.schema[name].packed_length for name in names):
            raise UsageError("Rows that were changed after Pack cannot be traced to their source. Leave out --source.")
        for copy in (step for step in reversed(steps[packs[0] :]) if isinstance(step, CopyField)):
            names = {name: copy.field_name if known in copy.writes else known for name, known in names.items()}
        steps = steps[: packs[0]]
    scanned = max((number for number, step in enumerate(steps, 1) if isinstance(step, Scanning)), default=0)
    unmoved = replace(list(recipe.lineage())[-1 - scanned], cache=Cache())
    for step in steps[scanned:]:
        if isinstance(step, Stage | Side):
            unmoved = unmoved.then(step)
    return unmoved, names


def _encode(recipe: Recipe, places: Sequence[Place]) -> Iterator[Batch]:
    """The rows from some places. All the input is read, but only they go through the stages."""
    route, chosen, lines = reading.route_of(recipe, cached=False), set(places), [line for _, line in places]
    whole = route.as_pass()
    bare = replace(whole, stages=(_KeepPositions(),))
    plain = replace(whole, stages=(_RestorePositions(), *(stage.plain() for stage in whole.stages)))
    for batch in bare.batches():
        near = np.flatnonzero(np.isin(batch[LINE].to_numpy(), lines)).tolist()
        if rows := [row for row in near if batch.place(row) in chosen]:
            yield from replace(plain, partitions=hold([Batch(batch.rows.take(rows))])).batches(1)
