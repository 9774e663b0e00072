"""Finds the values that a dotted key stands for, and the real keys that are near a wrong one."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.arrays.cells import is_plain, to_cells
from databundle.pipes.where.comparing import simplified

_MOST_KEYS, _KEYS_SHOWN = 10_000, 20


def field_of(key: str, fields: Collection[str]) -> str | None:
    """The field that is called `key`, or else the one that it reaches into."""
    while key and key not in fields:
        key = key.rpartition(".")[0]
    return key or None


def values_of(key: str, batch: Batch) -> list[Any]:
    """None for each row that lacks it."""
    if (name := field_of(key, batch.fields)) is None:
        return [None] * len(batch)
    column, steps = batch[name], key[len(name) :].split(".")[1:]
    while steps and pa.types.is_struct(column.type) and is_plain(column.type) and steps[0] in column.type.names:
        column = column.flatten()[column.type.names.index(steps.pop(0))]
    if column.type == pa.float32():  # Its 0.7 is a little less than the 0.7 of an expression.
        column = column.cast(pa.string()).cast(pa.float64())
    cells = to_cells(column)
    for step in steps:
        cells = [_inside(cell, step) for cell in cells]
    return list(map(simplified, cells))


def _inside(cell: Any, step: str) -> Any:
    """As the loaders do: of a list of objects, what each has under the key."""
    if isinstance(cell, list) and all(isinstance(item, dict) and step in item for item in cell):
        return [item[step] for item in cell]
    return cell.get(step) if isinstance(cell, dict) else None


def keys_in(batches: Iterable[Batch]) -> list[str]:
    """The dotted keys under which some row has a value."""
    keys: dict[str, None] = {}
    for batch in batches:
        for name in batch.fields:
            column = batch[name].drop_null()
            for cell in to_cells(column if pa.types.is_struct(column.type) else column[:1]):
                keys |= dict.fromkeys(_leaves(name, cell))
                if len(keys) > _MOST_KEYS:
                    return list(keys)
    return list(keys)


def _leaves(key: str, cell: Any) -> Iterator[str]:
    pending = [(key, cell)]
    for key, cell in pending:
        if isinstance(cell, dict) and len(pending) < _MOST_KEYS:
            pending += [(f"{key}.{name}", value) for name, value in cell.items()]
        elif cell is not None:
            yield key


def suggestion(key: str, real: Iterable[str]) -> str:
    """Sentences that name the nearest of the real keys, and the first of the others."""
    names = [name for name in real if name != key and len(name) < 200]

    def nearness(name: str) -> float:
        """A key may be right but for the object that it lies in."""
        pairs = (key, name), (key.rpartition(".")[2], name.rpartition(".")[2])
        whole, last = (difflib.SequenceMatcher(None, one.lower(), other.lower()).ratio() for one, other in pairs)
        return whole + last

    if not names:
        return ""
    shown = ", ".join(map(repr, names[:_KEYS_SHOWN])) + ", ..." * (len(names) > _KEYS_SHOWN)
    return f"The nearest is {max(names, key=nearness)!r}, of {shown}. "
