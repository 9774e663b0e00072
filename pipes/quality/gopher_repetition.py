"""Gopher's rules on repeated paragraphs, lines and runs of words."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from databundle.arrays.ragged import Mask, Ragged
from databundle.base.errors import UsageError
from databundle.pipes.quality.repeats import find_repetition
from databundle.pipes.quality.rule_set import Codes, RuleSet
from databundle.pipes.quality.words import words

_ON_LINES = ("dup_para_frac", "dup_para_char_frac", "dup_line_frac", "dup_line_char_frac")


@dataclass(frozen=True)
class GopherRepetition(RuleSet):
    """0 or None turns a rule on paragraphs or lines off. The pairs are a number of words and a share of the text."""

    dup_line_frac: float | None = 0.3
    dup_para_frac: float | None = 0.3
    dup_line_char_frac: float | None = 0.2
    dup_para_char_frac: float | None = 0.2
    top_n_grams: tuple[tuple[int, float], ...] = ((2, 0.2), (3, 0.18), (4, 0.16))
    dup_n_grams: tuple[tuple[int, float], ...] = ((5, 0.15), (6, 0.14), (7, 0.13), (8, 0.12), (9, 0.11), (10, 0.1))

    name = "gopher-repetition"

    def __post_init__(self) -> None:
        if any(n < 1 for n, _ in (*self.top_n_grams, *self.dup_n_grams)):
            raise UsageError(f"Each pair of {self.name} starts with a number of words, which must be at least 1.")

    @property
    def reasons(self) -> list[str]:
        tops = [f"top_{n}_gram" for n, _ in self.top_n_grams]
        return ["empty", *_ON_LINES, *tops, *(f"duplicated_{n}_n_grams" for n, _ in self.dup_n_grams)]

    @property
    def _line_limits(self) -> list[float]:
        return [getattr(self, name) or np.inf for name in _ON_LINES]

    def plain(self, text: str, spaceless: bool = False) -> tuple[str | None, str]:
        if not text:
            return "empty", text
        shares = (*_repeated(re.split("\n\n+", text.strip()), len(text)), *_repeated(re.split("\n+", text), len(text)))
        for reason, share, limit in zip(_ON_LINES, shares, self._line_limits, strict=True):
            if share > limit:
                return reason, text
        if spaceless:
            return None, text
        every = words(text)
        for n, limit in self.top_n_grams:
            if len(every) >= n and _top_length(every, n) / len(text) > limit:
                return f"top_{n}_gram", text
        for n, limit in self.dup_n_grams:
            if _duplicated_length(every, n) / len(text) > limit:
                return f"duplicated_{n}_n_grams", text
        return None, text

    def fast(self, texts: Ragged, spaceless: Mask) -> tuple[Codes, None]:
        return find_repetition(texts, spaceless, self._line_limits, self.top_n_grams, self.dup_n_grams), None


def _repeated(items: list[str], length: int) -> tuple[float, float]:
    """The share of the items that repeat an earlier one, and their share of the length."""
    distinct = set(items)
    return (len(items) - len(distinct)) / len(items), (sum(map(len, items)) - sum(map(len, distinct))) / length


def _top_length(every: list[str], n: int) -> int:
    [(gram, count)] = Counter(" ".join(every[at : at + n]) for at in range(len(every) - n + 1)).most_common(1)
    return len(gram) * count


def _duplicated_length(every: list[str], n: int) -> int:
    seen: set[str] = set()
    length = at = 0
    while at + n <= len(every):
        gram = "".join(every[at : at + n])
        length, at = (length + len(gram), at + n) if gram in seen else (length, at + 1)
        seen.add(gram)
    return length
