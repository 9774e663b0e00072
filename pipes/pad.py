"""Fills sequences up to a length, or to a multiple."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from databundle.arrays.batch import Batch
from databundle.arrays.ids import PADDED, Offsets, offsets_of
from databundle.arrays.ragged import Ragged
from databundle.arrays.schema import Field
from databundle.arrays.tokens import Fate, Tokens
from databundle.base.errors import InputError, RowError, UsageError
from databundle.pipes.pipe import change_recipes
from databundle.pipes.sequences import (
    INPUT_IDS,
    SequencePipe,
    SequenceStage,
    Target,
    check_positive,
    dtype_with,
    leader_of,
    row_starts,
)
from databundle.pipes.special_ids import choose_pad_id
from databundle.recipe.recipe import Recipe
from databundle.tables.bundle import DataBundle
from databundle.tokenizers.tokenizer import check_choice

_FOLLOWER_BYTES = 16  # A value, and its index on the way.


class Pad(SequencePipe):
    """Pads each sequence to `length`, or to the next multiple of `multiple_of`, or else to an earlier Truncate's limit.

    The token is `pad_token` (a token or an id), else the vocabulary's, else the EOD with a warning.
    """

    def __init__(
        self,
        length: int | None = None,
        *,
        multiple_of: int | None = None,
        side: str = "right",
        pad_token: str | int | None = None,
        field_name: str | Sequence[str] = INPUT_IDS,
        num_proc: int | None = None,
    ) -> None:
        super().__init__(field_name, num_proc)
        check_choice("side", side, ("right", "left"))
        if length is not None and multiple_of is not None:
            raise UsageError("Pad to a length or to a multiple, not to both.")
        self._length = None if length is None else check_positive("length", length)
        self._multiple = None if multiple_of is None else check_positive("multiple_of", multiple_of)
        self._side = side
        self._token = pad_token

    def _is_done(self, field: Field) -> bool:
        return field.pad is not None

    def _process_field(self, bundle: DataBundle, field: str) -> None:
        pad_id = cache(lambda: choose_pad_id(bundle, field, self._token))

        def pad(recipe: Recipe) -> Recipe:
            if (leader := leader_of(recipe, field)) and leader.pad is not None:
                return recipe
            target, length = Target.of(recipe, field, "Pad"), self._length
            if length is None and self._multiple is None:
                if target.field.limit is None:
                    raise UsageError("Pad needs a length, a multiple_of, or a Truncate before it.")
                length = target.field.limit.max_length
            target = target.promising(pad=pad_id(), pad_side=self._side)
            return recipe.then(_Fill(target, self._num_proc, length, self._multiple))

        change_recipes(bundle, field, pad)

    def __repr__(self) -> str:
        return f"Pad(multiple_of={self._multiple})" if self._multiple else f"Pad({self._length or ''})"


class _Fill(SequenceStage):
    pipe = "Pad"

    def __init__(self, target: Target, num_proc: int | None, length: int | None, multiple: int | None) -> None:
        side, pad_id = target.field.pad_side, target.field.pad
        super().__init__(target, num_proc, length=length, multiple_of=multiple, side=side, pad_token=pad_id)
        self.new_id = pad_id or 0

    def added_bytes(self, batch: Batch) -> Offsets:
        tokens = Tokens.read(batch, self.target.name)
        width = tokens.ids.itemsize + _FOLLOWER_BYTES * len(self.target.followers)
        missing = np.maximum(self._missing(np.diff(tokens.offsets)), 0)
        return np.diff(offsets_of(missing * width).take(row_starts(tokens)))

    def _missing(self, lengths: Offsets) -> Offsets:
        length = self.arguments["length"]
        return np.asarray(-lengths % self.arguments["multiple_of"] if length is None else length - lengths)

    def rewrite(self, sequences: Ragged, tokens: Tokens, new_id: int) -> Ragged:
        missing = self._missing(lengths := sequences.lengths)
        for long in np.flatnonzero(missing < 0)[:1]:
            problem = f"A sequence of {lengths[long]:,} tokens cannot be padded to {self.arguments['length']:,}."
            remedy = "Cut it first with --max-length (Truncate), or pad to a greater length."
            raise RowError(tokens.row_at(sequences.offsets[long]), InputError(f"{problem} {remedy}"))
        padding = Ragged.repeated(new_id, missing, dtype_with(sequences, new_id))
        return Ragged.joined(*((sequences, padding) if self.arguments["side"] == "right" else (padding, sequences)))

    def counted(self, before: Tokens, after: Tokens) -> tuple[Tokens, Mapping[str, int]]:
        added = np.diff(after.row_offsets) - np.diff(before.row_offsets)
        return after, {PADDED: int(added[before.fates == Fate.WRITE].sum())}
