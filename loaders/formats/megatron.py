"""Existing shards of ids, Megatron's or flat ones, as a bundle, with the field `input_ids`."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch, Source
from databundle.arrays.ids import offsets_of
from databundle.arrays.schema import IDS, Field
from databundle.arrays.tokens import Fate, Tokens
from databundle.base import storage
from databundle.base.addresses import is_remote, redact
from databundle.base.errors import UsageError
from databundle.base.settings import partition_bytes
from databundle.base.storage import FileRecord
from databundle.formats.flat import FlatWriter
from databundle.formats.megatron_reader import IndexedDataset
from databundle.formats.shard import Shard
from databundle.recipe.partition import Chunk, InputFile, Origin, Partition, changed
from databundle.recipe.recipe import Recipe
from databundle.store.manifest import NO_PROMISES
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import DataSet
from databundle.tools.pair_checks import check_file, check_index_files, document_batches
from databundle.tools.stored_run import StoredPair, StoredRun

FIELD = "input_ids"

_State = dict[str, tuple[int | None, float | None]]  # The size and time of each file of a pair.


def is_shards(address: str) -> bool:
    """A .bin or .idx with its partner, or a name that is no file or folder itself but begins those of shards."""
    if address.endswith((".bin", ".idx")):
        return storage.exists(address[:-4] + ".idx")
    if address.startswith(("http:", "https:", "hf:")) or (not is_remote(address) and os.path.exists(address)):
        return False
    return any(storage.exists(address + ending) for ending in (".meta/manifest.json", ".idx", "_text_document.idx"))


def files_of_text(address: str) -> dict[str, list[str]] | None:
    """If this is the prefix of a run that wrote text, its files by split."""
    if not (is_shards(address) and (run := StoredRun.open(address)).holds_text):
        return None
    splits: dict[str, list[str]] = {}
    for pair in run.pairs:
        splits.setdefault(pair.split, []).extend(_files(pair))
    return splits


def load_shards(address: str, limit: int | None = None) -> DataBundle:
    run = StoredRun.open(address).without_labels()
    if run.needs_labels:
        raise UsageError(f"{redact(address)} would be read without its labels. Start again from the conversations.")
    key = run.only_key()
    arguments: dict[str, Any] = {"paths": redact(storage.absolute(address)), "format": "megatron"}
    if limit is not None:
        arguments["limit"] = limit
    bundle = DataBundle()
    for split in dict.fromkeys(pair.split for pair in run.pairs):
        taken = list(_first_documents([pair for pair in run.pairs if pair.split == split], limit))
        pairs = [pair for pair, _ in taken]
        partitions = tuple(partition for pair, count in taken for partition in _partitions(pair, count))
        check = partial(_check_unchanged, _state(file for pair in pairs for file in _files(pair)))
        origin = Origin(tuple(map(_input_file, pairs)), arguments, check_files=check)
        bundle.datasets[split] = DataSet(Recipe(partitions, {FIELD: _field(pairs[0])}, origin))
    if (vocabulary := run.vocabulary(key)) is not None:
        bundle.set_vocab(vocabulary, FIELD)
    return bundle


def _first_documents(pairs: Sequence[StoredPair], limit: int | None) -> Iterator[tuple[StoredPair, int]]:
    """The pairs that are needed, each with how many documents to take from it."""
    left = sys.maxsize if limit is None else limit
    for pair in pairs:
        yield pair, min(pair.dataset.num_documents, left)
        if (left := left - pair.dataset.num_documents) <= 0:
            return


def _files(pair: StoredPair) -> list[str]:
    """With that of the ids first."""
    return [pair.address + extension for extension in pair.writer.extensions]


def _input_file(pair: StoredPair) -> InputFile:
    files, size = _files(pair), pair.dataset.num_tokens * pair.dataset.dtype.itemsize
    return InputFile(redact(files[0]), size, "+".join(str(storage.modified(file)) for file in files))


def _state(files: Iterable[str]) -> _State:
    return {file: (storage.size(file), storage.modified(file)) for file in files}


def _check_unchanged(before: _State) -> None:
    for file, now in _state(before).items():
        if now != before[file]:
            raise changed(redact(file))


def _field(pair: StoredPair) -> Field:
    promises = pair.record["promises"] if pair.record else NO_PROMISES
    if promises["packed_length"]:
        return Field(IDS, pair.key, pad=promises["pad_id"])
    head, tail, eod = tuple(promises["head_ids"]), tuple(promises["tail_ids"]), promises["eod_id"]
    appended = eod is not None and tail[-1:] != (eod,)
    return Field(
        IDS,
        pair.key,
        head=head,
        tail=tail,
        eod=eod,
        eod_appended=appended,
        pad=promises["pad_id"],
        pad_side=promises["pad_side"] or "right",
    )


def _partitions(pair: StoredPair, count: int) -> Iterator[Partition]:
    """For the first `count` documents."""
    check = partial(_check_unchanged, _state(files := _files(pair)))
    dataset = pair.dataset if isinstance(pair.writer, FlatWriter) else pair.indexed
    pair.check_structure()
    check_index_files(pair)
    if pair.record and pair.provenance_file and isinstance(pair.writer, FlatWriter):  # It says where documents end.
        check_file(pair.provenance_file, pair.record["provenance"])
    nested = isinstance(dataset, IndexedDataset) and bool((np.diff(dataset.document_indices) > 1).any())
    offsets = range(0, int(dataset.document_starts([count])[0]), partition_bytes())
    edges = sorted({0, *map(dataset.document_at, offsets), count})
    checksum = pair.files.get(files[0]) if count == dataset.num_documents else None
    return (
        _Documents(dataset, files[0], check, first, stop, nested, None if first else checksum)
        for first, stop in pairwise(edges)
    )


@dataclass
class _Documents(Partition, Chunk):
    """A range of documents: a partition, or once cut small enough, one of its chunks."""

    dataset: Shard
    file: str
    check_unchanged: Callable[[], None]
    first: int
    stop: int
    nested: bool
    checksum: FileRecord | None = None  # The first partition checks the whole file, or damage would pass unseen.

    def __post_init__(self) -> None:
        self._start, self._end = self.dataset.document_starts([self.first, self.stop]).tolist()
        self.stored_bytes = self.nbytes = (self._end - self._start) * self.dataset.dtype.itemsize
        self.row_count = self.stop - self.first
        self.slow_to_start = bool(self.checksum) and self.dataset.num_tokens > partition_bytes()

    def chunks(self) -> Iterator[Chunk]:
        self.check_unchanged()
        if self.checksum:
            check_file(self.file, self.checksum)
        for first, edges in document_batches(self.dataset, self.first, self.stop):
            yield _Documents(self.dataset, self.file, self.check_unchanged, first, first + len(edges) - 1, self.nested)

    def read(self) -> Batch:
        self.check_unchanged()  # Reading a mapped file that has shrunk would kill the process.
        dataset, numbers = self.dataset, np.arange(self.first, self.stop + 1)
        offsets, documents = dataset.document_starts(numbers) - self._start, None
        fates = np.where(np.diff(offsets), Fate.WRITE, Fate.HOLLOW).astype(np.int8)
        if self.nested and isinstance(dataset, IndexedDataset):
            sequences = dataset.document_indices[numbers]
            offsets = offsets_of(dataset.sequence_lengths[sequences[0] : sequences[-1]])
            documents = sequences - sequences[0]
        ids = np.array(dataset.tokens(self._start, self._end))
        self.check_unchanged()
        tokens = Tokens(ids, offsets, documents, fates, np.zeros(len(fates), np.int64))
        batch = tokens.store(Batch(pa.RecordBatch.from_pydict({FIELD: pa.nulls(len(fates))})), FIELD)
        return batch.with_places([Source(redact(self.file), unit="row")], 0, numbers[1:])
