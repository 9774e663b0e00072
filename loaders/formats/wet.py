"""Common Crawl's WET files: WARC records that hold the text of one web page each."""

import re
from collections.abc import Iterator, Sequence

from databundle.arrays.batch import Batch, Source
from databundle.base.errors import InputError
from databundle.loaders.blocks import read_blocks
from databundle.loaders.cutting import Entry, Format, Options, Piece
from databundle.loaders.limits import check_record_size
from databundle.loaders.records import Refused, RowBuilder, invalid_bytes

INFO_RECORDS = "warcinfo records left out"
_MAX_HEADER_BYTES = 1 << 20
_HEADER = re.compile(rb"[\r\n]*+WARC/1\.[01]\r?(\n(?:[^\r\n].*+\n)++)\r?\n")
_LENGTH = re.compile(rb"\n(?i:content-length):[ \t]*(\d{1,18})[ \t\r]*\n")
_TYPE = re.compile(rb"\n(?i:warc-type):[ \t]*(\w{1,20})")
_URL = re.compile(rb"\n(?i:warc-target-uri):[ \t]*(.*)")
_DAMAGED = "The file is damaged, or needs another --format."

Span = tuple[int, int, int]  # Where a record's header begins, and where its body begins and ends.


def _cut(entry: Entry) -> Iterator[Piece]:
    source, number, data = entry.source._replace(unit="record"), 1, bytearray()
    for block in read_blocks(entry.stream):
        data += block
        if spans := _whole_records(data, source, number):
            rest = data[spans[-1][2] :]
            del data[spans[-1][2] :]
            yield Piece(_parse, source, (data, spans), len(data), number, records=len(spans))
            number, data = number + len(spans), rest
    if rest := data.lstrip(b"\r\n"):
        if not b"WARC/1.".startswith(rest[:7]):
            raise _no_header(source, number)
        raise InputError(f"{source.place(number)}: the file is cut short. Fetch it again.")


def _whole_records(data: bytearray, source: Source, first: int) -> list[Span]:
    """Only the lengths tell where records begin: a page may quote a header."""
    spans: list[Span] = []
    at = 0
    while header := _HEADER.match(data, at, at + _MAX_HEADER_BYTES):
        start, body = header.start(1), header.end()
        if not (length := _LENGTH.search(data, start, body)):
            raise _no_header(source, first + len(spans))
        end = body + int(length[1])
        if end + 2 > len(data):
            check_record_size(end - body, source.place(first + len(spans)), _DAMAGED)
            return spans
        if not data.startswith((b"\r\n", b"\n\n"), end):
            raise InputError(f"{source.place(first + len(spans))} does not end where its length says. {_DAMAGED}")
        spans.append((start, body, at := end))
    if len(data) - at > _MAX_HEADER_BYTES:
        raise _no_header(source, first + len(spans))
    return spans


def _no_header(source: Source, number: int) -> InputError:
    return InputError(f"{source.place(number)}: there is no WARC header with a Content-Length. {_DAMAGED}")


def _parse(pieces: Sequence[Piece], options: Options) -> Batch:
    skipped: list[int] = []
    records = (record for piece in pieces for record in _records(piece, skipped, options))
    return RowBuilder(options).add_all(records).batch().counted(INFO_RECORDS, len(skipped))


def _records(piece: Piece, skipped: list[int], options: Options) -> Iterator[tuple[Source, int, object]]:
    data, spans = piece.data
    for number, span in enumerate(spans, piece.first_line):
        kind = found[1].decode() if (found := _TYPE.search(data, *span[:2])) else "nameless"
        if kind == "conversion":
            yield piece.source, number, _record(data, span, options)
        elif kind == "warcinfo":
            skipped.append(number)
        else:
            raise InputError(
                f"{piece.source.place(number)} is a {kind} record: WARC and WAT files hold raw responses and "
                "metadata, not text. Read the WET file of the same crawl, whose name ends in .warc.wet.gz. "
                "In a folder, leave out the others with --exclude '*.warc.gz' '*.wat.gz'."
            )


def _record(data: bytearray, span: Span, options: Options) -> dict[str, str] | Refused:
    start, body, end = span
    found = _URL.search(data, start, body)
    url = found[1].rstrip().decode(errors="backslashreplace") if found else ""
    try:
        text = data[body:end].decode("utf-8" if options.is_utf8 else options.encoding)
    except UnicodeDecodeError as error:
        return invalid_bytes(error, options)
    return {"text": text, "url": url[1:-1] if url.startswith("<") and url.endswith(">") else url}


WET = Format("WET", _cut, fields=("url",))
