"""Finds documents with the same bytes, by a hash of 128 bits."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import xxhash

from databundle.arrays.batch import Batch
from databundle.arrays.conversations import conversations_of, holds_conversations
from databundle.arrays.drops import Matches
from databundle.arrays.ids import Offsets
from databundle.arrays.ragged import Ragged, texts_of
from databundle.pipes.deduplicate.later import later_keys
from databundle.pipes.turn_texts import spelled
from databundle.recipe.steps import Records, Scan, StoredAs

_KEY = np.dtype([("hash", "<u8"), ("rest", "<u8"), ("position", "<i8")])
_IDENTITY = ("hash", "rest")
_DIGEST_BYTES = 16
_CHEAP_TO_COPY = 1024  # Slicing bytes is quicker than slicing a view, for short texts.


class ExactCopies(Scan):
    """Several fields count as one document. Empty documents are left for the writer to count."""

    def __init__(self, fields: tuple[str, ...], num_proc: int | None) -> None:
        self.reads = fields
        self.num_proc = num_proc
        self.stored = StoredAs("exact", {"hash": "xxh3-128", "number of fields": len(fields)}, _IDENTITY)

    def keys(self, batch: Batch, positions: Offsets) -> Records:
        digests, sizes = zip(*(_of_field(batch, name) for name in self.reads), strict=True)
        joined = np.hstack(digests)
        if len(digests) > 1:
            joined = _digests(joined.ravel(), np.arange(len(batch) + 1) * joined.shape[1])
        keys = np.empty(len(batch), _KEY)
        keys["hash"], keys["rest"] = joined.view("<u8").T
        keys["position"] = positions
        return keys.compress(sum(sizes) > 0)

    def reduce(self, keys: Records) -> Records:
        return later_keys(keys, _IDENTITY)

    def apply(self, batch: Batch, rows: Offsets, verdicts: Records, matches: Matches | None) -> Batch:
        mask = np.zeros(len(batch), bool)
        mask[rows] = True
        return batch.dropping(mask, "exact duplicate", self.reads[0], matches)

    def describe(self) -> Mapping[str, Any]:
        field_name = self.reads[0] if len(self.reads) == 1 else list(self.reads)
        return {"pipe": "Deduplicate", "arguments": {"methods": ["exact"], "field_name": field_name}}


def _of_field(batch: Batch, name: str) -> tuple[npt.NDArray[np.uint8], Offsets]:
    """Each row's digest and size. That of a list is the digest of its items' digests, so where they end counts."""
    if holds_conversations(batch.column(name)):
        whole = Ragged.of_texts(spelled(conversations_of(batch, name), sort_keys=True), "surrogatepass")
        return _digests(whole.values, whole.offsets), whole.lengths
    column, documents = texts_of(batch.column(name), name)
    texts = Ragged.of_arrow(column)
    digests = _digests(texts.values, texts.offsets)
    if documents is None:
        return digests, np.diff(texts.offsets)
    return _digests(digests.ravel(), documents * _DIGEST_BYTES), np.diff(texts.offsets[documents])


def _digests(data: npt.NDArray[np.uint8], offsets: Offsets) -> npt.NDArray[np.uint8]:
    """No Python code runs for a row: `map` joins the slicing to the hashing."""
    whole: Any = data.tobytes() if len(data) < _CHEAP_TO_COPY * len(offsets) else data.data
    edges = offsets.tolist()
    pieces: Iterable[bytes] = map(whole.__getitem__, map(slice, edges, edges[1:]))
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, pieces)), np.uint8).reshape(-1, _DIGEST_BYTES)
