"""The rules that FineWeb adds to Gopher's and C4's."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Offsets
from databundle.arrays.ragged import Mask, Ragged
from databundle.pipes.quality.characters import CLASSES, IS_TERMINAL, TERMINAL
from databundle.pipes.quality.compiling import FLOAT, INT, TEXTS, kernel, reads, writes
from databundle.pipes.quality.rule_set import Codes, RuleSet
from databundle.pipes.quality.utf8 import Bytes, decode, hash_of, length, previous, strip
from databundle.pipes.quality.word_kernels import word_counts
from databundle.pipes.quality.words import words

Slots = npt.NDArray[np.uint32]  # A hash table of lines: where in its text each starts, plus 1.
_LF, _SPACE = b"\n "
_FIRST_SLOTS = 1 << 16


@dataclass(frozen=True)
class FineWeb(RuleSet):
    """Spaceless text is spared the rule on words, and the one on punctuation, of which Thai has none."""

    name: ClassVar[str] = "fineweb"

    line_punct_thr: float = 0.12
    line_punct_exclude_zero: bool = False
    stop_chars: tuple[str, ...] | None = None
    short_line_thr: float = 0.67
    short_line_length: int = 30
    char_duplicates_ratio: float = 0.01
    new_line_ratio: float = 0.3

    @property
    def reasons(self) -> tuple[str, ...]:
        return "empty", "line_punct_ratio", "short_line_ratio", "char_dup_ratio", "list_ratio"

    def plain(self, text: str, spaceless: bool = False) -> tuple[str | None, str]:
        lines = [line for line in text.split("\n") if line.strip()]
        if not lines:
            return "empty", text
        stops = tuple(TERMINAL if self.stop_chars is None else self.stop_chars)
        ended = sum(line.endswith(stops) for line in lines)
        if not spaceless and ended / len(lines) < self.line_punct_thr and (ended or not self.line_punct_exclude_zero):
            return "line_punct_ratio", text
        if sum(len(line) <= self.short_line_length for line in lines) / len(lines) > self.short_line_thr:
            return "short_line_ratio", text
        breaks, repeated = text.count("\n"), sum(map(len, lines)) - sum(map(len, set(lines)))
        if repeated / (len(text) - breaks) > self.char_duplicates_ratio:
            return "char_dup_ratio", text
        if not spaceless and breaks / len(words(text)) > self.new_line_ratio:
            return "list_ratio", text
        return None, text

    def fast(self, texts: Ragged, spaceless: Mask) -> tuple[Codes, None]:
        lines, ended, short, repeated, size, breaks, fewest_words = self._measures(texts)
        lines_or_1 = np.maximum(lines, 1)
        unpunctuated = (ended / lines_or_1 < self.line_punct_thr) & ((ended > 0) | (not self.line_punct_exclude_zero))
        failures = [
            lines == 0,
            unpunctuated & ~spaceless,
            short / lines_or_1 > self.short_line_thr,
            repeated / np.maximum(size - breaks, 1) > self.char_duplicates_ratio,
        ]
        codes = np.select(failures, [1, 2, 3, 4], 0)
        # Splitting words takes longer than all the rest, and the spaces alone show that most texts have enough.
        doubtful = np.flatnonzero((codes == 0) & ~spaceless & (breaks / fewest_words > self.new_line_ratio))
        codes[doubtful[breaks[doubtful] / word_counts(texts.take(doubtful)) > self.new_line_ratio]] = 5
        return codes, None

    def _measures(self, texts: Ragged) -> Offsets:
        stops = [stop.encode() for stop in self.stop_chars or ()]
        endings = np.frombuffer(b"".join(stops), np.uint8), np.cumsum([0, *map(len, stops)])
        stop_class = IS_TERMINAL if self.stop_chars is None else 0
        # Twice as many as there can be lines. Only the part in use takes memory.
        slots = np.empty(2 << int(texts.lengths.max(initial=0)).bit_length(), np.uint32)
        measures = np.empty((7, len(texts)), np.int64)
        _measure(texts.values, texts.offsets, *endings, stop_class, self.short_line_length, CLASSES, slots, measures)
        return measures


@kernel()
def _same(data: Bytes, start: int, other: Bytes, other_start: int, size: int) -> bool:
    index = 0
    while index < size and data[np.uint64(start + index)] == other[np.uint64(other_start + index)]:
        index += 1
    return index == size


@kernel()
def _is_repeat(data: Bytes, first: int, start: int, end: int, slots: Slots, capacity: int) -> bool:
    """Records the line if it is not. The text starts at `first`."""
    slot = int(np.int64(hash_of(data, start, end))) & capacity - 1
    while slots[slot]:
        earlier = first + slots[slot] - 1
        if data[earlier + end - start] == _LF and _same(data, start, data, earlier, end - start):
            return True
        slot = slot + 1 & capacity - 1
    slots[slot] = start - first + 1
    return False


@kernel(*TEXTS, *TEXTS, INT, FLOAT, reads("uint8"), writes("uint32"), writes("int64", 2))
def _measure(
    data: Bytes,
    offsets: Offsets,
    endings: Bytes,
    ending_offsets: Offsets,
    stop_class: int,
    short_length: float,
    classes: Bytes,
    slots: Slots,
    measures: Offsets,
) -> None:
    for row in range(len(offsets) - 1):
        first, stop = offsets[row], offsets[row + 1]
        breaks = word_ends = 0
        for at in range(first, stop):
            breaks += data[np.uint64(at)] == _LF
        for at in range(first + 1, stop):
            word_ends += (data[np.uint64(at)] == _SPACE) & (np.int8(data[np.uint64(at - 1)]) > _SPACE)
        capacity = 2
        while capacity < min(2 * breaks + 2, _FIRST_SLOTS):
            capacity *= 2
        following = first
        lines = ended = short = repeated = distinct = 0
        while following < stop:
            if following == first:
                for slot in range(capacity):
                    slots[slot] = 0
            start = end = following
            while end < stop and data[np.uint64(end)] != _LF:
                end += 1
            following = end + 1
            if strip(data, start, end, classes)[0] == end:
                continue
            size = length(data, start, end)
            is_ended = classes[decode(data, previous(data, end))[0]] & stop_class != 0
            for index in range(len(ending_offsets) - 1):
                ending, width = ending_offsets[index], ending_offsets[index + 1] - ending_offsets[index]
                is_ended |= width <= end - start and _same(data, end - width, endings, ending, width)
            lines, ended, short = lines + 1, ended + is_ended, short + (size <= short_length)
            if _is_repeat(data, first, start, end, slots, capacity):
                repeated += size
            else:
                distinct += 1
            if 2 * distinct > capacity:  # Begin again, with more room.
                capacity, following = min(8 * capacity, len(slots)), first
                lines = ended = short = repeated = distinct = 0
        measured = (lines, ended, short, repeated, length(data, first, stop), breaks, max(word_ends, 1))
        for index in range(len(measured)):
            measures[index, row] = measured[index]
