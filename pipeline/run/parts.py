"""Parts: the tokens of a stretch of input, written once, and the checkpoint that vouches for them.

A part is a file of one JSON line and then, for each batch and key, an Arrow table of spans. It is written only
after the ids that it points to are durable, so whatever part exists can be trusted.
"""

from __future__ import annotations

import contextlib
import json
import re
import uuid
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import DROPPED, LINE, SOURCE, BadRecord, Batch, Counts, Source, read_rows
from databundle.arrays.ids import Fate, Tokens, offsets_of
from databundle.arrays.ragged import Mask
from databundle.base import storage
from databundle.base.addresses import is_remote, redact
from databundle.base.errors import InputError, RowError
from databundle.base.settings import partition_bytes
from databundle.base.storage import FileRecord, Sink
from databundle.execution.local import ordered_map
from databundle.layout.arrangement import SIDE
from databundle.layout.spans import Opens, Spans, final_fates, id_sums, make_spans, spans_of
from databundle.layout.token_file import gather
from databundle.recipe.rearranged import EMPTY
from databundle.recipe.stage import Stage
from databundle.recipe.stream import Done, Stream, too_many_errors
from databundle.store.manifest import Key

WRITTEN = "written"  # Counted for each side of a split, as "written 0".
# The reason for several keys. A run of several that gives EMPTY dropped records key by key, and has shifted pairs.
ALL_EMPTY = DROPPED + "empty in every key"
_KEPT_EMPTY = "empty, but kept for the other keys"

_REQUESTS_AT_ONCE = 16
_NAME = re.compile(r"(\d+)-(\d+)-(\d+|end)\.part")
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class Flatten(Stage):
    """The last stage: checks the ids, and reduces a batch to one row with each key's ids and spans."""

    def __init__(self, keys: Sequence[Key], eod_ids: Sequence[int | None]) -> None:
        self._keys = keys
        self._eod_ids = eod_ids

    def __call__(self, batch: Batch) -> Batch:
        columns = {}
        fields = [_tokens_of(batch, key) for key in self._keys]
        kept = np.any([final_fates(tokens) != Fate.DROP for tokens in fields], axis=0)
        reason = EMPTY if len(fields) == 1 else ALL_EMPTY
        for number, (key, tokens) in enumerate(zip(self._keys, fields, strict=True)):
            if (empty := kept & (final_fates(tokens) == Fate.DROP)).any():
                tokens = _kept_though_empty(tokens, empty, self._eod_ids[number])
                batch = batch.counted(_KEPT_EMPTY, empty.sum(), key["field"])
            spans, owners = spans_of(tokens, empty)
            starts, ids = spans.pop("start"), tokens.ids
            if spans["length"].sum() < len(ids):
                ids = gather(ids, starts, spans["length"])
            ids = ids.astype(key["dtype"], copy=False)
            spans["id_sum"] = id_sums(ids, spans["length"])
            places = {"source": batch[SOURCE], "line": batch[LINE]} | ({"side": batch[SIDE]} if SIDE in batch else {})
            table = pa.RecordBatch.from_pydict(spans | {name: column.take(owners) for name, column in places.items()})
            columns[f"ids{number}"] = pa.LargeListArray.from_arrays(offsets_of([len(ids)]), ids)
            columns[f"spans{number}"] = pa.array([_serialized(table)], pa.large_binary())
            batch = batch.counted(reason, (spans["opens"] == Opens.DROPPED_DOCUMENT).sum(), key["field"])
            written = owners[(spans["opens"] == Opens.DOCUMENT) | (spans["opens"] == Opens.HOLLOW_DOCUMENT)]
            sides = np.bincount(batch[SIDE].to_numpy()[written]) if SIDE in batch else [len(written)]
            for side, count in enumerate(sides):
                batch = batch.counted(f"{WRITTEN} {side}", count, key["field"])
        return replace(batch, rows=pa.RecordBatch.from_pydict(columns))


def _tokens_of(batch: Batch, key: Key) -> Tokens:
    if key["field"] not in batch and len(batch):
        raise RowError(0, InputError(f"The field {key['field']!r} is missing from here on."))
    tokens = Tokens.read(batch if len(batch) else batch.with_field(key["field"], pa.nulls(0)), key["field"])
    _check_range(tokens, key)
    return tokens


def _kept_though_empty(tokens: Tokens, rows: Mask, eod_id: int | None) -> Tokens:
    """Give each of the rows a sequence, as trainers match the pairs of several keys by position."""
    if tokens.documents is None:
        return tokens
    lacking = rows & (np.diff(tokens.documents) == 0)
    lengths = np.insert(np.diff(tokens.offsets), tokens.documents[:-1][lacking], eod_id is not None)
    ids = tokens.ids if eod_id is None else np.insert(tokens.ids, tokens.row_offsets[:-1][lacking], eod_id)
    return replace(tokens, ids=ids, offsets=offsets_of(lengths), documents=tokens.documents + offsets_of(lacking))


def _check_range(tokens: Tokens, key: Key) -> None:
    ids, limit = tokens.ids, key["vocab_size"] or np.iinfo(key["dtype"]).max + 1
    if len(ids) and (int(ids.max()) >= limit or (ids.dtype.kind == "i" and ids.min() < 0)):
        position = int(np.argmax((ids >= limit) | (ids < 0)))
        problem = f"{key['field']!r} holds the id {ids[position]}, but the vocabulary has ids 0 to {limit - 1}."
        raise RowError(tokens.row_at(position), InputError(f"{problem} Mend the ids, or use their own vocabulary."))


def _serialized(table: pa.RecordBatch) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=_COMPRESSED) as writer:
        writer.write_batch(table)
    return bytes(sink.getvalue().to_pybytes())


def damaged(address: str) -> InputError:
    work = redact(address.rpartition(".meta/work/")[0]) + ".meta/work"
    return InputError(f"{redact(address)} has changed since its checkpoint. Delete {work} to start afresh.")


class Stretch(NamedTuple):
    """Where one key's ids of one part lie."""

    file: str
    start: int  # In bytes.
    so_far: FileRecord  # The file up to the end of this stretch.


@dataclass
class Part:
    partition: int
    first_chunk: int
    next_chunk: int | None = None  # None if it ends its partition.
    lines_read: int = 0
    stored_bytes: int = 0
    counts: Counts = field(default_factory=Counter)
    bad: list[BadRecord] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)
    table_sizes: list[int] = field(default_factory=list)
    lines_before: int = 0  # Known only once all earlier parts are.

    @property
    def name(self) -> str:
        return f"{self.partition:08d}-{self.first_chunk:08d}-{self.next_chunk or 'end'}.part"

    def header(self) -> bytes:
        return json.dumps({**vars(self), "counts": [[*key, n] for key, n in self.counts.items()]}).encode() + b"\n"

    @classmethod
    def read(cls, address: str) -> Part:
        with storage.reading(address) as file, storage.explained(address, "read"):
            line = file.readline()
        try:
            part = cls(**(header := json.loads(line)))
        except ValueError:
            raise damaged(address) from None
        part.counts = Counter({(field_name, what): n for field_name, what, n in header["counts"]})
        part.bad = [BadRecord(Source(*source), *rest) for source, *rest in header["bad"]]
        part.stretches = [Stretch(*stretch) for stretch in header["stretches"]]
        return part


@dataclass(frozen=True)
class Parts:
    """The parts of one reading, and their token files."""

    folder: str
    read_again: bool = True  # Whether the output is assembled from the token files, and is not just their new name.

    def survey(self) -> tuple[list[str], dict[int, int | None]]:
        """The parts that join up, in order; and for each partition begun, its next chunk, or None if it is done."""
        names: list[str] = []
        reached: dict[int, int | None] = {}
        for match in filter(None, map(_NAME.fullmatch, storage.names_in(self.folder))):
            if reached.get(int(match[1]), 0) == int(match[2]):
                reached[int(match[1])] = None if match[3] == "end" else int(match[3])
                names.append(match[0])
        return names, reached

    def remaining(self, partition_count: int) -> dict[int, int]:
        """For each unfinished partition, the chunk to go on from."""
        reached = self.survey()[1]
        return {number: start for number in range(partition_count) if (start := reached.get(number, 0)) is not None}

    def read(self, partitions: Container[int] | None = None) -> list[Part]:
        names = [name for name in self.survey()[0] if partitions is None or int(name.split("-")[0]) in partitions]
        addresses = [f"{self.folder}/{name}" for name in names]
        return list(ordered_map(Part.read, addresses, self._readers))

    def remove(self, is_unsound: Callable[[Part], bool]) -> None:
        """Remove some parts, with those that follow them in their partition, so that this work is done again."""
        spoilt: set[int] = set()
        doomed = []
        for part in self.read():
            if part.partition in spoilt or is_unsound(part):
                spoilt.add(part.partition)
                doomed.append(part)
        for part in reversed(doomed):
            storage.remove(f"{self.folder}/{part.name}")

    @property
    def _readers(self) -> int:
        return _REQUESTS_AT_ONCE if is_remote(self.folder) else 1

    def spans(self, parts: Sequence[Part], key: int, width: int, names: Names) -> Iterator[Spans]:
        """One key's spans, a batch at a time. `names` gains the files and sources that their numbers stand for."""
        files = ordered_map(storage.read, (f"{self.folder}/{part.name}" for part in parts), self._readers)
        for part, data in zip(parts, files, strict=True):
            tables = pa.py_buffer(data.partition(b"\n")[2])
            stretch = part.stretches[key]
            file, start = names.files.number(f"{self.folder}/{stretch.file}"), stretch.start // width
            for place in offsets_of(part.table_sizes)[key : -1 : len(part.stretches)].tolist():
                table = read_rows(tables[place:])
                sources = [names.sources.number(source) for source in table["source"].dictionary.to_pylist()]
                columns = {name: np.asarray(table[name]) for name in table.schema.names if name != "source"}
                columns["source"] = np.array(sources, np.int32)[table["source"].indices.to_numpy()]
                starts = start + offsets_of(columns["length"])
                spans = make_spans(len(table), file=file, start=starts[:-1], **columns)
                spans["line"] += part.lines_before
                start = int(starts[-1])
                yield spans


class _Numbering(dict[int, str]):
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def number(self, name: str) -> int:
        number = self._numbers.setdefault(name, len(self))
        self[number] = name
        return number


@dataclass(frozen=True)
class Names:
    files: _Numbering = field(default_factory=_Numbering)
    sources: _Numbering = field(default_factory=_Numbering)


class PartWriter:
    """Runs partitions of a flattened stream, and seals a part at the end of each and at intervals within one.

    On a disk, all the parts of one `writer` share a growing token file for each key, which a plain run then only has
    to rename. An object cannot grow, so there each part has its own.
    """

    def __init__(self, parts: Parts, stream: Stream, key_count: int, writer: str | None = None) -> None:
        self._parts = parts
        self._stream = stream
        self._key_count = key_count
        self._writer = None if is_remote(parts.folder) else writer
        # With a growing file a checkpoint is nearly free. Otherwise it is more files, so an ordinary partition has one.
        self._interval = partition_bytes() // 8 if self._writer else partition_bytes() * 3 // 2
        self._sinks: list[Sink] = []
        self._sealed: Future[None] | None = None
        self._tables: list[bytes] = []

    def write(
        self,
        starts: Mapping[int, int],
        workers: int | None,
        earlier: Sequence[Part] = (),
        advance: Callable[[int], Any] = lambda _: None,
    ) -> int:
        """Returns how many bad records were skipped, those of `earlier` included."""
        skipped = sum(len(part.bad) for part in earlier)

        def reopen() -> None:
            """It reads all that was written before, to check it."""
            if self._writer:
                self._open(self._writer, earlier)

        with contextlib.ExitStack() as self._cleanup, ThreadPoolExecutor(1) as self._sealer:
            part, weight = None, 0
            with contextlib.closing(self._stream.run(starts, workers, may_fork=True, meanwhile=reopen)) as results:
                for done in results:
                    part = part or self._begin(done.partition, starts[done.partition])
                    if done.batch is None:
                        self._seal(replace(part, next_chunk=None))
                        part, weight = None, 0
                        continue
                    self._add(part, done.batch, done.stored_bytes)
                    part.next_chunk = (part.next_chunk or 0) + done.ends_at_border
                    weight += done.nbytes
                    skipped += len(done.batch.bad)
                    self._check_errors(done, skipped)
                    advance(done.stored_bytes)
                    if weight >= self._interval and done.ends_at_border:
                        self._seal(part)
                        part, weight = self._begin(done.partition, part.next_chunk or 0), 0
            self._wait()
        return skipped

    def _open(self, stem: str, earlier: Sequence[Part] = ()) -> None:
        self._sinks = []
        for key in range(self._key_count):
            name = f"{stem}-{key}.tokens"
            records = [part.stretches[key].so_far for part in earlier if part.stretches[key].file == name]
            last = max(records, key=lambda record: record["size"], default=None)
            sink = self._cleanup.enter_context(Sink(f"{self._parts.folder}/{name}", keep=last["size"] if last else 0))
            if last and sink.record != last:
                raise damaged(sink.address)
            self._sinks.append(sink)

    def _begin(self, partition: int, chunk: int) -> Part:
        if not self._writer:
            self._open(uuid.uuid4().hex)
        stretches = [Stretch(sink.address.rpartition("/")[2], sink.tell(), sink.record) for sink in self._sinks]
        return Part(partition, chunk, chunk, stretches=stretches)

    def _add(self, part: Part, batch: Batch, stored_bytes: int) -> None:
        for key, sink in enumerate(self._sinks):
            sink.write(batch[f"ids{key}"].values.to_numpy())
            self._tables.append(batch[f"spans{key}"][0].as_py())
        part.lines_read = batch.lines_read
        part.stored_bytes += stored_bytes
        part.counts.update(batch.counts)
        part.bad += batch.bad

    def _check_errors(self, done: Done, skipped: int) -> None:
        limit = self._stream.origin.max_errors
        if done.batch is not None and done.batch.bad and skipped > limit:
            partition = self._stream.partitions[done.partition]
            lines_before = next(partition.chunks()).lines_before() if partition.continues else 0
            bad = done.batch.bad
            record = bad[max(limit - skipped, -len(bad))]
            raise too_many_errors(limit, record._replace(line=record.line + lines_before))

    def _seal(self, part: Part) -> None:
        sinks, tables, self._tables = self._sinks, self._tables, []
        part.stretches = [old._replace(so_far=sink.record) for old, sink in zip(part.stretches, sinks, strict=True)]
        part.table_sizes = list(map(len, tables))

        def seal() -> None:
            for sink in sinks:
                sink.sync() if self._writer else sink.close()
                if self._writer and not self._parts.read_again:
                    sink.uncache()
            storage.put(f"{self._parts.folder}/{part.name}", b"".join([part.header(), *tables]))

        # In the background, so that waiting for the disk costs no time.
        self._wait()
        self._sealed = self._sealer.submit(seal)

    def _wait(self) -> None:
        if self._sealed:
            self._sealed.result()
