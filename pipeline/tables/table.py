"""Rows by number: the side of a DataSet that indexes and edits, over a recipe whose rows only flow."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, SupportsIndex

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.arrays.boxing import Shelf
from databundle.arrays.cells import cell_reader, to_cells, to_column
from databundle.arrays.tokens import with_new_cells
from databundle.base.settings import batch_bytes
from databundle.base.terminal import counted
from databundle.recipe import reading
from databundle.recipe.recipe import Recipe
from databundle.tables.refusals import MismatchError, NoRowError, WrongTypeError, checked_name, no_field
from databundle.tables.snapshots import snapshot

ROWS_AT_ONCE = 1000  # How many become Python objects together: more only makes work for the garbage collector.
_ROWS_PER_BLOCK = 8192  # One odd cell boxes its block, not its whole column.
_MOST_UNWRITTEN = 8 * _ROWS_PER_BLOCK
_SMALL_BATCH = 128


def records(batch: Batch, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    columns = [batch.column(name) for name in names]
    for start in range(0, len(batch), ROWS_AT_ONCE):
        cells = [to_cells(column.slice(start, ROWS_AT_ONCE)) for column in columns]
        yield from (dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True))


def cut(rows: pa.RecordBatch) -> list[Batch]:
    """Slices of about the size of a batch."""
    step = max(1, rows.num_rows * batch_bytes() // max(rows.nbytes, 1))
    return [Batch(rows.slice(start, step)) for start in range(0, rows.num_rows, step)]


def to_batches(columns: Mapping[str, Sequence[Any]], shelf: Shelf) -> list[Batch]:
    batches = []
    for start in range(0, max(map(len, columns.values()), default=0), _ROWS_PER_BLOCK):
        block = {name: to_column(cells[start : start + _ROWS_PER_BLOCK], shelf) for name, cells in columns.items()}
        batches += cut(pa.RecordBatch.from_pydict(block))
    return batches


class Rows:
    """Held batches, and the edits and new rows that have not been written into batches yet."""

    def __init__(self, recipe: Recipe, batches: list[Batch]) -> None:
        self.recipe = recipe
        self.batches = batches
        self.fields = recipe.fields()
        self.starts = list(accumulate(map(len, batches), initial=0))
        self.edits: dict[int, dict[str, Any]] = {}
        self.added: list[dict[str, Any]] = []
        self._readers: dict[int, dict[str, Callable[[int], Any]]] = {}

    def __len__(self) -> int:
        return self.starts[-1] + len(self.added)

    def position(self, index: SupportsIndex) -> int:
        if type(index) is not int and (given := np.asarray(index)).dtype == bool and not given.ndim:
            raise WrongTypeError(
                f"{index} is not a row number. To select by a condition, use filter, or compare a column with one "
                'value, as in dataset[dataset["label"] == "pos"].'
            )
        row, length = operator.index(index), len(self)
        if not -length <= row < length:
            raise NoRowError(f"There is no row {row} among {counted(length, 'row')}.")
        return row % length

    def chosen(self, index: Any) -> npt.NDArray[Any]:
        """Checks a list of rows, which it numbers from 0, or a mask, which stays one."""
        kinds = set(map(type, index)) if isinstance(index, list) else set()
        chosen = np.asarray(index)
        if chosen.ndim == 1 and chosen.dtype == bool:
            if len(chosen) != len(self):
                raise WrongTypeError(
                    f"The mask has {counted(len(chosen), 'value')}, for {counted(len(self), 'row')}. "
                    "Make it from a column of the same dataset."
                )
            return chosen
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu") or kinds & {bool, np.bool_}:
            raise WrongTypeError("A list of rows must hold whole numbers only, or True or False for every row.")
        for extreme in (chosen.min(), chosen.max()) if chosen.size else ():
            self.position(extreme)
        return chosen.astype(np.int64) % max(len(self), 1)

    def read(self, index: SupportsIndex, names: Iterable[str]) -> dict[str, Any]:
        row = self.position(index)
        if row >= self.starts[-1]:
            return {name: snapshot(self.added[row - self.starts[-1]][name]) for name in names}
        number = bisect_right(self.starts, row) - 1
        if (readers := self._readers.get(number)) is None:
            readers = {name: cell_reader(self.batches[number].column(name)) for name in self.fields}
            self._readers[number] = readers
        edited, place = self.edits.get(row, {}), row - self.starts[number]
        return {name: snapshot(edited[name]) if name in edited else readers[name](place) for name in names}

    def write(self, index: SupportsIndex, cells: Mapping[str, Any]) -> None:
        row, cells = self.position(index), {name: snapshot(cell) for name, cell in cells.items()}
        if row >= self.starts[-1]:
            self.added[row - self.starts[-1]].update(cells)
        else:
            self.edits.setdefault(row, {}).update(cells)

    def cells(self, name: str) -> Iterator[Any]:
        columns = (batch.column(name) for batch in self.batches)
        held = chain.from_iterable(
            to_cells(column.slice(start, ROWS_AT_ONCE))
            for column in columns
            for start in range(0, len(column), ROWS_AT_ONCE)
        )
        if self.edits:
            held = chain(
                snapshot(self.edits[row].get(name, cell)) if row in self.edits else cell
                for row, cell in enumerate(held)
            )
        return chain(held, (snapshot(row[name]) for row in self.added))

    def written(self) -> Recipe:
        """A recipe with the edits and new rows in it."""
        shelf, batches, added = Shelf(), list(self.batches), self.added
        changes: dict[str, dict[int, dict[int, Any]]] = {}  # By field, batch and row.
        for row, cells in self.edits.items():
            number = bisect_right(self.starts, row) - 1
            for name, cell in cells.items():
                changes.setdefault(name, {}).setdefault(number, {})[row - self.starts[number]] = cell
        for name, by_batch in changes.items():
            for number, batch in enumerate(batches):
                column = batch.column(name)
                if edited := by_batch.get(number):
                    column = to_column([edited.get(row, cell) for row, cell in enumerate(to_cells(column))], shelf)
                batches[number] = with_new_cells(batch, name, column) if edited else batch
        if added and batches and self._may_grow(batches[-1]):
            added = [*records(batches.pop(), self.fields), *added]
        batches += to_batches({name: [row[name] for row in added] for name in self.fields}, shelf)
        return self.recipe.voiding(self.fields if added else changes).holding(batches, self.fields, shelf)

    def _may_grow(self, batch: Batch) -> bool:
        """Appending and reading in turn must not leave a batch for every row."""
        return len(batch) < _SMALL_BATCH and not batch.counts and batch.rows.schema.names == self.fields


class Table:
    """The changing content of one DataSet."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @property
    def recipe(self) -> Recipe:
        if self._rows is not None and (self._rows.edits or self._rows.added):
            self.recipe = self._rows.written()
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._rows: Rows | None = None
        self._length: int | None = None

    @property
    def is_lazy(self) -> bool:
        return self._rows is None and reading.ready_batches(self._recipe) is None

    def fields(self) -> list[str]:
        return self._recipe.fields() if self._rows is None else self._rows.fields

    def require(self, field_name: str) -> None:
        if field_name not in self.fields():
            raise no_field(field_name, self.fields())

    def known_length(self) -> int | None:
        if self._rows is not None:
            return len(self._rows)
        return reading.known_length(self._recipe) if self._length is None else self._length

    def __len__(self) -> int:
        if (length := self.known_length()) is None:
            length = reading.count_rows(self._recipe)
        self._length = length
        return length

    def rows(self) -> Rows:
        """Random access, for which the pending steps run once. The recipe stays as it is."""
        if self._rows is None:
            self._rows = Rows(self._recipe, reading.kept_batches(self._recipe))
        return self._rows

    def written_rows(self) -> Rows:
        """As `rows`, with all of them in the batches."""
        if self._rows is not None and (self._rows.edits or self._rows.added):
            self.recipe = self._rows.written()
        return self.rows()

    def append(self, row: Mapping[str, Any]) -> None:
        rows = self.rows()
        if not rows.fields:
            rows.fields = [checked_name(name) for name in row]
        if not row or row.keys() != set(rows.fields):
            raise MismatchError(f"Row {len(rows)} has the fields {list(row)}, but needs {rows.fields or 'some'}.")
        rows.added.append({name: snapshot(cell) for name, cell in row.items()})
        if len(rows.added) >= _MOST_UNWRITTEN:
            self.written_rows()


def distinct(tables: Mapping[str, Table]) -> dict[Table, str]:
    """Each table once, with the first of its names."""
    names: dict[Table, str] = {}
    for name, table in tables.items():
        names.setdefault(table, name)
    return names


def read_together(tables: Mapping[str, Table]) -> None:
    """Before all the rows of several tables are needed: the sides of a split read their source once."""
    reading.keep_shared(table.recipe for table in distinct(tables))


def change_all(tables: Mapping[str, Table], change: Callable[[Table, str], Recipe]) -> None:
    """Give each table the recipe that `change(table, split)` makes, or on failure none of them."""
    for table, recipe in [(table, change(table, split)) for table, split in distinct(tables).items()]:
        table.recipe = recipe
