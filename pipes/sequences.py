"""What AppendEOD, Truncate and Pad share: each rewrites the sequences of one field of ids, and those that follow it."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from databundle.arrays.batch import Batch
from databundle.arrays.ids import Offsets
from databundle.arrays.per_token import extended, values_beside
from databundle.arrays.ragged import Ragged
from databundle.arrays.schema import FOLLOWING, IDS, Field, Parallel, Schema
from databundle.arrays.tokens import Tokens
from databundle.base.errors import UsageError
from databundle.base.terminal import log
from databundle.pipes.pipe import Pipe, all_or_nothing
from databundle.recipe.followers import followers_of
from databundle.recipe.recipe import Recipe, recipe_of
from databundle.recipe.steps import Stage
from databundle.tables.bundle import DataBundle

ADDED = -1  # Among the old positions of the new tokens.


class _Unnamed(str):
    """Tells the default field from the same one when the user names it."""


INPUT_IDS: str = _Unnamed("input_ids")


class SequencePipe(Pipe):
    """Does the same to each of the fields that it is given."""

    def __init__(self, field_name: str | Sequence[str], num_proc: int | None) -> None:
        names = [field_name] if isinstance(field_name, str) or not isinstance(field_name, Sequence) else field_name
        if not names or not all(isinstance(name, str) for name in names):
            raise UsageError(f"field_name must be the name of a field or a list of names, not {field_name!r}.")
        self._fields = list(dict.fromkeys(map(str, names)))
        self._is_unnamed = isinstance(field_name, _Unnamed)
        self._num_proc = num_proc

    def process(self, data_bundle: DataBundle) -> DataBundle:
        with all_or_nothing(data_bundle):
            for field in self._fields:
                self._process_field(data_bundle, field)
        if self._is_unnamed and (others := self._passed_over(data_bundle)):
            log.warning(
                "%s acts on 'input_ids' alone, and not on %s. Pass field_name=%r for all, or 'input_ids' for that one.",
                *(type(self).__name__, " or ".join(map(repr, others)), [*self._fields, *others]),
            )
        return data_bundle

    def _passed_over(self, bundle: DataBundle) -> list[str]:
        """What other Tokenize pipes wrote, unless it has had such a pipe of its own."""
        fields = (each for dataset in bundle.datasets.values() for each in recipe_of(dataset).schema.items())
        left = {name for name, field in fields if field.kind == IDS and field.vocabulary and not self._is_done(field)}
        return sorted(left - {*self._fields})

    def _process_field(self, bundle: DataBundle, field: str) -> None:
        raise NotImplementedError

    def _is_done(self, field: Field) -> bool:
        raise NotImplementedError


class Target(NamedTuple):
    """A field of ids that a pipe is pointed at."""

    name: str
    field: Field
    followers: dict[str, Parallel]

    @classmethod
    def of(cls, recipe: Recipe, name: str, pipe: str) -> "Target":
        field = recipe.schema[name]
        if field.packed_length or (field.pad is not None and not field.parallel):
            raise UsageError(f"{name!r} is already padded or packed, which must come last. Put {pipe} before that.")
        return cls(name, replace(field, kind=IDS, parallel=None, pad=None), followers_of(recipe, name))

    def promising(self, **promises: Any) -> "Target":
        return self._replace(field=replace(self.field, **promises))


def leader_of(recipe: Recipe, name: str) -> Field | None:
    """The ids that a field has followed so far, and so had the same done to it."""
    field = recipe.schema[name]
    return recipe.schema[field.parallel.ids] if field.parallel and field.kind == FOLLOWING else None


class SequenceStage(Stage):
    pipe: str
    is_light = True
    new_id = 0  # The id that it adds.

    def __init__(self, target: Target, num_proc: int | None, **arguments: Any) -> None:
        self.target = target
        self.writes = (target.name, *target.followers)
        self.num_proc = num_proc
        self.arguments = {**arguments, "field_name": target.name}

    @abstractmethod
    def rewrite(self, sequences: Ragged, tokens: Tokens, new_id: int) -> Ragged:
        """The new sequences. It must not look at the ids, as it is also given their positions."""

    def counted(self, before: Tokens, after: Tokens) -> tuple[Tokens, Mapping[str, int]]:
        return after, {}

    def added_values(self, parallel: Parallel, values: pa.Array, tokens: Tokens) -> tuple[list[Any], Offsets | int]:
        """New values for a follower, and for each added token an index into its values with these after them."""
        return [parallel.fill], len(values)

    def __call__(self, batch: Batch) -> Batch:
        name, before = self.target.name, Tokens.read(batch, self.target.name)
        sequences = self.rewrite(Ragged(before.ids, before.offsets), before, self.new_id)
        after, counts = self.counted(before, replace(before, ids=sequences.values, offsets=sequences.offsets))
        for what, amount in counts.items():
            batch = batch.counted(what, amount, name)
        if self.target.followers:
            positions = self.rewrite(Ragged(np.arange(len(before.ids)), before.offsets), before, ADDED).values
            for follower, parallel in self.target.followers.items():
                values, indexes = values_beside(batch, follower, name, before), positions.copy()
                more, indexes[positions == ADDED] = self.added_values(parallel, values, before)
                batch = after.store(batch, follower, extended(values, more).take(indexes))
        return after.store(batch, name)

    def schema_after(self, schema: Schema) -> Schema:
        ids, changed = self.target.field, {self.target.name: self.target.field}
        for name, parallel in self.target.followers.items():
            shape = {"eod_appended": ids.eod_appended, "limit": ids.limit, "pad_side": ids.pad_side}
            pad = None if ids.pad is None else parallel.fill
            changed[name] = replace(schema[name], kind=FOLLOWING, parallel=parallel, eod=None, pad=pad, **shape)  # type: ignore[arg-type]
        return {**schema, **changed}

    def describe(self) -> Mapping[str, Any]:
        return {"pipe": self.pipe, "arguments": self.arguments}


def row_starts(tokens: Tokens) -> Offsets:
    """Each row's first sequence, and then the number of sequences."""
    return np.arange(len(tokens.offsets)) if tokens.documents is None else tokens.documents


def dtype_with(sequences: Ragged, token_id: int) -> np.dtype[Any]:
    """The type of the ids, widened if a new id does not fit it."""
    dtype = sequences.values.dtype
    return dtype if token_id <= np.iinfo(dtype).max else np.dtype(np.int64)


def check_positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 < value < 2**31:
        raise UsageError(f"{name} must be a whole number from 1 to {2**31 - 1}, not {value!r}.")
    return int(value)
