"""Python values to Arrow columns and back."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa


def to_column(cells: Sequence[Any]) -> pa.Array:
    return pa.array(cells)


def to_cells(column: pa.Array) -> list[Any]:
    return list(column.to_pylist())
