"""Conversations from the records and the tables of any format."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa

from databundle.arrays.conversation import (
    KEYS,
    MESSAGES,
    NO_CONVERSATION,
    SHAPE_KEYS,
    SHAPES,
    SIDE_KEYS,
    Malformed,
    conversation_in,
    has_shape,
)
from databundle.arrays.conversations import as_json
from databundle.arrays.ids import is_list
from databundle.loaders.cutting import Options

USE_CHAT = "This looks like chat data: pass --chat to read conversations."


def chat_keys(options: Options) -> tuple[str, ...]:
    """All that a conversation may be read from."""
    return KEYS if options.chat == SHAPE_KEYS else options.chat and (*options.chat, *SIDE_KEYS)


def chat_hint(names: Iterable[str]) -> str:
    """For a record or a table that lacks its text, given its dotted keys. A header's names may have run together."""
    keys = {key.partition(".")[0].strip().lower() for name in names for key in re.split("[;|\t]", name)}
    return f"{USE_CHAT} " * has_shape(keys)


def no_chat_column(names: Iterable[str], options: Options) -> str:
    wanted = SHAPES if options.chat == SHAPE_KEYS else repr(options.chat[0])
    found = ", ".join(repr(name[:60]) for name in list(names)[:20]) or "none"
    return f"--chat reads {wanted}, but found only: {found}. Name the list of messages with --json-keys."


def conversation_json(record: Mapping[str, Any], messages: Any, options: Options) -> str:
    """`messages` is what the record has under a key that the user has named."""
    if options.chat != SHAPE_KEYS:
        if messages is None:
            raise Malformed(NO_CONVERSATION, no_chat_column(record, options))
        record = {MESSAGES: messages, **{key: record.get(key) for key in SIDE_KEYS}}
    return as_json(conversation_in(record))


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
