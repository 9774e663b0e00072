"""A seeded sample of a corpus's documents, drawn from as little of the corpus as is safe."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.analysis.measuring import BY_NUMBER, BY_SIZE, Texts
from databundle.arrays.batch import LINE, READ, SOURCE, Batch
from databundle.arrays.ids import offsets_of
from databundle.base.errors import RowError
from databundle.base.terminal import progress_bar
from databundle.recipe.partition import hold
from databundle.recipe.passes import Pass

# A quarter of the partitions is read, within these bounds, and more if they hold too few documents to choose from.
_FEWEST_PARTITIONS, _MOST_PARTITIONS = 4, 32
_CHOICE = 2

Lots = npt.NDArray[np.float64]


@dataclass
class Sample:
    """Every document that is read draws a lot, and those with the lowest lots stay."""

    size: int
    seen: int = 0
    skipped: int = 0
    # Of the whole corpus: exact if all of it was read.
    documents: float = 0
    nbytes: float = 0
    _held: list[tuple[Batch, Lots]] = field(default_factory=list)
    _count: int = 0
    _limit: float = np.inf

    def offer(self, batch: Batch, lots: Lots) -> None:
        self.seen += len(batch)
        self._hold(batch, lots)
        if self._count > 2 * self.size:
            self._thin()

    def _hold(self, batch: Batch, lots: Lots) -> None:
        if (kept := lots <= self._limit).any():
            self._held.append((replace(batch, rows=batch.rows.filter(kept)), lots[kept]))
            self._count += int(kept.sum())

    def _thin(self) -> None:
        held, self._held, self._count = self._held, [], 0
        self._limit = np.partition(np.concatenate([lots for _, lots in held]), self.size - 1)[self.size - 1]
        for batch, lots in held:
            self._hold(batch, lots)

    def as_pass(self) -> Pass:
        if self._count > self.size:
            self._thin()
        return Pass(hold(batch for batch, _ in self._held))

    def scaled(self, counts: Counter[str]) -> Counter[str]:
        """The corpus's counts, from the sample's."""
        factors = dict.fromkeys(BY_SIZE, self.nbytes / counts["bytes"])
        factors |= dict.fromkeys(BY_NUMBER, self.documents / counts["documents"])
        return Counter({what: round(amount * factors[what]) for what, amount in counts.items()})


def draw(passes: Sequence[Pass], field_name: str, size: int, seed: int, workers: int | None, label: str) -> Sample:
    sizes = np.array(
        [max(partition.stored_bytes, 0) for one_pass in passes for partition in one_pass.partitions], np.int64
    )
    picks = min(max(len(sizes) // 4, _FEWEST_PARTITIONS), _MOST_PARTITIONS)
    while True:
        weights = _weights(sizes, picks, seed)
        sample, edges = Sample(size), offsets_of([len(one_pass.partitions) for one_pass in passes])
        with progress_bar(int(sizes[weights > 0].sum()), f"sampling {label}") as bar:
            for number, one_pass in enumerate(passes):
                own = weights[edges[number] : edges[number + 1]]
                _read(sample, one_pass, field_name, own, [seed, number], workers, bar)
        if picks >= len(sizes) or sample.seen >= _CHOICE * size:
            return sample
        picks *= 4


def _weights(sizes: npt.NDArray[np.int64], picks: int, seed: int) -> Lots:
    """How many times over each partition stands for the corpus; 0 for those that are not read.

    The picks lie evenly through the stored bytes, so a corpus that is sorted by source shows each in proportion.
    """
    if picks >= len(sizes) or not sizes.any():
        return np.ones(len(sizes))
    step = sizes.sum() / picks
    places = (np.random.default_rng(seed).random() + np.arange(picks)) * step
    hits = np.bincount(np.searchsorted(np.cumsum(sizes), places, side="right"), minlength=len(sizes))
    return np.where(sizes > 0, hits * step / np.maximum(sizes, 1), 1)  # No pick can fall on one of unknown size.


def _read(
    sample: Sample, one_pass: Pass, field_name: str, weights: Lots, seed: list[int], workers: int | None, bar: Any
) -> None:
    lots = {number: np.random.default_rng([*seed, number]) for number in np.flatnonzero(weights).tolist()}
    with contextlib.closing(one_pass.run(dict.fromkeys(lots, 0), workers)) as results:
        for done in results:
            number, batch = done.partition, done.batch
            if batch is None:
                continue
            bar.update(done.stored_bytes)
            sample.skipped = one_pass.tolerate(done, sample.skipped)
            try:
                sample.nbytes += weights[number] * len(Texts.read(batch, field_name).texts.values)
            except RowError as failure:
                raise failure.error from None
            sample.documents += weights[number] * len(batch)
            rows = batch.rows.select([name for name in (field_name, SOURCE, LINE) if name in batch])
            kept = Batch(rows, Counter({("", READ): len(batch)}))
            if one_pass.partitions[number].continues:  # Its true lines are unknown, as what precedes it may be unread.
                kept = kept.with_field(LINE, pa.array(np.zeros(len(batch), np.int64)))
            sample.offer(kept, lots[number].random(len(batch)) / weights[number])
