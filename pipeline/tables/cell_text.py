"""What is shown of a cell: its start, with ids beside their tokens. The work does not grow with the cell."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from databundle.base.terminal import printable
from databundle.tokenizers.vocabulary import TokenVocabulary
from databundle.vocab.vocabulary import Vocabulary

_LONGEST_TOKEN = 40
_DEEPEST = 6


def text_of(cell: Any, limit: int, depth: int = 0) -> str:
    """All of it, or a start that is longer than `limit`."""
    if isinstance(cell, str):
        return cell[: limit + 1]
    if isinstance(cell, np.ndarray) and cell.ndim == 1:
        cell = cell[:limit].tolist()
    if type(cell) is not list and type(cell) is not dict:
        brief = reprlib.Repr()
        brief.maxlevel, brief.maxtuple = 2, limit // 2
        brief.maxstring = brief.maxother = brief.maxlong = 2 * limit + 8  # It cuts the middle out.
        return brief.repr(cell)
    text, end = "[]" if type(cell) is list else "{}"
    for number, item in enumerate(cell):
        if len(text) > limit:
            break
        text += ", " * bool(number) + item_text(item, limit - len(text), depth + 1)
        if type(cell) is dict:
            text += ": " + item_text(cell[item], limit - len(text), depth + 1)
    return text + end


def item_text(item: Any, limit: int, depth: int = 0) -> str:
    """As `text_of`, with text in quotes."""
    if limit < 0 or depth > _DEEPEST:
        return "..."
    return repr(item[: limit + 1]) if isinstance(item, str) else text_of(item, limit, depth)


def size_of(cell: Any) -> str:
    """For a cell that is cut short."""
    if isinstance(cell, str):
        return f" ({len(cell):,} characters)"
    return f" ({len(cell):,} items)" if isinstance(cell, list | tuple) and len(cell) > 1 else ""


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def with_tokens(cell: Any, vocab: Vocabulary | None, most: int) -> Sequence[tuple[int, str]]:
    """The first ids of a cell, each with its token. Empty for anything but an id or a list of ids of the vocabulary."""
    ids = cell[:most] if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1 else [cell]
    if vocab is None or not all(type(each) is int or isinstance(each, np.integer) for each in ids):
        return []
    if isinstance(vocab, TokenVocabulary):
        tokens = [vocab.tokenizer.id_to_token(each) for each in ids]
    elif vocab.rebuild:  # A lookup would build the table, and fix the order of the words counted so far.
        return []
    else:
        tokens = [vocab.idx2word.get(each) for each in ids]
    # Where the words are numbers themselves, nothing tells whether the field has been indexed yet.
    if not any(tokens) or not all(isinstance(token, str | None) for token in tokens):
        return []
    return [(int(each), one_line((token or "")[:_LONGEST_TOKEN])) for each, token in zip(ids, tokens, strict=True)]
