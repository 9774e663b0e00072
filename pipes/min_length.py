"""Drops the documents that have too few tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from databundle.arrays.batch import Batch
from databundle.arrays.schema import Field
from databundle.arrays.tokens import Tokens
from databundle.base.errors import UsageError
from databundle.pipes.filtering import Filter, Verdicts
from databundle.pipes.pipe import Pipe, change_recipes
from databundle.pipes.sequences import check_positive, row_starts
from databundle.recipe.recipe import Recipe
from databundle.tables.bundle import DataBundle


class MinLength(Pipe):
    """Counts the tokens of the text, without the template's ids and the EOD. Put it before any Truncate."""

    def __init__(self, min_length: int, *, field_name: str = "input_ids") -> None:
        self._min_length = check_positive("min_length", min_length)
        self._field = field_name

    def process(self, data_bundle: DataBundle) -> DataBundle:
        def drop_short(recipe: Recipe) -> Recipe:
            field = recipe.schema[self._field]
            if field.packed_length or field.pad is not None:
                raise UsageError(f"{self._field!r} is already padded or packed. Apply --min-length before that.")
            return recipe.then(_TooShort(self._min_length, self._field, field))

        return change_recipes(data_bundle, self._field, drop_short)

    def __repr__(self) -> str:
        return f"MinLength({self._min_length})"


class _TooShort(Filter):
    is_light = True

    def __init__(self, min_length: int, ids: str, field: Field) -> None:
        self._min_length = min_length
        self._ids = ids
        self._template = field.template_length
        self._eod = field.eod_appended or (field.eod is not None and field.tail[-1:] != (field.eod,))
        self.field_name = field.text or ids

    def judge(self, batch: Batch) -> Verdicts:
        tokens = Tokens.read(batch, self._ids)
        lengths = np.diff(tokens.row_offsets) - self._template * np.diff(row_starts(tokens)) - self._eod
        return Verdicts((lengths < self._min_length).astype(np.int8), [f"under {self._min_length} tokens"])

    def describe(self) -> Mapping[str, Any]:
        return {"pipe": "MinLength", "arguments": {"min_length": self._min_length, "field_name": self._ids}}
