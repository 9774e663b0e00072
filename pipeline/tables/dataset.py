"""A table of rows, which may be larger than memory."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Self, SupportsIndex, overload

import numpy as np
import numpy.typing as npt

from databundle.arrays.boxing import PICKLING_SHELVES, Shelf
from databundle.base.errors import UsageError
from databundle.base.terminal import log
from databundle.recipe import reading
from databundle.recipe.recipe import Recipe
from databundle.tables import conversions, display, saving, selection, verbs
from databundle.tables.columns import Column
from databundle.tables.dataset_fields import FieldMethods
from databundle.tables.dataset_functions import ApplyMethods
from databundle.tables.html_table import as_html
from databundle.tables.instance import Instance
from databundle.tables.refusals import (
    MismatchError,
    MissingError,
    NoRowError,
    WrongTypeError,
    check_type,
    checked_name,
)
from databundle.tables.results import Cells, as_list
from databundle.tables.table import Table, records, to_batches


class DataSet(FieldMethods, ApplyMethods):
    """Made from a dict of equally long columns or a list of Instances. A cell may be any Python object."""

    def __init__(self, data: Mapping[str, Any] | Sequence[Mapping[str, Any]] | Recipe | None = None) -> None:
        super().__init__(data if isinstance(data, Recipe) else Recipe())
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
    def __getitem__(self, index: slice | list[int] | list[bool] | list[str] | Cells) -> DataSet: ...
    @overload
    def __getitem__(self, index: npt.NDArray[Any]) -> DataSet: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: SupportsIndex) -> Instance: ...
    def __getitem__(self, index: Any) -> Column | Instance | DataSet:
        if isinstance(index, str):
            return self.get_field(index)
        if isinstance(index, list) and index and all(isinstance(name, str) for name in index):
            return self._with_only(index)
        if isinstance(index, Cells):
            index = index.content
        if isinstance(index, slice | list | range) or getattr(index, "ndim", 0) > 0:
            return derived(self, selection.selected(self._table.written_rows(), index))
        if not (hasattr(index, "__index__") or isinstance(index, np.bool_)):
            raise MissingError(
                f"A DataSet is indexed by a field name, a row, a list of either, a slice or a mask, not {index!r}."
            )
        rows = self._table.rows()
        instance = Instance(**rows.read(index, rows.fields))
        instance._vocabs = self._vocabs
        return instance

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> list[Instance]:
        """How a torch DataLoader asks for a batch."""
        if self._table.is_lazy and (torch := sys.modules.get("torch")) and torch.utils.data.get_worker_info():
            log.warning("Each DataLoader worker is preparing the whole dataset. To do it once, read dataset[0] first.")
        rows = self._table.rows()
        return [Instance(**rows.read(index, rows.fields)) for index in indices]

    def _with_only(self, names: list[str]) -> DataSet:
        for name in names:
            self._table.require(name)
        twin = copy.copy(self)
        for name in self._table.fields():
            if name not in names:
                twin.delete_field(name)
        twin._recipe = replace(twin._recipe, schema={name: twin._recipe.schema[name] for name in names})
        return twin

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
        return self._becoming(verbs.filtered(func, self._table, keep=False), inplace)

    def filter(self, func: Callable[[Instance], Any], *, num_proc: int = 0) -> DataSet:
        """A new dataset of the rows for which `func` is true."""
        return derived(self, verbs.filtered(func, self._table, keep=True, num_proc=num_proc))

    def sort(self, field_name: str, *, reverse: bool = False) -> DataSet:
        """A new dataset in the order of a field. Equal rows keep their order, and NaN and None come last."""
        return derived(self, verbs.sorted_by(self._table, field_name, reverse))

    def shuffle(self, seed: int | None = None) -> DataSet:
        """A new dataset in the order that the pipe Shuffle gives. Without a seed, NumPy's generator picks one."""
        return derived(self, verbs.shuffled(self._table, verbs.checked_seed(seed)))

    def sample(self, n: int, seed: int | None = None) -> DataSet:
        """A new dataset of the first `n` rows of `shuffle(seed)`."""
        return derived(self, verbs.sampled(self._table, n, verbs.checked_seed(seed)))

    def head(self, n: int = 5) -> DataSet:
        """A new dataset of up to `n` first rows. It stops reading when it has them."""
        return derived(self, verbs.head(self._table, n))

    def split(self, ratio: float, shuffle: bool = True, *, seed: int | None = None) -> tuple[DataSet, DataSet]:
        """Two datasets, the first with `int(ratio * len(self))` rows. Without a seed, NumPy's generator shuffles."""
        if not isinstance(ratio, Real) or not 0 < ratio < 1:
            raise WrongTypeError(f"ratio must be a float between 0 and 1, not {ratio!r}.")
        if (length := len(self._table.rows())) < 2:
            raise MismatchError(f"A split needs at least 2 rows, and the dataset has {length}.")
        if not (count := int(ratio * length)):
            raise NoRowError(f"A ratio of {ratio} takes none of the {length} rows. Raise it.")
        if not shuffle:
            return self[:count], self[count:]
        order = (
            np.random.permutation(length) if seed is None else verbs.shuffled_order(length, verbs.checked_seed(seed))
        )
        return self[order[:count]], self[order[count:]]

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
        return display.dataset_text(self._table, self._vocabs)

    def _repr_html_(self) -> str:
        return as_html(display.dataset_html(self._table, self._vocabs))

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


def derived(dataset: DataSet, recipe: Recipe) -> DataSet:
    """A new dataset over `recipe`, with a copy of the pad settings of `dataset`."""
    twin = DataSet(recipe)
    twin._collator, twin._vocabs, twin._padded = copy.copy(dataset._collator), dict(dataset._vocabs), dataset._padded
    return twin
