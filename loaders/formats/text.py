"""Plain text: one document a file, or one a line, a paragraph or a stretch between separators."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import BadRecord, Batch, Source
from databundle.base.errors import InputError
from databundle.loaders.blocks import (
    NEWLINE,
    Joined,
    Offsets,
    cut_blocks,
    every_other,
    find_all,
    lines_before,
    spans,
    text_blocks,
    with_head,
    with_newlines,
)
from databundle.loaders.cutting import Entry, Format, Options, Piece
from databundle.loaders.formats.misnamed import HEAD_BYTES, check_text
from databundle.loaders.limits import check_record_size
from databundle.loaders.records import TEXT, invalid_bytes, is_valid_text, placed

_REMEDY = "Make several documents of the file with --split-docs or --doc-separator."
_UP_TO_BLANK_LINE = re.compile(rb".*\n[ \t]*\n", re.DOTALL)


def _cut(entry: Entry) -> Iterator[Piece]:
    options, blocks = entry.options, text_blocks(entry)
    if not entry.start and options.conventions.checks_content:
        head, blocks = with_head(blocks, HEAD_BYTES)
        check_text(head, entry)
    cut = partial(cut_blocks, blocks, _parse_split, entry.source, "Check --split-docs or --doc-separator.")
    if options.split_docs == "line":
        return cut(lines_before=lambda: lines_before(entry.stream, entry.start))
    if options.split_docs == "paragraph":
        return cut(boundary=after_last_paragraph)
    if options.doc_separator:
        separator = _separator(options)
        boundary = partial(_after_last_separator, separator)
        return cut(boundary=boundary, ending=b"", separator=separator)
    return whole_document(blocks, entry.source)


def whole_document(blocks: Iterable[bytes], source: Source) -> Iterator[Piece]:
    data = bytearray()  # It grows in place, and Arrow uses it as it is: a huge document is never copied.
    place = source.place()
    for block in blocks:
        data += block
        check_record_size(len(data), place, _REMEDY)
    yield Piece(parse_whole, source, data, len(data), first_line=0)


def _separator(options: Options) -> bytes:
    return b"".join(with_newlines([(options.doc_separator or "").encode(errors="surrogateescape")]))


def after_last_paragraph(data: bytearray, new: int) -> int:
    found = _UP_TO_BLANK_LINE.match(data, max(data.rfind(b"\n", 0, new), 0))
    return found.end() if found else 0


def _after_last_separator(separator: bytes, data: bytearray, new: int) -> int:
    # Searching from the right would pick another match in "-----" than reading from the left does.
    parts = data[max(new - len(separator) + 1, 0) :].split(separator)
    return len(data) - len(parts[-1]) if len(parts) > 1 else 0


def parse_whole(pieces: Sequence[Piece], options: Options) -> Batch:
    """Each piece is a document."""
    joined = Joined.of(pieces)
    lines = np.array([piece.first_line for piece in pieces])
    documents = spans(joined.data, joined.offsets)
    return text_batch(documents, [piece.source for piece in pieces], np.arange(len(pieces)), lines, options)


def _parse_split(pieces: Sequence[Piece], options: Options) -> Batch:
    joined = Joined.of(pieces)
    newlines = find_all(joined.data, NEWLINE)
    if options.doc_separator:
        starts, ends = _between_separators(joined, _separator(options))
    else:
        starts, ends = np.append(0, newlines[:-1] + 1), newlines
    filled = _has_text(joined, starts, ends)
    if options.split_docs == "paragraph":
        follows = np.append(False, filled[:-1]) & filled & ~np.isin(starts, joined.offsets)
        starts, ends = starts[filled & ~follows], ends[filled & ~np.append(follows[1:], False)]
    else:
        starts, ends = starts[filled], ends[filled]
    documents = every_other(_with_gaps(joined, starts, ends))
    return text_batch(documents, *joined.places(starts, newlines), options)


def _between_separators(joined: Joined, separator: bytes) -> tuple[Offsets, Offsets]:
    pattern, edges = re.compile(re.escape(separator)), []
    for start, stop in zip(joined.offsets[:-1].tolist(), joined.offsets[1:].tolist(), strict=True):
        edges += [start, *(edge for found in pattern.finditer(joined.data, start, stop) for edge in found.span()), stop]
    return np.array(edges[::2]), np.array(edges[1::2])


def _with_gaps(joined: Joined, starts: Offsets, ends: Offsets) -> pa.Array:
    """The spans at even positions, and what lies between them at odd ones."""
    return spans(joined.data, np.column_stack([starts, ends]).ravel() if len(starts) else np.zeros(1, np.int64))


def _has_text(joined: Joined, starts: Offsets, ends: Offsets) -> np.ndarray:
    import pyarrow.compute as pc

    found = pc.match_substring_regex(_with_gaps(joined, starts, ends), r"[^ \t\n]")
    return np.unpackbits(np.frombuffer(found.buffers()[1], np.uint8), count=len(found), bitorder="little")[::2] > 0


def text_batch(
    documents: pa.Array, sources: Sequence[Source], source_of_row: Offsets, lines: Offsets, options: Options
) -> Batch:
    """A batch of the binary documents that are valid UTF-8. The others are its bad records."""
    if options.chat:
        raise InputError(f"{sources[0].place()} is plain text. Leave out --chat, or if it is not, pass --format.")
    if options.lone_key is None:
        raise InputError(
            f"{sources[0].place()} is plain text, which cannot fill the several fields {list(options.required)}. "
            "If it is not plain text, pass --format."
        )
    bad: list[BadRecord] = []
    if not is_valid_text(documents.view(TEXT)):
        valid = np.ones(len(documents), bool)
        for row, document in enumerate(documents):
            if len(bad) > options.max_errors or row - len(bad) == options.max_rows:
                valid[row:] = False
                break
            try:
                str(document.as_buffer(), "utf-8")
            except UnicodeDecodeError as error:
                valid[row], source, line = False, sources[source_of_row[row]], int(lines[row])
                if source.unit == "line":
                    line = max(line, 1) + error.object.count(b"\n", 0, error.start)
                bad.append(BadRecord(source, line, *invalid_bytes(error, options).args))
        documents, source_of_row, lines = documents.filter(valid), source_of_row[valid], lines[valid]
    columns = dict.fromkeys(options.fields, pa.nulls(len(documents)))
    columns[dict(options.columns).get(options.lone_key, options.lone_key)] = documents.view(TEXT)
    return placed(columns, sources, source_of_row, lines, bad)


PLAIN_TEXT = Format("text", _cut)
