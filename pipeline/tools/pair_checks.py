"""The checks on one pair. Each streams, and raises an error that names the document."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from databundle.arrays.ids import Ids, Offsets, offsets_of
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError
from databundle.base.settings import batch_bytes
from databundle.base.storage import FileRecord
from databundle.formats.shard import ENTRIES, Shard, fault
from databundle.layout.spans import id_sums
from databundle.store.manifest import Promises
from databundle.tools.stored_run import StoredPair


def document_batches(dataset: Shard, first: int = 0, stop: int | None = None) -> Iterator[tuple[int, Offsets]]:
    """Batches of whole documents: the number of the first, and the token offsets of their edges."""
    stop = dataset.num_documents if stop is None else stop
    for start in range(first, stop, ENTRIES):
        edges = dataset.document_starts(np.arange(start, min(start + ENTRIES, stop) + 1))
        cuts = [0, *(np.flatnonzero(np.diff(edges[:-1] // batch_bytes())) + 1).tolist(), len(edges) - 1]
        yield from ((start + low, edges[low : high + 1]) for low, high in pairwise(cuts))


def check_ids(dataset: Shard, vocab_size: int) -> None:
    for start in range(0, dataset.num_tokens, batch_bytes()):
        ids = dataset.tokens(start, min(start + batch_bytes(), dataset.num_tokens))
        if int(ids.max()) >= vocab_size or ids.min() < 0:
            at = int(np.argmax((ids.astype(np.int64) >= vocab_size) | (ids < 0)))
            problem = f"the id {ids[at]} at token offset {start + at:,} is outside the vocabulary of {vocab_size:,}."
            raise fault(
                dataset, dataset.document_at(start + at), f"{problem} The file is damaged, or not this tokenizer's."
            )


class Located(NamedTuple):
    """Provenance rows, and where in the shard the ids of each begin."""

    rows: pa.RecordBatch
    starts: Offsets

    def column(self, name: str) -> Ids:
        return np.asarray(self.rows[name])


def locate_provenance(pair: StoredPair) -> Iterator[Located]:
    previous, filled = -1, 0
    for rows in pair.provenance():
        documents, sums = rows["document"].to_numpy(), offsets_of(rows["tokens"].to_numpy())
        within = sums[:-1] - sums[np.searchsorted(documents, documents)] + filled * (documents == previous)
        yield Located(rows, pair.dataset.document_starts(documents) + within)
        previous, filled = documents[-1], within[-1] + sums[-1] - sums[-2]


def check_eod(pair: StoredPair, eod_id: int, promises: Promises | None) -> None:
    dataset = pair.dataset
    for ids, origin, ends in _document_ends(pair, promises):
        if len(wrong := np.flatnonzero(ids[ends - 1] != eod_id)):
            end = int(ends[wrong[0]])
            problem = (
                f"it ends in the id {ids[end - 1]}, not in the EOD {eod_id}, at token offset {origin + end - 1:,}."
            )
            remedy = "The file is damaged." if promises else "Was it written without --append-eod?"
            raise fault(dataset, dataset.document_at(origin + end - 1), f"{problem} {remedy}")


def _document_ends(pair: StoredPair, promises: Promises | None) -> Iterator[tuple[Ids, int, Offsets]]:
    """A stretch of ids, its token offset, and where in it the source documents end."""
    if promises and promises["packed_length"]:
        for located in locate_provenance(pair):
            ends = (located.starts + located.column("tokens"))[located.column("last")]
            for group in filter(len, np.split(ends, np.flatnonzero(np.diff(ends // batch_bytes())) + 1)):
                origin = int(group[0]) - 1
                yield pair.dataset.tokens(origin, int(group[-1])), origin, group - origin
        return
    padded = promises and promises["pad_side"] == "right" and promises["pad_id"] != promises["eod_id"]
    for _, edges in document_batches(pair.dataset):
        origin = int(edges[0])
        ids, ends = pair.dataset.tokens(origin, int(edges[-1])), edges[1:][np.diff(edges) > 0] - origin
        if promises and padded:
            real = np.append(0, np.flatnonzero(ids != promises["pad_id"]) + 1)
            ends = np.maximum(real[np.searchsorted(real, ends, side="right") - 1], np.append(0, ends[:-1]) + 1)
        yield ids, origin, ends


def check_file(address: str, record: FileRecord) -> None:
    if not storage.exists(address):
        raise InputError(f"{redact(address)} is missing. Copy it again, or write the run again.")
    if storage.describe(address) != record:
        raise InputError(f"{redact(address)} does not have the manifest's checksum. Copy it again, or write it again.")


def check_index_files(pair: StoredPair) -> None:
    for address, record in list(pair.files.items())[1:]:
        check_file(address, record)


def check_data(pair: StoredPair) -> None:
    """The checksum of the ids; if it fails, the sums in the provenance tell where."""
    try:
        check_file(*next(iter(pair.files.items())))
    except InputError as error:
        for located in locate_provenance(pair):
            for row in range(0, len(located.starts), 1024):
                piece = slice(row, row + 1024)
                lengths = located.column("tokens")[piece]
                sums = id_sums(pair.dataset.gather(located.starts[piece], lengths), lengths)
                if len(wrong := np.flatnonzero(sums != located.column("id_sum")[piece])):
                    document = int(located.column("document")[row + wrong[0]])
                    raise fault(pair.dataset, document, f"its ids have changed. {error}") from None
        raise
