"""A table of rows, which may be larger than memory."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, Self, SupportsIndex, overload

import numpy as np

from databundle.arrays.boxing import PICKLING_SHELVES, Shelf
from databundle.arrays.cells import to_column
from databundle.arrays.tokens import with_new_cells
from databundle.base.errors import UsageError
from databundle.base.terminal import counted, log
from databundle.recipe import reading
from databundle.recipe.recipe import Recipe
from databundle.tables import conversions, display, saving, selection
from databundle.tables.applying import Job, shows_bar, without_rows
from databundle.tables.collator import Collator
from databundle.tables.columns import Column
from databundle.tables.field_stages import AddSeqLen, CopyField, DeleteField, FieldStage, RenameField, SetPerToken
from databundle.tables.instance import Instance
from databundle.tables.refusals import (
    MismatchError,
    MissingError,
    NoRowError,
    WrongTypeError,
    check_type,
    checked_name,
)
from databundle.tables.results import as_list
from databundle.tables.table import Table, records, to_batches


class DataSet:
    """Made from a dict of equally long columns or a list of Instances. A cell may be any Python object."""

    def __init__(self, data: Mapping[str, Any] | Sequence[Mapping[str, Any]] | Recipe | None = None) -> None:
        self._table = Table(data if isinstance(data, Recipe) else Recipe())
        self._collator: Collator | None = None
        self._vocabs: Mapping[str, Any] = {}  # Those of its bundle, for their pad ids.
        self._padded: set[str] = set()  # The fields whose default pad the collator was told.
        if isinstance(data, Mapping):
            columns = {checked_name(name): as_list(cells, f"The field {name!r}") for name, cells in data.items()}
            lengths = {name: len(cells) for name, cells in columns.items()}
            if len(set(lengths.values())) > 1:
                raise MismatchError(f"The fields must be equally long, but their lengths are {lengths}.")
            shelf = Shelf()
            self._table.recipe = Recipe().holding(to_batches(columns, shelf), columns, shelf)
        elif isinstance(data, list | tuple):
            for instance in data:
                self.append(instance)
            self._table.written_rows()
        elif not (data is None or isinstance(data, Recipe)):
            raise WrongTypeError(
                f"A DataSet takes a dict of columns or a list of Instances, not {type(data).__name__}."
            )

    @property
    def _recipe(self) -> Recipe:
        return self._table.recipe

    @_recipe.setter
    def _recipe(self, recipe: Recipe) -> None:
        self._table.recipe = recipe

    # Rows

    def __len__(self) -> int:
        return len(self._table)

    def get_length(self) -> int:
        return len(self)

    def __iter__(self) -> Iterator[Instance]:
        recipe, names = self._table.recipe, self._table.fields()
        for batch in reading.batches(recipe):
            yield from (Instance(**row) for row in records(batch, list(dict.fromkeys([*names, *batch.fields]))))

    @overload
    def __getitem__(self, index: str) -> Column: ...
    @overload
    def __getitem__(self, index: SupportsIndex) -> Instance: ...
    @overload
    def __getitem__(self, index: slice | list[int]) -> DataSet: ...
    def __getitem__(self, index: Any) -> Column | Instance | DataSet:
        if isinstance(index, str):
            return self.get_field(index)
        if isinstance(index, slice | list | range) or getattr(index, "ndim", 0) > 0:
            return derived(self, self._selected(index))
        if not hasattr(index, "__index__"):
            raise MissingError(
                f"A DataSet is indexed by a field name, a row, a slice or a list of rows, not {index!r}."
            )
        rows = self._table.rows()
        return Instance(**rows.read(index, rows.fields))

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Instance]:
        """How a torch DataLoader asks for a batch."""
        if self._table.is_lazy and (torch := sys.modules.get("torch")) and torch.utils.data.get_worker_info():
            log.warning("Each DataLoader worker is preparing the whole dataset. To do it once, read dataset[0] first.")
        rows = self._table.rows()
        return [Instance(**rows.read(index, rows.fields)) for index in indices]

    def _selected(self, index: Any) -> Recipe:
        rows = self._table.written_rows()
        if isinstance(index, slice):
            index = range(len(rows))[index]
            if index.step == 1:
                return selection.sliced(rows, index.start, index.stop)
        positions = np.asarray(index)
        if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
            raise WrongTypeError("A list of rows must hold whole numbers only. To filter by a condition, use drop.")
        for extreme in (positions.min(), positions.max()) if positions.size else ():
            rows.position(extreme)
        return selection.taken(rows, positions.astype(np.int64) % max(len(rows), 1))

    def __setitem__(self, index: SupportsIndex, instance: Mapping[str, Any]) -> None:
        if isinstance(index, str):
            raise WrongTypeError("Only rows can be assigned. To set a field, use add_field(name, cells).")
        check_type(instance, Mapping)
        rows = self._table.rows()
        if instance.keys() != set(rows.fields):
            raise _OtherFieldsError(f"The row has the fields {list(instance)}, but needs {rows.fields}.")
        rows.write(index, instance)

    def append(self, instance: Mapping[str, Any]) -> None:
        check_type(instance, Mapping, "Make each row an Instance or a dict.")
        self._table.append(instance.fields if isinstance(instance, Instance) else instance)

    def delete_instance(self, index: SupportsIndex) -> Self:
        rows = self._table.written_rows()
        mask = np.zeros(len(rows), bool)
        mask[rows.position(index)] = True
        self._table.recipe = selection.dropped(rows, mask, "by delete_instance")
        return self

    def drop(self, func: Callable[[Instance], Any], inplace: bool = True) -> DataSet:
        """Remove the rows for which `func` is true."""
        return self._becoming(without_rows(func, self._table), inplace)

    def split(self, ratio: float, shuffle: bool = True) -> tuple[DataSet, DataSet]:
        """Two datasets, of which the first has `int(ratio * len(self))` rows. NumPy's global generator shuffles."""
        if not isinstance(ratio, Real) or not 0 < ratio < 1:
            raise WrongTypeError(f"ratio must be a float between 0 and 1, not {ratio!r}.")
        if (length := len(self._table.rows())) < 2:
            raise MismatchError(f"A split needs at least 2 rows, and the dataset has {length}.")
        if not (count := int(ratio * length)):
            raise NoRowError(f"A ratio of {ratio} takes none of the {length} rows. Raise it.")
        if not shuffle:
            return self[:count], self[count:]
        order = np.random.permutation(length)
        return derived(self, self._selected(order[:count])), derived(self, self._selected(order[count:]))

    def concat(self, dataset: DataSet, inplace: bool = True, field_mapping: Mapping[str, str] | None = None) -> DataSet:
        """Add the rows of `dataset`, whose field names `field_mapping` maps to ours. Its other fields are left out."""
        check_type(dataset, DataSet)
        ours, theirs, mapping = self._table.written_rows(), dataset._table.written_rows(), field_mapping or {}
        offered = {name: name for name in theirs.fields if name not in mapping}
        offered |= {new: old for old, new in mapping.items() if old in theirs.fields}
        if lacking := [name for name in ours.fields if name not in offered]:
            raise MismatchError(f"The other dataset lacks the fields {lacking}. Add them, or give a field_mapping.")
        names = {name: offered[name] for name in ours.fields or offered}
        return self._becoming(selection.concatenated(ours, theirs, names), inplace)

    def _becoming(self, recipe: Recipe, inplace: bool) -> DataSet:
        if not inplace:
            return derived(self, recipe)
        self._table.recipe = recipe
        return self

    # Fields

    def __contains__(self, field_name: object) -> bool:
        return field_name in self._table.fields()

    def has_field(self, field_name: str) -> bool:
        return field_name in self

    def get_field(self, field_name: str) -> Column:
        return Column(self._table, field_name)

    def get_all_fields(self) -> dict[str, Column]:
        return {name: self.get_field(name) for name in self._table.rows().fields}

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

    # Functions. With `lazy=True` there are no results yet, and each method returns the dataset.

    def apply(
        self,
        func: Callable[[Any], Any],
        new_field_name: str | None = None,
        num_proc: int = 0,
        progress_bar: str | None = "rich",
        progress_desc: str = "",
        *,
        show_progress_bar: bool = True,
        batched: bool = False,
        lazy: bool = False,
    ) -> Any:
        """The results of `func(instance)`, which are also stored if `new_field_name` is given."""
        show = shows_bar(progress_bar, show_progress_bar)
        return self._run(Job(func, None, new_field_name, num_proc, batched, lazy, progress_desc, show))

    def apply_field(
        self,
        func: Callable[[Any], Any],
        field_name: str,
        new_field_name: str | None = None,
        num_proc: int = 0,
        progress_desc: str | None = None,
        progress_bar: str | None = "rich",
        *,
        show_progress_bar: bool = True,
        batched: bool = False,
        lazy: bool = False,
    ) -> Any:
        """The results of `func(cell)`, which are also stored if `new_field_name` is given."""
        self._table.require(field_name)
        show = shows_bar(progress_bar, show_progress_bar)
        return self._run(Job(func, field_name, new_field_name, num_proc, batched, lazy, progress_desc, show))

    def apply_more(
        self,
        func: Callable[[Any], Any],
        modify_fields: bool = True,
        num_proc: int = 0,
        progress_desc: str = "",
        progress_bar: str | None = "rich",
        *,
        show_progress_bar: bool = True,
        batched: bool = False,
        lazy: bool = False,
    ) -> Any:
        """`{field: results}`, where `func(instance)` returns a dict of fields."""
        show = shows_bar(progress_bar, show_progress_bar)
        return self._run(Job(func, None, None, num_proc, batched, lazy, progress_desc, show, True, modify_fields))

    def apply_field_more(
        self,
        func: Callable[[Any], Any],
        field_name: str,
        modify_fields: bool = True,
        num_proc: int = 0,
        progress_desc: str | None = None,
        progress_bar: str | None = "rich",
        *,
        show_progress_bar: bool = True,
        batched: bool = False,
        lazy: bool = False,
    ) -> Any:
        """`{field: results}`, where `func(cell)` returns a dict of fields."""
        self._table.require(field_name)
        show = shows_bar(progress_bar, show_progress_bar)
        return self._run(Job(func, field_name, None, num_proc, batched, lazy, progress_desc, show, True, modify_fields))

    def _run(self, job: Job) -> Any:
        results = job.run({"": self._table})
        if job.lazy:
            return self
        return results[""] if job.many else next(iter(results[""].values()))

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

    # In and out

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder in the format of `DataBundle.save`, with the one split "train"."""
        vocabs = {name: vocab for name, vocab in self._vocabs.items() if name in self}
        saving.save(path, {"train": (self._recipe, self.collator)}, vocabs)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> DataSet:
        splits, vocabs = saving.load(path)
        if len(splits) != 1:
            raise UsageError(f"{path} holds the splits {list(splits)}, not one dataset. Use DataBundle.load.")
        ((recipe, collator),) = splits.values()
        dataset = DataSet(recipe)
        dataset._collator, dataset._vocabs = collator, vocabs
        return dataset

    @classmethod
    def from_arrow(cls, table: Any) -> Self:
        return cls(conversions.from_arrow(table))

    def to_arrow(self) -> Any:
        return conversions.to_arrow(self._table.written_rows())

    @classmethod
    def from_datasets(cls, dataset: Any) -> Self:
        """From a Hugging Face Dataset, whose buffers it shares."""
        return cls(conversions.from_datasets(dataset))

    def to_datasets(self) -> Any:
        return conversions.to_datasets(self._table.written_rows())

    @classmethod
    def from_pandas(cls, df: Any) -> Self:
        return cls(conversions.from_pandas(df))

    def to_pandas(self) -> Any:
        return conversions.to_pandas(self._table.written_rows())

    def to_csv(self, path: str | os.PathLike[str], *, escape_formulas: bool = True) -> None:
        rows = self._table.written_rows()
        conversions.to_csv(rows.batches, rows.fields, path, escape_formulas)

    def __repr__(self) -> str:
        return display.dataset_text(self._table)

    def _repr_html_(self) -> str:
        return display.as_html(display.dataset_html(self._table))

    def __copy__(self) -> DataSet:
        return derived(self, self._table.recipe)

    def __deepcopy__(self, memo: dict[int, Any]) -> DataSet:
        return copy.copy(self)  # A recipe never changes, so there is nothing to copy.

    def __getstate__(self) -> dict[str, Any]:
        # With the rows in place of the stages, as these may hold lambdas, and would run again in every receiver.
        rows = self._table.written_rows()
        table = Table(rows.recipe.holding(rows.batches, rows.fields))
        return {**vars(self), "_table": table, "_trusted": PICKLING_SHELVES}


class _OtherFieldsError(MismatchError, KeyError):
    """A row was assigned with other fields than the dataset has."""


def _pad_id(vocab: Any) -> int | None:
    """As Pad does, it takes the EOD id for a tokenizer without a pad token."""
    pad_id: int | None = vocab.padding_idx
    return getattr(vocab, "eod_id", None) if pad_id is None else pad_id


def derived(dataset: DataSet, recipe: Recipe) -> DataSet:
    """A new dataset over `recipe`, with a copy of the pad settings of `dataset`."""
    twin = DataSet(recipe)
    twin._collator, twin._vocabs, twin._padded = copy.copy(dataset._collator), dict(dataset._vocabs), dataset._padded
    return twin
