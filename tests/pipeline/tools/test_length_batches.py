import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundle, DataBundleError, DataSet, LengthBatchSampler
from databundle.pipes import Tokenize

_SIZES = st.tuples(st.none() | st.integers(1, 9), st.none() | st.integers(20, 90)).filter(any)


@given(st.lists(st.integers(0, 20), max_size=60), _SIZES, st.none() | st.integers(0, 9))
def test_batches_are_those_of_a_sorted_list(lengths, sizes, seed):
    rows, tokens = sizes
    expected = []
    for length in sorted(lengths, reverse=True):
        last = expected[-1] if expected else []
        if not last or len(last) == rows or (tokens and (len(last) + 1) * max(last[0], 1) > tokens):
            expected.append([])
        expected[-1].append(length)
    sampler = LengthBatchSampler(lengths, batch_size=rows, max_tokens=tokens, seed=seed)
    for batches in (list(sampler), list(sampler)):
        assert len(batches) == len(sampler)
        assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
        found = [[lengths[row] for row in batch] for batch in batches]
        assert found == expected if seed is None else sorted(found) == sorted(expected)


def test_each_epoch_has_its_own_order_and_can_be_had_again():
    lengths = np.arange(100) % 5
    sampler, twin, other = (LengthBatchSampler(lengths, batch_size=4, seed=seed) for seed in (0, 0, 1))
    iter(sampler)  # A DataLoader makes one that it never uses.
    first, second = list(sampler), list(sampler)
    assert first == list(twin) != list(other)
    assert set(map(frozenset, first)) != set(map(frozenset, second))
    assert [lengths[batch[0]] for batch in first] != [lengths[batch[0]] for batch in second]
    other = LengthBatchSampler(lengths, batch_size=4)
    other.set_epoch(1)
    assert list(other) == second


def test_the_longest_field_counts():
    data = DataSet({"text": ["a", "bbbb", "cc"], "other": [np.zeros(5), np.zeros(1), np.zeros(1)], "n": [1, 2, 3]})
    data = Tokenize("byte").process(DataBundle(datasets={"train": data}))["train"]
    assert list(LengthBatchSampler(data, batch_size=1, seed=None)) == [[1], [2], [0]]
    assert list(LengthBatchSampler(data, ["input_ids", "other"], max_tokens=8, seed=None)) == [[0], [1, 2]]
    data["n"][0] = 9
    assert list(LengthBatchSampler(data, "n", batch_size=2, seed=None)) == [[0, 2], [1]]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([3, 9, 12], {"max_tokens": 8}, "room for 2 rows, such as row 1. Raise it to 12"),
        ([1], {}, "batch_size, max_tokens or both"),
        ([1], {"batch_size": 0}, "batch_size must be"),
        *((each, {"batch_size": 1}, "a length for every row") for each in ([-1], [1.5], [[1], [1, 2]])),
        (DataSet({"text": ["a"]}), {"batch_size": 1}, "no field 'input_ids'"),
        *(
            (DataSet({"input_ids": cells}), {"batch_size": 1}, "a length for every row")
            for cells in (["text"], [[1], None], [[[1], [2]]])
        ),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(DataBundleError, match=message):
        LengthBatchSampler(data, **options)
