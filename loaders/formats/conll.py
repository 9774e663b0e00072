"""CoNLL: a word on each line, with its tags in columns, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from databundle.arrays.batch import Batch, Counts, Source
from databundle.base.errors import InputError
from databundle.loaders.blocks import cut_blocks, text_blocks, with_head
from databundle.loaders.cutting import Entry, Format, Options, Piece
from databundle.loaders.formats.misnamed import HEAD_BYTES, check_text
from databundle.loaders.formats.text import after_last_paragraph
from databundle.loaders.records import Refused, RowBuilder, invalid_bytes

USUAL_COLUMNS = ("words", "tags")  # The first and the last.
UNIVERSAL_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

_MOST_UNNAMED = 4  # CoNLL-2003's. Wider files seldom have the word first and the tag last.
_DOCUMENT_MARKS = (b"-DOCSTART-", b"#begin document", b"#end document")
_METADATA = re.compile(r"# (?:[\w. -]+ =(?: |$)|id |newdoc|newpar)")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # A token of several words, or an empty node.
_TEXT = "# text = "
_BAD = "bad CoNLL"


class _Layout(NamedTuple):
    """What holds for a whole file."""

    is_universal: bool
    names: tuple[str, ...]  # Of all the columns, if they are known.
    first: str  # The first line that is surely a word's.


def _cut(is_universal: bool, entry: Entry) -> Iterator[Piece]:
    head, blocks = with_head(text_blocks(entry), HEAD_BYTES)
    check_text(head, entry)
    lines = [line.decode(errors="replace") for line in head.split(b"\n") if _is_filled(line) and line[:1] != b"#"]
    names = entry.options.headers or UNIVERSAL_COLUMNS * is_universal
    if not names and not _is_by_number(entry.options):
        _check_usual([_cells(line, entry.options) for line in lines[:3]], entry)
    parser = partial(_parse, _Layout(is_universal, names, lines[0] if lines else ""))
    remedy = "Put an empty line after each sentence."
    return cut_blocks(blocks, parser, entry.source, remedy, boundary=after_last_paragraph)


def _is_filled(line: bytes) -> bool:
    return bool(line.strip(b" \t")) and not line.startswith(_DOCUMENT_MARKS)


def _is_by_number(options: Options) -> bool:
    return bool(options.required) and all(map(str.isdecimal, options.required))


def _check_usual(rows: Sequence[list[str]], entry: Entry) -> None:
    is_numbered = [row[0] for row in rows[:2]] in (["0", "1"], ["1", "2"]) and len(rows[0]) > 2
    if rows and (is_numbered or not 2 <= len(rows[0]) <= _MOST_UNNAMED):
        raise InputError(
            f"{entry.source.place()}: it is unclear which of the columns {_shown(rows[0])} are the word and its tag. "
            "Name them all in order with --headers. If they ran together, --delimiter names what lies between them."
        )


def _shown(cells: Sequence[str]) -> str:
    return repr([cell[:30] for cell in cells[:20]])


def _cells(line: str, options: Options) -> list[str]:
    """Only tabs and ASCII spaces divide, as any other space may be a word. So may a space between tabs."""
    line, delimiter = line.rstrip(" \t"), options.delimiter
    if delimiter == " " or not (delimiter or "\t" in line):
        return list(filter(None, line.replace("\t", " ").split(" ")))
    cells = line.split(delimiter or "\t")
    return [cell.strip(" ") or cell for cell in cells] if " " in line else cells


def _parse(layout: _Layout, pieces: Sequence[Piece], options: Options) -> Batch:
    counts: Counts = Counter()
    records = (record for piece in pieces for record in _records(piece, layout, options, counts))
    return replace(RowBuilder(options).add_all(records).batch(), counts=+counts)


def _records(piece: Piece, layout: _Layout, options: Options, counts: Counts) -> Iterator[tuple[Source, int, Any]]:
    start = piece.first_line
    for is_sentence, run in groupby(bytes(piece.data).split(b"\n"), _is_filled):
        lines = list(run)
        if not is_sentence:
            counts["", "document marks skipped"] += sum(line.startswith(_DOCUMENT_MARKS) for line in lines)
        elif found := _sentence(lines, layout, options, counts):
            yield piece.source, start + found[0], found[1]
        start += len(lines)


def _sentence(raw: list[bytes], layout: _Layout, options: Options, counts: Counts) -> tuple[int, Any] | None:
    """The record, and which of the lines is its place. None if they are all comments."""
    try:
        lines = b"\n".join(raw).decode().split("\n")
    except UnicodeDecodeError as error:
        return error.object.count(b"\n", 0, error.start), invalid_bytes(error, options)
    own = next((line for line in lines if line[0] != "#"), layout.first)
    # Where columns are taken by number, each sentence may have its own count of them, as in OntoNotes.
    width = len(layout.names or _cells(own if _is_by_number(options) else layout.first or lines[-1], options))
    start = 0
    while start < len(lines) and _is_comment(lines[start], own, width, layout, options):
        start += 1
    counts["", "comment lines skipped"] += start
    rows = [_cells(line, options) for line in lines[start:]]
    for number, row in enumerate(rows, start):
        if len(row) != width:
            remedy = "Mend it, or check --headers and --delimiter."
            return number, Refused(_BAD, f"The line has the columns {_shown(row)}, but there must be {width}. {remedy}")
    if layout.is_universal:
        rows = [row for row in rows if not _NO_WORD.fullmatch(row[0])]
        counts["", "ranges and empty nodes skipped"] += len(lines) - start - len(rows)
    if not rows:
        return None
    columns = list(map(list, zip(*rows, strict=True)))
    record: dict[str, Any] = dict(
        zip(layout.names, columns, strict=True)
        if layout.names
        else zip(USUAL_COLUMNS, (columns[0], columns[-1]), strict=True)
    )
    record |= {key: columns[int(key)] for key in options.required if key.isdecimal() and int(key) < width}
    for comment in lines[:start]:
        if comment.startswith(_TEXT):
            record.setdefault("text", comment.removeprefix(_TEXT))
    return start, record


def _is_comment(line: str, word_line: str, width: int, layout: _Layout, options: Options) -> bool:
    """Of a line above a sentence's first word. `#` and hashtags are words too."""
    if line[0] != "#" or layout.is_universal:
        return line[0] == "#"
    if line[1:2] not in ("", " ", "\t"):
        return False
    lacks_tabs = "\t" in word_line.rstrip() and "\t" not in line
    return lacks_tabs or len(_cells(line, options)) != width or bool(_METADATA.match(line))


CONLL = Format("conll", partial(_cut, False))
CONLLU = Format("conllu", partial(_cut, True))
