"""Existing Megatron shards as a bundle, with the field `input_ids`."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch, Source
from databundle.arrays.ids import offsets_of
from databundle.arrays.schema import IDS, Field
from databundle.arrays.tokens import Fate, Tokens
from databundle.base import storage
from databundle.base.addresses import is_remote, redact
from databundle.base.settings import partition_bytes
from databundle.base.storage import FileRecord
from databundle.formats.megatron_reader import IndexedDataset, check_index
from databundle.recipe.partition import Chunk, InputFile, Origin, Partition, changed
from databundle.recipe.recipe import Recipe
from databundle.store.manifest import NO_PROMISES
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import DataSet
from databundle.tools.pair_checks import check_file, document_batches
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


def load_shards(address: str) -> DataBundle:
    run = StoredRun.open(address)
    key = run.only_key()
    arguments = {"paths": redact(storage.absolute(address)), "format": "megatron"}
    bundle = DataBundle()
    for split in dict.fromkeys(pair.split for pair in run.pairs):
        pairs = [pair for pair in run.pairs if pair.split == split]
        states = {pair.address: _state(pair.address) for pair in pairs}
        partitions = tuple(partition for pair in pairs for partition in _partitions(pair, states[pair.address]))
        origin = Origin(tuple(map(_input_file, pairs)), arguments, check_files=partial(_check_unchanged, states))
        bundle.datasets[split] = DataSet(Recipe(partitions, {FIELD: _field(pairs[0])}, origin))
    if (vocabulary := run.vocabulary(key)) is not None:
        bundle.set_vocab(vocabulary, FIELD)
    return bundle


def _input_file(pair: StoredPair) -> InputFile:
    files = (pair.address + ".bin", pair.address + ".idx")
    size = pair.dataset.num_tokens * pair.dataset.dtype.itemsize
    return InputFile(redact(files[0]), size, "+".join(str(storage.modified(file)) for file in files))


def _state(pair: str) -> _State:
    return {file: (storage.size(file), storage.modified(file)) for file in (pair + ".bin", pair + ".idx")}


def _check_unchanged(states: dict[str, _State]) -> None:
    for pair, before in states.items():
        for file, now in _state(pair).items():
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


def _partitions(pair: StoredPair, state: _State) -> Iterator[Partition]:
    check_index(dataset := pair.indexed)
    if pair.record:
        check_file(pair.address + ".idx", pair.record["idx"])
    nested = bool((np.diff(dataset.document_indices) > 1).any())
    offsets = range(0, dataset.num_tokens, partition_bytes())
    edges = sorted({0, *map(dataset.document_at, offsets), dataset.num_documents})
    check = partial(_check_unchanged, {pair.address: state})
    return (
        _Documents(dataset, check, first, stop, nested, pair.record["bin"] if pair.record and not first else None)
        for first, stop in pairwise(edges)
    )


@dataclass
class _Documents(Partition, Chunk):
    """A range of documents: a partition, or once cut small enough, one of its chunks."""

    dataset: IndexedDataset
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
            check_file(self.dataset.path + ".bin", self.checksum)
        for first, edges in document_batches(self.dataset, self.first, self.stop):
            yield _Documents(self.dataset, self.check_unchanged, first, first + len(edges) - 1, self.nested)

    def read(self) -> Batch:
        self.check_unchanged()  # Reading a mapped file that has shrunk would kill the process.
        dataset, numbers = self.dataset, np.arange(self.first, self.stop + 1)
        sequences = dataset.document_indices[numbers]
        offsets, documents = dataset.document_starts(numbers) - self._start, None
        fates = np.where(np.diff(offsets), Fate.WRITE, Fate.HOLLOW).astype(np.int8)
        if self.nested:
            offsets = offsets_of(dataset.sequence_lengths[sequences[0] : sequences[-1]])
            documents = sequences - sequences[0]
        ids = np.array(dataset.tokens(self._start, self._end))
        self.check_unchanged()
        tokens = Tokens(ids, offsets, documents, fates, np.zeros(len(fates), np.int64))
        batch = tokens.store(Batch(pa.RecordBatch.from_pydict({FIELD: pa.nulls(len(fates))})), FIELD)
        return batch.with_places([Source(redact(dataset.path) + ".bin", unit="row")], 0, numbers[1:])
