"""The methods of a DataSet that add, change and pad its fields."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import pairwise
from numbers import Real
from types import MappingProxyType
from typing import Any, Self

from databundle.arrays.boxing import Shelf
from databundle.arrays.cells import to_column
from databundle.arrays.tokens import with_new_cells
from databundle.base.terminal import counted
from databundle.recipe.recipe import Recipe
from databundle.tables.collator import Collator
from databundle.tables.columns import Column, FieldArray
from databundle.tables.field_stages import AddSeqLen, CopyField, DeleteField, FieldStage, RenameField, SetPerToken
from databundle.tables.refusals import (
    MismatchError,
    check_type,
    checked_name,
)
from databundle.tables.results import as_list
from databundle.tables.table import Table, to_batches


class FieldMethods:
    def __init__(self, recipe: Recipe) -> None:
        self._table = Table(recipe)
        self._collator: Collator | None = None
        self._vocabs: Mapping[str, Any] = {}  # Those of its bundle, for their pad ids and tokens.
        self._padded: set[str] = set()  # The fields whose default pad the collator was told.

    @property
    def _recipe(self) -> Recipe:
        return self._table.recipe

    @_recipe.setter
    def _recipe(self, recipe: Recipe) -> None:
        self._table.recipe = recipe

    # Fields

    def __contains__(self, field_name: object) -> bool:
        return field_name in self._table.fields()

    def has_field(self, field_name: str) -> bool:
        return field_name in self

    def get_field(self, field_name: str) -> Column:
        return Column(self._table, field_name)

    def get_all_fields(self) -> dict[str, Column]:
        return {name: self.get_field(name) for name in self._table.rows().fields}

    @property
    def field_arrays(self) -> Mapping[str, Column]:
        """Read-only, since a column put into a copy of the dict would be lost silently."""
        return MappingProxyType(self.get_all_fields())

    def get_field_names(self) -> list[str]:
        return sorted(self._table.fields())

    def add_field(self, field_name: str, fields: Iterable[Any]) -> None:
        """Add or replace a field. `fields` has a cell for each row."""
        cells = as_list(fields, f"The field {checked_name(field_name)!r}")
        rows, shelf = self._table.written_rows(), Shelf()
        if not rows.fields:
            batches = to_batches({field_name: cells}, shelf)
        elif len(cells) == len(rows):
            spans = zip(rows.batches, pairwise(rows.starts), strict=True)
            batches = [with_new_cells(batch, field_name, to_column(cells[a:b], shelf)) for batch, (a, b) in spans]
        else:
            raise MismatchError(
                f"The field {field_name!r} has {counted(len(cells), 'cell')}, for {counted(len(rows), 'row')}."
            )
        names = dict.fromkeys([*rows.fields, field_name])
        self._table.recipe = rows.recipe.voiding([field_name]).holding(batches, names, shelf).noted()

    def add_fieldarray(self, field_name: str, fieldarray: FieldArray) -> None:
        """Add or replace a field, with a copy of the cells."""
        check_type(fieldarray, FieldArray, "For a list, use add_field.")
        self.add_field(field_name, fieldarray)

    def copy_field(self, field_name: str, new_field_name: str) -> Self:
        return self._through(CopyField(field_name, new_field_name))

    def rename_field(self, field_name: str, new_field_name: str) -> Self:
        return self._through(RenameField(field_name, new_field_name))

    def delete_field(self, field_name: str) -> Self:
        return self._through(DeleteField(field_name))

    def add_seq_len(self, field_name: str, new_field_name: str = "seq_len") -> Self:
        return self._through(AddSeqLen(field_name, new_field_name))

    def set_per_token(self, field_name: str, ids_field: str = "input_ids", pad_val: Any = 0) -> Self:
        """Declare that a field has a value for each id, so that the pipes cut, pad and pack it with the ids."""
        return self._through(SetPerToken(field_name, ids_field, pad_val))

    def _through(self, stage: FieldStage) -> Self:
        self._table.recipe = stage.applied_to(self._table)
        self._follow(stage)
        return self

    def _follow(self, stage: FieldStage) -> None:
        """Pad settings move and go with their field."""
        if (self._collator or self._vocabs) and isinstance(stage, RenameField | DeleteField):
            self.collator._move_field(stage.field_name, next(iter(stage.writes), None))

    # Batching

    @property
    def collator(self) -> Collator:
        """Pads a list of rows, and ids with the pad id of their vocabulary unless `set_pad` says otherwise."""
        if self._collator is None:
            self._collator = Collator()
        pads: dict[str, tuple[Any, str]]
        pads = {name: (pad, "right") for name, vocab in self._vocabs.items() if (pad := _pad_id(vocab)) is not None}
        for name, field in self._recipe.schema.items():
            if isinstance(field.pad, Real):
                pads[name] = field.pad, field.pad_side
            elif field.parallel and isinstance(field.parallel.fill, Real):
                pads[name] = field.parallel.fill, "right"
        for name in self._padded | pads.keys():
            self._collator.default_pad(name, *pads.get(name, (0, "right")))
        self._padded = set(pads)
        return self._collator

    def set_pad(
        self,
        field_name: Hashable,
        pad_val: Any = 0,
        dtype: Any = None,
        backend: str | None = None,
        pad_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Collator:
        return self.collator.set_pad(field_name, pad_val, dtype, backend, pad_fn)

    def set_ignore(self, *field_names: Hashable) -> Collator:
        return self.collator.set_ignore(*field_names)


def _pad_id(vocab: Any) -> int | None:
    """As Pad does, it takes the EOD id for a tokenizer without a pad token."""
    pad_id: int | None = vocab.padding_idx
    return getattr(vocab, "eod_id", None) if pad_id is None else pad_id
