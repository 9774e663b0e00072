"""A .json file: lines, an array or objects. The last two are rewritten as lines on the fly, for workers to parse."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from databundle.arrays.batch import Batch, Source
from databundle.base.errors import InputError
from databundle.loaders.blocks import count_lines, cut_blocks, text_blocks
from databundle.loaders.cutting import Entry, Format, Options, Piece
from databundle.loaders.formats.json_marks import Scanner, as_lines, open_string
from databundle.loaders.formats.json_object import begins_lines, object_lines
from databundle.loaders.formats.jsonl import cut_lines, parse


def _cut(entry: Entry) -> Iterator[Piece]:
    blocks = text_blocks(replace(entry, start=0, stop=None))
    blank_lines, first = 0, b""
    for first in blocks:
        if first.strip():
            break
        blank_lines, first = blank_lines + first.count(b"\n"), b""
    head, opening = [first], first.lstrip()[:1]
    is_lines = _has_lines(head, blocks, entry.options) if opening == b"{" else opening != b"["
    blocks = chain((b"\n" * min(left, 1 << 20) for left in range(blank_lines, 0, -(1 << 20))), _drained(head), blocks)
    if is_lines:
        yield from cut_lines(entry, None if entry.is_range else blocks)
    elif not entry.start:  # Only lines can be entered in the middle, so the first range takes all of it.
        source = entry.source
        lines = _as_lines(blocks, source) if opening == b"[" else object_lines(blocks, source, entry.options)
        yield from cut_blocks(lines, _parse, source._replace(unit="row"), "Is a bracket missing there?")


def _has_lines(head: list[bytes], blocks: Iterator[bytes], options: Options) -> bool:
    """Moves as many blocks to `head` as it takes to tell."""
    is_all = False
    while (answer := begins_lines(b"".join(head), is_all, options)) is None:
        more = list(islice(blocks, len(head)))
        is_all = len(more) < len(head)
        head += more
    return answer


def _drained(blocks: list[bytes]) -> Iterator[bytes]:
    while blocks:
        yield blocks.pop(0)


def _parse(pieces: Sequence[Piece], options: Options) -> Batch:
    """Without the space around them, elements can take the fast path of JSON Lines."""
    trimmed = [b"\n".join(line.strip(b" \t") for line in piece.data.split(b"\n")) for piece in pieces]
    return parse([replace(piece, data=data) for piece, data in zip(pieces, trimmed, strict=True)], options)


def _as_lines(blocks: Iterable[bytes], source: Source) -> Iterator[bytes]:
    """Each element on a line of its own. Only quotes and brackets are followed here."""
    scanner, line, closed = Scanner(), 1, False
    for block in filter(None, blocks):
        begin = 0 if scanner.depth else block.find(b"[") + 1 or len(block)
        at, kinds, depths, broken = scanner.scan(block)
        ends = at[depths == 0]
        end = -1 if closed else int(ends[0]) if len(ends) else len(block)
        if len(broken) and broken[0] < end:
            raise open_string(source, line + block.count(b"\n", 0, broken[0]))
        if extra := block[end + 1 :].lstrip() or block[end : end + 1].strip(b"]") * (not closed):
            place = source.place(line + block.count(b"\n", 0, len(block) - len(extra)))
            raise InputError(f"{place}: bad JSON: the array ends before the file does. Give each array its own file.")
        if not closed:
            yield as_lines(block, at[(kinds == ord(",")) & (depths == 1)])[begin:end]
        closed = end < len(block)
        line += count_lines(block)
    if not closed:
        raise InputError(f"{source.place()} is cut short, or lacks a quote or bracket: its JSON array never ends.")


JSON = Format("JSON", _cut)
