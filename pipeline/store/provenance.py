"""The Parquet sidecar of a pair: one row for each run of ids that came from one source document."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Source
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError
from databundle.layout.spans import PADDING, Opens, Spans

_NAME = pa.dictionary(pa.int32(), pa.string())
SCHEMA = pa.schema(
    [
        ("document", pa.int64()),
        ("file", _NAME),
        ("member", _NAME),
        ("unit", _NAME),
        ("line", pa.int64()),
        ("offset", pa.int64()),
        ("tokens", pa.int64()),
        ("last", pa.bool_()),
        ("text_bytes", pa.int64()),
        ("id_sum", pa.uint32()),
    ],
    metadata={"format": "databundle-provenance", "version": "1"},
)
_ROWS_PER_GROUP = 1 << 17


def provenance_of(spans: Spans, sources: Mapping[int, str]) -> pa.RecordBatch:
    """The rows for a block of spans, with its first document numbered 0."""
    real = spans["file"] != PADDING
    documents = (np.cumsum(spans["opens"] >= Opens.DOCUMENT) - 1)[real]
    numbers, indexes = np.unique(spans["source"][real], return_inverse=True)
    names = zip(*(Source.from_key(sources[number]) for number in numbers.tolist()), strict=True)
    places = [pa.array(column, pa.string()).dictionary_encode().take(indexes) for column in names]
    facts = [spans[name][real] for name in ("line", "offset", "length", "last", "text_bytes", "id_sum")]
    return pa.RecordBatch.from_arrays([documents, *places, *facts], schema=SCHEMA)


class ProvenanceWriter:
    def __init__(self, sink: storage.Sink) -> None:
        import pyarrow.parquet

        counters = ("document", "line", "offset", "tokens", "text_bytes")
        self._writer = pyarrow.parquet.ParquetWriter(
            sink,
            SCHEMA,
            compression="zstd",
            use_dictionary=["file", "member", "unit"],
            column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED"),
            write_statistics=["document"],
        )
        self._pending = SCHEMA.empty_table()

    def add(self, rows: pa.RecordBatch, first_document: int) -> None:
        rows = rows.set_column(0, "document", pa.array(rows["document"].to_numpy() + first_document))
        self._pending = pa.concat_tables([self._pending, pa.Table.from_batches([rows], SCHEMA)])
        while len(self._pending) >= _ROWS_PER_GROUP:
            self._flush()

    def _flush(self) -> None:
        self._writer.write_table(self._pending[:_ROWS_PER_GROUP].unify_dictionaries().combine_chunks())
        self._pending = self._pending[_ROWS_PER_GROUP:]

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def abandon(self) -> None:
        self._writer.is_open = False  # Or it would write its footer, to a closed file, when it is collected.


def read_provenance(address: str, document: int | None = None) -> Iterator[pa.RecordBatch]:
    """All the rows in order, or those of one document."""
    try:
        yield from _read(address, document)
    except pa.ArrowException as error:
        raise InputError(redact(f"{address} is damaged ({error}). Copy it again, or write the run again.")) from error


def _read(address: str, document: int | None) -> Iterator[pa.RecordBatch]:
    import pyarrow.parquet

    with storage.reading(address) as file:
        # Arrow's threads for reading ahead abort the process if they let go of a Python file while it exits.
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        for group in range(parquet.num_row_groups):
            described = parquet.metadata.row_group(group)
            if not described.num_rows:
                continue
            bounds = described.column(0).statistics
            if document is None or bounds.min <= document <= bounds.max:
                for rows in parquet.read_row_group(group, use_threads=False).to_batches():
                    yield rows if document is None else rows.filter(rows["document"].to_numpy() == document)
