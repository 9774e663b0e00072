"""Runs a pass that ends in Flatten, and seals a part at the end of each partition and at intervals within one.

On a disk the parts share growing token files. A plain run ends with one for each key, which it only has to rename:
where several lanes write at once, each partition gets files of its own, which join the main ones in their turn and are
then removed. An object cannot grow, so in a bucket each part has its own.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from databundle.arrays.batch import Batch
from databundle.arrays.drops import Drops, encode_drops
from databundle.base.addresses import is_remote
from databundle.base.errors import WorkerDiedError
from databundle.base.settings import partition_bytes
from databundle.base.storage import Sink
from databundle.recipe.passes import Done, Pass, PassLane
from databundle.run.joining import join
from databundle.run.parts import Part, Parts, Stretch, damaged, record_of


@dataclass
class PartWriting:
    """`name` is that of the growing files. Without one, each part has its own."""

    parts: Parts
    flattened: Pass
    key_count: int
    name: str | None = None
    earlier: Sequence[Part] = ()
    advance: Callable[[int], Any] = lambda _: None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def write(self, starts: Mapping[int, int], workers: int | None, *, whole: bool = False) -> int:
        """Returns how many bad records were skipped, the earlier ones included. If `whole`, no one else writes."""
        self._skipped = sum(len(part.bad) for part in self.earlier)
        name = None if is_remote(self.parts.folder) else self.name
        with self.flattened.lanes(starts, workers, small_results=True) as lanes:
            if len(lanes) == 1:
                _LaneWriter(self, lanes[0], name).write(starts)
            else:
                self._write_at_once(lanes, starts, name, joins=bool(whole and name and not self.parts.read_again))
        return self._skipped

    def note(self, done: Done) -> None:
        with self._lock:
            self._skipped = self.flattened.tolerate(done, self._skipped)
            self.advance(done.stored_bytes)

    def _write_at_once(
        self, lanes: Sequence[PassLane], starts: Mapping[int, int], name: str | None, joins: bool
    ) -> None:
        waiting, events = iter(list(starts.items())), queue.SimpleQueue[int | BaseException | None]()

        def work(lane: PassLane) -> None:
            try:
                stem = name and f"{name}-{uuid.uuid4().hex}"
                _LaneWriter(self, lane, stem, events.put if joins else None).write(_Claimed(waiting))
                events.put(None)
            except BaseException as error:
                events.put(error)

        def finished() -> Iterator[int]:
            """The partitions in order, each once it is complete."""
            complete, running = set(range(len(self.flattened.partitions))) - set(starts), len(lanes)
            for number in range(len(self.flattened.partitions) + 1):
                while running and number not in complete:
                    if isinstance(event := events.get(), BaseException):
                        raise event
                    running -= event is None
                    complete |= set() if event is None else {event}
                yield from {number} & complete

        with ThreadPoolExecutor(len(lanes)) as threads:
            try:
                for lane in lanes:
                    threads.submit(work, lane)
                if joins:
                    self._join(finished(), lanes[-1])
                else:
                    list(finished())
            except BaseException as error:
                lanes[0].abandon()
                threads.shutdown()
                raise _first_cause(error, events)  # noqa: B904

    def _join(self, partitions: Iterable[int], lane: PassLane) -> None:
        with contextlib.ExitStack() as stack:
            assert self.name
            main = self.open_sinks(self.name, stack, lane)
            for number in partitions:
                join(self.parts, self.parts.read({number}), main)

    def open_sinks(self, stem: str, stack: contextlib.ExitStack, lane: PassLane | None = None) -> list[Sink]:
        """It reads all that earlier parts have written to them, to check it."""
        sinks = []
        for key in range(self.key_count):
            name = f"{stem}-{key}.tokens"
            records = [part.stretches[key].so_far for part in self.earlier if part.stretches[key].file == name]
            last = max(records, key=lambda record: record["size"], default=None)
            sink = Sink(f"{self.parts.folder}/{name}", last["size"] if last else 0, lane.porter if lane else None)
            sinks.append(stack.enter_context(sink))
            if last and sink.record != last:
                raise damaged(sink.address)
            if not (last or self.parts.read_again or is_remote(sink.address)):  # An object cannot be filled in later.
                sink.write(bytes(self.parts.header_bytes))
        return sinks


def _first_cause(error: BaseException, events: queue.SimpleQueue[Any]) -> BaseException:
    """The lane that fails first ends the workers of all the others."""
    errors = [error, *(events.get() for _ in range(events.qsize()))]
    found = [each for each in errors if isinstance(each, BaseException)]
    return min(found, key=lambda each: (isinstance(each, EOFError), isinstance(each, WorkerDiedError)))


class _Claimed(dict[int, int]):
    """The partitions that one lane has taken from those that wait, each with its start. Iterating takes more."""

    def __init__(self, waiting: Iterator[tuple[int, int]]) -> None:
        self._waiting = waiting

    def __iter__(self) -> Iterator[int]:
        for number, start in self._waiting:
            self[number] = start
            yield number


class _LaneWriter:
    """With `on_partition`, each partition has files of its own, and is reported once all its parts are sealed."""

    def __init__(
        self, writing: PartWriting, lane: PassLane, stem: str | None, on_partition: Callable[[int], Any] | None = None
    ) -> None:
        self._writing = writing
        self._lane = lane
        self._stem = stem
        self._on_partition = on_partition
        # With a growing file a checkpoint is nearly free. Otherwise it is more files, so an ordinary partition has one.
        self._interval = partition_bytes() // 8 if stem else partition_bytes() * 3 // 2
        self._sinks: list[Sink] = []
        self._sealed: Future[None] | None = None
        self._tables: list[bytes] = []
        self._drops: list[Drops] = []

    def write(self, starts: Mapping[int, int]) -> None:
        def reopen() -> None:
            if self._stem and not self._on_partition:
                self._open(self._stem)

        with (
            contextlib.ExitStack() as self._cleanup,
            ThreadPoolExecutor(1) as self._sealer,
            contextlib.closing(self._lane.run(starts, reopen)) as results,
        ):
            part, weight = None, 0
            for done in results:
                part = part or self._begin(done.partition, starts[done.partition])
                if done.batch is None:
                    self._seal(replace(part, next_chunk=None))
                    part, weight = None, 0
                    continue
                self._writing.note(done)
                self._add(part, done.batch, done.stored_bytes)
                part.next_chunk = (part.next_chunk or 0) + done.ends_at_border
                if (weight := weight + done.nbytes) >= self._interval and done.ends_at_border:
                    self._seal(part)
                    part, weight = self._begin(done.partition, part.next_chunk), 0
            self._wait()

    def _open(self, stem: str) -> None:
        self._sinks = self._writing.open_sinks(stem, self._cleanup, self._lane)

    def _begin(self, partition: int, chunk: int) -> Part:
        if not self._sinks:
            self._open(f"{self._stem}-{partition}" if self._stem else uuid.uuid4().hex)
        stretches = [Stretch(sink.name, sink.tell(), sink.record) for sink in self._sinks]
        return Part(partition, chunk, chunk, stretches=stretches)

    def _add(self, part: Part, batch: Batch, stored_bytes: int) -> None:
        for key, sink in enumerate(self._sinks):
            sink.write(batch[f"ids{key}"].values.to_numpy())
            self._tables.append(batch[f"spans{key}"][0].as_py())
        part.lines_read = batch.lines_read
        part.stored_bytes += stored_bytes
        part.counts.update(batch.counts)
        part.bad += batch.bad
        self._drops += batch.drops

    def _seal(self, part: Part) -> None:
        sinks, tables, self._tables, store = self._sinks, self._tables, [], self._writing.parts
        part.stretches = [old._replace(so_far=sink.record) for old, sink in zip(part.stretches, sinks, strict=True)]
        part.table_sizes = list(map(len, tables))
        if self._drops:
            tables.append(encode_drops(self._drops))
            part.drops, self._drops = record_of(tables[-1]), []
        report = self._on_partition if part.next_chunk is None else None
        if closes := bool(report or not self._stem):
            self._sinks = []

        def seal() -> None:
            for sink in sinks:
                if closes:
                    sink.close()
                    continue
                sink.sync()
                if not (store.read_again or self._on_partition):
                    sink.uncache()
            store.put(part, tables)
            if report:
                report(part.partition)

        # In the background, so that waiting for the disk costs no time.
        self._wait()
        self._sealed = self._sealer.submit(seal)

    def _wait(self) -> None:
        if self._sealed:
            self._sealed.result()
