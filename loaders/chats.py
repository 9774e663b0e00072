"""Conversations from the records and the tables of any format."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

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
from databundle.loaders.cutting import Options

USE_CHAT = "This looks like chat data: pass --chat to read conversations."


def chat_keys(options: Options) -> tuple[str, ...]:
    """All that a conversation may be read from."""
    return KEYS if options.chat == SHAPE_KEYS else options.chat and (*options.chat, *SIDE_KEYS)


def looks_like_chat(names: Iterable[str]) -> bool:
    """By the dotted keys of a record or a table. A header's names may have run together."""
    keys = {key.partition(".")[0].strip().lower() for name in names for key in re.split("[;|\t]", name)}
    return has_shape(keys)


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
