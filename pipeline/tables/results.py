"""The cells of a field or the results of a function, as a sequence that behaves like a list, kept in Arrow."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.cells import to_cells
from databundle.base.terminal import printable
from databundle.tables.cell_text import item_text
from databundle.tables.comparing import compared
from databundle.tables.refusals import WrongTypeError
from databundle.tables.snapshots import snapshot
from databundle.tables.table import Rows

_SHOWN_CELLS = 10
_CELL_WIDTH = 60


def as_list(cells: Any, what: str) -> list[Any]:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return [cell for chunk in getattr(cells, "chunks", [cells]) for cell in to_cells(chunk)]
    if isinstance(cells, str | bytes | Mapping) or not isinstance(cells, Iterable):
        raise WrongTypeError(f"{what} must be a list with a cell for each row, not {type(cells).__name__}.")
    if isinstance(cells, Iterator):  # It may yield one buffer again and again.
        return list(map(snapshot, cells))
    return cells if type(cells) is list else list(cells)


class Cells(Sequence[Any]):
    """Compared with a list it gives one bool, and with a scalar a NumPy array of a bool for each row."""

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
        if isinstance(index, Cells):
            index = index.content
        if isinstance(index, list | range) or np.ndim(index):
            chosen = self._rows.chosen(index)
            rows = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
            return [self._rows.read(row, [self.name])[self.name] for row in rows.tolist()]
        return self._rows.read(index, [self.name])[self.name]

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, list | Cells):
            return compared(self._rows, self.name, operator.eq, other)
        return len(self) == len(other) and all(a is b or a == b for a, b in zip(self, other, strict=True))

    def __ne__(self, other: object) -> Any:
        if not isinstance(other, list | Cells):
            return compared(self._rows, self.name, operator.ne, other)
        return not self.__eq__(other)

    def __lt__(self, other: object) -> Any:
        return compared(self._rows, self.name, operator.lt, other)

    def __le__(self, other: object) -> Any:
        return compared(self._rows, self.name, operator.le, other)

    def __gt__(self, other: object) -> Any:
        return compared(self._rows, self.name, operator.gt, other)

    def __ge__(self, other: object) -> Any:
        return compared(self._rows, self.name, operator.ge, other)

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.content,)

    def __repr__(self) -> str:
        texts = (printable(item_text(cell, _CELL_WIDTH)) for cell in islice(self, _SHOWN_CELLS))
        shown = [text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 3] + "..." for text in texts]
        if len(self) > _SHOWN_CELLS:
            shown.append(f"... {len(self) - _SHOWN_CELLS:,} more")
        between = ",\n " if sum(map(len, shown)) > 2 * _CELL_WIDTH else ", "
        return f"[{between.join(shown)}]"
