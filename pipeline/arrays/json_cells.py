"""Cells of any type as JSON text, the one Arrow type that holds those of many batches, and the way back."""

import json
from collections.abc import Callable, Iterable
from datetime import date, time
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from databundle.arrays.cells import has_boxes, to_cells
from databundle.arrays.ids import Offsets, is_list, unnest
from databundle.arrays.ragged import Ragged
from databundle.base.errors import InputError, RowError

JSON = pa.json_()  # For values that have no type in common.

_TEXT = pa.large_string()
_USUAL = {str(kind): pa.string() for kind in (_TEXT, pa.string_view(), JSON)} | {"halffloat": pa.float32()}
_LONG_INTEGER = r"(^|[\[,:])-?\d{16,}([,\]}]|$)"  # A float would round it.
_NOT_FINITE = r"(^|[\[,:])(NaN|-?Infinity)"
_MOST_MEMBERS = 1000  # Objects with more keys between them are lookup tables, and no records.


def concatenated(*parts: str | pa.Array) -> pa.Array:
    """Row by row."""
    return pc.binary_join_element_wise(*(pa.scalar(p, _TEXT) if isinstance(p, str) else p for p in (*parts, "")))


def json_of(column: pa.Array, field: str) -> pa.Array:
    """Each cell as `json.dumps` would write it, with no spaces and with text unescaped where JSON allows."""
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        texts = column.cast(_TEXT)
    elif kind in (pa.string(), _TEXT):
        texts = concatenated('"', _escaped(column.cast(_TEXT).fill_null("")), '"')
    elif is_list(kind) and (pa.types.is_integer(kind.value_type) or kind.value_type in (pa.string(), _TEXT)):
        items, offsets = unnest(column)
        texts = _json_lists(json_of(items, field), offsets)
    else:
        spelled = _with_leaves(kind, _as_text)
        return _dumped(to_cells(column if spelled == _with_leaves(kind, _same) else column.cast(spelled)), field)
    return pc.if_else(column.is_valid(), texts, pa.scalar("null", _TEXT)) if column.null_count else texts


def finite(texts: pa.Array) -> tuple[pa.Array, int]:
    """With null for NaN and infinity, which JSON lacks; and how many there were."""
    found: list[str] = []
    if (suspects := pc.match_substring_regex(texts, _NOT_FINITE)).true_count:
        cells = [json.loads(text, parse_constant=found.append) for text in texts.filter(suspects).to_pylist()]
        texts = pc.replace_with_mask(texts, suspects, _dumped(cells, ""))
    return texts, len(found)


def _json_lists(items: pa.Array, offsets: Offsets) -> pa.Array:
    return concatenated("[", pc.binary_join(pa.LargeListArray.from_arrays(offsets, items), pa.scalar(",", _TEXT)), "]")


def _escaped(texts: pa.Array) -> pa.Array:
    data = Ragged.of_arrow(texts).values
    for character in ["\\", '"', *map(chr, np.flatnonzero(np.bincount(data[data < 32])))]:
        texts = pc.replace_substring(texts, character, json.dumps(character)[1:-1])
    return texts


def _dumped(cells: list[Any], field: str) -> pa.Array:
    encode, texts = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plainer).encode, []
    for row, cell in enumerate(cells):
        try:
            texts.append(encode(cell))
        except (TypeError, ValueError, RecursionError) as error:
            remedy = "Turn it into text, numbers, dates, or lists or objects of them, or leave it out of --columns."
            raise RowError(row, InputError(f"{field!r} cannot be written: {error}. {remedy}")) from None
    return Ragged.of_texts(texts, "backslashreplace").strings()  # Which spells a lone surrogate as JSON does.


def _plainer(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, date | time):
        return value.isoformat()
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


def _with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """With the usual kinds of list and string, which every reader takes."""
    if is_list(kind):
        return pa.list_(_with_leaves(kind.value_type, change))
    if pa.types.is_struct(kind):
        return pa.struct([(member.name, _with_leaves(member.type, change)) for member in kind])
    if pa.types.is_dictionary(kind):
        return _with_leaves(kind.value_type, change)
    return change(_USUAL.get(str(kind), kind))


def _same(kind: pa.DataType) -> pa.DataType:
    return kind


def _as_text(kind: pa.DataType) -> pa.DataType:
    return pa.string() if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_decimal(kind) else kind


def parsed(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    """The cells that `json_of` has spelled."""
    if kind == JSON:
        return pa.ExtensionArray.from_storage(JSON, texts.cast(pa.string()))
    lines = Ragged.of_arrow(concatenated('{"":', texts, "}\n")).values
    return read_member(pa.py_buffer(lines), "", _with_leaves(kind, _as_text)).cast(kind)


def read_member(lines: pa.Buffer, name: str, kind: pa.DataType) -> pa.Array:
    """One key of each record of some JSON Lines."""
    table = pyarrow.json.read_json(
        pa.BufferReader(lines),
        pyarrow.json.ReadOptions(use_threads=False, block_size=lines.size + 1),
        pyarrow.json.ParseOptions(pa.schema([(name, kind)]), unexpected_field_behavior="ignore"),
    )
    return table[name].combine_chunks()


class CellType(NamedTuple):
    kind: pa.DataType
    has_long_integers: bool = False

    @classmethod
    def of(cls, column: pa.Array, texts: pa.Array) -> "CellType":
        """`texts` is the column as JSON."""
        kind = _with_leaves(column.type, _same)
        could = has_boxes(column.type) or "int64" in str(kind)
        is_long = could and bool(pc.any(pc.match_substring_regex(texts, _LONG_INTEGER)).as_py())
        try:
            if has_boxes(column.type):
                kind = pa.infer_type(list(map(json.loads, texts.to_pylist())))
                if not _is_storable(kind) or (is_long and "double" in str(kind)):
                    return cls(JSON)
            parsed(texts if has_boxes(column.type) else texts[:1], kind)
        except (pa.ArrowException, UnicodeError):
            return cls(JSON)
        return cls(kind, is_long)


def common_type(types: Iterable[CellType]) -> pa.DataType:
    """The type that holds every value unchanged. An object gains nulls for the keys that only others have."""
    types = list(types)
    if any(each.kind == JSON for each in types):
        return JSON
    try:
        widest = _unified([each.kind for each in types], "permissive")
        _unified([_with_leaves(each.kind, _as_text) for each in types], "permissive")
        _unified([widest, *(each.kind for each in types if each.has_long_integers)], "default")
    except pa.ArrowException:
        return JSON
    return _with_leaves(widest, _known) if _is_storable(widest) else JSON


def _known(kind: pa.DataType) -> pa.DataType:
    """Where there were only nulls, later rows most likely have text."""
    return pa.string() if pa.types.is_null(kind) else kind


def _unified(kinds: list[pa.DataType], promotion: str) -> pa.DataType:
    schemas = [pa.schema([("", kind)]) for kind in [pa.null(), *kinds]]
    return pa.unify_schemas(schemas, promote_options=promotion).field(0).type


def _is_storable(kind: pa.DataType) -> bool:
    """Parquet has no empty object."""
    if pa.types.is_struct(kind):
        return 0 < kind.num_fields <= _MOST_MEMBERS and all(_is_storable(member.type) for member in kind)
    return _is_storable(kind.value_type) if is_list(kind) else True
