"""The byte layout of Megatron's .idx file."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from databundle.arrays.ids import offsets_of
from databundle.base.errors import InputError
from databundle.formats.outline import Outline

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


def index_pieces(outline: Outline) -> Iterator[bytes]:
    code = next(code for code, name in _DTYPES.items() if np.dtype(name) == outline.dtype)
    yield HEADER.pack(_MAGIC, 1, code, outline.sequences, outline.documents + 1)
    yield from (lengths.astype("<i4").tobytes() for lengths in outline.sequence_lengths())
    position = 0
    for lengths in outline.sequence_lengths():
        starts = position + offsets_of(lengths) * outline.dtype.itemsize
        yield starts[:-1].astype("<i8").tobytes()
        position = int(starts[-1])
    yield from (numbers.astype("<i8").tobytes() for numbers in outline.first_sequences())
    yield struct.pack("<q", outline.sequences)
