"""Columns of conversations. A cell is the list of messages, or a record where there is more, such as tools.

A loader keeps each as JSON text, as Arrow's structs would change the order of keys and the types of numbers.
"""

import json
import re
from collections.abc import Callable, Sequence
from datetime import date, time
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch, unrepaired
from databundle.arrays.cells import json_column, json_texts, to_cells
from databundle.arrays.conversation import (
    KEYS,
    MALFORMED,
    MESSAGES,
    SHAPE_KEYS,
    SIDE_KEYS,
    Conversation,
    Malformed,
    conversation_in,
    is_turn,
)
from databundle.arrays.ids import is_list
from databundle.base.errors import InputError, RowError

_SURROGATE = re.compile("[\ud800-\udfff]")


def conversations_of(batch: Batch, field: str = MESSAGES) -> list[Conversation]:
    """Those of rows made in Python are checked here, and take their tools and the like from the fields beside."""
    column = batch.column(field)
    if json_texts(column) is not None and not column.null_count:
        return list(map(from_cell, to_cells(column)))
    key, others = (field, KEYS) if field in SHAPE_KEYS else (MESSAGES, SIDE_KEYS)
    beside = {name: _cells(batch[name]) for name in others if name in batch and name not in SHAPE_KEYS}
    found = []
    for row, cell in enumerate(_cells(column)):
        record = {name: cells[row] for name, cells in beside.items()}
        try:
            found.append(conversation_in(record | (cell if isinstance(cell, dict) else {key: cell})))
        except Malformed as error:
            raise RowError(row, InputError(error.args[1])) from None
    return found


def _cells(column: pa.Array) -> list[Any]:
    if pa.types.is_list(column.type):  # From a table, as Python's lists become large lists.
        return table_cells(column)
    return [_from_pandas(cell) if isinstance(cell, np.ndarray) else cell for cell in to_cells(column)]


def _from_pandas(value: Any) -> Any:
    """It makes arrays of a table's lists, and keeps the nulls of its structs."""
    if isinstance(value, dict):
        return {key: _from_pandas(each) for key, each in value.items() if each is not None}
    return list(map(_from_pandas, value.tolist())) if isinstance(value, np.ndarray) else value


def table_cells(column: pa.Array) -> list[Any]:
    """As JSON would have had them. A struct has every key that any row has, so its nulls stand for absent keys."""
    return list(map(_restorer(column.type), column.to_pylist()))


def _restorer(kind: pa.DataType) -> Callable[[Any], Any]:
    if isinstance(kind, pa.JsonType):
        return _from_json
    if isinstance(kind, pa.StructType):
        members = {member.name: _restorer(member.type) for member in kind}
        return lambda cell: cell and {name: members[name](each) for name, each in cell.items() if each is not None}
    if isinstance(kind, pa.MapType):
        value = _restorer(kind.item_type)
        return lambda cell: None if cell is None else {name: value(each) for name, each in cell}
    if is_list(kind):
        item = _restorer(kind.value_type)
        return lambda cell: cell and list(map(item, cell))
    return lambda cell: cell


def _from_json(cell: str | None) -> Any:
    """Bad JSON stays text, for the checks that name its row."""
    try:
        return cell and json.loads(cell)
    except (ValueError, RecursionError):
        return cell


def from_cell(cell: Any) -> Conversation:
    """For what `as_json` wrote."""
    return Conversation(cell) if isinstance(cell, list) else conversation_in(cell)


def holds_conversations(column: pa.Array) -> bool:
    if json_texts(column) is not None:
        return True
    if not pa.types.is_struct(column.type.value_type if is_list(column.type) else column.type):
        return False
    first = next(iter(_cells(column.drop_null()[:1])), None)
    if isinstance(first, dict):
        return not first.keys().isdisjoint(SHAPE_KEYS)
    return isinstance(first, list | tuple) and any(map(is_turn, first))


def _spelled(value: object) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


def as_json(conversation: Conversation, *, sort_keys: bool = False) -> str:
    record = conversation.record()
    cell = record if len(record) > 1 else record[MESSAGES]
    try:
        return json.dumps(cell, ensure_ascii=False, separators=(",", ":"), default=_spelled, sort_keys=sort_keys)
    except (TypeError, ValueError, RecursionError) as error:
        raise Malformed(MALFORMED, f"The conversation must be what JSON can hold, but {error}.") from None


def conversation_columns(name: str, texts: Sequence[str | None]) -> dict[str, pa.Array]:
    """The field for results of `as_json`, and its `unrepaired` companion if it has a lone surrogate."""
    try:
        return {name: json_column(texts)}
    except UnicodeEncodeError:
        shown = [text and _SURROGATE.sub("\ufffd", text) for text in texts]
    raw = [
        text.encode(errors="surrogatepass") if text and text != clean else None
        for text, clean in zip(texts, shown, strict=True)
    ]
    return {name: json_column(shown), unrepaired(name): pa.array(raw, pa.large_binary())}
