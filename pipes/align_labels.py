"""Moves a tag for each word to the word's first token."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.arrays.cells import evened
from databundle.arrays.ids import is_list, unnest
from databundle.arrays.per_token import values_beside
from databundle.arrays.ragged import Ragged
from databundle.arrays.schema import FOLLOWING, NOT_LEARNED, TAGS, Field, Parallel, Schema
from databundle.arrays.tokens import Tokens
from databundle.base.errors import InputError, RowError, UsageError
from databundle.pipes.pipe import Pipe, change_recipes
from databundle.recipe.followers import followers_of
from databundle.recipe.recipe import Recipe
from databundle.recipe.steps import Stage
from databundle.tables.bundle import DataBundle


class AlignLabels(Pipe):
    """Writes `labels`: each word's tag on its first token, and -100 on all others.

    The tags are whole numbers, one for each word that `Tokenize(is_split_into_words=True)` was given.
    """

    def __init__(
        self, field_name: str = "tags", *, new_field_name: str = "labels", ids_field: str = "input_ids"
    ) -> None:
        self._field = field_name
        self._new_field = new_field_name
        self._ids = ids_field

    def process(self, data_bundle: DataBundle) -> DataBundle:
        def align(recipe: Recipe) -> Recipe:
            followers = followers_of(recipe, self._ids) if self._ids in recipe.schema else {}
            words = next((name for name, parallel in followers.items() if parallel.role == "word_ids"), None)
            if words is None:
                raise UsageError(
                    f"AlignLabels needs the word_ids of {self._ids!r}. Put Tokenize(is_split_into_words=True) before "
                    "it, and if that has a new_field_name, give it as ids_field."
                )
            ids = recipe.schema[self._ids]
            if ids.middle is not None:
                raise UsageError(f"{self._ids!r} holds pairs, and AlignLabels takes the tags of one list of words.")
            if ids.limit and ids.limit.keep != "head":
                raise UsageError("Truncate may have cut off the first token of a word. Put AlignLabels before it.")
            if self._field in followers:
                raise UsageError(f"{self._field!r} has a value for each token already, and not one for each word.")
            if self._new_field in (self._ids, words):
                raise UsageError(f"The labels would replace {self._new_field!r}. Give another new_field_name.")
            return recipe.then(_Align(self._field, self._new_field, self._ids, words))

        return change_recipes(data_bundle, self._field, align)

    def __repr__(self) -> str:
        return f"AlignLabels({self._field!r})"


class _Align(Stage):
    is_light = True

    def __init__(self, tags: str, labels: str, ids: str, words: str) -> None:
        self._tags = tags
        self._ids = ids
        self._words = words
        self.writes = (labels,)

    def schema_after(self, schema: Schema) -> Schema:
        ids = schema[self._ids]
        labels = Field(
            FOLLOWING, parallel=Parallel(self._ids, TAGS, NOT_LEARNED), pad=None if ids.pad is None else NOT_LEARNED
        )
        labels = replace(labels, eod_appended=ids.eod_appended, limit=ids.limit, pad_side=ids.pad_side)
        return {**super().schema_after(schema), self.writes[0]: labels}

    def __call__(self, batch: Batch) -> Batch:
        tokens, tags = Tokens.read(batch, self._ids), self._read_tags(batch)
        words = values_beside(batch, self._words, self._ids, tokens).cast(pa.int64()).fill_null(-1).to_numpy()
        rows = np.repeat(np.arange(len(batch)), np.diff(tokens.row_offsets))
        if tokens.word_counts is None:  # The word_ids are the user's own, and may have been cut.
            word_counts = tags.lengths
            np.maximum.at(word_counts, rows, words + 1)
        else:
            word_counts = tokens.word_counts
        for row in np.flatnonzero(word_counts != tags.lengths)[:1].tolist():
            problem = f"{self._tags!r} needs a tag for each word, but has {tags.lengths[row]} for {word_counts[row]}."
            raise RowError(row, InputError(f"{problem} Mend or drop the row."))
        first = (words >= 0) & ((np.diff(words, prepend=-1) != 0) | (np.diff(rows, prepend=-1) != 0))
        labels = np.full(len(words), NOT_LEARNED, np.int64)
        labels[first] = tags.values[tags.offsets[rows[first]] + words[first]]
        return tokens.store(batch, self.writes[0], pa.array(labels))

    def _read_tags(self, batch: Batch) -> Ragged:
        name = self._tags
        column = evened(batch.column(name), lambda cell: False)
        if column.null_count == len(column):
            return Ragged.repeated(0, np.zeros(len(batch), np.int64), np.int64)
        if not is_list(column.type):
            raise RowError(0, InputError(f"{name!r} must hold a list of tags in each row, not {column.type}."))
        items, offsets = unnest(column)
        for position in np.flatnonzero(np.asarray(items.is_null()))[:1].tolist():
            problem = f"A tag in {name!r} is missing. Give it {NOT_LEARNED} if its word is not to be learned."
            raise RowError(int(np.searchsorted(offsets, position, side="right")) - 1, InputError(problem))
        if len(items) and not pa.types.is_integer(items.type):
            remedy = f"Number them first with IndexWords({name!r}, padding=None, unknown=None)."
            raise RowError(0, InputError(f"The tags in {name!r} must be whole numbers, not {items.type}. {remedy}"))
        return Ragged(items.cast(pa.int64()).to_numpy(), offsets)

    def describe(self) -> Mapping[str, Any]:
        arguments = {"field_name": self._tags, "new_field_name": self.writes[0], "ids_field": self._ids}
        return {"pipe": "AlignLabels", "arguments": arguments}
