"""Where the sequences and documents of a shard lie: what every format makes its index from."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Offsets
from databundle.arrays.spill import explained_scratch
from databundle.base.settings import cache_folder
from databundle.base.storage import BLOCK_BYTES


class Outline(contextlib.ExitStack):
    """Collects any number of them in bounded memory, and gives them back in blocks."""

    def __init__(self, dtype: np.dtype[Any], provenance: str, tokenizer: str | None, row_length: int | None) -> None:
        super().__init__()
        self.dtype = dtype
        self.provenance = provenance  # The file, which is complete by the time that an index is made.
        self.tokenizer = tokenizer
        self.row_length = row_length  # If its documents are packed rows.
        self.sequences = self.documents = self.tokens = 0
        self._lengths, self._first_sequences = (
            self.enter_context(tempfile.SpooledTemporaryFile(BLOCK_BYTES // 2, dir=str(cache_folder())))  # noqa: SIM115
            for _ in range(2)
        )

    def add(self, lengths: npt.NDArray[Any], first_sequences: npt.NDArray[Any]) -> None:
        """Add whole documents: the lengths of their sequences, and the place among these at which each begins."""
        with explained_scratch():
            self._lengths.write(lengths.astype(np.int64).tobytes())
            self._first_sequences.write((first_sequences.astype(np.int64) + self.sequences).tobytes())
        self.sequences += len(lengths)
        self.documents += len(first_sequences)
        self.tokens += int(lengths.sum(dtype=np.int64))

    def sequence_lengths(self) -> Iterator[Offsets]:
        return _replay(self._lengths)

    def first_sequences(self) -> Iterator[Offsets]:
        """The number of each document's first sequence."""
        return _replay(self._first_sequences)


def _replay(file: IO[bytes]) -> Iterator[Offsets]:
    file.seek(0)
    while block := file.read(BLOCK_BYTES // 4):
        yield np.frombuffer(block, np.int64)
