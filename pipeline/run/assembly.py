"""Writes one pair and its provenance, under temporary names, from a plan."""

import contextlib
import functools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from databundle.arrays.ids import Ids, Offsets, offsets_of
from databundle.base.settings import batch_bytes
from databundle.base.storage import BLOCK_BYTES, Checksum, FileRecord, Sink, explained, give_back_pages, size
from databundle.execution.executor import Executor, Lane
from databundle.execution.local import InCaller
from databundle.formats.outline import Outline
from databundle.formats.writer import Writer
from databundle.layout.plan import kept
from databundle.layout.spans import PADDING, Spans, batch_sized, fetch, id_sums, opens_sequence, row_starts
from databundle.layout.token_file import TokenFile
from databundle.run.parts import damaged
from databundle.store.commit import Staged
from databundle.store.manifest import Pair, Promises, file_entries
from databundle.store.provenance import ProvenanceWriter, provenance_of

_MAPPED_FILES = 256  # The system limits a process's mappings.
_CACHED_BYTES = 1 << 20  # A block that stays in the processor's cache while it is hashed twice.


class Label(NamedTuple):
    """What is known of a pair before it is written."""

    name: str
    split: str
    key: str
    dtype: np.dtype[Any]
    promises: Promises
    writer: Writer
    tokenizer: str | None = None  # As other programs know it.


class PairWriter(contextlib.ExitStack):
    """With `ready`, the file of ids exists already, and only the index and the provenance are written."""

    def __init__(
        self, folder: str, label: Label, ready: tuple[str, FileRecord] | None = None, lane: Lane[Any] | None = None
    ) -> None:
        super().__init__()
        self._label = label
        self._ready = ready
        self._stem = f"{folder}/{uuid.uuid4().hex}"  # A worker that is thought dead may still be writing its own.
        outline = Outline(label.dtype, self._stem + ".provenance", label.tokenizer, label.promises["packed_length"])
        self._outline = self.enter_context(outline)
        self._padding = self._text_bytes = 0
        self._data = None if ready else self.enter_context(Sink(self._stem + ".tokens", porter=lane))
        self._sidecar = self.enter_context(Sink(self._outline.provenance))
        self._provenance = ProvenanceWriter(self._sidecar)
        self.callback(self._provenance.abandon)

    @property
    def documents(self) -> int:
        return self._outline.documents

    def add_ids(self, ids: Ids | bytes) -> None:
        assert self._data
        self._data.write(ids)
        self._data.uncache()

    def add_index(self, lengths: npt.NDArray[Any], document_starts: npt.NDArray[Any], padding: int = 0) -> None:
        self._label.writer.check_room(self._outline, lengths)
        self._outline.add(lengths, document_starts)
        self._padding += padding

    def add_provenance(self, rows: pa.RecordBatch, first_document: int) -> None:
        self._provenance.add(rows, first_document)
        self._text_bytes += int(rows["text_bytes"].to_numpy().sum())

    def finish(self) -> Staged:
        outline, label = self._outline, self._label
        data, record = (self._data.address, self._data.close()) if self._data else self._ready or ("", None)
        expected = label.writer.header_bytes + outline.tokens * label.dtype.itemsize
        if not record or not record["size"] == size(data) == expected:
            raise damaged(data)
        if self._ready and label.writer.header_bytes:
            record = _fill_in(data, record, label.writer.header(label.dtype, outline.tokens))
        self._provenance.close()
        provenance = self._sidecar.close()
        first, *others = label.writer.extensions
        files, records, contents = {first: data}, {first: record}, label.writer.index_files(outline)
        for extension in others:
            # With no format's extension, a trainer's glob never finds an unfinished file.
            sink = self.enter_context(Sink(f"{self._stem}.index{len(files) - 1 or ''}"))
            for piece in contents[extension]:
                sink.write(piece)
            files[extension], records[extension] = sink.address, sink.close()
        pair: Pair = {
            "name": label.name,
            "split": label.split,
            "key": label.key,
            "documents": outline.documents,
            "sequences": outline.sequences,
            "tokens": outline.tokens,
            "padding": self._padding,
            "text_bytes": self._text_bytes,
            "promises": label.promises,
            **file_entries(records),
            "provenance": provenance,
        }
        return Staged(pair, files, self._sidecar.address)


def _fill_in(address: str, record: FileRecord, header: bytes) -> FileRecord:
    """Write a header over the blank at the start of a token file. Returns the new record, if the old one held."""
    blank, filled = Checksum(), Checksum()
    blank.update(bytes(len(header)))
    filled.update(header)
    with explained(address, "write"), open(address, "r+b") as file:
        file.write(header)
        file.flush()
        os.fsync(file.fileno())
        while block := file.read(_CACHED_BYTES):
            blank.update(block)
            filled.update(block)
            if filled.size % BLOCK_BYTES < _CACHED_BYTES:
                give_back_pages(file, filled.size)
    if blank.record != record:
        raise damaged(address)
    return filled.record


@dataclass(frozen=True)
class PairPlan:
    folder: str
    label: Label
    blocks: Iterable[Spans]
    token_files: Mapping[int, str]
    sources: Mapping[int, str]
    ready: tuple[str, FileRecord] | None = None

    def nbytes(self) -> int:
        """The size of a detached plan."""
        return sum(block.nbytes for block in self.blocks)

    def detached(self) -> "PairPlan":
        """The same plan with its blocks drawn, and only the names that they use: fit to hand to a worker."""
        blocks = list(self.blocks)
        files, sources = dict[int, str](), dict[int, str]()
        for block in blocks:
            real = block["file"] != PADDING
            files |= {n: self.token_files[n] for n in np.unique(block["file"][real]).tolist()}
            sources |= {n: self.sources[n] for n in np.unique(block["source"][real]).tolist()}
        return PairPlan(self.folder, self.label, blocks, files, sources, self.ready)


class Piece(NamedTuple):
    """A batch's worth of a plan."""

    spans: Spans
    token_files: Mapping[int, str]


def fetched(label: Label, open_file: Callable[[str], TokenFile], piece: Piece) -> tuple[Ids, npt.NDArray[np.uint32]]:
    """The ids of a piece, checked against their checkpoints, and the sum of each span."""
    spans, files = piece

    def read(file: int, starts: Offsets, lengths: Offsets) -> Ids:
        return open_file(files[file]).gather(starts, lengths)

    ids = fetch(spans, read, label.dtype, label.promises["pad_id"] or 0)
    sums, whole = id_sums(ids, spans["length"]), spans["last"] & (spans["offset"] == 0)
    # Packing has joined sequences and cut documents since they were summed.
    comparable = whole if label.promises["packed_length"] else True
    if len(wrong := np.flatnonzero(((sums - spans["id_sum"]).astype(label.dtype) != 0) & comparable)):
        raise damaged(files[int(spans["file"][wrong[0]])])
    return ids, sums


def _pieces(block: tuple[Spans, Mapping[int, str]]) -> Iterator[Piece]:
    spans, files = block
    for piece in batch_sized(spans, np.arange(len(spans))):
        yield Piece(piece, {number: files[number] for number in np.unique(piece["file"]).tolist() if number != PADDING})


def assemble(plan: PairPlan, executor: Executor | None = None) -> Staged:
    """With an executor, its workers fetch the ids and write them."""
    label, executor = plan.label, executor if executor and not plan.ready else InCaller()
    open_file = functools.lru_cache(_MAPPED_FILES)(lambda address: TokenFile(address, label.dtype))
    with (
        executor.lanes(functools.partial(fetched, label, open_file), _pieces, lambda _: batch_bytes(), 1) as (lane,),
        PairWriter(plan.folder, label, plan.ready, lane) as writer,
    ):
        blocks = plan.blocks
        if label.writer.header_bytes and not plan.ready:  # It holds the count of the ids that follow it.
            blocks = kept(blocks)
            writer.add_ids(label.writer.header(label.dtype, sum(int(block["length"].sum()) for block in blocks)))
        for block in map(np.copy, blocks):  # What Ray delivers is read-only.
            done = 0
            with contextlib.closing(lane.results([] if plan.ready else [(block, dict(plan.token_files))])) as results:
                for ids, sums in results:
                    writer.add_ids(ids)
                    block["id_sum"][done : done + len(sums)] = sums
                    done += len(sums)
            writer.add_provenance(provenance_of(block, plan.sources), writer.documents)
            opens = opens_sequence(block)
            lengths = np.diff(offsets_of(block["length"])[np.append(np.flatnonzero(opens), len(block))])
            padding = int(block["length"][block["file"] == PADDING].sum())
            writer.add_index(lengths, offsets_of(opens)[row_starts(block)], padding)
        return writer.finish()
