"""JSON Lines. Arrow parses a block when it can prove the same result; otherwise Python does, line by line."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from databundle.arrays.batch import Batch
from databundle.loaders.blocks import (
    NEWLINE,
    Bytes,
    Joined,
    cut_blocks,
    every_other,
    find_all,
    lines_before,
    spans,
    text_blocks,
)
from databundle.loaders.cutting import Entry, Format, Options, Piece
from databundle.loaders.formats import json_columns
from databundle.loaders.limits import MAX_NESTING
from databundle.loaders.records import TEXT, TEXTS, Refused, RowBuilder, has_nulls, invalid_bytes, placed

_TOO_DEEP = ("nested too deeply", f"The record is nested deeper than the limit of {MAX_NESTING} levels.")
_SAMPLE_BYTES = 1 << 20
_SAMPLE_RECORDS = 50
_LONGEST_ESCAPE_RUN = 200
_WORD = r"(?:null|true|false|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?)[,}\] \t]"
_STRING = r'"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_TOKENS = rf"^(?:[][{{}},: \t\n]|{_WORD}|{_STRING})*$"


def cut_lines(entry: Entry, blocks: Iterable[Bytes] | None = None) -> Iterator[Piece]:
    return cut_blocks(
        text_blocks(entry) if blocks is None else blocks,
        parse,
        entry.source,
        "Is the file really JSON with one record a line? If not, pass --format.",
        lines_before=lambda: lines_before(entry.stream, entry.start),
    )


def parse(pieces: Sequence[Piece], options: Options) -> Batch:
    batch = parse_with_arrow(pieces, options)
    return parse_plainly(pieces, options) if batch is None else batch


def parse_plainly(pieces: Sequence[Piece], options: Options) -> Batch:
    records = (
        (piece.source, number, _record(line, options))
        for piece in pieces
        for number, line in enumerate(piece.data.split(b"\n"), piece.first_line)
        if line and not line.isspace()
    )
    return RowBuilder(options).add_all(records).batch()


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 640 else float(digits)  # Python refuses very long integers.


decode = json.JSONDecoder(parse_int=_integer).decode


def _record(line: Bytes, options: Options) -> Any:
    try:
        # Joining files with `cat` leaves their byte-order marks at the starts of lines.
        text = line.decode().removeprefix("\ufeff")
        record = decode(text)
    except UnicodeDecodeError as error:
        return invalid_bytes(error, options)
    except RecursionError:
        return Refused(*_TOO_DEEP)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        detail = f"Bad JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1:,}, near {near!r}."
        if text.strip() in ("[", "{") or (error.pos == len(text) and text.rstrip().endswith(("[", "{", ","))):
            detail += " If the file is JSON that spans lines, pass --format json."
        elif error.msg == "Extra data":
            detail += " Each record must have one line to itself, with no comma after it."
        elif "\0" in text[:4]:
            detail += " If the file is UTF-16, pass --encoding utf-16-le or utf-16-be."
        return Refused("bad JSON", detail)
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return record
    level = [record]
    for _ in range(MAX_NESTING + 1):
        if not (level := [value for value in level if isinstance(value, dict | list)]):
            return record
        level = [inner for value in level for inner in (value.values() if isinstance(value, dict) else value)]
    return Refused(*_TOO_DEEP)


def parse_with_arrow(pieces: Sequence[Piece], options: Options) -> Batch | None:
    """None unless every line is empty, or one object with valid text under each key."""
    if options.columns or options.all_columns or options.chat:  # Arrow would guess types, and make dates of text.
        return None
    joined = Joined.of(pieces)
    newlines = find_all(joined.data, NEWLINE)
    starts = np.append(0, newlines[:-1] + 1)
    starts, ends = starts[starts < newlines], newlines[starts < newlines]
    view = np.frombuffer(joined.data, np.uint8)
    # Arrow ignores lines. But "}", a line end and "{" cannot occur inside a value, so then no value spans lines,
    # and with as many rows as lines, each line holds exactly one.
    if not len(starts) or (view[starts] != ord("{")).any() or (view[ends - 1] != ord("}")).any():
        return None
    sample = _record(joined.data[starts[0] : ends[0]], options) if ends[0] - starts[0] < _SAMPLE_BYTES else None
    schema = pa.schema(_fields([key.split(".") for key in options.keys], sample))
    has_other_keys = bool(options.optional) or (isinstance(sample, dict) and len(sample) > len(schema))
    table = None if has_other_keys else _read(joined.data, schema, "error")
    if table is None:
        schemas = json_columns.schemas(schema, options, partial(_records_naming, joined.data, options))
        tables = (_read(joined.data, each, "ignore") for each in schemas)
        table = next((each for each in tables if each is not None), None)
        if table is None or not _ignored_parts_are_json(joined):
            return None
    if table.num_rows != len(starts):
        return None
    table = table.drop_columns([key for key in options.optional if "." in key])
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    if sorted(table.column_names) != sorted(options.fields):
        return None
    columns = {key: _whole(table[key]) for key in options.keys}
    if any(map(has_nulls, columns.values())):  # Arrow has refused invalid UTF-8 already.
        return None
    columns = {key: options.conventions.documents(column) for key, column in columns.items()}
    optional = {key: table[key].combine_chunks() for key in options.optional}
    if not all(map(json_columns.is_exact, optional.values())):
        return None
    return placed(columns | optional, *joined.places(starts, newlines), ())


def _records_naming(data: Bytes, options: Options, name: str) -> Iterator[Any]:
    """The first few records in which a name stands in quotes. Each starts with "{" and has a line end."""
    quoted, end = json.dumps(name, ensure_ascii=False).encode(errors="replace"), 0
    for _ in range(_SAMPLE_RECORDS):
        if (at := data.find(quoted, end)) < 0:
            return
        start, end = data.rfind(b"\n", 0, at) + 1, data.find(b"\n", at)
        yield _record(data[start:end], options)


def _read(data: Bytes, schema: pa.Schema, other_keys: str) -> pa.Table | None:
    try:
        return pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(data)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior=other_keys),
        )
    except (pa.ArrowException, UnicodeError):
        return None


def _ignored_parts_are_json(joined: Joined) -> bool:
    """In what it ignores, Arrow lets some bad tokens pass: `nan` for null, long numbers like 007, escapes in keys."""
    import pyarrow.compute as pc

    view, quotes = np.frombuffer(joined.data, np.uint8), find_all(joined.data, ord('"'))
    real, suspects = np.ones(len(quotes), bool), np.arange(len(quotes))
    for distance in range(1, _LONGEST_ESCAPE_RUN):
        if not len(suspects := suspects[view[quotes[suspects] - distance] == ord("\\")]):
            break
        real[suspects] ^= True
    if len(suspects) or len(quotes := quotes[real]) % 2:
        return False
    # Arrow has checked the strings that are values, and they are most of the bytes: leave out the long ones.
    opens, closes = quotes[::2], quotes[1::2]
    checked = (closes - opens > 64) & np.isin(view[closes + 1], list(b",]}"))
    edges = np.concatenate([[0], np.column_stack([opens + 1, closes])[checked].ravel(), [len(view)]])
    rest = every_other(spans(joined.data, edges))
    size = len(view) - int((closes - opens - 1)[checked].sum())
    return bool(pc.match_substring_regex(spans(rest.buffers()[2], np.array([0, size])), _TOKENS)[0].as_py())


def _whole(column: pa.ChunkedArray) -> pa.Array:
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return array if array.type == TEXT else array.cast(TEXTS)


def _fields(paths: Sequence[Sequence[str]], sample: Any) -> list[pa.Field]:
    """The schema for dotted keys, with lists where the sample has them."""
    fields = []
    for name in dict.fromkeys(path[0] for path in paths):
        value = sample.get(name) if isinstance(sample, dict) else None
        inner = [path[1:] for path in paths if path[0] == name and path[1:]]
        fields.append(
            pa.field(
                name, pa.struct(_fields(inner, value)) if inner else pa.list_(TEXT) if type(value) is list else TEXT
            )
        )
    return fields


JSON_LINES = Format("JSON Lines", cut_lines)
