"""What a loader hands to the core: descriptions of input that can be read alone, anywhere."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from databundle.arrays.batch import SOURCE, Batch, Source
from databundle.arrays.boxing import Shelf
from databundle.base.errors import UnsoundWorkError
from databundle.base.settings import partition_bytes


class Chunk(ABC):
    """The raw material of one batch. It is picklable, and any worker may read it, once."""

    nbytes: int  # Roughly its size in memory once read: bounds the queues and spaces the checkpoints.
    stored_bytes: int  # Its share of the partition's `stored_bytes`: moves the progress bar.
    max_errors: int = sys.maxsize  # With more bad records than this, its batch may be incomplete: the run must fail.
    # Checkpoints count the chunks that end at a border, and lie only there. Borders are the same in every release.
    ends_at_border: bool = True
    first_row: int | None = None  # Its place in its partition, or in its source, where that is known unread.

    @abstractmethod
    def read(self) -> Batch:
        """Parse the rows and give them their places. Bad records go in `Batch.bad`; a broken file raises."""

    def lines_before(self) -> int:
        """The lines of the file before this chunk's partition. May be slow: only a fatal error asks."""
        return 0


class Partition(ABC):
    """A small, picklable piece of the input. It depends on the input alone, never on the worker count."""

    stored_bytes: int
    continues: bool = False  # Whether its lines follow on from those of the partition before it.
    row_count: int | None = None  # Only where it is known without reading.
    reading_share: float = 0.04  # About how much of all the work on it `chunks` does, which one core must do alone.
    slow_to_start: bool = False  # Whether its first chunk takes as long as all of them.

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """The same chunks on every call. One thread runs this, so parsing belongs in `Chunk.read`."""

    def prepare(self, workers: int | None) -> None:  # noqa: B027
        """Do any parallel work that must come before the chunks, while the caller has no threads yet."""

    def chunks_after(self, borders: int) -> tuple[Iterator[int], Iterator[Chunk]]:
        """The chunks that follow a checkpoint, and their numbers."""
        numbers, chunks = count(), self.chunks()
        while borders:
            next(numbers)
            if (at_border := next((chunk.ends_at_border for chunk in chunks), None)) is None:
                raise UnsoundWorkError(
                    "The unfinished work ends at a place in the input that this version cannot find. "
                    "Run the command again with --overwrite to start afresh."
                )
            borders -= at_border
        return numbers, chunks


class InputFile(NamedTuple):
    name: str  # An absolute path, or a URL without credentials.
    size: int
    fingerprint: str | None  # Changes when the contents do; None if nothing can vouch for them.


class LeftOut(NamedTuple):
    """A file or member that lies among the input, and is not read."""

    name: str
    reason: str


@dataclass(frozen=True)
class Origin:
    """Which input a recipe reads, and how: for the manifest, and to tell whether a run can resume."""

    files: tuple[InputFile, ...] = ()
    # JSON values, such that `load(**arguments)` reads the same rows again. None for data in memory.
    arguments: Mapping[str, Any] | None = None
    max_errors: int = 0  # How many bad records may be skipped.
    applied: tuple[Mapping[str, Any], ...] = ()  # The steps that have already run.
    sides: tuple[tuple[object, int], ...] = ()  # Each split among those steps, and the side that was taken.
    shard_size: int | None = None
    # These two are for people, and no part of a run's identity.
    formats: tuple[str, ...] = field(default=(), compare=False)  # One for each of `files`, where they are known.
    left_out: tuple[LeftOut, ...] = field(default=(), compare=False)
    shelves: tuple[Shelf, ...] = field(default=(), repr=False)  # Objects must live as long as the cells for them.
    # The loader's check of `files`. It may hold credentials, which their names do not.
    check_files: Callable[[], None] | None = field(default=None, repr=False, compare=False)
    # Where the loader may have left fields unread: some rows of the input with all that they have.
    sample: Callable[[], Iterator[Batch]] | None = field(default=None, repr=False, compare=False)
    # While the rows are still to be read: the partitions for some of `files`, by their names and in that order.
    partitions_of: Callable[[Sequence[str]], tuple[Partition, ...]] | None = field(
        default=None, repr=False, compare=False
    )

    def check_unchanged(self) -> None:
        """Raise if a file no longer has the size and fingerprint that `load` saw. Rows already held need no file."""
        if self.check_files and self.arguments is not None:
            self.check_files()


def changed(name: str) -> UnsoundWorkError:
    return UnsoundWorkError(f"{name} has changed since it was loaded. Start again once nothing writes to it.")


@dataclass(frozen=True)
class HeldChunk(Chunk):
    """A batch that is already in memory or in a mapped file."""

    batch: Batch
    first_row: int = 0
    ends_at_border: bool = True

    def __post_init__(self) -> None:
        size = self.batch.rows.nbytes
        object.__setattr__(self, "nbytes", size)
        object.__setattr__(self, "stored_bytes", size)

    def read(self) -> Batch:
        if SOURCE in self.batch:
            return self.batch
        return self.batch.with_places([Source("", unit="row")], 0, np.arange(len(self.batch)) + self.first_row + 1)


class HeldPartition(Partition):
    def __init__(self, chunks: Iterable[HeldChunk]) -> None:
        self._chunks = tuple(chunks)
        self.stored_bytes = sum(chunk.stored_bytes for chunk in self._chunks)
        self.row_count = sum(len(chunk.batch) for chunk in self._chunks)

    def chunks(self) -> Iterator[Chunk]:
        return iter(self._chunks)


def hold(batches: Iterable[Batch]) -> tuple[Partition, ...]:
    groups: list[list[HeldChunk]] = []
    rows = room = 0
    for batch in batches:
        if room <= 0:
            groups.append([])
            room = partition_bytes()
        groups[-1].append(chunk := HeldChunk(batch, rows))
        rows, room = rows + len(batch), room - chunk.nbytes
    return tuple(map(HeldPartition, groups))
