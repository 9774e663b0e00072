"""Fills sequences up to a length, or to a multiple."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from databundle.arrays.batch import Batch
from databundle.arrays.ids import PADDED, Fate, Offsets, Tokens, offsets_of
from databundle.arrays.ragged import Ragged
from databundle.base.errors import InputError, RowError, UsageError
from databundle.pipes.pipe import Pipe, change_streams
from databundle.pipes.sequences import (
    SequenceStage,
    check_positive,
    dtype_with,
    earlier_truncation,
    row_starts,
    unpadded_marks,
)
from databundle.pipes.special_ids import choose_pad_id
from databundle.recipe.growth import GrowingStage
from databundle.recipe.stream import Stream
from databundle.tables.bundle import DataBundle
from databundle.tokenizers.tokenizer import check_choice


class Pad(Pipe):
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
        field_name: str = "input_ids",
        num_proc: int | None = None,
    ) -> None:
        check_choice("side", side, ("right", "left"))
        if length is not None and multiple_of is not None:
            raise UsageError("Pad to a length or to a multiple, not to both.")
        self._length = None if length is None else check_positive("length", length)
        self._multiple = None if multiple_of is None else check_positive("multiple_of", multiple_of)
        self._side = side
        self._token = pad_token
        self._field = field_name
        self._num_proc = num_proc

    def process(self, data_bundle: DataBundle) -> DataBundle:
        field = self._field

        @cache
        def stage(length: int | None) -> _Fill:
            pad_id = choose_pad_id(data_bundle, field, self._token)
            arguments = {"length": length, "multiple_of": self._multiple, "side": self._side, "pad_token": pad_id}
            return _Fill(field, self._num_proc, **arguments)

        def pad(stream: Stream) -> Stream:
            marks, length = unpadded_marks(stream, field, "Pad"), self._length
            if length is None and self._multiple is None:
                if (truncation := earlier_truncation(stream, field)) is None:
                    raise UsageError("Pad needs a length, a multiple_of, or a Truncate before it.")
                length = truncation["max_length"]
            fill = stage(length)
            return stream.then(fill, {field: replace(marks, pad=fill.arguments["pad_token"], pad_side=self._side)})

        return change_streams(data_bundle, field, pad)

    def __repr__(self) -> str:
        return f"Pad(multiple_of={self._multiple})" if self._multiple else f"Pad({self._length or ''})"


class _Fill(SequenceStage, GrowingStage):
    pipe = "Pad"

    def added_bytes(self, batch: Batch) -> Offsets:
        try:
            tokens = Tokens.read(batch, self.field_name)
        except RowError:  # The stage itself says so.
            return np.zeros(len(batch), np.int64)
        missing = np.maximum(self._missing(np.diff(tokens.offsets)), 0)
        return np.diff(offsets_of(missing * tokens.ids.itemsize).take(row_starts(tokens)))

    def _missing(self, lengths: Offsets) -> Offsets:
        length = self.arguments["length"]
        return np.asarray(-lengths % self.arguments["multiple_of"] if length is None else length - lengths)

    def rewrite(self, sequences: Ragged, tokens: Tokens) -> tuple[Ragged, Mapping[str, int]]:
        length, pad_id, lengths = self.arguments["length"], self.arguments["pad_token"], sequences.lengths
        missing = self._missing(lengths)
        for long in np.flatnonzero(missing < 0)[:1]:
            problem = f"A sequence of {lengths[long]:,} tokens cannot be padded to {length:,}."
            remedy = "Cut it first with --max-length (Truncate), or pad to a greater length."
            raise RowError(tokens.row_at(sequences.offsets[long]), InputError(f"{problem} {remedy}"))
        padding = Ragged.repeated(pad_id, missing, dtype_with(sequences, pad_id))
        parts = (sequences, padding) if self.arguments["side"] == "right" else (padding, sequences)
        written = np.diff(padding.offsets[row_starts(tokens)])[tokens.fates == Fate.WRITE]
        return Ragged.joined(*parts), {PADDED: written.sum()}
