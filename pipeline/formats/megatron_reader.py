"""The reader of one .bin/.idx pair."""

import bisect
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Ids, Offsets, offsets_of
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError
from databundle.formats.megatron_index import HEADER, Header
from databundle.formats.shard import ENTRIES, fault
from databundle.layout.token_file import TokenFile, load_bytes


def pair_address(path: str | os.PathLike[str]) -> str:
    """A pair's absolute address, without the extension that users may or may not give."""
    address = storage.absolute(os.fspath(path))
    return address[:-4] if address.endswith((".bin", ".idx")) else address


class IndexedDataset(Sequence[Ids]):
    """The sequences of a Megatron pair, as read-only NumPy views of the mapped .bin.

    `sequence_lengths`, `sequence_pointers` (in bytes) and `document_indices` are the arrays of the .idx.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = pair_address(path)
        name = redact(self.path)
        index_size, data_size = (storage.size(self.path + extension) for extension in (".idx", ".bin"))
        if index_size is None or data_size is None:
            missing = name + (".idx" if index_size is None else ".bin")
            raise InputError(f"{missing} does not exist. A pair's path looks like out/corpus_text_document.")
        start = storage.read(self.path + ".idx", 0, HEADER.size) if index_size else b""
        self.dtype, sequences, self.num_documents = Header.parse(start, index_size, name + ".idx")
        index = load_bytes(self.path + ".idx")
        self.sequence_lengths = np.frombuffer(index, "<i4", sequences, HEADER.size)
        self.sequence_pointers = np.frombuffer(index, "<i8", sequences, HEADER.size + 4 * sequences)
        self.document_indices = np.frombuffer(index, "<i8", self.num_documents + 1, HEADER.size + 12 * sequences)
        self.num_tokens = self._end(sequences - 1) if sequences else 0
        if self.num_tokens * self.dtype.itemsize != data_size:
            raise InputError(self._size_mismatch(name, data_size))
        self._file = TokenFile(self.path + ".bin", self.dtype)

    def _start(self, sequence: int) -> int:
        return int(self.sequence_pointers[sequence]) // self.dtype.itemsize

    def _end(self, sequence: int) -> int:
        return self._start(sequence) + int(self.sequence_lengths[sequence])

    def _size_mismatch(self, name: str, data_size: int) -> str:
        expected = self.num_tokens * self.dtype.itemsize
        cut = f" It ends in document {self.document_at(data_size // self.dtype.itemsize)}." * (data_size < expected)
        return (
            f"{name}.bin has {data_size:,} bytes, but its index describes {expected:,}.{cut} "
            "One file is cut short, or they do not belong together. Copy or write them again."
        )

    def __len__(self) -> int:
        return len(self.sequence_lengths)

    @overload
    def __getitem__(self, index: int) -> Ids: ...
    @overload
    def __getitem__(self, index: slice) -> list[Ids]: ...
    def __getitem__(self, index: int | slice) -> Ids | list[Ids]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        return self.tokens(self._start(operator.index(index)), self._end(index))

    def __iter__(self) -> Iterator[Ids]:
        return map(self.__getitem__, range(len(self)))

    def tokens(self, start: int, stop: int) -> Ids:
        """A range of the .bin, in tokens, whatever sequences it crosses."""
        if not 0 <= start <= stop <= self.num_tokens:
            raise InputError(f"{redact(self.path)} has {self.num_tokens:,} tokens, so none from {start} to {stop}.")
        return self._file.read(start, stop)

    def gather(self, starts: Offsets, lengths: Offsets) -> Ids:
        """Several separate ranges of the .bin, joined."""
        return self._file.gather(starts, lengths)

    def document_starts(self, numbers: npt.ArrayLike) -> Offsets:
        """The token offsets at which documents begin; `num_documents` gives the end of the last."""
        sequences = self.document_indices[np.asarray(numbers)]
        starts = np.full(sequences.shape, self.num_tokens, np.int64)
        inside = sequences < len(self)
        starts[inside] = self.sequence_pointers[sequences[inside]] // self.dtype.itemsize
        return starts

    def document(self, number: int) -> Ids:
        """All the sequences of one document, joined."""
        number = range(self.num_documents)[number]
        return self.tokens(*self.document_starts([number, number + 1]).tolist())

    def document_of(self, sequence: int) -> int:
        # NumPy's own search would first copy the unaligned array.
        return bisect.bisect_right(self.document_indices, sequence) - 1

    def document_at(self, token_offset: int) -> int:
        """The number of the document that holds a token."""
        return self.document_of(bisect.bisect_right(self.sequence_pointers, token_offset * self.dtype.itemsize) - 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def __repr__(self) -> str:
        return f"IndexedDataset({redact(self.path)!r}: {len(self):,} sequences, {self.num_tokens:,} {self.dtype} ids)"


def check_index(dataset: IndexedDataset) -> None:
    """The header and the sizes are checked on opening; this checks every entry."""
    entries, remedy = dataset.document_indices, "The .idx is damaged: copy or write it again."
    if entries[0] != 0 or entries[-1] != len(dataset):
        problem = f"the document index runs from {entries[0]} to {entries[-1]}, not from 0 to {len(dataset)}."
        raise fault(dataset, 0 if entries[0] else dataset.num_documents, f"{problem} {remedy}")
    for first in range(0, len(entries), ENTRIES):
        if len(wrong := np.flatnonzero(np.diff(entries[first : first + ENTRIES + 1]) < 0)):
            raise fault(dataset, first + int(wrong[0]), f"the document index goes backwards. {remedy}")
    position = 0
    for first in range(0, len(dataset), ENTRIES):
        lengths = dataset.sequence_lengths[first : first + ENTRIES]
        pointers = dataset.sequence_pointers[first : first + ENTRIES]
        expected = position + offsets_of(lengths) * dataset.dtype.itemsize
        if len(wrong := np.flatnonzero((pointers != expected[:-1]) | (lengths < 0))):
            at = int(wrong[0])
            problem = f"sequence {first + at} has length {lengths[at]} and starts at byte {pointers[at]:,}"
            problem += f", but the lengths before it end at {expected[at]:,}."
            raise fault(dataset, dataset.document_of(first + at), f"{problem} {remedy}")
        position = int(expected[-1])
    if not dataset.num_tokens:
        raise InputError(f"{redact(dataset.path)} holds no tokens, and no trainer can open it. Leave it out.")
