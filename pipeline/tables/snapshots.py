"""Copies of cells that wait to be written into a column, so that the caller may reuse its lists and arrays."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.boxing import Shelf
from databundle.arrays.cells import column_of_lists, to_column

_UNCHANGING = frozenset({str, int, float, bool, bytes, type(None), *np.sctypeDict.values()})


def snapshot(cell: Any) -> Any:
    """What a column stores by value is copied, at every depth. Any other object is kept, as a column keeps it."""
    if type(cell) in _UNCHANGING:
        return cell
    try:
        return _copied(cell)
    except RecursionError:  # It contains itself.
        return cell


def column_of_snapshots(cells: Iterator[Any], shelf: Shelf) -> pa.Array:
    """Flat lists, the usual result of a function, are copied straight into one, as their column needs them."""
    flat: list[Any] = []
    lengths: list[int] = []
    kinds: set[type] = set()
    for cell in cells:
        if type(cell) is list:
            kinds.update(map(type, cell))
            if kinds <= _UNCHANGING:
                flat += cell
                lengths.append(len(cell))
                continue
        earlier = [flat[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]
        return to_column([*earlier, snapshot(cell), *map(snapshot, cells)], shelf)
    return column_of_lists(flat, kinds, lengths, shelf) if lengths else to_column([], shelf)


def _copied(cell: Any) -> Any:
    kind = type(cell)
    if kind in _UNCHANGING:
        return cell
    if kind is list or kind is tuple:
        return kind(cell if _UNCHANGING.issuperset(map(type, cell)) else map(_copied, cell))
    if kind in (set, bytearray) or (kind is np.ndarray and not cell.dtype.hasobject):
        return cell.copy()
    if kind in (dict, OrderedDict, Counter):
        return kind({key: _copied(value) for key, value in cell.items()})
    if kind is getattr(sys.modules.get("torch"), "Tensor", None) and cell.is_cpu and not cell.requires_grad:
        return cell.clone()
    return cell
