"""From the drops in a run's parts to its list of dropped documents, and the warnings that follow from it."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.batch import BadRecord
from databundle.arrays.drops import PLACES, Cause, Drops
from databundle.arrays.ids import offsets_of
from databundle.base.errors import UnsoundWorkError
from databundle.base.terminal import printable
from databundle.run.summary import inspect_command
from databundle.store.commit import Staged, StagedFile
from databundle.store.dropped import ROWS_PER_GROUP, SCHEMA, ListWriter, Loss, documents_in
from databundle.store.manifest import KeyCounts, dropped_records
from databundle.store.provenance import read_provenance

_SOURCE_KEY = r"(?s)^(?P<file>[^\x00]*)\x00(?P<member>.*)\x00(?P<unit>[^\x00]*)$"
_BEFORE_ALL_READINGS = -(1 << 30)
_BATCHES_PER_GROUP = 4096
_ENOUGH_DOCUMENTS = 10  # Of fewer, a share says little.
_NAMED = 3


def drops_of_bad(records: Sequence[BadRecord]) -> Iterator[Drops]:
    for reason, group in groupby(sorted(records, key=lambda each: each.reason), lambda each: each.reason):
        keys, lines = zip(*((record.source.key, record.line) for record in group), strict=True)
        sources, unknown = pa.array(keys, pa.string()).dictionary_encode(), np.zeros(len(lines), np.int64)
        yield Drops.of(Cause(reason, reading=_BEFORE_ALL_READINGS), sources, np.array(lines), unknown, unknown)


class DroppedList:
    """Writes the list in `folder`, a row group at a time."""

    def __init__(self, drops: Iterable[Drops], counts: Mapping[str, KeyCounts], folder: str) -> None:
        self._by_file: dict[Cause, Counter[str]] = defaultdict(Counter)
        address = f"{folder}/{uuid.uuid4().hex}.dropped"
        with ListWriter(address) as writer:
            for causes, places in _groups(drops):
                writer.add_group(self._rows(causes, places))
            first = {cause.reason: cause for cause in sorted(self._by_file, key=lambda c: c.order, reverse=True)}
            counted = dropped_records(counts)
            order = sorted(counted, key=lambda reason: (first[reason].order if reason in first else (), reason))
            losses, record = writer.finish({reason: counted[reason] for reason in order})
        for reason, loss in losses.items():
            if reason in first and first[reason].field:
                loss["field"] = first[reason].field
        self.losses: dict[str, Loss] = losses
        self.file = StagedFile(address, record) if record else None

    def _rows(self, causes: Sequence[Cause], places: Sequence[pa.RecordBatch]) -> pa.Table:
        own = pa.Table.from_batches([each.select(PLACES.names) for each in places], PLACES)
        (rows,) = own.unify_dictionaries().combine_chunks().to_batches()
        distinct = {cause: number for number, cause in enumerate(dict.fromkeys(causes))}
        numbers = np.repeat([distinct[cause] for cause in causes], list(map(len, places)))
        reasons = pa.array([cause.reason for cause in distinct], pa.string()).dictionary_encode().take(numbers)
        names = _names(rows["source"])
        files, listed = names[0].dictionary.to_pylist(), list(distinct)
        pairs, counts = np.unique(numbers * len(files) + names[0].indices.to_numpy(), return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            self._by_file[listed[pair // len(files)]][files[pair % len(files)]] += count
        return pa.Table.from_arrays([reasons, *names, *rows.columns[1:], *_match_columns(places)], schema=SCHEMA)

    def refuse_if_filtered_away(self, counts: Mapping[str, KeyCounts]) -> None:
        causes = [cause for cause in self._by_file if cause.filter]
        if causes and not any(each["written"] for each in counts.values()):
            ranked = sorted(self.losses.items(), key=lambda item: -documents_in(item[1]))[:_NAMED]
            reasons = ", ".join(f"{reason} ({documents_in(loss):,})" for reason, loss in ranked)
            hint = max(causes, key=lambda cause: self._by_file[cause].total()).hint
            remedy = f"{hint} Loosen the filters, or check the input.".lstrip()
            raise UnsoundWorkError(f"No documents are left after filtering. The main reasons: {reasons}. {remedy}")

    def warnings(self, staged: Sequence[Staged], prefix: str) -> list[str]:
        """One for each filter that drops most of what reaches it from some file."""
        if not any(cause.filter for cause in self._by_file):
            return []
        steps: dict[tuple[int, int, str, str], Counter[str]] = defaultdict(Counter)
        for cause, files in self._by_file.items():
            steps[cause.reading, cause.stage, cause.filter, cause.hint].update(files)
        reached, found = _written_by_file(staged), []
        for (_, _, name, hint), dropped in sorted(steps.items(), reverse=True):
            reached.update(dropped)
            if name and (emptied := _mostly_dropped(dropped, reached)):
                more = f" and {len(emptied) - _NAMED:,} more" * (len(emptied) > _NAMED)
                remedy = f"{hint} `{inspect_command(prefix)} --dropped` shows why.".lstrip()
                found.append(printable(f"{name} dropped most of {', '.join(emptied[:_NAMED])}{more}. {remedy}"))
        return found[::-1]


def _names(sources: pa.DictionaryArray) -> list[pa.DictionaryArray]:
    """The file, the member and the unit of each."""
    parts = pc.extract_regex(sources.dictionary, _SOURCE_KEY).flatten()
    return [part.dictionary_encode().take(sources.indices) for part in parts]


def _match_columns(places: Sequence[pa.RecordBatch]) -> list[pa.Array]:
    matched = [each["matches"] for each in places if "matches" in each.schema.names]
    if not matched:
        return [pa.nulls(sum(map(len, places)), field.type) for field in list(SCHEMA)[-5:]]
    counts = np.concatenate(
        [
            each["matches"].value_lengths().to_numpy() if "matches" in each.schema.names else np.zeros(len(each), int)
            for each in places
        ]
    )
    sources, lines = (pa.chunked_array([each.flatten().field(n) for each in matched]) for n in ("source", "line"))
    columns = [*_names(sources.unify_dictionaries().combine_chunks()), lines.combine_chunks()]
    starts = offsets_of(counts)[:-1]
    firsts, others = pa.array(starts, mask=counts == 0), np.delete(np.arange(len(lines)), starts[counts > 0])
    kind = SCHEMA.field("also_matched").type
    parts = [column.take(others).cast(part.type) for column, part in zip(columns, kind.value_type, strict=True)]
    also = pa.ListArray.from_arrays(
        pa.array(offsets_of(np.maximum(counts - 1, 0)), pa.int32()),
        pa.StructArray.from_arrays(parts, fields=list(kind.value_type)),
        type=kind,
        mask=pa.array(counts < 2),
    )
    return [*(column.take(firsts) for column in columns), also]


def _groups(drops: Iterable[Drops]) -> Iterator[tuple[list[Cause], list[pa.RecordBatch]]]:
    causes: list[Cause] = []
    places: list[pa.RecordBatch] = []
    rows = 0
    for each in drops:
        causes.append(each.cause)
        places.append(each.places())
        matches = len(places[-1]["matches"].values) if "matches" in places[-1].schema.names else 0
        if (rows := rows + max(len(places[-1]), matches)) >= ROWS_PER_GROUP or len(places) == _BATCHES_PER_GROUP:
            yield causes, places
            causes, places, rows = [], [], 0
    if places:
        yield causes, places


def _written_by_file(staged: Sequence[Staged]) -> Counter[str]:
    written: Counter[str] = Counter()
    for each in staged:
        for rows in read_provenance(each.provenance) if each.pair["key"] == staged[0].pair["key"] else ():
            files, counts = rows["file"].filter(rows["last"]).value_counts().flatten()
            written.update(dict(zip(files.to_pylist(), counts.to_pylist(), strict=True)))
    return written


def _mostly_dropped(dropped: Counter[str], reached: Counter[str]) -> list[str]:
    """The files with their figures, the greatest loss first. Files of few documents are judged together."""
    small = {file for file, count in reached.items() if count < _ENOUGH_DOCUMENTS}
    shares = [
        (count, reached[file], file or "the data in memory") for file, count in dropped.items() if file not in small
    ]
    among_small = sum(reached[file] for file in small)
    if among_small >= _ENOUGH_DOCUMENTS or len(small) == len(reached):
        name = f"{len(small):,} small files" if len(small) > 1 else min(small) or "the data in memory"
        shares.append((sum(dropped[file] for file in small), among_small, name))
    ranked = sorted(shares, reverse=True)
    return [f"{name} ({lost:,} of {total:,} documents)" for lost, total, name in ranked if 2 * lost > total]
