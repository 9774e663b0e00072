"""Builds batches from records of any format, and decides which records are bad."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import HIDDEN, BadRecord, Batch, Source, owner, unrepaired
from databundle.arrays.boxing import PICKLED
from databundle.arrays.cells import joined, to_column
from databundle.arrays.conversation import MESSAGES, NO_CONVERSATION, Malformed, is_turn
from databundle.arrays.conversations import conversation_columns
from databundle.base.flags import in_command
from databundle.loaders.chats import USE_CHAT, conversation_json, looks_like_chat
from databundle.loaders.cutting import Options

TEXT = pa.large_string()
TEXTS = pa.large_list(TEXT)
ABSENT: Any = object()
EXACT = 2**53  # A float holds every whole number below this.

_SURROGATE = re.compile("[\ud800-\udfff]")
_NAMES_SHOWN = 20
_JSON_TYPES = {type(None): "null", bool: "true or false", int: "a number", float: "a number", dict: "an object"}
_LIST_AS_RECORD = (
    " If this line is the whole file, pass --format json."
    " If pandas wrote rows without names (orient='values'), write them again with orient='records'."
)


class Refused(Exception):
    """A record is bad. The arguments are the `reason` and `detail` of its BadRecord."""


def invalid_bytes(error: UnicodeDecodeError, options: Options) -> Refused:
    """`error` comes from decoding a record as UTF-8."""
    if not options.is_utf8:
        return Refused("invalid bytes", f"These bytes are not valid {options.encoding}. Check --encoding.")
    data, at = error.object, error.start
    remedy = "If the file has another encoding, name it with --encoding."
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        remedy = "The file begins as UTF-16 does: pass --encoding utf-16."
    elif data.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh", b"PK\3\4", b"PAR1")):
        remedy = "The file begins as compressed data does: name its true format, as in --format jsonl.gz."
    column = at - data.rfind(b"\n", 0, at)
    return Refused("invalid bytes", f"Byte {column:,} of the line (0x{data[at]:02x}) is not valid UTF-8. {remedy}")


def missing(key: str, found: Iterable[str], noun: str, options: Options) -> str:
    """Says what there is instead of a key or column."""
    names = list(found)
    shown = ", ".join(repr(name[:60]) for name in names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
    folded = {name.strip().lower(): name for name in names[:1000] if len(name) < 200}
    near = difflib.get_close_matches(key.lower(), folded, 1, 0.8)
    if key in options.keys:
        remedy = f"Did you mean --json-keys {folded[near[0]]!r}?" if near else "Choose with --json-keys."
        if not in_command() and not near and (options.columns or key == "*"):
            remedy += ' `columns` adds to the text fields: json_keys=[] reads it alone, and columns="*" reads all.'
        if looks_like_chat(names):
            remedy = f"{USE_CHAT} For plain text: {remedy}"
    else:
        remedy = f"Did you mean --columns {folded[near[0]]!r}?" if near else "Choose with --columns."
        if not in_command() and not near:
            remedy += " A field that only some records have belongs in optional_columns."
    return f"There is no {noun} {key!r}; the {noun}s found are: {shown or 'none'}. {remedy}"


def find_column(key: str, names: Sequence[str]) -> list[int]:
    """The columns of a table that are called `key`, or failing that, differ from it only in case or padding."""
    exact = [number for number, name in enumerate(names) if name == key]
    return exact or [number for number, name in enumerate(names) if name.strip().lower() == key.strip().lower()]


def value_at(record: Mapping[str, Any], key: str) -> Any:
    """Dots reach into objects. A key that really has a dot in it comes second, and reaching into lists third."""
    if "." not in key:
        return record.get(key, ABSENT)
    value: Any = record
    for step in key.split("."):
        value = value.get(step, ABSENT) if isinstance(value, dict) else ABSENT
    value = record.get(key, value) if value is ABSENT or value is None else value
    return _through_lists(record, key.split(".")) if value is ABSENT else value


def _through_lists(record: Mapping[str, Any], steps: Sequence[str]) -> Any:
    """What each item has under the key, as one list. Every item must have it."""
    values: list[Any] = [record]
    for step in steps:
        if not all(isinstance(value, dict) and step in value for value in values):
            return ABSENT
        found = (value[step] for value in values)
        values = [item for value in found for item in (value if isinstance(value, list) else [value])]
    return values


def lists_of_objects(record: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """With their dotted keys. Those inside other lists are left out."""
    objects = [("", record)]
    for prefix, each in objects:
        for key, value in each.items():
            if isinstance(value, dict):
                objects.append((f"{prefix}{key}.", value))
            elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
                yield prefix + key, value


def is_numbered(labels: Mapping[str, Any]) -> bool:
    """Whether the keys are numbers, as pandas' row labels are by default."""
    return bool(labels) and all(label.removeprefix("-").isdecimal() for label in labels)


def _missing_key(record: Mapping[str, Any], key: str, options: Options) -> str:
    inner = record.get(first := key.partition(".")[0])
    names = [*record, *(f"{first}.{name}" for name in (inner if isinstance(inner, dict) else ()))]
    if (found := next(lists_of_objects(record), None)) is None:
        largest = max(record, key=lambda name: _text_size(record[name]), default="")
        if not isinstance(record.get(largest), list) or not _text_size(record[largest]):
            return missing(key, names, "key", options)
        return (
            f"{missing(key, names, 'key', options)} With --json-keys {largest[:60]!r}, that list is one document. "
            f"If the file has only objects, --format json --records-key {largest[:60]!r} makes one of each item."
        )
    path, items = found
    if key.startswith(f"{path}."):
        inside = key.removeprefix(f"{path}.")
        for number, item in enumerate(items, 1):
            if not isinstance(item, dict) or value_at(item, inside) is ABSENT:
                names = [f"{path}.{name}" for name in (item if isinstance(item, dict) else ())]
                return f"In item {number:,} of the list {path!r}: {missing(key, names, 'key', options)}"
    return f"{missing(key, names, 'key', options)} {_list_remedy(path, items)}".rstrip()


def _text_size(value: Any) -> int:
    return sum(len(item) for item in (value if isinstance(value, list) else [value]) if isinstance(item, str))


def _longest_text(value: Mapping[str, Any]) -> str:
    return max(value, key=lambda name: _text_size(value[name]))


def _list_remedy(key: str, items: Sequence[Any]) -> str:
    if (item := next((item for item in items if isinstance(item, dict) and item), None)) is None:
        return ""
    inner = _longest_text(item)[:60]
    return (
        f"For one document of all the items of the list {key!r}, pass --json-keys {f'{key}.{inner}'!r}. If the file "
        f"has only objects, --format json --records-key {key!r} --json-keys {inner!r} makes one of each item."
    )


def as_text(value: Any, key: str, options: Options) -> str | list[str]:
    if isinstance(value, str):
        return value
    value = options.conventions.document(value)
    if isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        return value
    what = _JSON_TYPES.get(type(value), "a list with other things than text")
    remedy = "Name a field that holds text with --json-keys."
    if isinstance(value, list):
        remedy = f"{USE_CHAT} " * any(map(is_turn, value)) + (_list_remedy(key, value) or remedy)
    elif isinstance(value, dict) and is_numbered(value):
        remedy = "If the file is one table in pandas' orient 'columns', pass --format json."
    elif isinstance(value, dict) and value:
        remedy = f"A dotted key reaches inside, as in --json-keys {f'{key}.{_longest_text(value)[:60]}'!r}."
    raise Refused("not text", f"{key!r} is {what}, not text or a list of texts. {remedy}")


class RowBuilder:
    """The plain way to a batch: one Python record at a time."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._rows: list[dict[str, Any]] = []
        self._sources: dict[Source, int] = {}
        self._places: list[tuple[int, int]] = []
        self._bad: list[BadRecord] = []

    def add_all(self, records: Iterable[tuple[Source, int, Any]]) -> "RowBuilder":
        """Stops at the bad record that is one too many, or at the last row that is wanted."""
        for source, line, record in records:
            self._add(source, line, record)
            if len(self._bad) > self._options.max_errors or len(self._rows) == self._options.max_rows:
                break
        return self

    def _add(self, source: Source, line: int, record: Any) -> None:
        """`record` is a dict, a bare text, or the Refused that stands for one."""
        try:
            self._rows.append(self._row(record))
        except (Refused, Malformed) as refusal:
            self._bad.append(BadRecord(source, line, *refusal.args))
        else:
            self._places.append((self._sources.setdefault(source, len(self._sources)), line))

    def _row(self, record: Any) -> dict[str, Any]:
        options = self._options
        if isinstance(record, Refused):
            raise record
        if isinstance(record, str) and options.lone_key is not None:
            record = {options.lone_key: record}
        if not isinstance(record, dict):
            remedy = _LIST_AS_RECORD if isinstance(record, list) else ""
            if options.chat:
                raise Refused(NO_CONVERSATION, f'The record is not an object, such as {{"messages": [...]}}.{remedy}')
            raise Refused("not text", f"The record is not an object with the keys {list(options.required)}.{remedy}")
        values = {key: value_at(record, key) for key in options.required}
        for key, value in values.items():
            if value is ABSENT:
                raise Refused("missing key", _missing_key(record, key, options))
        row: dict[str, Any] = {key: as_text(values[key], key, options) for key in options.keys}
        if options.chat:
            named = value_at(record, options.chat[0])
            row[MESSAGES] = conversation_json(record, None if named is ABSENT else named, options)
        if options.all_columns:
            if any(key.startswith(HIDDEN) or _SURROGATE.search(key) for key in record):
                raise Refused("not text", "A key is not text, and cannot name a field. List the columns to read.")
            return row | {key: value for key, value in record.items() if key not in row}
        for key in options.optional:
            row[key] = None if (value := value_at(record, key)) is ABSENT else value
        return row | {name: values[key] for key, name in options.columns}

    def batch(self) -> Batch:
        options = self._options
        columns: dict[str, pa.Array] = {}
        for key in options.keys:
            columns |= text_columns(key, [row[key] for row in self._rows])
        if options.chat:
            columns |= conversation_columns(MESSAGES, [row[MESSAGES] for row in self._rows])
        met = (name for row in self._rows for name in row) if options.all_columns and not options.columns else ()
        for name in dict.fromkeys([*options.fields, *met]):
            if name not in columns:
                cells = [row.get(name) for row in self._rows]
                columns[name] = to_column(_one_kind_of_number(cells) if name in options.optional else cells)
        sources, lines = np.array(self._places, np.int64).reshape(-1, 2).T
        return placed(columns, list(self._sources), sources, lines, self._bad)


def _one_kind_of_number(cells: list[Any]) -> list[Any]:
    """Whole numbers among fractions become floats, as in Arrow's parser, if that changes no value."""
    if set(map(type, cells)) - {type(None)} != {int, float} or any(cell and abs(cell) >= EXACT for cell in cells):
        return cells
    return [None if cell is None else float(cell) for cell in cells]


def text_columns(name: str, documents: Sequence[str | list[str]]) -> dict[str, pa.Array]:
    """A text field, and its `unrepaired` companion if it has a lone surrogate."""
    nested = any(isinstance(document, list) for document in documents)
    lists = [[document] if isinstance(document, str) else document for document in documents]
    try:
        return {name: pa.array(lists, TEXTS) if nested else pa.array(documents, TEXT)}
    except UnicodeEncodeError:
        shown = [[_SURROGATE.sub("\ufffd", text) for text in texts] for texts in lists]
        raw = [
            None if texts == clean else [text.encode(errors="surrogatepass") for text in texts]
            for texts, clean in zip(lists, shown, strict=True)
        ]
    if nested:
        return {name: pa.array(shown, TEXTS), unrepaired(name): pa.array(raw, pa.large_list(pa.large_binary()))}
    return {
        name: pa.array([texts[0] for texts in shown], TEXT),
        unrepaired(name): pa.array([texts and texts[0] for texts in raw], pa.large_binary()),
    }


def placed(
    columns: Mapping[str, pa.Array], sources: Sequence[Source], source_of_row: Any, lines: Any, bad: Iterable[BadRecord]
) -> Batch:
    # A struct keeps the number of rows even when there are no columns.
    rows = pa.RecordBatch.from_pydict(dict(columns)) if columns else _no_columns(len(lines))
    return Batch(rows, bad=tuple(bad)).with_places(sources, source_of_row, lines)


def _no_columns(length: int) -> pa.RecordBatch:
    return pa.RecordBatch.from_struct_array(pa.array([{}] * length, pa.struct([])))


def is_valid_text(column: pa.Array) -> bool:
    """Whether a column of the type TEXT or TEXTS has no nulls and only valid UTF-8."""
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return not has_nulls(column)


def has_nulls(column: pa.Array) -> bool:
    return bool(column.null_count or (column.type != TEXT and column.flatten().null_count))


def concatenate(batches: Sequence[Batch], options: Options) -> Batch:
    """Join the batches of unlike files, whose columns may differ in type."""
    if len(batches) == 1:
        return batches[0]
    filled = [batch for batch in batches if len(batch)] or batches[:1]
    columns = {}
    for name in dict.fromkeys(name for batch in filled for name in batch.rows.schema.names):
        some = next(batch[name] for batch in filled if name in batch)
        parts = [batch[name] if name in batch else pa.nulls(len(batch), some.type) for batch in filled]
        if owner(name) in options.keys and any(batch[owner(name)].type == TEXTS for batch in filled):
            parts = [part if pa.types.is_large_list(part.type) else _one_item_lists(part) for part in parts]
        columns[name] = joined(parts, PICKLED) if len(parts) > 1 else parts[0]
    counts = sum((batch.counts for batch in batches), Counter[tuple[str, str]]())
    return Batch(pa.RecordBatch.from_pydict(columns), counts, tuple(bad for batch in batches for bad in batch.bad))


def _one_item_lists(column: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.arange(len(column) + 1), column, mask=column.is_null())
