"""Bundles and datasets as text and as HTML. Showing one never starts a long job."""

import html
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any

from databundle.arrays.batch import Batch
from databundle.base.errors import DataBundleError
from databundle.base.terminal import printable
from databundle.recipe.partition import HeldChunk
from databundle.recipe.stage import process
from databundle.recipe.stream import USER_FUNCTION, Stream
from databundle.tables.table import Table, records

_SHOWN_ROWS = 5
_CELL_WIDTH = 40
_CHEAP_BYTES = 1 << 20

_brief = reprlib.Repr()
_brief.maxlist = _brief.maxtuple = _CELL_WIDTH // 2
_brief.maxstring = _brief.maxother = _brief.maxlong = 2 * _CELL_WIDTH


def _is_cheap(stream: Stream) -> bool:
    """Whether all of it can be read in a moment. Nothing is known of the speed of a user's function."""
    unknown = any(stage.describe() in (None, USER_FUNCTION) for stage in stream.stages)
    return 0 < stream.stored_bytes <= _CHEAP_BYTES and not unknown and not _is_slow_to_start(stream)


def _is_slow_to_start(stream: Stream) -> bool:
    return any(partition.slow_to_start for partition in stream.partitions[:1])


def head(stream: Stream, count: int) -> Batch | None:
    """Up to `count` first rows, and only they go through the stages. None where getting them would be slow."""
    if stream.arrangement.moves_rows or _is_slow_to_start(stream):
        return next(filter(None, stream.batches(1)), None) if _is_cheap(stream) else None
    chunks = chain.from_iterable(partition.chunks() for partition in stream.partitions)
    batch = next(filter(None, (chunk.read() for chunk in islice(chunks, _SHOWN_ROWS))), None)
    if batch is None:
        return None
    first = Batch(batch.rows[:count])
    if stream.stages and sum(first[name].nbytes for name in first.fields) > _CHEAP_BYTES:
        return None
    return process(HeldChunk(first), stream.stages, skip_bad=True)


def row_count(table: Table) -> str:
    try:
        if table.known_length() is not None or _is_cheap(table.stream):
            return str(len(table))
    except DataBundleError:  # The next use of the rows reports it; a repr must not fail.
        pass
    return "?"


def _preview(table: Table) -> tuple[list[str], list[dict[str, Any]], str]:
    """The fields, the first rows, and a line to put under them."""
    names: list[str] = []
    try:
        names = table.fields()
        if table.is_lazy:
            batch = head(table.stream, _SHOWN_ROWS)
            rows = list(records(Batch(batch.rows[:_SHOWN_ROWS]), names)) if batch else []
        else:
            rows = [table.rows().read(row, names) for row in range(min(len(table), _SHOWN_ROWS))]
    except Exception as error:  # A lazy function may raise anything.
        return names, [], f"The rows cannot be shown. {type(error).__name__}: {error}"
    count = row_count(table)
    return names, rows, "" if count == str(len(rows)) else f"{len(rows)} of {count} rows"


def _cell_text(cell: Any) -> str:
    text = cell[: _CELL_WIDTH + 1] if isinstance(cell, str) else _brief.repr(cell)
    text = printable(text).replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= _CELL_WIDTH else text[: _CELL_WIDTH - 3] + "..."


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def _grid(names: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    return [list(map(_cell_text, names)), *([_cell_text(row[name]) for name in names] for row in rows)]


def text_table(names: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str:
    grid = _grid(names, rows)
    widths = [max(map(_width, column)) for column in zip(*grid, strict=True)]
    rule = "+" + "+".join("-" * (width + 2) for width in widths) + "+"
    header, *body = (
        "|"
        + "|".join(f" {text}{' ' * (width - _width(text))} " for text, width in zip(line, widths, strict=True))
        + "|"
        for line in grid
    )
    return "\n".join([rule, header, rule, *body, rule] if body else [rule, header, rule])


def dataset_text(table: Table) -> str:
    names, rows, footer = _preview(table)
    return f"{text_table(names, rows)}\n{printable(footer)}".rstrip()


def escaped(text: object) -> str:
    # Jupyter typesets what stands between dollar signs unless the element forbids it, which `as_html` does.
    return html.escape(printable(str(text)))


def as_html(content: str) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'


def dataset_html(table: Table) -> str:
    names, rows, footer = _preview(table)
    header, *body = _grid(names, rows)

    def line(tag: str, texts: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escaped(text)}</{tag}>' for text in texts) + "</tr>"

    cells = "".join(line("td", texts) for texts in body)
    return f"<table><thead>{line('th', header)}</thead><tbody>{cells}</tbody></table><p>{escaped(footer)}</p>"
