"""Rows as a table of text. A long cell takes a few lines, and is then cut."""

import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from databundle.tables.cell_text import one_line, size_of, text_of, with_tokens
from databundle.vocab.vocabulary import Vocabulary

_CELL_WIDTH = 40
_LINES = 4
_LINES_OF_LONE_ROW = 25


def _lines(cell: Any, vocab: Vocabulary | None, most: int) -> list[str]:
    limit = most * _CELL_WIDTH
    pairs = with_tokens(cell, vocab, limit)
    text = " ".join(f"{index}:{token}" for index, token in pairs) if pairs else one_line(text_of(cell, limit))
    if len(text) <= _CELL_WIDTH:
        return [text]
    lines = textwrap.wrap(text, _CELL_WIDTH, break_on_hyphens=False) or [""]
    return lines if len(lines) <= most and len(text) <= limit else [*lines[: most - 1], "..." + size_of(cell)]


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def text_table(names: Sequence[str], rows: Sequence[Mapping[str, Any]], vocabs: Mapping[str, Vocabulary]) -> str:
    most = _LINES_OF_LONE_ROW if len(rows) == 1 else _LINES
    grid = [[_lines(name, None, _LINES) for name in names]]
    grid += [[_lines(row[name], vocabs.get(name), most) for name in names] for row in rows]
    widths = [max((_width(line) for cell in column for line in cell), default=0) for column in zip(*grid, strict=True)]
    rule = "+" + "+".join("-" * (width + 2) for width in widths) + "+"

    def line(texts: Sequence[str]) -> str:
        padded = (f" {text}{' ' * (width - _width(text))} " for text, width in zip(texts, widths, strict=True))
        return f"|{'|'.join(padded)}|"

    header, *body = ("\n".join(map(line, zip_longest(*cells, fillvalue=""))) for cells in grid)
    between = f"\n{rule}\n" if any("\n" in row for row in body) else "\n"
    return "\n".join([rule, header, rule, between.join(body), rule] if body else [rule, header, rule])
