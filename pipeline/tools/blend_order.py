"""Which source each sample of a weighted mix comes from, in Megatron's order."""

from collections.abc import Sequence

import numpy as np

from databundle.base.errors import UsageError

# Shares of four decimal places, and thirds, come out even in so many samples.
PERIOD = 360_000


class BlendOrder:
    """Each sample comes from the source that is furthest behind its share, until all have given `sizes` samples.

    Every choice depends on all those before it, so the first PERIOD are kept in a table, and then repeat.
    """

    def __init__(self, weights: Sequence[float], sizes: Sequence[int]) -> None:
        shares = np.array(weights, np.float64) / np.sum(weights, dtype=np.float64)
        taken, unfinished, chosen = np.zeros(len(sizes)), len(sizes), list[int]()
        while unfinished and len(chosen) < PERIOD:
            source = int((shares * max(len(chosen), 1) - taken).argmax())
            chosen.append(source)
            taken[source] += 1
            unfinished -= int(taken[source]) == sizes[source]
        if shares.min() * PERIOD < 1 or not taken.all():
            raise UsageError(f"A source would get less than one sample in {PERIOD:,}. Raise its weight, or drop it.")
        self._sources = np.array(chosen, np.int32)
        self._turns = [np.flatnonzero(self._sources == source) for source in range(len(sizes))]
        self.length = 1 + max(self._position(source, size - 1) for source, size in enumerate(sizes))

    def _position(self, source: int, sample: int) -> int:
        periods, turn = divmod(sample, len(self._turns[source]))
        return periods * len(self._sources) + int(self._turns[source][turn])

    def at(self, position: int) -> tuple[int, int]:
        """The source, and how many samples it has given before."""
        periods, within = divmod(position, len(self._sources))
        source = int(self._sources[within])
        turns = self._turns[source]
        return source, periods * len(turns) + int(turns.searchsorted(within))
