"""A lazy function sees its names as they were when it was added."""

import html
import pickle
from functools import partial

import cloudpickle
import pytest

from databundle import DataSet
from databundle.tables.binding import bound


def notebook(cell):
    names = {"__name__": "__main__", "data": DataSet({"x": [10, 20]}), "partial": partial}
    exec(cell, names)
    return names


@pytest.mark.parametrize("num_proc", [0, 2])
def test_a_loop_in_a_function(num_proc):
    data = DataSet({"x": [10, 20]})
    for step in (1, 2):
        data.apply_field(lambda x: x + step, "x", f"plus{step}", lazy=True, num_proc=num_proc)  # noqa: B023
    assert data[1] == {"x": 20, "plus1": 21, "plus2": 22}


@pytest.mark.parametrize(
    "function",
    ["lambda x: x + step", "lambda x: sum(x + step for _ in 'a')", "add", "lambda x: add(x)", "partial(add, times=3)"],
)
def test_a_loop_in_a_notebook(function):
    names = notebook(f"""
def add(x, times=1):
    return add(x, times - 1) if times > 1 else x + step
for step in (1, 2):
    data.apply_field({function}, "x", f"plus{{step}}", lazy=True)
del step
""")
    assert names["data"][1] == {"x": 20, "plus1": 21, "plus2": 22}


def test_objects_are_not_copied_and_later_names_are_found():
    names = notebook("""
table = {}
for step in (1, 2):
    data.apply_field(lambda x: later(table[x]) + step, "x", f"plus{step}", lazy=True)
table.update({10: 1, 20: 2})
later = lambda x: -x
""")
    assert names["data"][1] == {"x": 20, "plus1": -1, "plus2": 0}


def test_what_a_function_assigns_to_stays_shared():
    names = notebook("""
model = None
def set_up():
    global model
    model = abs
def score(x):
    if model is None:
        set_up()
    return model(-x) + step
for step in (1, 2):
    data.apply_field(score, "x", f"plus{step}", lazy=True)
""")
    assert names["data"][1] == {"x": 20, "plus1": 21, "plus2": 22} and names["model"] is abs
    calls = 0

    def count(x):
        nonlocal calls
        calls += 1
        return later(calls)

    twin, later = bound(count), str
    assert (twin(0), twin(0), calls) == ("1", "2", 2)


def test_twins_can_be_sent_to_other_machines():
    names, twins = notebook("add = lambda x: later(x) + step"), []
    for names["step"] in (1, 2):
        twins.append(bound(names["add"]))
    names["later"] = abs
    assert [twin(-10) for twin in pickle.loads(cloudpickle.dumps(twins))] == [11, 12]


def test_imported_functions_are_left_alone():
    assert bound(html.unescape) is html.unescape and bound(str.lower) is str.lower
