"""Bundles and datasets as text and as HTML. Showing one never starts a long job."""

from collections.abc import Mapping
from typing import Any

from databundle.arrays.batch import Batch
from databundle.base.errors import DataBundleError
from databundle.base.terminal import printable
from databundle.recipe import reading
from databundle.recipe.moves import Sharding
from databundle.recipe.recipe import Recipe
from databundle.recipe.steps import Stage
from databundle.tables.html_table import escaped, html_table
from databundle.tables.table import Table, records
from databundle.tables.text_table import text_table

_SHOWN_ROWS = 5
_CHEAP_BYTES = 1 << 20


def _is_cheap(recipe: Recipe) -> bool:
    """Whether all of it can be read in a moment. Nothing is known of the speed of a user's function."""
    unknown = any(step.describe() is None for step in recipe.steps)
    return 0 < reading.bytes_to_read(recipe) <= _CHEAP_BYTES and not unknown and not reading.is_slow_to_start(recipe)


def head(recipe: Recipe, count: int) -> Batch | None:
    """Up to `count` first rows, and only they go through the stages. None where getting them would be slow."""
    if not all(isinstance(step, Stage | Sharding) for step in recipe.steps) or reading.is_slow_to_start(recipe):
        return next(filter(None, reading.batches(recipe, 1)), None) if _is_cheap(recipe) else None
    return next(iter(reading.first_rows(recipe, count, chunks=_SHOWN_ROWS, most_bytes=_CHEAP_BYTES)), None)


def row_count(table: Table) -> str:
    try:
        if table.known_length() is not None or _is_cheap(table.recipe):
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
            batch = head(table.recipe, _SHOWN_ROWS)
            rows = list(records(Batch(batch.rows[:_SHOWN_ROWS]), names)) if batch else []
        else:
            rows = [table.rows().read(row, names) for row in range(min(len(table), _SHOWN_ROWS))]
    except Exception as error:  # A lazy function may raise anything.
        return names, [], f"The rows cannot be shown. {type(error).__name__}: {error}"
    count = row_count(table)
    return names, rows, "" if count == str(len(rows)) else f"{len(rows)} of {count} rows"


def dataset_text(table: Table, vocabs: Mapping[str, Any]) -> str:
    names, rows, footer = _preview(table)
    return f"{text_table(names, rows, vocabs)}\n{printable(footer)}".rstrip()


def dataset_html(table: Table, vocabs: Mapping[str, Any]) -> str:
    names, rows, footer = _preview(table)
    return f"{html_table(names, rows, vocabs)}<p>{escaped(footer)}</p>"
