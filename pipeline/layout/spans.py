"""Spans: runs of ids that lie somewhere in a token file, and the place that each takes in the output.

A plan is a stream of blocks of spans. It is made from lengths alone, and no id moves until `fetch` is called.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Ids, Offsets, offsets_of
from databundle.arrays.tokens import Fate, Tokens
from databundle.base.settings import batch_bytes
from databundle.layout.token_file import gather

Spans = npt.NDArray[np.void]

SPAN = np.dtype(
    [
        ("start", "i8"),  # In its token file.
        ("length", "i8"),
        ("line", "i8"),
        ("offset", "i8"),  # In the document that it came from.
        ("text_bytes", "i8"),  # Of that document, on its first span only.
        ("file", "i4"),
        ("source", "i4"),
        ("id_sum", "u4"),
        ("side", "i1"),
        ("opens", "i1"),
        ("last", "?"),  # Whether it ends the document that it came from.
    ],
    align=True,
)
PADDING = -1  # The `file` of a span of padding.


class Opens(IntEnum):
    """What begins with a span. From DOCUMENT on, each stands for one row."""

    NOTHING = 0
    SEQUENCE = 1
    DOCUMENT = 2
    HOLLOW_DOCUMENT = 3
    DROPPED_DOCUMENT = 4  # Kept until after the shuffle, so that the order does not depend on when it is dropped.


def row_starts(spans: Spans) -> Offsets:
    return np.flatnonzero(spans["opens"] >= Opens.DOCUMENT)


def opens_sequence(spans: Spans) -> npt.NDArray[np.bool_]:
    opens = spans["opens"]
    return np.asarray((opens == Opens.SEQUENCE) | (opens == Opens.DOCUMENT))


def spans_of(tokens: Tokens, keep: npt.ArrayLike = False) -> tuple[dict[str, npt.NDArray[Any]], Offsets]:
    """Span columns for a batch, and the row of each span: one for each sequence, or for each row that has none.

    The rows where `keep` is true are written even if they are empty.
    """
    row_offsets, keep = tokens.row_offsets, np.broadcast_to(keep, len(tokens.fates))
    fates = np.where(keep, Fate.WRITE, tokens.fates)
    written = fates == Fate.WRITE
    rows, starts, lengths = np.arange(len(fates)), row_offsets[:-1], np.diff(row_offsets) * written
    if tokens.documents is not None:
        owners = np.repeat(rows, np.diff(tokens.documents))
        kept = written[owners] & ((np.diff(tokens.offsets) > 0) | keep[owners])
        order = np.argsort(rows := np.append(owners[kept], rows[~written]), kind="stable")
        rows = rows[order]
        starts = np.append(tokens.offsets[:-1][kept], starts[~written])[order]
        lengths = np.append(np.diff(tokens.offsets)[kept], lengths[~written])[order]
    first = np.diff(rows, prepend=-1) > 0
    by_fate = np.array([Opens.DOCUMENT, Opens.DROPPED_DOCUMENT, Opens.HOLLOW_DOCUMENT], np.int8)
    columns = {
        "start": starts,
        "length": lengths,
        "offset": starts - row_offsets[rows],
        "text_bytes": tokens.text_bytes[rows] * first,
        "opens": np.where(first, by_fate[fates[rows]], np.int8(Opens.SEQUENCE)),
        "last": np.diff(rows, append=len(fates)) > 0,
    }
    return columns, rows


def id_sums(ids: Ids, lengths: Offsets) -> npt.NDArray[np.uint32]:
    """Each run's sum, wrapped in the dtype of the ids: nearly free, and enough to tell where the damage is."""
    sums = np.zeros(len(lengths), np.uint32)
    if len(ids):
        sums[lengths > 0] = np.add.reduceat(ids, offsets_of(lengths)[:-1][lengths > 0], dtype=ids.dtype)
    return sums


def make_spans(count: int, **columns: Any) -> Spans:
    spans = np.zeros(count, SPAN)
    for name, values in columns.items():
        spans[name] = values
    return spans


def joined_spans(blocks: Sequence[Spans]) -> Spans:
    """As bytes, like `take` and `compress`. NumPy's concatenation and indexing would copy field by field."""
    return np.concatenate([np.ascontiguousarray(block).view(np.uint8) for block in blocks]).view(SPAN)


def batch_sized(spans: Spans, starts: Offsets) -> Iterator[Spans]:
    """Cut a block, only at `starts`, into pieces whose ids fit comfortably in memory."""
    batch_numbers = offsets_of(spans["length"])[starts] // batch_bytes()
    yield from filter(len, np.split(spans, starts[np.flatnonzero(np.diff(batch_numbers)) + 1]))


def fetch(spans: Spans, read: Callable[[int, Offsets, Offsets], Ids], dtype: np.dtype[Any], pad_id: int) -> Ids:
    """The ids of the spans, in order. `read(file, starts, lengths)` is called once for each file."""
    spans = spans.compress(spans["length"] > 0)
    order = np.argsort(spans["file"], kind="stable")
    lengths = spans["length"][order]
    pools = [
        np.full(group["length"].sum(), pad_id, dtype)
        if group["file"][0] == PADDING
        else read(int(group["file"][0]), group["start"], group["length"])
        for group in np.split(spans.take(order), np.flatnonzero(np.diff(spans["file"][order])) + 1)
        if len(group)
    ]
    if len(pools) <= 1:
        return pools[0] if pools else np.zeros(0, dtype)
    starts = np.empty(len(spans), np.int64)
    starts[order] = offsets_of(lengths)[:-1]
    return gather(np.concatenate(pools), starts, spans["length"])
