"""A pass: one reading of some partitions, whose chunks go through stages on all the cores."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import DROPPED, POSITION, READ, BadRecord, Batch, unrepaired
from databundle.arrays.ids import offsets_of
from databundle.base.errors import DataBundleError, InputError, RecordError, RowError
from databundle.base.settings import batch_bytes, core_count, huge_bytes
from databundle.execution.choice import Needs, choose
from databundle.execution.executor import Lane, Result
from databundle.execution.ray_cluster import Cluster
from databundle.recipe.partition import Chunk, Partition
from databundle.recipe.steps import Stage

# A position is a partition, one of its chunks, and a row of that.
PARTITION_SHIFT, _CHUNK_SHIFT = 42, 23

in_user_function = threading.local()  # `.now` is true while this thread has the turn to run lazy functions.


class Done(NamedTuple):
    """A batch after all the stages, or with no batch, the end of a partition. A chunk may give several."""

    partition: int
    batch: Batch | None = None
    bad: tuple[BadRecord, ...] = ()  # Those of the chunk, whichever side of a split lists them.
    nbytes: int = 0
    stored_bytes: int = 0
    ends_at_border: bool = False  # Whether a checkpoint may follow it.


class Task(NamedTuple):
    partition: int
    number: int  # Of the chunk in its partition.
    chunk: Chunk | None  # None ends the partition.


class _Unfinished(NamedTuple):
    batch: Batch
    branch: int | None  # None until it has left the shared stages.
    stage: int


class _Outcome(NamedTuple):
    """What a worker made of a chunk. It stops where it has made a huge amount, and its caller does the rest."""

    whole: Done
    made: list[Batch]
    unfinished: list[_Unfinished]
    chunk: Chunk | None


@dataclass(frozen=True, eq=False)
class Pass:
    partitions: Sequence[Partition] = ()
    stages: tuple[Stage, ...] = ()
    branches: tuple[tuple[Stage, ...], ...] = ()  # Each gets all that `stages` give.
    max_errors: int = 0
    repaired: frozenset[str] = frozenset()  # The fields in which a lone surrogate does not make a bad record.

    def batches(self, workers: int | None = None, progress: Any = None) -> Generator[Batch, None, None]:
        """All the batches in order, with the true lines of their files. `progress` is a bar in stored bytes."""
        lines_before = lines_read = skipped = 0
        with contextlib.closing(self.run(dict.fromkeys(range(len(self.partitions)), 0), workers)) as results:
            for done in results:
                if done.batch is None:
                    following = self.partitions[done.partition + 1 : done.partition + 2]
                    lines_before = lines_before + lines_read if following and following[0].continues else 0
                    lines_read = 0
                    continue
                lines_read = max(lines_read, done.batch.lines_read)
                skipped = self.tolerate(done, skipped)
                if progress is not None:
                    progress.update(done.stored_bytes)
                yield done.batch.renumbered(lines_before)

    def tolerate(self, done: Done, skipped: int) -> int:
        """The bad records so far, with those of `done`. Too many are an error."""
        if done.bad and skipped + len(done.bad) > self.max_errors:
            partition = self.partitions[done.partition]
            lines_before = next(partition.chunks()).lines_before() if partition.continues else 0
            record = done.bad[max(self.max_errors - skipped, 0)]
            raise too_many_errors(self.max_errors, record._replace(line=record.line + lines_before))
        return skipped + len(done.bad)

    def run(
        self, starts: Mapping[int, int], workers: int | None = None, *, small_results: bool = False
    ) -> Generator[Done, None, None]:
        """Take some partitions through the stages, in order, each from the border that `starts` gives for it."""
        with self.lanes(starts, workers, small_results=small_results, most=1) as (lane,):
            yield from lane.run(starts)

    @contextlib.contextmanager
    def lanes(
        self, starts: Mapping[int, int], workers: int | None, *, small_results: bool, most: int | None = None
    ) -> Iterator[list[PassLane]]:
        """As many ways to read partitions at once as it takes to keep the workers busy.

        With `small_results`, the bytes may stay in other processes, and a batch lasts only until the next is drawn.
        """
        partitions = [self.partitions[number] for number in starts]
        for partition in partitions:
            partition.prepare(workers)
        size, workers = sum(partition.stored_bytes for partition in partitions), self.workers(workers)
        reading = sum(partition.stored_bytes * partition.reading_share for partition in partitions) / max(size, 1)
        executor = choose(workers, self.needs()._replace(bytes_to_small_results=size * small_results))
        most = most or min(len(partitions), math.ceil(workers * reading))
        with executor.lanes(replace(self, partitions=())._work, self._tasks, _weight, most) as lanes:
            yield [PassLane(self, lane) for lane in lanes]

    def on_cluster(
        self, cluster: Cluster, function: Callable[[Pass, dict[int, int], int], Result], starts: Mapping[int, int]
    ) -> Iterator[tuple[int, Result]]:
        """Each partition's number, with what `function(this pass, its start, workers)` gave on some node."""
        total = sum(self.partitions[number].stored_bytes for number in starts) or 1
        tasks = (
            (number, self.partitions[number], start, cluster.cores_for(self.partitions[number].stored_bytes / total))
            for number, start in starts.items()
        )
        # Each task brings its own partition. The stages, with their tokenizer, are sent once.
        work = partial(_on_one_partition, function, replace(self, partitions=()))
        with contextlib.closing(cluster.map(work, tasks, cores=lambda task: task[3])) as results:
            yield from zip(starts, results, strict=True)

    @property
    def stored_bytes(self) -> int:
        return sum(partition.stored_bytes for partition in self.partitions)

    @property
    def all_stages(self) -> list[Stage]:
        return [*self.stages, *(stage for branch in self.branches for stage in branch)]

    def needs(self) -> Needs:
        stages = self.all_stages
        return Needs(
            holds_gil=any(stage.holds_gil for stage in stages),
            spreads_python=any(stage.spreads_python for stage in stages),
            callers_process=any(stage.runs_users_code for stage in stages),
        )

    def workers(self, asked: int | None) -> int:
        if getattr(in_user_function, "now", False):  # Other threads would wait for ever for their turn.
            return 1
        stages = [stage for stage in self.all_stages if not (stage.is_light and stage.num_proc is None)]
        wishes = [core_count() if stage.num_proc is None else stage.num_proc for stage in stages]
        return max(wishes, default=core_count()) if asked is None else asked

    def _tasks(self, start: tuple[int, int]) -> Iterator[Task]:
        partition, borders = start
        # No variable keeps a chunk here, as one may hold a huge document.
        yield from map(partial(Task, partition), *self.partitions[partition].chunks_after(borders))
        yield Task(partition, 0, None)

    def _work(self, task: Task) -> _Outcome:
        if (chunk := task.chunk) is None:
            return _Outcome(Done(task.partition), [], [], None)
        unfinished = [_Unfinished(self._read(task, chunk), None, 0)]
        bad = list(unfinished[0].batch.bad)
        made: list[Batch] = []
        while unfinished and sum(batch.rows.nbytes for batch in made) < huge_bytes():
            made.append(self._advance(unfinished, chunk, bad))
        whole = Done(task.partition, None, tuple(bad), chunk.nbytes, chunk.stored_bytes, chunk.ends_at_border)
        return _Outcome(whole, made, unfinished, chunk if unfinished else None)

    def _finished(self, outcome: _Outcome) -> Iterator[Done]:
        whole, made, unfinished, chunk = outcome
        if not made:
            yield whole
        bad = list(whole.bad)  # They come first, as the chunk of a run that must fail may be incomplete.
        while made or (unfinished and chunk):
            batch = made.pop(0) if made or not chunk else self._advance(unfinished, chunk, bad)
            yield (Done(whole.partition) if made or unfinished else whole)._replace(batch=batch, bad=tuple(bad))
            bad = []

    def _read(self, task: Task, chunk: Chunk) -> Batch:
        batch = chunk.read()
        if batch.drops:
            batch = replace(batch, drops=tuple(each.read_again() for each in batch.drops))
        if any(stage.needs_positions for stage in self.all_stages):
            batch = batch.with_field(POSITION, _positions(task, chunk, len(batch)))
        if ("", READ) not in batch.counts:
            batch = _account(batch, self.repaired, chunk.max_errors)
        self._stop_at(batch.bad, chunk)
        return batch

    def _stop_at(self, bad: Sequence[BadRecord], chunk: Chunk) -> None:
        if bad and not self.max_errors:
            first = min(bad, key=lambda record: record.line) if _one_source(bad) else bad[0]
            may_skip = first.source.file and "Did you mean" not in first.detail  # After a typo, no row would be left.
            remedy = " To leave out such records, pass --on-error skip." if may_skip else ""
            raise RecordError(f"{first.source.place(first.line + chunk.lines_before())}: {first.detail}{remedy}")

    def _advance(self, unfinished: list[_Unfinished], chunk: Chunk, bad: list[BadRecord]) -> Batch:
        """Take the last of the unfinished batches to its end. Where it divides, the other parts join the list.

        The records that its stages reject join `bad`.
        """
        batch, branch, number = unfinished.pop()
        while True:
            stages = self.stages if branch is None else self.branches[branch]
            if number < len(stages):
                try:
                    batch, *rest = _bounded(batch, stages[number])
                    unfinished += [_Unfinished(part, branch, number) for part in reversed(rest)]
                    place = number if branch is None else len(self.stages) + number
                    known, batch, number = len(batch.bad), _through(stages[number], place, batch), number + 1
                    bad += batch.bad[known:]
                    self._stop_at(batch.bad[known:], chunk)
                except RowError as failure:
                    raise_at(failure, batch, chunk.lines_before())
            elif branch is None and self.branches:
                unfinished += [_Unfinished(batch, other, 0) for other in range(len(self.branches) - 1, 0, -1)]
                branch = number = 0
            else:
                return batch.without(POSITION) if POSITION in batch else batch


class PassLane:
    def __init__(self, one_pass: Pass, lane: Lane[_Outcome]) -> None:
        self._pass = one_pass
        self._lane = self.porter = lane
        self.abandon = lane.abandon

    def run(self, starts: Mapping[int, int], meanwhile: Callable[[], Any] | None = None) -> Generator[Done, None, None]:
        with contextlib.closing(self._lane.results(((n, starts[n]) for n in starts), meanwhile)) as outcomes:
            for outcome in outcomes:
                yield from self._pass._finished(outcome)


def _on_one_partition(function: Callable[..., Result], bare: Pass, task: tuple[int, Partition, int, int]) -> Result:
    number, partition, start, workers = task
    partitions: Any = {number: partition}  # `run` looks up only the numbers that it is given.
    return function(replace(bare, partitions=partitions), {number: start}, workers)


def _weight(task: Task) -> int:
    return task.chunk.nbytes if task.chunk else 0


def _through(stage: Stage, number: int, batch: Batch) -> Batch:
    """What the stage drops is marked with its number, by which the reasons are put in order."""
    earlier, batch = len(batch.drops), stage(batch)
    if len(batch.drops) <= earlier:
        return batch
    return replace(batch, drops=(*batch.drops[:earlier], *(each.at_stage(number) for each in batch.drops[earlier:])))


def _bounded(batch: Batch, stage: Stage) -> list[Batch]:
    """Slices that the stage will not blow up beyond the size of a batch."""
    if (added := stage.added_bytes(batch)) is None or (sizes := offsets_of(added))[-1] <= huge_bytes():
        return [batch]
    return batch.divided(np.unique(sizes[:-1] // batch_bytes(), return_counts=True)[1].tolist())


def _positions(task: Task, chunk: Chunk, rows: int) -> pa.Array:
    first = task.number << _CHUNK_SHIFT if chunk.first_row is None else chunk.first_row
    if (first + rows) >> PARTITION_SHIFT or (chunk.first_row is None and rows >> _CHUNK_SHIFT):
        raise InputError("The rows of this input cannot be numbered with this DATABUNDLE_BATCH_BYTES. Leave it unset.")
    return pa.array((task.partition << PARTITION_SHIFT) + first + np.arange(rows))


def too_many_errors(limit: int, last: BadRecord) -> RecordError:
    remedy = "Mend the input, or raise --max-errors."
    return RecordError(f"{last.source.place(last.line)}: {last.detail} That is over {limit:,} bad records. {remedy}")


def _one_source(records: Sequence[BadRecord]) -> bool:
    return len({record.source for record in records}) == 1


def _account(batch: Batch, repaired: frozenset[str], max_errors: int) -> Batch:
    """Count a batch fresh from its loader, and reject the lone surrogates that no stage will repair."""
    batch = batch.counted(READ, batch.records() + len(batch.bad))
    for name in batch.fields:
        if unrepaired(name) in batch and name not in repaired:
            damaged = batch[unrepaired(name)].is_valid()
            detail = f"{name!r} has a lone surrogate, which is not text. --ftfy repairs it."
            listed = np.flatnonzero(damaged).tolist()[: max_errors + 1]  # With more, the run fails anyway.
            bad = [BadRecord(*batch.place(row), "lone surrogate", detail) for row in listed]
            rows = batch.without(unrepaired(name)).rows.filter(~np.asarray(damaged))
            batch = replace(batch, rows=rows, bad=(*batch.bad, *bad))
    for reason, count in Counter(record.reason for record in batch.bad).items():
        batch = batch.counted(DROPPED + reason, count)
    return batch


def raise_at(failure: RowError, batch: Batch, lines_before: int) -> NoReturn:
    """Raise a row's own error, with its file and line."""
    source, line = batch.place(failure.row)
    place, error = source.place(line + lines_before), failure.error
    if isinstance(error, DataBundleError):
        raise type(error)(f"{place}: {error}") from error.__cause__
    if isinstance(error, StopIteration):  # Any loop above us would take it for the end of the data.
        raise RuntimeError(f"{place}: the function raised StopIteration.") from error
    error.add_note(f"The row came from {place}.")
    raise error from error.__cause__
