"""The labels of conversations: which tokens are learned, and what no row may be without."""

from dataclasses import replace

import numpy as np
import numpy.typing as npt

from databundle.arrays.batch import Batch
from databundle.arrays.ids import offsets_of
from databundle.arrays.per_token import values_beside
from databundle.arrays.schema import FOLLOWING, NOT_LEARNED, Field, Parallel, Schema, followers
from databundle.arrays.tokens import Tokens
from databundle.base.errors import InputError, RowError

LABELS = "labels"
ALL = "all"  # The `train_on` that needs no labels.
LEARNED = "tokens learned"


def chat_schema(name: str, ids: Field, train_on: str) -> Schema:
    """The field for the ids of conversations, and that for their labels."""
    return {name: replace(ids, train_on=train_on), LABELS: Field(FOLLOWING, parallel=Parallel.by_name(LABELS, name))}


def labels_field(schema: Schema, ids: str) -> str | None:
    """The field that says what is learned of some ids, if they are conversations."""
    if not schema[ids].train_on:
        return None
    rewritten = LABELS if LABELS in schema and not schema[LABELS].parallel and ids != LABELS else None
    return next((name for name, parallel in followers(schema, ids).items() if parallel.role == LABELS), rewritten)


def learned(batch: Batch, labels: str, ids: str, tokens: Tokens) -> npt.NDArray[np.bool_]:
    """For each token."""
    return np.asarray(np.asarray(values_beside(batch, labels, ids, tokens)) != NOT_LEARNED)


def teaches_nothing(batch: Batch, ids: str, labels: str = LABELS, *, but_last: bool = False) -> npt.NDArray[np.bool_]:
    """For each row. A first token does not count, as nothing comes before it to predict it from."""
    tokens = Tokens.read(batch, ids)
    so_far = offsets_of(learned(batch, labels, ids, tokens))
    starts, stops = tokens.row_offsets[:-1], tokens.row_offsets[1:]
    return np.asarray(so_far[np.maximum(stops - but_last, starts)] <= so_far[np.minimum(starts + 1, stops)])


def require_room(tokens: Tokens, row_length: int) -> None:
    """Packing would cut a longer conversation, and its answers would be learned without their questions."""
    lengths = np.diff(tokens.row_offsets)
    for row in np.flatnonzero(lengths > row_length)[:1].tolist():
        problem = f"This conversation has {lengths[row]:,} tokens, and is never split over rows of {row_length:,}."
        raise RowError(row, InputError(f"{problem} Raise --seq-length, or cut it with --max-length {row_length}."))
