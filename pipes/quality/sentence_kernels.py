"""The splitter of `sentences.py`, compiled."""

from string import ascii_uppercase

import numpy as np

from databundle.pipes.quality.compiling import kernel
from databundle.pipes.quality.sentences import (
    ABBREVIATIONS,
    AFTER_INNER_STOP,
    BEFORE_FULL_STOP,
    BEFORE_INNER_STOP,
    BEFORE_WORD,
    BLANKS,
    CLOSING,
    LONGEST_ABBREVIATION,
    STOPS,
    WIDE_STOP,
)
from databundle.pipes.quality.utf8 import Bytes, decode, previous

_SETS = (
    STOPS,
    CLOSING,
    BLANKS,
    ascii_uppercase,
    BEFORE_WORD,
    BEFORE_FULL_STOP,
    BEFORE_INNER_STOP,
    AFTER_INNER_STOP,
)
_STOP, _CLOSES, _BLANK, _UPPER, _OPENS, _TAKES_STOP, _BEFORE_INNER, _AFTER_INNER = (1 << n for n in range(8))
_TRAITS = np.array([sum(1 << n for n, each in enumerate(_SETS) if chr(code) in each) for code in range(256)], np.int64)
_ABBREVIATIONS = np.array(sorted(int.from_bytes(word.encode(), "little") for word in ABBREVIATIONS))
_SPACE, _DOT, _WIDE_STOP = map(ord, " ." + WIDE_STOP)


@kernel()
def _is_full_stop(before: int, after: int, ends_word: bool) -> bool:
    """`before` holds a shape in each byte, with the nearest in the lowest."""
    last = _TRAITS[before & 0xFF]
    if after == _DOT:
        return False
    if not ends_word:
        return bool(last & _BEFORE_INNER and _TRAITS[after] & _AFTER_INNER)
    if last & _UPPER:
        return bool(_TRAITS[before >> 8 & 0xFF] & _UPPER)
    word = 0
    while before and not _TRAITS[before & 0xFF] & _OPENS:
        word, before = word << 8 | before & 0xFF, before >> 8
    known = 0
    for index in range(len(_ABBREVIATIONS)):
        known += _ABBREVIATIONS[index] == word
    return bool(last & _TAKES_STOP) and not known


@kernel()
def sentence_end(data: Bytes, start: int, stop: int, shapes: Bytes) -> int:
    """Where the sentence that begins at `start` ends. `shapes` is SENTENCE_SHAPES."""
    following = closed = start
    ends_word = ends = False
    while following < stop and not ends:
        at = following
        code, following = decode(data, at)
        shape = shapes[np.uint64(code)]
        if not _TRAITS[shape] & _STOP:
            continue
        if at >= closed:
            closed, traits = at, _CLOSES
            while closed < stop and traits & _CLOSES:
                code, beyond = decode(data, closed)
                traits = _TRAITS[shapes[code]]
                closed = beyond if traits & _CLOSES else closed
            ends_word = closed == stop or traits & _BLANK != 0
        before = 0
        for back in range(LONGEST_ABBREVIATION + 1):
            if at > start:
                at = previous(data, at)
                before |= shapes[decode(data, at)[0]] << 8 * back
            else:
                before |= _SPACE << 8 * back
        if shape == _DOT:
            after = shapes[decode(data, following)[0]] if following < stop else _SPACE
            ends = _is_full_stop(before, after, ends_word)
        else:
            ends = ends_word or shape == _WIDE_STOP or _TRAITS[before & 0xFF] & _BLANK != 0
    if not ends:
        return stop
    while closed < stop:
        code, following = decode(data, closed)
        if not (_TRAITS[shapes[code]] & _CLOSES or (code == _SPACE and data[closed - 1] != _SPACE)):
            break
        closed = following
    return closed
