"""Rows as a table of text, with each cell cut to a width."""

import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from databundle.base.terminal import printable

_CELL_WIDTH = 40

_brief = reprlib.Repr()
_brief.maxlist = _brief.maxtuple = _CELL_WIDTH // 2
_brief.maxstring = _brief.maxother = _brief.maxlong = 2 * _CELL_WIDTH


def _cell_text(cell: Any) -> str:
    text = cell[: _CELL_WIDTH + 1] if isinstance(cell, str) else _brief.repr(cell)
    text = printable(text).replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 3] + "..."


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def grid_of(names: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    return [list(map(_cell_text, names)), *([_cell_text(row[name]) for name in names] for row in rows)]


def text_table(names: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    grid = grid_of(names, rows)
    widths = [max(map(_width, column)) for column in zip(*grid, strict=True)]
    rule = "+" + "+".join("-" * (width + 2) for width in widths) + "+"
    header, *body = (
        "|"
        + "|".join(f" {text}{' ' * (width - _width(text))} " for text, width in zip(line, widths, strict=True))
        + "|"
        for line in grid
    )
    return "\n".join([rule, header, rule, *body, rule] if body else [rule, header, rule])
