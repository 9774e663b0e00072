"""Tells one collection of rows in memory from another."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import xxhash

from databundle.arrays.batch import Batch
from databundle.arrays.cells import has_boxes, to_cells
from databundle.arrays.ids import is_list, offsets_of, unnest
from databundle.arrays.ragged import Ragged


def digest(batches: Iterable[Batch]) -> str:
    """A sum over the cells, so it is the same for any order or division of the rows, such as a random split."""
    total = 0
    for batch in batches:
        for name in batch.fields:
            seed = xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass"))
            total += sum(xxhash.xxh3_64_intdigest(cell, seed) for cell in _cell_bytes(batch[name]))
    return f"{total % 2**64:016x}"


def _cell_bytes(column: pa.Array) -> Iterator[bytes | memoryview]:
    """The text or the whole numbers of each cell. Other values are left out, as not all have a lasting form."""
    if has_boxes(column.type):
        return (ascii(_lasting(cell)).encode() for cell in to_cells(column))
    edges = np.arange(len(column) + 1)
    while is_list(column.type):
        column, offsets = unnest(column)
        edges = offsets[edges]
    if pa.types.is_integer(column.type):
        items = Ragged(column.fill_null(0).to_numpy().astype("<i8"), offsets_of(np.ones(len(column), np.int64)))
    elif column.type in (pa.string(), pa.large_string(), pa.string_view()):
        items = Ragged.of_arrow(column.cast(pa.large_string()).fill_null(""))
    else:
        return iter(())
    return (items.values.data[start:stop] for start, stop in pairwise(items.offsets[edges].tolist()))


def _lasting(cell: object) -> object:
    if isinstance(cell, np.ndarray | np.generic):
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        return list(map(_lasting, cell))
    return cell if isinstance(cell, str | int) else None
