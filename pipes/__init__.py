"""Transformations of a DataBundle, usable alone or chained with `|`."""

import importlib
from typing import Any

_HOMES = {
    "Pipe": "pipe",
    "FixText": "fix_text",
    "Tokenize": "tokenize",
    "AppendEOD": "append_eod",
    "Truncate": "truncate",
    "Pad": "pad",
    "IndexWords": "index_words",
    "ErnieTextFieldReader": "ernie_reader",
    "FieldReader": "field_reader",
    "get_token_penalty_once": "token_penalty",
    "Split": "split",
    "Shuffle": "shuffle",
    "Pack": "pack",
    "Shard": "shard",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
