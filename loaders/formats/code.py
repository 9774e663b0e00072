"""Source code: one document a file, exactly as it is, with its path."""

import re
from collections.abc import Iterator, Sequence

from databundle.arrays.batch import Batch
from databundle.loaders.blocks import text_blocks, with_head
from databundle.loaders.cutting import Entry, Format, Options, Piece
from databundle.loaders.limits import check_record_size
from databundle.loaders.records import RowBuilder, invalid_bytes

BINARY_FILES = "binary files left out"
_HEAD_BYTES = 8000  # As far as git looks for a NUL.
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def _cut(entry: Entry) -> Iterator[Piece]:
    head, blocks = with_head(text_blocks(entry, verbatim=True), _HEAD_BYTES)
    if b"\0" in head:
        yield Piece(_parse, entry.source, (entry.path, None))
        return
    data, place = bytearray(), entry.source.place()
    for block in blocks:
        data += block
        check_record_size(len(data), place, "Leave the file out with --exclude.")
    yield Piece(_parse, entry.source, (entry.path, data), len(data))


def _parse(pieces: Sequence[Piece], options: Options) -> Batch:
    records = [(piece.source, 0, record) for piece in pieces if (record := _record(piece, options))]
    return RowBuilder(options).add_all(records).batch().counted(BINARY_FILES, len(pieces) - len(records))


def _record(piece: Piece, options: Options) -> object:
    """None for a binary file. Text in another encoding is a bad record."""
    path, data = piece.data
    if data is None:
        return None
    try:
        return {"text": data.decode(), "path": path.encode(errors="backslashreplace").decode()}
    except UnicodeDecodeError as error:
        return None if _CONTROL.search(data) else invalid_bytes(error, options)


CODE = Format("code", _cut, fields=("path",))
