"""Shares files out among partitions, from their names and sizes alone."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

from databundle.arrays.batch import Batch, Source
from databundle.base.addresses import is_remote
from databundle.base.errors import UsageError
from databundle.base.settings import batch_bytes, core_count, partition_bytes
from databundle.loaders.blocks import lines_before
from databundle.loaders.cutting import (
    MAX_RECORDS,
    Entry,
    Kind,
    Options,
    Parser,
    Piece,
    Pieces,
    Scope,
    cut,
    grouped,
    read_ahead,
)
from databundle.loaders.files import DOWNLOADS, File, is_web, open_file
from databundle.loaders.formats.json_array import JSON
from databundle.loaders.formats.jsonl import JSON_LINES
from databundle.loaders.formats.parallel import side_by_side
from databundle.loaders.formats.text import PLAIN_TEXT
from databundle.loaders.records import RowBuilder, concatenate
from databundle.recipe.partition import Chunk, Partition

_USUAL_EXPANSION = 4
_DECOMPRESSING = {"zstd": 0.15, "gzip": 0.3, "xz": 0.5, "bz2": 0.8}
_LEAST_RECORD_BYTES = 64


class End(NamedTuple):
    """Where in a file a limit on the documents is reached."""

    start: int  # Of the range.
    piece: int  # Among the range's `small_pieces`.
    rows: int  # How many of that piece are wanted.
    stored_bytes: int  # From the start of the file.
    batch_bytes: int  # It decides where pieces are cut.


class Input(NamedTuple):
    """A file and how to read it."""

    file: File
    kind: Kind
    options: Options
    path: str = ""  # As in Entry.
    scope: Scope = Scope()
    end: End | None = None
    beside: tuple[Input, ...] = ()  # The other sides of parallel text.

    @property
    def stored_bytes(self) -> int:
        return self.end.stored_bytes if self.end else self.file.size + sum(it.file.size for it in self.beside)


def plan(inputs: Sequence[Input]) -> tuple[Partition, ...]:
    partitions: list[Partition] = []
    size = partition_bytes()
    for (options, ranged), run in groupby(inputs, lambda each: (each.options, _has_ranges(each, size))):
        if not ranged:
            groups = grouped(run, partial(_weight, batch_bytes()), size)
            partitions += (_Files(tuple(group), options) for group in groups)
            continue
        for each in run:
            partitions += (_Range(each, start, stop) for start, stop in ranges_of(each))
    return tuple(partitions)


def ranges_of(each: Input) -> Iterator[tuple[int, int | None]]:
    """The starts and stops of the parts of a file that are read alone. None is the file's end."""
    size = partition_bytes()
    if not _has_ranges(each, size):
        yield 0, None
        return
    for start in range(0, each.end.start + 1 if each.end else each.file.size, size):
        yield start, start + size if start + size < each.file.size else None


def _has_ranges(each: Input, size: int) -> bool:
    file, (format, compression, _), options = each.file, each.kind, each.options
    if file.size <= size or compression or is_web(file.address):  # Many web servers ignore ranges.
        return False
    has_lines = format in (JSON_LINES, JSON) or (format == PLAIN_TEXT and options.split_docs == "line")
    return format.seeks or (has_lines and options.is_utf8)


def _weight(batch: int, each: Input) -> int:
    """The likely size once read, and no less than what opening the file is worth."""
    packed = each.kind.compression or each.kind.format.seeks
    least = batch >> (5 if is_remote(each.file.address) else 12)
    return max(each.stored_bytes * (_USUAL_EXPANSION if packed else 1), least, 1)


def _reading_share(batch: int, each: Input) -> float:
    """Against the fastest tokenizers, and on the high side: a lane too many costs little."""
    format, compression, _ = each.kind
    shares = [0.05 if format in (JSON_LINES, PLAIN_TEXT) else 0.3, _DECOMPRESSING.get(compression or "", 0)]
    return max(*shares, 0.5 * is_remote(each.file.address), 0.3 * (each.file.size < batch >> 5))


def _unlike(inputs: Sequence[Input], batch: int) -> Iterable[Input]:
    """One file for each answer that `_reading_share` can give."""
    return {(id(each.kind), each.file.address[0], each.file.size < batch >> 5): each for each in inputs}.values()


def pieces_of(each: Input, start: int = 0, stop: int | None = None) -> Pieces:
    pieces = _all_pieces(each, start, stop)
    if each.beside:
        pieces = side_by_side([pieces, *map(pieces_of, each.beside)])
    return _up_to(each.end, pieces) if each.end and each.end.start == start else pieces


def _up_to(end: End, pieces: Pieces) -> Pieces:
    if end.batch_bytes != batch_bytes():
        raise UsageError("DATABUNDLE_BATCH_BYTES has changed since the input was loaded with a limit. Load it again.")
    with contextlib.closing(pieces):
        for number, piece in enumerate(islice(small_pieces(pieces), end.piece + 1)):
            if number == end.piece and piece.parser:
                piece.parser, piece.divide = partial(_first_rows, piece.parser, end.rows), None
            yield piece


def _first_rows(parser: Parser, count: int, pieces: Sequence[Piece], options: Options) -> Batch:
    batch = parser(pieces, replace(options, max_rows=count))
    return replace(batch, rows=batch.rows[:count])


def _all_pieces(each: Input, start: int, stop: int | None) -> Pieces:
    file, kind, options, path, scope, *_ = each
    source = Source(file.name)
    done, end = start, file.size if stop is None else stop
    with open_file(file, indexed=kind.format.seeks, compression=kind.compression) as stream:
        for piece in cut(Entry(stream, source, kind, options, start, stop, path=path, scope=scope)):
            piece.stored_bytes = max(min(stream.tell(), end) - done, 0)
            done += piece.stored_bytes
            yield piece
            del piece
    yield Piece(None, source, stored_bytes=end - done)


@dataclass
class _Chunk(Chunk):
    pieces: Sequence[Piece]
    options: Options
    within: _Range | None = None
    lines_read: int = 0
    ends_at_border: bool = True

    def __post_init__(self) -> None:
        self.nbytes = sum(piece.nbytes for piece in self.pieces)
        if (records := _records(self.pieces)) > MAX_RECORDS // 2:
            self.nbytes = max(self.nbytes, records * _LEAST_RECORD_BYTES)
        self.max_errors = self.options.max_errors
        self.stored_bytes = sum(piece.stored_bytes for piece in self.pieces)

    def read(self) -> Batch:
        pieces = self.pieces
        del self.pieces  # Or a huge document's first form would outlive the stage that replaces it.
        runs = groupby((piece for piece in pieces if piece.parser), lambda piece: piece.parser)
        batches = [parser(list(run), self.options) for parser, run in runs if parser]
        batch = concatenate(batches or [RowBuilder(self.options).batch()], self.options)
        return replace(batch, lines_read=self.lines_read)

    def lines_before(self) -> int:
        if self.within is None or not self.within.continues:
            return 0
        with open_file(self.within.input.file) as stream:
            return lines_before(stream, self.within.start)


def _chunks(pieces: Pieces, options: Options, within: _Range | None = None) -> Iterator[Chunk]:
    least = batch_bytes() >> 15  # Empty files must not pile up without end.
    lines, has_borders = 0, True
    for group in grouped(pieces, lambda piece: max(piece.nbytes, least) if piece.parser else 0, batch_bytes()):
        has_borders = has_borders and not any(piece.ends_borders for piece in group)
        shares = deque([group] if _records(group) <= MAX_RECORDS else _shares(group))
        del group  # It may be a huge document.
        while shares:
            lines += sum(piece.line_count for piece in shares[0]) if within else 0
            yield _Chunk(shares.popleft(), options, within, lines, has_borders and not shares)


def _records(pieces: Sequence[Piece]) -> int:
    return sum(piece.records for piece in pieces)


def _shares(group: list[Piece]) -> Iterator[list[Piece]]:
    """A batch of very many records as several."""
    return grouped(small_pieces(group), lambda piece: piece.records, MAX_RECORDS)


def small_pieces(pieces: Iterable[Piece]) -> Iterator[Piece]:
    for piece in pieces:
        parts = list(piece.divide(piece)) if piece.divide and piece.records > MAX_RECORDS // 2 else [piece]
        parts[-1].stored_bytes = piece.stored_bytes
        yield from parts


class _Files(Partition):
    """Whole files."""

    def __init__(self, inputs: tuple[Input, ...], options: Options) -> None:
        self._inputs = inputs
        self._options = options
        self.stored_bytes = sum(each.stored_bytes for each in inputs)
        batch = batch_bytes()
        self.reading_share = max(_reading_share(batch, each) for each in _unlike(inputs, batch))

    def chunks(self) -> Iterator[Chunk]:
        threads = max(core_count(), DOWNLOADS * is_remote(self._inputs[0].file.address))
        pieces = read_ahead(self._inputs, partial(_weight, batch_bytes()), pieces_of, threads)
        return _chunks(pieces, self._options)


class _Range(Partition):
    """The lines, row groups or members that begin in a range of a file's bytes."""

    def __init__(self, each: Input, start: int, stop: int | None) -> None:
        self.input = each
        self.start = start
        self._stop = stop
        self.stored_bytes = min(stop or each.file.size, each.stored_bytes) - start
        self.reading_share = _reading_share(batch_bytes(), each)
        self.continues = start > 0 and not each.kind.format.seeks

    def chunks(self) -> Iterator[Chunk]:
        return _chunks(pieces_of(self.input, self.start, self._stop), self.input.options, self)
