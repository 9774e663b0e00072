"""What AppendEOD, Truncate and Pad share: each rewrites the sequences of one field of ids."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from databundle.arrays.batch import Batch
from databundle.arrays.ids import Marks, Tokens
from databundle.arrays.ragged import Ragged
from databundle.base.errors import UsageError
from databundle.recipe.stage import Stage
from databundle.recipe.stream import Stream

_PIPES = ("Tokenize", "AppendEOD", "Truncate", "Pad", "FixText")


class SequenceStage(Stage):
    pipe: str

    def __init__(self, field_name: str, num_proc: int | None, **arguments: Any) -> None:
        self.field_name = field_name
        self.writes = (field_name,)
        self.num_proc = num_proc
        self.arguments = {**arguments, "field_name": field_name}

    @abstractmethod
    def rewrite(self, sequences: Ragged, tokens: Tokens) -> tuple[Ragged, Mapping[str, int]]:
        """The new sequences, and what to count."""

    def __call__(self, batch: Batch) -> Batch:
        tokens = Tokens.read(batch, self.field_name)
        sequences, counts = self.rewrite(Ragged(tokens.ids, tokens.offsets), tokens)
        for what, amount in counts.items():
            batch = batch.counted(what, amount, self.field_name)
        return replace(tokens, ids=sequences.values, offsets=sequences.offsets).store(batch, self.field_name)

    def describe(self) -> Mapping[str, Any]:
        return {"pipe": self.pipe, "arguments": self.arguments}


def row_starts(tokens: Tokens) -> Any:
    """Each row's first sequence, and then the number of sequences."""
    return np.arange(len(tokens.offsets)) if tokens.documents is None else tokens.documents


def dtype_with(sequences: Ragged, token_id: int) -> np.dtype[Any]:
    """The type of the ids, widened if a new id does not fit it."""
    dtype = sequences.values.dtype
    return dtype if token_id <= np.iinfo(dtype).max else np.dtype(np.int64)


def unpadded_marks(stream: Stream, field_name: str, pipe: str) -> Marks:
    marks = stream.marks.get(field_name, Marks())
    if marks.pad is not None or stream.arrangement.packing:
        raise UsageError(f"{field_name!r} is already padded or packed, which must come last. Put {pipe} before that.")
    return marks


def earlier_truncation(stream: Stream, field_name: str) -> Mapping[str, Any] | None:
    """The arguments of the last Truncate on a field, unless something may have rewritten the field since."""
    for step in reversed(stream.history()):
        arguments = step.get("arguments", {})
        if step["pipe"] not in _PIPES or arguments.get("new_field_name") == field_name:
            break
        if step["pipe"] == "Truncate" and arguments["field_name"] == field_name:
            return dict(arguments)
    return None


def check_positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 < value < 2**31:
        raise UsageError(f"{name} must be a whole number from 1 to {2**31 - 1}, not {value!r}.")
    return int(value)
