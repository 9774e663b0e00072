"""A .json file: lines, or one array. An array is rewritten as lines on the fly, so that workers can parse it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from databundle.arrays.batch import Batch, Source
from databundle.base.errors import InputError
from databundle.loaders.blocks import NEWLINE, cut_blocks, text_blocks
from databundle.loaders.cutting import Entry, Format, Options, Piece
from databundle.loaders.formats.jsonl import cut_lines, parse

_MARKS = bytes(byte in b'"[]{},\n' for byte in range(256))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def _cut(entry: Entry) -> Iterator[Piece]:
    blocks = text_blocks(replace(entry, start=0, stop=None))
    blank_lines, first = 0, b""
    for first in blocks:
        if first.strip():
            break
        blank_lines, first = blank_lines + first.count(b"\n"), b""
    blocks = chain((b"\n" * min(left, 1 << 20) for left in range(blank_lines, 0, -(1 << 20))), [first], blocks)
    if not first.lstrip().startswith(b"["):
        yield from cut_lines(entry, None if entry.is_range else blocks)
    elif not entry.start:  # An array cannot be entered in the middle, so the first range takes all of it.
        rows = entry.source._replace(unit="row")
        yield from cut_blocks(_as_lines(blocks, entry.source), _parse, rows, "Is a bracket missing there?")


def _parse(pieces: Sequence[Piece], options: Options) -> Batch:
    """Without the space around them, elements can take the fast path of JSON Lines."""
    trimmed = [b"\n".join(line.strip(b" \t") for line in piece.data.split(b"\n")) for piece in pieces]
    return parse([replace(piece, data=data) for piece, data in zip(pieces, trimmed, strict=True)], options)


def _as_lines(blocks: Iterable[bytes], source: Source) -> Iterator[bytes]:
    """Each element on a line of its own. Only quotes and brackets are followed here."""
    depth, line, in_string, escaped, closed = 0, 1, False, False, False
    for block in filter(None, blocks):
        masked = (b"_" + block[1:] if escaped and block[0] in b'"\\' else block).replace(b"\\\\", b"__")
        escaped = masked.endswith(b"\\")
        at = np.flatnonzero(np.frombuffer(masked.replace(b'\\"', b"__").translate(_MARKS), np.bool_))
        view = np.frombuffer(block, np.uint8).copy()
        marks = view[at]
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        depths = depth + np.cumsum(_STEPS[marks] * ~quoted, dtype=np.int64)
        ends = at[(depths == 0) & (_STEPS[marks] < 0) & ~quoted]
        end = -1 if closed else int(ends[0]) if len(ends) else len(block)
        if len(broken := at[quoted & (marks == NEWLINE) & (at < end)]):
            place = source.place(line + block.count(b"\n", 0, broken[0]))
            raise InputError(f"{place}: bad JSON: a string is not closed on this line or an earlier one.")
        if extra := block[end + 1 :].lstrip() or block[end : end + 1].strip(b"]") * (not closed):
            place = source.place(line + block.count(b"\n", 0, len(block) - len(extra)))
            raise InputError(f"{place}: bad JSON: the array ends before the file does. For lines, pass --format jsonl.")
        if not closed:
            view[at[marks == NEWLINE]] = ord(" ")
            view[at[~quoted & (marks == ord(",")) & (depths == 1)]] = NEWLINE
            begin = 0 if depth else block.find(b"[") + 1 or len(block)
            yield view[begin:end].tobytes()
        closed = end < len(block)
        line += int(np.count_nonzero(marks == NEWLINE))
        if len(at):
            depth, in_string = int(depths[-1]), bool(quoted[-1])
    if not closed:
        raise InputError(f"{source.place()} is cut short, or lacks a quote or bracket: its JSON array never ends.")


JSON = Format("JSON", _cut)
