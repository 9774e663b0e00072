"""Split text into words, much as spaCy's English tokenizer does. `word_kernels.py` is the same, compiled.

Each run between spaces loses marks from its start, then from its end, and the rest is cut at inner marks unless it is
a web address. The rules read the run's *shape*, in which an ASCII character stands for each of the others.
"""

import re
import unicodedata
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from databundle.pipes.quality.characters import ALPHA, CLASSES, SPACE, SPACELESS, UPPER

DASH, SYMBOL, OTHER = "\1", "\2", "\3"
QUOTES = "\"'`"
TRAILING = ",:;!?()[]{}<>_#*&" + QUOTES + DASH + SYMBOL
LEADING = TRAILING + "%=$"
CONTRACTIONS = ("n't", "'ll", "'re", "'ve", "'s", "'S", "'m", "'d")

_LEAD = re.compile(rf"''|\):|[{re.escape(LEADING)}]|\.\.+|\+(?![0-9])")
_BEFORE_FULL_STOP = re.compile(rf"(?:[a-z0-9%+|\-{re.escape(TRAILING)}]|(?<=[A-Z])[A-Z])\.")
_ADDRESS = re.compile(r"[a-z]+://|www\.")
_INNER = re.compile(
    rf"""\.\.+ | {SYMBOL}
    | (?<=[0-9]) [-+*^] (?=[-0-9])
    | (?<=[a-z{QUOTES}]) \. (?=[A-Z{QUOTES}])
    | (?<=[A-Za-z]) , (?=[A-Za-z])
    | (?<=[A-Za-z0-9]) (?: -{{1,3}} | [~:<>=/{DASH}] ) (?=[A-Za-z])""",
    re.VERBOSE,
)


def _shapes() -> npt.NDArray[np.uint8]:
    table = np.full(len(CLASSES), ord(OTHER), np.uint8)
    table[CLASSES & ALPHA != 0] = ord("x")
    table[CLASSES & UPPER != 0] = ord("X")
    for code in (*range(0xA0, 0x3400), *range(0x1F000, 0x1FB00)):
        if shape := {"So": SYMBOL, "Sc": "$"}.get(unicodedata.category(chr(code))):
            table[code] = ord(shape)
    alike = {
        "'": "’",
        '"': "”“‘´‚„»«「」『』（）〔〕【】《》〈〉",
        ";": "¿؟¡。？！，、；：～·।،۔؛٪",
        "=": "§",
        DASH: "–—",
        SYMBOL: "…",
    }
    for shape, members in alike.items():
        table[list(map(ord, members))] = ord(shape)
    table[0x21:0x7F] = range(0x21, 0x7F)
    table[CLASSES & SPACE != 0] = ord(" ")
    return table


SHAPES = _shapes()  # By code point.


def words(text: str) -> list[str]:
    """Marks are words too. Together the words hold every character but the spaces."""
    shapes = SHAPES[_code_points(text)].tobytes().decode()
    runs = zip(text.split(), shapes.split(), strict=True)
    return [run[start:stop] for run, shape in runs for start, stop in pairwise(_cuts(shape))]


def is_spaceless(text: str) -> bool:
    """Whether it is mostly in a script without spaces. A character of those says about as much as three letters."""
    classes = CLASSES[_code_points(text)]
    return bool(3 * np.count_nonzero(classes & SPACELESS) > np.count_nonzero(classes & (ALPHA | SPACELESS) == ALPHA))


def _code_points(text: str) -> npt.NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _cuts(shape: str) -> list[int]:
    start, stop = 0, len(shape)
    cuts = {start, stop}
    while lead := _LEAD.match(shape, start):
        cuts.add(start := lead.end())
    shape, stop = shape[start:], stop - start
    while size := _trail(shape, stop):
        stop -= size
        cuts.add(start + stop)
    if not _ADDRESS.match(shape, 0, stop):
        cuts.update(start + edge for mark in _INNER.finditer(shape, 0, stop) for edge in mark.span())
    return sorted(cuts)


def _trail(shape: str, stop: int) -> int:
    """The length of the mark or contraction that ends at `stop`, or 0."""
    if stop < 2:
        return 0
    before, last = shape[stop - 2], shape[stop - 1]
    if before + last in ("''", "):"):  # spaCy takes the second for a face.
        return 2
    if last in TRAILING or (last in "+$%" and before.isdigit()):
        return 1
    if before == last == ".":
        size = 2
        while size < stop and shape[stop - size - 1] == ".":
            size += 1
        return size
    if last == ".":
        abbreviated = before.islower() and (stop == 2 or shape[stop - 3] == ".")  # As are "v." and "e.g."
        return int(not abbreviated and bool(_BEFORE_FULL_STOP.match(shape, stop - 2)))
    return next((len(ending) for ending in CONTRACTIONS if shape.endswith(ending, 0, stop)), 0)
