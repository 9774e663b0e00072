"""The lazy core of a DataSet: partitions of input, and the stages not yet applied to them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

from databundle.arrays.batch import BadRecord, Batch
from databundle.arrays.ids import Marks
from databundle.arrays.spill import spill
from databundle.base.errors import RecordError
from databundle.base.settings import batch_bytes, core_count
from databundle.execution.local import ordered_map
from databundle.layout.arrangement import DOCUMENT_LENGTHS, Arrangement
from databundle.recipe.growth import Halted, process_bounded
from databundle.recipe.partition import Chunk, Origin, Partition, hold
from databundle.recipe.stage import Stage

USER_FUNCTION = {"pipe": "a user's function"}

# A child takes half a second to build its own engine, and cannot share out a batch as threads do.
_LEAST_BYTES_TO_FORK = 32 << 20
_LEAST_BATCHES_PER_CHILD = 2


class Done(NamedTuple):
    """One chunk after all the stages, or with no batch, the end of a partition."""

    partition: int
    batch: Batch | None = None
    nbytes: int = 0
    stored_bytes: int = 0
    ends_at_border: bool = True  # Whether a checkpoint may follow it.
    halted: Halted | None = None


@dataclass(frozen=True, eq=False)
class Stream:
    """Never changed in place, so a failed operation leaves nothing half-done."""

    partitions: tuple[Partition, ...] = ()
    source_fields: tuple[str, ...] | None = None  # The fields before the stages; None if only reading can tell.
    origin: Origin = field(default_factory=Origin)
    stages: tuple[Stage, ...] = ()
    marks: Mapping[str, Marks] = field(default_factory=dict)
    arrangement: Arrangement = field(default_factory=Arrangement)

    @classmethod
    def of(cls, batches: Sequence[Batch]) -> Stream:
        """A stream over batches that are already in memory or mapped."""
        return cls(hold(batches), tuple(batches[0].fields) if batches else ())

    def then(self, stage: Stage, marks: Mapping[str, Marks] | None = None) -> Stream:
        """Add a stage. The marks of the fields that it writes are voided, unless it brings new ones."""
        arrangement = self.arrangement
        # A stage that maps row to row may run before a split or a shuffle; any other must see their result.
        must_wait = arrangement.packing or (arrangement.moves_rows and stage.drops_rows)
        stream = self.settled() if must_wait else self
        voided = {name: Marks(key=old.key) for name, old in stream.marks.items() if name in stage.writes}
        return replace(stream, stages=(*stream.stages, stage), marks={**stream.marks, **voided, **(marks or {})})

    def arranged(self, **step: Any) -> Stream:
        """Add a split, a shuffle or a packing. One that breaks the order of the plan works on the result so far."""
        steps = ["hands", "side", "shuffle_seed", "packing"]
        later = steps[steps.index(next(iter(step))) :]
        stream = self.settled() if any(getattr(self.arrangement, name) is not None for name in later) else self
        return replace(stream, arrangement=replace(stream.arrangement, **step))

    def settled(self) -> Stream:
        """The same rows, with the arrangement made part of the input so that more steps can follow it."""
        from databundle.recipe.rearranged import RearrangedPartition

        return self._restarted((RearrangedPartition(self),), tuple(self.fields()))

    def stored(self, batches: Iterable[Batch] | None = None) -> tuple[Stream, list[Batch]]:
        """Run the pending stages once, into a mapped file. `batches` stands in for `self.batches()`."""
        held = spill(self.batches() if batches is None else batches)
        return self._restarted(hold(held), tuple(held[0].fields if held else self.fields())), held

    def _restarted(self, partitions: tuple[Partition, ...], fields: tuple[str, ...]) -> Stream:
        origin = replace(self.origin, arguments=None, applied=self.history())
        marks = dict(self.marks)
        if packing := self.arrangement.packing:
            marks[packing.field] = Marks(key=marks.get(packing.field, Marks()).key, pad=packing.pad_id)
        return Stream(partitions, fields, origin, (), marks, Arrangement(shard_size=self.arrangement.shard_size))

    def history(self) -> tuple[Mapping[str, Any], ...]:
        """Descriptions of all the stages, past and pending."""
        return (*self.origin.applied, *(stage.describe() or USER_FUNCTION for stage in self.stages))

    def fields(self) -> list[str]:
        """The names of the fields, for which at most one batch is read."""
        if packing := self.arrangement.packing:
            return [packing.field, DOCUMENT_LENGTHS]
        names: Sequence[str] | None = self.source_fields
        if names is None:
            names = self._first_fields(())
        for stage in self.stages:
            if (names := stage.fields_after(names)) is None:
                return self._first_fields(self.stages)
        return list(names)

    def _first_fields(self, stages: Sequence[Stage]) -> list[str]:
        first = replace(self, stages=tuple(stages), arrangement=Arrangement())._first_batch()
        return first.fields if first is not None else []

    def peek(self) -> Batch | None:
        """The first batch that has rows; None if there is none, or if it takes the whole input to know it."""
        reordered = self.arrangement.shuffle_seed is not None or self.arrangement.packing
        if reordered or any(partition.slow_to_start for partition in self.partitions[:1]):
            return None
        return self._first_batch()

    def _first_batch(self) -> Batch | None:
        return next((batch for batch in self.batches(workers=1) if len(batch)), None)

    def known_length(self) -> int | None:
        """The number of rows, if it is known without reading."""
        counts = [partition.row_count for partition in self.partitions]
        if None in counts or self._changes_length or any(stage.drops_rows for stage in self.stages):
            return None
        return sum(filter(None, counts))

    def count_rows(self) -> int:
        if (known := self.known_length()) is not None:
            return known
        if self._changes_length:
            return sum(map(len, self.batches()))
        # A repair decides whether a damaged record counts as a row.
        deciding = [number for number, stage in enumerate(self.stages, 1) if stage.drops_rows or stage.repairs]
        return sum(map(len, replace(self, stages=self.stages[: max(deciding, default=0)]).unarranged()))

    @property
    def _changes_length(self) -> bool:
        return self.arrangement.side is not None or self.arrangement.packing is not None

    @property
    def stored_bytes(self) -> int:
        return sum(partition.stored_bytes for partition in self.partitions)

    def batches(self, workers: int | None = None) -> Iterator[Batch]:
        """Every row, in order."""
        if not self.arrangement.moves_rows:
            return self.unarranged(workers)
        from databundle.recipe.rearranged import rearranged_batches

        return rearranged_batches(self.unarranged(workers), self.arrangement)

    def unarranged(self, workers: int | None = None, progress: Any = None) -> Generator[Batch, None, None]:
        """The batches in input order, with the true lines of their files. `progress` is a bar in stored bytes."""
        lines_before = lines_read = skipped = 0
        with contextlib.closing(self.run(dict.fromkeys(range(len(self.partitions)), 0), workers)) as results:
            for done in results:
                if done.batch is None:
                    following = self.partitions[done.partition + 1 : done.partition + 2]
                    lines_before = lines_before + lines_read if following and following[0].continues else 0
                    lines_read = 0
                    continue
                batch, lines_read = done.batch.renumbered(lines_before), done.batch.lines_read
                skipped += len(batch.bad)
                if batch.bad and skipped > self.origin.max_errors:
                    raise too_many_errors(self.origin.max_errors, batch.bad[self.origin.max_errors - skipped])
                if progress is not None:
                    progress.update(done.stored_bytes)
                yield batch

    def run(
        self,
        starts: Mapping[int, int],
        workers: int | None = None,
        *,
        may_fork: bool = False,
        meanwhile: Callable[[], Any] = lambda: None,
    ) -> Generator[Done, None, None]:
        """Take some partitions through the stages, each from the chunk that `starts` gives for it.

        `may_fork` suits a caller whose results are small, as they would have to be copied from other processes.
        """
        asked = [stage.num_proc for stage in self.stages if stage.num_proc is not None]
        workers = max(asked, default=core_count()) if workers is None else workers
        results = ordered_map(
            partial(_run_chunk, self.stages, self.origin.max_errors > 0),
            self._chunks(starts),
            workers,
            weight=lambda task: task[1].nbytes if task[1] else 0,
            holds_gil=any(stage.holds_gil for stage in self.stages),
            spreads_python=any(stage.spreads_python for stage in self.stages),
            prefers_processes=may_fork and self._is_worth_forking(starts, workers),
            meanwhile=meanwhile,
        )
        with contextlib.closing(results):
            for done in results:
                if done.halted is None:
                    yield done
                    continue
                for batch, following in pairwise(chain(done.halted.resumed(self.stages), [None])):
                    last = done._replace(batch=batch, halted=None)
                    yield last if following is None else Done(done.partition, batch, ends_at_border=False)

    def _is_worth_forking(self, partitions: Iterable[int], workers: int) -> bool:
        """A user's function stays here, where its side effects are expected. On macOS, a forked child may crash."""
        size = sum(self.partitions[number].stored_bytes for number in partitions)
        enough = max(_LEAST_BYTES_TO_FORK, _LEAST_BATCHES_PER_CHILD * workers * batch_bytes())
        return size >= enough and not any(stage.runs_users_code for stage in self.stages) and sys.platform == "linux"

    def _chunks(self, starts: Mapping[int, int]) -> Iterator[tuple[int, Chunk | None]]:
        for number, start in starts.items():
            # No variable keeps a chunk here, as one may hold a huge document.
            yield from map(partial(_numbered, number), self.partitions[number].chunks_after(start))
            yield number, None


def too_many_errors(limit: int, last: BadRecord) -> RecordError:
    remedy = "Mend the input, or raise --max-errors."
    return RecordError(f"{last.source.place(last.line)}: {last.detail} That is over {limit:,} bad records. {remedy}")


def _numbered(number: int, chunk: Chunk) -> tuple[int, Chunk]:
    return number, chunk


def _run_chunk(stages: Sequence[Stage], skip_bad: bool, task: tuple[int, Chunk | None]) -> Done:
    number, chunk = task
    if chunk is None:
        return Done(number)
    result = process_bounded(chunk, stages, skip_bad=skip_bad)
    done = Done(number, None, chunk.nbytes, chunk.stored_bytes, chunk.ends_at_border)
    return done._replace(halted=result) if isinstance(result, Halted) else done._replace(batch=result)
