"""A .json file that is an object, or several in a row. A list of records in it is streamed, and the rest is held."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from databundle.arrays.batch import Source
from databundle.base.errors import InputError
from databundle.base.settings import batch_bytes
from databundle.loaders.blocks import Bytes, Offsets
from databundle.loaders.cutting import Options, grouped
from databundle.loaders.formats.json_marks import Marks, Scanner, as_lines, open_string
from databundle.loaders.formats.json_shapes import ITSELF, check_rest, has_a_key, is_record, records_in, two_lists
from databundle.loaders.formats.jsonl import decode
from databundle.loaders.records import ABSENT

MAX_HELD_BYTES = 256 << 20
PEEK_BYTES = 32 << 20
_LINE = re.compile(rb"\s*([^\n]*)")
_RECORD_FOLLOWS = re.compile(rb"\s*\{")


def begins_lines(head: bytes, is_all: bool, options: Options) -> bool | None:
    """Whether a file that begins with `head`, and so with "{", is JSON Lines. None if it takes more to tell."""
    if options.records_key is not None:
        return False
    first, end = _line(head, 0)
    if first == b"{" and end < len(head):
        return False
    if first.endswith(b"}") and _RECORD_FOLLOWS.match(head, end):
        return True
    second, stop = _line(head, end)
    if not is_all and stop == len(head):
        if len(head) <= PEEK_BYTES:
            return None
        if end > PEEK_BYTES:
            return _begins_long_record(head[:PEEK_BYTES], options)
        return not _is_unfinished(first)
    if not second:
        return (value := _parsed(first)) is ABSENT or is_record(value, options)
    both = first + second
    return not (_is_unfinished(first) and (_is_unfinished(both) or _parsed(both) is not ABSENT))


def _line(data: bytes, start: int) -> tuple[bytes, int]:
    """The next line that is not blank, and where it ends."""
    found = _LINE.match(data, start)
    assert found
    return found[1].rstrip(), found.end()


def _parsed(data: Bytes, errors: str = "replace") -> Any:
    try:
        return decode(data.decode(errors=errors))
    except (ValueError, RecursionError):
        return ABSENT


def _is_unfinished(data: bytes) -> bool:
    """Whether it is sound JSON as far as it goes, and goes on."""
    try:
        decode(data.decode(errors="replace"))
    except json.JSONDecodeError as error:
        return error.pos == len(error.doc)
    except RecursionError:
        pass
    return False


def _begins_long_record(head: bytes, options: Options) -> bool:
    """A record is long for its texts, and any other object for its many rows."""
    marks = Scanner().scan(head)
    if marks.depths[-1] <= 1 or marks.at[-1] < len(head) // 2:
        return True
    last = np.flatnonzero(_lists_open(marks, 0) == 0)[-1]
    in_list = last + 1 < len(marks.at)
    so_far = head[: marks.at[last + 1]] + b"[]" if in_list else head[: marks.at[last] + 1].removesuffix(b",")
    return is_record(_parsed(so_far + b"}" * int(marks.depths[last])), options)


def _lists_open(marks: Marks, before: int) -> Offsets:
    steps = (marks.kinds == ord("[")).astype(np.int64) - (marks.kinds == ord("]"))
    return np.asarray(before + np.cumsum(steps), np.int64)


def object_lines(blocks: Iterable[bytes], source: Source, options: Options) -> Iterator[bytes]:
    """Each record on a line of its own."""
    scanner, lists, line = Scanner(), 0, 1
    current = _Object(source, options)
    for block in filter(None, blocks):
        marks = scanner.scan(block)
        if len(marks.broken):
            raise open_string(source, line + block.count(b"\n", 0, marks.broken[0]))
        levels = _lists_open(marks, lists)
        opens = (marks.kinds == ord("[")) & (levels == 1) & (marks.depths > 1)
        closes = (marks.kinds == ord("]")) & (levels == 0) & (marks.depths > 0)
        made: list[bytes] = []
        start = 0
        for before, mark in pairwise([-1, *np.flatnonzero(opens | closes | (marks.depths <= 0)).tolist(), len(levels)]):
            is_last = mark == len(levels)
            stop = len(block) if is_last else int(marks.at[mark]) + (not closes[mark])
            between = slice(before + 1, mark)
            if current.list_depth:
                commas = (marks.kinds[between] == ord(",")) & (marks.depths[between] == current.list_depth)
                made.append(current.add_items(block[start:stop], marks.at[between][commas] - start, not is_last))
            else:
                current.hold(block[start:stop])
            start = stop
            if not is_last and opens[mark]:
                current.open_list(int(marks.depths[mark]))
            elif not is_last and not closes[mark]:
                if marks.depths[mark] < 0 or not current.held.lstrip().startswith(b"{"):
                    raise _stray(source, line + block.count(b"\n", 0, stop))
                made += current.finish()
                current = _Object(source, options)
        yield from map(b"".join, grouped(made, len, batch_bytes()))
        lists = int(levels[-1]) if len(levels) else lists
        line += block.count(b"\n")
    if scanner.depth:
        raise InputError(f"{source.place()} is cut short, or lacks a quote or bracket: its JSON object never ends.")
    if current.held.strip():
        raise _stray(source, line - current.held.lstrip().count(b"\n"))


def _stray(source: Source, line: int) -> InputError:
    return InputError(
        f"{source.place(line)}: bad JSON: only another object may follow an object. Is a bracket missing above?"
    )


class _Object:
    """One object, as its bytes go by. Only lists that lie in no other list are told apart."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self._options = options
        self.held = bytearray()  # All but the records that were streamed.
        self.list_depth = 0  # 0 outside lists.
        self._list_start = 0
        self._streams: bool | None = None  # None until the list's first item is whole.
        self._streamed: str | None = None  # The key of the records.

    def hold(self, data: bytes) -> None:
        self.held += data
        if len(self.held) > MAX_HELD_BYTES:
            raise InputError(
                f"{self._source.place()}: a JSON object must be held whole, but for its list of records, and this one "
                f"is over the limit of {MAX_HELD_BYTES:,} bytes. If it has such a list, name it with --records-key. "
                "If pandas wrote it, write it again with orient='records'. If it is one line, pass --format jsonl."
            )

    def open_list(self, depth: int) -> None:
        self.list_depth, self._list_start, self._streams = depth, len(self.held), None

    def add_items(self, data: bytes, commas: Offsets, ends: bool) -> bytes:
        """Takes a stretch of the open list, and gives it back as lines if the list has the records."""
        earlier = b""
        if self._streams is None and (len(commas) or ends):
            begun = bytes(self.held[self._list_start :])
            self._streams = self._has_records(begun + (data[: commas[0]] if len(commas) else data))
            if self._streams:
                earlier = begun.replace(b"\n", b" ")
                del self.held[self._list_start :]
        if ends:
            self.list_depth = 0
        if self._streams:
            return earlier + as_lines(data, commas) + b"\n" * ends
        self.hold(data)
        return b""

    def _has_records(self, first_item: bytes) -> bool:
        wanted = self._options.records_key
        if wanted is not None:
            if wanted == ITSELF or self.list_depth > wanted.count(".") + 2:
                return False
            if not wanted.endswith(self._own_key()) or self._key() != wanted:
                return False
            self._streamed = wanted
            return True
        if not first_item.lstrip().startswith(b"{") or not has_a_key(_parsed(first_item), self._options):
            return False
        if self._streamed is not None:
            raise two_lists(self._streamed, self._key(), self._source)
        self._streamed = self._key()
        return True

    def _own_key(self) -> str:
        """The end of the open list's key, which is far cheaper to find than all of it."""
        end = self.held.rfind(b'"', 0, self._list_start)
        key = _parsed(self.held[max(self.held.rfind(b'"', 0, end), 0) : end + 1])
        return key if isinstance(key, str) else ""

    def _key(self) -> str:
        """The dotted key of the open list."""
        closed = self.held[: self._list_start] + b"]" + b"}" * (self.list_depth - 1)
        try:
            pairs, steps = json.loads(closed.decode(errors="replace"), object_pairs_hook=list, parse_int=str), []
        except (ValueError, RecursionError):
            raise self._damaged(closed) from None
        while pairs:
            step, pairs = pairs[-1]
            steps.append(step)
        return ".".join(steps)

    def _damaged(self, data: Bytes) -> InputError:
        cause = "it is nested too deeply"
        try:
            decode(data.decode(errors="replace"))
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} near {error.doc[max(error.pos - 20, 0) : error.pos + 20]!r}"
        except RecursionError:
            pass
        return InputError(f"{self._source.place()}: bad JSON around its list of records: {cause}. Mend the file.")

    def finish(self) -> Iterator[bytes]:
        """The lines of the records that were held."""
        value = _parsed(self.held, "strict" if self._streamed is None else "replace")
        if self._streamed is not None:
            if value is ABSENT:
                raise self._damaged(self.held)
            if self._options.records_key is None:
                check_rest(value, self._streamed, self._source, self._options)
        elif value is ABSENT or (records := records_in(value, self._source, self._options)) is None:
            yield bytes(self.held.strip().replace(b"\n", b" ")) + b"\n"  # If it is bad, the parser will say how.
        else:
            yield from (json.dumps(record).encode() + b"\n" for record in records)
