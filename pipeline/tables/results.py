"""The cells of a field or the results of a function, as a sequence that behaves like a list, kept in Arrow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.cells import to_cells
from databundle.tables.refusals import WrongTypeError
from databundle.tables.snapshots import snapshot
from databundle.tables.table import Rows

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
