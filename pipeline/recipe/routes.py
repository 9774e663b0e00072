"""A route is a recipe in the form in which it runs: stages over partitions, and then Moves over the lengths."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from databundle.arrays.batch import DROPPED, READ, SIDE, Batch
from databundle.arrays.drops import Cause
from databundle.arrays.spill import spill
from databundle.base.settings import batch_bytes
from databundle.layout.plan import gathered
from databundle.layout.spans import Spans
from databundle.recipe.moved_rows import moved_batches
from databundle.recipe.moves import Packing, Side
from databundle.recipe.partition import Chunk, HeldChunk, Partition
from databundle.recipe.passes import Pass
from databundle.recipe.steps import Move, Stage

NOT_WRITTEN = DROPPED + "split not written"
_USUAL_ROW_BYTES = 128


@dataclass(frozen=True)
class OneSide(Stage):
    """Keeps the rows of one side of a split. Each side accounts for its own, and one also for what came before."""

    move: Side
    present: frozenset[int]  # The sides whose counts are added up.
    is_light = True

    def __call__(self, batch: Batch) -> Batch:
        sides = batch[SIDE].to_numpy()
        kept = Batch(batch.rows.filter(sides == self.move.side), lines_read=batch.lines_read).without(SIDE)
        if self.move.side != min(self.present):
            return kept.counted(READ, kept.records())
        absent = ~np.isin(sides, list(self.present))
        batch, lost = batch.listing(absent, Cause(NOT_WRITTEN.removeprefix(DROPPED), "text")), batch.records(absent)
        counted = batch.counted(NOT_WRITTEN, lost).counted(READ, kept.records() + lost - batch.records())
        return replace(counted, rows=kept.rows)


@dataclass(frozen=True, eq=False)
class Route:
    partitions: tuple[Partition, ...]
    max_errors: int
    repaired: frozenset[str]
    stages: tuple[Stage, ...] = ()
    side: OneSide | None = None
    branch: tuple[Stage, ...] = ()  # The stages after `side`.
    moves: tuple[Move, ...] = ()

    def then(self, stage: Stage) -> Route:
        if self.side:
            return replace(self, branch=(*self.branch, stage))
        return replace(self, stages=(*self.stages, stage))

    @property
    def packing(self) -> Packing | None:
        return next((move for move in self.moves if isinstance(move, Packing)), None)

    @property
    def all_stages(self) -> tuple[Stage, ...]:
        return (*self.stages, *filter(None, [self.side]), *self.branch)

    def as_pass(self) -> Pass:
        return Pass(self.partitions, self.all_stages, (), self.max_errors, self.repaired)

    def plan(self, blocks: Iterable[Spans]) -> Iterator[Spans]:
        for move in self.moves:
            blocks = move.plan(blocks)
        return gathered(blocks)

    def batches(self, workers: int | None = None) -> Iterator[Batch]:
        batches = self.as_pass().batches(workers)
        yield from self.moved(spill(batches)) if self.moves else batches

    def moved(self, held: list[Batch]) -> Iterator[Batch]:
        return moved_batches(held, self.plan, self.packing) if self.moves else iter(held)

    def known_length(self) -> int | None:
        """The number of rows, if it is known without reading."""
        counts = [partition.row_count for partition in self.partitions]
        if None in counts or self.side or self.packing or any(stage.drops_rows for stage in self.stages):
            return None
        return sum(filter(None, counts))

    def settled(self) -> Route:
        """The same rows as the input of a new route, for steps that must see where the Moves have put them."""
        return Route((_Settled(self),), self.max_errors, self.repaired)


class _Settled(Partition):
    slow_to_start = True

    def __init__(self, route: Route) -> None:
        self._route = route
        self._held: list[Batch] | None = None
        self.stored_bytes = sum(partition.stored_bytes for partition in route.partitions)
        self.row_count = route.known_length()

    def prepare(self, workers: int | None) -> None:
        if self._held is None:
            self._held = spill(self._route.as_pass().batches(workers))

    def chunks(self) -> Iterator[Chunk]:
        """Batches end where their sizes in memory suggest, so the borders are set by counting rows."""
        self.prepare(None)
        step, row = batch_bytes() // _USUAL_ROW_BYTES + 1, 0
        for batch in self._route.moved(self._held or []):
            edges = [row, *range(row - row % step + step, row + len(batch), step), row + len(batch)]
            for part in batch.divided([stop - start for start, stop in pairwise(edges)]):
                ends_at_border = bool(len(part)) and not (row + len(part)) % step
                yield HeldChunk(replace(part, lines_read=0), row, ends_at_border)
                row += len(part)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held": None}


def by_reading(routes: Mapping[str, Route]) -> list[dict[str, Route]]:
    """The routes in groups that one pass can serve: the sides of one split. Any other route is alone in its group."""
    groups: list[dict[str, Route]] = []
    for name, route in routes.items():
        group = next((each for each in groups if all(_are_sides(route, other) for other in each.values())), None)
        if group is None:
            groups.append(group := {})
        group[name] = route
    return groups


def _are_sides(one: Route, other: Route) -> bool:
    if not (one.side and other.side) or one.side.move.side == other.side.move.side:
        return False
    return one.side.move.split is other.side.move.split and one.partitions is other.partitions


def shared_pass(routes: Sequence[Route]) -> Pass:
    """The pass for a group. It gives the batches of each route in turn."""
    first = routes[0]
    if len(routes) == 1:
        return first.as_pass()
    branches = tuple(route.all_stages[len(first.stages) :] for route in routes)
    repaired = frozenset.intersection(*(route.repaired for route in routes))
    return Pass(first.partitions, first.stages, branches, first.max_errors, repaired)
