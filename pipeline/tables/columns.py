"""One field of a dataset, as a sequence that behaves like a list and keeps its cells in Arrow."""

from __future__ import annotations

import builtins
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Self, SupportsIndex

import numpy as np
import pyarrow as pa

from databundle.arrays.cells import to_cells
from databundle.tables.refusals import WrongTypeError
from databundle.tables.snapshots import snapshot
from databundle.tables.table import Rows, Table

_SHOWN_CELLS = 100


def as_list(cells: Any, what: str) -> list[Any]:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return [cell for chunk in getattr(cells, "chunks", [cells]) for cell in to_cells(chunk)]
    if isinstance(cells, str | bytes | Mapping) or not isinstance(cells, Iterable):
        raise WrongTypeError(f"{what} must be a list with a cell for each row, not {type(cells).__name__}.")
    if isinstance(cells, Iterator):  # It may yield one buffer again and again.
        return list(map(snapshot, cells))
    return cells if type(cells) is list else list(cells)


class Cells(Sequence[Any]):
    """Compares equal to a list of the same cells."""

    def __init__(self, rows: Rows, name: str) -> None:
        self._rows = rows
        self.name = name

    @property
    def content(self) -> list[Any]:
        """A new list of all the cells."""
        return list(self)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return self._rows.cells(self.name)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = range(len(self))[index]
        if isinstance(index, list | range) or np.ndim(index):
            return [self._rows.read(row, [self.name])[self.name] for row in index]
        return self._rows.read(index, [self.name])[self.name]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | Cells):
            return NotImplemented
        return len(self) == len(other) and all(a is b or a == b for a, b in zip(self, other, strict=True))

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.content,)

    def __repr__(self) -> str:
        shown = repr(list(islice(self, _SHOWN_CELLS)))
        return shown if len(self) <= _SHOWN_CELLS else f"{shown[:-1]}, ... {len(self) - _SHOWN_CELLS:,} more]"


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
        from databundle.tables.applying import Job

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
