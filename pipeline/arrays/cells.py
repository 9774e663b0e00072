"""Python values to Arrow columns and back, unchanged in value and in type.

Ordinary cells get ordinary Arrow types. Tuples and flat arrays are Arrow lists too, so that pipes can read them, and
the name of the list's item says what they were. Whatever is left is boxed, cell by cell.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from functools import reduce
from itertools import chain, pairwise
from operator import iadd
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import HIDDEN, JSON_TEXT
from databundle.arrays.boxing import PICKLED, Shelf, box, unbox
from databundle.arrays.ids import is_list, offsets_of, unnest

_SCALARS = {
    str: pa.large_string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    bytes: pa.large_binary(),
    date: pa.date32(),
}
_ITEM = "item"
_TUPLE = HIDDEN + "tuple"
_ARRAY = HIDDEN + "ndarray"
_NUMPY_SCALARS = HIDDEN + "scalars"
_BOXED = HIDDEN + "json"
_DEEPEST = 12  # Arrow's files allow little nesting, and a list may contain itself.


def to_column(cells: Sequence[Any], shelf: Shelf = PICKLED) -> pa.Array:
    """Arbitrary objects go on `shelf`."""
    return _encode(cells, set(map(type, cells)), shelf, 0)


def _encode(cells: Sequence[Any], kinds: set[type], shelf: Shelf, depth: int) -> pa.Array:
    if kinds <= {NoneType}:
        return pa.nulls(len(cells))
    column = None
    if len(kinds - {NoneType}) == 1 and depth < _DEEPEST:
        (kind,) = kinds - {NoneType}
        if kind in _SCALARS:
            with contextlib.suppress(OverflowError, UnicodeError):
                column = pa.array(cells, _SCALARS[kind])
        elif kind in (list, tuple, dict, np.ndarray):
            present = [cell for cell in cells if cell is not None] if NoneType in kinds else cells
            column = (_structs if kind is dict else _lists)(present, shelf, depth + 1)
            if column is not None and NoneType in kinds:
                missing = np.array([cell is None for cell in cells])
                column = column.take(pa.array(np.cumsum(~missing) - 1, mask=missing))
    if column is None:
        boxes = pa.array([box(cell, shelf) for cell in cells], pa.large_binary())
        column = pa.StructArray.from_arrays([boxes], [_BOXED])
    return column


def _lists(cells: Sequence[Any], shelf: Shelf, depth: int) -> pa.Array | None:
    if isinstance(cells[0], np.ndarray):
        dtype = cells[0].dtype
        if not _in_arrow(dtype) or any(cell.ndim != 1 or cell.dtype != dtype for cell in cells):
            return None
        return _nested(_ARRAY, pa.array(np.concatenate(cells)), map(len, cells))
    flat: list[Any] = reduce(iadd, cells, [])  # Faster than `chain`.
    kinds = set(map(type, flat))
    if isinstance(cells[0], tuple):
        return _nested(_TUPLE, _encode(flat, kinds, shelf, depth), map(len, cells))
    return column_of_lists(flat, kinds, map(len, cells), shelf, depth)


def column_of_lists(
    flat: list[Any], kinds: set[type], lengths: Iterable[int], shelf: Shelf, depth: int = 1
) -> pa.Array:
    """From the items of all the lists in a row, and their types."""
    if len(kinds) == 1 and isinstance(flat[0], np.generic) and _in_arrow(flat[0].dtype):
        return _nested(_NUMPY_SCALARS, pa.array(np.array(flat)), lengths)
    return _nested(_ITEM, _encode(flat, kinds, shelf, depth), lengths)


def _nested(name: str, items: pa.Array, lengths: Iterable[int]) -> pa.Array:
    offsets = offsets_of(np.fromiter(lengths, np.int64))
    return pa.LargeListArray.from_arrays(offsets, items, pa.large_list(pa.field(name, items.type)))


def _in_arrow(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative


def _structs(cells: Sequence[dict[Any, Any]], shelf: Shelf, depth: int) -> pa.Array | None:
    names = list(cells[0])
    if set(map(type, chain.from_iterable(cells))) != {str} or any(list(cell) != names for cell in cells):
        return None
    if not all(name.isprintable() for name in names):
        return None
    members = ([cell[name] for cell in cells] for name in names)
    return pa.StructArray.from_arrays([_encode(each, set(map(type, each)), shelf, depth) for each in members], names)


def to_cells(column: pa.Array) -> list[Any]:
    kind = column.type
    cells: list[Any]
    if is_list(kind):
        items, offsets = unnest(column)
        name = kind.value_field.name
        values = items.to_numpy(zero_copy_only=False) if name in (_ARRAY, _NUMPY_SCALARS) else to_cells(items)
        cells = [values[start:stop] for start, stop in pairwise(offsets.tolist())]
        if rebuild := _REBUILD.get(name):
            cells = list(map(rebuild, cells))
    elif pa.types.is_struct(kind) and not is_plain(kind):
        members = list(map(to_cells, column.flatten()))
        if kind.names == [_BOXED]:
            return [None if data is None else unbox(data) for data in members[0]]
        if kind.names == [JSON_TEXT]:
            return [None if text is None else json.loads(text) for text in members[0]]
        cells = [dict(zip(kind.names, row, strict=True)) for row in zip(*members, strict=True)]
    else:
        cells = column.to_numpy().tolist() if _is_numbers(column) else column.to_pylist()
        return cells
    if column.null_count:
        return [cell if valid else None for cell, valid in zip(cells, column.is_valid().to_pylist(), strict=True)]
    return cells


_REBUILD: dict[str, Callable[[Any], Any]] = {_TUPLE: tuple, _ARRAY: np.array, _NUMPY_SCALARS: list}


def json_column(texts: Sequence[str | None]) -> pa.Array:
    """A column whose cells are what these texts of JSON stand for."""
    strings = pa.array(texts, pa.large_string())
    return pa.StructArray.from_arrays([strings], [JSON_TEXT], mask=strings.is_null() if strings.null_count else None)


def json_texts(column: pa.Array) -> pa.Array | None:
    """The texts of a `json_column`, and None for any other column."""
    return column.field(0) if pa.types.is_struct(column.type) and column.type.names == [JSON_TEXT] else None


def joined(columns: Sequence[pa.Array], shelf: Shelf) -> pa.Array:
    """One column from several, whose types may differ."""
    if len({str(column.type) for column in columns}) == 1:  # Arrow's own comparison takes a tuple for a list.
        return pa.concat_arrays(columns)
    return to_column([cell for column in columns for cell in to_cells(column)], shelf)


def evened(column: pa.Array, is_sequence: Callable[[Any], bool]) -> pa.Array:
    """A column that mixes single sequences with lists of them, or lists with arrays, as one plain Arrow type."""
    if has_boxes(column.type):
        with contextlib.suppress(pa.ArrowException, TypeError, ValueError, OverflowError):  # The caller says why.
            return pa.array([[cell] if is_sequence(cell) else cell for cell in to_cells(column)])
    return column


def cell_reader(column: pa.Array) -> Callable[[int], Any]:
    """The quickest way to read single cells of a column."""
    if not is_plain(column.type):
        return lambda row: to_cells(column.slice(row, 1))[0]
    if _is_numbers(column):
        read: Callable[[int], Any] = column.to_numpy().item
        return read
    if is_list(column.type) and not column.null_count:
        items, offsets = unnest(column)
        if _is_numbers(items):
            values = items.to_numpy()
            return lambda row: values[offsets[row] : offsets[row + 1]].tolist()
    return lambda row: column[row].as_py()


def _is_numbers(column: pa.Array) -> bool:
    return (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)) and not column.null_count


def is_plain(kind: pa.DataType) -> bool:
    """Whether any reader of Arrow gets the same cells from this type as we do."""
    return HIDDEN not in str(kind)


def has_boxes(kind: pa.DataType) -> bool:
    return _BOXED in str(kind) or JSON_TEXT in str(kind)
