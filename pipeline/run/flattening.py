"""The last stage of a run: it checks the ids, and reduces a batch to one row with each key's ids and spans."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import DOCUMENTS, DROPPED, EMPTY, LINE, SIDE, SOURCE, Batch
from databundle.arrays.drops import Cause
from databundle.arrays.ids import Ids, Offsets, offsets_of
from databundle.arrays.json_cells import CellType, finite, json_of
from databundle.arrays.labels import LEARNED, labels_field, learned, require_room
from databundle.arrays.per_token import values_beside
from databundle.arrays.ragged import Mask, Ragged, texts_of
from databundle.arrays.schema import IDS, Field, Parallel, Schema
from databundle.arrays.tokens import Fate, Tokens
from databundle.base.errors import InputError, RowError
from databundle.layout.pieces import spans_of_pieces
from databundle.layout.spans import id_sums, spans_of
from databundle.layout.token_file import gather
from databundle.recipe.steps import Stage
from databundle.run.column_types import noting_type
from databundle.store.manifest import VALUES, Key, as_stored

WRITTEN = "written"  # Counted for each side of a split, as "written 0".
# Rows that were packed and then rewritten, so that the documents in them cannot be told apart.
UNTRACED_ROWS = "packed rows written as documents"
_KEPT_EMPTY = "empty, but kept for the other keys"
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class Flatten(Stage):
    """`schema` is that of the output. Without a `side`, rows may say theirs. With `before_pack` they are documents."""

    is_light = True

    def __init__(self, keys: Sequence[Key], schema: Schema, side: int | None, *, before_pack: bool) -> None:
        self._keys = [(key, _as_follower(key, schema[key["field"]])) for key in keys]
        self._labels = {key["field"]: labels_field(schema, key["field"]) for key in keys}
        self._side = side
        self._before_pack = before_pack

    def __call__(self, batch: Batch) -> Batch:
        fields = []
        for key, field in self._keys:
            batch, tokens = _bytes_of(batch, key) if "holds" in key and len(batch) else (batch, None)
            fields.append(tokens or _tokens_of(batch, key, field))
        fields = [
            tokens if field.kind == IDS or "holds" in key else self._shadowing(tokens, fields)
            for (key, field), tokens in zip(self._keys, fields, strict=True)
        ]
        kept = np.any([tokens.fates != Fate.DROP for tokens in fields], axis=0)
        sides = batch[SIDE].to_numpy() if SIDE in batch else np.full(len(batch), self._side or 0, np.int8)
        batch, columns = batch.listing(~kept, Cause(EMPTY.removeprefix(DROPPED))), {}
        for number, ((key, field), tokens) in enumerate(zip(self._keys, fields, strict=True)):
            name, before = key["field"], batch
            if field.train_on and field.packed_length and self._before_pack:
                require_room(tokens, field.packed_length)
            if (labels := self._labels[name]) and len(batch):
                batch = batch.counted(LEARNED, learned(batch, labels, name, tokens).sum(), name)
            if field.packed_length and not self._before_pack and len(batch):
                (spans, rows), ids = spans_of_pieces(batch, name, field.packed_length), tokens.ids
            else:
                empty = kept & (tokens.fates == Fate.DROP)
                whole = kept if "holds" in key else empty  # A list of texts keeps its empty ones.
                spans, rows, ids = _spans_of_documents(batch, _with_sequences(tokens, empty, field.eod), whole)
                batch = batch.counted(_KEPT_EMPTY, empty.sum(), name)
                batch = batch.counted(UNTRACED_ROWS, kept.sum() * (DOCUMENTS in batch), name)
            ids = as_stored(key, ids).astype(key["dtype"], copy=False)
            spans["id_sum"] = id_sums(ids, spans["length"])
            if sides.any():
                spans["side"] = sides[rows]
            columns[f"ids{number}"] = pa.LargeListArray.from_arrays(offsets_of([len(ids)]), ids)
            columns[f"spans{number}"] = pa.array([_serialized(spans)], pa.large_binary())
            batch = batch.counted(EMPTY, batch.records(~kept), name)
            for side in range(sides.max(initial=0) + 1):
                batch = batch.counted(f"{WRITTEN} {side}", batch.records(kept & (sides == side)), name)
            if number and "holds" in key:  # Or ids that were made from this text would be counted twice.
                batch = before
        return replace(batch, rows=pa.RecordBatch.from_pydict(columns))

    def _shadowing(self, tokens: Tokens, fields: Sequence[Tokens]) -> Tokens:
        """A mask for the special ids of an empty document is no reason to write that document."""
        fates = tokens.fates
        for (_, field), ids in zip(self._keys, fields, strict=True):
            if field.kind == IDS:
                as_long = np.diff(ids.row_offsets) == np.diff(tokens.row_offsets)
                fates = np.where(as_long & (ids.fates == Fate.DROP), ids.fates, fates)
        return replace(tokens, fates=fates)


def _as_follower(key: Key, field: Field) -> Field:
    """No pipe may have needed to know that it is one."""
    if field.parallel or "follows" not in key:
        return field
    return replace(field, parallel=Parallel.by_name(key["field"], key["follows"]))


def _bytes_of(batch: Batch, key: Key) -> tuple[Batch, Tokens]:
    """Text, or values as JSON, with their type noted. A value is no reason to write a document."""
    name = key["field"]
    if key["holds"] == VALUES:
        (texts, nulled), documents = finite(json_of(column := batch.column(name), name)), None
        batch = noting_type(batch, name, CellType.of(column, texts))
        batch = batch.counted(f"NaN or infinity written as null ({name})", nulled)
    else:
        texts, documents = texts_of(batch.column(name), name)
        batch = batch if documents is None else noting_type(batch, name, CellType(pa.list_(pa.string())))
    data = Ragged.of_arrow(texts)
    sizes = np.diff(data.offsets if documents is None else data.offsets[documents])
    fates = np.where((sizes > 0) & (key["holds"] != VALUES), Fate.WRITE, Fate.DROP).astype(np.int8)
    return batch, Tokens(data.values, data.offsets, documents, fates, sizes)


def _tokens_of(batch: Batch, key: Key, field: Field) -> Tokens:
    name = key["field"]
    if not len(batch):
        return Tokens.read(batch.with_field(name, pa.nulls(0)), name)
    if name not in batch:
        raise RowError(0, InputError(f"The field {name!r} is missing from here on."))
    tokens = Tokens.read(batch, name)
    if "masked" not in key:
        _check_range(tokens, key, field)
    if field.parallel and field.parallel.ids in batch:
        leader = Tokens.read(batch, field.parallel.ids)
        values_beside(batch, name, field.parallel.ids, leader)
        return replace(tokens, fates=leader.fates)
    return tokens


def _check_range(tokens: Tokens, key: Key, field: Field) -> None:
    ids, limit = tokens.ids, key["vocab_size"] or np.iinfo(key["dtype"]).max + 1
    if len(ids) and (int(ids.max()) >= limit or (ids.dtype.kind == "i" and ids.min() < 0)):
        wrong = (ids >= limit) | (ids < 0)
        if field.parallel and not key["vocab_size"]:
            wrong &= ids != field.parallel.fill
        for position in np.flatnonzero(wrong)[:1].tolist():
            problem = f"{key['field']!r} holds the id {ids[position]}, but the vocabulary has ids 0 to {limit - 1}."
            remedy = "Mend the ids, or use their own vocabulary."
            raise RowError(tokens.row_at(position), InputError(f"{problem} {remedy}"))


def _with_sequences(tokens: Tokens, rows: Mask, eod_id: int | None) -> Tokens:
    """Give each of the rows a sequence, as trainers match the pairs of several keys by position."""
    if tokens.documents is None or not rows.any():
        return tokens
    lacking = rows & (np.diff(tokens.documents) == 0)
    lengths = np.insert(np.diff(tokens.offsets), tokens.documents[:-1][lacking], eod_id is not None)
    ids = tokens.ids if eod_id is None else np.insert(tokens.ids, tokens.row_offsets[:-1][lacking], eod_id)
    return replace(tokens, ids=ids, offsets=offsets_of(lengths), documents=tokens.documents + offsets_of(lacking))


def _spans_of_documents(batch: Batch, tokens: Tokens, keep: Mask) -> tuple[dict[str, Any], Offsets, Ids]:
    spans: dict[str, Any]
    spans, rows = spans_of(tokens, keep)
    starts, ids = spans.pop("start"), tokens.ids
    if spans["length"].sum() < len(ids):
        ids = gather(ids, starts, spans["length"])
    return spans | {"source": batch[SOURCE].take(rows), "line": batch[LINE].take(rows)}, rows, ids


def _serialized(spans: dict[str, Any]) -> bytes:
    table, sink = pa.RecordBatch.from_pydict(spans), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=_COMPRESSED) as writer:
        writer.write_batch(table)
    return bytes(sink.getvalue().to_pybytes())
