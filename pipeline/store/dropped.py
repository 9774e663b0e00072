"""The list of a run's dropped documents: a Parquet file with a row for each, and its totals in the manifest."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NotRequired, TypedDict

import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.batch import Source
from databundle.arrays.drops import CONTAMINATED
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError

DROPPED_LIST = "dropped.parquet"
ROWS_PER_GROUP = 1 << 18
UNLISTED_BECAUSE = "an earlier release dropped them, or they were dropped from rows that were saved or had no place"

_VERSION = 1
_NAME = pa.dictionary(pa.int32(), pa.string())
_PLACE = pa.struct([("file", pa.string()), ("member", pa.string()), ("unit", pa.string()), ("line", pa.int64())])
MATCH = [f"match_{name}" for name in _PLACE.names]
SCHEMA = pa.schema(
    [
        ("reason", _NAME),
        ("file", _NAME),
        ("member", _NAME),
        ("unit", _NAME),
        ("line", pa.int64()),
        ("text_bytes", pa.int64()),
        ("tokens", pa.int64()),
        ("match_file", _NAME),
        ("match_member", _NAME),
        ("match_unit", _NAME),
        ("match_line", pa.int64()),
        ("also_matched", pa.list_(pa.field("element", _PLACE))),
    ],
    metadata={"format": "databundle-dropped", "version": str(_VERSION)},
)


class Loss(TypedDict):
    """What was dropped for one reason. The sizes are those of the listed documents."""

    listed: int
    text_bytes: int
    tokens: int
    unlisted: NotRequired[int]
    first_group: NotRequired[int]  # The first row group that has any.
    field: NotRequired[str]
    items_hit: NotRequired[int]  # How many items of benchmarks they matched.


def no_loss() -> Loss:
    return {"listed": 0, "text_bytes": 0, "tokens": 0}


def documents_in(loss: Loss) -> int:
    return loss["listed"] + loss.get("unlisted", 0)


def add_up(losses: dict[str, Loss], rows: pa.Table) -> list[str]:
    """Add some rows of a list to the totals. Returns their reasons."""
    sums = [([], "count_all"), ("text_bytes", "sum"), ("tokens", "sum")]
    found = rows.unify_dictionaries().group_by("reason", use_threads=False).aggregate(sums).to_pylist()
    for each in found:
        loss = losses.setdefault(each["reason"], no_loss())
        loss["listed"] += each["count_all"]
        loss["text_bytes"] += each["text_bytes_sum"]
        loss["tokens"] += each["tokens_sum"]
    return [each["reason"] for each in found]


def count_hits(rows: pa.Table) -> Counter[tuple[Source, int]]:
    """For each item of a benchmark, the documents among some rows of a list that share words with it."""
    rows = rows.select(["reason", *MATCH, "also_matched"]).filter(pc.equal(rows["reason"], CONTAMINATED))
    hits: Counter[tuple[Source, int]] = Counter()
    if len(rows):
        firsts = rows.select(MATCH).drop_null().unify_dictionaries().rename_columns(_PLACE.names)
        for places in (firsts, pa.Table.from_struct_array(pc.list_flatten(rows["also_matched"]).combine_chunks())):
            for each in places.group_by(_PLACE.names, use_threads=False).aggregate([([], "count_all")]).to_pylist():
                hits[Source(each["file"], each["member"], each["unit"]), each["line"]] += each["count_all"]
    return hits


class ListWriter(contextlib.ExitStack):
    """The file is made only if it gets rows."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address
        self._losses: dict[str, Loss] = {}
        self._groups = 0
        self._items_hit: set[tuple[Source, int]] = set()

    def add_group(self, rows: pa.Table) -> None:
        if not self._groups:
            self._open()
        for reason in add_up(self._losses, rows):
            self._losses[reason].setdefault("first_group", self._groups)
            if reason == CONTAMINATED:
                self._items_hit.update(count_hits(rows))
                self._losses[reason]["items_hit"] = len(self._items_hit)
        self._writer.write_table(rows, row_group_size=len(rows))
        self._groups += 1

    def _open(self) -> None:
        import pyarrow.parquet

        paths = [*SCHEMA.names[:-1], *(f"also_matched.list.element.{part.name}" for part in _PLACE)]
        numbers = [path for path in paths if path.endswith(("line", "text_bytes", "tokens"))]
        self._sink = self.enter_context(storage.Sink(self._address))
        self._writer = pyarrow.parquet.ParquetWriter(
            self._sink,
            SCHEMA,
            compression="zstd",
            use_dictionary=[path for path in paths if path not in numbers],
            column_encoding=dict.fromkeys(numbers, "DELTA_BINARY_PACKED"),
            write_statistics=False,
        )
        # After a failure it would write its footer, to a closed file, when it is collected.
        self.callback(setattr, self._writer, "is_open", False)

    def finish(self, counted: Mapping[str, int]) -> tuple[dict[str, Loss], storage.FileRecord | None]:
        """The totals, in the order of `counted`, which has the documents that were dropped for each reason."""
        losses = {reason: self._losses.get(reason, no_loss()) for reason in counted}
        unlisted = Counter(counted) - Counter({reason: loss["listed"] for reason, loss in losses.items()})
        for reason, count in unlisted.items():
            losses[reason]["unlisted"] = count
        if not self._groups:
            return losses, None
        if unlisted:
            self._writer.add_key_value_metadata({"unlisted": json.dumps(unlisted)})
        self._writer.close()
        return losses, self._sink.close()


def read_list(address: str, first_group: int = 0, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """One row group after another."""
    import pyarrow.parquet

    try:
        with storage.reading(address) as file:
            parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)  # As for the provenance.
            if not parquet.schema_arrow.equals(SCHEMA) or parquet.schema_arrow.metadata[b"version"] != b"%d" % _VERSION:
                raise InputError(
                    f"{redact(address)} is damaged, or from a newer databundle. Copy it again, or upgrade."
                )
            for group in range(first_group, parquet.num_row_groups):
                yield parquet.read_row_group(group, columns, use_threads=False)
    except pa.ArrowException as error:
        raise InputError(redact(f"{address} is damaged ({error}). Copy it again, or write the run again.")) from error
