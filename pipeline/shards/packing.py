"""Plans that pack documents into rows of one length. Each takes one span a document, and yields whole rows."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from databundle.ids import Offsets, offsets_of
from databundle.shards.spans import PADDING, SPAN, Opens, Spans, make_spans, row_starts


def concatenated(blocks: Iterable[Spans], row_length: int) -> Iterator[Spans]:
    """One stream cut every `row_length` tokens. Only the last row is padded."""
    unfinished = np.zeros(0, SPAN)
    for documents in blocks:
        filled = int(unfinished["length"].sum())
        pieces = _cut(documents, (filled + offsets_of(documents["length"])[:-1]) % row_length, row_length)
        pieces = np.append(unfinished, pieces)
        places = offsets_of(pieces["length"])
        pieces["opens"] = np.where(places[:-1] % row_length, Opens.NOTHING, Opens.DOCUMENT)
        finished = row_starts(pieces)[-1] if places[-1] % row_length else len(pieces)
        yield pieces[:finished]
        unfinished = pieces[finished:]
    if len(unfinished):
        yield np.append(unfinished, make_spans(1, file=PADDING, length=row_length - unfinished["length"].sum()))


def best_fitted(documents: Spans, row_length: int) -> Spans:
    """Best-fit decreasing (Ding et al. 2024, "Fewer Truncations Improve Language Modeling").

    A row stands where its longest piece stood, so that the rows are as well mixed as the documents were.
    """
    pieces = _cut(documents, np.zeros(len(documents), np.int64), row_length)
    leaders = _choose_rows(pieces["length"], row_length)
    room = row_length - np.bincount(leaders, pieces["length"], len(pieces)).astype(np.int64)
    padded = np.flatnonzero((room > 0) & (room < row_length))
    rows = np.append(leaders, padded)
    order = np.argsort(rows, kind="stable")
    packed = np.append(pieces, make_spans(len(padded), file=PADDING, length=room[padded]))[order]
    packed["opens"] = np.where(np.diff(rows[order], prepend=-1), Opens.DOCUMENT, Opens.NOTHING)
    return packed


def _choose_rows(lengths: Offsets, row_length: int) -> Offsets:
    """For each piece, the number of the piece that opened its row."""
    leaders = np.arange(len(lengths))
    short = np.flatnonzero(lengths < row_length)
    short = short[np.argsort(-lengths[short], kind="stable")]
    rooms: list[int] = []  # The sizes of gap that exist, sorted.
    rows_with_room: dict[int, list[int]] = defaultdict(list)
    chosen = []
    for piece, length in zip(short.tolist(), lengths[short].tolist(), strict=True):
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            leader, room = piece, row_length
        else:
            room = rooms[place]
            leader = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[place]
        chosen.append(leader)
        if room := room - length:
            if not rows_with_room[room]:
                bisect.insort(rooms, room)
            rows_with_room[room].append(leader)
    leaders[short] = chosen
    return leaders


def _cut(documents: Spans, phases: Offsets, row_length: int) -> Spans:
    """Cut each document at the ends of rows, given how far into a row it begins."""
    counts = -(-(phases + documents["length"]) // row_length)
    pieces = np.repeat(documents, counts)
    row = np.arange(len(pieces)) - np.repeat(offsets_of(counts)[:-1], counts)
    row_begins = row * row_length - np.repeat(phases, counts)
    begins, ends = np.maximum(row_begins, 0), np.minimum(row_begins + row_length, pieces["length"])
    pieces["last"] = ends == pieces["length"]
    pieces["text_bytes"] *= begins == 0
    pieces["start"] += begins
    pieces["offset"] = begins
    pieces["length"] = ends - begins
    return pieces
