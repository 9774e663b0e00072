"""What wikiextractor writes: many articles a file, each between a line <doc ...> and a line </doc>."""

import re
from collections.abc import Iterator, Sequence

from databundle.arrays.batch import Batch, Source
from databundle.loaders.blocks import cut_blocks, text_blocks
from databundle.loaders.cutting import Entry, Format, Options, Piece
from databundle.loaders.records import Refused, RowBuilder, invalid_bytes

_OPEN, _CLOSE = b"\n<doc id=", b"\n</doc>\n"
_TAG = re.compile(r'<doc id="[^"\n]*"(?: revid="[^"\n]*")? url="(?P<url>[^"\n]*)" title="(?P<title>.*)">(?:\n|\Z)')


def _cut(entry: Entry) -> Iterator[Piece]:
    remedy = "Is a </doc> missing there?"
    return cut_blocks(text_blocks(entry), _parse, entry.source, remedy, boundary=_after_last, separator=_CLOSE)


def _after_last(data: bytearray, new: int) -> int:
    found = data.rfind(_CLOSE, max(new - len(_CLOSE), 0))
    return found + len(_CLOSE) if found >= 0 else 0


def _parse(pieces: Sequence[Piece], options: Options) -> Batch:
    return RowBuilder(options).add_all(record for piece in pieces for record in _records(piece, options)).batch()


def _records(piece: Piece, options: Options) -> Iterator[tuple[Source, int, object]]:
    line, parts = piece.first_line, piece.data.split(_CLOSE)
    for number, part in enumerate(parts, 1):
        if article := part.lstrip():
            record = _record(article, number < len(parts), options)
            yield piece.source, line + part.count(b"\n", 0, len(part) - len(article)), record
        line += part.count(b"\n") + _CLOSE.count(b"\n")


def _record(article: bytes, is_closed: bool, options: Options) -> dict[str, str] | Refused:
    try:
        text = article.decode()
    except UnicodeDecodeError as error:
        return invalid_bytes(error, options)
    if not (tag := _TAG.match(text)):
        return Refused("bad XML", "There is no <doc> tag with an id, a url and a title. Check --format.")
    if not is_closed or _OPEN in article:
        return Refused("bad XML", "The article has no </doc>, so it may be cut short.")
    return {"text": text[tag.end() :].rstrip("\n"), "title": tag["title"], "url": tag["url"]}


WIKIEXTRACTOR = Format("wikiextractor", _cut, fields=("title", "url"))
