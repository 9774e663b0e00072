"""A shard as the tools read it, whatever its format."""

from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Ids, Offsets
from databundle.base import storage
from databundle.base.addresses import redact
from databundle.base.errors import InputError
from databundle.layout.token_file import TokenFile

ENTRIES = 1 << 20  # Of an index, taken at a time.


class Shard(Protocol):
    """All places are in tokens. A format that stores sequences also gives their number, as `len`."""

    path: str
    dtype: np.dtype[Any]
    num_documents: int
    num_tokens: int

    def tokens(self, start: int, stop: int) -> Ids: ...

    def gather(self, starts: Offsets, lengths: Offsets) -> Ids: ...

    def document_starts(self, numbers: npt.ArrayLike) -> Offsets:
        """`num_documents` gives the end of the last."""

    def document_at(self, token_offset: int) -> int: ...


class FlatShard:
    """A file of nothing but ids, given where its documents end."""

    def __init__(self, path: str, extension: str, dtype: np.dtype[Any], ends: Offsets) -> None:
        self.path, self.dtype, self._edges = path, dtype, np.append(0, ends).astype(np.int64)
        self.num_documents, self.num_tokens = len(ends), int(self._edges[-1])
        if storage.size(path + extension) != self.num_tokens * dtype.itemsize or (np.diff(self._edges) < 0).any():
            raise InputError(f"{redact(path)}{extension} is missing or does not fit its index. Copy or write it again.")
        self._file = TokenFile(path + extension, dtype)

    def tokens(self, start: int, stop: int) -> Ids:
        return self._file.read(start, stop)

    def gather(self, starts: Offsets, lengths: Offsets) -> Ids:
        return self._file.gather(starts, lengths)

    def document_starts(self, numbers: npt.ArrayLike) -> Offsets:
        starts: Offsets = self._edges[np.asarray(numbers)]
        return starts

    def document_at(self, token_offset: int) -> int:
        return int(np.searchsorted(self._edges, token_offset, side="right")) - 1


def fault(shard: Shard, document: int, problem: str) -> InputError:
    return InputError(f"{redact(shard.path)}, document {document}: {problem}")
