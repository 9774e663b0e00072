"""Split text into sentences, much as spaCy's English sentencizer does. `sentence_kernels.py` is the same, compiled.

A sentence ends at a terminal mark that stands apart from its word, and takes the marks that follow with it. As in
`words.py`, the rules read the text's shape, in which an ASCII character stands for each of the others.
"""

import re
from collections.abc import Iterator
from string import ascii_lowercase, ascii_uppercase, digits

import numpy as np
import numpy.typing as npt

from databundle.pipes.quality.characters import TERMINAL
from databundle.pipes.quality.words import QUOTES, SHAPES, TRAILING

WIDE_STOP = "\4"  # Those of Chinese and Japanese, which no space follows.
STOPS = ".!?" + WIDE_STOP
CLOSING = TRAILING + STOPS
BLANKS = " \n"
BEFORE_WORD = BLANKS + '(["'
BEFORE_FULL_STOP = ascii_lowercase + digits + "%+|-" + TRAILING + BLANKS
BEFORE_INNER_STOP, AFTER_INNER_STOP = ascii_lowercase + QUOTES, ascii_uppercase + QUOTES

_SHORTENED = (
    "Adm Dr Gen Gov Jr Messrs Mr Mrs Ms Mt Prof Rep Rev Sen St Bros Co co Corp Inc Ltd "
    "a.m p.m e.g E.g i.e I.e v.s vs Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec "
    "Ala Ariz Ark Calif Colo Conn Del Fla Ga Ill Ind Kan Ky La Mass Md Mich Minn Miss Mo Mont Neb Nev Okla Ore Pa "
    "Tenn Va Wash Wis"
)
ABBREVIATIONS = frozenset([*_SHORTENED.split(), *ascii_lowercase])
LONGEST_ABBREVIATION = max(map(len, ABBREVIATIONS))

_STOP = re.compile(f"[{STOPS}]")
_CLOSING = re.compile(f"[{re.escape(CLOSING)}]*")
_TAIL = re.compile(f"(?:[{re.escape(CLOSING)}]| (?<!  ))*+")
_LAST_WORD = re.compile(rf"[^{re.escape(BEFORE_WORD)}]*\Z")


def _shapes() -> npt.NDArray[np.uint8]:
    table = SHAPES.copy()
    table[table == ord(" ")] = ord("\n")
    table[[ord(stop) for stop in TERMINAL]] = ord("!")
    table[[ord(stop) for stop in "。｡！？"]] = ord(WIDE_STOP)
    table[0x20:0x7F] = range(0x20, 0x7F)
    return table


SENTENCE_SHAPES = _shapes()  # By code point.


def sentences(text: str) -> Iterator[str]:
    """Together they are the whole text. There is always one."""
    shape = SENTENCE_SHAPES[np.frombuffer(text.encode("utf-32-le"), "<u4")].tobytes().decode()
    start = 0
    while (end := _end(shape, start)) < len(text):
        yield text[start:end]
        start = end
    yield text[start:]


def _end(shape: str, start: int) -> int:
    closed = start
    for stop in _STOP.finditer(shape, start):
        at = stop.start()
        if at >= closed:
            closed = _past(_CLOSING, shape, at)
        ends_word = closed == len(shape) or shape[closed] in BLANKS
        before = shape[max(start, at - LONGEST_ABBREVIATION - 1) : at].rjust(2)
        if stop[0] == ".":
            ends = _is_full_stop(before, shape[at + 1 : at + 2] or " ", ends_word)
        else:
            ends = ends_word or stop[0] == WIDE_STOP or before[-1] in BLANKS
        if ends:
            return _past(_TAIL, shape, closed)
    return len(shape)


def _is_full_stop(before: str, after: str, ends_word: bool) -> bool:
    if after == ".":
        return False
    if not ends_word:
        return before[-1] in BEFORE_INNER_STOP and after in AFTER_INNER_STOP
    if before[-1].isupper():
        return before[-2].isupper()
    return before[-1] in BEFORE_FULL_STOP and _LAST_WORD.findall(before)[0] not in ABBREVIATIONS


def _past(run: re.Pattern[str], shape: str, at: int) -> int:
    return found.end() if (found := run.match(shape, at)) else at
