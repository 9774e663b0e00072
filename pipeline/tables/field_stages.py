"""Copying, renaming, deleting, declaring and measuring a field: at once on held rows, and as a stage on lazy ones."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import pyarrow as pa

from databundle.arrays.batch import HIDDEN, SOURCE, Batch, companion, owner
from databundle.arrays.boxing import PICKLED
from databundle.arrays.cells import has_boxes, to_cells, to_column
from databundle.arrays.ids import is_list
from databundle.arrays.schema import DECLARED, OTHER_IDS, Parallel, Schema, rewritten
from databundle.arrays.schema import renamed as renamed_fields
from databundle.base.errors import RowError, UsageError
from databundle.recipe.recipe import Cache, Recipe
from databundle.recipe.steps import Stage
from databundle.tables.refusals import ApplyResultException, checked_name, no_field
from databundle.tables.table import Table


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
        columns[new] = batch.column(old)
        columns |= {companion(new, kind): values for kind, values in _companions(batch, old).items()}
    places = {name: batch[name] for name in batch.rows.schema.names if owner(name).startswith(HIDDEN)}
    return replace(batch, rows=pa.RecordBatch.from_pydict(columns | places))


class FieldStage(Stage):
    method: str  # The method of DataBundle that makes it.
    is_light = True

    def __init__(self, field_name: str, *new_field_name: str) -> None:
        self.field_name = field_name
        self.writes = tuple(map(checked_name, new_field_name))

    def describe(self) -> Mapping[str, Any]:
        arguments = dict(zip(("field_name", "new_field_name"), (self.field_name, *self.writes), strict=False))
        return {"pipe": f"DataBundle.{self.method}", "arguments": arguments}

    def applied_to(self, table: Table, split: str = "") -> Recipe:
        """Where the rows have been computed, it is done at once. That is only a cache, unless they are the source."""
        table.require(self.field_name)
        recipe = table.recipe.then(self)
        if not recipe.schema:
            return Recipe()
        if table.is_lazy:
            return recipe
        rows, batches = table.rows(), []
        for batch, first_row in zip(rows.batches, rows.starts, strict=False):
            try:
                batches.append(self(batch))
            except RowError as failure:
                blame(failure, batch, first_row, split)
        if rows.recipe.source_batches() is not None:
            return recipe.holding(batches, recipe.schema)
        return replace(recipe, cache=Cache(batches, rows.recipe.cache.repaired))


def _recounted(batch: Batch, old: str, new: str, *, keep: bool) -> Batch:
    """With the counts of one field under the name of another, in place of its own."""
    others = {key: n for key, n in batch.counts.items() if key[0] != new and (keep or key[0] != old)}
    moved = {(new, what): n for (name, what), n in batch.counts.items() if name == old}
    return replace(batch, counts=Counter(others | moved))


class CopyField(FieldStage):
    method = "copy_field"

    def __init__(self, field_name: str, new_field_name: str) -> None:
        super().__init__(field_name, new_field_name)
        self._shelf = PICKLED  # The caller's, wherever the stage runs.

    def __call__(self, batch: Batch) -> Batch:
        column = batch.column(self.field_name)
        if has_boxes(column.type):  # Only shelved objects can change, so only they need a real copy.
            column = to_column(to_cells(column), self._shelf)
        batch = batch.with_field(self.writes[0], column, **_companions(batch, self.field_name))
        return _recounted(batch, self.field_name, self.writes[0], keep=True)

    def schema_after(self, schema: Schema) -> Schema:
        name, copy = self.writes[0], replace(schema[self.field_name], parallel=None)
        if copy.holds_ids:
            copy = replace(
                copy, kind=OTHER_IDS, parallel=None if copy.pad is not None else Parallel.by_name(name, self.field_name)
            )
        return {**rewritten(schema, [name]), name: copy}

    def applied_to(self, table: Table, split: str = "") -> Recipe:
        table.require(self.field_name)
        return table.recipe if self.writes == (self.field_name,) else super().applied_to(table, split)


class RenameField(CopyField):
    method = "rename_field"

    def __call__(self, batch: Batch) -> Batch:
        column, companions = batch.column(self.field_name), _companions(batch, self.field_name)
        batch = batch.with_field(self.writes[0], column, **companions).without(self.field_name)
        return _recounted(batch, self.field_name, self.writes[0], keep=False)

    def schema_after(self, schema: Schema) -> Schema:
        old, new = self.field_name, self.writes[0]
        order = [old if name == new else name for name in dict.fromkeys([*schema, new]) if name != old]
        return renamed_fields(schema, {name: new if name == old else name for name in order})

    def name_before(self, name: str) -> str:
        return {self.writes[0]: self.field_name, self.field_name: ""}.get(name, name)


class DeleteField(FieldStage):
    method = "delete_field"

    def __call__(self, batch: Batch) -> Batch:
        return batch.without(self.field_name)

    def schema_after(self, schema: Schema) -> Schema:
        return renamed_fields(schema, {name: name for name in schema if name != self.field_name})


class SetPerToken(FieldStage):
    method = "set_per_token"

    def __init__(self, field_name: str, ids_field: str, pad_val: Any) -> None:
        super().__init__(field_name)
        if field_name == ids_field:
            raise UsageError(f"set_per_token takes two different fields, not {field_name!r} twice.")
        try:
            pad_val = json.loads(json.dumps(pad_val, default=lambda array: array.tolist()))  # As it will be stored.
        except AttributeError:
            raise UsageError(f"pad_val must be made of numbers, text, lists or None, not {pad_val!r}.") from None
        self._parallel = Parallel(ids_field, DECLARED, pad_val)

    def __call__(self, batch: Batch) -> Batch:
        return batch

    def schema_after(self, schema: Schema) -> Schema:
        if self._parallel.ids not in schema:
            raise no_field(self._parallel.ids, schema)
        return {**schema, self.field_name: replace(schema[self.field_name], parallel=self._parallel)}

    def describe(self) -> Mapping[str, Any]:
        arguments = {"field_name": self.field_name, "ids_field": self._parallel.ids, "pad_val": self._parallel.fill}
        return {"pipe": f"DataBundle.{self.method}", "arguments": arguments}


class AddSeqLen(FieldStage):
    method = "add_seq_len"

    def __call__(self, batch: Batch) -> Batch:
        column = batch.column(self.field_name)
        if is_list(column.type) and not column.null_count:
            return batch.with_field(self.writes[0], column.value_lengths().cast(pa.int64()))
        lengths: list[int] = []
        for cell in to_cells(column):
            try:
                lengths.append(len(cell))
            except TypeError as error:
                raise RowError(len(lengths), error) from None
        return batch.with_field(self.writes[0], pa.array(lengths, pa.int64()))
