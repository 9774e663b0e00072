"""Gopher's rules on a document's length, words and symbols."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from databundle.arrays.ids import Offsets
from databundle.arrays.ragged import Mask, Ragged
from databundle.pipes.quality.characters import ALPHA, CLASSES, IS_PUNCT, IS_TERMINAL, LINE_BREAK, PUNCT, TERMINAL
from databundle.pipes.quality.compiling import INT, TEXTS, kernel, reads, writes
from databundle.pipes.quality.rule_set import Codes, RuleSet
from databundle.pipes.quality.utf8 import (
    Bytes,
    before_first,
    decode,
    eight_bytes,
    equal_to,
    hash_of,
    leading_letters,
    outside,
    previous,
    strip,
)
from databundle.pipes.quality.word_kernels import ROOM, Edges, room_for, span, split
from databundle.pipes.quality.words import SHAPES, words

_MARKS = PUNCT | TERMINAL
_HASH, _DOT, _HYPHEN, _BULLET, _ELLIPSIS, _CR, _LF = map(ord, "#.-•…\r\n")


class _Counts(NamedTuple):
    """Of one text, or as arrays of many."""

    words: Any
    real_words: Any  # Those that are not all punctuation.
    real_length: Any
    alpha_words: Any
    stop_words: Any  # Distinct ones.
    hashes: Any
    ellipses: Any
    lines: Any
    bullet_lines: Any
    ellipsis_lines: Any


@dataclass(frozen=True)
class GopherQuality(RuleSet):
    """0 or None turns a rule off."""

    min_doc_words: int | None = 50
    max_doc_words: int | None = 100_000
    min_avg_word_length: float | None = 3.0
    max_avg_word_length: float | None = 10.0
    max_symbol_word_ratio: float | None = 0.1
    max_bullet_lines_ratio: float | None = 0.9
    max_ellipsis_lines_ratio: float | None = 0.3
    max_non_alpha_words_ratio: float | None = 0.8  # In spite of its name, the least share of words with a letter.
    min_stop_words: int | None = 2
    stop_words: tuple[str, ...] = ("the", "be", "to", "of", "and", "that", "have", "with")

    name = "gopher-quality"

    @property
    def reasons(self) -> list[str]:
        return [reason for reason, _, _ in self._rules(_Counts(*np.ones(len(_Counts._fields))), np.False_)]

    def _rules(self, counts: _Counts, spaceless: Any) -> Iterator[tuple[str, Any, Any]]:
        """Each rule's reason, whether it is in force, and whether it is broken."""

        def below(values: Any, least: float | None) -> Any:
            return bool(least) & (values < (least or 0))

        def above(values: Any, most: float | None) -> Any:
            return bool(most) & (values > (most or 0))

        def share(part: Any, whole: Any) -> Any:
            """A share of nothing is NaN, which breaks no rule."""
            return part / np.where(whole, whole, np.nan)

        spaced, total, lines = ~spaceless, counts.words, counts.lines
        mean_length = share(counts.real_length, counts.real_words)
        yield "gopher_short_doc", spaced, below(counts.real_words, self.min_doc_words)
        yield "empty", True, total == 0
        yield "gopher_long_doc", spaced, above(counts.real_words, self.max_doc_words)
        yield "gopher_below_avg_threshold", spaced, below(mean_length, self.min_avg_word_length)
        yield "gopher_above_avg_threshold", spaced, above(mean_length, self.max_avg_word_length)
        yield "gopher_too_many_hashes", spaced, above(share(counts.hashes, total), self.max_symbol_word_ratio)
        yield "gopher_too_many_ellipsis", spaced, above(share(counts.ellipses, total), self.max_symbol_word_ratio)
        yield "gopher_too_many_bullets", True, above(share(counts.bullet_lines, lines), self.max_bullet_lines_ratio)
        trailing_off, alpha = share(counts.ellipsis_lines, lines), share(counts.alpha_words, total)
        yield "gopher_too_many_end_ellipsis", True, above(trailing_off, self.max_ellipsis_lines_ratio)
        yield "gopher_below_alpha_threshold", spaced, below(alpha, self.max_non_alpha_words_ratio)
        yield "gopher_enough_stop_words", spaced, below(counts.stop_words, self.min_stop_words)

    def plain(self, text: str, spaceless: bool = False) -> tuple[str | None, str]:
        every, lines = words(text), [line.strip() for line in text.splitlines()]
        real = [word for word in every if not _MARKS.issuperset(word)]
        counts = _Counts(
            words=len(every),
            real_words=len(real),
            real_length=sum(map(len, real)),
            alpha_words=sum(any(map(str.isalpha, word)) for word in every),
            stop_words=len(set(self.stop_words).intersection(every)),
            hashes=text.count("#"),
            ellipses=text.count("...") + text.count("…"),
            lines=len(lines),
            bullet_lines=sum(line.startswith(("•", "-")) for line in lines),
            ellipsis_lines=sum(line.endswith(("...", "…")) for line in lines),
        )
        rules = self._rules(counts, np.bool_(spaceless))
        return next((reason for reason, in_force, broken in rules if in_force and broken), None), text

    def fast(self, texts: Ragged, spaceless: Mask) -> tuple[Codes, None]:
        stops = Ragged.of_texts(set(self.stop_words), "surrogatepass")
        counts = np.zeros((len(texts), len(_Counts._fields)), np.int64)
        enough = self.min_stop_words or 0
        _count(
            texts.values, texts.offsets, stops.values, stops.offsets, enough, CLASSES, SHAPES, *room_for(texts), counts
        )
        fired = [in_force & broken for _, in_force, broken in self._rules(_Counts(*counts.T), spaceless)]
        return np.select(fired, range(1, len(fired) + 1)), None


@kernel()
def _count_words(joined: Bytes, edges: Edges, count: int, classes: Bytes) -> tuple[int, int, int]:
    real = real_length = alpha = 0
    for word in range(count):
        at, stop = span(edges, word, 1)
        size = min(leading_letters(eight_bytes(joined, at)), stop - at)
        at, kinds, plain = at + size, ALPHA if size else 0, 1 if size else 0
        while at < stop:
            code, at = decode(joined, at)
            kind = classes[np.uint64(code)]
            size, kinds, plain = size + 1, kinds | kind, plain | (kind & (IS_PUNCT | IS_TERMINAL) == 0)
        real, real_length, alpha = real + plain, real_length + plain * size, alpha + (kinds & ALPHA != 0)
    return real, real_length, alpha


@kernel()
def _count_stop_words(joined: Bytes, edges: Edges, count: int, hashes: Any, enough: int) -> int:
    """It stops counting at `enough`."""
    unseen = len(hashes)
    for word in range(count):
        if len(hashes) - unseen >= enough:
            break
        start, stop = span(edges, word, 1)
        value = hash_of(joined, start, stop)
        for index in range(unseen):
            if hashes[index] == value:
                unseen -= 1
                hashes[index], hashes[unseen] = hashes[unseen], value
                break
    return len(hashes) - unseen


@kernel()
def _count_marks(data: Bytes, at: int, stop: int, classes: Bytes) -> tuple[int, int, int, int, int]:
    hashes = ellipses = lines = bullets = trailing_off = 0
    while at < stop:
        start, end, dots = at, stop, 0
        while at < stop:
            if at + 9 <= stop:
                block = eight_bytes(data, at)
                dull = before_first(outside(block, 0x20, 0x7F) | equal_to(block, _HASH) | equal_to(block, _DOT))
                if dull == 8:  # Apart, so that the next block need not wait for this one.
                    at, dots = at + 8, 0
                    continue
                at, dots = at + dull, 0 if dull else dots
            code, following = decode(data, at)
            if classes[np.uint64(code)] & LINE_BREAK:
                end, at = at, following + (code == _CR and following < stop and data[following] == _LF)
                break
            dots = dots + 1 if code == _DOT else 0
            if dots == 3 or code == _ELLIPSIS:
                ellipses, dots = ellipses + 1, 0
            hashes, at = hashes + (code == _HASH), following
        lines += 1
        start, end = strip(data, start, end, classes)
        if start < end:
            first, last = decode(data, start)[0], decode(data, previous(data, end))[0]
            bullets += (first == _BULLET) | (first == _HYPHEN)
            trailing_off += last == _ELLIPSIS or (end - start >= 3 and last == data[end - 2] == data[end - 3] == _DOT)
    return hashes, ellipses, lines, bullets, trailing_off


@kernel(*TEXTS, *TEXTS, INT, reads("uint8"), reads("uint8"), *ROOM, writes("int64", 2))
def _count(
    data: Bytes,
    offsets: Offsets,
    stop_data: Bytes,
    stop_offsets: Offsets,
    enough: int,
    classes: Bytes,
    shapes: Bytes,
    joined: Bytes,
    edges: Edges,
    shape: Bytes,
    counts: Offsets,
) -> None:
    stop_hashes = np.empty(len(stop_offsets) - 1, np.uint64)
    for index in range(len(stop_hashes)):
        stop_hashes[index] = hash_of(stop_data, stop_offsets[index], stop_offsets[index + 1])
    for row in range(len(counts)):
        start, stop = offsets[row], offsets[row + 1]
        count = split(data, start, stop, shapes, joined, edges, shape)
        stop_words = _count_stop_words(joined, edges, count, stop_hashes, enough)
        of_words = _count_words(joined, edges, count, classes)
        for column, value in enumerate((count, *of_words, stop_words, *_count_marks(data, start, stop, classes))):
            counts[row, column] = value
