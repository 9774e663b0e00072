"""Training samples from shards, for a training loop of one's own."""

import math
import operator
import os
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import offsets_of
from databundle.base.addresses import redact
from databundle.base.errors import UsageError
from databundle.layout.plan import random_keys
from databundle.tools.blend_order import BlendOrder
from databundle.tools.stored_run import Prefix, StoredPair, StoredRun, require_one_vocabulary

_ROUNDS = 6
_SEEDS_APART = 1 << 32  # From epoch to epoch, so that no epoch has the order of a neighbouring seed.


class TokenWindows:
    """A map-style dataset of int64 windows of `seq_length + 1` tokens: inputs are `[:-1]`, labels `[1:]`.

    Windows start every `seq_length` tokens of the joined shards, as Megatron's do, so each token is a label once.
    `seed` fixes their order; None keeps the order of the files. `split` chooses among a run's several splits.

    A dict of prefixes and weights is mixed in Megatron's order. The mix ends when every window of every source has
    come; a source that runs out before that starts again, shuffled anew.
    """

    def __init__(
        self,
        prefixes: Prefix | Sequence[Prefix] | Mapping[Prefix, float],
        seq_length: int,
        *,
        seed: int | None = 0,
        split: str | None = None,
    ) -> None:
        runs = [StoredRun.open(each) for each in ([prefixes] if isinstance(prefixes, str | os.PathLike) else prefixes)]
        if not runs:
            raise UsageError("Give a prefix, a list of prefixes, or a dict of prefixes and weights.")
        chosen = [_pairs_of(run, split) for run in runs]
        require_one_vocabulary([(run, pair) for run, pairs in zip(runs, chosen, strict=True) for pair in pairs], "join")
        self._order: BlendOrder | None = None
        if isinstance(prefixes, Mapping):
            for prefix, weight in prefixes.items():
                if not 0 < weight < math.inf:
                    raise UsageError(redact(f"{prefix} needs a positive weight, not {weight}. Leave it out otherwise."))
            self._sources = [_Joined(pairs, seq_length) for pairs in chosen]
            self._order = BlendOrder(list(prefixes.values()), [source.windows for source in self._sources])
        else:
            self._sources = [_Joined([pair for pairs in chosen for pair in pairs], seq_length)]
        self.seq_length = seq_length
        self.seed = seed

    def __len__(self) -> int:
        return self._order.length if self._order else self._sources[0].windows

    def __getitem__(self, index: int) -> npt.NDArray[np.int64]:
        position = range(len(self))[operator.index(index)]
        number, taken = self._order.at(position) if self._order else (0, position)
        source = self._sources[number]
        epoch, window = divmod(taken, source.windows)
        if self.seed is not None:
            window = _permuted(window, source.windows, self.seed + epoch * _SEEDS_APART)
        return source.tokens(window * self.seq_length, (window + 1) * self.seq_length + 1)


class _Joined:
    """Some pairs, as one stream of tokens."""

    def __init__(self, pairs: Sequence[StoredPair], seq_length: int) -> None:
        self._datasets = [pair.dataset for pair in pairs]
        self._edges = offsets_of([dataset.num_tokens for dataset in self._datasets])
        labels = int(self._edges[-1]) - 1
        if not 0 < seq_length <= labels:
            shards = pairs[0].name + " and the shards after it" * (len(pairs) > 1)
            raise UsageError(f"seq_length is {seq_length}, but must be from 1 to {labels} for {shards}.")
        self.windows = labels // seq_length

    def tokens(self, start: int, stop: int) -> npt.NDArray[np.int64]:
        first, last = np.searchsorted(self._edges, [start, stop - 1], side="right") - 1
        pieces = [
            dataset.tokens(max(start - edge, 0), min(stop - edge, dataset.num_tokens))
            for dataset, edge in zip(self._datasets[first : last + 1], self._edges[first:].tolist(), strict=False)
        ]
        return np.concatenate(pieces, dtype=np.int64)


def _pairs_of(run: StoredRun, split: str | None) -> list[StoredPair]:
    run.only_key()
    splits = list(dict.fromkeys(pair.split for pair in run.pairs))
    chosen = split or (splits[0] if len(splits) == 1 else "train")
    if chosen not in splits:
        raise UsageError(f"{run.pairs[0].name} belongs to a run with no split {chosen!r}. It has {splits}.")
    return [pair for pair in run.pairs if pair.split == chosen]


def _permuted(index: int, count: int, seed: int) -> int:
    """A Feistel network, applied until it lands in range: a permutation that needs no table, at any size."""
    half = (max(count - 1, 255).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ int(random_keys(np.array([right * _ROUNDS + turn]), seed)[0]) & mask
        if (index := left << half | right) < count:
            return index
