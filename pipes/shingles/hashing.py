"""Hashes of the words of `normal_words`, and of runs of them, straight from UTF-8."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.ragged import Ragged
from databundle.pipes.quality.compiling import BOOL, INT, TEXTS, kernel, reads, writes
from databundle.pipes.quality.utf8 import Bytes, decode, mixed
from databundle.pipes.shingles.characters import ALONE, FOLDS, KINDS, LETTER, MARK, SEPARATOR

Hashes = npt.NDArray[np.uint64]

VERSION = 1  # Stored keys depend on every bit of these hashes. Raise it when any can change.

_PART_BYTES = 1 << 18
_ZERO, _FACTOR = np.uint64(0), np.uint64(0xD1342543DE82EF95)


def _folded() -> tuple[npt.NDArray[np.uint32], npt.NDArray[np.uint32]]:
    """What every code point folds to, as offsets and values. A value is a code point, and then two bits of kind."""
    changed = sorted(FOLDS)
    lengths = np.ones(len(KINDS) + 1, np.uint8)
    lengths[0], lengths[1:][changed] = 0, [len(FOLDS[code]) for code in changed]
    codes = np.repeat(np.arange(len(KINDS), dtype=np.uint32), lengths[1:])
    is_changed = np.zeros(len(KINDS), bool)
    is_changed[changed] = True
    codes[is_changed[codes]] = np.frombuffer("".join(map(FOLDS.__getitem__, changed)).encode("utf-32-le"), "<u4")
    return lengths.cumsum(dtype=np.uint32), codes << np.uint32(2) | KINDS[codes]


_FOLDED = _folded()
_ASCII = _FOLDED[1][:128].astype(np.uint64)
_ASCII_TERMS = np.where(_ASCII % 4 == LETTER, mixed(_ASCII), _ZERO)
_MOST_WORDS_A_BYTE = 6  # A ligature of 3 bytes folds to 18 characters.


def word_hashes(texts: Ragged) -> Ragged:
    """A uint64 for each of the `normal_words` of each text."""
    parts, counts = [np.zeros(0, np.uint64)], np.zeros(len(texts), np.int64)
    for first, words in word_hashes_in_parts(texts):
        parts.append(words.values)
        counts[first : first + len(words)] += words.lengths
    return Ragged(np.concatenate(parts), offsets_of(counts))


def word_hashes_in_parts(texts: Ragged) -> Iterator[tuple[int, Ragged]]:
    """The same in bounded memory: a row's number, and words of that row and the next ones.

    Each part starts with the rest of the row with which the part before ends, though that may be no words.
    """
    data, offsets = texts.values, texts.offsets
    room = np.empty(_MOST_WORDS_A_BYTE * min(len(data), _PART_BYTES + 3) + 2, np.uint64)
    unfinished = np.zeros(2, np.uint64)
    start = first = 0
    while start < len(data):
        stop = min(start + _PART_BYTES, len(data))
        while stop < len(data) and data[stop] & 0xC0 == 0x80:
            stop += 1
        last = int(np.searchsorted(offsets, stop)) - 1
        edges = np.clip(offsets[first : last + 2], start, stop)
        found = np.zeros(len(edges), np.int64)
        _hash_words(data, edges, offsets[last + 1] == stop, _ASCII_TERMS, *_FOLDED, unfinished, room, found)
        yield first, Ragged(room[: found[-1]].copy(), found)
        start, first = stop, last


def shingles(words: Ragged, n: int, *, or_whole: bool = False) -> Ragged:
    """A uint64 for each run of n words. A shorter text has none, or with `or_whole` one if it has any words."""
    lengths = words.lengths
    offsets = offsets_of(np.maximum(lengths - (n - 1), (lengths > 0) & or_whole))
    values = np.empty(offsets[-1], np.uint64)
    _hash_runs(words.values, words.offsets, n, offsets, values)
    return Ragged(values, offsets)


@kernel(
    *TEXTS, BOOL, reads("uint64"), reads("uint32"), reads("uint32"), writes("uint64"), writes("uint64"), writes("int64")
)
def _hash_words(
    data: Bytes,
    edges: Offsets,
    ends_text: bool,
    ascii_terms: Hashes,
    fold_offsets: Any,
    folds: Any,
    unfinished: Hashes,
    words: Hashes,
    found: Offsets,
) -> None:
    """A word is a polynomial in its characters, and 0 is no word. Marks are only added, so their order is lost."""
    word, is_alone, count = unfinished[0], unfinished[1] != _ZERO, 0
    for row in range(len(edges) - 1):
        at, stop = edges[row], edges[row + 1]
        while at < stop:
            byte = data[np.uint64(at)]
            if byte < 0x80 and not is_alone:
                # With no branch on where words end, which the processor could not foresee.
                term = ascii_terms[byte]
                words[np.uint64(count)] = word
                count += (term == _ZERO) & (word != _ZERO)
                word = (word * _FACTOR + term) & (_ZERO - np.uint64(term != _ZERO))
                at += 1
                continue
            code, at = decode(data, at)
            for index in range(fold_offsets[np.uint64(code)], fold_offsets[np.uint64(code + 1)]):
                folded = folds[np.uint64(index)]
                kind, term = folded & 3, mixed(np.uint64(folded))
                if kind == MARK:
                    word += term if word else _ZERO
                    continue
                if word and (is_alone or kind != LETTER):
                    words[np.uint64(count)] = word
                    word, count = _ZERO, count + 1
                word, is_alone = _ZERO if kind == SEPARATOR else word * _FACTOR + term, kind == ALONE
        if word and (ends_text or row < len(edges) - 2):
            words[count] = word
            word, is_alone, count = _ZERO, False, count + 1
        found[row + 1] = count
    unfinished[0], unfinished[1] = word, is_alone
    for index in range(count):
        words[index] = mixed(words[index])


@kernel(reads("uint64"), reads("int64"), INT, reads("int64"), writes("uint64"))
def _hash_runs(words: Hashes, offsets: Offsets, n: int, run_offsets: Offsets, runs: Hashes) -> None:
    for row in range(len(offsets) - 1):
        start, first = offsets[row], run_offsets[row]
        run, weight = _ZERO, np.uint64(1)
        for at in range(start, min(start + n, offsets[row + 1])):
            run, weight = run * _FACTOR + words[at], weight * _FACTOR
        for step in range(run_offsets[row + 1] - first):
            if step:
                leaving = np.uint64(start + step - 1)
                run = run * _FACTOR + (words[leaving + np.uint64(n)] - words[leaving] * weight)
            runs[np.uint64(first + step)] = mixed(run)
