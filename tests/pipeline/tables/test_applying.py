import os
import signal
import time

import pytest

from databundle import DataBundle, DataSet
from databundle.base.errors import UsageError, WorkerDiedError
from databundle.dataset import ApplyResultException
from databundle.loaders import load
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of


@pytest.fixture
def numbers(small_batches):
    return DataSet({"n": range(100)})


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("num_proc", [0, 2])
def test_every_way_gives_the_same_rows(numbers, num_proc, lazy):
    step, options = 1, {"num_proc": num_proc, "lazy": lazy}
    numbers.apply_field(lambda n: n + step, "n", "a", **options)
    numbers.apply(lambda row: row["a"] + step, "b", **options)
    numbers.apply_field_more(lambda b: {"c": b + 1, "d": b + 2} if b % 2 else {"d": b + 2, "c": b + 1}, "b", **options)
    numbers.apply_more(lambda row: {"e": row["d"] + 1}, **options)
    numbers.apply_field(lambda cells: [e + 1 for e in cells], "e", "f", batched=True, **options)
    numbers.apply_more(lambda rows: {"g": [f + 1 for f in rows["f"]]}, batched=True, **options)
    assert bool(recipe_of(numbers).steps) == lazy
    assert list(numbers) == [dict(zip("nabcdefg", range(n, n + 8), strict=True)) for n in range(100)]


def test_results_behave_like_lists(numbers):
    results = numbers.apply_field(str, "n")
    numbers.apply_field(abs, "n", "result")
    expected = list(map(str, range(100)))
    assert results == expected and expected == results and [0, *expected] == [0] + results  # noqa: RUF005
    assert (results[-1], results[:2], results.index("7"), "7" in results) == ("99", ["0", "1"], 7, True)
    assert numbers.apply_more(lambda row: {}) == {}


def test_a_small_dataset_is_shared_among_the_workers():
    pids = DataSet({"n": range(4)}).apply(lambda row: time.sleep(0.05) or os.getpid(), num_proc=2)
    assert len(set(pids) - {os.getpid()}) == 2


@pytest.mark.parametrize("num_proc", [0, 2])
def test_an_error_names_split_row_and_line(tmp_path, small_batches, num_proc):
    (tmp_path / "a.jsonl").write_text("\n" + "".join(f'{{"text": "{n}"}}\n' for n in range(60)))
    bundle = load(tmp_path / "a.jsonl")
    with pytest.raises(ZeroDivisionError, match=r"row 47 of the split 'train', which came from .*a\.jsonl, line 49"):
        bundle.apply_field(lambda text: 1 / (int(text) - 47), "text", "x", num_proc)
    bundle.apply_field(lambda text: 1 / (int(text) - 47), "text", "x", num_proc, lazy=True)
    with pytest.raises(ZeroDivisionError, match=r"a\.jsonl, line 49"):
        bundle["train"][0]


def test_a_killed_worker_is_reported(numbers):
    with pytest.raises(WorkerDiedError):
        numbers.apply_field(lambda n: n == 50 and os.kill(os.getpid(), signal.SIGKILL), "n", "x", num_proc=2)
    assert numbers.get_field_names() == ["n"]


@pytest.mark.parametrize("num_proc", [0, 2])
@pytest.mark.parametrize("row", [1, 32, 99])
def test_the_first_row_fixes_the_fields(numbers, num_proc, row):
    with pytest.raises(ApplyResultException) as caught:
        numbers.apply_field_more(lambda n: {"a": 1} if n == row else {"a": 1, "b": 2}, "n", num_proc=num_proc)
    assert caught.value.index == row
    with pytest.raises(KeyError, match=f"At row {row}"):
        numbers.apply_field_more(lambda n: {"a": 1, "b": 2} if n == row else {"a": 1}, "n", num_proc=num_proc)


def test_wrong_calls(numbers):
    with pytest.raises(ApplyResultException, match="dict of fields, not int"):
        numbers.apply_field_more(abs, "n")
    with pytest.raises(UsageError, match="one for each row"):
        numbers.apply_field(lambda cells: cells[1:], "n", batched=True)
    with pytest.raises(UsageError, match="must be a list"):
        numbers.apply_field(len, "n", batched=True)
    with pytest.raises(UsageError, match="new_field_name"):
        numbers.apply(len, lazy=True)
    with pytest.raises(UsageError, match="first argument"):
        numbers.apply_field("n", "n")


def test_lazy_functions_take_turns_without_limiting_the_run(numbers):
    inside, crowd = [], []

    def slow(n):
        inside.append(n)
        time.sleep(0.0005)
        crowd.append(len(inside))
        inside.pop()

    numbers.apply_field(slow, "n", "a", lazy=True).apply_field(slow, "n", "b", lazy=True)
    assert not crowd and [stage.num_proc for stage in recipe_of(numbers).steps] == [None, None]
    assert sum(map(len, reading.batches(recipe_of(numbers), workers=4))) == 100
    assert crowd == [1] * 200


def test_a_lazy_function_may_read_another_lazy_dataset(numbers):
    squares = numbers[:].apply_field(lambda n: n * n, "n", "n", lazy=True)
    assert numbers.apply_field(lambda n: squares[n]["n"], "n", "n", lazy=True)["n"][-1] == 99 * 99


def test_indexing_runs_a_lazy_function_once(numbers):
    calls = []
    DataBundle(datasets={"train": numbers}).apply_field(calls.append, "n", "x", lazy=True)
    assert (numbers[0]["x"], numbers["x"][5], len(list(numbers))) == (None, None, 100)
    assert sorted(calls) == list(range(100))
