"""MinHash signatures over runs of words, and their bands."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.ragged import Ragged
from databundle.pipes.quality.compiling import kernel, reads, writes
from databundle.pipes.quality.utf8 import mixed
from databundle.pipes.shingles import shingles, word_hashes_in_parts
from databundle.pipes.shingles.hashing import Hashes

Signatures = npt.NDArray[np.uint32]

WORDS, MINIMA = 5, 112
VERSION = 1  # Raise it when a band's hash can change for the same words.

_ODD = mixed(np.arange(1, 2 * MINIMA + 1, dtype=np.uint64)) | np.uint64(1)
_FACTORS, _WEIGHTS = _ODD[:MINIMA].astype(np.uint32), _ODD[MINIMA:]
_FEWEST_ROWS = 3  # Fewer minima have too few bits to tell billions of documents apart.
_TEXTS_AT_ONCE = 1 << 13


class Banding(NamedTuple):
    """Documents are linked if all the `rows` minima of any band are equal."""

    bands: int = 14
    rows: int = 8

    @classmethod
    def nearest(cls, threshold: float) -> "Banding":
        choices = [cls(MINIMA // rows, rows) for rows in range(_FEWEST_ROWS, MINIMA + 1)]
        return min(choices, key=lambda choice: abs(choice.similarity_at(0.5) - threshold))

    def similarity_at(self, chance: float) -> float:
        """The Jaccard similarity at which a pair has this chance of a link."""
        return float((1 - (1 - chance) ** (1 / self.bands)) ** (1 / self.rows))

    def hashes(self, signatures: Signatures) -> Hashes:
        """For each signature and band. Each band has weights of its own, so that it meets no other."""
        used = self.bands * self.rows
        banded, weights = signatures[:, :used].reshape(-1, *self), _WEIGHTS[:used].reshape(self)
        return np.asarray(mixed(np.einsum("sbr,br->sb", banded, weights)))


def signatures(texts: Ragged) -> Iterator[tuple[Offsets, Signatures]]:
    """The rows that have words and their minima, some thousands at a time. A short text is one shingle."""
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        part = texts.part(start, start + _TEXTS_AT_ONCE)
        minima, has_words = np.full((len(part), MINIMA), 2**32 - 1, np.uint32), np.zeros(len(part), bool)
        for first, runs in _shingles_in_parts(part):
            _lower(runs.values, runs.offsets, minima[first:])
            has_words[first : first + len(runs)] |= runs.lengths > 0
        yield start + np.flatnonzero(has_words), minima[has_words]


def _shingles_in_parts(texts: Ragged) -> Iterator[tuple[int, Ragged]]:
    """The last words of a part are held back for the next, as only that shows whether their text is short."""
    held, row = np.zeros(0, np.uint64), 0
    for first, words in word_hashes_in_parts(texts):
        offsets = words.offsets + len(held)
        offsets[0] = 0
        words = Ragged(np.concatenate([held, words.values]), offsets)
        held, row = words[len(words) - 1][-WORDS:], first + len(words) - 1
        if len(held) < WORDS:
            words = words.part(0, len(words) - 1)
        yield first, shingles(words, WORDS, or_whole=True)
    yield row, shingles(Ragged(held, offsets_of([len(held)])), WORDS, or_whole=True)


@kernel(reads("uint64"), reads("int64"), writes("uint32", 2))
def _lower(runs: Hashes, offsets: Offsets, minima: Any) -> None:
    """Arithmetic in 32 bits fills the vector registers best. Both halves of a shingle count, or short texts collide."""
    for row in range(len(offsets) - 1):
        for at in range(offsets[row], offsets[row + 1]):
            low, high = np.uint32(runs[at]), np.uint32(runs[at] >> np.uint64(32))
            for index in range(MINIMA):
                minima[row, index] = min(minima[row, index], np.uint32(low * _FACTORS[index] + high))
