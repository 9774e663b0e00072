"""The three kinds of step. Whatever their order, the meaning is that of doing them one after another on lists."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from databundle.arrays.batch import Batch, Counts
from databundle.arrays.drops import Matches
from databundle.arrays.ids import Offsets
from databundle.arrays.schema import Schema, rewritten
from databundle.layout.spans import Spans

Description = Mapping[str, Any]
Records = npt.NDArray[np.void]

USER_FUNCTION: Description = {"pipe": "a user's function"}


class Step:
    """Picklable, and never changed once it is part of a recipe."""

    reads: tuple[str, ...] = ()  # The fields of text whose content it depends on.
    writes: tuple[str, ...] = ()  # The fields that it adds or replaces.
    repairs: str | None = None  # The field whose `unrepaired` companion it consumes.
    drops_rows: bool = False
    holds_gil: bool = False  # True moves the whole run from threads to processes.
    num_proc: int | None = None  # None is all the cores. A run takes the most that any of its steps asks for.
    is_light: bool = False  # True if it is too little work to ask for cores unless its `num_proc` does.
    leaves_a_choice: bool = False  # True if `continuing` may give another step.

    def describe(self) -> Description | None:
        """All that decides its output, as JSON values; None if that is unknowable, as for a user's function.

        The form is {"pipe": class name, "arguments": what rebuilds the pipe, ...any hashes and versions}.
        """
        return None

    def schema_after(self, schema: Schema) -> Schema:
        return rewritten(schema, self.writes)

    def continuing(self, earlier: Sequence[Description]) -> Step:
        """The step that goes on with the work of some earlier ones, by choosing as they did what it left open."""
        return self

    def name_before(self, name: str) -> str:
        """What a field was called before this step renamed it."""
        return name

    def check_counts(self, counts: Counts, sample: Callable[[], Iterable[Batch]]) -> None:
        """Raise what only the end of the input can show. `sample` reads some rows as they were before this step."""


class Stage(Step, ABC):
    """Maps a batch to a batch. It keeps no state, and may be called from several threads at once."""

    runs_users_code: bool = False  # True keeps it in the caller's process, unless it also holds the GIL.
    spreads_python: bool = False  # True if it calls `spread(..., holds_gil=True)`.
    needs_positions: bool = False  # True if it reads the hidden column POSITION.

    @abstractmethod
    def __call__(self, batch: Batch) -> Batch:
        """Raise RowError to blame a row."""

    def added_bytes(self, batch: Batch) -> Offsets | None:
        """For a stage that can blow a batch up: about how much it would add to each row. It then gets slices."""
        return None

    def plain(self) -> Stage:
        """The same stage without its fast paths, to check them against."""
        return self


class StoredAs(NamedTuple):
    """How a run keeps the keys of a Scan, for later runs to meet.

    A verdict may then depend only on its own key and the first that equals it: `reduce` may not get the others.
    """

    name: str
    settings: Mapping[str, Any]  # All that decides the keys, as JSON values.
    identity: tuple[str, ...] = ("hash",)  # Of the keys that are equal in these fields, the first is stored.


class Scan(Step, ABC):
    """Sees small keys from every row, and then gives each row a verdict.

    Keys and verdicts are NumPy records that have the field `position`: a number for the row, which rises in the order
    of the input. Keys also have a uint64 `hash`, and those with equal hashes are reduced together. A verdict may have
    `kept`, the position of the copy that stays. The rows of earlier runs have negative positions, and verdicts on
    them are ignored.
    """

    drops_rows = True
    stored: StoredAs | None = None

    @abstractmethod
    def keys(self, batch: Batch, positions: Offsets) -> Records:
        """Any number of keys for each row."""

    @abstractmethod
    def reduce(self, keys: Records) -> Records:
        """The verdicts for some buckets of keys, which come sorted by hash and then by position."""

    def conclude(self, findings: Iterable[Records]) -> Iterator[Records]:
        """Override it where a verdict depends on several buckets: it then gets all that `reduce` gave, in one task.

        A verdict with `kept` then says that the whole row gives way, so its stored keys lead to that copy.
        """
        raise NotImplementedError

    @abstractmethod
    def apply(self, batch: Batch, rows: Offsets, verdicts: Records, matches: Matches | None) -> Batch:
        """Carry out the verdicts that fall in a batch. `rows` has the row of each, in rising order, and `matches`
        the place of its `kept`.
        """


class Move(Step):
    """Decides where rows go, from lengths and hashes alone."""

    def plan(self, blocks: Iterable[Spans]) -> Iterable[Spans]:
        return blocks


def repaired_by(steps: Sequence[Step]) -> frozenset[str]:
    """The fields whose lone surrogates these steps repair before they read them."""
    names: set[str] = set()
    for step in reversed(steps):
        names = {step.name_before(name) for name in names} - set(step.reads) | set(filter(None, [step.repairs]))
    return frozenset(names)
