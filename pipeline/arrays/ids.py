"""Token ids in flat buffers, and the offsets that divide such buffers into rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Ids = npt.NDArray[Any]
Offsets = npt.NDArray[np.int64]

# The counts of the pipes that change the number of tokens.
TRUNCATED = "tokens removed by truncation"
PADDED = "padding tokens"

_UINT16_VOCABULARY_LIMIT = 65500  # Megatron's and GPT-NeoX's rule, which is not 65536.


def id_dtype(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size < _UINT16_VOCABULARY_LIMIT else "<i4")


def offsets_of(lengths: npt.ArrayLike) -> Offsets:
    """Where each of several consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths := np.asarray(lengths)) + 1, np.int64)
    lengths.cumsum(dtype=np.int64, out=offsets[1:])
    return offsets


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def unnest(column: pa.Array) -> tuple[pa.Array, Offsets]:
    """The items of a list column, and each row's offsets into them. A null row has no items."""
    if pa.types.is_fixed_size_list(column.type) or column.null_count:
        return column.flatten(), offsets_of(column.value_lengths().fill_null(0).to_numpy())
    if not len(column):
        return column.values[:0], offsets_of([])
    offsets = column.offsets.to_numpy().astype(np.int64)
    return column.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0]
