"""Copying, renaming, deleting and measuring a field: at once on held rows, and as a stage on lazy ones."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import pyarrow as pa

from databundle.arrays.batch import HIDDEN, SOURCE, Batch, companion, owner
from databundle.arrays.boxing import PICKLED
from databundle.arrays.cells import has_boxes, to_cells, to_column
from databundle.arrays.ids import Marks, is_list
from databundle.base.errors import RowError
from databundle.recipe.stage import Stage
from databundle.recipe.stream import Stream
from databundle.tables.refusals import ApplyResultException, checked_name
from databundle.tables.table import Table, column_of, holding


def blame(failure: RowError, batch: Batch, first_row: int, split: str) -> NoReturn:
    """Raise a row's own error, with a note of where the row is."""
    error, row = failure.error, first_row + failure.row
    if isinstance(error, ApplyResultException):
        error.index = row
    note = f"At row {row} of the split {split!r}" if split else f"At row {row}"
    if SOURCE in batch and (place := batch.place(failure.row))[0].file:
        note += f", which came from {place[0].place(place[1])}"
    error.add_note(note + ".")
    raise error from error.__cause__


def _companions(batch: Batch, name: str) -> dict[str, pa.Array]:
    hidden = [column for column in batch.rows.schema.names if column != name and owner(column) == name]
    return {column.rpartition(HIDDEN)[2]: batch[column] for column in hidden}


def renamed(batch: Batch, old_names: Mapping[str, str]) -> Batch:
    """Only the fields in `old_names`, which maps new names to old, with their companions and the rows' places."""
    columns = {}
    for new, old in old_names.items():
        columns[new] = column_of(batch, old)
        columns |= {companion(new, kind): values for kind, values in _companions(batch, old).items()}
    places = {name: batch[name] for name in batch.rows.schema.names if owner(name).startswith(HIDDEN)}
    return replace(batch, rows=pa.RecordBatch.from_pydict(columns | places))


class FieldStage(Stage):
    method: str  # The method of DataBundle that makes it.

    def __init__(self, field_name: str, *new_field_name: str) -> None:
        self.field_name = field_name
        self.writes = tuple(map(checked_name, new_field_name))

    def describe(self) -> Mapping[str, Any]:
        arguments = dict(zip(("field_name", "new_field_name"), (self.field_name, *self.writes), strict=False))
        return {"pipe": f"DataBundle.{self.method}", "arguments": arguments}

    @abstractmethod
    def marks_after(self, marks: Mapping[str, Marks]) -> dict[str, Marks]:
        """`marks` lacks the field that the stage writes."""

    def applied_to(self, table: Table, split: str = "") -> Stream:
        table.require(self.field_name)
        names = self.fields_after(table.fields())
        if not names:
            return Stream.of([])
        stream = table.stream.then(self)
        marks = {name: mark for name, mark in stream.marks.items() if name not in self.writes}
        stream = replace(stream, marks=self.marks_after(marks))
        if table.is_lazy:
            return stream
        rows, batches = table.rows(), []
        for batch, first_row in zip(rows.batches, rows.starts, strict=False):
            try:
                batches.append(self(batch))
            except RowError as failure:
                blame(failure, batch, first_row, split)
        return holding(stream, batches, names)


class CopyField(FieldStage):
    method = "copy_field"

    def __init__(self, field_name: str, new_field_name: str) -> None:
        super().__init__(field_name, new_field_name)
        self._shelf = PICKLED  # The caller's, wherever the stage runs.

    def __call__(self, batch: Batch) -> Batch:
        column = column_of(batch, self.field_name)
        if has_boxes(column.type):  # Only shelved objects can change, so only they need a real copy.
            column = to_column(to_cells(column), self._shelf)
        return batch.with_field(self.writes[0], column, **_companions(batch, self.field_name))

    def marks_after(self, marks: Mapping[str, Marks]) -> dict[str, Marks]:
        return {**marks, self.writes[0]: marks[self.field_name]} if self.field_name in marks else dict(marks)

    def applied_to(self, table: Table, split: str = "") -> Stream:
        table.require(self.field_name)
        return table.stream if self.writes == (self.field_name,) else super().applied_to(table, split)


class RenameField(CopyField):
    method = "rename_field"

    def __call__(self, batch: Batch) -> Batch:
        column, companions = column_of(batch, self.field_name), _companions(batch, self.field_name)
        return batch.with_field(self.writes[0], column, **companions).without(self.field_name)

    def fields_after(self, fields: Sequence[str]) -> list[str]:
        return [name for name in dict.fromkeys([*fields, *self.writes]) if name != self.field_name]

    def marks_after(self, marks: Mapping[str, Marks]) -> dict[str, Marks]:
        return {self.writes[0] if name == self.field_name else name: mark for name, mark in marks.items()}


class DeleteField(FieldStage):
    method = "delete_field"

    def __call__(self, batch: Batch) -> Batch:
        return batch.without(self.field_name)

    def fields_after(self, fields: Sequence[str]) -> list[str]:
        return [name for name in fields if name != self.field_name]

    def marks_after(self, marks: Mapping[str, Marks]) -> dict[str, Marks]:
        return {name: mark for name, mark in marks.items() if name != self.field_name}


class AddSeqLen(FieldStage):
    method = "add_seq_len"

    def __call__(self, batch: Batch) -> Batch:
        column = column_of(batch, self.field_name)
        if is_list(column.type) and not column.null_count:
            return batch.with_field(self.writes[0], column.value_lengths().cast(pa.int64()))
        lengths: list[int] = []
        for cell in to_cells(column):
            try:
                lengths.append(len(cell))
            except TypeError as error:
                raise RowError(len(lengths), error) from None
        return batch.with_field(self.writes[0], pa.array(lengths, pa.int64()))

    def marks_after(self, marks: Mapping[str, Marks]) -> dict[str, Marks]:
        return dict(marks)
