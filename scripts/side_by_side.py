"""Two texts in two columns of a terminal, from where they first share words or differ."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, zip_longest

from databundle.base.terminal import printable

CHARACTERS = 300
MOST_COMPARED = 300_000  # Characters of each text.

_COLUMN = 37
_LEAD = 60
_SHARED_RUN, _SAME_RUN = 8, 3  # Words.
_TOKEN = re.compile(r"[\u0e00-\u0eff\u2e80-\u9fff]|[^\s\u0e00-\u0eff\u2e80-\u9fff]+")

Span = tuple[int, int]


def excerpts(text: str, other: str, *, shared: bool) -> list[str]:
    """A stretch of each, with [[ ]] around the words that they share, or else around those that differ."""
    if text == other and not shared:
        return [excerpt(text)] * 2
    size = _SHARED_RUN if shared else _SAME_RUN
    words = [_words(each[:MOST_COMPARED]) for each in (text, other)]
    size = max(1, min(size, *map(len, words)))
    runs = [[tuple(word for word, _ in its[at : at + size]) for at in range(len(its) - size + 1)] for its in words]
    common, marks = set(runs[0]) & set(runs[1]), []
    for its_words, its_runs in zip(words, runs, strict=True):
        covered = {at + step for at, run in enumerate(its_runs) if run in common for step in range(size)}
        stretches = groupby(range(len(its_words)), covered.__contains__)
        marked = (list(numbers) for is_covered, numbers in stretches if is_covered == shared)
        marks.append([(its_words[numbers[0]][1][0], its_words[numbers[-1]][1][1]) for numbers in marked])
    firsts = [its[0][0] for its in marks if its]
    if not shared or len(firsts) < len(
        marks
    ):  # Copies run alike up to the first difference, which may be on one side only.
        firsts = [min(min(firsts, default=0), len(text), len(other))] * 2
    return list(map(excerpt, (text, other), marks, firsts))


def _words(text: str) -> list[tuple[str, Span]]:
    """Each normalised word, with the span of the characters between spaces that it is from."""
    from databundle.pipes.shingles import normal_words

    normal = cache(normal_words)
    return [(word, token.span()) for token in _TOKEN.finditer(text) for word in normal(token[0])]


def excerpt(text: str, marks: Sequence[Span] = (), around: int = 0) -> str:
    at = start = (text.find(" ", around - _LEAD, around) + 1 or around - _LEAD) if around > 2 * _LEAD else 0
    stop, parts = start + CHARACTERS, ["…" * (start > 0)]
    for low, high in marks:
        if (low := max(low, at)) < (high := min(high, stop)):
            parts += [text[at:low], "[[", text[low:high], "]]"]
            at = high
    return "".join([*parts, text[at:stop], "…" * (len(text) > stop)])


def columns(left: str, right: str) -> Iterator[str]:
    """Lines of at most 80 cells."""
    for one, other in zip_longest(_wrapped(left), _wrapped(right), fillvalue=""):
        yield f"  {one}{' ' * (_COLUMN - _width(one))} | {other}".rstrip()


def _wrapped(text: str) -> Iterator[str]:
    """textwrap counts characters, and some take two cells or none."""
    line = ""
    for word in printable(text).replace("\n", r"\n").replace("\t", r"\t").split():
        if line and _width(line) + 1 + _width(word) > _COLUMN >= _width(word):
            yield line
            line = ""
        for character in " " * bool(line) + word:
            if _width(line + character) > _COLUMN:
                yield line
                line = ""
            line = (line + character).lstrip(" ")
    yield line


def _width(text: str) -> int:
    visible = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in visible)
