"""Turns a stream into blocks of UTF-8 that end where a record does."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.arrays.batch import Source
from databundle.base.errors import InputError
from databundle.base.settings import batch_bytes
from databundle.loaders import limits
from databundle.loaders.cutting import MAX_RECORDS, Entry, Parser, Piece
from databundle.loaders.files import Reader

Offsets = npt.NDArray[np.int64]
Bytes = bytes | bytearray

NEWLINE = ord("\n")
_FIRST_READ = 64 << 10  # Python sets aside all that a read asks for, and most small files need no more.
_SCAN_BYTES = 256 << 10
_SAMPLE_BYTES = 16 << 10

# Bytes that are invalid in another encoding become a surrogate, and so invalid UTF-8: one check finds both.
MARK_INVALID = "databundle.mark"
codecs.register_error(MARK_INVALID, lambda error: ("\udcff", error.end))


def read_blocks(stream: Reader, length: int | None = None, *, aligned: bool = False) -> Iterator[bytes]:
    """The stream, or its next `length` bytes. `aligned` seeks ahead to a line end, which saves copying the block."""
    full = batch_bytes()
    size = min(full, _FIRST_READ)
    while block := stream.read(size if length is None else min(size, length)):
        yield block
        if len(block) < size:
            return
        length, size = length and length - len(block), full
        if aligned:
            here = stream.tell()
            stream.seek(here + size)
            size += len(stream.readline(min(_SCAN_BYTES, full)))
            stream.seek(here)


def text_blocks(entry: Entry, *, verbatim: bool = False) -> Iterator[bytes]:
    """The entry as UTF-8, yet unchecked, with `\\n` for each line end. A range has the lines that begin in it."""
    is_plain_file = not entry.depth and not entry.kind.compression and entry.stream.seekable()
    blocks = _range_blocks(entry) if entry.is_range else read_blocks(entry.stream, aligned=is_plain_file)
    if not entry.options.is_utf8:
        blocks = _transcoded(blocks, entry)
    if not entry.start and not verbatim and not entry.options.conventions.keeps_bom:
        blocks = without_bom(blocks)
    yield from blocks if verbatim else with_newlines(blocks)


def _range_blocks(entry: Entry) -> Iterator[bytes]:
    stream = entry.stream
    if not entry.owns(begin := _line_start(stream, entry.start, entry.stop)):
        return
    block = b""
    for block in read_blocks(stream, None if entry.stop is None else entry.stop - begin, aligned=True):
        yield block
    while not block.endswith(b"\n") and (block := stream.readline(min(_SCAN_BYTES, batch_bytes()))):
        yield block


def _line_start(stream: Reader, offset: int, stop: int | None) -> int:
    """Move to the first line that begins at `offset` or later, or else to somewhere past `stop`."""
    stream.seek(max(offset - 1, 0))
    while offset and (stop is None or stream.tell() < stop):
        if stream.readline(_SCAN_BYTES)[-1:] in (b"\n", b""):
            break
    return stream.tell()


def _transcoded(blocks: Iterable[bytes], entry: Entry) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(blocks, entry.options.encoding, MARK_INVALID):
            yield text.encode(errors="surrogatepass")
    except UnicodeError as error:
        raise InputError(
            f"{entry.source.place()} is not {entry.options.encoding} ({error}). Check --encoding."
        ) from None


def without_bom(blocks: Iterator[bytes]) -> Iterator[bytes]:
    head = b""
    while len(head) < len(codecs.BOM_UTF8) and (block := next(blocks, b"")):
        head += block
    yield head.removeprefix(codecs.BOM_UTF8)
    yield from blocks


def with_head(blocks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and all the blocks as they were."""
    taken, total = [], 0
    for block in blocks:
        taken.append(block)
        if (total := total + len(block)) >= size:
            break
    return b"".join(block[:size] for block in taken)[:size], chain(iter(taken), blocks)


def with_newlines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    after_return = False
    for block in filter(None, blocks):
        rest = block.removeprefix(b"\n") if after_return else block
        after_return = block.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest


def after_last_line(data: bytearray, new: int) -> int:
    return data.rfind(b"\n", new) + 1


def cut_blocks(
    blocks: Iterable[Bytes],
    parser: Parser,
    source: Source,
    remedy: str,
    *,
    boundary: Callable[[bytearray, int], int] = after_last_line,
    ending: bytes = b"\n",
    separator: bytes = b"",
    lines_before: Callable[[], int] = int,
    line: int = 1,
) -> Iterator[Piece]:
    """Pieces of whole records. `boundary(data, new)` is where the last one ends, or 0; none ended before `new`."""
    divide = partial(_divided, parser, boundary, separator)

    def piece(data: Bytes) -> Piece:
        nonlocal line
        first, count = line, count_lines(data)
        line += count
        records = data.count(separator) if separator else count
        return Piece(parser, source, data, len(data), first, count, records=records, divide=divide)

    data = bytearray()
    for block in blocks:
        if not data and boundary is after_last_line and block.endswith(b"\n"):
            yield piece(block)
            continue
        data += block
        if end := boundary(data, len(data) - len(block)):
            rest = data[end:]
            del data[end:]
            yield piece(data)
            data = rest
        elif len(data) > limits.MAX_RECORD_BYTES:
            limits.check_record_size(len(data), source.place(line + lines_before()), remedy)
    if data:
        data += ending
        yield piece(data)


def _divided(
    parser: Parser, boundary: Callable[[bytearray, int], int], separator: bytes, whole: Piece
) -> Iterator[Piece]:
    size, remedy = MAX_RECORDS // 2, "Make several records of it."
    slices = (whole.data[at : at + size] for at in range(0, len(whole.data), size))
    return cut_blocks(
        slices, parser, whole.source, remedy, boundary=boundary, ending=b"", separator=separator, line=whole.first_line
    )


def lines_before(stream: Reader, offset: int) -> int:
    """How many lines of a file come before the range that starts at `offset`."""
    if not offset:
        return 0
    length = _line_start(stream, offset, None)
    stream.seek(0)
    return sum(map(count_lines, with_newlines(read_blocks(stream, length))))


def count_lines(data: Bytes) -> int:
    return data.count(b"\n") if len(data) < _FIRST_READ else len(find_all(data, NEWLINE))


def find_all(data: Bytes, byte: int) -> Offsets:
    if data.count(byte, 0, _SAMPLE_BYTES) > _SAMPLE_BYTES // 500:
        view, step = np.frombuffer(data, np.uint8), 4 * _SCAN_BYTES
        return np.concatenate([(view[at : at + step] == byte).nonzero()[0] + at for at in range(0, len(view), step)])
    found, at = [], -1  # Where they are far apart, `find` is several times as fast as NumPy.
    while (at := data.find(byte, at + 1)) >= 0:
        found.append(at)
    return np.array(found, np.int64)


@dataclass(frozen=True)
class Joined:
    """The data of several pieces, back to back, so that many small files cost one call of a parser."""

    pieces: Sequence[Piece]
    data: Bytes
    offsets: Offsets  # Where each piece begins, and the last one ends.

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Joined":
        data = pieces[0].data if len(pieces) == 1 else b"".join(piece.data for piece in pieces)
        return cls(pieces, data, np.cumsum([0, *(len(piece.data) for piece in pieces)]))

    def places(self, starts: Offsets, newlines: Offsets) -> tuple[list[Source], Offsets, Offsets]:
        """The arguments of `Batch.with_places` for records that begin at these offsets."""
        piece = np.searchsorted(self.offsets, starts, "right") - 1
        first_lines = np.array([each.first_line for each in self.pieces]) - np.searchsorted(newlines, self.offsets[:-1])
        return [each.source for each in self.pieces], piece, first_lines[piece] + np.searchsorted(newlines, starts)


def spans(data: Bytes, offsets: Offsets) -> pa.Array:
    """The bytes between each offset and the next, without a copy."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def every_other(array: pa.Array) -> pa.Array:
    evens = np.arange(0, len(array), 2, dtype=np.int64)  # Wrapped by hand, as pa.array would import pandas.
    return (
        array[:1]
        if len(evens) == 1
        else array.take(pa.Array.from_buffers(pa.int64(), len(evens), [None, pa.py_buffer(evens)]))
    )
