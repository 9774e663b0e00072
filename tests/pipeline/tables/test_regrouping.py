"""The merge sort behind shuffle, sort and `dataset[rows]`, against taking each group directly."""

from itertools import accumulate
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from databundle.arrays import gathering
from databundle.arrays.batch import Batch
from databundle.arrays.cells import to_cells


def numbered(lengths):
    """The batches differ in the type of `other`, and some lack it."""
    batches = []
    for number, (length, end) in enumerate(zip(lengths, accumulate(lengths), strict=True)):
        rows = range(end - length, end)
        columns = {"n": pa.array(rows, pa.int64())}
        if number % 3:
            columns["other"] = pa.array([row if number % 3 == 1 else "x" * row for row in rows])
        batches.append(Batch(pa.RecordBatch.from_pydict(columns)))
    return batches


def cells(batch):
    return [to_cells(batch[name]) for name in ("n", "other")]


@given(st.lists(st.integers(0, 4), min_size=12, max_size=30).filter(any), st.integers(0, 999), st.integers(1, 3))
def test_merging_gives_the_rows_of_each_group(lengths, seed, count):
    batches, starts = numbered(lengths), np.array([0, *accumulate(lengths)])
    groups = np.array_split(np.random.default_rng(seed).integers(0, sum(lengths), 50), count)
    with patch.object(gathering, "_FAN_IN", 2), patch.object(gathering, "batch_bytes", lambda: 200):
        merged = list(gathering.regrouped(batches, groups, ["n", "other"]))
    assert [to_cells(batch["n"]) for batch in merged] == [group.tolist() for group in groups]
    assert list(map(cells, merged)) == [cells(gathering.gathered(batches, starts, it, ["n", "other"])) for it in groups]


def test_no_group_draws_on_every_batch(monkeypatch):
    draws, gathered = [], gathering.gathered

    def counting(batches, starts, positions, *others):
        draws.append(len(np.unique(np.searchsorted(starts, positions, side="right"))))
        return gathered(batches, starts, positions, *others)

    monkeypatch.setattr(gathering, "gathered", counting)
    monkeypatch.setattr(gathering, "_FAN_IN", 4)
    monkeypatch.setenv("DATABUNDLE_BATCH_BYTES", "900")
    batches = [Batch(pa.record_batch({"n": np.arange(100) + 100 * number})) for number in range(64)]
    order = np.random.default_rng(0).permutation(6400)
    merged = gathering.regrouped(batches, np.split(order, 64), ["n"])
    assert [row for batch in merged for row in to_cells(batch["n"])] == order.tolist()
    assert max(draws) <= 8
