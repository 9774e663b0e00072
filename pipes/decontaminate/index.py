"""The runs of words in benchmarks, as sorted hashes behind a sieve that fits the processor's cache."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from databundle.arrays.ids import Ids, Offsets, offsets_of
from databundle.arrays.ragged import Mask, Ragged
from databundle.pipes.quality.compiling import kernel, reads, writes
from databundle.pipes.shingles import shingles

_SIEVE_BITS = 16  # For each run, at least. Under 1% of other runs then get through.
_STARTS_AT_ONCE = 1 << 16
_ONE, _SIX_BITS = np.uint64(1), np.uint64(63)


@kernel()
def _bits(value: np.uint64) -> np.uint64:
    first, second, third = value >> np.uint64(58), value >> np.uint64(52), value >> np.uint64(46)
    return (_ONE << first) | (_ONE << (second & _SIX_BITS)) | (_ONE << (third & _SIX_BITS))


@kernel(reads("uint64"), writes("uint64"))
def _fill(hashes: Ids, sieve: Ids) -> None:
    last = np.uint64(len(sieve) - 1)
    for value in hashes:
        sieve[value & last] |= _bits(value)


@kernel(reads("uint64"), reads("uint64"), writes("boolean"))
def _sift(hashes: Ids, sieve: Ids, passed: Mask) -> None:
    last = np.uint64(len(sieve) - 1)
    for number in range(len(hashes)):
        bits = _bits(hashes[number])
        passed[number] = sieve[hashes[number] & last] & bits == bits


@dataclass(frozen=True)
class Index:
    """Flat arrays, which forked workers share and Ray sends to each node once."""

    hashes: Ids  # Sorted. A run that several items have stands once for each, in their order.
    items: Ids
    lengths: tuple[int, ...]  # Of the runs, in words, rising.
    sieve: Ids  # Of each run's first `lengths[0]` words, so that one pass serves all lengths.

    @classmethod
    def of(cls, words: Ragged, item_of_text: Offsets, shortest: int, longest: int, most_items: int) -> "Index":
        """Every run of `longest` words, and whole texts from `shortest` words. There is at least one."""
        sizes = np.minimum(words.lengths, longest)
        lengths = np.unique(sizes[sizes >= shortest]).tolist()
        runs, owners, heads = [], [], []
        for length in lengths:
            texts = words.take(rows := np.flatnonzero(sizes == length))
            runs.append((found := shingles(texts, length)).values)
            owners.append(np.repeat(item_of_text[rows].astype(np.int32), found.lengths))
            heads.append(shingles(texts, lengths[0]).values)
        hashes, items = np.concatenate(runs), np.concatenate(owners)
        order = np.lexsort((items, hashes))
        hashes, items = hashes[order], items[order]
        distinct = np.append(True, (hashes[1:] != hashes[:-1]) | (items[1:] != items[:-1]))
        hashes, items = hashes[distinct], items[distinct]
        firsts = np.append(True, hashes[1:] != hashes[:-1])
        sharing = np.diff(np.flatnonzero(firsts), append=len(hashes))
        credited = firsts | np.repeat(sharing <= most_items, sharing)
        sieve = np.zeros(1 << (sum(map(len, heads)) * _SIEVE_BITS // 64).bit_length(), np.uint64)
        for each in heads:
            _fill(each, sieve)
        return cls(hashes[credited], items[credited], tuple(lengths), sieve)

    def search(self, words: Ragged, *, sifted: bool = True) -> tuple[Offsets, Offsets]:
        """Each pair of a text and an item with a run in common. A text's items come by how many, the most first."""
        found = [np.zeros(0, np.int64), *self._found(words, sifted)]
        rows, firsts = np.divmod(np.unique(np.concatenate(found)), len(self.hashes))
        sharing = np.searchsorted(self.hashes, self.hashes[firsts], side="right") - firsts
        entries = np.repeat(firsts - offsets_of(sharing)[:-1], sharing) + np.arange(sharing.sum())
        pairs, shared = np.unique(np.repeat(rows, sharing) << 32 | self.items[entries], return_counts=True)
        pairs = pairs[np.lexsort((-shared, pairs >> 32))]
        return pairs >> 32, pairs & 0xFFFFFFFF

    def _found(self, words: Ragged, sifted: bool) -> Iterator[Offsets]:
        """A text's row and a run's first entry, in one number."""
        heads = shingles(words, self.lengths[0])
        passed = np.ones(len(heads.values), bool)
        if sifted:
            _sift(heads.values, self.sieve, passed)
        candidates = np.flatnonzero(passed)
        for at in range(0, len(candidates), _STARTS_AT_ONCE):
            rows = heads.rows_at(numbers := candidates[at : at + _STARTS_AT_ONCE])
            starts = numbers - heads.offsets[rows] + words.offsets[rows]
            for length in self.lengths:
                fits = starts + length <= words.offsets[rows + 1]
                runs = words.values[starts[fits, None] + np.arange(length)]
                hashes = shingles(Ragged(runs.ravel(), np.arange(len(runs) + 1) * length), length).values
                entries = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
                yield np.unique((rows[fits] * len(self.hashes) + entries)[self.hashes[entries] == hashes])
