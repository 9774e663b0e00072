"""Choosing, removing and joining rows, such that records read still equals records kept plus records dropped."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

from databundle.arrays import schema
from databundle.arrays.batch import READ, Batch
from databundle.arrays.boxing import Shelf
from databundle.arrays.gathering import regrouped, row_bytes
from databundle.arrays.ids import Offsets
from databundle.arrays.spill import spill
from databundle.base.settings import batch_bytes
from databundle.recipe.moved_rows import accounted
from databundle.recipe.recipe import Recipe
from databundle.tables.field_stages import renamed
from databundle.tables.table import Rows


def selected(rows: Rows, index: Any) -> Recipe:
    """The rows of a slice or a list of row numbers, or those where a mask is true."""
    if isinstance(index, slice):
        index = range(len(rows))[index]
        if index.step == 1:
            return _sliced(rows, index.start, index.stop)
    chosen = rows.chosen(index)
    return dropped(rows, ~chosen, "by a mask") if chosen.dtype == bool else _taken(rows, chosen)


def _sliced(rows: Rows, start: int, stop: int) -> Recipe:
    batches = [
        Batch(batch.rows[max(start - first, 0) : stop - first])
        for batch, (first, end) in zip(rows.batches, pairwise(rows.starts), strict=True)
        if max(start, first) < min(stop, end)
    ]
    return rows.recipe.holding(batches, rows.fields).noted()


def _taken(rows: Rows, positions: Offsets) -> Recipe:
    shelf, size = Shelf(), sum(batch.rows.nbytes for batch in rows.batches)
    step = max(1, len(rows) * batch_bytes() // max(size, 1))
    groups = [positions[start : start + step] for start in range(0, len(positions), step)]
    batches = spill(regrouped(rows.batches, groups, rows.fields, shelf))
    return rows.recipe.holding(batches, rows.fields, shelf).noted()


def reordered(rows: Rows, order: Offsets) -> Recipe:
    """All the rows in another order, with all that was counted on their way."""
    if not len(order):
        return rows.recipe.holding(rows.batches, rows.fields)
    # Cut by size and not by count, as sorting may bring all the long rows together.
    ends = row_bytes(rows.batches)[order].cumsum()
    groups = np.split(order, np.flatnonzero(np.diff(ends // batch_bytes())) + 1)
    shelf = Shelf()
    moved = regrouped(rows.batches, groups, rows.fields, shelf)
    return rows.recipe.holding(spill(accounted(next(moved), moved, rows.batches)), rows.fields, shelf)


def dropped(rows: Rows, mask: npt.NDArray[np.bool_], reason: str) -> Recipe:
    masks = [mask[start:stop] for start, stop in pairwise(rows.starts)]
    thinned = iter(
        spill(
            (batch if ("", READ) in batch.counts else batch.counted(READ, batch.records())).dropping(part, reason)
            for batch, part in zip(rows.batches, masks, strict=True)
            if part.any()
        )
    )
    batches = [next(thinned) if part.any() else batch for batch, part in zip(rows.batches, masks, strict=True)]
    return rows.recipe.holding(batches, rows.fields).noted()


def concatenated(ours: Rows, theirs: Rows, their_names: dict[str, str]) -> Recipe:
    """`their_names` gives, for each of our fields, its name among theirs."""
    first, second = ours.recipe, theirs.recipe
    others = schema.renamed(second.schema, {theirs: name for name, theirs in their_names.items()})
    fields = {}
    for name in their_names:
        field, other = first.schema.get(name, schema.Field()), others.get(name, schema.Field())
        if not len(ours) or not len(theirs):
            fields[name] = field if len(ours) else other
        else:
            fields[name] = field if replace(other, key=field.key, text=field.text) == field else field.voided()
    origin = replace(
        first.origin,
        files=tuple(dict.fromkeys(first.origin.files + second.origin.files)),
        max_errors=first.origin.max_errors + second.origin.max_errors,
        sides=first.origin.sides + second.sides,
    )
    batches = [*ours.batches, *(renamed(batch, their_names) for batch in theirs.batches)]
    return replace(first, origin=origin, schema=fields).holding(batches, their_names, *second.origin.shelves).noted()
