import copy
import csv
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataBundle, DataSet, Instance
from databundle.arrays.batch import DROPPED, READ
from databundle.base.errors import InputError, UsageError
from databundle.loaders import load
from databundle.recipe import reading
from databundle.recipe.recipe import recipe_of


@pytest.fixture
def dataset():
    return DataSet({"x": [[1, 2], [3], [], [4]], "a": ["A b", "c", "d", "e"]})


def test_instance():
    instance = Instance(a=1, self=2)
    instance["b"] = 3
    instance.add_field("c", "汉")
    assert instance == {"a": 1, "self": 2, "b": 3, "c": "汉"}
    assert repr(instance).splitlines()[1::2] == ["| a | self | b | c  |", "| 1 | 2    | 3 | 汉 |"]


def test_construction():
    assert list(DataSet([Instance(a=1, b=2), Instance(b=4, a=3)])) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert (len(DataSet()), DataSet({"a": []}).get_field_names()) == (0, ["a"])
    with pytest.raises(AssertionError, match="equally long"):
        DataSet({"a": [1], "b": []})
    for wrong in ("text", {"a": "text"}, {1: [1]}, [1]):
        with pytest.raises(ValueError):
            DataSet(wrong)


def test_indexing(dataset):
    dataset[0]["a"] = "a row is a copy"
    assert dataset[0] == {"x": [1, 2], "a": "A b"}
    assert dataset[np.int64(-1)]["a"] == "e"
    assert dataset[1:3]["a"] == dataset[np.array([1, -2])]["a"] == ["c", "d"]
    assert (len(dataset[9:]), dataset[[]].get_field_names()) == (0, ["a", "x"])
    assert "x" in dataset and not dataset.has_field("y") and dataset.get_length() == 4
    for index, error in [(4, IndexError), ([0, -5], IndexError), ("y", KeyError), (0.5, KeyError), ([True], TypeError)]:
        with pytest.raises(error):
            dataset[index]


def test_rows_need_the_same_fields(dataset):
    with pytest.raises(KeyError, match="needs"):
        dataset[0] = {"x": []}
    with pytest.raises(ValueError, match="needs"):
        dataset.append(Instance(x=[], a="", b=1))
    with pytest.raises(RuntimeError, match="1 cell, for 4 rows"):
        dataset.add_field("y", [1])
    assert (len(dataset), dataset.get_field_names()) == (4, ["a", "x"])


def test_columns(dataset):
    column = dataset["a"]
    assert column.content == list(column) == ["A b", "c", "d", "e"] and type(column.content) is list
    assert (column[-1], column[1:3], column.get([3, 1]), len(column)) == ("e", ["c", "d"], ["e", "c"], 4)
    assert column != ["A b"] and repr(column) == repr(column.content)
    assert column.upper(inplace=False) == ["A B", "C", "D", "E"]
    assert column.split().lower() is column
    assert dataset["a"] == column == [["a", "b"], ["c"], ["d"], ["e"]]
    column[1] = ["a"]
    assert dataset["a"].value_count() == Counter(a=2, b=1, d=1, e=1)
    numbers = DataSet({"n": ["0", ["2"]]})["n"]
    assert [repr(convert()) for convert in (numbers.int, numbers.float, numbers.bool)] == [
        "[0, [2]]",
        "[0.0, [2.0]]",
        "[False, [True]]",
    ]


def test_field_methods(dataset):
    assert dataset.copy_field("x", "y").rename_field("y", "z").delete_field("a").add_seq_len("z") is dataset
    assert dataset[0] == {"x": [1, 2], "z": [1, 2], "seq_len": 2}
    for method in (dataset.copy_field, dataset.rename_field, dataset.add_seq_len):
        with pytest.raises(KeyError, match=r"no field 'a'. The fields are \['seq_len', 'x', 'z'\]"):
            method("a", "b")
    assert dataset.rename_field("x", "x")["x"][0] == [1, 2]
    dataset.delete_field("x").delete_field("z").delete_field("seq_len").add_field("new", [1])
    assert list(dataset) == [{"new": 1}]


def test_copying_a_field_copies_its_objects():
    dataset = DataSet({"x": [np.random.default_rng(0)]}).copy_field("x", "y")
    assert dataset[0]["x"].random() == dataset[0]["y"].random() != dataset[0]["x"].random()


def test_split():
    dataset = DataSet({"n": range(10)})
    np.random.seed(1)
    np.random.shuffle(order := list(range(10)))
    np.random.seed(1)
    assert [part["n"] for part in dataset.split(0.35)] == [order[:3], order[3:]]
    assert dataset.split(0.2, shuffle=False)[0]["n"] == [0, 1]
    for part, ratio, error in [
        (dataset, 1, AssertionError),
        (dataset, 0.01, IndexError),
        (dataset[:1], 0.5, ValueError),
    ]:
        with pytest.raises(error):
            part.split(ratio)


def test_concat(dataset):
    other = DataSet({"ids": [[9]], "a": ["z"], "extra": [0]})
    with pytest.raises(RuntimeError, match=r"lacks the fields \['x'\]"):
        dataset.concat(other)
    assert dataset.concat(other, inplace=False, field_mapping={"ids": "x"})[4] == {"x": [9], "a": "z"}
    assert dataset.concat(dataset) is dataset and len(dataset) == 8


def test_derived_datasets_have_their_own_copy_of_the_pad_settings(dataset):
    assert dataset.set_pad("x", -1, backend="raw") is dataset.set_ignore("a") is dataset.collator
    for part in (dataset[:2], dataset[[0, 1]], dataset.drop(lambda row: False, inplace=False), copy.deepcopy(dataset)):
        assert part.collator([part[0], part[1]]) == {"x": [[1, 2], [3, -1]]}
        part.set_pad("x", 7)
    dataset.rename_field("x", "y")
    assert dataset.collator([dataset[0], dataset[1]]) == {"y": [[1, 2], [3, -1]]}


cells = st.sampled_from([0, 0.5, None, "long " * 30, [], [1], (1,)])
steps = st.tuples(
    st.sampled_from(["append", "set", "set cell", "delete", "slice", "take", "drop", "apply", "concat", "add"]),
    st.integers(0, 30),
    cells,
)


@given(st.lists(cells, max_size=12), st.lists(steps, max_size=10))
def test_any_sequence_of_edits_acts_as_on_a_list(small_batches, first, steps):
    dataset, model = DataSet({"x": first}), list(first)
    for step, number, cell in steps:
        row = number % max(len(model), 1)
        if step == "append" or not model:
            dataset.append({"x": cell})
            model.append(cell)
        elif step == "set":
            dataset[row], model[row] = {"x": cell}, cell
        elif step == "set cell":
            dataset["x"][row] = model[row] = cell
        elif step == "delete":
            dataset.delete_instance(row)
            del model[row]
        elif step == "slice":
            dataset, model = dataset[row:], model[row:]
        elif step == "take":
            dataset, model = dataset[[row, -1, 0, row]], [model[row], model[-1], model[0], model[row]]
        elif step == "drop":
            dataset.drop(lambda instance, cell=cell: instance["x"] == cell)
            model = [old for old in model if old != cell]
        elif step == "apply":
            dataset.apply_field(lambda old: [old], "x", "x", lazy=bool(number % 2))
            model = [[old] for old in model]
        elif step == "concat":
            dataset.concat(dataset)
            model += model
        else:
            dataset.add_field("x", model := model[::-1])
        assert len(dataset) == len(model)
        if number % 3:
            assert dataset["x"] == [dataset[row]["x"] for row in range(len(model))] == model
    assert [row["x"] for row in dataset] == model


def test_appending_and_reading_in_turn_leaves_few_batches():
    dataset = DataSet()
    for number in range(300):
        dataset.append(Instance(n=number))
        assert dataset[-1:]["n"] == [number]
    assert len(list(reading.batches(recipe_of(dataset)))) == 3


def test_records_read_equal_records_kept_and_dropped(tmp_path, small_batches):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{n}"}}\n' if n % 10 else "{\n" for n in range(1, 101)))
    bundle = load(tmp_path / "a.jsonl", on_error="skip")
    bundle.apply_field(lambda text: int(text) if int(text) % 7 else text, "text", "mixed", num_proc=2)
    bundle.drop(lambda row: int(row["text"]) < 6)["train"].delete_instance(0).append({"text": "new", "mixed": 1})
    bundle.save(tmp_path / "saved")
    recipe = recipe_of(DataSet.load(tmp_path / "saved"))
    batches = list(reading.route_of(recipe).batches())
    counts = sum((batch.counts for batch in batches), Counter())
    assert counts["", READ] == 101 and sum(map(len, batches)) == 85
    assert sorted(count for (_, what), count in counts.items() if what.startswith(DROPPED)) == [1, 5, 10]
    assert [record.line for batch in batches for record in batch.bad] == list(range(10, 101, 10))
    assert next(filter(None, batches)).place(0)[1] == 7
    assert {"pipe": "a user's function"} in recipe.history()


def test_arrow_both_ways():
    table = pa.table({"ids": [[1], [2, 3]]})
    dataset = DataSet.from_arrow(table)
    dataset.apply_field(tuple, "ids", "tuples", lazy=True)
    dataset.add_field("arrays", [np.eye(1), np.eye(2)])
    dataset.add_field("numbers", [1, 0.5])
    back = dataset.to_arrow()
    assert back.to_pylist()[0] == {"ids": [1], "tuples": [1], "arrays": [[1.0]], "numbers": 1.0}
    assert "\x1f" not in str(back.schema)
    assert back["ids"].chunk(0).values.buffers()[1].address == table["ids"].chunk(0).values.buffers()[1].address
    dataset.add_field("mixed", [1, "a"])
    with pytest.raises(InputError, match="'mixed'"):
        dataset.to_arrow()
    with pytest.raises(UsageError, match="same name"):
        DataSet.from_arrow(pa.table([[1], [2]], ["a", "a"]))


def test_pandas_both_ways():
    import pandas

    cells = {"n": [1, 2], "gap": [1, None], "text": ["a", "b"], "ids": [[1], []], "mixed": [(1,), "a"]}
    frame = DataSet(cells).to_pandas()
    assert frame.to_dict("list") == cells and frame["n"].dtype == "int64"
    frame["kind"], frame[0] = pandas.Categorical(["x", None]), [float("inf"), 0.5]
    dataset = DataSet.from_pandas(frame)
    frame.loc[0, "n"] = 9
    assert dataset.get_all_fields() == {**cells, "kind": ["x", None], "0": [float("inf"), 0.5]}


def test_hugging_face_both_ways():
    import datasets

    train = datasets.Dataset.from_dict({"text": ["a b", "c", "d"]})
    bundle = DataBundle.from_datasets(datasets.DatasetDict(train=train, test=train.select([2, 0])))
    back = bundle.apply_field(str.split, "text", "words", lazy=True).to_datasets()
    assert back["test"][:] == {"text": ["d", "a b"], "words": [["d"], ["a", "b"]]}
    assert len({split.data.table["text"].chunk(0).buffers()[2].address for split in (train, back["train"])}) == 1
    assert back["train"].map(lambda row: {"n": len(row["words"])})["n"] == [2, 1, 1]


@pytest.mark.parametrize(("escape", "formula"), [(True, "'=1+1"), (False, "=1+1")])
def test_csv(tmp_path, caplog, escape, formula):
    DataSet({"text": ['é,"\n', "=1+1"], "n": [-1, None]}).to_csv(tmp_path / "a.csv", escape_formulas=escape)
    with open(tmp_path / "a.csv", encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [["text", "n"], ['é,"\n', "-1"], [formula, ""]]
    assert ("1 cell got" in caplog.text) == escape
