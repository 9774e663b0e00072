"""Ends each document with the end-of-document id."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from databundle.arrays.ids import Fate, Marks, Tokens
from databundle.arrays.ragged import Ragged
from databundle.base.errors import UsageError
from databundle.pipes.pipe import Pipe, change_streams
from databundle.pipes.sequences import SequenceStage, dtype_with, earlier_truncation, row_starts, unpadded_marks
from databundle.pipes.special_ids import choose_eod_id
from databundle.pipes.truncate import TruncateStage
from databundle.recipe.stream import Stream
from databundle.tables.bundle import DataBundle
from databundle.tokenizers import TokenVocabulary


class AppendEOD(Pipe):
    """Adds `eod_token` (a token or an id; by default the tokenizer's) to each document's last sequence.

    It adds nothing if the template or an earlier AppendEOD already ends the documents so, unless `always` asks
    for one after the template's. The limit of an earlier Truncate still holds afterwards.
    """

    def __init__(
        self,
        eod_token: str | int | None = None,
        *,
        field_name: str = "input_ids",
        always: bool = False,
        num_proc: int | None = None,
    ) -> None:
        self._token = eod_token
        self._field = field_name
        self._always = always
        self._num_proc = num_proc

    def process(self, data_bundle: DataBundle) -> DataBundle:
        field = self._field
        change_streams(data_bundle, field, lambda stream: stream)  # A missing field is the likelier mistake.
        eod_id = choose_eod_id(data_bundle, field, self._token)
        stage = _Append(field, self._num_proc, eod_token=eod_id, always=self._always)

        @cache
        def truncation(marks: Marks, max_length: int, keep: str) -> TruncateStage:
            return TruncateStage(field, self._num_proc, marks, max_length, keep)

        def append(stream: Stream) -> Stream:
            marks = stream.marks.get(field, Marks())
            if marks.eod == eod_id and (marks.eod_appended or not self._always):
                return stream
            if unpadded_marks(stream, field, "AppendEOD").eod_appended:
                raise UsageError(f"The documents of {field!r} already end with the EOD {marks.eod}, not {eod_id}.")
            if marks.tail[-1:] == (eod_id,) and not self._always:
                return replace(stream, marks={**stream.marks, field: replace(marks, eod=eod_id)})
            marks, limit = replace(marks, eod=eod_id, eod_appended=True), earlier_truncation(stream, field)
            if limit is None:
                return stream.then(stage, {field: marks})
            if stream.stages and isinstance(stream.stages[-1], TruncateStage) and stream.stages[-1].writes == (field,):
                stream = replace(stream, stages=stream.stages[:-1])  # Cutting once counts each document once.
            return stream.then(stage).then(truncation(marks, limit["max_length"], limit["keep"]), {field: marks})

        change_streams(data_bundle, field, append)
        if isinstance(vocab := data_bundle.vocabs.get(field), TokenVocabulary):
            data_bundle.vocabs[field] = TokenVocabulary(vocab.tokenizer, eod_id, vocab.pad_id)
        return data_bundle

    def __repr__(self) -> str:
        return f"AppendEOD({'' if self._token is None else repr(self._token)})"


class _Append(SequenceStage):
    pipe = "AppendEOD"

    def rewrite(self, sequences: Ragged, tokens: Tokens) -> tuple[Ragged, Mapping[str, int]]:
        rows, eod_id = row_starts(tokens), self.arguments["eod_token"]
        ends = np.zeros(len(sequences), np.int64)
        ends[rows[1:][(np.diff(rows) > 0) & (tokens.fates != Fate.HOLLOW)] - 1] = 1
        return Ragged.joined(sequences, Ragged.repeated(eod_id, ends, dtype_with(sequences, eod_id))), {}
