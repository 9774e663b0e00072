"""A table of rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from databundle.batch import Batch
from databundle.cells import to_cells, to_column
from databundle.stream import Stream


class DataSet:
    def __init__(self, data: Mapping[str, Sequence[Any]] | Stream | None = None) -> None:
        if isinstance(data, Stream):
            self._stream = data
        elif data:
            columns = {name: to_column(cells) for name, cells in data.items()}
            self._stream = Stream.of([Batch(pa.RecordBatch.from_pydict(columns))])
        else:
            self._stream = Stream.of([])

    def __len__(self) -> int:
        return self._stream.count_rows()

    def __getitem__(self, name: str) -> list[Any]:
        return [cell for batch in self._stream.batches() for cell in to_cells(batch[name])]

    def has_field(self, field_name: str) -> bool:
        return field_name in self._stream.fields()


def stream_of(dataset: DataSet) -> Stream:
    """For the package's own pipes and writers: the lazy core of a dataset."""
    return dataset._stream


def set_stream(dataset: DataSet, stream: Stream) -> None:
    dataset._stream = stream
