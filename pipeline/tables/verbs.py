"""Filtering, sorting, shuffling and sampling. Each gives a recipe, and leaves the table's rows as they are."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.batch import Batch
from databundle.arrays.ids import Offsets
from databundle.arrays.spill import spill
from databundle.base.errors import InputError
from databundle.base.terminal import counted
from databundle.layout.plan import random_keys
from databundle.recipe import reading
from databundle.recipe.moves import Shuffling
from databundle.recipe.recipe import Recipe
from databundle.recipe.steps import Stage
from databundle.tables import selection
from databundle.tables.applying import Job
from databundle.tables.instance import Instance
from databundle.tables.refusals import NoRowError, WrongTypeError, check_type
from databundle.tables.table import Rows, Table

# The types that Arrow puts in the same order as Python.
_ORDERED_ALIKE = (
    pa.types.is_integer,
    pa.types.is_float32,
    pa.types.is_float64,
    pa.types.is_boolean,
    pa.types.is_string,
    pa.types.is_large_string,
    pa.types.is_large_binary,
    pa.types.is_date,
    pa.types.is_timestamp,
)


def filtered(
    func: Callable[[Instance], Any], table: Table, split: str = "", *, keep: bool, num_proc: int = 0
) -> Recipe:
    """The rows for which the truth of `func` is `keep`."""
    job = replace(Job(func, num_proc=num_proc), func=lambda row: bool(func(row)) != keep)
    (unwanted,) = job.run({split: table})[split].values()
    return selection.dropped(table.written_rows(), np.fromiter(unwanted, bool, len(unwanted)), "by a user's function")


def sorted_by(table: Table, field_name: str, reverse: bool) -> Recipe:
    check_type(field_name, str, "To sort by several fields, sort by each in turn, the most important last.")
    table.require(field_name)
    rows = table.written_rows()
    columns = [batch.column(field_name) for batch in rows.batches if len(batch)]
    kinds = {column.type for column in columns} - {pa.null()}
    if len(kinds) == 1 and any(is_kind(*kinds) for is_kind in _ORDERED_ALIKE):
        keys = pa.table({"key": pa.chunked_array([column.cast(*kinds) for column in columns])})
        order = pc.sort_indices(keys, [("key", "descending" if reverse else "ascending")]).to_numpy().view(np.int64)
    else:
        order = _plain_order(rows, field_name, reverse)
    return selection.reordered(rows, order).noted()


def _plain_order(rows: Rows, field_name: str, reverse: bool) -> Offsets:
    """As in Arrow, NaN and then None come last in either direction."""
    cells = list(rows.cells(field_name))
    ordinary: list[int] = []
    nans: list[int] = []
    missing: list[int] = []
    for row, cell in enumerate(cells):
        is_nan = isinstance(cell, float | np.floating) and cell != cell
        (missing if cell is None else nans if is_nan else ordinary).append(row)
    try:
        ordinary.sort(key=cells.__getitem__, reverse=reverse)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The cells of {field_name!r} have no order ({str(error).rstrip('.')}). "
            "Make a field of numbers or text with apply_field, and sort by that."
        ) from None
    return np.array(ordinary + nans + missing, np.int64)


def checked_seed(seed: int | None) -> int:
    """Without one, NumPy's global generator chooses."""
    if seed is None:
        return int(np.random.randint(2**63, dtype=np.int64))
    if not hasattr(seed, "__index__"):
        raise WrongTypeError(f"seed must be a whole number or None, not {seed!r}.")
    return operator.index(seed)


def shuffled_order(length: int, seed: int) -> Offsets:
    """The order that the pipe Shuffle gives so many rows."""
    return np.argsort(random_keys(np.arange(1, length + 1), seed))


def shuffled(table: Table, seed: int) -> Recipe:
    """A pending step, unless the rows are at hand. If they are the source, so is the result."""
    recipe = table.recipe.then(Shuffling(seed))
    if table.recipe.source_batches() is not None:
        rows = table.written_rows()
        return selection.reordered(Rows(recipe, rows.batches), shuffled_order(len(rows), seed))
    if not table.is_lazy:
        reading.kept_batches(recipe)
    return recipe


def sampled(table: Table, n: int, seed: int) -> Recipe:
    count, rows = _checked_count(n), table.written_rows()
    if count > len(rows):
        raise NoRowError(f"Cannot take a sample of {count:,} from {counted(len(rows), 'row')}. Ask for fewer.")
    chosen, unwanted = shuffled_order(len(rows), seed)[:count], np.ones(len(rows), bool)
    unwanted[chosen] = False
    kept = Table(selection.dropped(rows, unwanted, "by sample")).rows()
    return selection.reordered(kept, np.searchsorted(np.sort(chosen), chosen))


def head(table: Table, n: int) -> Recipe:
    count, recipe = _checked_count(n), table.recipe
    # More workers would read ahead, which only pays where all the input must be seen anyway.
    workers = 1 if all(isinstance(step, Stage) for step in recipe.steps) else None
    return recipe.holding(spill(_first(reading.batches(recipe, workers), count)), table.fields()).noted()


def _first(batches: Iterable[Batch], count: int) -> Iterator[Batch]:
    for batch in batches if count else ():
        if len(batch) >= count:
            yield batch.divided([count, len(batch) - count])[0]
            return
        yield batch
        count -= len(batch)


def _checked_count(n: int) -> int:
    if isinstance(n, bool) or not hasattr(n, "__index__") or n < 0:
        raise WrongTypeError(f"n is a number of rows, and must be a whole number from 0 up, not {n!r}.")
    return operator.index(n)
