"""What a packed row remembers of the documents in it, so that it can be written later and still be traced."""

from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import LINE, SOURCE, Batch, companion
from databundle.arrays.ids import Offsets, offsets_of, unnest
from databundle.layout.spans import Opens, Spans

_FACTS = ("length", "offset", "text_bytes", "last")


def pieces_of(spans: Spans, places: Batch, firsts: Offsets) -> pa.Array:
    """The companion `pieces`, from spans without padding, the place of each, and each row's first span."""
    facts = {name: pa.array(np.ascontiguousarray(spans[name])) for name in _FACTS}
    facts |= {"source": places[SOURCE].dictionary_decode(), "line": places[LINE]}
    return pa.LargeListArray.from_arrays(firsts, pa.StructArray.from_arrays(list(facts.values()), list(facts)))


def spans_of_pieces(batch: Batch, field: str, row_length: int) -> tuple[dict[str, Any], Offsets]:
    """Span columns for packed rows, with one more span where a row has padding, and the row of each span."""
    pieces, firsts = unnest(batch[companion(field, "pieces")])
    gaps = row_length - np.diff(offsets_of(pieces.field("length"))[firsts])
    ends = firsts[1:][gaps > 0]
    columns: dict[str, Any] = {name: np.insert(np.asarray(pieces.field(name)), ends, 0) for name in _FACTS}
    columns["padding"] = np.insert(np.zeros(len(pieces), bool), ends, True)
    columns["length"][columns["padding"]] = gaps[gaps > 0]
    numbers = np.insert(np.arange(len(pieces)), ends, ends - 1)
    rows = np.repeat(np.arange(len(batch)), np.diff(firsts))[numbers]
    columns["opens"] = np.where(np.diff(rows, prepend=-1), Opens.DOCUMENT, Opens.NOTHING).astype(np.int8)
    places = {"source": pieces.field("source").dictionary_encode(), "line": pieces.field("line")}
    return columns | {name: column.take(numbers) for name, column in places.items()}, rows
