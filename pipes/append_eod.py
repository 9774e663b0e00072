"""Ends each document with the end-of-document id."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from databundle.arrays.ids import Offsets, offsets_of
from databundle.arrays.ragged import Ragged
from databundle.arrays.schema import NOT_LEARNED, TAGS, Field, Parallel
from databundle.arrays.tokens import Fate, Tokens
from databundle.base.errors import UsageError
from databundle.pipes.pipe import change_recipes, having
from databundle.pipes.sequences import INPUT_IDS, SequencePipe, SequenceStage, Target, dtype_with, leader_of, row_starts
from databundle.pipes.special_ids import choose_eod_id
from databundle.pipes.truncate import TruncateStage
from databundle.recipe.recipe import Recipe, recipe_of
from databundle.tables.bundle import DataBundle
from databundle.tokenizers import TokenVocabulary


class AppendEOD(SequencePipe):
    """Adds `eod_token` (a token or an id; by default the tokenizer's) to each document's last sequence.

    It adds nothing if the template or an earlier AppendEOD already ends the documents so, unless `always` asks
    for one after the template's. The limit of an earlier Truncate still holds afterwards.
    """

    def __init__(
        self,
        eod_token: str | int | None = None,
        *,
        field_name: str | Sequence[str] = INPUT_IDS,
        always: bool = False,
        num_proc: int | None = None,
    ) -> None:
        super().__init__(field_name, num_proc)
        self._token = eod_token
        self._always = always

    def _is_done(self, field: Field) -> bool:
        return field.eod_appended or (field.eod is not None and not self._always)

    def _process_field(self, bundle: DataBundle, field: str) -> None:
        leaders = [leader_of(recipe_of(dataset), field) for dataset in having(bundle, field).values()]
        if all(leader and leader.eod_appended for leader in leaders):
            return
        eod_id = choose_eod_id(bundle, field, self._token)

        def append(recipe: Recipe) -> Recipe:
            known = recipe.schema[field]
            if (
                known.eod_appended
                if known.eod is None
                else known.eod == eod_id and (known.eod_appended or not self._always)
            ):
                return recipe
            target = Target.of(recipe, field, "AppendEOD")
            if known.eod_appended:
                raise UsageError(f"The documents of {field!r} already end with the EOD {known.eod}, not {eod_id}.")
            if known.tail[-1:] == (eod_id,) and not self._always:
                return recipe.knowing({field: replace(known, eod=eod_id)})
            target = target.promising(eod=eod_id, eod_appended=True)
            recipe = recipe.then(_Append(target, self._num_proc, eod_token=eod_id, always=self._always))
            return recipe.then(TruncateStage(target, self._num_proc, known.limit)) if known.limit else recipe

        change_recipes(bundle, field, append)
        if isinstance(vocab := bundle.vocabs.get(field), TokenVocabulary):
            bundle.vocabs[field] = TokenVocabulary(vocab.tokenizer, eod_id, vocab.pad_id)

    def __repr__(self) -> str:
        return f"AppendEOD({'' if self._token is None else repr(self._token)})"


class _Append(SequenceStage):
    pipe = "AppendEOD"

    def __init__(self, target: Target, num_proc: int | None, *, eod_token: int, always: bool) -> None:
        super().__init__(target, num_proc, eod_token=eod_token, always=always)
        self.new_id = eod_token

    def rewrite(self, sequences: Ragged, tokens: Tokens, new_id: int) -> Ragged:
        ends = np.zeros(len(sequences), np.int64)
        ends[_last_sequences(tokens)] = 1
        return Ragged.joined(sequences, Ragged.repeated(new_id, ends, dtype_with(sequences, new_id)))

    def added_values(self, parallel: Parallel, values: pa.Array, tokens: Tokens) -> tuple[list[Any], Offsets | int]:
        last, added = _last_sequences(tokens), len(values)
        starts, stops = tokens.offsets[last], tokens.offsets[last + 1]
        if parallel.role == "labels" and self.target.field.train_on:
            return [self.new_id], added
        if parallel.role == "labels":
            return [NOT_LEARNED, self.new_id], added + _learns_its_ids(values, tokens, starts, stops)
        if parallel.role in ("attention_mask", "word_ids", TAGS):
            return [1 if parallel.role == "attention_mask" else parallel.fill], added
        return [1 if parallel.role == "loss_mask" else parallel.fill], np.where(stops > starts, stops - 1, added)


def _last_sequences(tokens: Tokens) -> Offsets:
    rows = row_starts(tokens)
    return np.asarray(rows[1:][(np.diff(rows) > 0) & (tokens.fates != Fate.HOLLOW)] - 1)


def _learns_its_ids(values: pa.Array, tokens: Tokens, starts: Offsets, stops: Offsets) -> Offsets:
    """1 where the labels are a language model's, learned up to the end. A tagger's say nothing about an EOD."""
    if not pa.types.is_integer(values.type):
        return np.where(stops == starts, 1, 0)
    labels = values.cast(pa.int64()).fill_null(NOT_LEARNED).to_numpy()
    strays = offsets_of((labels != tokens.ids) & (labels != NOT_LEARNED))
    ends_learned = np.append(labels != NOT_LEARNED, True)[np.where(stops > starts, stops - 1, len(labels))]
    learns: Offsets = ((strays[stops] == strays[starts]) & ends_learned).astype(np.int64)
    return learns
