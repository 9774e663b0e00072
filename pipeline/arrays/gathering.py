"""Takes rows out of many batches."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import HIDDEN, SOURCE, Batch
from databundle.arrays.boxing import PICKLED, Shelf
from databundle.arrays.cells import joined
from databundle.arrays.ids import Offsets


def gathered(
    batches: Sequence[Batch], starts: Offsets, positions: Offsets, fields: Sequence[str], shelf: Shelf = PICKLED
) -> Batch:
    """Some rows of many batches, with their hidden columns. `starts` has the position of each batch's first row."""
    ascending, order = np.unique(positions, return_inverse=True)
    numbers, firsts = np.unique(np.searchsorted(starts, ascending, side="right") - 1, return_index=True)
    wanted = zip(numbers.tolist(), np.split(ascending, firsts[1:]), strict=True)
    parts = [Batch(batches[number].rows.take(places - starts[number])) for number, places in wanted]
    columns = {name: joined([part.column(name) for part in parts], shelf) for name in fields}
    for name in parts[0].rows.schema.names:
        if name.startswith(HIDDEN) and all(name in part for part in parts):
            if name == SOURCE:  # Every part would bring the whole dictionary of its batch.
                columns[name] = pa.concat_arrays([part[name].dictionary_decode() for part in parts]).dictionary_encode()
            else:
                columns[name] = joined([part[name] for part in parts], shelf)
    return Batch(pa.RecordBatch.from_pydict(columns).take(order))
