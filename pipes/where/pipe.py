"""Keeps the rows of which an expression is true."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from databundle.arrays.batch import HIDDEN, Batch, Counts
from databundle.base.errors import InputError, RowError, UnsoundWorkError, UsageError
from databundle.pipes.filtering import Filter, Verdicts
from databundle.pipes.pipe import add_step, having
from databundle.pipes.where.comparing import Blank, holds
from databundle.pipes.where.expression import keys_of, parse
from databundle.pipes.where.fields import field_of, keys_in, suggestion, values_of
from databundle.recipe.recipe import recipe_of
from databundle.tables.bundle import DataBundle
from databundle.tables.refusals import check_type

# These own the counts of the rows that were asked for a key, and of those that had it. No summary shows them.
_ASKED, _HAD = HIDDEN + "asked for", HIDDEN + "had"
_LONGEST_REASON = 100


class Where(Filter):
    """Takes comparisons, `in`, `not in`, `and`, `or` and `not`, as in "score >= 2 and meta.lang in ['en', 'de']".

    A row that lacks any of the keys is dropped for that reason, and a key that no row has is an error.
    `field_name` is the text whose size is counted when a row is dropped.
    """

    is_light = True

    def __init__(self, expression: str, *, field_name: str = "text") -> None:
        check_type(expression, str, "To keep rows by a function, use DataSet.drop.")
        self._expression = expression
        self._tree = parse(expression)
        self.field_name = field_name
        self.keys = self.reads = keys_of(self._tree)
        shown = " ".join(expression.split())
        false = f"where {shown[:_LONGEST_REASON]}{'...' * (len(shown) > _LONGEST_REASON)}"
        self._reasons = (false, *(f"no field {key}" for key in self.keys))

    def process(self, data_bundle: DataBundle) -> DataBundle:
        for split, dataset in having(data_bundle, None).items():
            recipe = recipe_of(dataset)
            if lacking := [key for key in self.keys if field_of(key, recipe.schema) is None]:
                advice = suggestion(lacking[0], recipe.schema)
                if recipe.origin.sample:
                    advice += f"If the input has it, read it with load(..., optional_columns={lacking!r})."
                raise UsageError(f"The split {split!r} has no field {lacking[0]!r}. {advice}".rstrip())
        return add_step(data_bundle, None, self)

    def __call__(self, batch: Batch) -> Batch:
        for key in self.keys:
            had = any(value is not None for value in values_of(key, batch))
            batch = batch.counted(key, len(batch), _ASKED).counted(key, had, _HAD)
        return super().__call__(batch)

    def judge(self, batch: Batch) -> Verdicts:
        codes = []
        for number, values in enumerate(zip(*(values_of(key, batch) for key in self.keys), strict=True)):
            if None in values:
                codes.append(2 + values.index(None))
                continue
            try:
                codes.append(not holds(self._tree, dict(zip(self.keys, values, strict=True))))
            except Blank as blank:
                codes.append(2 + self.keys.index(blank.args[0]))
            except InputError as error:
                raise RowError(number, error) from None
        return Verdicts(np.array(codes, np.int64), self._reasons)

    def check_counts(self, counts: Counts, sample: Callable[[], Iterable[Batch]]) -> None:
        for key in self.keys:
            if counts[_ASKED, key] and not counts[_HAD, key]:
                raise UnsoundWorkError(
                    f"No record that reached --where has a value for the field {key!r}. "
                    f"{suggestion(key, keys_in(sample()))}If it was meant as text, put it in quotes."
                )

    def describe(self) -> Mapping[str, Any]:
        return {"pipe": "Where", "arguments": {"expression": self._expression, "field_name": self.field_name}}

    def __repr__(self) -> str:
        return f"Where({self._expression!r})"
