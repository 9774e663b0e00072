"""Cuts sequences to a length."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from databundle.arrays.batch import Batch
from databundle.arrays.drops import Cause
from databundle.arrays.ids import TRUNCATED, Offsets
from databundle.arrays.labels import LABELS, teaches_nothing
from databundle.arrays.ragged import Ragged
from databundle.arrays.schema import Field, Limit
from databundle.arrays.tokens import Tokens
from databundle.base.errors import UsageError
from databundle.pipes.pipe import change_recipes
from databundle.pipes.sequences import (
    INPUT_IDS,
    SequencePipe,
    SequenceStage,
    Target,
    check_positive,
    leader_of,
    row_starts,
)
from databundle.recipe.recipe import Recipe
from databundle.tables.bundle import DataBundle
from databundle.tokenizers.tokenizer import check_choice

_UNLEARNED = "no label left after truncation"
_HINT = "A conversation is dropped if --max-length cuts off all that it teaches."


class Truncate(SequencePipe):
    """Keeps the "head" or the "tail" of each longer sequence, or with "both", half of each.

    `max_length` includes the EOD and the template's ids, which survive the cut. A conversation that loses its end
    loses its EOD too, and one that is left with no label is dropped. Of a pair, the longer text is cut first.
    """

    def __init__(
        self,
        max_length: int,
        keep: str = "head",
        *,
        field_name: str | Sequence[str] = INPUT_IDS,
        num_proc: int | None = None,
    ) -> None:
        super().__init__(field_name, num_proc)
        check_choice("keep", keep, ("head", "tail", "both"))
        self._limit = Limit(check_positive("max_length", max_length), keep)

    def _is_done(self, field: Field) -> bool:
        return field.limit is not None

    def _process_field(self, bundle: DataBundle, field: str) -> None:
        def truncate(recipe: Recipe) -> Recipe:
            if (leader := leader_of(recipe, field)) and leader.limit == self._limit:
                return recipe
            known = recipe.schema[field]
            if known.train_on and known.limit:  # AppendEOD tells from the one limit which answers were cut.
                if known.limit.keep != self._limit.keep:
                    raise UsageError(f"These conversations were cut with keep={known.limit.keep!r}. Cut them one way.")
                if known.limit.max_length <= self._limit.max_length:
                    return recipe
            return recipe.then(TruncateStage(Target.of(recipe, field, "Truncate"), self._num_proc, self._limit))

        change_recipes(bundle, field, truncate)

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
        if limit.max_length <= (special := field.template_length + self._keeps_eod):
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
        field, (excess, room) = self.target.field, self._excess_and_room(tokens)
        if not excess.any():
            return sequences
        starts, stops = sequences.offsets[:-1], sequences.offsets[1:]
        texts = [(starts + len(field.head), room, excess)]  # Where each begins, the ids it keeps, and those it loses.
        if field.middle is not None and (first := tokens.first_lengths) is not None:
            share = _first_share(tokens, excess, room)
            second = starts + len(field.head) + first + len(field.middle)
            texts = [(texts[0][0], share, first - share), (second, room - share, excess - (first - share))]
        edges = [starts]
        for start, stays, goes in texts:
            front = {"head": stays, "tail": np.zeros_like(stays), "both": (stays + 1) // 2}[self.arguments["keep"]]
            gap = np.minimum(start + front, stops)
            edges += [gap, gap + goes]
        pieces = np.stack([*edges, stops], 1).ravel()
        kept = sequences.between(pieces[::2], pieces[1::2])
        return Ragged(kept.values, kept.offsets[:: len(texts) + 1].copy())

    def _excess_and_room(self, tokens: Tokens) -> tuple[Offsets, Offsets]:
        """For each sequence: the ids that must go, and how many of its text's may stay."""
        max_length, lengths, rows = self.arguments["max_length"], np.diff(tokens.offsets), row_starts(tokens)
        room = np.full(len(lengths), max_length - self.target.field.template_length)
        room[rows[1:][np.diff(rows) > 0] - 1] -= self._keeps_eod
        return np.maximum(lengths - max_length, 0), room

    def counted(self, before: Tokens, after: Tokens) -> tuple[Tokens, Mapping[str, int]]:
        cut = np.diff(before.row_offsets) > np.diff(after.row_offsets)
        earlier = np.zeros(len(cut), bool) if before.truncated is None else before.truncated
        counts = {TRUNCATED: len(before.ids) - len(after.ids), "documents truncated": int((cut & ~earlier).sum())}
        if before.first_lengths is not None:
            after = replace(after, first_lengths=_first_share(before, *self._excess_and_room(before)))
        return replace(after, truncated=cut | earlier), counts


def _first_share(tokens: Tokens, excess: Offsets, room: Offsets) -> Offsets:
    """How many ids a pair's first text keeps. As in tokenizers, the odd one is the longer's, or else the second's."""
    first, was_longer = tokens.first_lengths, tokens.first_was_longer
    assert first is not None and was_longer is not None
    second = room + excess - first
    return np.asarray(np.minimum(first, np.maximum(room - second, (room + was_longer) // 2)))
