"""One field of a dataset, through which it can be changed."""

from __future__ import annotations

import builtins
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, SupportsIndex

import numpy as np

from databundle.tables.applying import Job
from databundle.tables.results import Cells
from databundle.tables.table import Table


class Column(Cells):
    """What `dataset[name]` gives. Changes made through it reach the dataset."""

    def __init__(self, table: Table, name: str) -> None:
        table.require(name)
        super().__init__(table.rows(), name)
        self._table = table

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
        return self._converted(bool, inplace)

    def _converted(self, convert: Callable[[Any], Any], inplace: builtins.bool) -> Self | Cells:
        def each(cell: Any) -> Any:
            return list(map(each, cell)) if isinstance(cell, list) else convert(cell)

        self._table.require(self.name)
        (results,) = Job(each, self.name, self.name if inplace else None).run({"": self._table})[""].values()
        if not inplace:
            return results
        self._rows = self._table.rows()
        return self


def _leaves(cells: Iterable[Any]) -> Iterator[Any]:
    for cell in cells:
        if isinstance(cell, list | tuple | np.ndarray):
            yield from _leaves(cell)
        else:
            yield cell
