"""The types of a run's columns. Each batch notes its own among its counts, and all the shards get the one that fits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import pyarrow as pa

from databundle.arrays.batch import HIDDEN, Batch, Counts
from databundle.arrays.json_cells import CellType, common_type
from databundle.base.terminal import log
from databundle.formats.rows import IDS
from databundle.store.manifest import TEXT, Column


def noting_type(batch: Batch, field: str, found: CellType) -> Batch:
    stored = pa.schema([("long" * found.has_long_integers, found.kind)]).serialize()
    return batch.counted(stored.to_pybytes().hex(), 1, HIDDEN + field)


def schema_of_rows(columns: Sequence[Column], counts: Iterable[Counts]) -> pa.Schema:
    noted: dict[str, list[CellType]] = defaultdict(list)
    for owner, stored in dict.fromkeys(key for each in counts for key in each if key[0].startswith(HIDDEN)):
        (field,) = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(stored)))
        noted[owner.removeprefix(HIDDEN)].append(CellType(field.type, bool(field.name)))

    def kind(column: Column) -> pa.DataType:
        types = noted[column["field"]]
        if column.get("holds") == TEXT:  # Lists are noted, and a text among them becomes a list of one.
            return types[0].kind if types else pa.string()
        return common_type(types) if "holds" in column else IDS

    return pa.schema([(column["name"], kind(column)) for column in columns])


def fitted(schema: pa.Schema, earlier: pa.Schema, columns: Sequence[Column]) -> pa.Schema:
    """With the types of the shards that a run has already, where these hold the new values."""
    fields = list(schema)
    for number, column in enumerate(columns):
        old, new = earlier.field(number), fields[number]
        if old.type != new.type and common_type([CellType(old.type), CellType(new.type)]) == old.type:
            fields[number] = old
        elif old.type != new.type:
            log.warning(
                "%r has the type %s in the new shards, and %s in the first. For one type in all, pass --overwrite.",
                *(column["name"], new.type, old.type),
            )
    return pa.schema(fields)
