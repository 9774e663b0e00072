"""Cuts sequences to a length."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from databundle.arrays.ids import TRUNCATED, Marks, Tokens
from databundle.arrays.ragged import Ragged
from databundle.base.errors import UsageError
from databundle.pipes.pipe import Pipe, change_streams
from databundle.pipes.sequences import SequenceStage, check_positive, row_starts, unpadded_marks
from databundle.recipe.stream import Stream
from databundle.tables.bundle import DataBundle
from databundle.tokenizers.tokenizer import check_choice


class Truncate(Pipe):
    """Keeps the "head" or the "tail" of each longer sequence, or with "both", half of each.

    `max_length` includes the EOD and the template's ids, which survive the cut.
    """

    def __init__(
        self, max_length: int, keep: str = "head", *, field_name: str = "input_ids", num_proc: int | None = None
    ) -> None:
        check_choice("keep", keep, ("head", "tail", "both"))
        self._max_length = check_positive("max_length", max_length)
        self._keep = keep
        self._field = field_name
        self._num_proc = num_proc

    def process(self, data_bundle: DataBundle) -> DataBundle:
        @cache
        def stage(marks: Marks) -> TruncateStage:
            return TruncateStage(self._field, self._num_proc, marks, self._max_length, self._keep)

        def truncate(stream: Stream) -> Stream:
            marks = unpadded_marks(stream, self._field, "Truncate")
            return stream.then(stage(marks), {self._field: marks})

        return change_streams(data_bundle, self._field, truncate)

    def __repr__(self) -> str:
        return f"Truncate({self._max_length}, {self._keep!r})"


class TruncateStage(SequenceStage):
    pipe = "Truncate"

    def __init__(self, field_name: str, num_proc: int | None, marks: Marks, max_length: int, keep: str) -> None:
        super().__init__(field_name, num_proc, max_length=max_length, keep=keep)
        self._marks = marks
        if max_length <= (special := len(marks.head) + len(marks.tail) + marks.eod_appended):
            raise UsageError(
                f"A maximum length of {max_length} leaves no room for text beside {special} special "
                f"token{'s' * (special > 1)}. Raise --max-length."
            )

    def rewrite(self, sequences: Ragged, tokens: Tokens) -> tuple[Ragged, Mapping[str, int]]:
        max_length, marks, rows = self.arguments["max_length"], self._marks, row_starts(tokens)
        excess = np.maximum(sequences.lengths - max_length, 0)
        if not excess.any():
            return sequences, {}
        room = np.full(len(sequences), max_length - len(marks.head) - len(marks.tail))
        room[rows[1:][np.diff(rows) > 0] - 1] -= marks.eod_appended
        front = {"head": room, "tail": 0, "both": (room + 1) // 2}[self.arguments["keep"]]
        starts, stops = sequences.offsets[:-1], sequences.offsets[1:]
        gaps = np.minimum(starts + len(marks.head) + front, stops)
        kept = sequences.between(np.stack([starts, gaps + excess], 1).ravel(), np.stack([gaps, stops], 1).ravel())
        cut_rows = np.diff(np.searchsorted(np.flatnonzero(excess), rows))
        counts = {TRUNCATED: excess.sum(), "documents truncated": np.count_nonzero(cut_rows)}
        return Ragged(kept.values, kept.offsets[::2].copy()), counts
