"""Parallel text: line n of each of several files is a field of row n."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch, Source
from databundle.loaders.blocks import (
    NEWLINE,
    cut_blocks,
    every_other,
    find_all,
    spans,
    text_blocks,
    with_head,
    with_newlines,
    without_bom,
)
from databundle.loaders.cutting import MAX_RECORDS, Entry, Format, Options, Piece, Pieces
from databundle.loaders.formats.misnamed import HEAD_BYTES, check_text
from databundle.loaders.records import TEXT, RowBuilder, invalid_bytes, is_valid_text, placed
from databundle.recipe.partition import changed

USUAL_SIDES = ("source", "target")


def _cut(entry: Entry) -> Iterator[Piece]:
    """The lines of one side. A stray carriage return, as WMT's files have, must not start another."""
    head, blocks = with_head(without_bom(text_blocks(entry, verbatim=True)), HEAD_BYTES)
    check_text(head, entry)
    if b"\r" in head[:-1] and b"\n" not in head:
        blocks = with_newlines(blocks)
    return cut_blocks(blocks, _parse, entry.source, "Put each sentence on a line of its own.")


class _Side:
    """The lines of a file that have been read, and not yet paired."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._data = b""
        self._edges = np.zeros(1, np.int64)
        self.source = Source("")
        self.stored_bytes = 0

    def waiting(self) -> int:
        """How many there are; 0 at the end of the file."""
        while len(self._edges) == 1 and (piece := next(self._pieces, None)):
            self.source = piece.source
            self.stored_bytes += piece.stored_bytes
            if piece.parser:
                self._data, self._edges = piece.data, np.append(0, find_all(piece.data, NEWLINE) + 1)
        return len(self._edges) - 1

    def take(self, count: int) -> tuple[Source, bytes]:
        data, self._edges = self._data[self._edges[0] : self._edges[count]], self._edges[count:]
        return self.source, bytes(data)


def side_by_side(files: Iterable[Pieces]) -> Pieces:
    """Pieces with equally many lines of each file."""
    with contextlib.ExitStack() as stack:
        sides = [_Side(stack.enter_context(contextlib.closing(pieces))) for pieces in files]
        line, reported = 1, 0
        while True:
            count = min(MAX_RECORDS // 2, *(side.waiting() for side in sides))
            stored = sum(side.stored_bytes for side in sides) - reported
            if not count:
                break
            data = [side.take(count) for side in sides]
            size = sum(len(lines) for _, lines in data)
            yield Piece(_parse, sides[0].source, data, size, line, count, stored, count)
            line, reported = line + count, reported + stored
        if any(side.waiting() for side in sides):  # `load` has counted them.
            raise changed(" or ".join(side.source.file for side in sides))
        yield Piece(None, sides[0].source, stored_bytes=stored)


def _parse(pieces: Sequence[Piece], options: Options) -> Batch:
    names = options.headers or USUAL_SIDES
    sides = {name: _lines(b"".join(piece.data[side][1] for piece in pieces)) for side, name in enumerate(names)}
    only_texts = options.fields == options.keys and not options.all_columns
    if only_texts and all(is_valid_text(lines.view(TEXT)) for lines in sides.values()):
        numbers = np.concatenate([np.arange(piece.line_count) + piece.first_line for piece in pieces])
        sources = np.repeat(np.arange(len(pieces)), [piece.line_count for piece in pieces])
        columns = {key: sides[key].view(TEXT) for key in options.keys}
        return placed(columns, [piece.source for piece in pieces], sources, numbers, ())
    return RowBuilder(options).add_all(chain.from_iterable(_records(each, names, options) for each in pieces)).batch()


def _lines(data: bytes) -> pa.Array:
    data = data.replace(b"\r\n", b"\n")
    ends = find_all(data, NEWLINE)
    return every_other(spans(data, np.column_stack([np.append(0, ends[:-1] + 1), ends]).ravel()))


def _records(piece: Piece, names: Sequence[str], options: Options) -> Iterator[tuple[Source, int, Any]]:
    """A line that is invalid takes its whole row with it, and is blamed on its own file."""
    rows = zip(*(_lines(data).to_pylist() for _, data in piece.data), strict=True)
    for line, row in enumerate(rows, piece.first_line):
        record: dict[str, str] = {}
        try:
            for name, cell in zip(names, row, strict=True):
                record[name] = cell.decode()
        except UnicodeDecodeError as error:
            yield piece.data[len(record)][0], line, invalid_bytes(error, options)
        else:
            yield piece.source, line, record


PARALLEL = Format("parallel", _cut)
