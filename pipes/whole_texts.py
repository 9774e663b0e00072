"""Documents as a model sees them: one text for each row, taken in pieces of a bounded size."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.batch import Batch
from databundle.arrays.conversations import holds_conversations
from databundle.arrays.ids import Ids
from databundle.arrays.ragged import Ragged, texts_of
from databundle.pipes.turn_texts import conversation_texts


def whole_texts(batch: Batch, field_name: str, *, with_system: bool = False) -> Ragged:
    """A list or a conversation becomes the lines of one text, and a missing value an empty text.

    A system prompt that many conversations share would outweigh what they say, so it is left out unless asked for.
    """
    if holds_conversations(batch.column(field_name)):
        return conversation_texts(batch, field_name, with_system=with_system)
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
