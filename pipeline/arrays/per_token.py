"""Fields with a value for each token, of any type: reading them beside their ids, and moving them alike."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.arrays.cells import evened
from databundle.arrays.ids import Offsets, is_list, unnest
from databundle.arrays.tokens import Tokens
from databundle.base.errors import InputError, RowError


def _flattened(column: pa.Array, depth: int) -> tuple[pa.Array, Offsets | None]:
    """The items, and where each row's begin. None for a column that does not hold lists."""
    column = evened(column, lambda cell: bool(hasattr(cell, "__len__") and len(cell) and np.ndim(cell[0]) == 0))
    edges = None
    for _ in range(depth):
        if not is_list(column.type):
            break
        column, offsets = unnest(column)
        edges = offsets if edges is None else offsets[edges]
    return column, edges


def runs_parallel(batch: Batch, name: str, ids: str) -> bool:
    with contextlib.suppress(RowError):
        values_beside(batch, name, ids, Tokens.read(batch, ids))
        return True
    return False


def values_beside(batch: Batch, name: str, ids: str, tokens: Tokens) -> pa.Array:
    """The field's values end to end, one for each id."""
    items, edges = _flattened(batch[name], 1 if tokens.documents is None else 2)
    if edges is None:
        items, edges = items[:0], np.zeros(len(batch) + 1, np.int64)
    ours, theirs = np.diff(edges), np.diff(tokens.row_offsets)
    for row in np.flatnonzero(ours != theirs)[:1].tolist():
        problem = (
            f"{name!r} goes token by token with {ids!r}, but here their lengths are {ours[row]} and {theirs[row]}."
        )
        raise RowError(row, InputError(f"{problem} Mend the row, or give {name!r} another name while the pipes run."))
    return items


def extended(items: pa.Array, more: Sequence[Any]) -> pa.Array:
    """The items and then some more, in a type that holds both."""
    added = pa.array(more)
    if pa.types.is_null(items.type) or (pa.types.is_integer(items.type) and pa.types.is_floating(added.type)):
        items = items.cast(added.type)
    elif pa.types.is_integer(items.type) and any(value not in (0, 1, None) for value in more):
        items = items.cast(pa.int32() if items.type.bit_width < 32 or items.type == pa.int32() else pa.int64())
    try:
        return pa.concat_arrays([items, added.cast(items.type)])
    except pa.ArrowException:
        raise RowError(
            0, InputError(f"{more[0]!r} cannot pad a field of {items.type}. Give another pad_val.")
        ) from None
