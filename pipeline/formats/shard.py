"""A shard as the tools read it, whatever its format."""

from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from databundle.arrays.ids import Ids, Offsets
from databundle.base.addresses import redact
from databundle.base.errors import InputError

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


def fault(shard: Shard, document: int, problem: str) -> InputError:
    return InputError(f"{redact(shard.path)}, document {document}: {problem}")
