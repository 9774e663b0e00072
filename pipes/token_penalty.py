"""The repetition penalty of text generation."""

import sys
from typing import Any, TypeVar

import numpy as np

from databundle.base.errors import InputError

Logits = TypeVar("Logits")


def get_token_penalty_once(pre_ids: Any, logits: Logits, penalty_scores: Any) -> Logits:
    """New logits [B, V] in which each id of `pre_ids` [B, N] is penalised once, by its row's score ([B] or [B, 1]).

    A negative logit is multiplied by the score and any other is divided by it. Negative ids are padding.
    """
    result: Any
    library: Any = sys.modules.get("torch")
    if library and isinstance(logits, library.Tensor):
        result = logits.clone()
        place = {"device": result.device}
    else:
        result, library, place = np.array(logits), np, {}
    cast = np.asarray if library is np else library.as_tensor
    if str(result.dtype).removeprefix("torch.") not in ("float32", "float16", "bfloat16"):
        raise InputError(f"logits must be float32, float16 or bfloat16, not {result.dtype}. Convert them first.")
    ids, scores = cast(pre_ids, **place), cast(penalty_scores, dtype=result.dtype, **place)
    rows = tuple(result.shape[:1])
    if result.ndim != 2 or ids.ndim != 2 or tuple(ids.shape[:1]) != rows or scores.shape not in (rows, (*rows, 1)):
        shapes = ", ".join(str(list(array.shape)) for array in (ids, result, scores))
        raise InputError(f"pre_ids, logits and penalty_scores must be [B, N], [B, V] and [B] or [B, 1], not {shapes}.")
    if "int" not in str(ids.dtype) and 0 not in ids.shape:
        raise InputError(f"pre_ids must be integers, not {ids.dtype}.")
    ids = cast(ids, dtype=library.int64)
    row, column = library.where(ids >= 0)
    seen = ids[row, column]
    if len(seen) and seen.max() >= result.shape[1]:
        raise InputError(
            f"Row {int(row[seen.argmax()])} of pre_ids has the id {int(seen.max())}, but there are only "
            f"{result.shape[1]} logits. Pad with -1, and check that the tokenizer is the model's."
        )
    # Every copy of a repeated id reads the original logit and writes the same value.
    values, penalties = (cast(array, dtype=library.float32) for array in (result[row, seen], scores.reshape(-1)[row]))
    penalised = library.where(values < 0, values * penalties, values / penalties)
    result[row, seen] = cast(penalised, dtype=result.dtype)
    return result  # type: ignore[no-any-return]
