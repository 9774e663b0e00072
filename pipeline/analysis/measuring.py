"""The stage that runs every tokenizer over a batch, and keeps only the counts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
import xxhash

from databundle.analysis.cache import remembered
from databundle.analysis.round_trip import unchanged
from databundle.arrays.batch import HIDDEN, LINE, Batch
from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.ragged import Ragged, texts_of
from databundle.base.errors import RowError
from databundle.recipe.passes import Pass
from databundle.recipe.steps import Stage
from databundle.tokenizers import Tokenizer

# Each count grows with the text's size or with the number of documents, which is how a sample is scaled up.
BY_SIZE = ("bytes", "chars", "tokens", "unknown")
BY_NUMBER = ("documents", "texts", "unchanged", "filled documents", "filled texts")


class Texts(NamedTuple):
    """A field's texts, and where each document starts among them: one may be a list of several."""

    texts: Ragged
    documents: Offsets

    @classmethod
    def read(cls, batch: Batch, field: str) -> "Texts":
        texts, documents = texts_of(batch.column(field), field)
        return cls(Ragged.of_arrow(texts), np.arange(len(batch) + 1) if documents is None else documents)

    def digest(self) -> list[str]:
        return [
            xxhash.xxh3_128_hexdigest(part.data) for part in (self.texts.values, self.texts.offsets, self.documents)
        ]

    def documents_with(self, flags: Any) -> int:
        """How many documents have a text that is flagged."""
        return int(np.count_nonzero(np.diff(offsets_of(flags)[self.documents])))


def unknown_id(tokenizer: Tokenizer) -> int | None:
    """GPT-2 and its kin name their EOD as the unknown token, though no text is unknown to them."""
    return None if tokenizer.unk_id == tokenizer.eod_id else tokenizer.unk_id


@dataclass(frozen=True)
class _Measure(Stage):
    """Cached batch by batch, so that one reading both recognises the text and tokenizes what is new in it."""

    field: str
    tokenizers: Sequence[Tokenizer]
    special_strings: str
    drops_rows = True

    def __call__(self, batch: Batch) -> Batch:
        texts = Texts.read(batch, self.field)
        digest, counts = texts.digest(), batch.counts.copy()
        for number, tokenizer in enumerate(self.tokenizers if len(batch) else ()):
            key = [digest, tokenizer.fingerprint, tokenizer.versions, self.special_strings]
            for what, amount in remembered(key, partial(self._count, tokenizer, texts)).items():
                counts[f"{HIDDEN}{number}", what] = amount
        return replace(batch, rows=batch.rows.select([LINE])[:0], counts=counts)

    def _count(self, tokenizer: Tokenizer, field: Texts) -> dict[str, int]:
        texts, documents = field
        try:
            encoded = tokenizer.encode_batch(texts.strings(), special_strings=self.special_strings)
        except RowError as failure:
            raise RowError(int(np.searchsorted(documents, failure.row, side="right")) - 1, failure.error) from None
        ids, unknown = Ragged(encoded.ids, encoded.offsets), unknown_id(tokenizer)
        return {
            "bytes": len(texts.values),
            "chars": pc.sum(pc.utf8_length(texts.strings())).as_py() or 0,
            "tokens": len(ids.values),
            "unknown": 0 if unknown is None else int(np.count_nonzero(ids.values == unknown)),
            "documents": len(documents) - 1,
            "texts": len(texts),
            "unchanged": len(documents) - 1 - field.documents_with(~unchanged(tokenizer, texts, ids)),
            "filled documents": field.documents_with(ids.lengths > 0),
            "filled texts": int(np.count_nonzero(ids.lengths)),
        }


def measure(
    passes: Iterable[Pass],
    field: str,
    tokenizers: Sequence[Tokenizer],
    special_strings: str,
    workers: int | None,
    progress: Any,
) -> tuple[list[Counter[str]], int]:
    """Each tokenizer's counts, from one reading, and the number of bad records that were skipped."""
    totals: dict[str, Counter[str]] = {f"{HIDDEN}{number}": Counter() for number in range(len(tokenizers))}
    skipped = 0
    for each in passes:
        measuring = replace(each, stages=(*each.stages, _Measure(field, tokenizers, special_strings)))
        for batch in measuring.batches(workers, progress):
            skipped += len(batch.bad)
            for (owner, what), amount in batch.counts.items():
                if owner in totals:
                    totals[owner][what] += amount
    return list(totals.values()), skipped
