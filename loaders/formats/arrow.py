"""Arrow files and streams, and the way from any Arrow table to a batch."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import HIDDEN, BadRecord, Batch, Source
from databundle.arrays.conversation import MESSAGES, Malformed
from databundle.arrays.conversations import conversation_columns, table_cells
from databundle.arrays.ids import offsets_of
from databundle.base.errors import InputError
from databundle.base.settings import batch_bytes
from databundle.loaders.chats import (
    USE_CHAT,
    chat_keys,
    conversation_json,
    looks_like_chat,
    no_chat_column,
)
from databundle.loaders.cutting import MAX_RECORDS, Entry, Format, Options, Piece
from databundle.loaders.limits import check_record_size
from databundle.loaders.records import (
    TEXT,
    TEXTS,
    Refused,
    as_text,
    concatenate,
    find_column,
    is_valid_text,
    missing,
    placed,
)

_FILE_MAGIC = b"ARROW1"
MAX_EXPANSION = 64 << 20  # How much more than it stores a part of a table may take in memory.


def _cut(entry: Entry) -> Iterator[Piece]:
    is_file = entry.stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    entry.stream.seek(0)
    if entry.start:  # Its batches do not say where they lie, so the first range takes them all.
        return
    if is_file:
        reader = pa.ipc.open_file(entry.stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pa.ipc.open_stream(entry.stream)
    paths, row = column_paths(reader.schema, entry), 1
    for rows in batches:
        yield from cut_table(rows, paths, entry, row)
        row += rows.num_rows
    if not is_file:  # Arrow takes the end of the file for the end of the stream.
        entry.stream.seek(max(entry.stream.tell() - 4, 0))
        if entry.stream.read(5) != bytes(4):
            raise EOFError("the stream does not end with its end mark")


def column_paths(schema: pa.Schema, entry: Entry) -> dict[str, list[str]]:
    """For each field to read, the name of its column and of the struct fields that lead to it."""
    options, paths = entry.options, {}
    for key, name in [*zip(options.keys, options.keys, strict=True), *(() if options.all_columns else options.columns)]:
        path, kind = _find(key, schema, entry)
        if name in options.keys and _binary_type(kind) is None:
            hint = f"{USE_CHAT} " * looks_like_chat([key])
            raise InputError(
                f"{entry.source.place()}: the column {key!r} holds {kind}, not text or lists of texts. "
                f"{hint}"
                "Name one that does with --json-keys; a dotted key reaches into a struct, or a list of structs."
            )
        paths[name] = path
    for key in options.optional:
        with contextlib.suppress(InputError):
            paths[key] = _find(key, schema, entry)[0]
    taken = [*paths.values(), *[[MESSAGES]] * bool(options.chat)]
    for key in chat_keys(options):
        with contextlib.suppress(InputError):
            paths[HIDDEN + key] = _find(key, schema, entry)[0]
    if options.chat and not any(HIDDEN + key in paths for key in options.chat):
        raise InputError(f"{entry.source.place()}: {no_chat_column(schema.names, options)}")
    return paths | {name: [name] for name in schema.names if options.all_columns and [name] not in taken}


def _find(key: str, schema: pa.Schema, entry: Entry) -> tuple[list[str], pa.DataType]:
    for steps in (key.split("."), [key]):
        path: list[str] = []
        kind, is_listed = pa.struct(schema), False
        for step in steps:
            if _is_list(kind) and not is_listed:
                kind, is_listed = kind.value_type, True
            names = [field.name for field in kind] if pa.types.is_struct(kind) else []
            if len(found := find_column(step, names)) != 1:
                break
            path, kind = [*path, names[found[0]]], kind[found[0]].type
        else:
            return path, pa.large_list(kind) if is_listed else kind
    items = (field.with_type(field.type.value_type) if _is_list(field.type) else field for field in schema)
    names = [inner.name for field in items for inner in field.flatten()]
    raise InputError(f"{entry.source.place()}: {missing(key, names, 'column', entry.options)}")


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind)


def _binary_type(kind: pa.DataType) -> pa.DataType | None:
    """The type that holds a text column's bytes unchecked; None if it is no text column."""
    name = str(kind).removeprefix("large_").removeprefix("fixed_size_")
    if pa.types.is_dictionary(kind):
        return _binary_type(kind.value_type)
    if name.startswith("list<"):
        return pa.large_list(pa.large_binary()) if _binary_type(kind.value_type) == pa.large_binary() else None
    return pa.large_binary() if name.startswith(("string", "binary", "null")) else None


def cut_table(rows: pa.RecordBatch, paths: dict[str, list[str]], entry: Entry, first_row: int) -> Iterator[Piece]:
    _check_offsets(rows.select(list({path[0] for path in paths.values()})))
    columns = {name: reduce(_struct_field, path[1:], rows.column(path[0])) for name, path in paths.items()}
    rows, source = pa.RecordBatch.from_pydict(columns), entry.source._replace(unit="row")
    keys = entry.options.keys
    made = sum(_shared_bytes(rows[key]) for key in keys)
    if np.sum(made) <= rows.nbytes + MAX_EXPANSION:
        yield from _halves(_spelled_out(rows, keys), source, first_row)
        return
    yield Piece(None, source, ends_borders=True)
    batch_of_row = np.cumsum(made) // batch_bytes()
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(batch_of_row)) + 1).tolist(), len(rows)]):
        yield from _halves(_spelled_out(rows[start:stop], keys), source, first_row + start)


def _shared_bytes(column: pa.Array) -> Any:
    """For each row, the size of the text that it only points to, and may share with others; 0 for a plain column."""
    kind = column.type
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return np.frombuffer(column.buffers()[1] or b"", np.uint32)[4 * column.offset :: 4][: len(column)].astype(int)
    if not pa.types.is_dictionary(kind) and not (kind.num_fields and np.any(inner := _shared_bytes(column.flatten()))):
        return 0
    import pyarrow.compute as pc

    if pa.types.is_dictionary(kind):
        return text_sizes(column.dictionary).take(column.indices).fill_null(0).to_numpy()
    edges = offsets_of(pc.list_value_length(column).fill_null(0).to_numpy())
    return np.diff(offsets_of(inner)[edges])


def text_sizes(values: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    if values.type.num_fields:  # Lists, for which the mean must do.
        return pa.repeat(values.nbytes // max(len(values), 1), len(values))
    return pc.binary_length(values.cast(pa.large_binary()))


def _spelled_out(rows: pa.RecordBatch, keys: Sequence[str]) -> pa.RecordBatch:
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    for key in keys:
        columns[key] = _as_binary(columns[key])
    rows = pa.RecordBatch.from_pydict(columns)
    rows.validate(full=True)
    return rows


def _as_binary(column: pa.Array) -> pa.Array:
    if column.type.num_fields and len(column.values) > len(column.flatten()):
        column = pa.concat_arrays([column])  # Casting a slice of lists would cast the items outside it too.
    return column.cast(_binary_type(column.type))


def _check_offsets(rows: pa.RecordBatch) -> None:
    """A damaged file may have offsets that point anywhere. Invalid text is left for the check that names its row."""
    try:
        rows.validate(full=True)
    except pa.ArrowInvalid as error:
        if "UTF8" not in str(error):
            raise


def _struct_field(column: pa.Array, name: str) -> pa.Array:
    if _is_list(column.type):
        import pyarrow.compute as pc

        offsets = offsets_of(pc.list_value_length(column).fill_null(0).to_numpy())
        return pa.LargeListArray.from_arrays(offsets, _struct_field(column.flatten(), name), mask=column.is_null())
    return column.flatten()[column.type.get_field_index(name)]


def _halves(rows: pa.RecordBatch, source: Source, first_row: int) -> Iterator[Piece]:
    if len(rows) > 1 and rows.nbytes > batch_bytes() * 3 // 2:
        half = len(rows) // 2
        yield from _halves(rows[:half], source, first_row)
        yield from _halves(rows[half:], source, first_row + half)
    elif len(rows):
        if len(rows) == 1:
            check_record_size(rows.nbytes, source.place(first_row), "Make several rows of it.")
        yield _piece(rows, source, first_row)


def _piece(rows: pa.RecordBatch, source: Source, first_row: int) -> Piece:
    data = Batch(rows)  # A Batch pickles only its own slice.
    return Piece(_parse, source, data, rows.nbytes, first_row, records=len(rows), divide=_divided)


def _divided(whole: Piece) -> Iterator[Piece]:
    for at in range(0, whole.records, MAX_RECORDS):
        yield _piece(whole.data.rows[at : at + MAX_RECORDS], whole.source, whole.first_line + at)


def _parse(pieces: Sequence[Piece], options: Options) -> Batch:
    batches, bad = [], 0
    for piece in pieces:
        batches.append(batch := _parse_piece(piece, options))
        if (bad := bad + len(batch.bad)) > options.max_errors:
            break
    return concatenate(batches, options)


def _parse_piece(piece: Piece, options: Options) -> Batch:
    table: Batch = piece.data
    columns = {
        name: table[name] if name in table else pa.nulls(len(table)) for name in (*options.fields, *table.fields)
    }
    lines = np.arange(len(table)) + piece.first_line
    bad: dict[int, BadRecord] = {}
    if options.chat:
        columns |= _conversations(piece, options, bad)
    for key in options.keys:
        column = columns[key].view(TEXT if columns[key].type == pa.large_binary() else TEXTS)
        if is_valid_text(column):
            columns[key] = options.conventions.documents(column)
            continue
        documents: list[Any] = []
        refused = 0
        for row, value in enumerate(columns[key].to_pylist()):
            try:
                documents.append(as_text(_decoded(value, key), key, options))
            except Refused as refusal:
                documents.append(None)
                bad.setdefault(row, BadRecord(piece.source, int(lines[row]), *refusal.args))
                if (refused := refused + 1) > options.max_errors and row + 1 < len(table):
                    return _parse_piece(_piece(table.rows[: row + 1], piece.source, piece.first_line), options)
        columns[key] = pa.array(documents, TEXTS if any(type(each) is list for each in documents) else TEXT)
    if bad:
        good = np.isin(np.arange(len(table)), list(bad), invert=True)
        columns, lines = {name: column.filter(good) for name, column in columns.items()}, lines[good]
    reported = (bad[row] for earlier, row in enumerate(sorted(bad)) if row - earlier < options.max_rows)
    return placed(columns, [piece.source], 0, lines, reported)


def _conversations(piece: Piece, options: Options, bad: dict[int, BadRecord]) -> dict[str, pa.Array]:
    """Adds to `bad` the rows that have none."""
    table: Batch = piece.data
    cells = {key: table_cells(table[HIDDEN + key]) for key in chat_keys(options) if HIDDEN + key in table}
    texts: list[str | None] = [None] * len(table)
    for row, values in enumerate(zip(*cells.values(), strict=True)):
        record = dict(zip(cells, values, strict=True))
        try:
            texts[row] = conversation_json(record, record.get(options.chat[0]), options)
        except Malformed as error:
            bad[row] = BadRecord(piece.source, piece.first_line + row, *error.args)
    return conversation_columns(MESSAGES, texts)


def _decoded(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_decoded(item, key) for item in value]
    try:
        return None if value is None else value.decode()
    except UnicodeDecodeError as error:
        raise Refused("invalid bytes", f"Byte {error.start + 1:,} of {key!r} is not valid UTF-8.") from None


ARROW = Format("Arrow", _cut, seeks=True)
