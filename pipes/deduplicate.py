"""Drops the later copies of a document."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from databundle.arrays.batch import Batch
from databundle.arrays.ids import Offsets
from databundle.arrays.ragged import Ragged, texts_of
from databundle.pipes.pipe import Pipe, scan_splits
from databundle.recipe.steps import Records, Scan
from databundle.tables.bundle import DataBundle
from databundle.tokenizers.tokenizer import check_choice

_KEY = np.dtype([("hash", "<u8"), ("rest", "<u8"), ("position", "<i8")])


class Deduplicate(Pipe):
    """Keeps the first copy of each text. Between splits, a held-out split keeps its copy and train loses it."""

    def __init__(self, method: str = "exact", *, field_name: str = "text", num_proc: int | None = None) -> None:
        check_choice("method", method, ("exact",))
        self._scan = _ExactCopies(field_name, num_proc)

    def process(self, data_bundle: DataBundle) -> DataBundle:
        return scan_splits(data_bundle, self._scan.reads[0], self._scan)

    def __repr__(self) -> str:
        return "Deduplicate('exact')"


class _ExactCopies(Scan):
    """By a hash of 128 bits. Empty documents are left for the writer to count."""

    def __init__(self, field_name: str, num_proc: int | None) -> None:
        self.reads = (field_name,)
        self.num_proc = num_proc

    def keys(self, batch: Batch, positions: Offsets) -> Records:
        column, documents = texts_of(batch[self.reads[0]], self.reads[0])
        texts = Ragged.of_arrow(column)
        edges = texts.offsets if documents is None else texts.offsets[documents]
        data, digests = texts.values.data, []
        for row, (start, stop) in enumerate(pairwise(edges.tolist())):
            # Where the items of a list end is part of the document.
            ends = b"" if documents is None else (texts.offsets[documents[row] + 1 : documents[row + 1]] - start).data
            digests.append(xxhash.xxh3_128_digest(data[start:stop], xxhash.xxh3_64_intdigest(ends) if ends else 0))
        keys = np.empty(len(batch), _KEY)
        keys["hash"], keys["rest"] = np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2).T
        keys["position"] = positions
        return keys[np.diff(edges) > 0]

    def reduce(self, keys: Records) -> Records:
        keys = keys[np.lexsort((keys["rest"], keys["hash"]))]
        later = keys[1:][(keys["hash"][1:] == keys["hash"][:-1]) & (keys["rest"][1:] == keys["rest"][:-1])]
        return np.asarray(later["position"].astype([("position", "<i8")]))

    def apply(self, batch: Batch, rows: Offsets, verdicts: Records) -> Batch:
        return batch.dropping(np.isin(np.arange(len(batch)), rows), "exact duplicate", self.reads[0])

    def describe(self) -> Mapping[str, Any]:
        return {"pipe": "Deduplicate", "arguments": {"method": "exact", "field_name": self.reads[0]}}
