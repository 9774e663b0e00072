"""Documents as a model sees them: one text for each row, taken in pieces of a bounded size."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.batch import Batch
from databundle.arrays.ids import Ids
from databundle.arrays.ragged import Ragged, texts_of


def whole_texts(batch: Batch, field_name: str) -> Ragged:
    """A list becomes the lines of one text, and a missing value an empty text."""
    texts, documents = texts_of(batch.column(field_name), field_name)
    if documents is not None:
        texts = pc.binary_join(pa.LargeListArray.from_arrays(documents, texts), pa.scalar("\n", pa.large_string()))
    return Ragged.of_arrow(texts)


def pieces(text: Ids, size: int) -> Iterator[bytes]:
    """UTF-8 of at most `size` bytes each, cut between characters."""
    start = 0
    while start < len(text):
        stop = start + size
        while stop < len(text) and text[stop] & 0xC0 == 0x80:
            stop -= 1
        yield text[start:stop].tobytes()
        start = stop
