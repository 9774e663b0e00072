"""A stage maps one batch to the next; `process` takes a chunk through a list of them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from databundle.arrays.batch import DROPPED, READ, BadRecord, Batch, unrepaired
from databundle.base.errors import DataBundleError, RecordError, RowError
from databundle.recipe.partition import Chunk


class Stage(ABC):
    """Keeps no state between batches, is picklable, and may be called from several threads at once."""

    writes: tuple[str, ...] = ()  # The fields that it adds or replaces.
    drops_rows: bool = False
    holds_gil: bool = False  # True moves the whole run from threads to processes.
    runs_users_code: bool = False  # True keeps it in the caller's process, unless it also holds the GIL.
    spreads_python: bool = False  # True if it calls `spread(..., holds_gil=True)`.
    repairs: str | None = None  # The field whose `unrepaired` companion it consumes.
    num_proc: int | None = None  # None leaves the choice to the run.

    @abstractmethod
    def __call__(self, batch: Batch) -> Batch:
        """Raise RowError to blame a row."""

    def describe(self) -> Mapping[str, Any] | None:
        """All that decides its output, as JSON values; None if that is unknowable, as for a user's function.

        The form is {"pipe": class name, "arguments": what rebuilds the pipe, ...any hashes and versions}.
        """
        return None

    def fields_after(self, fields: Sequence[str]) -> Sequence[str] | None:
        """The fields of its output, or None if only running it can tell."""
        return list(dict.fromkeys([*fields, *self.writes]))

    def plain(self) -> "Stage":
        """The same stage without its fast paths, to check them against."""
        return self


def process(chunk: Chunk, stages: Sequence[Stage], *, skip_bad: bool) -> Batch:
    batch = chunk.read()
    if ("", READ) not in batch.counts:
        batch = _account(batch, {stage.repairs for stage in stages}, chunk.max_errors)
    if batch.bad and not skip_bad:
        first = min(batch.bad, key=lambda record: record.line) if _one_source(batch.bad) else batch.bad[0]
        place = first.source.place(first.line + chunk.lines_before())
        raise RecordError(f"{place}: {first.detail} To leave out such records, pass --on-error skip.")
    for stage in stages:
        try:
            batch = stage(batch)
        except RowError as failure:
            source, line = batch.place(failure.row)
            _raise_at(source.place(line + chunk.lines_before()), failure.error)
    return batch


def _one_source(records: Sequence[BadRecord]) -> bool:
    return len({record.source for record in records}) == 1


def _account(batch: Batch, repaired: set[str | None], max_errors: int) -> Batch:
    """Count a batch fresh from its loader, and reject the lone surrogates that no stage will repair."""
    batch = batch.counted(READ, len(batch) + len(batch.bad))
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


def _raise_at(place: str, error: Exception) -> NoReturn:
    if isinstance(error, DataBundleError):
        raise type(error)(f"{place}: {error}") from error.__cause__
    if isinstance(error, StopIteration):  # Any loop above us would take it for the end of the data.
        raise RuntimeError(f"{place}: the function raised StopIteration.") from error
    error.add_note(f"The row came from {place}.")
    raise error from error.__cause__
