"""Drops documents that share most of their runs of words with an earlier one."""

from collections.abc import Iterable, Iterator
from numbers import Real

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from databundle.arrays.batch import Batch
from databundle.arrays.conversations import holds_conversations
from databundle.arrays.drops import Matches
from databundle.arrays.ids import Offsets
from databundle.arrays.ragged import Mask, Ragged, texts_of
from databundle.base.errors import UsageError
from databundle.base.terminal import counted, log
from databundle.pipes import shingles
from databundle.pipes.deduplicate import minhash
from databundle.pipes.deduplicate.clusters import clustered
from databundle.pipes.deduplicate.later import later_keys
from databundle.pipes.whole_texts import whole_texts
from databundle.recipe.keys import joined
from databundle.recipe.steps import Description, Records, Scan, StoredAs

REASON = "near duplicate"

_KEY = np.dtype([("hash", "<u8"), ("position", "<i8")])
_IDENTITY = ("hash",)
_LOWEST_THRESHOLD = 0.25
_SPACE = pa.scalar(" ", pa.large_string())


class NearCopies(Scan):
    """Documents that agree in a band of their MinHash signatures are linked, and the first of each cluster stays."""

    def __init__(self, fields: tuple[str, ...], threshold: float | None = None, num_proc: int | None = None) -> None:
        if threshold is not None and not (isinstance(threshold, Real) and _LOWEST_THRESHOLD <= threshold < 1):
            raise UsageError(
                f"The threshold is a similarity of at least {_LOWEST_THRESHOLD} and under 1, such as 0.8, "
                f"not {threshold!r}. For equal texts alone, use the method exact."
            )
        self.reads, self.num_proc = fields, num_proc
        self._threshold = None if threshold is None else float(threshold)
        self._banding = banding = minhash.Banding() if threshold is None else minhash.Banding.nearest(threshold)
        self._settings = {
            "bands": banding.bands,
            "rows": banding.rows,
            "words": minhash.WORDS,
            "word rule version": shingles.VERSION,
            "MinHash version": minhash.VERSION,
        }
        self.stored = StoredAs("near", self._settings, _IDENTITY)
        log.info(
            "Near duplicates: with %s of %d hashes, 50%% of the pairs at a similarity of %.2f are found, "
            "99%% at %.2f and 1%% at %.2f.",
            counted(banding.bands, "band"),
            banding.rows,
            *map(banding.similarity_at, (0.5, 0.99, 0.01)),
        )

    def keys(self, batch: Batch, positions: Offsets) -> Records:
        found = [np.zeros(0, _KEY)]
        for rows, signatures in minhash.signatures(self._texts(batch)):
            keys = np.empty((len(rows), self._banding.bands), _KEY)
            keys["hash"], keys["position"] = self._banding.hashes(signatures), positions[rows, None]
            found.append(keys.compress(_needed(keys).ravel()))
        return joined(found)

    def _texts(self, batch: Batch) -> Ragged:
        """The fields of a row, and the items of a list, as one text with spaces between."""
        columns = []
        for name in self.reads:
            if holds_conversations(batch.column(name)):
                columns.append(whole_texts(batch, name).strings())
                continue
            texts, documents = texts_of(batch.column(name), name)
            if documents is not None:
                texts = pc.binary_join(pa.LargeListArray.from_arrays(documents, texts), _SPACE)
            columns.append(texts)
        return Ragged.of_arrow(pc.binary_join_element_wise(*columns, _SPACE) if columns[1:] else columns[0])

    def reduce(self, keys: Records) -> Records:
        return later_keys(keys, _IDENTITY)

    def conclude(self, findings: Iterable[Records]) -> Iterator[Records]:
        return clustered(findings)

    def apply(self, batch: Batch, rows: Offsets, verdicts: Records, matches: Matches | None) -> Batch:
        return batch.dropping(np.isin(np.arange(len(batch)), rows), REASON, self.reads[0], matches)

    def describe(self) -> Description:
        field_name = list(self.reads) if self.reads[1:] else self.reads[0]
        arguments: dict[str, object] = {"methods": ["near"], "field_name": field_name}
        if self._threshold is not None:
            arguments["threshold"] = self._threshold
        return {"pipe": "Deduplicate", "arguments": arguments, "settings": self._settings}


def _needed(keys: Records) -> Mask:
    """A row whose bands all equal an earlier row's needs only one. They take turns, so that no bucket gets them all."""
    rows, bands = keys.shape
    needed = np.zeros(keys.shape, bool)
    needed[np.unique(keys["hash"].sum(axis=1), return_index=True)[1]] = True
    needed[np.arange(rows), keys["position"][:, 0] % bands] = True
    return needed
