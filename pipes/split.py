"""Hold out validation and test data by a hash of the text."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from databundle.arrays.batch import SIDE, Batch
from databundle.arrays.cells import json_texts, to_cells
from databundle.arrays.ids import is_list
from databundle.arrays.ragged import Ragged, texts_of
from databundle.arrays.tokens import Tokens
from databundle.base.errors import UsageError
from databundle.pipes.pipe import Pipe, require_field
from databundle.pipes.whole_texts import whole_texts
from databundle.recipe.moves import Side
from databundle.recipe.recipe import recipe_of
from databundle.recipe.steps import Stage
from databundle.tables.bundle import DataBundle
from databundle.tables.dataset import derived

SPLIT_NAMES = ("train", "valid", "test")


class Split(Pipe):
    """Divides the split `train` into `train`, `valid` and `test`, in the given shares, such as (98, 1, 1).

    The side depends only on the seed and the field's value, so equal documents stay together and adding data moves
    none. A side with a share of 0 is not made.
    """

    def __init__(
        self, shares: Sequence[float] | str, seed: int = 0, field_name: str = "text", num_proc: int | None = None
    ) -> None:
        try:
            numbers = [float(share) for share in (shares.split(",") if isinstance(shares, str) else shares)]
        except ValueError:
            numbers = []
        if not (2 <= len(numbers) <= 3 and numbers[0] > 0 and all(0 <= share < math.inf for share in numbers)):
            raise UsageError(f"--split takes the shares of train, valid and test, such as 98,1,1, not {shares!r}.")
        self._stage = _ChooseSide(numbers, seed, field_name)
        self._stage.num_proc = num_proc

    def process(self, data_bundle: DataBundle) -> DataBundle:
        stage, loaded = self._stage, list(data_bundle.datasets)
        sides = {name: side for side, name in enumerate(SPLIT_NAMES[: len(stage.shares)]) if stage.shares[side]}
        taken = {"valid" if name in ("dev", "validation") else name for name in loaded} - {"train"}
        if "train" not in loaded or taken & set(sides):
            raise UsageError(
                f"--split divides train into {list(sides)}, but the input has the splits {loaded}. "
                "Drop --split to keep them, or give a share of 0 to those that exist."
            )
        recipe = recipe_of(whole := data_bundle.datasets["train"])
        require_field(stage.field, recipe.fields())
        recipe, split = recipe.then(stage), object()
        for name, side in sides.items():
            data_bundle.datasets[name] = derived(whole, recipe.then(Side(side, tuple(sides.values()), split)))
        return data_bundle


class _ChooseSide(Stage):
    is_light = True

    def __init__(self, shares: Sequence[float], seed: int, field: str) -> None:
        self.shares = shares
        self.seed = seed
        self.field = field

    def __call__(self, batch: Batch) -> Batch:
        hashes = (xxhash.xxh3_64_intdigest(value, self.seed % 2**64) for value in _as_bytes(batch, self.field))
        fractions = (np.fromiter(hashes, np.uint64, len(batch)) >> np.uint64(11)) / 2**53
        bounds = np.cumsum(self.shares)
        sides = np.searchsorted(bounds / bounds[-1], fractions, side="right")
        return batch.with_field(SIDE, pa.array(sides.astype(np.int8)))

    def describe(self) -> Mapping[str, Any]:
        return {"pipe": "Split", "arguments": {"shares": self.shares, "seed": self.seed, "field_name": self.field}}


def _as_bytes(batch: Batch, field: str) -> Iterator[bytes | memoryview]:
    """Each value as bytes that do not depend on the type that its batch happens to have."""
    column = batch[field]
    kind = column.type
    while is_list(kind):
        kind = kind.value_type
    if json_texts(column) is not None:  # Loaded conversations.
        texts = whole_texts(batch, field)
        yield from _slices(texts.values.data, texts.offsets.tolist())
    elif pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        texts = Ragged.of_arrow(texts_of(column, field)[0])
        yield from _slices(texts.values.data, texts.offsets.tolist())
    elif is_list(column.type) and pa.types.is_integer(kind):
        tokens = Tokens.read(batch, field)
        yield from _slices(tokens.ids.astype("<i4").data, tokens.row_offsets.tolist())
    else:
        for cell in to_cells(column):
            parts = cell if isinstance(cell, list) else [cell or ""]
            yield "\n\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts).encode()


def _slices(data: memoryview, edges: list[int]) -> Iterator[memoryview]:
    return (data[start:stop] for start, stop in pairwise(edges))
