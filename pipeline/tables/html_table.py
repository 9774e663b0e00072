"""Rows as a table in a notebook. A long cell shows its start, and opens on a click."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from databundle.base.terminal import printable
from databundle.tables.cell_text import one_line, size_of, text_of, with_tokens
from databundle.vocab.vocabulary import Vocabulary

_FIRST_CHARACTERS, _MOST_CHARACTERS = 200, 5000
_FIRST_IDS, _MOST_IDS = 24, 512
_CELL = "text-align:left;vertical-align:top;white-space:pre-wrap;overflow-wrap:break-word;max-width:60em"


def escaped(text: object) -> str:
    # Jupyter typesets what stands between dollar signs unless the element forbids it, which `as_html` does.
    return html.escape(printable(str(text)))


def as_html(content: str) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def _content(cell: Any, vocab: Vocabulary | None, is_open: bool) -> str:
    if pairs := with_tokens(cell, vocab, _MOST_IDS + 1):
        shown = [f"{escaped(token)}<sub>{index}</sub> " for index, token in pairs]
        start, rest, is_cut = "".join(shown[:_FIRST_IDS]), "".join(shown[_FIRST_IDS:_MOST_IDS]), len(shown) > _MOST_IDS
    else:
        text = text_of(cell, _MOST_CHARACTERS)
        start, rest = escaped(text[:_FIRST_CHARACTERS]), escaped(text[_FIRST_CHARACTERS:_MOST_CHARACTERS])
        is_cut = len(text) > _MOST_CHARACTERS
    more = "..." + size_of(cell)
    if is_open or not rest:
        return start + rest + more * is_cut
    return f'{start}<details><summary style="cursor:pointer">{more}</summary>{rest}{"..." * is_cut}</details>'


def _cells(tag: str, contents: Iterable[str]) -> str:
    return "".join(f'<{tag} style="{_CELL}">{content}</{tag}>' for content in contents)


def html_table(names: Sequence[str], rows: Sequence[Mapping[str, Any]], vocabs: Mapping[str, Vocabulary]) -> str:
    header = _cells("th", (escaped(one_line(name)) for name in names))
    body = (_cells("td", (_content(row[name], vocabs.get(name), False) for name in names)) for row in rows)
    return f"<table><thead><tr>{header}</tr></thead><tbody>{''.join(f'<tr>{row}</tr>' for row in body)}</tbody></table>"


def html_row(row: Mapping[str, Any], vocabs: Mapping[str, Vocabulary]) -> str:
    """One row, with a line for each field."""
    lines = (
        _cells("th", [escaped(name)]) + _cells("td", [_content(cell, vocabs.get(name), True)])
        for name, cell in row.items()
    )
    return f"<table><tbody>{''.join(f'<tr>{line}</tr>' for line in lines)}</tbody></table>"
