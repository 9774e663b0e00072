"""One field, by itself or of a dataset, which can be changed through it."""

from __future__ import annotations

import builtins
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn, Self, SupportsIndex

import numpy as np

from databundle.arrays.boxing import Shelf
from databundle.base.errors import UsageError
from databundle.base.terminal import log
from databundle.recipe.recipe import Recipe
from databundle.tables.applying import Job
from databundle.tables.refusals import checked_name
from databundle.tables.results import Cells, as_list
from databundle.tables.table import Table, to_batches

_TRUE = ("true", "t", "yes", "y")
_FALSE = ("false", "f", "no", "n", "")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)")


class FieldArray(Cells):
    """A named column of cells, as in fastNLP. `DataSet.add_fieldarray` copies one into a dataset."""

    def __init__(self, name: str, content: Iterable[Any]) -> None:
        cells, shelf = as_list(content, f"The field {checked_name(name)!r}"), Shelf()
        self._show(Table(Recipe().holding(to_batches({name: cells}, shelf), [name], shelf)), name)

    def _show(self, table: Table, name: str) -> None:
        table.require(name)
        super().__init__(table.rows(), name)
        self._table = table

    def append(self, val: Any) -> None:
        self._table.append({self.name: val})
        self._rows = self._table.rows()

    def pop(self, index: SupportsIndex) -> None:
        cells = self.content
        del cells[self._rows.position(index)]
        self._show(FieldArray(self.name, cells)._table, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return FieldArray, (self.name, self.content)

    def get(self, indices: Any) -> Any:
        return self[indices]

    def __setitem__(self, index: SupportsIndex, cell: Any) -> None:
        self._table.require(self.name)
        self._rows = self._table.rows()
        self._rows.write(index, {self.name: cell})

    def value_count(self) -> Counter[Any]:
        """How often each value occurs, at any depth of lists."""
        return Counter(_leaves(self))

    def split(self, sep: str | None = None, inplace: builtins.bool = True) -> Self | Cells:
        return self._converted(operator.methodcaller("split", sep), inplace)

    def lower(self, inplace: builtins.bool = True) -> Self | Cells:
        return self._converted(operator.methodcaller("lower"), inplace)

    def upper(self, inplace: builtins.bool = True) -> Self | Cells:
        return self._converted(operator.methodcaller("upper"), inplace)

    def int(self, inplace: builtins.bool = True) -> Self | Cells:
        return self._converted(int, inplace)

    def float(self, inplace: builtins.bool = True) -> Self | Cells:
        return self._converted(float, inplace)

    def bool(self, inplace: builtins.bool = True) -> Self | Cells:
        """Text is read for what it says, so "False", "no" and "0" are false."""
        unclear: list[str] = []
        converted = self._converted(partial(_truth, unclear), inplace)
        if unclear:
            log.warning(
                f"{self.name!r} has text that says neither true nor false, such as {unclear[0][:40]!r}. It was taken "
                "as true. To decide otherwise, use apply_field on the text."
            )
        return converted

    def _converted(self, convert: Callable[[Any], Any], inplace: builtins.bool) -> Self | Cells:
        def each(cell: Any) -> Any:
            return list(map(each, cell)) if isinstance(cell, list) else convert(cell)

        self._table.require(self.name)
        (results,) = Job(each, self.name, self.name if inplace else None).run({"": self._table})[""].values()
        if not inplace:
            return results
        self._rows = self._table.rows()
        return self


class Column(FieldArray):
    """What `dataset[name]` gives. Changes made through it reach the dataset."""

    def __init__(self, table: Table, name: str) -> None:
        self._show(table, name)

    def append(self, val: Any) -> NoReturn:
        raise UsageError("One field of a dataset cannot grow alone. Use dataset.append(row).")

    def pop(self, index: SupportsIndex) -> NoReturn:
        raise UsageError("One field of a dataset cannot shrink alone. Use dataset.delete_instance(index).")

    __reduce__ = Cells.__reduce__


def _truth(unclear: list[str], cell: Any) -> bool:
    if not isinstance(cell, str):
        return bool(cell)
    word = cell.strip().lower()
    if word in _TRUE or word in _FALSE:
        return word in _TRUE
    if _NUMBER.fullmatch(word):
        return float(word) != 0
    if not unclear:
        unclear.append(cell)
    return True


def _leaves(cells: Iterable[Any]) -> Iterator[Any]:
    for cell in cells:
        if isinstance(cell, list | tuple | np.ndarray):
            yield from _leaves(cell)
        else:
            yield cell
