"""Training samples from shards, for a training loop of one's own."""

import operator
import os
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from databundle.errors import UsageError
from databundle.ids import offsets_of
from databundle.shards.plan import random_keys
from databundle.shards.stored import Prefix, StoredRun, require_one_vocabulary

_ROUNDS = 6


class TokenWindows:
    """A map-style dataset of int64 windows of `seq_length + 1` tokens: inputs are `[:-1]`, labels `[1:]`.

    Windows start every `seq_length` tokens of the joined shards, as Megatron's do, so each token is a label once.
    `seed` fixes their order; None keeps the order of the files. `split` chooses among a run's several splits.
    """

    def __init__(
        self, prefixes: Prefix | Sequence[Prefix], seq_length: int, *, seed: int | None = 0, split: str | None = None
    ) -> None:
        runs = [StoredRun.open(each) for each in ([prefixes] if isinstance(prefixes, str | os.PathLike) else prefixes)]
        members = []
        for run in runs:
            run.only_key()
            splits = list(dict.fromkeys(pair.split for pair in run.pairs))
            chosen = split or (splits[0] if len(splits) == 1 else "train")
            if chosen not in splits:
                raise UsageError(f"{run.pairs[0].name} belongs to a run with no split {chosen!r}. It has {splits}.")
            members += [(run, pair) for pair in run.pairs if pair.split == chosen]
        require_one_vocabulary(members, "join")
        self._datasets = [pair.dataset for _, pair in members]
        self._edges = offsets_of([dataset.num_tokens for dataset in self._datasets])
        if not 0 < seq_length < self._edges[-1]:
            raise UsageError(
                f"seq_length is {seq_length}, but must be from 1 to {self._edges[-1] - 1} for these shards."
            )
        self.seq_length = seq_length
        self.seed = seed

    def __len__(self) -> int:
        return int(self._edges[-1] - 1) // self.seq_length

    def __getitem__(self, index: int) -> npt.NDArray[np.int64]:
        start = self._window_number(range(len(self))[operator.index(index)]) * self.seq_length
        stop = start + self.seq_length + 1
        first, last = np.searchsorted(self._edges, [start, stop - 1], side="right") - 1
        pieces = [
            dataset.tokens(max(start - edge, 0), min(stop - edge, dataset.num_tokens))
            for dataset, edge in zip(self._datasets[first : last + 1], self._edges[first:].tolist(), strict=False)
        ]
        return np.concatenate(pieces, dtype=np.int64)

    def _window_number(self, index: int) -> int:
        """A Feistel network, applied until it lands in range: a permutation that needs no table, at any size."""
        if self.seed is None:
            return index
        half = (max(len(self) - 1, 255).bit_length() + 1) // 2
        mask = (1 << half) - 1
        while True:
            left, right = index >> half, index & mask
            for turn in range(_ROUNDS):
                left, right = right, left ^ int(random_keys(np.array([right * _ROUNDS + turn]), self.seed)[0]) & mask
            if (index := left << half | right) < len(self):
                return index
