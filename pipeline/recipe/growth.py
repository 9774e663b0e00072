"""Keeps a batch that a stage would blow up, as a long padding does, within the size of a batch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from databundle.arrays.batch import READ, Batch
from databundle.arrays.ids import Offsets, offsets_of
from databundle.base.settings import batch_bytes, huge_bytes
from databundle.recipe.partition import Chunk
from databundle.recipe.stage import Stage, process


class GrowingStage(Stage):
    @abstractmethod
    def added_bytes(self, batch: Batch) -> Offsets:
        """About how much it would add to each row."""


@dataclass(frozen=True)
class _Midway(Chunk):
    batch: Batch
    source: Chunk

    def read(self) -> Batch:
        return self.batch

    def lines_before(self) -> int:
        return self.source.lines_before()


@dataclass(frozen=True)
class Halted:
    """A batch that stopped before a stage. Its consumer takes it through the rest, a slice at a time."""

    at: _Midway
    stage: int
    edges: list[int]

    def resumed(self, stages: Sequence[Stage]) -> Iterator[Batch]:
        whole = self.at.batch
        for start, stop in pairwise(self.edges):
            part = Batch(whole.rows[start:stop], lines_read=whole.lines_read).counted(READ, stop - start)
            if not start:  # It answers for what the whole had counted.
                part = replace(whole, rows=part.rows).counted(READ, stop - len(whole))
            result = process_bounded(replace(self.at, batch=part), stages, skip_bad=True, first=self.stage)
            yield from result.resumed(stages) if isinstance(result, Halted) else [result]


def process_bounded(chunk: Chunk, stages: Sequence[Stage], *, skip_bad: bool, first: int = 0) -> Batch | Halted:
    """As `process`, from the stage `first` on."""
    if not (growing := [n for n in range(first, len(stages)) if isinstance(stages[n], GrowingStage)]):
        return process(chunk, stages[first:], skip_bad=skip_bad)
    batch = process(chunk, stages[first : growing[0]], skip_bad=skip_bad)
    source = chunk.source if isinstance(chunk, _Midway) else chunk
    for number, following in pairwise([*growing, len(stages)]):
        stage = stages[number]
        assert isinstance(stage, GrowingStage)
        sizes = offsets_of(stage.added_bytes(batch))
        cuts = np.flatnonzero(np.diff(sizes[:-1] // batch_bytes())) + 1
        if sizes[-1] > huge_bytes() and len(cuts):
            return Halted(_Midway(batch, source), number, [0, *cuts.tolist(), len(batch)])
        batch = process(_Midway(batch, source), stages[number:following], skip_bad=skip_bad)
    return batch
