"""Cuts sequences to a length."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from databundle.arrays.batch import Batch
from databundle.arrays.drops import Cause
from databundle.arrays.ids import TRUNCATED
from databundle.arrays.labels import LABELS, teaches_nothing
from databundle.arrays.ragged import Ragged
from databundle.arrays.schema import Limit
from databundle.arrays.tokens import Tokens
from databundle.base.errors import UsageError
from databundle.pipes.pipe import Pipe, change_recipes
from databundle.pipes.sequences import SequenceStage, Target, check_positive, leader_of, row_starts
from databundle.recipe.recipe import Recipe
from databundle.tables.bundle import DataBundle
from databundle.tokenizers.tokenizer import check_choice

_UNLEARNED = "no label left after truncation"
_HINT = "A conversation is dropped if --max-length cuts off all that it teaches."


class Truncate(Pipe):
    """Keeps the "head" or the "tail" of each longer sequence, or with "both", half of each.

    `max_length` includes the EOD and the template's ids, which survive the cut. A conversation that loses its end
    loses its EOD too, and one that is left with no label is dropped.
    """

    def __init__(
        self, max_length: int, keep: str = "head", *, field_name: str = "input_ids", num_proc: int | None = None
    ) -> None:
        check_choice("keep", keep, ("head", "tail", "both"))
        self._limit = Limit(check_positive("max_length", max_length), keep)
        self._field = field_name
        self._num_proc = num_proc

    def process(self, data_bundle: DataBundle) -> DataBundle:
        def truncate(recipe: Recipe) -> Recipe:
            if (leader := leader_of(recipe, self._field)) and leader.limit == self._limit:
                return recipe
            known = recipe.schema[self._field]
            if known.train_on and known.limit:  # AppendEOD tells from the one limit which answers were cut.
                if known.limit.keep != self._limit.keep:
                    raise UsageError(f"These conversations were cut with keep={known.limit.keep!r}. Cut them one way.")
                if known.limit.max_length <= self._limit.max_length:
                    return recipe
            return recipe.then(TruncateStage(Target.of(recipe, self._field, "Truncate"), self._num_proc, self._limit))

        return change_recipes(data_bundle, self._field, truncate)

    def __repr__(self) -> str:
        return f"Truncate({self._limit.max_length}, {self._limit.keep!r})"


class TruncateStage(SequenceStage):
    pipe = "Truncate"

    def __init__(self, target: Target, num_proc: int | None, limit: Limit) -> None:
        field = target.field
        # An end token after a cut answer would teach the model to stop in the middle.
        self._keeps_eod = field.eod_appended and not (field.train_on and limit.keep == "head")
        eod = field.eod if self._keeps_eod or not field.eod_appended else None
        super().__init__(target.promising(limit=limit, eod=eod), num_proc, max_length=limit.max_length, keep=limit.keep)
        labels = (name for name, parallel in target.followers.items() if parallel.role == LABELS)
        self._labels = next(labels, None) if field.train_on else None
        self.drops_rows = self._labels is not None
        if limit.max_length <= (special := len(field.head) + len(field.tail) + self._keeps_eod):
            raise UsageError(
                f"A maximum length of {limit.max_length} leaves no room for text beside {special} special "
                f"token{'s' * (special > 1)}. Raise --max-length."
            )

    def __call__(self, batch: Batch) -> Batch:
        cut, name = super().__call__(batch), self.target.name
        if not self._labels or not (lost := teaches_nothing(cut, name, self._labels, but_last=self._keeps_eod)).any():
            return cut
        # From the start again, so that they are listed with their whole size, and not counted as cut too.
        return super().__call__(batch.dropping_for(lost, [Cause(_UNLEARNED, name, self.pipe, _HINT)]))

    def rewrite(self, sequences: Ragged, tokens: Tokens, new_id: int) -> Ragged:
        max_length, field, rows = self.arguments["max_length"], self.target.field, row_starts(tokens)
        excess = np.maximum(sequences.lengths - max_length, 0)
        if not excess.any():
            return sequences
        room = np.full(len(sequences), max_length - len(field.head) - len(field.tail))
        room[rows[1:][np.diff(rows) > 0] - 1] -= self._keeps_eod
        front = {"head": room, "tail": 0, "both": (room + 1) // 2}[self.arguments["keep"]]
        starts, stops = sequences.offsets[:-1], sequences.offsets[1:]
        gaps = np.minimum(starts + len(field.head) + front, stops)
        kept = sequences.between(np.stack([starts, gaps + excess], 1).ravel(), np.stack([gaps, stops], 1).ravel())
        return Ragged(kept.values, kept.offsets[::2].copy())

    def counted(self, before: Tokens, after: Tokens) -> tuple[Tokens, Mapping[str, int]]:
        cut = np.diff(before.row_offsets) > np.diff(after.row_offsets)
        earlier = np.zeros(len(cut), bool) if before.truncated is None else before.truncated
        counts = {TRUNCATED: len(before.ids) - len(after.ids), "documents truncated": int((cut & ~earlier).sum())}
        return replace(after, truncated=cut | earlier), counts
