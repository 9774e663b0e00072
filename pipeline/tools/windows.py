"""Windows of tokens from shards, for a training loop of one's own."""

import numpy as np
import numpy.typing as npt

from databundle.base.errors import UsageError
from databundle.tools.sources import Mix, Prefixes, Stream, contents_of, open_sources, pairs_of, require_same_ids


class TokenWindows:
    """A map-style dataset of int64 windows of `seq_length + 1` tokens: inputs are `[:-1]`, labels `[1:]`.

    Windows start every `seq_length` tokens of the joined shards, as Megatron's do, so each token is a label once.
    `seed` fixes their order; None keeps the order of the files. `split` chooses among a run's several splits.

    A dict of prefixes and weights is mixed in Megatron's order. The mix ends when every window of every source has
    come; a source that runs out before that starts again, shuffled anew.
    """

    def __init__(self, prefixes: Prefixes, seq_length: int, *, seed: int | None = 0, split: str | None = None) -> None:
        sources = open_sources(prefixes)
        if any(run.needs_labels for runs in sources for run in runs):
            raise UsageError("Windows have no labels, so all of a conversation would be learned. Use TokenSamples.")
        require_same_ids([run for runs in sources for run in runs], split)
        self._streams = [
            Stream([pair.dataset for run in runs for pair in pairs_of(run, run.only_key(), split)]) for runs in sources
        ]
        for stream in self._streams:
            if not 0 < seq_length <= (labels := stream.num_tokens - 1):
                raise UsageError(f"seq_length is {seq_length}, but must be from 1 to {labels} for {stream.name}.")
        self._mix = Mix(prefixes, [(stream.num_tokens - 1) // seq_length for stream in self._streams])
        self._contents = contents_of(sources, split)
        self.seq_length = seq_length
        self.seed = seed

    def __len__(self) -> int:
        return self._mix.length

    def __getitem__(self, index: int) -> npt.NDArray[np.int64]:
        source, window = self._mix.at(index, self.seed)
        return self._streams[source].tokens(window * self.seq_length, (window + 1) * self.seq_length + 1)

    @property
    def fingerprint(self) -> str:
        """It changes with the data, the weights, the length and the seed, but not when a run is moved."""
        return self._mix.fingerprint(self._contents, "windows", self.seq_length, self.seed)
