import copy
import json
import sys
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from databundle import Collator
from databundle.base.errors import InputError, UsageError
from databundle.collator import EleDtypeUnsupportedError, InconsistencyError


def collated(cells, backend="numpy", **settings):
    collator = Collator(backend)
    if settings:
        collator.set_pad("x", **settings)
    return collator([{"x": cell} for cell in cells])["x"]


def defined_padding(cells, depth, value):
    shape, level = [len(cells)], cells
    for _ in range(depth):
        if level:
            shape.append(max(map(len, level)))
        level = [item for items in level for item in items]

    def filled(items, sizes):
        if not sizes:
            return value if items is None else items
        items = items or []
        return [filled(items[place] if place < len(items) else None, sizes[1:]) for place in range(sizes[0])]

    return filled(cells, shape)


@given(st.data(), st.integers(0, 3), st.integers(-100, 3), st.sampled_from([st.integers(-9, 2**62), st.floats(0, 1)]))
def test_padding_matches_the_definition(data, depth, value, cell):
    for _ in range(depth):
        cell = st.lists(cell, max_size=3)
    cells = data.draw(st.lists(cell, min_size=1, max_size=4))
    expected = defined_padding(cells, depth, value)
    assert collated(cells, pad_val=value).tolist() == collated(cells, "raw", pad_val=value) == expected


@pytest.mark.parametrize(
    ("cells", "settings", "expected", "dtype"),
    [
        ([[1, 2, 3], [4]], {}, [[1, 2, 3], [4, 0, 0]], "int64"),
        ([1.5, 2.0], {}, [1.5, 2.0], "float64"),
        ([[True], []], {}, [[True], [False]], "bool"),
        ([[], []], {}, [[], []], "int64"),
        ([np.array([0.5, 1.5]), np.array([2.5])], {}, [[0.5, 1.5], [2.5, 0]], "float64"),
        ([np.ones((1, 2), "f4"), [np.ones(1, "f4")]], {}, [[[1, 1]], [[1, 0]]], "float32"),
        ([np.array([]), np.array([7])], {}, [[0], [7]], "int64"),
        ([np.array([7], "u2"), []], {"pad_val": -100}, [[7], [-100]], "int64"),
        ([[1], []], {"pad_val": 0.5}, [[1], [0.5]], "float64"),
        ([(1,), ()], {"dtype": np.int32}, [[1], [0]], "int32"),
        ([[1], []], {"dtype": float}, [[1], [0]], "float64"),
    ],
)
def test_values_and_types(cells, settings, expected, dtype):
    batch = collated(cells, **settings)
    assert (batch.tolist(), batch.dtype) == (expected, dtype)


@pytest.mark.parametrize(
    ("cells", "error"),
    [
        (["ab", "c"], EleDtypeUnsupportedError),
        ([["a", "b"], ["c"]], EleDtypeUnsupportedError),
        ([[2**70], []], EleDtypeUnsupportedError),
        ([[1], [1.5, 2.5]], InconsistencyError),
        ([[1, 1.5], []], InconsistencyError),
        ([[1], [[1]]], InconsistencyError),
        ([1, []], InconsistencyError),
        ([1, None], InconsistencyError),
    ],
)
def test_what_cannot_be_padded_stays_a_list_unless_padding_was_asked_for(cells, error):
    assert collated(cells) == cells
    for settings in ({"pad_val": -1}, {"dtype": int}):
        with pytest.raises(error, match="Cannot pad 'x'"):
            collated(cells, **settings)


def test_settings_of_a_field():
    cells = [[1, 300], [3]]
    assert collated(cells, pad_val=None) == collated(cells, None) == collated(cells, None, pad_val=1) == cells
    assert collated(cells, pad_val=None, dtype=int, pad_fn=len) == 2
    assert Collator("raw").set_pad("_single", 9, backend=None)([np.array([1]), np.array([])]) == [[1], [9]]
    assert Collator(None).set_pad("x", backend="raw")([{"x": [1]}, {"x": []}]) == {"x": [[1], [0]]}
    with pytest.raises(InputError, match="int8 cannot hold"):
        collated(cells, dtype="int8")
    with pytest.raises(UsageError, match="dtype must be"):
        collated(cells, dtype=str)
    with pytest.raises(UsageError, match="backend must be"):
        Collator().set_backend("tensorflow")


def test_kinds_of_sample():
    nested = [{"a": {"b": [1], "c": 1}}, {"a": {"b": [], "c": 2}}]
    assert Collator("raw").set_pad(("a", "b"), 9).set_ignore(("a", "c"))(nested) == {"a": {"b": [[1], [9]]}}
    assert Collator("raw").set_pad("a")(nested) == {"a": [sample["a"] for sample in nested]}
    assert Collator("raw").set_pad("_1", 9).set_ignore("_0")([(0, [1], 2), (0, [], 3)]) == [[[1], [9]], [2, 3]]
    assert Collator("numpy")([1, 2]).shape == (2,)
    assert Collator("numpy")(["ab", "cd"]) == ["ab", "cd"]
    with pytest.raises(AssertionError, match="one collator for each"):
        Collator().set_pad("_0").set_pad("x")


def test_each_batch_is_judged_by_itself():
    collator = Collator("raw")
    assert collator([{"x": []}]) == {"x": [[]]}
    assert collator([{"x": [0.5], "y": 1}, {"x": [], "y": 2}]) == {"x": [[0.5], [0]], "y": [1, 2]}


def test_absent_fields():
    with pytest.raises(KeyError, match=r"'wrods', but the samples have only \['words'\]"):
        Collator().set_pad("wrods")([{"words": [1]}])
    with pytest.raises(KeyError, match="Sample 0 of the batch lacks 'y'"):
        Collator("raw")([{"x": 1}, {"x": 1, "y": 2}])
    with pytest.raises(UsageError, match="at least one"):
        Collator()([])


def test_the_later_setting_wins(caplog):
    samples = [{"a": {"b": [1]}}, {"a": {"b": []}}]
    assert Collator("raw").set_pad(("a", "b"), 9).set_ignore("a")(samples) == {}
    assert Collator("raw").set_ignore(("a", "b")).set_pad(("a", "b"), 9)(samples) == {"a": {"b": [[1], [9]]}}
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("set_pad", "a"), ("set_pad", ("a", "b"))),
        (("set_pad", ("a", "b")), ("set_pad", "a")),
        (("set_ignore", "a"), ("set_pad", ("a", "b"))),
        (("set_ignore", ("a", "b")), ("set_pad", "a")),
        (("set_pad", "a"), ("set_ignore", ("a", "b"))),
    ],
)
def test_clashes(first, second):
    collator = getattr(Collator(), first[0])(first[1])
    with pytest.raises(KeyError, match="overlaps"):
        getattr(collator, second[0])(second[1])


def test_defaults_give_way_to_set_pad():
    samples = [{"x": [1, 2], "s": "a"}, {"x": [3], "s": "b"}]
    collator = Collator("raw").default_pad("x", 7, "left").default_pad("s", 7).default_pad("absent", 7)
    assert copy.copy(collator).set_pad("x", 8)(samples)["x"] == [[1, 2], [8, 3]]
    assert collator(samples) == {"x": [[1, 2], [7, 3]], "s": ["a", "b"]}


def test_state():
    collator = Collator("numpy").set_pad(("a", "b"), np.int8(9), np.int16).set_ignore("c").default_pad("d", 7, "left")
    restored = Collator.from_state(json.loads(json.dumps(collator.to_state())))
    samples = [{"a": {"b": cell}, "c": 0, "d": cell} for cell in ([1], [2, 3])]
    assert repr(restored(samples)) == repr(collator(samples))
    with pytest.raises(InputError, match="Upgrade"):
        Collator.from_state({**collator.to_state(), "version": 2})
    with pytest.raises(UsageError, match="pad_fn of 'e'"):
        collator.set_pad("e", pad_fn=len).to_state()


@given(st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=1, max_size=4))
def test_packed_rows(rows):
    batch = Collator("numpy")([{"ids": [5] * 9, "document_lengths": lengths} for lengths in rows])
    segments = [[length for length in [*lengths, 9 - sum(lengths)] if length] for lengths in rows]
    assert batch["position_ids"].tolist() == [[place for size in row for place in range(size)] for row in segments]
    assert batch["cu_seqlens"].tolist() == [0, *accumulate(size for row in segments for size in row)]
    assert (batch["position_ids"].dtype, batch["cu_seqlens"].dtype) == ("int64", "int32")


def test_packed_rows_that_were_changed():
    samples = [{"tags": [1], "input_ids": ids, "document_lengths": [2]} for ids in ([5, 5, 5], [5, 5])]
    batch = Collator("raw").set_ignore("position_ids", "document_lengths").default_pad("input_ids", 0, "left")(samples)
    assert batch == {"tags": [[1], [1]], "input_ids": [[5, 5, 5], [0, 5, 5]], "cu_seqlens": [0, 2, 3, 4, 6]}
    with pytest.raises(InputError, match="Pack last"):
        Collator("raw")([{"input_ids": [5], "document_lengths": [2]}])


@pytest.mark.parametrize(
    ("name", "function"), [("paddle", "to_tensor"), ("jittor", "array"), ("oneflow", "from_numpy")]
)
def test_other_frameworks_convert_from_numpy(monkeypatch, name, function):
    for framework in ("torch", "paddle", "jittor", "oneflow"):
        monkeypatch.setitem(sys.modules, framework, None)
    assert isinstance(collated([1], "auto"), np.ndarray)
    with pytest.raises(UsageError, match=f"'{name}' is not installed"):
        collated([1], name)
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(**{function: lambda array: (array.dtype, array.tolist())}))
    assert collated([[0.5], []], "auto") == ("float32", [[0.5], [0]])


def test_auto_prefers_the_framework_that_calls(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", SimpleNamespace(to_tensor=lambda _: "paddle"))
    monkeypatch.setitem(sys.modules, "jittor", SimpleNamespace(array=lambda _: "jittor"))
    assert eval("collator([1])", {"__name__": "jittor.dataset", "collator": Collator()}) == "jittor"


def test_dicts_in_samples_that_are_lists_stay_whole():
    samples = [[{"a": [1], "b": 0}, [1]], [{"a": [2, 3], "b": 0}, [2, 3]]]
    assert Collator("raw")(samples) == [[sample[0] for sample in samples], [[1, 0], [2, 3]]]
    assert Collator("raw").set_pad(("_0", "a"), 9)(samples)[0] == {"a": [[1, 9], [2, 3]], "b": [0, 0]}
