"""Turns a stream into blocks of UTF-8 that end where a record does."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.batch import Source
from databundle.errors import InputError
from databundle.loaders import options as limits
from databundle.loaders.files import Reader
from databundle.loaders.pieces import Entry, Parser, Piece
from databundle.settings import batch_bytes

Offsets = npt.NDArray[np.int64]
Bytes = bytes | bytearray

NEWLINE = ord("\n")
_FIRST_READ = 64 << 10  # Python sets aside all that a read asks for, and most small files need no more.
_SCAN_BYTES = 256 << 10  # Stays in the processor's cache.

# Bytes that are invalid in another encoding become a surrogate, and so invalid UTF-8: one check finds both.
MARK_INVALID = "databundle.mark"
codecs.register_error(MARK_INVALID, lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]


def read_blocks(stream: Reader, length: int | None = None) -> Iterator[bytes]:
    """The stream, or its next `length` bytes."""
    full = batch_bytes()
    size = min(full, _FIRST_READ)
    while block := stream.read(size if length is None else min(size, length)):
        yield block
        if len(block) < size:
            return
        length, size = length and length - len(block), full


def text_blocks(entry: Entry, *, verbatim: bool = False) -> Iterator[bytes]:
    """The entry as UTF-8, yet unchecked, with `\\n` for each line end. A range has the lines that begin in it."""
    length = None
    if entry.start or entry.stop is not None:
        if not entry.owns(begin := line_start(entry.stream, entry.start)):
            return
        length = None if entry.stop is None else line_start(entry.stream, entry.stop) - begin
        entry.stream.seek(begin)
    blocks = read_blocks(entry.stream, length)
    if not entry.options.is_utf8:
        blocks = _transcoded(blocks, entry)
    if not entry.start and not verbatim and not entry.options.conventions.keeps_bom:
        blocks = _without_bom(blocks)
    yield from blocks if verbatim else with_newlines(blocks)


def line_start(stream: Reader, offset: int) -> int:
    """The first offset from this one on where a line begins. It gives up after more than one record may hold."""
    if not offset:
        return 0
    stream.seek(offset - 1)
    while (line := stream.readline(_SCAN_BYTES)) and not line.endswith(b"\n"):
        if stream.tell() - offset > limits.MAX_RECORD_BYTES:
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


def _without_bom(blocks: Iterator[bytes]) -> Iterator[bytes]:
    head = b""
    while len(head) < len(codecs.BOM_UTF8) and (block := next(blocks, b"")):
        head += block
    yield head.removeprefix(codecs.BOM_UTF8)
    yield from blocks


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
    lines_before: Callable[[], int] = int,
) -> Iterator[Piece]:
    """Pieces of whole records. `boundary(data, new)` is where the last one ends, or 0; none ended before `new`."""
    data, line = bytearray(), 1
    for block in blocks:
        data += block
        if end := boundary(data, len(data) - len(block)):
            rest = data[end:]
            del data[end:]
            count = count_lines(data)
            yield Piece(parser, source, data, end, line, count)
            data, line = rest, line + count
        elif len(data) > limits.MAX_RECORD_BYTES:
            limits.check_record_size(len(data), source.place(line + lines_before()), remedy)
    if data:
        data += ending
        yield Piece(parser, source, data, len(data), line, count_lines(data))


def lines_before(stream: Reader, offset: int) -> int:
    """How many lines of a file come before the range that starts at `offset`."""
    if not offset:
        return 0
    length = line_start(stream, offset)
    stream.seek(0, io.SEEK_SET)
    return sum(map(count_lines, with_newlines(read_blocks(stream, length))))


def count_lines(data: Bytes) -> int:
    if len(data) < _FIRST_READ:  # NumPy gives up the GIL, and getting it back costs more than this count.
        return data.count(b"\n")
    view = np.frombuffer(data, np.uint8)
    return sum(int(np.count_nonzero(part == NEWLINE)) for part in np.array_split(view, len(view) // (4 << 20) + 1))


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

    def newlines(self) -> Offsets:
        view = np.frombuffer(self.data, np.uint8)
        steps = range(0, len(view) + 1, 4 << 20)
        return np.concatenate([np.flatnonzero(view[at : at + steps.step] == NEWLINE) + at for at in steps])

    def places(self, starts: Offsets, newlines: Offsets) -> tuple[list[Source], Offsets, Offsets]:
        """The arguments of `Batch.with_places` for records that begin at these offsets."""
        piece = np.searchsorted(self.offsets, starts, "right") - 1
        first_lines = np.array([each.first_line for each in self.pieces]) - np.searchsorted(newlines, self.offsets[:-1])
        return [each.source for each in self.pieces], piece, first_lines[piece] + np.searchsorted(newlines, starts)


def spans(data: Bytes, offsets: Offsets) -> pa.Array:
    """The bytes between each offset and the next, without a copy."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
