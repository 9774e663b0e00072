"""The types of a run's columns. Each batch notes its own among its counts, and all the shards get the one that fits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import pyarrow as pa

from databundle.arrays.batch import HIDDEN, Batch, Counts
from databundle.arrays.json_cells import CellType, common_type
from databundle.base.terminal import log
from databundle.formats.rows import IDS
from databundle.store.manifest import Column

_TYPE_OF = HIDDEN + "type of "  # Other steps have hidden counts too.


def noting_type(batch: Batch, field: str, found: CellType) -> Batch:
    stored = pa.schema([("long" * found.has_long_integers, found.kind)]).serialize()
    return batch.counted(stored.to_pybytes().hex(), 1, _TYPE_OF + field)


def schema_of_rows(columns: Sequence[Column], counts: Iterable[Counts], earlier: pa.Schema | None) -> pa.Schema:
    """`earlier` is that of the shards that the run has already. Its types stay where they hold the new values."""
    noted: dict[str, list[CellType]] = defaultdict(list)
    for owner, stored in dict.fromkeys(key for each in counts for key in each if key[0].startswith(_TYPE_OF)):
        (field,) = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(stored)))
        noted[owner.removeprefix(_TYPE_OF)].append(CellType(field.type, bool(field.name)))

    def kind(column: Column) -> pa.DataType:
        if "holds" not in column:
            return IDS
        # Of text only lists are noted, and a lone text among them becomes a list of one.
        name, types = column["name"], noted[column["field"]]
        own, old = common_type(types), None if earlier is None else earlier.field(name).type
        if old is None or common_type([CellType(old), *types]) == old:
            return own if old is None else old
        log.warning("%r is %s in the new shards, and %s in the first. For one type, pass --overwrite.", name, own, old)
        return own

    return pa.schema([(column["name"], kind(column)) for column in columns])
