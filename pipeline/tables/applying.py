"""Runs a user's function over rows: at once, here or in worker processes, or later as a stage."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from databundle.arrays.batch import HIDDEN, Batch, unrepaired
from databundle.arrays.boxing import PICKLED, Shelf
from databundle.arrays.cells import joined, to_cells, to_column
from databundle.arrays.spill import spill
from databundle.arrays.tokens import with_new_cells
from databundle.base.errors import InputError, RowError, UsageError
from databundle.base.settings import batch_bytes
from databundle.base.terminal import counted, progress_bar
from databundle.execution.choice import Needs, choose
from databundle.recipe import reading
from databundle.recipe.passes import in_user_function
from databundle.recipe.recipe import Recipe
from databundle.recipe.steps import Stage
from databundle.tables.binding import bound
from databundle.tables.display import head
from databundle.tables.field_stages import blame
from databundle.tables.instance import Instance
from databundle.tables.refusals import ApplyResultException, MismatchError, MissingError, WrongTypeError, checked_name
from databundle.tables.results import Cells, as_list
from databundle.tables.snapshots import column_of_snapshots, snapshot
from databundle.tables.table import ROWS_AT_ONCE, Rows, Table, change_all, read_together, records

_PIECES_PER_WORKER = 16
_PYTHON = Needs(holds_gil=True)
_ROW_COUNT = HIDDEN + "rows"  # Nulls that give results a length, even if they have no fields.

Results = dict[str, Cells]


@dataclass(frozen=True)
class Call:
    """A user's function, and how to call it."""

    func: Callable[[Any], Any]
    field_name: str | None  # None gives it whole rows.
    many: bool  # Whether it returns a mapping of fields.
    writes: tuple[str, ...] | None  # The names of its results; None until the first row has shown them.
    batched: bool = False
    fields: tuple[str, ...] = ()  # What a whole row has.
    shelf: Shelf = PICKLED

    def __call__(self, batch: Batch) -> Batch:
        columns = self._together(batch) if self.batched else self._one_by_one(batch)
        return Batch(pa.RecordBatch.from_pydict({**columns, _ROW_COUNT: pa.nulls(len(batch))}))

    def _one_by_one(self, batch: Batch) -> dict[str, pa.Array]:
        if not self.many:
            return dict.fromkeys(self.writes or (), column_of_snapshots(self._each_result(batch), self.shelf))
        results = list(map(snapshot, self._each_result(batch)))
        return {name: to_column([result[name] for result in results], self.shelf) for name in results[0]}

    def _each_result(self, batch: Batch) -> Iterator[Any]:
        arguments: list[Any]
        if self.field_name is None:
            arguments = [Instance(**row) for row in records(batch, self._row_fields(batch))]
        else:
            arguments = to_cells(batch.column(self.field_name))
        func = (lambda argument: self._named(self.func(argument))) if self.many else self.func
        for row, argument in enumerate(arguments):
            try:
                yield func(argument)
            except Exception as error:
                raise RowError(row, error) from None

    def _together(self, batch: Batch) -> dict[str, pa.Array]:
        argument: Any
        if self.field_name is None:
            argument = {name: to_cells(batch.column(name)) for name in self._row_fields(batch)}
        else:
            argument = to_cells(batch.column(self.field_name))
        try:
            result = self.func(argument)
            named = self._named(result) if self.many else dict.fromkeys(self.writes or (), result)
            results = {name: as_list(cells, "The result of a batched function") for name, cells in named.items()}
            if wrong := [len(cells) for cells in results.values() if len(cells) != len(batch)]:
                raise MismatchError(
                    f"The function returned {counted(wrong[0], 'result')}, and must return one for each row."
                )
        except Exception as error:
            error.add_note(f"The function was given {counted(len(batch), 'row')} at once, from the row named here.")
            raise RowError(0, error) from None
        return {name: to_column(cells, self.shelf) for name, cells in results.items()}

    def _row_fields(self, batch: Batch) -> Sequence[str]:
        return self.fields or batch.fields

    def _named(self, result: Any) -> dict[str, Any]:
        if not isinstance(result, Mapping):
            raise ApplyResultException(f"The function must return a dict of fields, not {type(result).__name__}.")
        if self.writes is None:
            return {checked_name(name): value for name, value in result.items()}
        if result.keys() != set(self.writes):
            kind = MissingError if result.keys() > set(self.writes) else ApplyResultException
            raise kind(f"The function returned the fields {list(result)}, but {list(self.writes)} for the first row.")
        return {name: result[name] for name in self.writes}


class _Turn:
    """Lazy functions run one at a time, as they need not be thread-safe. The other stages go on beside them."""

    lock = threading.RLock()


# The thread that has the turn does not exist in a child.
os.register_at_fork(after_in_child=lambda: setattr(_Turn, "lock", threading.RLock()))


class _LazyCall(Stage):
    runs_users_code = True

    def __init__(self, call: Call, num_proc: int) -> None:
        self._call = call
        self.writes = call.writes or ()
        self.holds_gil = num_proc > 1
        self.num_proc = num_proc if num_proc > 1 else None

    def __call__(self, batch: Batch) -> Batch:
        for name in batch.fields if self._call.field_name is None else [self._call.field_name]:
            if unrepaired(name) in batch and (row := batch[unrepaired(name)].is_valid().index(True).as_py()) >= 0:
                raise RowError(row, InputError(f"{name!r} has a lone surrogate. Put FixText before the function."))
        parts: dict[str, list[pa.Array]] = {name: [] for name in self.writes}
        for start in range(0, len(batch), ROWS_AT_ONCE):
            try:
                results = _in_turn(self._call, Batch(batch.rows.slice(start, ROWS_AT_ONCE)))
            except RowError as failure:
                raise RowError(start + failure.row, failure.error) from None
            for name, columns in parts.items():
                columns.append(results[name])
        for name, columns in parts.items():
            batch = with_new_cells(batch, name, joined(columns, self._call.shelf))
        return batch


def _in_turn(call: Call, batch: Batch) -> Batch:
    with _Turn.lock:
        before, in_user_function.now = getattr(in_user_function, "now", False), True
        try:
            return call(batch)
        finally:
            in_user_function.now = before


class _Piece(NamedTuple):
    """What is sent to a worker. It has the batches already, being a fork."""

    batch: int
    start: int
    length: int


def _run_piece(call: Call, rows: Rows, split: str, piece: _Piece) -> Batch:
    batch = Batch(rows.batches[piece.batch].rows.slice(piece.start, piece.length))
    try:
        return call(batch)
    except RowError as failure:
        blame(failure, batch, rows.starts[piece.batch] + piece.start, split)


@dataclass(frozen=True)
class Job:
    """One call of an `apply*` method, on one dataset or on all the splits of a bundle."""

    func: Callable[[Any], Any]
    field_name: str | None = None
    new_field_name: str | None = None
    num_proc: int = 0
    batched: bool = False
    lazy: bool = False
    description: str | None = ""
    show_progress: bool = False
    many: bool = False
    modify_fields: bool = False

    def __post_init__(self) -> None:
        if not callable(self.func):
            raise WrongTypeError(f"func must be a function, not {type(self.func).__name__}. It is the first argument.")
        if not isinstance(self.num_proc, int) or self.num_proc < 0:
            raise WrongTypeError(f"num_proc must be a whole number from 0 up, not {self.num_proc!r}.")
        if self.new_field_name is not None:
            checked_name(self.new_field_name)
        if self.lazy and not self._stores:
            raise UsageError("With lazy=True the results must be stored: give new_field_name, or modify_fields=True.")

    @property
    def _stores(self) -> bool:
        return self.modify_fields if self.many else self.new_field_name is not None

    @property
    def _call(self) -> Call:
        name = "result" if self.new_field_name is None else self.new_field_name
        return Call(self.func, self.field_name, self.many, None if self.many else (name,), self.batched)

    def run(self, tables: Mapping[str, Table]) -> dict[str, Results]:
        """Change all the tables or none. A lazy job has no results."""
        if self.lazy:
            change_all(tables, self._staged)
            return {}
        results: dict[Table, Results] = {}

        def change(table: Table, split: str) -> Recipe:
            rows = table.written_rows()
            made = self._results(rows, split)
            results[table] = {name: Cells(made, name) for name in made.fields}
            return _with_results(rows, made) if self._stores else rows.recipe

        read_together(tables)
        change_all(tables, change)
        return {split: results[table] for split, table in tables.items()}

    def _staged(self, table: Table, split: str) -> Recipe:
        call = replace(self._call, func=bound(self.func))
        if call.writes is None:
            sample = head(table.recipe, 1) or next(filter(None, reading.batches(table.recipe)), None)
            first = [Batch(sample.rows[:1])] if sample else []
            call = replace(call, writes=tuple(self._results(Rows(Recipe.of(first), first), split).fields))
        return table.recipe.then(_LazyCall(call, self.num_proc))

    def _results(self, rows: Rows, split: str) -> Rows:
        shelf = PICKLED if self.num_proc > 1 else Shelf()
        call = replace(self._call, fields=tuple(rows.fields), shelf=shelf)
        description = f"{self.description} for `{split}`" if self.description and split else self.description
        with (
            progress_bar(len(rows), description or "Processing", unit=" rows", show=self.show_progress) as bar,
            contextlib.closing(self._computed(call, rows, split)) as pieces,
        ):
            batches = spill(_merged(pieces, set(rows.starts), bar))
        names = batches[0].fields if batches else call.writes or ()
        return Rows(Recipe().holding(batches, names, shelf), batches)

    def _computed(self, call: Call, rows: Rows, split: str) -> Generator[Batch, None, None]:
        size = ROWS_AT_ONCE
        if self.num_proc > 1:
            size = min(size, len(rows) // (self.num_proc * _PIECES_PER_WORKER) + 1)
        pieces = [
            _Piece(number, start, size)
            for number, batch in enumerate(rows.batches)
            for start in range(0, len(batch), size)
        ]
        if call.writes is None and pieces:  # The first row goes ahead, to fix the fields for all the others.
            number = pieces[0].batch
            (first,) = choose(min(self.num_proc, 2), _PYTHON).map(
                partial(_run_piece, call, rows, split), [_Piece(number, 0, 1)]
            )
            yield first
            call = replace(call, writes=tuple(first.fields))
            pieces[:1] = [_Piece(number, 1, size - 1)] if min(size, len(rows.batches[number])) > 1 else []
        workers = min(self.num_proc, len(pieces) + 1)
        yield from choose(workers, _PYTHON).map(partial(_run_piece, call, rows, split), pieces)


def _merged(pieces: Iterable[Batch], boundaries: set[int], bar: Any) -> Iterator[Batch]:
    """Join results while their types agree, up to the size of a batch and never across those of the input."""
    group: list[pa.RecordBatch] = []
    row = size = 0
    for piece in pieces:
        if group and (row in boundaries or size >= batch_bytes() or _types(piece.rows) != _types(group[0])):
            yield Batch(pa.concat_batches(group))
            group, size = [], 0
        group.append(piece.rows)
        row, size = row + len(piece), size + piece.rows.nbytes
        bar.update(len(piece))
    if group:
        yield Batch(pa.concat_batches(group))


def _types(rows: pa.RecordBatch) -> list[str]:
    return list(map(str, rows.schema.types))  # Arrow's own comparison takes a tuple for a list.


def _with_results(rows: Rows, results: Rows) -> Recipe:
    remaining, batches = iter(results.batches), []
    for batch in rows.batches:
        parts: list[Batch] = []
        covered = 0
        while covered < len(batch):
            parts.append(next(remaining))
            covered += len(parts[-1])
        for part, made in zip(batch.divided(list(map(len, parts))), parts or [batch], strict=True):
            for name in results.fields:
                part = with_new_cells(part, name, made.column(name))
            batches.append(part)
    names = dict.fromkeys([*rows.fields, *results.fields])
    return rows.recipe.voiding(results.fields).holding(batches, names, *results.recipe.origin.shelves).noted()


def shows_bar(progress_bar: object, show_progress_bar: bool) -> bool:
    """fastNLP has had both keywords, and either turns the bar off."""
    return show_progress_bar and progress_bar in ("rich", "tqdm", True)
