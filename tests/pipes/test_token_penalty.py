import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle.base.errors import InputError
from databundle.pipes import get_token_penalty_once


def test_example():
    logits = np.array([[2, -2, 0, 4]], np.float32)
    assert get_token_penalty_once([[0, 0, 1, 2, -1]], logits, [2]).tolist() == [[1, -4, 0, 4]]
    assert get_token_penalty_once([[]], logits, [2]).tolist() == logits.tolist() == [[2, -2, 0, 4]]


@given(st.integers(0, 999), st.sampled_from([np.float16, np.float32]), st.sampled_from([0, 5, 1000]), st.booleans())
def test_matches_the_definition(seed, dtype, length, as_column):
    rng = np.random.default_rng(seed)
    logits, ids = rng.normal(size=(3, 900)).astype(dtype), rng.integers(-300, 900, (3, length))
    scores, expected = np.array([1.2, 0.7, 3], dtype), logits.copy()
    for row, score in enumerate(scores.astype(np.float32)):
        for id_ in {id_ for id_ in ids[row].tolist() if id_ >= 0}:
            value = np.float32(logits[row, id_])
            expected[row, id_] = value * score if value < 0 else value / score
    result = get_token_penalty_once(ids, logits, scores[:, None] if as_column else scores)
    assert (result.dtype, result.tobytes()) == (dtype, expected.tobytes())


@pytest.mark.parametrize(
    ("ids", "dtype", "scores", "message"),
    [
        ([[0], [4]], "f4", [2, 2], "Row 1 of pre_ids has the id 4"),
        ([[0], [1]], "f8", [2, 2], "not float64"),
        ([[0.5], [1]], "f4", [2, 2], "must be integers"),
        ([[0]], "f4", [2, 2], r"not \[1, 1\], \[2, 4\], \[2\]"),
        ([[0], [1]], "f4", [[2, 2]], "must be"),
    ],
)
def test_refusals(ids, dtype, scores, message):
    with pytest.raises(InputError, match=message):
        get_token_penalty_once(ids, np.ones((2, 4), dtype), scores)
