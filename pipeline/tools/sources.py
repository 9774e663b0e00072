"""The runs that a training loop reads: each source as one stream of tokens, and the order of a mix of them."""

import json
import math
import operator
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import numpy.typing as npt
import xxhash

from databundle.arrays.ids import offsets_of
from databundle.base.addresses import redact
from databundle.base.errors import UsageError
from databundle.formats.shard import Shard
from databundle.store.manifest import Column
from databundle.tools.blend_order import BlendOrder
from databundle.tools.permutation import permuted
from databundle.tools.stored_run import Prefix, StoredPair, StoredRun, require_one_vocabulary

Prefixes = Prefix | Sequence[Prefix] | Mapping[Prefix, float]


def open_sources(prefixes: Prefixes) -> list[list[StoredRun]]:
    """The runs of each source. A list is one source, and each entry of a dict is its own."""
    runs = [StoredRun.open(each) for each in ([prefixes] if isinstance(prefixes, str | os.PathLike) else prefixes)]
    if not runs:
        raise UsageError("Give a prefix, a list of prefixes, or a dict of prefixes and weights.")
    for run in runs:
        name = redact(run.places.prefix)
        if run.holds_text:
            raise UsageError(f"{name} holds text, and no ids. Tokenize it first.")
        if len(ids := [each["name"] for each in columns_of(run) if not {"holds", "follows"} & each.keys()]) > 1:
            raise UsageError(f"{name} has ids in the columns {ids}. Write a run with only the one to train on.")
    return [[run] for run in runs] if isinstance(prefixes, Mapping) else [runs]


def columns_of(run: StoredRun) -> list[Column]:
    """Only Parquet and JSON Lines have any."""
    return run.manifest["run"].get("columns", []) if run.manifest else []


def pairs_of(run: StoredRun, key: str, split: str | None) -> list[StoredPair]:
    splits = list(dict.fromkeys(pair.split for pair in run.pairs))
    chosen = split or (splits[0] if len(splits) == 1 else "train")
    if chosen not in splits:
        raise UsageError(f"{run.pairs[0].name} belongs to a run with no split {chosen!r}. It has {splits}.")
    return [pair for pair in run.pairs if (pair.split, pair.key) == (chosen, key)]


def require_same_ids(runs: Sequence[StoredRun], split: str | None) -> None:
    """Formats store one vocabulary in different types, so the type counts only where the tokenizer is not known."""
    pairs = [(run, pair) for run in runs for pair in pairs_of(run, run.only_key(), split)]
    tokenizers = {(described := run.described(pair.key)) and described["fingerprint"] for run, pair in pairs}
    if len(tokenizers) > 1 or None in tokenizers:
        require_one_vocabulary(pairs, "join")


def contents_of(sources: Sequence[Sequence[StoredRun]], split: str | None) -> str:
    """What tells this data from other, wherever it lies. Without a manifest that is only its size."""
    facts = [
        [pair.dataset.num_tokens, *pair.files.values()]
        for run in chain.from_iterable(sources)
        for key in dict.fromkeys(pair.key for pair in run.pairs)
        for pair in pairs_of(run, key, split)
    ]
    return _digest(facts)


def _digest(facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True, default=int).encode())


class Stream:
    """Some shards, as one run of tokens."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.edges = offsets_of([shard.num_tokens for shard in shards])
        self.num_tokens = int(self.edges[-1])
        self.name = posixpath.basename(shards[0].path) + " and the shards after it" * (len(shards) > 1)

    def pieces(self, start: int, stop: int) -> Iterator[tuple[Shard, int, int]]:
        """Each shard that a range touches, with the start and stop within it."""
        first, last = np.searchsorted(self.edges, [start, stop - 1], side="right") - 1
        for number in range(first, last + 1):
            begin, end = self.edges[number : number + 2].tolist()
            yield self.shards[number], max(start, begin) - begin, min(stop, end) - begin

    def tokens(self, start: int, stop: int) -> npt.NDArray[np.int64]:
        pieces = [shard.tokens(begin, end) for shard, begin, end in self.pieces(start, stop)]
        return np.concatenate(pieces, dtype=np.int64)


class Mix:
    """Which sample of which source stands at each index, given how many samples each source has."""

    def __init__(self, prefixes: Prefixes, sizes: Sequence[int]) -> None:
        weights = prefixes if isinstance(prefixes, Mapping) else {}
        for prefix, weight in weights.items():
            if not 0 < weight < math.inf:
                raise UsageError(redact(f"{prefix} needs a positive weight, not {weight}. Leave it out otherwise."))
        self._sizes = sizes
        self._weights = [float(weight) for weight in weights.values()]
        self._order = BlendOrder(self._weights, sizes) if weights else None
        self.length = self._order.length if self._order else sizes[0]

    def at(self, index: int, seed: int | None) -> tuple[int, int]:
        position = range(self.length)[operator.index(index)]
        source, taken = self._order.at(position) if self._order else (0, position)
        epoch, place = divmod(taken, self._sizes[source])
        return source, int(permuted(np.array([place]), self._sizes[source], seed, epoch)[0])

    def fingerprint(self, *settings: object) -> str:
        return _digest([self._weights, *settings])
