"""The byte layout of Megatron's .idx file."""

import struct
import tempfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import offsets_of
from databundle.arrays.spill import explained_scratch
from databundle.base.errors import InputError
from databundle.base.settings import cache_folder
from databundle.base.storage import BLOCK_BYTES

MAX_LENGTH = 2**31 - 1  # Lengths are int32.
MAX_SEQUENCES = 2**31 - 1  # The trainers number sequences in int32.

HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
# Codes 6 and 7 are floats, on which Megatron and GPT-NeoX disagree, and which are not token ids.
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Header(NamedTuple):
    dtype: np.dtype[Any]
    sequences: int
    documents: int

    @classmethod
    def parse(cls, start: bytes, file_size: int, name: str) -> "Header":
        if len(start) < HEADER.size or not start.startswith(_MAGIC):
            raise InputError(f"{name} is not a Megatron index: it lacks the MMIDIDX header. Write the shards again.")
        _, version, code, sequences, entries = HEADER.unpack_from(start)
        if version != 1 or code not in _DTYPES:
            raise InputError(f"{name} has version {version} and dtype code {code}; only integer ids in version 1 work.")
        expected = HEADER.size + 12 * sequences + 8 * entries
        if not entries or file_size not in (expected, expected + sequences):  # Multimodal data adds a byte a sequence.
            raise InputError(
                f"{name} is damaged or cut short: its header claims {sequences:,} sequences and {entries - 1:,} "
                f"documents, which take {expected:,} bytes, but it has {file_size:,}. Copy or write it again."
            )
        return cls(np.dtype(_DTYPES[code]), sequences, entries - 1)


class IndexBuilder:
    """Collects an index of any size in bounded memory."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.sequences = self.documents = self.tokens = 0
        self._lengths, self._document_starts = (
            tempfile.SpooledTemporaryFile(BLOCK_BYTES, dir=str(cache_folder()))  # noqa: SIM115
            for _ in range(2)
        )

    def add(self, lengths: npt.NDArray[Any], document_starts: npt.NDArray[Any]) -> None:
        """Add sequences, and the documents that begin at the given places among them."""
        if self.sequences + len(lengths) > MAX_SEQUENCES:
            raise InputError("One pair can hold only 2^31 - 1 sequences. Pass --shard-size to write several.")
        if lengths.max(initial=0) > MAX_LENGTH:
            raise InputError("One sequence can hold only 2^31 - 1 tokens. Use --split-docs, --max-length or --pack.")
        with explained_scratch():
            self._lengths.write(lengths.astype("<i4").tobytes())
            self._document_starts.write((document_starts.astype("<i8") + self.sequences).tobytes())
        self.sequences += len(lengths)
        self.documents += len(document_starts)
        self.tokens += int(lengths.sum(dtype=np.int64))

    def pieces(self) -> Iterator[bytes]:
        """The file's bytes, once."""
        code = next(code for code, name in _DTYPES.items() if np.dtype(name) == self.dtype)
        yield HEADER.pack(_MAGIC, 1, code, self.sequences, self.documents + 1)
        with self._lengths, self._document_starts:
            yield from _replay(self._lengths)
            position = 0
            for block in _replay(self._lengths):
                starts = position + offsets_of(np.frombuffer(block, "<i4")) * self.dtype.itemsize
                yield starts[:-1].astype("<i8").tobytes()
                position = int(starts[-1])
            yield from _replay(self._document_starts)
        yield struct.pack("<q", self.sequences)


def _replay(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while block := file.read(BLOCK_BYTES // 4):
        yield block
