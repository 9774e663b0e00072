"""A field compared with one value: a bool for each row, as Python's operator gives for its cell."""

import operator
from collections.abc import Callable, Iterable
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.cells import to_cells
from databundle.base.terminal import log
from databundle.tables.refusals import WrongTypeError
from databundle.tables.table import Rows

Mask = npt.NDArray[np.bool_]
Operator = Callable[[Any, Any], Any]

_SCALARS = (type(None), str, bytes, Number, np.generic, date, time, timedelta, Enum)
_TEXT = (pa.string(), pa.large_string())
_EXACT_IN_FLOAT = 1 << 53
_IN_ARROW: dict[Operator, str] = {
    operator.eq: "equal",
    operator.ne: "not_equal",
    operator.lt: "less",
    operator.le: "less_equal",
    operator.gt: "greater",
    operator.ge: "greater_equal",
}


def compared(rows: Rows, name: str, compare: Operator, value: object) -> Any:
    """A mask, or NotImplemented if `value` is no scalar. A missing cell is neither less nor greater than anything."""
    if not isinstance(value, _SCALARS):
        return NotImplemented
    if isinstance(value, np.number | np.bool_ | np.str_) and not isinstance(value, np.timedelta64):
        value = value.item()
    columns = [batch.column(name) for batch in rows.batches]
    if rows.edits or rows.added or not columns:
        return _cell_by_cell(rows.cells(name), compare, value, name, 0)
    masks = [
        _cell_by_cell(to_cells(column), compare, value, name, start)
        if (mask := _in_arrow(column, compare, value)) is None
        else mask
        for column, start in zip(columns, rows.starts, strict=False)
    ]
    _warn_of_other_kind({column.type for column in columns}, name, value)
    return np.concatenate(masks)


def _in_arrow(column: pa.Array, compare: Operator, value: Any) -> Mask | None:
    """None where Arrow might round, or differ from Python in another way."""
    kind = column.type
    is_small_int = type(value) is int and abs(value) <= _EXACT_IN_FLOAT
    if kind in _TEXT and type(value) is str and value.isprintable():  # Which a lone surrogate is not.
        scalar = pa.scalar(value, kind)
    elif pa.types.is_signed_integer(kind) and is_small_int:
        scalar = pa.scalar(value, pa.int64())
    elif kind in (pa.float32(), pa.float64()) and (type(value) is float or is_small_int):
        scalar = pa.scalar(float(value))
    else:
        return None
    return np.asarray(pc.call_function(_IN_ARROW[compare], [column, scalar]).fill_null(compare is operator.ne))


def _cell_by_cell(cells: Iterable[Any], compare: Operator, value: Any, name: str, first_row: int) -> Mask:
    orders = compare not in (operator.eq, operator.ne)
    verdicts = bytearray()
    for row, cell in enumerate(cells, first_row):
        whole = cell.tolist() if getattr(cell, "ndim", 0) else cell  # An array would compare item by item.
        try:
            verdicts.append(not (orders and cell is None) and bool(compare(whole, value)))
        except TypeError:
            raise WrongTypeError(
                f"Row {row} of {name!r} is of type {type(cell).__name__}, which cannot be compared with {value!r}. "
                "Convert the column first, as with its int() or float(), or use filter with a function."
            ) from None
    return np.frombuffer(verdicts, bool)


def _warn_of_other_kind(kinds: set[pa.DataType], name: str, value: object) -> None:
    """Numbers read from CSV are text, and labels that were indexed are numbers."""
    if isinstance(value, Number) and kinds.issubset(_TEXT):
        log.warning("%r holds text, so no cell equals the number %r. Use the column's int() or float().", name, value)
    elif isinstance(value, str) and all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds):
        log.warning("%r holds numbers, so no cell equals the text %r.", name, value)
