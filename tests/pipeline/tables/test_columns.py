import copy
import operator
import pickle
from decimal import Decimal
from unittest.mock import ANY

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import DataSet, FieldArray
from databundle.base.errors import UsageError

OPERATORS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
TEXTS = st.text("aB é😀\uffff\n\ud800", max_size=2)
INTS = st.sampled_from([-1, 0, 1, 2**53, 2**53 + 1, -(2**63), 2**63 - 1, 2**70])
FLOATS = st.sampled_from([-0.0, 0.1, 1.0, 2.0**53, float("nan"), float("inf")])
NUMBERS = INTS | FLOATS | st.booleans() | st.just(Decimal(1))


def plain(compare, cells, value):
    return [(cell is not None or compare in OPERATORS[:2]) and compare(cell, value) for cell in cells]


@pytest.mark.parametrize(
    ("cell", "scalar"), [(TEXTS, TEXTS), (INTS, NUMBERS), (FLOATS, INTS | FLOATS), (INTS | st.booleans(), NUMBERS)]
)
@given(data=st.data())
def test_a_mask_is_what_python_says_of_each_cell(cell, scalar, data):
    cells = data.draw(st.lists(st.none() | cell, max_size=6))
    dataset = DataSet({"x": cells[:3]}).concat(DataSet({"x": cells[3:]}))
    value = data.draw(scalar)
    for compare in OPERATORS:
        mask = compare(dataset["x"], value)
        assert mask.dtype == bool and mask.tolist() == plain(compare, cells, value)


@pytest.mark.parametrize("kind", [pa.int8(), pa.uint64(), pa.float32()])
@pytest.mark.parametrize("value", [-1, 1, 300, 0.1, 2**24 + 1, np.int64(1), np.float32(1)])
def test_narrow_types_are_compared_exactly(kind, value):
    cells = [0.1, 1, 2**24, None] if kind == pa.float32() else [0, 1, 127, None]
    column = DataSet.from_arrow(pa.table({"x": pa.array(cells, kind)}))["x"]
    for compare in OPERATORS:
        assert compare(column, value).tolist() == plain(compare, column, value)


def test_masks_combine_and_select():
    data = DataSet({"label": ["neg", "pos", "pos", None], "text": ["a", "bb", "c", "d"]})
    assert data[data["label"] == "pos"]["text"] == ["bb", "c"]
    assert data[(data["label"] == "pos") & ~(data.apply_field(len, "text") > 1)]["text"] == ["c"]
    assert data[operator.eq(data["label"], None) | operator.gt("b", data["text"])]["text"] == ["a", "d"]
    with pytest.raises(ValueError, match="ambiguous"):
        bool(data["label"] == "pos")
    data["label"][0] = "pos"
    data.append({"label": "pos", "text": "e"})
    assert (data["label"] == "pos").tolist() == [True, True, True, False, True]


def test_anything_but_a_scalar_gives_one_bool():
    column = DataSet({"x": [1, 2]})["x"]
    results = [column == [1, 2], column != [1, 2], column != [1], column == ANY, column == pytest.approx([1, 2])]
    assert repr(results) == "[True, False, True, True, True]"


def test_a_cell_is_compared_whole():
    assert (DataSet({"x": [np.array([1]), [1], 1]})["x"] == 1).tolist() == [False, False, True]
    with pytest.raises(TypeError, match="Row 1 of 'x' is of type str"):
        operator.lt(DataSet({"x": [1, "2"]})["x"], 3)


def test_text_against_a_number_warns(caplog):
    data = DataSet({"text": ["1"], "number": [1]})
    assert (data["text"] == "1").all() and (data["number"] == 1).all() and not caplog.text
    assert not (data["text"] == 1).any() and "'text' holds text" in caplog.text
    assert not (data["number"] == "1").any() and "'number' holds numbers" in caplog.text


def test_bool_reads_what_a_text_says(caplog):
    false, true = ["False", " FALSE", "no", "0", "0.0", "", None, 0], ["True", "yes", "1", "-2", 3]
    assert DataSet({"x": [*false, true]})["x"].bool() == [*[False] * len(false), [True] * len(true)]
    assert not caplog.text
    assert DataSet({"x": ["no", "neg", "pos"]})["x"].bool() == [False, True, True]
    assert caplog.text.count("neither true nor false, such as 'neg'") == 1


def test_a_field_array_by_itself():
    field = FieldArray("x", ["1 2", "3"])
    field.append("4")
    field[0] = "0 2"
    field.pop(1)
    assert (field.name, field.split().int().content, field.get(-1)) == ("x", [[0, 2], [4]], [4])
    for twin in (copy.deepcopy(field), pickle.loads(pickle.dumps(field))):
        twin.append([])
        assert type(twin) is FieldArray and (len(twin), len(field)) == (3, 2)
    with pytest.raises(IndexError, match="no row 2"):
        field.pop(2)


def test_field_arrays_of_a_dataset():
    data = DataSet({"a": [1, 2]})
    data.add_fieldarray("b", FieldArray("other", ["x", "y"]))
    data.add_fieldarray("c", data["a"])
    data.field_arrays["a"][0] = 7
    assert data.field_arrays == {"a": [7, 2], "b": ["x", "y"], "c": [1, 2]}
    assert data["b"].name == "b" and isinstance(data["b"], FieldArray) and type(copy.copy(data["b"])) is list
    with pytest.raises(RuntimeError, match="1 cell, for 2 rows"):
        data.add_fieldarray("d", FieldArray("d", [1]))
    with pytest.raises(TypeError, match="use add_field"):
        data.add_fieldarray("d", [1, 2])
    with pytest.raises(TypeError, match="item assignment"):
        data.field_arrays["d"] = data["a"]
    for change in (data["a"].append, data["a"].pop):
        with pytest.raises(UsageError, match="alone"):
            change(0)
