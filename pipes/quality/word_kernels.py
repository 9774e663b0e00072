"""The splitter of `words.py`, compiled."""

from string import ascii_lowercase, ascii_uppercase, digits

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Offsets
from databundle.arrays.ragged import Mask, Ragged
from databundle.pipes.quality.characters import ALPHA, CLASSES, SPACELESS
from databundle.pipes.quality.compiling import INT, TEXTS, kernel, reads, writes
from databundle.pipes.quality.utf8 import Bytes, decode, eight_bytes, leading_letters, put_eight_bytes
from databundle.pipes.quality.words import CONTRACTIONS, DASH, LEADING, QUOTES, SHAPES, SYMBOL, TRAILING

Edges = npt.NDArray[np.uint32]
ROOM = (writes("uint8"), writes("uint32"), writes("uint8"))  # The types of `room_for`.

_SETS = (
    ascii_lowercase,
    ascii_uppercase,
    digits,
    QUOTES,
    LEADING,
    TRAILING,
    ascii_lowercase + digits + "%+|-" + TRAILING,
    "+$%",
    "-+*^",
    "~:<>=/" + DASH,
)
_LOWER, _UPPER, _DIGIT, _QUOTE, _LEADS, _TRAILS, _TAKES_STOP, _UNIT, _OPERATOR, _JOINS = (1 << n for n in range(10))
_LETTER = _LOWER | _UPPER
_TRAITS = np.array([sum(1 << n for n, each in enumerate(_SETS) if chr(code) in each) for code in range(256)], np.int64)
_ENDINGS = np.array([(len(ending), int.from_bytes(ending.encode())) for ending in CONTRACTIONS])
_SPACE, _DOT, _APOSTROPHE, _PLUS, _HYPHEN, _COMMA, _CLOSE, _COLON, _SYMBOL = map(ord, " .'+-,):" + SYMBOL)
_WWW, _SLASHES = int.from_bytes(b"www."), int.from_bytes(b"://")
_CUT = 0x80  # Set in a shape whose character starts a word.


def room_for(texts: Ragged) -> tuple[Bytes, Edges, Bytes]:
    """What `split` needs for any one of the texts, with slack for wide reads. Only the part in use takes memory."""
    size = int(texts.lengths.max(initial=0)) + 64
    return np.empty(size, np.uint8), np.empty(size, np.uint32), np.empty(size, np.uint8)


def word_counts(texts: Ragged) -> Offsets:
    counts = np.empty(len(texts), np.int64)
    _count_words(texts.values, texts.offsets, SHAPES, *room_for(texts), counts)
    return counts


def are_spaceless(texts: Ragged) -> Mask:
    found = np.empty(len(texts), np.bool_)
    _find_spaceless(texts.values, texts.offsets, CLASSES, found)
    return found


@kernel()
def span(edges: Edges, word: int, n: int) -> tuple[int, int]:
    """Where `n` words start and stop in what `split` has joined."""
    return int(np.int64(edges[np.uint64(word)])), int(np.int64(edges[np.uint64(word + n)]))


@kernel()
def _number(shape: Bytes, start: int, stop: int) -> int:
    """A few characters as one number."""
    value = 0
    for at in range(start, stop):
        value = value << 8 | shape[at] & ~_CUT
    return value


@kernel()
def _lead(shape: Bytes, at: int, stop: int) -> int:
    first, second = shape[at] & ~_CUT, shape[at + 1] if at + 1 < stop else 0
    if first == second == _APOSTROPHE or (first == _CLOSE and second == _COLON):
        return 2
    if first == second == _DOT:
        size = 2
        while at + size < stop and shape[at + size] == _DOT:
            size += 1
        return size
    return 1 if _TRAITS[first] & _LEADS or (first == _PLUS and not _TRAITS[second] & _DIGIT) else 0


@kernel()
def _trail(shape: Bytes, start: int, stop: int) -> int:
    if stop - start < 2:
        return 0
    before, last = shape[stop - 2], shape[stop - 1]
    if before == last == _APOSTROPHE or (before == _CLOSE and last == _COLON):
        return 2
    if _TRAITS[last] & _TRAILS or (_TRAITS[last] & _UNIT and _TRAITS[before] & _DIGIT):
        return 1
    if before == last == _DOT:
        size = 2
        while size < stop - start and shape[stop - size - 1] == _DOT:
            size += 1
        return size
    third = shape[stop - 3] if stop - start > 2 else _DOT
    if last == _DOT:
        if _TRAITS[before] & _LOWER and third == _DOT:
            return 0
        return 1 if _TRAITS[before] & _TAKES_STOP or _TRAITS[before] & _TRAITS[third] & _UPPER else 0
    if before == _APOSTROPHE or third == _APOSTROPHE:
        for row in range(len(_ENDINGS)):
            size = int(_ENDINGS[row, 0])
            if size <= stop - start and _number(shape, stop - size, stop) == _ENDINGS[row, 1]:
                return size
    return 0


@kernel()
def _is_address(shape: Bytes, start: int, stop: int) -> bool:
    at = start
    while at < stop and _TRAITS[shape[at]] & _LOWER:
        at += 1
    if start < at <= stop - 3 and _number(shape, at, at + 3) == _SLASHES:
        return True
    return stop - start >= 4 and _number(shape, start, start + 4) == _WWW


@kernel()
def _inner(shape: Bytes, start: int, at: int, stop: int) -> int:
    """The length of the inner mark that starts here, or 0."""
    mark, following = shape[at] & ~_CUT, shape[at + 1] if at + 1 < stop else 0
    before, after = _TRAITS[shape[at - 1] & ~_CUT] if at > start else 0, _TRAITS[following]
    size = 1
    if mark == following == _DOT:
        while at + size < stop and shape[at + size] == _DOT:
            size += 1
        return size
    if mark == _SYMBOL or (before & _DIGIT and _TRAITS[mark] & _OPERATOR and (after & _DIGIT or following == _HYPHEN)):
        return 1
    if mark == _DOT:
        return 1 if before & (_LOWER | _QUOTE) and after & (_UPPER | _QUOTE) else 0
    if mark == _COMMA:
        return 1 if before & _LETTER and after & _LETTER else 0
    if not before & (_LETTER | _DIGIT) or not (mark == _HYPHEN or _TRAITS[mark] & _JOINS):
        return 0
    while mark == _HYPHEN and size < 3 and at + size < stop and shape[at + size] == _HYPHEN:
        size += 1
    return size if at + size < stop and _TRAITS[shape[at + size]] & _LETTER else 0


@kernel()
def _mark_cuts(shape: Bytes, stop: int) -> None:
    start = 0
    while start < stop:
        size = _lead(shape, start, stop)
        if not size:
            break
        shape[start] |= _CUT
        start += size
    while start < stop:
        size = _trail(shape, start, stop)
        if not size:
            break
        stop -= size
        shape[stop] |= _CUT
    at = stop if _is_address(shape, start, stop) else start
    while at < stop:
        size = 0 if _TRAITS[shape[at] & ~_CUT] & (_LETTER | _DIGIT) else _inner(shape, start, at, stop)
        if size:
            shape[at] |= _CUT
            shape[at + size] |= _CUT
        at += max(size, 1)
    shape[start] |= _CUT


@kernel()
def _is_ascii_space(byte: int, shapes: Bytes) -> bool:
    return bool((byte < 0x80) & (shapes[byte] == _SPACE))


@kernel(reads("uint8"), INT, INT, reads("uint8"), *ROOM)
def split(data: Bytes, at: int, stop: int, shapes: Bytes, joined: Bytes, edges: Edges, shape: Bytes) -> int:
    """How many words there are from `at` to `stop`. Word `w` is left in `joined[edges[w]:edges[w + 1]]`."""
    count = filled = 0
    while at < stop:
        if _is_ascii_space(data[np.uint64(at)], shapes):
            at += 1
            continue
        first, run = at, filled
        while at + 10 <= stop:  # Most runs are ASCII letters, with at most one mark after them.
            block = eight_bytes(data, at)
            put_eight_bytes(joined, filled, block)
            size = leading_letters(block)
            at, filled = at + size, filled + size
            if size < 8:
                break
        edges[np.uint64(count)], mark = run, data[np.uint64(at)]
        if _is_ascii_space(mark, shapes):
            count, at = count + 1, at + 1
            continue
        has_mark = at - first > 1 and _is_ascii_space(data[np.uint64(at + 1)], shapes)
        if has_mark and (mark == _COMMA or (mark == _DOT and _TRAITS[data[np.uint64(at - 1)]] & _LOWER)):
            joined[np.uint64(filled)], edges[np.uint64(count + 1)] = mark, filled
            count, at, filled = count + 2, at + 2, filled + 1
            continue
        size, end = 0, first
        at = first
        while at < stop:
            code, at = decode(data, at)
            if shapes[np.uint64(code)] == _SPACE:
                break
            shape[np.uint64(size)] = shapes[np.uint64(code)]
            size, end = size + 1, at
        _mark_cuts(shape, size)
        size, filled = 0, run
        for source in range(first, end):
            byte = data[np.uint64(source)]
            starts_character = byte & 0xC0 != 0x80
            joined[np.uint64(filled)], edges[np.uint64(count)] = byte, filled
            count += starts_character & (shape[np.uint64(size)] >= _CUT)
            size, filled = size + starts_character, filled + 1
    edges[count] = filled
    return count


@kernel(*TEXTS, reads("uint8"), *ROOM, writes("int64"))
def _count_words(
    data: Bytes, offsets: Offsets, shapes: Bytes, joined: Bytes, edges: Edges, shape: Bytes, counts: Offsets
) -> None:
    for row in range(len(counts)):
        counts[row] = split(data, offsets[row], offsets[row + 1], shapes, joined, edges, shape)


@kernel(*TEXTS, reads("uint8"), writes("boolean"))
def _find_spaceless(data: Bytes, offsets: Offsets, classes: Bytes, found: Mask) -> None:
    for row in range(len(found)):
        at, stop = offsets[row], offsets[row + 1]
        wide = letters = 0
        for each in range(at, stop):
            wide += int(data[np.uint64(each)] >= 0xE0)
            letters += int(np.uint8((data[np.uint64(each)] | 0x20) - 0x61) < 26)
        balance = 0
        while at < stop and 3 * wide > letters:  # The first bytes alone rule most texts out.
            code, at = decode(data, at)
            balance += 3 if classes[code] & SPACELESS else -1 if classes[code] & ALPHA else 0
        found[row] = balance > 0
