"""Plans that pack documents into rows of one length. Each takes one span a document, and yields whole rows."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from databundle.arrays.ids import Offsets, offsets_of
from databundle.layout.spans import PADDING, SPAN, Opens, Spans, joined_spans, make_spans, row_starts

_SMALLEST_FILLED_GAP = 64  # As a fraction of a row: a shorter scrap of text teaches nothing.


def concatenated(blocks: Iterable[Spans], row_length: int) -> Iterator[Spans]:
    """One stream cut every `row_length` tokens. Only the last row is padded."""
    unfinished = np.zeros(0, SPAN)
    for documents in blocks:
        filled = int(unfinished["length"].sum())
        pieces = _cut(documents, (filled + offsets_of(documents["length"])[:-1]) % row_length, row_length)
        pieces = joined_spans([unfinished, pieces])
        places = offsets_of(pieces["length"])
        pieces["opens"] = np.where(places[:-1] % row_length, Opens.NOTHING, Opens.DOCUMENT)
        finished = row_starts(pieces)[-1] if places[-1] % row_length else len(pieces)
        yield pieces[:finished]
        unfinished = pieces[finished:]
    if len(unfinished):
        yield np.append(unfinished, make_spans(1, file=PADDING, length=row_length - unfinished["length"].sum()))


def best_fitted(documents: Spans, row_length: int) -> Spans:
    """Best-fit decreasing, with the larger gaps then filled from documents that had to be cut anyway.

    A row stands where its longest piece stood, so that the rows are as well mixed as the documents were.
    """
    pieces = _cut(documents, np.zeros(len(documents), np.int64), row_length)
    rows = _choose_rows(pieces["length"], row_length)
    pieces, rows = _fill_gaps(pieces, rows, row_length)
    gaps = _gaps(pieces, rows, row_length)
    padded = np.flatnonzero(gaps)
    rows = np.append(rows, padded)
    order = np.argsort(rows, kind="stable")
    packed = joined_spans([pieces, make_spans(len(padded), file=PADDING, length=gaps[padded])]).take(order)
    packed["opens"] = np.where(np.diff(rows[order], prepend=-1), Opens.DOCUMENT, Opens.NOTHING)
    return packed


def _gaps(pieces: Spans, rows: Offsets, row_length: int) -> Offsets:
    return -np.bincount(rows, pieces["length"]).astype(np.int64) % row_length


def _fill_gaps(pieces: Spans, rows: Offsets, row_length: int) -> tuple[Spans, Offsets]:
    """Pour some full rows of long documents into the gaps, largest gap first.

    Where most documents are a little over half a row, no choice of whole pieces avoids a tenth of padding.
    """
    gaps = _gaps(pieces, rows, row_length)
    open_rows = np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps > row_length // _SMALLEST_FILLED_GAP)]
    gap_edges = offsets_of(gaps[open_rows])
    spare = np.flatnonzero((pieces["length"] == row_length) & ((pieces["offset"] > 0) | ~pieces["last"]))
    count = min(len(spare), int(gap_edges[-1]) // row_length)
    if not count:
        return pieces, rows
    poured = spare[np.arange(count) * len(spare) // count]
    edges = np.union1d(gap_edges[gap_edges < count * row_length], np.arange(count + 1) * row_length)
    begins = edges[:-1] % row_length
    fillers = _slices(pieces[poured[edges[:-1] // row_length]], begins, begins + np.diff(edges))
    filled = open_rows[np.searchsorted(gap_edges, edges[:-1], side="right") - 1]
    return joined_spans([pieces.take(np.delete(np.arange(len(pieces)), poured)), fillers]), np.append(
        np.delete(rows, poured), filled
    )


def _choose_rows(lengths: Offsets, row_length: int) -> Offsets:
    """For each piece, the number of the piece that opened its row.

    A row that takes a piece stays the tightest fit for others of that length until it is full, so they go in together.
    """
    leaders = np.arange(len(lengths))
    short = np.flatnonzero(lengths < row_length)
    short = short[np.argsort(-lengths[short], kind="stable")]
    pieces, chosen, counts = short.tolist(), list[int](), list[int]()
    rooms: list[int] = []  # The sizes of gap that exist, sorted.
    rows_with_room: dict[int, list[int]] = defaultdict(list)

    def fill(rows: list[int], count: int, room: int) -> None:
        """Each of the rows takes so many pieces, and has this room left."""
        chosen.extend(rows)
        counts.extend([count] * len(rows))
        if room and rows:
            if not rows_with_room[room]:
                bisect.insort(rooms, room)
            rows_with_room[room] += rows

    done = 0
    sizes, amounts = np.unique(lengths[short], return_counts=True)
    for length, stop in zip(sizes[::-1].tolist(), amounts[::-1].cumsum().tolist(), strict=True):
        while done < stop:
            place = bisect.bisect_left(rooms, length)
            room = rooms[place] if place < len(rooms) else row_length
            each = room // length
            if room == row_length:
                rows = pieces[done:stop:each]
            else:
                rows = rows_with_room[room][: -math.ceil((stop - done) / each) - 1 : -1]
                del rows_with_room[room][-len(rows) :]
                if not rows_with_room[room]:
                    del rooms[place]
            full = min(len(rows), (stop - done) // each)
            fill(rows[:full], each, room % length)
            if full < len(rows):
                fill(rows[full:], rest := (stop - done) % each, room - rest * length)
            done = min(done + len(rows) * each, stop)
    leaders[short] = np.repeat(np.array(chosen, np.int64), counts)
    return leaders


def _cut(documents: Spans, phases: Offsets, row_length: int) -> Spans:
    """Cut each document at the ends of rows, given how far into a row it begins."""
    counts = -(-(phases + documents["length"]) // row_length)
    pieces = np.repeat(documents, counts)
    row = np.arange(len(pieces)) - np.repeat(offsets_of(counts)[:-1], counts)
    row_begins = row * row_length - np.repeat(phases, counts)
    return _slices(pieces, np.maximum(row_begins, 0), np.minimum(row_begins + row_length, pieces["length"]))


def _slices(spans: Spans, begins: Offsets, ends: Offsets) -> Spans:
    """Narrow each span, in place."""
    spans["last"] &= ends == spans["length"]
    spans["text_bytes"] *= begins == 0
    spans["start"] += begins
    spans["offset"] += begins
    spans["length"] = ends - begins
    return spans
