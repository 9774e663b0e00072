"""The kernels of `gopher_repetition.py`. Hashes only find candidates, which are then compared byte by byte."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Offsets
from databundle.arrays.ragged import Mask, Ragged
from databundle.pipes.quality.characters import CLASSES
from databundle.pipes.quality.compiling import INT, TEXTS, kernel, reads, writes
from databundle.pipes.quality.rule_set import Codes
from databundle.pipes.quality.utf8 import Bytes, eight_bytes, find, hash_of, length, mixed, strip
from databundle.pipes.quality.word_kernels import ROOM, Edges, room_for, span, split
from databundle.pipes.quality.words import SHAPES

Table = npt.NDArray[np.uint32]  # Open addressing. A slot holds a place plus one, or 0.
Pairs = Sequence[tuple[int, float]]

_LF = ord("\n")
_LONGEST_REACH = 32
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def find_repetition(texts: Ragged, spaceless: Mask, line_limits: list[float], tops: Pairs, dups: Pairs) -> Codes:
    sizes = np.array([n for n, _ in (*tops, *dups)], np.int64)
    limits = np.array([*line_limits, *(limit for _, limit in (*tops, *dups))], np.float64)
    joined, edges, shape = room_for(texts)
    table, tally = np.empty(2 * len(edges) + (1 << 18), np.uint32), np.empty_like(edges)
    codes = np.zeros(len(texts), np.int64)
    _judge_lines(texts.values, texts.offsets, CLASSES, limits, table, codes)
    rows = np.flatnonzero((codes == 0) & ~spaceless)
    room = (joined, edges, shape, table, tally)
    _judge_words(texts.values, texts.offsets, rows, SHAPES, sizes, limits[4:], len(tops), *room, codes)
    return codes


@kernel()
def _cleared(table: Table, items: int) -> int:
    """Empties enough slots, and says how many. A small table is roomy for speed, and a large one tight for memory."""
    slots = 2 * items + min(2 * items, 1 << 17) + 1
    for slot in range(slots):
        table[slot] = 0
    return slots


@kernel()
def _slot(value: Any, slots: int) -> int:
    return int(np.int64((value >> np.uint64(32)) * np.uint64(slots) >> np.uint64(32)))


@kernel()
def _equal(data: Bytes, one: int, other: int, size: int) -> bool:
    at = 0
    while at + 8 <= size and eight_bytes(data, one + at) == eight_bytes(data, other + at):
        at += 8
    while at < size and data[one + at] == data[other + at]:
        at += 1
    return at == size


@kernel()
def _is_break(data: Bytes, at: int, stop: int, feeds: int) -> bool:
    """Whether an item ends here, if it takes one or two line feeds to end one."""
    return at == stop or (data[at] == _LF and at + feeds <= stop and data[at + feeds - 1] == _LF)


@kernel()
def _repeated(data: Bytes, start: int, stop: int, feeds: int, table: Table) -> tuple[float, int]:
    """The share of the lines or paragraphs that repeat an earlier one, and their length."""
    most = 2
    for at in range(start + 1, stop):
        most += (data[np.uint64(at)] == _LF) & (data[np.uint64(at - 1)] != _LF)
    slots = _cleared(table, most)
    items = repeats = repeated_length = 0
    at = start
    while True:
        first = at
        while not _is_break(data, at, stop, feeds):
            at = find(data, at + 1, stop, _LF)
        size, slot = at - first, _slot(hash_of(data, first, at), slots)
        while table[slot]:
            other = start + table[slot] - 1
            if _is_break(data, other + size, stop, feeds) and _equal(data, first, other, size):
                repeats, repeated_length = repeats + 1, repeated_length + length(data, first, at)
                break
            slot = slot + 1 if slot + 1 < slots else 0
        else:
            table[slot] = first - start + 1
        items += 1
        if at == stop:
            return repeats / items, repeated_length
        while at < stop and data[at] == _LF:
            at += 1


@kernel(*TEXTS, reads("uint8"), reads("float64"), writes("uint32"), writes("int64"))
def _judge_lines(data: Bytes, offsets: Offsets, classes: Bytes, limits: Any, table: Table, codes: Codes) -> None:
    for row in range(len(codes)):
        size = length(data, offsets[row], offsets[row + 1])
        codes[row] = size == 0
        for rule in range(0, 4, 2):  # Paragraphs, then lines.
            if codes[row]:
                break
            start, stop = offsets[row], offsets[row + 1]
            if rule == 0:
                start, stop = strip(data, start, stop, classes)
            share, repeated_length = _repeated(data, start, stop, 2 if rule == 0 else 1, table)
            if share > limits[rule]:
                codes[row] = rule + 2
            elif repeated_length / size > limits[rule + 1]:
                codes[row] = rule + 3


@kernel()
def _first_seen(joined: Bytes, edges: Edges, word: int, n: int, spaced: bool, table: Table, slots: int) -> int:
    """Where the `n` words from `word` were recorded, now or before. Unless `spaced`, "ab c" equals "a bc"."""
    start, stop = span(edges, word, n)
    value, borders = hash_of(joined, start, stop), n if spaced else 0
    for inner in range(1, borders):
        value = mixed(value ^ np.uint64(edges[word + inner] - start))
    slot = _slot(value, slots)
    while table[slot]:
        other = int(np.int64(table[slot])) - 1
        shift = start - span(edges, other, n)[0]
        same = edges[other + n] + shift == stop and _equal(joined, start, start - shift, stop - start)
        for inner in range(1, borders):
            same &= edges[other + inner] + shift == edges[word + inner]
        if same:
            return other
        slot = slot + 1 if slot + 1 < slots else 0
    table[slot] = word + 1
    return word


@kernel()
def _top_bound(joined: Bytes, edges: Edges, count: int, n: int, table: Table) -> int:
    """At least `_top_length`, and much quicker: runs of one size that start alike share a counter."""
    slots, bound = _cleared(table, min(count, 1 << 12)), 0
    for word in range(count - n + 1):
        start, stop = span(edges, word, n)
        size = stop - start
        value = eight_bytes(joined, start) << np.uint64(64 - 8 * min(size, 8))
        slot = np.uint64(_slot((value ^ value >> np.uint64(29) ^ np.uint64(size)) * _GOLDEN, slots))
        table[slot] += 1
        bound = max(bound, table[slot] * (size + n - 1))
    return bound


@kernel()
def _top_length(joined: Bytes, edges: Edges, count: int, n: int, table: Table, tally: Table) -> int:
    slots, best = _cleared(table, count), 0
    for word in range(count - n + 1):
        tally[word] = 0
        first = _first_seen(joined, edges, word, n, True, table, slots)
        tally[first] += 1
        if tally[first] > tally[best] or (tally[first] == tally[best] and first < best):
            best = first
    start, stop = span(edges, best, n)
    return int(tally[best] * (length(joined, start, stop) + n - 1))


@kernel()
def _find_reaches(joined: Bytes, edges: Edges, count: int, table: Table, reaches: Table) -> None:
    """For each word, at least as many bytes as match from its start and from that of any earlier word.

    The table is a Bloom filter of the first 8, 16, 24 and 32 bytes from each word.
    """
    slots = _cleared(table, count)
    for word in range(count):
        start = span(edges, word, 1)[0]
        value, reach, seen = np.uint64(0), 7, True
        for step in range(0, _LONGEST_REACH, 8):
            value = (value ^ value >> np.uint64(32) ^ eight_bytes(joined, start + step)) * _GOLDEN + _GOLDEN
            slot = np.uint64(_slot(value, slots))
            bits = 1 << (np.int64(value) >> 27 & 31) | 1 << (np.int64(value) >> 22 & 31)
            seen &= table[slot] & bits == bits
            table[slot] |= bits
            reach += 8 * seen
        reaches[word] = 0xFFFFFFFF if seen else reach


@kernel()
def _duplicated_bound(edges: Edges, count: int, n: int, reaches: Table) -> int:
    """At least `_duplicated_length`, and much quicker: the bytes in all the runs that may repeat an earlier one."""
    bound = covered = 0
    for word in range(count - n + 1):
        start, stop = span(edges, word, n)
        stop *= stop - start <= reaches[np.uint64(word)]
        bound, covered = bound + max(stop - max(start, covered), 0), max(stop, covered)
    return bound


@kernel()
def _duplicated_length(joined: Bytes, edges: Edges, count: int, n: int, table: Table) -> int:
    slots = _cleared(table, count)
    total = word = 0
    while word + n <= count:
        if _first_seen(joined, edges, word, n, False, table, slots) == word:
            word += 1
        else:
            start, stop = span(edges, word, n)
            total, word = total + length(joined, start, stop), word + n
    return total


@kernel(
    *TEXTS,
    *(reads("int64"), reads("uint8"), reads("int64"), reads("float64"), INT),
    *(*ROOM, writes("uint32"), writes("uint32"), writes("int64")),
)
def _judge_words(
    data: Bytes,
    offsets: Offsets,
    rows: Offsets,
    shapes: Bytes,
    sizes: Offsets,
    limits: Any,
    tops: int,
    joined: Bytes,
    edges: Edges,
    shape: Bytes,
    table: Table,
    tally: Table,
    codes: Codes,
) -> None:
    for row in rows:
        size = length(data, offsets[row], offsets[row + 1])
        count = split(data, offsets[row], offsets[row + 1], shapes, joined, edges, shape)
        for rule in range(len(sizes)):
            n, limit = sizes[rule], limits[rule]
            if rule < tops:
                if count < n or _top_bound(joined, edges, count, n, table) / size <= limit:
                    continue
                found = _top_length(joined, edges, count, n, table, tally)
            else:
                if rule == tops:
                    _find_reaches(joined, edges, count, table, tally)
                if _duplicated_bound(edges, count, n, tally) / size <= limit:
                    continue
                found = _duplicated_length(joined, edges, count, n, table)
            if found / size > limit:
                codes[row] = rule + 6  # After the five reasons of `_judge_lines`.
                break
